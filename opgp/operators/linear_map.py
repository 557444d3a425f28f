"""A constant matrix known by its action."""

from collections.abc import Callable
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._utils.guards import guarded
from .._utils.memory import require_memory
from ..linalg.matrices import identity, mm
from ..linalg.system import System
from .block import BlockOperator
from .exact import ExactOperator

Action = Callable[[Tensor], Tensor]


@guarded
class LinearMap(ExactOperator):
    """A real or complex matrix, given by what it and its adjoint do to columns.

    Products, sums, `mH` and slices stay lazy. `@` applies it, and `to_dense` forms it.

    The factors and maps of `opgp.dilation` have this type. It is a `LinearOperator`.

    Args:
        like: an empty tensor of its dtype and device.
        size: its shape, (rows, columns).
        action: maps a tensor (columns, k) to its product with the matrix, (rows, k).
        adjoint: does the same for the conjugate transpose, from (rows, k) to (columns, k).

    Examples:
        >>> import torch, opgp
        >>> from opgp.operators import LinearMap
        >>> row = LinearMap.of(torch.tensor([[3.0, 4.0]]))
        >>> (row @ row.mH).to_dense().item()
        25.0
    """

    def __init__(
        self, like: Tensor, *, size: tuple[int, int], action: Action, adjoint: Action
    ) -> None:
        """`like` is an empty tensor of its dtype and device."""
        super().__init__(like, size=size, action=action, adjoint=adjoint)
        self._extent, self._action, self._adjoint = size, action, adjoint

    @classmethod
    def of(cls, matrix: "Tensor | LinearMap") -> "LinearMap":
        """Wraps a matrix.

        Args:
            matrix: a tensor (rows, columns), or a `LinearMap`, which is returned as it is.

        Returns:
            The lazy map.
        """
        if isinstance(matrix, LinearMap):
            return matrix
        return cls(
            matrix.new_empty(0),
            size=(matrix.shape[0], matrix.shape[1]),
            action=lambda columns: mm(matrix, columns),
            adjoint=lambda columns: mm(matrix.mH, columns),
        )

    @classmethod
    def diagonal_of(cls, weights: Tensor) -> "LinearMap":
        """Makes a diagonal matrix.

        Args:
            weights: its real diagonal, (r,).

        Returns:
            The lazy map, (r, r).
        """
        scale = weights[:, None].mul
        return cls(weights.new_empty(0), size=(len(weights),) * 2, action=scale, adjoint=scale)

    def _size(self) -> torch.Size:
        return torch.Size(self._extent)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.ndim == 1:
            return self._matmul(rhs[:, None])[:, 0]
        if rhs.shape[-2] != self.shape[1]:
            raise ValueError(f"Cannot apply a {self._extent} matrix to shape {tuple(rhs.shape)}.")
        columns = rhs.movedim(-2, 0).to(torch.promote_types(rhs.dtype, self.dtype.to_real()))
        result = self._action(columns.flatten(1))
        return result.reshape(len(result), *columns.shape[1:]).movedim(0, -2)

    def _with(self, other: "LinearMap", **parts: Any) -> "LinearMap":
        return LinearMap(self._args[0] + other._args[0], **parts)

    def matmul(self, other: Any) -> Any:
        """Multiplies from the left, as `@` does.

        Args:
            other: a vector (columns,), a tensor (..., columns, k), or an operator (columns, k).

        Returns:
            A tensor (rows,) or (..., rows, k); or, for an operator, a lazy map (rows, k).

        Raises:
            ValueError: if the shapes do not fit.
        """
        if isinstance(other, Tensor):
            return self._matmul(other)
        inner = self.of(other if isinstance(other, LinearMap) else other.to_dense())
        if inner.shape[0] != self.shape[1]:
            raise ValueError(f"Cannot multiply shapes {self._extent} and {inner._extent}.")
        return self._with(
            inner,
            size=(self.shape[0], inner.shape[1]),
            action=lambda columns: self._action(inner._action(columns)),
            adjoint=lambda columns: inner._adjoint(self._adjoint(columns)),
        )

    def __add__(self, other: Any) -> "LinearMap":
        is_foreign = isinstance(other, LinearOperator) and not isinstance(other, LinearMap)
        second = self.of(other.to_dense() if is_foreign else other)
        if second.shape != self.shape:
            raise ValueError(f"Cannot add shapes {self._extent} and {second._extent}.")
        return self._with(
            second,
            size=self._extent,
            action=lambda columns: self._action(columns) + second._action(columns),
            adjoint=lambda columns: self._adjoint(columns) + second._adjoint(columns),
        )

    def _mul_constant(self, other: Tensor) -> "LinearMap":
        return LinearMap(
            self._args[0] * other,
            size=self._extent,
            action=lambda columns: other * self._action(columns),
            adjoint=lambda columns: other.conj() * self._adjoint(columns),
        )

    def _mul_matrix(self, other: LinearOperator) -> "LinearMap":
        return self.of(self.to_dense() * other.to_dense())

    @property
    def mH(self) -> "LinearMap":
        """The conjugate transpose, which is lazy too."""
        size = self.shape[1], self.shape[0]
        return LinearMap(self._args[0], size=size, action=self._adjoint, adjoint=self._action)

    def conj(self) -> "LinearMap":
        return LinearMap(
            self._args[0],
            size=self._extent,
            action=lambda columns: self._action(columns.conj()).conj(),
            adjoint=lambda columns: self._adjoint(columns.conj()).conj(),
        )

    def _transpose_nonbatch(self) -> "LinearMap":
        return self.mH.conj()

    def _selection(self, index: Any, size: int) -> "LinearMap":
        chosen = torch.arange(size, device=self.device)[index]
        return LinearMap(
            self._args[0],
            size=(len(chosen), size),
            action=lambda columns: columns[chosen],
            adjoint=lambda c: c.new_zeros(size, c.shape[1]).index_add(0, chosen, c),
        )

    def _getitem(self, row_index: Any, col_index: Any) -> "LinearMap":
        rows, columns = map(self._selection, (row_index, col_index), self.shape)
        return rows @ self @ columns.mH

    def _get_indices(self, row_index: Tensor, col_index: Tensor) -> Tensor:
        columns, slot = col_index.unique(return_inverse=True)
        return self._getitem(slice(None), columns).to_dense()[row_index, slot]

    def to_dense(self) -> Tensor:
        """Forms the matrix.

        Returns:
            A tensor (rows, columns).

        Raises:
            MemoryError: if it cannot fit.
        """
        size = 4 * self.shape.numel() * self.dtype.itemsize
        require_memory(size, self.device, "This dense matrix", "Apply it with `@`, or slice it.")
        if self.shape[0] < self.shape[1]:
            return self.mH.to_dense().mH.resolve_conj()
        return self._action(identity(self.shape[1], self._args[0].real)).to(self.dtype)

    def system(self, *batch_index: int) -> System:
        return BlockOperator.from_dense(self.to_dense()).system()

    def to(self, *args: Any, **kwargs: Any) -> BlockOperator:
        """Forms the matrix, which then converts like any other operator."""
        return BlockOperator.from_dense(self.to_dense()).to(*args, **kwargs)

    type = to

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        return self.to(self.dtype).zero_mean_mvn_samples(num_samples)

    def _expand_batch(self, batch_shape: torch.Size) -> BlockOperator:
        return self.to(self.dtype)._expand_batch(batch_shape)

    def _unsqueeze_batch(self, dim: int) -> BlockOperator:
        return self._expand_batch(torch.Size([1]))
