"""Outputs as mixtures of latent processes, or as one process seen from several sides."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor, deviations, pack, spread, unpack, with_precision
from .._utils.modules import apply_to_points
from ..linalg.matrices import diagonal, identity, mm, sandwich, squared_modulus
from ..linalg.terms import DenseTerm, FactoredTerm, SeparableTerm, Term, Terms, total
from .algebra import OperatorKernel, latent_covariance, require_scalar
from .base import Scaling
from .couplings import Isotropic, as_coupling
from .covariance import Coupling, Covariance
from .parameters import Constrained, add_parameter
from .scalar import lower_scalar, scalar_gram
from .start import assign, is_untouched, start_scalar
from .symbolic import Lowered, SymbolicTerm


class OrthogonalMixing(OperatorKernel):
    """Σ_r v_r k_r(s, t) u_r u_r*, for learned orthonormal `directions` u and `variances` v.

    With one noise variance, which is what `fit` learns beside it, inference is R scalar problems
    (Bruinsma et al. 2020).

    Args:
        latents: the R ≤ d scalar kernels.
        d: the number of outputs.
        complex: whether the directions are complex.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Attributes:
        variances: v, (R,), which can be assigned.

    Raises:
        TypeError: if a latent kernel is not scalar.
        ValueError: unless 1 ≤ R ≤ d.

    Examples:
        >>> from gpytorch.kernels import MaternKernel, RBFKernel
        >>> from opgp import kernels
        >>> kernels.OrthogonalMixing([RBFKernel(), MaternKernel()], 5).directions.shape
        torch.Size([5, 2])
    """

    output_scaling: Scaling = "field"
    variances = Constrained()

    def __init__(
        self, latents: Sequence[Kernel], d: int, *, complex: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not 1 <= len(latents) <= d:
            raise ValueError(f"latents must number between 1 and d={d}, not {len(latents)}.")
        for latent in latents:
            require_scalar(latent, "Each of latents")
        self.latents, self.d = nn.ModuleList(latents), d
        add_parameter(self, "variances", len(latents))
        self.raw_rotation = nn.Parameter(torch.zeros(d, len(latents), 2 if complex else 1))
        self.register_buffer("frame", pack(torch.eye(d) * (1 + 0j if complex else 1)).clone())

    def _directions(self, dtype: torch.dtype) -> Tensor:
        """Householder reflections of the starting frame, made orthonormal at this precision."""
        vectors = with_precision(unpack(self.raw_rotation), dtype).tril(-1)
        scales = (2 / (1 + squared_modulus(vectors).sum(0))).to(vectors.dtype)
        frame = torch.linalg.qr(with_precision(unpack(self.frame), dtype)).Q
        return frame @ torch.linalg.householder_product(vectors, scales)

    @property
    def directions(self) -> Tensor:
        """The orthonormal columns u_r, (d, R)."""
        return self._directions(self.frame.dtype)

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        columns = (self._directions(x1.dtype) * self.variances.to(x1).sqrt()).T
        pairs = zip(self.latents, columns, strict=True)
        return tuple(
            SymbolicTerm.of(lower_scalar(k, x1, x2), torch.outer(h, h.conj())) for k, h in pairs
        )

    def noise(self) -> Coupling:
        """The form of noise that `fit` learns beside this kernel.

        Returns:
            A new `Isotropic` coupling of the d outputs.
        """
        return Isotropic(self.d)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        for latent in self.latents:
            start_scalar(latent, x)
        if is_untouched(self.raw_rotation):
            axes = torch.linalg.eigh(covariance.to(unpack(self.frame).dtype)).eigenvectors
            self.frame.copy_(pack(axes.flip(1)))
        if is_untouched(self.raw_variances):
            assign(self, "raw_variances", diagonal(sandwich(self.directions.mH, covariance)).real)
        return self


class AffineMixing(nn.Module):
    """A(s) = I + Σ_k z_k A_k, (d, d), where z is s less its centre, over its spread.

    It is a `mixing` for `VaryingMixing`. `fit` takes the centre and the spread from the data.

    Args:
        columns: the number p of input columns.
        d: the number of outputs.

    Attributes:
        slopes: the learned A_k in the outputs' own units, (p, d, d), which start at zero.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> kernels.AffineMixing(1, 2)(torch.zeros(3, 1)).shape
        torch.Size([3, 2, 2])
    """

    def __init__(self, columns: int, d: int) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.zeros(columns, d, d))
        self.centre = nn.Buffer(torch.zeros(columns))
        self.spread = nn.Buffer(torch.ones(columns))
        self.units = nn.Buffer(torch.ones(d))

    def forward(self, x: Tensor) -> Tensor:
        """Evaluates A.

        Args:
            x: points, (n, p).

        Returns:
            A at each point, (n, d, d).
        """
        slopes = self.slopes * self.units[:, None] / self.units
        z = (x - self.centre) / self.spread
        return identity(len(self.units), slopes) + torch.tensordot(z, slopes, 1)


class VaryingMixing(OperatorKernel):
    """A(s) K(s, t) A(t)*: the outputs mix latent ones in a way that depends on the input.

    Args:
        kernel: K, the operator-valued kernel of the latent outputs.
        mixing: A, a function or module from (n, p) to (n, d, outputs of K), such as `AffineMixing`.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: on evaluation, if `mixing` returns another shape.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> latent = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> kernel = kernels.VaryingMixing(latent, kernels.AffineMixing(1, 2))
        >>> kernel.blocks([0.0, 1.0, 2.0], [0.5]).shape
        torch.Size([3, 1, 2, 2])
    """

    def __init__(
        self, kernel: OperatorKernel, mixing: Callable[[Tensor], Tensor], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.kernel, self.mixing = kernel, mixing

    @property
    def output_scaling(self) -> Scaling:
        return "none" if self.kernel.output_scaling == "none" else "each"

    @property
    def output_shape(self) -> None:
        return None

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        terms, left = self.kernel.terms(x1, x2), apply_to_points(self.mixing, x1)
        right = left if x2 is x1 else apply_to_points(self.mixing, x2)
        if left.ndim != x1.ndim + 1 or left.shape[-1] != terms[0].shape[1]:
            raise ValueError(f"mixing must map (n, p) to (n, d, {terms[0].shape[1]}).")
        if not all(isinstance(term, FactoredTerm) for term in terms):
            self.require_room(x1, x2, max(left.shape[-2:]) ** 2)
        return tuple(self._mixed(term, left, right) for term in terms)

    @staticmethod
    def _mixed(term: Term, left: Tensor, right: Tensor) -> Term:
        if isinstance(term, FactoredTerm):
            return FactoredTerm(mm(left, term.left), mm(right, term.right))
        if isinstance(term, SeparableTerm):
            outputs = FactoredTerm(mm(left, term.coupling[..., None, :, :]), right)
            return outputs.hadamard(term.kernel)
        return DenseTerm(term.dense()).congruence(left, right)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        if isinstance(self.mixing, AffineMixing) and is_untouched(self.mixing.slopes):
            self.mixing.centre.copy_(x.mean(0))
            self.mixing.spread.copy_(spread(x))
            self.mixing.units.copy_(deviations(covariance))
        matrices = apply_to_points(self.mixing, x)
        inner = latent_covariance(matrices.mean(0), covariance)
        reached = sandwich(matrices, inner).mean(0).trace().real
        gain = (covariance.trace().real / reached).nan_to_num(1, 1)
        self.kernel = self.kernel.started(x, inner * gain)
        return self


class Views(OperatorKernel):
    """K_ij(s, t) = k(view_i(s), view_j(t)): one function, which each output reads in its own way.

    Args:
        base_kernel: k, a scalar GPyTorch kernel on the q columns of a view.
        views: a function or module from (n, p) to (n, d, q); or (d, q) columns of x, -1 for zero.
        group: symmetries of a view, the identity among them, as permutations (g, q) or matrices
            (g, q, q). The function is averaged over them, which is valid for any `base_kernel`.
        coupling: a (d, d) matrix or `Covariance` that multiplies K entry by entry.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        TypeError: if `base_kernel` is not scalar.
        ValueError: if `views` is neither a function nor a table of columns, or a row of `group` is
            not a permutation; on evaluation, if a view has the wrong shape or names a missing
            column.

    Examples:
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Views(RBFKernel(), [[0, 1], [1, 0]])
        >>> kernel.blocks([[1.0, 2.0]], [[2.0, 1.0]])[0, 0, 0, 1].item()
        1.0
    """

    output_scaling: Scaling = "shared"

    def __init__(
        self,
        base_kernel: Kernel,
        views: Callable[[Tensor], Tensor] | ArrayLike,
        *,
        group: ArrayLike | None = None,
        coupling: Coupling | ArrayLike | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_scalar(base_kernel, "base_kernel")
        self.base_kernel, self.function = base_kernel, views if callable(views) else None
        self.coupling = None if coupling is None else as_coupling(coupling)
        columns = None if callable(views) else as_tensor(views, "views")
        if columns is not None and (
            columns.ndim != 2 or (columns != columns.round()).any() or columns.min() < -1
        ):
            raise ValueError(
                "views must be a function, or a (d, q) table of columns with -1 for none."
            )
        self.register_buffer("columns", None if columns is None else columns.long())
        matrices = None if group is None else as_tensor(group, "group")
        if matrices is not None and matrices.ndim == 2:
            if (matrices.sort(1).values != torch.arange(matrices.shape[1]).to(matrices)).any():
                raise ValueError("group must hold permutations (g, q) or matrices (g, q, q).")
            matrices = identity(matrices.shape[1], matrices)[matrices.long()]
        self.register_buffer("group", matrices)

    def _orbits(self, x: Tensor) -> Tensor:
        """(g, ..., n, d, q)."""
        if self.function is not None:
            views = apply_to_points(self.function, x)
            if views.ndim != x.ndim + 1:
                raise ValueError("views must map (n, p) to (n, d, q).")
        elif self.columns.max() >= x.shape[-1]:
            raise ValueError(f"views names column {self.columns.max()}, but x has {x.shape[-1]}.")
        else:
            views = nn.functional.pad(x, (0, 1))[..., self.columns]
        if self.group is None:
            return views[None]
        return torch.stack([views @ g.T for g in self.group.to(x)])

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        left, right = self._orbits(x1), self._orbits(x2)
        pairs = ((a.flatten(-3, -2), b.flatten(-3, -2)) for a in left for b in right)
        values = total(scalar_gram(self.base_kernel, a, b) for a, b in pairs) / len(left) ** 2
        blocks = values.reshape(*values.shape[:-2], *left.shape[-3:-1], *right.shape[-3:-1])
        if self.coupling is not None:
            blocks = blocks * self.coupling(x1.dtype)[:, None]
        return (DenseTerm(blocks),)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        if self.coupling is not None:
            self.coupling.start(covariance)
        sized = any(isinstance(part, ScaleKernel | Covariance) for part in self.modules())
        self.base_kernel = self.base_kernel if sized else ScaleKernel(self.base_kernel).to(x)
        level = 1.0 if self.coupling is None else diagonal(self.coupling.matrix).real.mean().item()
        variance = diagonal(covariance).real.mean().item() / level
        start_scalar(self.base_kernel, self._orbits(x).flatten(end_dim=-2), variance)
        return self
