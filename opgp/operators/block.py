"""The lazy block Gram operator."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import ZeroLinearOperator
from torch import Tensor

from .._utils.arrays import with_precision
from .._utils.guards import guarded
from .._utils.memory import require_memory
from ..linalg.matrices import (
    diagonal,
    identity,
    mm,
    on_rows,
    real_form,
    sandwich,
    semidefinite_root,
    white_noise,
)
from ..linalg.system import System
from ..linalg.terms import (
    DenseTerm,
    Entries,
    Term,
    common_dtype,
    flatten,
    multiplied_out,
    rebuild,
    tensors_of,
    total,
)
from .exact import ExactOperator
from .noise import noise_blocks


@guarded
class BlockOperator(ExactOperator):
    """A sum of separable, factored and dense terms, plus block diagonal noise.

    Rows are (point, output), point-major, and so are columns. The structure survives sums,
    scaling, congruence, added noise, and slices that take some outputs at some points. It may be
    complex: then every method either conjugates where it must, or raises.

    `OperatorKernel.gram` returns one, of shape (..., nd, me). It is a `LinearOperator`, whose
    `solve`, `inv_quad` and `logdet` are exact at any size. To make one, use `of` or `from_dense`.

    Args:
        *tensors: those of each term in turn, and then the noise blocks if there are any.
        kinds: the class of each term.

    Attributes:
        terms: the summands.
        noise: None, or the noise blocks, (..., n, d, d) or shared as (..., 1, d, d).

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> gram = kernel.gram([0.0, 1.0, 2.0]).add_noise(0.1 * torch.eye(2))
        >>> gram.shape, gram.solve(torch.ones(6, dtype=torch.float64)).shape
        (torch.Size([6, 6]), torch.Size([6]))
    """

    def __init__(self, *tensors: Tensor, kinds: tuple[type[Term], ...]) -> None:
        ranks = [*(rank for kind in kinds for rank in kind.ranks), 3][: len(tensors)]
        batches = [t.shape[: t.ndim - rank] for t, rank in zip(tensors, ranks, strict=True)]
        self._batch = torch.broadcast_shapes(*batches) if any(batches) else torch.Size()
        tensors = tuple(
            t if batch == self._batch else t.expand(*self._batch, *t.shape[len(batch) :])
            for t, batch in zip(tensors, batches, strict=True)
        )
        super().__init__(*tensors, kinds=kinds)
        self.terms = rebuild(kinds, tensors)
        self.noise = tensors[-1] if len(tensors) > len(tensors_of(self.terms)) else None

    @classmethod
    def of(cls, terms: Iterable[Term], noise: Tensor | None = None) -> "BlockOperator":
        """Makes the sum of some terms.

        Args:
            terms: one or more terms of the same shape, as from `OperatorKernel.terms`.
            noise: None, or blocks on the diagonal, (..., n, d, d) or shared as (..., 1, d, d).

        Returns:
            The operator.
        """
        terms = tuple(terms)
        tensors = tensors_of(terms) + ([] if noise is None else [noise])
        return cls(*tensors, kinds=tuple(map(type, terms)))

    @classmethod
    def from_dense(cls, matrix: Tensor, d: int = 1, e: int = 1) -> "BlockOperator":
        """Wraps a matrix.

        Args:
            matrix: the values, (..., nd, me), point-major.
            d: the number of outputs for each point of the rows.
            e: the number for each point of the columns.

        Returns:
            An operator with one dense term.
        """
        rows, columns = matrix.shape[-2:]
        blocks = matrix.unflatten(-1, (columns // e, e)).unflatten(-3, (rows // d, d))
        return cls.of([DenseTerm(blocks)])

    @property
    def block_shape(self) -> tuple[int, int, int, int]:
        """The sizes (n, d, m, e): points and outputs of the rows, then of the columns."""
        return self.terms[0].shape

    @property
    def dtype(self) -> torch.dtype:
        return common_dtype(self._args)

    def _size(self) -> torch.Size:
        n, d, m, e = self.block_shape
        return torch.Size((*self._batch, n * d, m * e))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "BlockOperator":
        return BlockOperator(*map(function, self._args), **self._kwargs)

    def _transform(
        self, on_term: Callable[[Term], Term], on_noise: Callable[[Tensor], Tensor]
    ) -> "BlockOperator":
        noise = None if self.noise is None else on_noise(self.noise)
        return self.of(map(on_term, self.terms), noise)

    def _like(self, matrix: Tensor) -> "BlockOperator":
        return self.from_dense(matrix, *self.block_shape[1::2])

    def system(self, *batch_index: int) -> System:
        if self.block_shape[:2] != self.block_shape[2:]:
            return self.from_dense(self.to_dense()).system(*batch_index)
        element = self._map(lambda tensor: tensor[batch_index]) if batch_index else self
        d, first = self.block_shape[1], self._args[0]
        noise = first.new_zeros(1, d, d) if element.noise is None else element.noise
        return System(tuple(map(multiplied_out, element.terms)), noise)

    # Values

    def to_dense(self) -> Tensor:
        """Forms the matrix.

        Returns:
            A tensor (..., nd, me).

        Raises:
            MemoryError: if it cannot fit.
        """
        size = 2 * self.shape.numel() * self.dtype.itemsize
        require_memory(size, self.device, "This dense matrix", "Use `@` or `solve`, or slice it.")
        values = total(term.dense() for term in self.terms)
        if self.noise is not None:
            values = values.to(self.dtype, copy=True)
            values.diagonal(dim1=-4, dim2=-2).add_(self.noise.movedim(-3, -1))
        return flatten(values)

    def _diagonal(self) -> Tensor:
        if self.block_shape[:2] != self.block_shape[2:]:
            return diagonal(self.to_dense())
        values = total(term.diagonal() for term in self.terms)
        return (values if self.noise is None else values + diagonal(self.noise)).flatten(-2)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.ndim == 1:
            return self._matmul(rhs[:, None])[..., 0]
        vectors = rhs.unflatten(-2, self.block_shape[2:])
        result = total(term.matmul(vectors) for term in self.terms)
        if self.noise is not None:
            result = result + on_rows(self.noise, vectors)
        return result.flatten(-3, -2)

    def matmul(self, other: Tensor | LinearOperator) -> Tensor | LinearOperator:
        """Multiplies from the left, as `@` does, term by term.

        Args:
            other: a vector (me,), or a matrix or operator (..., me, k).

        Returns:
            The product, (..., nd) or (..., nd, k): a tensor if `other` is one, and else an
            operator.
        """
        if isinstance(other, Tensor):
            return self._matmul(other)
        if self.dtype.is_complex or other.dtype.is_complex:
            return self.from_dense(self._matmul(other.to_dense()))
        return super().matmul(other)

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        n, d, _, _ = self.block_shape
        like = self._args[0].new_empty(0, dtype=self.dtype)

        def noise(*shape: int) -> Tensor:
            return white_noise(*self.batch_shape, *shape, num_samples, like=like, generator=None)

        try:
            draws = total(term.draw(noise) for term in self.terms)
            if self.noise is not None:
                draws = draws + on_rows(semidefinite_root(self.noise), noise(n, d))
        except torch.linalg.LinAlgError:  # the sum can be positive though a term is not
            draws = self._like(self.to_dense()).terms[0].draw(noise)
        return draws.flatten(-3, -2).movedim(-1, 0)

    # Algebra

    def _transpose_nonbatch(self) -> "BlockOperator":
        return self._transform(lambda term: term.transpose(), lambda noise: noise.mT)

    def conj(self) -> "BlockOperator":
        """Conjugates every entry.

        Returns:
            An operator of the same shape and structure.
        """
        return self._map(torch.conj)

    @property
    def mH(self) -> "BlockOperator":
        """The conjugate transpose, with the same structure."""
        return self.mT.conj()

    def real_form(self) -> "BlockOperator":
        """The real matrix that acts on real and imaginary parts as this one acts.

        Returns:
            An operator (..., 2nd, 2me), ordered by (point, output, re/im). Separable terms stay
            separable.
        """
        noise = None if self.noise is None else real_form(self.noise)
        return self.of((part for term in self.terms for part in term.real_form()), noise)

    def congruence(self, transform: Tensor) -> "BlockOperator":
        """Turns each (d, d) block M into T* M T.

        Args:
            transform: T, (d, k).

        Returns:
            An operator (..., nk, mk).
        """
        left = transform.mH
        return self._transform(lambda t: t.congruence(left, left), lambda n: sandwich(left, n))

    def __mul__(self, other: Any) -> "BlockOperator":
        return self.mul(other)

    def mul(self, other: Any) -> "BlockOperator":
        if isinstance(other, int | float | complex):
            dtype = self.dtype.to_complex() if isinstance(other, complex) else self.dtype.to_real()
            other = torch.tensor(other, dtype=dtype, device=self.device)
        return super().mul(other)

    def _mul_constant(self, other: Tensor) -> "BlockOperator":
        other = with_precision(other, self.dtype)
        return self._transform(lambda t: t.scale(other), lambda n: n * other[..., None, None, None])

    def _mul_matrix(self, other: LinearOperator) -> "BlockOperator":
        return self._like(self.to_dense() * other.to_dense())

    def _sum_batch(self, dim: int) -> "BlockOperator":
        return self._like(self.to_dense().sum(dim))

    def add_noise(self, blocks: Tensor) -> "BlockOperator":
        """Adds blocks on the diagonal.

        Args:
            blocks: one for all points, (d, d), or one for each, (..., n, d, d).

        Returns:
            A new operator, with the same terms.
        """
        blocks = with_precision(blocks[None] if blocks.ndim == 2 else blocks, self.dtype)
        return self.of(self.terms, blocks if self.noise is None else self.noise + blocks)

    def add_diagonal(self, diag: Tensor) -> "BlockOperator":
        return self + super().add_diagonal(diag)._diag_tensor

    def __add__(self, other: Any) -> "BlockOperator":
        if isinstance(other, ZeroLinearOperator) or (isinstance(other, int) and other == 0):
            return self
        if isinstance(other, LinearOperator) and not isinstance(other, BlockOperator):
            square = self.block_shape[:2] == self.block_shape[2:]
            if square and (blocks := noise_blocks(other, self.block_shape[1])) is not None:
                return self.add_noise(blocks)
            other = other.evaluate_kernel()
        if not isinstance(other, BlockOperator) or other.block_shape != self.block_shape:
            values = to_dense(other) if isinstance(other, LinearOperator) else other
            values = torch.as_tensor(values, device=self.device)
            values = values.expand(torch.broadcast_shapes(values.shape, self.matrix_shape))
            other = self._like(with_precision(values, self.dtype))
        result = self.of(self.terms + other.terms, self.noise)
        return result if other.noise is None else result.add_noise(other.noise)

    # Indexing and batches

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> "BlockOperator":
        source = self._map(lambda tensor: tensor[batch_indices]) if batch_indices else self
        n, d, m, e = self.block_shape
        rows = torch.arange(n * d, device=self.device)[row_index]
        columns = torch.arange(m * e, device=self.device)[col_index]
        sliced = isinstance(row_index, slice) and isinstance(col_index, slice)
        if sliced and (len(rows), len(columns)) == (n * d, m * e):
            return source
        left, right = _as_grid(rows, d), _as_grid(columns, e)
        same = torch.equal(rows, columns) and len(rows.unique()) == len(rows)
        if left is None or right is None or (source.noise is not None and not same):
            return self.from_dense(source._entries(rows, columns))
        picks = identity(d, self._args[0].real)[left[1]], identity(e, self._args[0].real)[right[1]]
        return source._transform(
            lambda term: term.select(left[0], right[0]).congruence(*picks),
            lambda noise: sandwich(picks[0], noise[..., left[0] % noise.shape[-3], :, :]),
        )

    def _entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        if self.batch_shape:
            return self.to_dense()[..., rows, :][..., columns]
        _, d, _, e = self.block_shape
        left, right = Entries.at(rows, d, self._args[0]), Entries.at(columns, e, self._args[0])
        values = total(term.entries(left, right) for term in self.terms)
        if self.noise is None:
            return values
        blocks = self.noise[left.points % len(self.noise), left.outputs]
        return values + mm(blocks, right.vectors.T) * (left.points[:, None] == right.points)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        row_index, col_index = row_index.to(self.device), col_index.to(self.device)
        rows, row_slot = (row_index % self.shape[-2]).unique(return_inverse=True)
        columns, column_slot = (col_index % self.shape[-1]).unique(return_inverse=True)
        return self._entries(rows, columns)[(*batch_indices, row_slot, column_slot)]

    def _expand_batch(self, batch_shape: torch.Size) -> "BlockOperator":
        return self._map(lambda t: t.expand(*batch_shape, *t.shape[self.batch_dim :]))

    def repeat(self, *sizes: int) -> "BlockOperator":
        super().repeat(*sizes)  # checks the arguments
        if all(size == 1 for size in sizes) and len(sizes) == self.ndim:
            return self
        return self._map(lambda t: t.repeat(*sizes[:-2], *[1] * (t.ndim - self.batch_dim)))

    # Types

    def type(self, dtype: torch.dtype) -> "BlockOperator":
        return self.to(dtype)

    def to(self, *args: Any, **kwargs: Any) -> "BlockOperator":
        """Moves it or changes its precision. A complex operator stays complex.

        Args:
            *args: a device or a dtype, as for `Tensor.to`.
            **kwargs: the same by keyword.

        Returns:
            The converted operator.
        """
        target = self._args[0].real.new_empty(0).to(*args, **kwargs)
        if target.is_complex():
            return self._map(lambda tensor: tensor.to(target))
        return self._map(lambda tensor: with_precision(tensor.to(target.device), target.dtype))

    def _set_requires_grad(self, val: bool) -> None:
        for tensor in self._args:
            tensor.requires_grad_(val)


def _as_grid(index: Tensor, d: int) -> tuple[Tensor, Tensor] | None:
    """The points and outputs whose point-major product is `index`, if it is such a product."""
    points, counts = (index // d).unique_consecutive(return_counts=True)
    if len(points) == 0 or (counts != counts[0]).any():
        return None
    outputs = (index % d).view(len(points), -1)
    return (points, outputs[0]) if (outputs == outputs[0]).all() else None
