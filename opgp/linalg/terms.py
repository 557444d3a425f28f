"""The structures of which a block Gram matrix is a sum.

A term stands for a matrix indexed by (n points, d outputs) × (m points, e outputs), point-major.
Its tensors may carry leading batch axes, and may be real or complex independently.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from .matrices import (
    diagonal,
    mm,
    on_kronecker,
    on_outputs,
    on_points,
    real_form,
    semidefinite_root,
    sum_rows,
)

Noise = Callable[..., Tensor]
"""Returns white noise of the shape it is given, with one more axis that counts draws."""


class Entries(NamedTuple):
    """N numbers, the i-th being `vectors[i] @ f(points[i])`."""

    points: Tensor
    vectors: Tensor
    outputs: Tensor | None = None  # set if each vector just picks this output

    def take(self, rows: slice) -> "Entries":
        outputs = None if self.outputs is None else self.outputs[rows]
        return Entries(self.points[rows], self.vectors[rows], outputs)

    @classmethod
    def at(cls, index: Tensor, d: int, like: Tensor) -> "Entries":
        """The entries at the given positions of a flattened (n, d) grid."""
        vectors = like.real.new_zeros(len(index), d).scatter_(1, (index % d)[:, None], 1)
        return cls(index // d, vectors, index % d)


class Term(ABC):
    ranks: ClassVar[tuple[int, ...]]
    """For each tensor, the number of axes that are not batch axes."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(vars(self).values())

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*map(function, self.tensors))

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int, int]:
        """(n, d, m, e)."""

    @abstractmethod
    def dense(self) -> Tensor:
        """(..., n, d, m, e)."""

    @abstractmethod
    def diagonal(self) -> Tensor:
        """(..., n, d)."""

    @abstractmethod
    def matmul(self, rhs: Tensor) -> Tensor:
        """Maps (..., m, e, k) to (..., n, d, k)."""

    @abstractmethod
    def transpose(self) -> "Term": ...

    def adjoint(self) -> "Term":
        return self.transpose().map(torch.conj)

    @abstractmethod
    def scale(self, factor: Tensor) -> "Term":
        """The term times a number, or times one for each batch element."""

    @abstractmethod
    def congruence(self, left: Tensor | None, right: Tensor | None) -> "Term":
        """Each block M becomes left · M · right*. None is the identity."""

    @abstractmethod
    def select(self, rows: Tensor | slice, columns: Tensor | slice) -> "Term":
        """The blocks at these points."""

    def hadamard(self, weights: Tensor) -> "Term":
        """Block (i, j) times weights[i, j]."""
        return DenseTerm(self.dense() * weights[..., :, None, :, None])

    def real_form(self) -> tuple["Term", ...]:
        """Real terms that sum to R(term), ordered by (point, output, re/im)."""
        n, d, m, e = self.shape
        values = real_form(flatten(self.dense()))
        return (DenseTerm(values.reshape(*values.shape[:-2], n, 2 * d, m, 2 * e)),)

    @abstractmethod
    def entries(self, rows: Entries, columns: Entries) -> Tensor:
        """The matrix of covariances between two lists of entries. No batch."""

    @torch.enable_grad()
    def entries_gradient(self, rows: Entries, columns: Entries, weights: Tensor) -> list[Tensor]:
        """The gradient of Re <weights, entries> in each tensor."""
        term = self.map(lambda tensor: tensor.detach().requires_grad_())
        values = term.entries(rows, columns)
        pull = weights if values.is_complex() else weights.real
        return list(torch.autograd.grad(values, term.tensors, pull))

    @abstractmethod
    def outer_gradient(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        """The gradient of Re <left, term @ right> in each tensor. No batch."""

    @abstractmethod
    def draw(self, noise: Noise) -> Tensor:
        """(..., n, d, count): draws whose covariance is this positive term."""


@dataclass(frozen=True)
class SeparableTerm(Term):
    """kernel ⊗ coupling, of shapes (n, m) and (d, e)."""

    kernel: Tensor
    coupling: Tensor
    ranks = (2, 2)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        (n, m), (d, e) = self.kernel.shape[-2:], self.coupling.shape[-2:]
        return n, d, m, e

    def dense(self) -> Tensor:
        return self.kernel[..., :, None, :, None] * self.coupling[..., None, :, None, :]

    def diagonal(self) -> Tensor:
        return diagonal(self.kernel)[..., :, None] * diagonal(self.coupling)[..., None, :]

    def matmul(self, rhs: Tensor) -> Tensor:
        return on_points(self.kernel, on_outputs(self.coupling, rhs))

    def transpose(self) -> Term:
        return SeparableTerm(self.kernel.mT, self.coupling.mT)

    def scale(self, factor: Tensor) -> Term:
        return SeparableTerm(self.kernel, self.coupling * factor[..., None, None])

    def congruence(self, left: Tensor | None, right: Tensor | None) -> Term:
        coupling = self.coupling if left is None else mm(left, self.coupling)
        return SeparableTerm(self.kernel, coupling if right is None else mm(coupling, right.mH))

    def select(self, rows: Tensor | slice, columns: Tensor | slice) -> Term:
        return SeparableTerm(self.kernel[..., rows, :][..., columns], self.coupling)

    def hadamard(self, weights: Tensor) -> Term:
        return SeparableTerm(self.kernel * weights, self.coupling)

    def real_form(self) -> tuple[Term, ...]:
        first = SeparableTerm(self.kernel.real, real_form(self.coupling))
        if not self.kernel.is_complex():
            return (first,)
        return first, SeparableTerm(self.kernel.imag, real_form(1j * self.coupling))

    def _factors(self, rows: Entries, columns: Entries) -> tuple[Tensor, Tensor]:
        kernel = self.kernel.index_select(0, rows.points)
        couplings = mm(mm(rows.vectors, self.coupling), columns.vectors.mH)
        return kernel.gather(1, columns.points.expand(len(kernel), -1)), couplings

    def entries(self, rows: Entries, columns: Entries) -> Tensor:
        return torch.mul(*self._factors(rows, columns))

    def entries_gradient(self, rows: Entries, columns: Entries, weights: Tensor) -> list[Tensor]:
        of_couplings, of_kernel = (weights * part.conj() for part in self._factors(rows, columns))
        by_point = of_kernel.new_zeros(len(weights), self.kernel.shape[1])
        by_point.scatter_add_(1, columns.points.expand(len(weights), -1), of_kernel)
        coupling = mm(mm(rows.vectors.mH, of_couplings), columns.vectors)
        return [sum_rows(by_point, rows.points, len(self.kernel)), coupling]

    def outer_gradient(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        mixed, smoothed = on_outputs(self.coupling, right), on_points(self.kernel, right)
        return (
            mm(left.flatten(1), mixed.flatten(1).mH),
            mm(left.transpose(0, 1).flatten(1), smoothed.transpose(0, 1).flatten(1).mH),
        )

    def draw(self, noise: Noise) -> Tensor:
        return self.map(semidefinite_root).matmul(noise(*self.shape[:2]))


@dataclass(frozen=True)
class TensorTerm(Term):
    """kernel ⊗ first ⊗ second. What would mix the last two multiplies them out."""

    kernel: Tensor
    first: Tensor
    second: Tensor
    ranks = (2, 2, 2)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        (n, m), (a, b), (c, e) = (tensor.shape[-2:] for tensor in self.tensors)
        return n, a * c, m, b * e

    def separable(self) -> SeparableTerm:
        return SeparableTerm(self.kernel, flatten(SeparableTerm(self.first, self.second).dense()))

    def dense(self) -> Tensor:
        return self.separable().dense()

    def diagonal(self) -> Tensor:
        outputs = SeparableTerm(self.first, self.second).diagonal().flatten(-2)
        return diagonal(self.kernel)[..., :, None] * outputs[..., None, :]

    def matmul(self, rhs: Tensor) -> Tensor:
        if rhs.ndim > 3 or any(tensor.ndim > 2 for tensor in self.tensors):
            return self.separable().matmul(rhs)
        return on_kronecker(self.tensors, rhs.flatten(0, 1)).unflatten(0, self.shape[:2])

    def transpose(self) -> Term:
        return self.map(lambda tensor: tensor.mT)

    def scale(self, factor: Tensor) -> Term:
        return replace(self, first=self.first * factor[..., None, None])

    def congruence(self, left: Tensor | None, right: Tensor | None) -> Term:
        return self.separable().congruence(left, right)

    def select(self, rows: Tensor | slice, columns: Tensor | slice) -> Term:
        return replace(self, kernel=self.kernel[..., rows, :][..., columns])

    def hadamard(self, weights: Tensor) -> Term:
        return replace(self, kernel=self.kernel * weights)

    def real_form(self) -> tuple[Term, ...]:
        return self.separable().real_form()

    def entries(self, rows: Entries, columns: Entries) -> Tensor:
        return self.separable().entries(rows, columns)

    def outer_gradient(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        left = left.unflatten(1, (len(self.first), len(self.second)))
        right = right.unflatten(1, (self.first.shape[1], self.second.shape[1]))
        gradient = []
        for axis in range(3):  # apply the other two factors, and contract their axes
            others = [tensor for i, tensor in enumerate(self.tensors) if i != axis]
            near, far = (side.movedim(axis, 2).flatten(0, 1) for side in (left, right))
            far = on_kronecker(others, far.flatten(1)).unflatten(1, far.shape[1:])
            gradient.append(mm(near.transpose(0, 1).flatten(1), far.transpose(0, 1).flatten(1).mH))
        return tuple(gradient)

    def draw(self, noise: Noise) -> Tensor:
        return self.map(semidefinite_root).matmul(noise(*self.shape[:2]))


@dataclass(frozen=True)
class FactoredTerm(Term):
    """left · right*, of shapes (n, d, r) and (m, e, r)."""

    left: Tensor
    right: Tensor
    ranks = (3, 3)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        (n, d), (m, e) = self.left.shape[-3:-1], self.right.shape[-3:-1]
        return n, d, m, e

    def dense(self) -> Tensor:
        values = mm(self.left.flatten(-3, -2), self.right.flatten(-3, -2).mH)
        return values.reshape(*values.shape[:-2], *self.shape)

    def diagonal(self) -> Tensor:
        return (self.left * self.right.conj()).sum(-1)

    def matmul(self, rhs: Tensor) -> Tensor:
        weights = mm(self.right.flatten(-3, -2).mH, rhs.flatten(-3, -2))
        return mm(self.left.flatten(-3, -2), weights).unflatten(-2, self.shape[:2])

    def transpose(self) -> Term:
        return FactoredTerm(self.right.conj(), self.left.conj())

    def scale(self, factor: Tensor) -> Term:
        factor = factor[..., None, None, None]
        if factor.is_complex() or not (factor > 0).all():
            return FactoredTerm(self.left * factor, self.right)
        return self.map(lambda side: side * factor.sqrt())  # equal sides stay equal

    def congruence(self, left: Tensor | None, right: Tensor | None) -> Term:
        return FactoredTerm(
            self.left if left is None else on_outputs(left, self.left),
            self.right if right is None else on_outputs(right, self.right),
        )

    def select(self, rows: Tensor | slice, columns: Tensor | slice) -> Term:
        return FactoredTerm(self.left[..., rows, :, :], self.right[..., columns, :, :])

    def real_form(self) -> tuple[Term, ...]:
        return (self.map(real_form),)

    def entries(self, rows: Entries, columns: Entries) -> Tensor:
        left = mm(rows.vectors[:, None], self.left[rows.points])[:, 0]
        return mm(left, mm(columns.vectors[:, None], self.right[columns.points])[:, 0].mH)

    def outer_gradient(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        outer = FactoredTerm(left, right)
        return outer.matmul(self.right), outer.adjoint().matmul(self.left)

    def draw(self, noise: Noise) -> Tensor:
        if not torch.equal(self.left, self.right):
            return DenseTerm(self.dense()).draw(noise)
        draws = mm(self.left.flatten(-3, -2), noise(self.left.shape[-1]))
        return draws.unflatten(-2, self.shape[:2])


@dataclass(frozen=True)
class DenseTerm(Term):
    """Blocks with no known structure, of shape (n, d, m, e)."""

    values: Tensor
    ranks = (4,)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        n, d, m, e = self.values.shape[-4:]
        return n, d, m, e

    def dense(self) -> Tensor:
        return self.values

    def diagonal(self) -> Tensor:
        return diagonal(self.values.diagonal(dim1=-4, dim2=-2).movedim(-1, -3))

    def matmul(self, rhs: Tensor) -> Tensor:
        return mm(flatten(self.values), rhs.flatten(-3, -2)).unflatten(-2, self.shape[:2])

    def transpose(self) -> Term:
        return DenseTerm(self.values.movedim((-2, -1), (-4, -3)))

    def scale(self, factor: Tensor) -> Term:
        return DenseTerm(self.values * factor[..., None, None, None, None])

    def congruence(self, left: Tensor | None, right: Tensor | None) -> Term:
        """Here `left` and `right` may also hold one matrix for each point."""
        values = self.values
        if left is not None:
            values = mm(left, values.flatten(-2)).unflatten(-1, values.shape[-2:])
        if right is None:
            return DenseTerm(values)
        return DenseTerm(values).adjoint().congruence(right, None).adjoint()

    def select(self, rows: Tensor | slice, columns: Tensor | slice) -> Term:
        return DenseTerm(self.values[..., rows, :, :, :][..., columns, :])

    def entries(self, rows: Entries, columns: Entries) -> Tensor:
        if rows.outputs is None:
            picked = mm(rows.vectors[:, None], self.values[rows.points].flatten(-2))[:, 0]
        else:
            picked = self.values[rows.points, rows.outputs].flatten(-2)
        _, _, m, e = self.shape
        if columns.outputs is None:
            return (picked.unflatten(1, (m, e))[:, columns.points] * columns.vectors.conj()).sum(-1)
        return picked.gather(1, (columns.points * e + columns.outputs).expand(len(picked), -1))

    def outer_gradient(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        return (FactoredTerm(left, right).dense(),)

    def draw(self, noise: Noise) -> Tensor:
        n, d, _, _ = self.shape
        return mm(semidefinite_root(flatten(self.values)), noise(n * d)).unflatten(-2, (n, d))


Terms = tuple[Term, ...]


def multiplied_out(term: Term) -> Term:
    return term.separable() if isinstance(term, TensorTerm) else term


def flatten(blocks: Tensor) -> Tensor:
    """(..., n, d, m, e) as a matrix."""
    return blocks.flatten(-4, -3).flatten(-2)


def total(parts: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, parts)


def tensors_of(terms: Iterable[Term]) -> list[Tensor]:
    return [tensor for term in terms for tensor in term.tensors]


def rebuild(kinds: Iterable[type[Term]], tensors: Sequence[Tensor]) -> Terms:
    """The inverse of `tensors_of`. Tensors left over are ignored."""
    remaining = iter(tensors)
    return tuple(kind(*(next(remaining) for _ in kind.ranks)) for kind in kinds)


def common_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
