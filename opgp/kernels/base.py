"""What makes a kernel with matrix values a GPyTorch kernel."""

import copy
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, Literal, NamedTuple, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import ArrayLike, as_inputs, pack, same_width, with_precision
from .._utils.devices import follow
from .._utils.guards import guarded
from .._utils.memory import AT_SCALE, require_memory
from .._utils.modules import evaluating
from ..linalg.matrices import slices
from ..linalg.terms import DenseTerm, Terms, common_dtype, tensors_of, total
from ..operators import BlockOperator
from .scalar import active
from .strategy import ExactPredictionStrategy
from .symbolic import Lowered, evaluated

Scaling = Literal["each", "field", "value", "shared", "none"]


class OutputSpace(NamedTuple):
    """The space H = R^d or C^d in which a kernel's process takes its values.

    Attributes:
        d: the number of outputs.
        complex: whether the kernel is complex.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> kernels.CurlFree().output_space(torch.zeros(1, 3))
        OutputSpace(d=3, complex=False)
    """

    d: int
    complex: bool


@guarded
class BlockKernel(Kernel):
    """Evaluation and the GPyTorch contract. `OperatorKernel` adds the algebra."""

    _inherited: Callable[..., Lowered] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A subclass that redefines `blocks` is evaluated by those, whatever its parent's terms."""
        super().__init_subclass__(**kwargs)
        nearest = next(vars(k) for k in cls.__mro__ if {"blocks", "structure"} & set(vars(k)))
        if "structure" not in nearest:
            if cls.structure is not BlockKernel.structure:
                cls._inherited = cls.structure
            cls.structure = BlockKernel.structure  # type: ignore[method-assign]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.register_buffer("_like", torch.empty(0), persistent=False)  # follows `.to`

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype if next(self.parameters(), None) is None else super().dtype

    @property
    def device(self) -> torch.device:
        return super().device or self._like.device

    @property
    def output_scaling(self) -> Scaling:
        """How `fit` may centre and scale the outputs without changing what the kernel means.

        "each" output on its own, all by one "shared" offset and factor, or "none". A "field"
        has an offset for each output and one factor; "value" has an offset for the first output
        only. A subclass overrides it with a plain class attribute.
        """
        return "none"

    @property
    def output_shape(self) -> tuple[int, ...] | None:
        """The shape of an output, if it is known without evaluating the kernel."""
        return next((k.output_shape for k in self.children() if isinstance(k, BlockKernel)), None)

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        """Turns points as users hold them into the rows that `Observations` takes.

        Args:
            x: points, (n,) or (n, p); or curves or measures, for a kernel on those.
            name: what an error calls x.
            batched: whether leading batch axes are allowed.

        Returns:
            A real tensor (n, p), or (..., n, p) if `batched`.

        Raises:
            TypeError: if x does not hold numbers that the kernel can read.
            ValueError: if x is not finite or has the wrong number of axes.
        """
        read = as_inputs if self.reader is None else self.reader.encode
        return follow(read(x, name, batched=batched), self)

    @property
    def reader(self) -> Kernel | None:
        """The outermost kernel inside this one that has a way of its own to encode points."""
        for part in self.modules():
            own = getattr(type(part), "encode", BlockKernel.encode) is not BlockKernel.encode
            if own and part is not self and isinstance(part, Kernel):
                return part
        return None

    @property
    def ragged(self) -> bool:
        """Whether encoded points may differ in length, zeros at the end being padding."""
        return getattr(self.reader, "ragged", False)

    def require_room(self, x1: Tensor, x2: Tensor, numbers: float) -> None:
        """Refuses to evaluate dense blocks of so many real numbers each, if they cannot fit."""
        n, m = x1.shape[:-1].numel(), x2.shape[-2]
        require_memory(
            3 * n * m * numbers * x1.element_size(),
            x1.device,
            f"The blocks of {type(self).__name__} at {n:,} by {m:,} points of x",
            AT_SCALE,
        )

    def blocks(self, x1: ArrayLike, x2: ArrayLike) -> Tensor:
        """The values of the kernel. A subclass that defines it receives 2-D tensors.

        Args:
            x1: n points, (n,) or (n, p).
            x2: m points, (m,) or (m, p).

        Returns:
            K(x1[i], x2[j]) at [i, j], as (n, m, d, d).

        Raises:
            NotImplementedError: if the class defines neither this nor `structure`.
            ValueError: if the points are not finite or differ in their columns.
            MemoryError: if the blocks cannot fit.
        """
        if self._inherited is not None:  # as super().blocks, on the points that the subclass got
            points = [self.encode(x1, "x1"), self.encode(x2, "x2")]
            cut = self.active_dims is None or points[0].shape[1] == len(self.active_dims)
            terms = evaluated(self._inherited(*(points if cut else active(self, *points))))
            return total(term.dense() for term in terms).transpose(-3, -2)
        if type(self).structure is BlockKernel.structure:
            raise NotImplementedError(f"{type(self).__name__} must define blocks(x1, x2).")
        return total(term.dense() for term in self.gram(x1, x2).terms).transpose(-3, -2)

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        """The Gram matrix as a sum of terms, for inputs (..., n, p) cut to `active_dims`.

        A kernel overrides this instead of `blocks` to reach the fast solvers, and returns the
        terms of `kernels.symbolic`.

        Args:
            x1: the points of the rows, a tensor (..., n, p).
            x2: the points of the columns, a tensor (..., m, p).

        Returns:
            A tuple of terms, each of shape (n, d, m, d), whose sum is the Gram matrix. By default
            it is one dense term from `blocks`.

        Raises:
            ValueError: if `blocks` does not return the shape (n, m, d, d).
        """
        if x1.ndim == x2.ndim == 2:
            return (DenseTerm(self._checked_blocks(x1, x2).transpose(1, 2)),)
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        x1, x2 = x1.expand(*batch, -1, -1), x2.expand(*batch, -1, -1)
        if x1.shape[-2] == x2.shape[-2] == 1:  # single pairs: 32 at a time beats a call for each
            x1, x2 = x1.flatten(end_dim=-2), x2.flatten(end_dim=-2)
            chunks = (self._checked_blocks(x1[rows], x2[rows]) for rows in slices(len(x1), 32))
            blocks = torch.cat([c.diagonal().movedim(-1, 0).clone() for c in chunks])[:, None, None]
        else:
            indices = product(*map(range, batch))
            blocks = torch.stack([self._checked_blocks(x1[i], x2[i]) for i in indices])
        return (DenseTerm(blocks.unflatten(0, batch).transpose(-3, -2)),)

    def _checked_blocks(self, x1: Tensor, x2: Tensor) -> Tensor:
        n, m = len(x1), len(x2)
        if n * m > 4096:
            self.require_room(x1, x2, pack(self.blocks(x1[:1], x2[:1])).numel())
        blocks = self.blocks(x1, x2)
        if blocks.ndim != 4 or blocks.shape[:2] != (n, m) or blocks.shape[2] != blocks.shape[3]:
            raise ValueError(
                f"{type(self).__name__}.blocks must return shape ({n}, {m}, d, d) for these "
                f"inputs, but returned {tuple(blocks.shape)}."
            )
        return with_precision(blocks, x1.dtype)

    def lower(self, x1: Tensor, x2: Tensor) -> Lowered:
        """`structure`, for inputs with all their columns. No separable term is evaluated.

        Args:
            x1: the points of the rows, a tensor (..., n, p).
            x2: the points of the columns, a tensor (..., m, p).

        Returns:
            The terms of `structure` at the columns that `active_dims` selects.
        """
        return self.structure(*active(self, x1, x2))

    def terms(self, x1: Tensor, x2: Tensor) -> Terms:
        """`lower`, with every formula evaluated.

        Args:
            x1: the points of the rows, a tensor (..., n, p).
            x2: the points of the columns, a tensor (..., m, p).

        Returns:
            A tuple of terms that hold tensors, as `BlockOperator.of` takes.
        """
        return evaluated(self.lower(x1, x2))

    def gram(self, x1: ArrayLike, x2: ArrayLike | None = None) -> BlockOperator:
        """The block Gram matrix, with its structure, ordered by point and then by output.

        Args:
            x1: n points, (n,) or (..., n, p).
            x2: m points, (m,) or (..., m, p); by default x1.

        Returns:
            A lazy operator (..., nd, md), real or complex.

        Raises:
            ValueError: if the points are not finite or differ in their columns.
        """
        left = self.encode(x1, "x1", batched=True)
        right = left if x2 is None or x2 is x1 else self.encode(x2, "x2", batched=True)
        if left.shape[-1] != right.shape[-1] and not self.ragged:
            raise ValueError(f"x1 has {left.shape[-1]} columns, but x2 has {right.shape[-1]}.")
        dtype = common_dtype([left, right])
        return BlockOperator.of(self.terms(left.to(dtype), right.to(dtype)))

    def output_space(self, x: Tensor) -> OutputSpace:
        """Finds the space of the outputs, by evaluating the kernel at one point.

        Args:
            x: encoded points, a tensor (n, p).

        Returns:
            The number of outputs, and whether they are complex.
        """
        return self._space(*active(self, x))

    def _space(self, x: Tensor) -> OutputSpace:
        point = x.flatten(end_dim=-2)[:1] if x.numel() else x.new_zeros(1, x.shape[-1])
        with torch.no_grad(), evaluating(self):
            terms = evaluated(self.structure(point, point))
        return OutputSpace(terms[0].shape[1], common_dtype(tensors_of(terms)).is_complex)

    # The GPyTorch contract. What it sees is real: a complex kernel shows R(K)/2.

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **_: Any
    ) -> Tensor | BlockOperator:
        if last_dim_is_batch:
            raise NotImplementedError("An operator-valued kernel has no last_dim_is_batch form.")
        x1, x2 = (x if x.is_floating_point() else x.to(self.dtype) for x in (x1, x2))
        if diag or self.batch_shape:
            batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2], self.batch_shape)
            x1, x2 = (x.expand(*batch, -1, -1) for x in (x1, x2))
        if diag:  # each point becomes a batch element, ahead of the other batch axes
            x1, x2 = (x.movedim(-2, 0)[..., None, :] for x in (x1, x2))
        operator = BlockOperator.of(evaluated(self.structure(x1, x2)))
        if operator.dtype.is_complex:
            operator = operator.real_form() * 0.5
        return operator.diagonal().movedim(0, -2).flatten(-2) if diag else operator

    def __call__(
        self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **params: Any
    ) -> Any:
        inputs = [x for x in (x1, x2) if x is not None]
        if self.ragged:
            inputs = same_width([self.encode(x) for x in inputs])
        inputs = [x if x.ndim > 1 else x[:, None] for x in inputs]
        return super().__call__(*inputs, diag=diag, **params)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        if self.active_dims is not None and x1.shape[-1] != len(self.active_dims):
            (x1,) = active(self, x1)  # a parent kernel passes all columns
        space = self._space(x1 if x1.is_floating_point() else x1.to(self.dtype))
        return space.d * (2 if space.complex else 1)

    def prediction_strategy(self, *args: Any) -> ExactPredictionStrategy:
        return ExactPredictionStrategy(*args)

    def named_sub_kernels(self) -> Iterator[tuple[str, Kernel]]:
        """Direct children only: GPyTorch assigns to these names, which must not be dotted."""
        return ((name, child) for name, child in self.named_children() if isinstance(child, Kernel))

    def _rebatched(self, shape: torch.Size, change: Callable[[Kernel], Kernel]) -> Self:
        """Only the scalar kernels inside hold batches; couplings and networks are shared."""
        result = copy.deepcopy(self)
        result.batch_shape = shape
        for name, child in self.named_sub_kernels():
            if child.batch_shape:
                setattr(result, name, change(child))
        return result

    def __getitem__(self, index: Any) -> Self:
        if not self.batch_shape:
            return self
        return self._rebatched(torch.empty(self.batch_shape)[index].shape, lambda k: k[index])

    def expand_batch(self, batch_shape: torch.Size) -> Self:
        return self._rebatched(torch.Size(batch_shape), lambda k: k.expand_batch(batch_shape))
