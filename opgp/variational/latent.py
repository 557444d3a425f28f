"""The law of a process at new points, given a law of its whitened inducing values v.

With K_zz = L L* at the inducing points, f(x) = Φ v + r, where Φ = K_xz L⁻* and r is independent of
v, with covariance K_xx - Φ Φ*. For one term k ⊗ B, Φ is that of k alone times the root of B.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._utils.modules import evaluating, first_order
from ..linalg.decoupled import sole_separable
from ..linalg.factorization import Extent, is_joint, outer
from ..linalg.matrices import (
    diagonal,
    half_solve,
    mm,
    sandwich,
    semidefinite_root,
    slices,
    squared_modulus,
)
from ..linalg.terms import DenseTerm, Noise, SeparableTerm, Term, flatten, total
from ..process.latent import Latent
from ..solvers.lazy import padded_factor
from .values import Values

_CHUNK = 2**24  # numbers in the largest array, while points are worked through


def hermitian_root(matrix: Tensor) -> Tensor:
    """The positive semidefinite square root, with its first derivative at any eigenvalues.

    A Cholesky factor would not do: at low rank its columns change sign as the matrix is trained,
    and the inducing values would then stand for another function.
    """
    wide = matrix.to(torch.promote_types(matrix.dtype, torch.float64))
    fixed = wide.detach()
    values, vectors = torch.linalg.eigh(fixed)
    roots = values.clamp_min(0).sqrt()
    rounding = torch.finfo(matrix.dtype).eps * diagonal(fixed).real @ squared_modulus(vectors)
    sizes = values.maximum(rounding).sqrt()
    sums = sizes[:, None] + sizes  # the change X of the root R solves R X + X R = the change of B
    change = sandwich(vectors.mH, wide - fixed) / sums.where(sums > 0, torch.inf)
    return sandwich(vectors, roots.diag() + change).to(matrix.dtype)


class _Quadratic(torch.autograd.Function):
    """a_i S_j a_i*, (n, d), for rows (n, M) and Hermitian forms (d, M, M).

    It is most of a training step, and takes two large products where autograd takes three.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, forms: Tensor) -> Tensor:
        images = (rows @ forms.transpose(0, 1).flatten(1)).unflatten(1, forms.shape[:2])
        ctx.save_for_backward(rows, images)
        return (rows[:, None].conj() @ images.mT)[:, 0].real

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        rows, images = ctx.saved_tensors
        weights = upstream.to(rows.dtype).contiguous()
        weighted = (weights[..., None] * rows[:, None]).flatten(1)
        of_forms = (weighted.mH @ rows).unflatten(0, images.shape[1:])
        return (2 * weights[:, None] @ images)[:, 0], of_forms


def _square(term: Term, extent: Extent) -> Tensor:
    """The wanted part of term · term*."""
    if not isinstance(term, SeparableTerm):
        return outer(side := term.dense().flatten(2), side, extent)
    k, b = term.kernel[:, None], term.coupling[None]
    return outer(k, k, extent) * outer(b, b, "joint" if is_joint(extent) else extent)


@dataclass(frozen=True, kw_only=True)
class InducedLatent(Latent):
    """`Latent` is the prior, and this puts `values` in place of its law at the points z."""

    z: Tensor
    values: Values

    @property
    def d(self) -> int:
        return self.values.mean.shape[1]

    def _split(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scalar Gram matrix and B of a separable kernel; of any other, the whole and None."""
        with evaluating(self.kernels[0]):
            terms = self.kernels[0].terms(x1, x2)
        if (term := sole_separable(terms)) is not None:
            return term.kernel, term.coupling
        return flatten(total(term.dense() for term in terms)), None

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor | None]:
        gram, coupling = self._split(self.z, self.z)
        return padded_factor(gram)[0], None if coupling is None else hermitian_root(coupling)

    def _joined(self, matrix: Tensor) -> Term:
        """Undoes `_split`, with the root of B for B."""
        if (root := self._factors[1]) is not None:
            return SeparableTerm(matrix, root)
        (n, m), d = matrix.shape, self.d
        return DenseTerm(matrix.reshape(n // d, d, m // d, d))

    def _whitened(self, x: Tensor) -> Tensor:
        return half_solve(self._factors[0], self._split(x, self.z)[0].mH).mH

    @cached_property
    def _kept(self) -> Term:
        return self._joined(self._whitened(self.x))

    def _features(self) -> Iterator[Term]:
        """Φ in pieces. A minibatch is one piece, which the mean and the covariance share."""
        step = _CHUNK // (self.values.mean.numel() * (self.d if self.values.basis is None else 1))
        if len(self.x) <= step:
            return iter([self._kept])
        return (self._joined(self._whitened(self.x[rows])) for rows in slices(len(self.x), step))

    def _uncertainty(self, features: Term, extent: Extent) -> Tensor:
        """The covariance of Φ v."""
        mean, roots, basis = self.values
        if basis is None:
            return outer(side := features.matmul(roots[0].unflatten(0, mean.shape)), side, extent)
        rows, mixing = features.tensors[0], mm(features.tensors[1], basis)
        if is_joint(extent):
            parts = zip(mm(rows, roots), mixing.split(1, 1), strict=True)
            return total(_square(SeparableTerm(*part), extent) for part in parts)
        forms = roots @ roots.mH
        variances = _Quadratic.apply(rows, forms if rows.is_complex() else forms.real)
        if extent == "variance":
            return variances @ squared_modulus(mixing).T
        return (mixing * variances[:, None]) @ mixing.mH

    def mean(self) -> Tensor:
        return torch.cat([part.matmul(self.values.mean[..., None]) for part in self._features()])

    def covariance(self, extent: Extent) -> Tensor:
        with evaluating(self.kernels[0]):
            prior = super().covariance(extent)
        pieces = [self._joined(self._whitened(self.x))] if is_joint(extent) else self._features()
        changes = [self._uncertainty(part, extent) - _square(part, extent) for part in pieces]
        return prior + torch.cat(changes)

    def draw(self, noise: Noise, group: int | None = None) -> Tensor:
        if group is not None or not len(self.x):
            return super().draw(noise, group)
        prior, whitened = self._split(self.x, self.x)[0], self._whitened(self.x)
        root = semidefinite_root(prior - mm(whitened, whitened.mH), diagonal(prior).real)
        rest = self._joined(root).matmul(noise(len(self.x), self.d))
        return self._joined(whitened).matmul(self.values.draw(noise)) + rest
