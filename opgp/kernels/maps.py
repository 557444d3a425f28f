"""Kernels whose points are matrices: completely positive maps and resolvents. All are complex."""

from typing import Any, Self

import torch
from torch import Tensor

from .._utils.arrays import ArrayLike, as_covariance, as_tensor, pack, require_finite, unpack
from ..linalg.matrices import identity
from ..linalg.terms import DenseTerm, FactoredTerm, Terms
from .algebra import OperatorKernel

_DOUBLINGS = 60  # 2^60 terms of a series


def _as_matrices(value: ArrayLike, name: str, ndim: int) -> Tensor:
    matrices = as_tensor(value, name)
    if matrices.ndim != ndim or not matrices.numel():
        shape = "(m, m)" if ndim == 2 else "(count, m, d)"
        raise ValueError(f"{name} must have shape {shape}, not {tuple(matrices.shape)}.")
    require_finite(matrices, name, "it must be finite")
    return matrices.to(matrices.dtype.to_complex())


class MatrixKernel(OperatorKernel):
    """A kernel on complex matrices of m columns."""

    def __init__(self, m: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.m = m

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        """Matrices as rows of real numbers. Rows already encoded pass through.

        Args:
            x: matrices (n, l, m), or numbers (n,) if m is 1.
            name: what error messages call x.
            batched: ignored.

        Returns:
            The rows, (n, 2·l·m).

        Raises:
            ValueError: if x has another shape or is not finite.
        """
        points = as_tensor(x, name)
        if self.m == 1 and points.ndim == 1:
            points = points[:, None, None]
        if points.ndim == 3 and points.shape[-1] == self.m:
            points = pack(points.to(points.dtype.to_complex())).flatten(1)
        if points.ndim != 2 or points.is_complex() or points.shape[1] % (2 * self.m):
            raise ValueError(
                f"{name} must be matrices (n, l, {self.m}), not {tuple(points.shape)}."
            )
        return super().encode(points, name)

    def _decode(self, x: Tensor) -> Tensor:
        return unpack(x.unflatten(-1, (x.shape[-1] // (2 * self.m), self.m, 2)))


class CompletelyPositive(MatrixKernel):
    """K(s, t) = φ(s* t), where φ(x) = Σ_k A_k* x A_k. V(s) stacks the products s A_k.

    Its points are matrices, (n, l, m). It is complex, has d outputs and learns nothing.

    Args:
        kraus: the operators A_k, (count, m, d).
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if `kraus` has another shape, is empty or is not finite, or, on evaluation, the
            points are not matrices of m columns.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> dephasing = kernels.CompletelyPositive([[[1, 0], [0, 0]], [[0, 0], [0, 1]]])
        >>> dephasing.map([[1, 2], [3, 4]]).real.tolist()
        [[1.0, 0.0], [0.0, 4.0]]
        >>> dephasing.blocks(torch.ones(3, 2, 2), torch.ones(1, 2, 2)).shape
        torch.Size([3, 1, 2, 2])
    """

    def __init__(self, kraus: ArrayLike, **kwargs: Any) -> None:
        operators = _as_matrices(kraus, "kraus", 3)
        super().__init__(operators.shape[1], **kwargs)
        self.register_buffer("raw_kraus", pack(operators))

    @classmethod
    def from_kraus(cls, kraus: ArrayLike, **kwargs: Any) -> Self:
        """The kernel with these Kraus operators, also for a subclass that derives them.

        Args:
            kraus: the operators A_k, (count, m, d).
            **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

        Returns:
            A kernel of the class on which it is called.

        Raises:
            ValueError: if `kraus` has another shape, is empty or is not finite.
        """
        kernel = cls.__new__(cls)
        CompletelyPositive.__init__(kernel, kraus, **kwargs)
        return kernel

    @staticmethod
    def from_choi(choi: ArrayLike, m: int) -> "CompletelyPositive":
        """The kernel of the map with this Choi matrix.

        Args:
            choi: Σ_ij E_ij ⊗ φ(E_ij), (m·d, m·d), which is positive exactly if φ is completely
                positive.
            m: the size of the matrices that φ takes.

        Returns:
            A kernel with one Kraus operator for each eigenvalue of `choi` above rounding.

        Raises:
            ValueError: if `choi` is not Hermitian positive semidefinite, or its size is no multiple
                of m.
        """
        matrix = as_covariance(choi, "choi")
        if m < 1 or len(matrix) % m:
            raise ValueError(f"choi has size {len(matrix)}, which is no multiple of m={m}.")
        values, vectors = torch.linalg.eigh(matrix)
        keep = values >= len(matrix) * torch.finfo(values.dtype).eps * values[-1]
        return CompletelyPositive((vectors * values.abs().sqrt())[:, keep].mH.unflatten(1, (m, -1)))

    @property
    def kraus(self) -> Tensor:
        """The operators A_k, (count, m, d), complex."""
        return unpack(self.raw_kraus)

    @property
    def choi(self) -> Tensor:
        """The Choi matrix Σ_ij E_ij ⊗ φ(E_ij), (m·d, m·d), complex."""
        return self.kraus.flatten(1).mH @ self.kraus.flatten(1)

    def map(self, x: ArrayLike) -> Tensor:
        """Applies φ.

        Args:
            x: matrices, (..., m, m).

        Returns:
            φ(x), (..., d, d), complex.

        Raises:
            ValueError: if x has another shape.
        """
        matrices, m = as_tensor(x, "x").to(self.kraus), self.m
        if matrices.shape[-2:] != (m, m):
            raise ValueError(f"x must have shape (..., {m}, {m}), not {tuple(matrices.shape)}.")
        return (self.kraus.mH @ matrices[..., None, :, :] @ self.kraus).sum(-3)

    def stinespring(self) -> Tensor:
        """The minimal Stinespring dilation of φ.

        Returns:
            V of shape (r·m, d), with φ(x) = V* (I_r ⊗ x) V and r the Kraus rank.
        """
        return _independent(self.kraus).flatten(0, 1)

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        kraus = self.kraus.to(x1.dtype.to_complex())
        sides = ((self._decode(x)[..., None, :, :] @ kraus).flatten(-3, -2).mH for x in (x1, x2))
        return (FactoredTerm(*sides),)


def _independent(kraus: Tensor) -> Tensor:
    """The fewest Kraus operators that give the same map."""
    _, singular, rows = torch.linalg.svd(kraus.flatten(1), full_matrices=False)
    keep = singular >= max(kraus.flatten(1).shape) * torch.finfo(singular.dtype).eps * singular[0]
    return (singular[:, None] * rows)[keep].unflatten(1, kraus.shape[1:])


def _as_square(h: ArrayLike) -> Tensor:
    matrix = _as_matrices(torch.atleast_2d(as_tensor(h, "h")), "h", 2)
    if len(matrix) != matrix.shape[1]:
        raise ValueError(f"h must be square, not {tuple(matrix.shape)}.")
    return matrix


class Resolvent(CompletelyPositive):
    """R(s, t) = Σ_k h*^k s* t h^k, which solves R - h* R h = s* t.

    Its points are matrices, (n, l, m). It is complex and has m outputs.

    Args:
        h: (m, m) or a number, of spectral radius below 1. It is not learned.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if `h` is not square and finite, or its spectral radius is 1 or more.

    Examples:
        >>> from opgp import kernels
        >>> round(kernels.Resolvent(0.5).blocks([1.0], [3.0]).real.item(), 6)
        4.0
    """

    def __init__(self, h: ArrayLike, **kwargs: Any) -> None:
        power = _as_square(h).detach()
        if (radius := torch.linalg.eigvals(power).abs().max()) >= 1:
            raise ValueError(f"h must have spectral radius below 1, but has {radius:.6g}.")
        kraus = identity(len(power), power)[None]
        for _ in range(_DOUBLINGS):  # each pass doubles the number of terms summed
            kraus, power = _independent(torch.cat([kraus, kraus @ power])), power @ power
            if power.abs().max() < torch.finfo(power.dtype).eps:
                break
        super().__init__(kraus, **kwargs)


class Szego(MatrixKernel):
    """S(s, t) = Σ_k (sh)*^k (th)^k, which solves S - (sh)* S (th) = I.

    Its points are square matrices, (n, m, m), with ‖sh‖ < 1. It is complex and has m outputs.

    Args:
        h: (m, m) or a number. It is not learned.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Raises:
        ValueError: if `h` is not square and finite, or, on evaluation, a point is not (m, m) or has
            ‖sh‖ ≥ 1 in the spectral norm.

    Examples:
        >>> from opgp import kernels
        >>> round(kernels.Szego(1.0).blocks([0.5], [0.4]).real.item(), 6)
        1.25
    """

    def __init__(self, h: ArrayLike, **kwargs: Any) -> None:
        matrix = _as_square(h)
        super().__init__(len(matrix), **kwargs)
        self.register_buffer("raw_h", pack(matrix))

    def _contractions(self, x: Tensor) -> Tensor:
        if x.shape[-1] != 2 * self.m**2:
            raise ValueError(f"x must hold square matrices of size {self.m}.")
        products = self._decode(x) @ unpack(self.raw_h).to(x.dtype.to_complex())
        norms = torch.linalg.matrix_norm(products.detach(), 2)
        if (norms >= 1).any():
            raise ValueError(f"‖s h‖ must be below 1, but reaches {norms.max():.6g} on x.")
        return products

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        left = self._contractions(x1).mH[..., None, :, :]
        right = self._contractions(x2)[..., None, :, :, :]
        blocks = identity(self.m, left) + left @ right
        for _ in range(_DOUBLINGS):
            left, right = left @ left, right @ right
            blocks = blocks + left @ blocks @ right
            if all((side.abs() < torch.finfo(x1.dtype).eps).all() for side in (left, right)):
                break
        return (DenseTerm(blocks.transpose(-3, -2)),)
