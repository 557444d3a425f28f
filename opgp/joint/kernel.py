"""The kernel of a pair of processes, and whether such a pair exists."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import ArrayLike, as_tensor, deviations, with_precision
from ..kernels import OperatorKernel, as_operator_kernel
from ..kernels.symbolic import Lowered
from ..linalg.matrices import diagonal
from ..linalg.terms import flatten
from ..solvers import NotPositiveDefinite

Cross = Callable[[Tensor, Tensor], Tensor]


class NoSuchProcess(NotPositiveDefinite, ValueError):
    """K, L and cross are not the covariances of any pair of processes.

    It is both a `NotPositiveDefinite` and a `ValueError`.

    Examples:
        >>> import opgp
        >>> from opgp.joint import NoSuchProcess
        >>> issubclass(NoSuchProcess, ValueError)
        True
    """


class Existence(NamedTuple):
    """The three conditions on a sample, each on Gram matrices scaled to unit variances.

    `JointProcess.existence` returns it, and it is true if the pair exists. G_K, G_L and G_T are the
    Gram matrices of K, L and cross.

    Attributes:
        second: the smallest eigenvalue of G_L, which must be ≥ 0.
        range: the largest entry of G_T - G_T G_L⁺ G_L, which must be 0.
        schur: the smallest eigenvalue of G_K - G_T G_L⁺ G_T*, which must be ≥ 0.
        failure: says which fails, or is None.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(1))
        >>> pair = opgp.JointProcess(kernel, kernel, cross=0.5 * kernel)
        >>> found = pair.existence([0.0])
        >>> bool(found), round(found.schur, 6)
        (True, 0.75)
    """

    second: float
    range: float
    schur: float
    failure: str | None

    def __bool__(self) -> bool:
        return self.failure is None


def split_blocks(blocks: Tensor, d: int) -> tuple[Tensor, Tensor, Tensor]:
    """G_K, G_T and G_L from joint values (n, D, n, D)."""
    first, second = slice(d), slice(d, None)
    pairs = (first, first), (first, second), (second, second)
    k, t, g = (flatten(blocks[:, rows, :, columns]) for rows, columns in pairs)
    return k, t, g


def _slack(blocks: Tensor) -> float:
    return torch.finfo(blocks.dtype).eps ** 0.6


def exists(blocks: Tensor) -> bool:
    matrix = flatten(blocks).detach().clone()
    diagonal(matrix).add_(_slack(blocks) * deviations(matrix).square())
    return not torch.linalg.cholesky_ex(matrix).info.any()


def existence_of(blocks: Tensor, d: int) -> Existence:
    scale = deviations(flatten(blocks)).view(blocks.shape[:2])
    k, t, g = split_blocks(blocks.detach() / scale[..., None, None] / scale, d)
    values, vectors = torch.linalg.eigh(g)
    slack, rotated = _slack(blocks), t @ vectors
    keep = values > slack
    outside = (rotated[:, ~keep] @ vectors[:, ~keep].mH).abs().max().item()
    half = rotated[:, keep] / values[keep].sqrt()
    lowest, schur = values[0].item(), torch.linalg.eigvalsh(k - half @ half.mH)[0].item()
    failure = None
    if not exists(blocks):  # the joint matrix decides; the conditions say why
        if lowest < -slack:
            failure = f"L is not positive: its Gram matrix has the eigenvalue {lowest:.3g}"
        elif outside > 2 * slack**0.5 or schur > -slack:
            failure = (
                f"the range condition fails: cross is up to {outside:.3g} where L has no variance"
            )
        else:
            failure = f"the Schur complement K - T L⁺ T* has the eigenvalue {schur:.3g}"
    return Existence(lowest, outside, schur, failure)


def require_existence(blocks: Tensor, d: int) -> None:
    if not exists(blocks):
        raise NoSuchProcess(
            f"No joint process exists on these points: {existence_of(blocks, d).failure} (in units "
            "of the variances). Shrink cross, or enlarge K or L."
        )


class JointKernel(OperatorKernel):
    """[[K(s, t), T(s, t)], [T(t, s)*, L(s, t)]]. A square Gram matrix is checked to be positive."""

    def __init__(self, first: Kernel, second: Kernel, cross: Cross | Kernel) -> None:
        super().__init__()
        self.first, self.second = as_operator_kernel(first, "K"), as_operator_kernel(second, "L")
        self.cross = (
            as_operator_kernel(cross, "cross", signed=True) if isinstance(cross, Kernel) else cross
        )

    @property
    def output_shape(self) -> None:
        return None

    def _cross(self, x1: Tensor, x2: Tensor, shape: tuple[int, ...]) -> Tensor:
        function = self.cross.blocks if isinstance(self.cross, OperatorKernel) else self.cross
        blocks = with_precision(as_tensor(function(x1, x2), "cross"), x1.dtype).to(x1.device)
        if blocks.shape != (len(x1), len(x2), *shape):
            raise ValueError(
                f"cross must return shape {(len(x1), len(x2), *shape)} for these points, "
                f"but returned {tuple(blocks.shape)}."
            )
        return blocks

    def blocks(self, x1: ArrayLike, x2: ArrayLike) -> Tensor:
        left = self.encode(x1, "x1")
        right = left if x2 is x1 else self.encode(x2, "x2")
        k, g = self.first.blocks(left, right), self.second.blocks(left, right)
        shape = k.shape[-1], g.shape[-1]
        there = self._cross(left, right, shape)
        back = there if right is left else self._cross(right, left, shape)
        return torch.cat([torch.cat([k, there], 3), torch.cat([back.transpose(0, 1).mH, g], 3)], 2)

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        terms = super().structure(x1, x2)
        if x1.ndim == 2 and torch.equal(x1, x2) and len(x1) > 1:
            require_existence(terms[0].dense(), self.first.output_space(x1).d)
        return terms

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        return self  # values from the data could leave no joint process
