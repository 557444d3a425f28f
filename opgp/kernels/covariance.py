"""A learned covariance between outputs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import gpytorch
import torch
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_covariance, deviations, pack, unpack, with_precision
from .._utils.guards import guarded
from ..linalg.terms import SeparableTerm, Term


@guarded
class Coupling(gpytorch.Module):
    """A positive semidefinite matrix between outputs. Calling it with a dtype returns it.

    It is the base class of all couplings. A subclass defines `forward(dtype=None)`.

    Args:
        *output_shape: the shape of an output, whose product is the size d of the matrix.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> coupling = kernels.Isotropic(3)
        >>> isinstance(coupling, kernels.Coupling), coupling(torch.float64).shape
        (True, torch.Size([3, 3]))
    """

    def __init__(self, *output_shape: int) -> None:
        super().__init__()
        self.output_shape, self.d = output_shape, math.prod(output_shape)

    @property
    def matrix(self) -> Tensor:
        """The matrix, (d, d)."""
        return self.forward()

    def at(self, x: Tensor) -> Tensor:
        """As noise, its value at each point. Only noise that varies differs between them.

        Args:
            x: points, (n, p).

        Returns:
            (n, d, d), or (1, d, d) for all points alike, at the precision of x.
        """
        return self(x.dtype)[None]

    def term(self, kernel: Tensor) -> Term:
        """The Kronecker product of a scalar Gram matrix with this coupling.

        Args:
            kernel: the scalar Gram matrix, (..., n, m).

        Returns:
            A term of shape (n, d, m, d).
        """
        return SeparableTerm(kernel, self.forward(kernel.dtype.to_real()).to(kernel.device))

    def start(self, covariance: Tensor) -> None:
        """Sets the parameters that are still as constructed, to come near `covariance`.

        Args:
            covariance: the matrix to come near, (d, d).
        """

    def noise(self) -> "Coupling | None":
        """The form of noise that `fit` should learn beside this coupling.

        Returns:
            A new coupling, or None for a full covariance.
        """
        return None


@guarded
class Covariance(Coupling):
    """A learned (d, d) matrix B = W W*, positive semidefinite for every raw value.

    Correlations may have either sign, or any phase if `complex`. Read or assign `.matrix`.
    W = diag(scale) · raw_factor, where the buffer `scale` holds the deviations last assigned, so
    that an optimiser's steps mean the same in any units.

    Args:
        d: the number of outputs.
        rank: the number of columns of W, d by default. No diagonal is added.
        complex: whether B is complex Hermitian.
        diagonal: whether the outputs are uncorrelated.

    Raises:
        ValueError: unless 1 ≤ rank ≤ d, or if `diagonal` comes with `rank` or `complex`.

    Examples:
        >>> import opgp
        >>> coupling = opgp.Covariance(2)
        >>> coupling.matrix = [[4.0, -1.0], [-1.0, 1.0]]
        >>> coupling.matrix.round().tolist()
        [[4.0, -1.0], [-1.0, 1.0]]
    """

    def __init__(
        self, d: int, *, rank: int | None = None, complex: bool = False, diagonal: bool = False
    ) -> None:
        super().__init__(d)
        if d < 1 or (rank is not None and not 1 <= rank <= d):
            raise ValueError(f"Covariance needs 1 <= rank <= d, but got d={d} and rank={rank}.")
        if diagonal and (complex or rank is not None):
            raise ValueError("A diagonal Covariance is real and has full rank; drop the options.")
        self.rank, self.complex, self.diagonal = rank or d, complex, diagonal
        self.raw_factor = nn.Parameter(self._neutral().to(torch.get_default_dtype()))
        self.register_buffer("scale", torch.ones(d))
        self._assigned = False

    def _neutral(self) -> Tensor:
        """The identity; at low rank, cosines scaled to give every output unit variance."""
        factor = torch.ones(self.d, 1) if self.diagonal else torch.eye(self.d)
        if self.rank < self.d:
            angles = torch.outer(torch.arange(self.d) + 0.5, torch.arange(self.rank)).double()
            factor = nn.functional.normalize((math.pi / self.d * angles).cos()).float()
        return pack(factor.to(torch.complex64) if self.complex else factor)

    @property
    def is_untouched(self) -> bool:
        """Whether it is still as constructed, so that `fit` may start it from the data."""
        neutral = self._neutral().to(self.raw_factor)
        return (
            self.raw_factor.requires_grad
            and not self._assigned
            and torch.equal(self.raw_factor, neutral)
        )

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        """Forms the matrix at a given precision, so that its rank is exact there.

        Args:
            dtype: a type of that precision; by default the module's own.

        Returns:
            B, (d, d).
        """
        factor = with_precision(unpack(self.raw_factor), dtype or self.scale.dtype)
        return self._product(self.scale.to(factor.real.dtype)[:, None] * factor)

    @property
    def matrix(self) -> Tensor:
        """The matrix B, (d, d). It can be assigned.

        Assigning raises `ValueError` if the value has another shape, is not positive semidefinite,
        or cannot be held with this rank and these options.
        """
        return self.forward()

    @matrix.setter
    def matrix(self, value: ArrayLike) -> None:
        matrix = as_covariance(value, "matrix").detach().to(self.scale.device)
        if len(matrix) != self.d:
            raise ValueError(
                f"matrix must have shape {(self.d, self.d)}, not {tuple(matrix.shape)}."
            )
        scale, factor = self._nearest(matrix)
        error = (self._product(factor) - matrix / scale[:, None] / scale).abs().max()
        if error > torch.finfo(matrix.dtype).eps ** 0.5:
            raise ValueError(f"matrix cannot be held by {self}; change its rank or other options.")
        self.approximate(matrix)

    def _product(self, factor: Tensor) -> Tensor:
        return torch.diag(factor[:, 0].square()) if self.diagonal else factor @ factor.mH

    def _nearest(self, matrix: Tensor, skip: int = 0) -> tuple[Tensor, Tensor]:
        scale = deviations(matrix)
        scaled = matrix / scale[:, None] / scale
        if self.diagonal:
            return scale, scaled.diagonal().real.sqrt()[:, None]
        scaled = scaled.to(scaled.dtype.to_complex()) if self.complex else scaled.real
        values, vectors = torch.linalg.eigh(scaled)
        factor = (vectors * values.clamp_min(0).sqrt()).flip(1).roll(-skip, 1)
        return scale, factor[:, : self.rank]

    @torch.no_grad()
    def approximate(self, matrix: Tensor, *, skip: int = 0) -> None:
        """Assigns the nearest matrix that it can hold.

        At low rank that is the leading principal components, after the first `skip`.

        Args:
            matrix: a Hermitian tensor, (d, d).
            skip: how many of the leading components to pass over.
        """
        scale, factor = self._nearest(matrix, skip)
        self.scale.copy_(scale)
        self.raw_factor.copy_(pack(factor))
        self._assigned = True

    @contextmanager
    def uncorrelated(self) -> Iterator[None]:
        """For a while it has only its variances, as if `diagonal`, and takes no d³ operations.

        Yields:
            Nothing. Afterwards it is a full covariance again, with its correlations at zero.
        """
        whole, kind = self.raw_factor, (self.diagonal, self.complex)
        sizes = whole.detach().square().sum((1, 2), keepdim=True).sqrt()
        self.raw_factor, self.diagonal, self.complex = nn.Parameter(sizes), True, False
        try:
            yield
        finally:
            whole.data.zero_()[..., 0].diagonal().copy_(self.raw_factor.detach().flatten())
            self.raw_factor, (self.diagonal, self.complex), self._assigned = whole, kind, True

    def start(self, covariance: Tensor) -> None:
        if self.is_untouched:
            self.approximate(covariance)

    def extra_repr(self) -> str:
        options = [f"rank={self.rank}"] * (self.rank < self.d)
        options += [f"{name}=True" for name in ("complex", "diagonal") if getattr(self, name)]
        return ", ".join([str(self.d), *options])
