"""Terms whose scalar part is a formula and not yet a matrix.

`OperatorKernel.structure` returns them. Each solver reads what it needs from the formula: the Gram
matrix, a state space, a fused product or random features. Maps of the input are already applied to
the points that a formula holds, and maps of the outputs to its coupling.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.memory import AT_SCALE, require_memory
from ..linalg.markov import MARKOV_TERMS
from ..linalg.stationary import matern_matrix, profile, steepness
from ..linalg.terms import SeparableTerm, TensorTerm, Term, Terms, multiplied_out
from .slopes import Slope, Stretch


class Product(NamedTuple):
    """`weight` times the product of `factors`, of which a constant has none.

    Attributes:
        weight: a number, or a tensor with one for each batch element.
        factors: the stationary kernels that are multiplied.

    Examples:
        >>> import torch
        >>> from opgp.kernels import symbolic
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> scalar = symbolic.Stationary(x, x, 0.5, torch.ones(1, 1))
        >>> [len(product.factors) for product in (scalar * scalar + scalar).products()]
        [2, 1]
    """

    weight: Tensor | float
    factors: tuple["Stationary", ...]


@dataclass(frozen=True, eq=False)
class Scalar(ABC):
    """A scalar kernel between the points `left`, (..., n, p), and `right`, (..., m, p).

    Scalars between the same points combine with `+` and `*`.

    Attributes:
        left: the points of the rows, (..., n, p).
        right: the points of the columns, (..., m, p).

    Examples:
        >>> import torch
        >>> from opgp.kernels import symbolic
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> scalar = symbolic.Stationary(x, x, 0.5, torch.ones(1, 1))
        >>> (scalar + scalar).matrix.diagonal().tolist()
        [2.0, 2.0]
    """

    left: Tensor
    right: Tensor

    @cached_property
    def matrix(self) -> Tensor:
        """The values, (..., n, m). Raises `MemoryError` if they cannot fit."""
        n, m = self.left.shape[:-1].numel(), self.right.shape[-2]
        job = f"The kernel matrix of {n:,} by {m:,} points of x"
        require_memory(4 * n * m * self.left.element_size(), self.left.device, job, AT_SCALE)
        return self.evaluate()

    @abstractmethod
    def evaluate(self) -> Tensor:
        """Computes `matrix`, without the check on memory and without keeping it.

        Returns:
            The values, (..., n, m).
        """

    @abstractmethod
    def products(self) -> list[Product] | None:
        """The kernel as a sum of products of `Stationary` factors.

        Returns:
            The summands, or None if the kernel is not such a sum.
        """

    def differentiated(self, values: Mapping[int, Tensor]) -> tuple[Tensor, list[Slope]]:
        """The matrix at other values of its parameters, and its derivatives, for `fit`.

        A formula that does not override it is differentiated by autograd.

        Args:
            values: flat tensors, by the `id` of the raw parameter whose value each replaces.

        Returns:
            The matrix, (n, n) for `left` on both sides, and a slope for each value that it used.
        """
        return self.matrix, []

    @property
    def unknown(self) -> str | None:
        """The name of a part that has no formula, or None if every part has one."""
        return None

    def expanded(self) -> list[tuple["Scalar", ...]]:
        """Multiplies out the sums and products.

        Returns:
            The summands, each as its factors, of which none is a sum or a product.
        """
        return [(self,)]

    def __add__(self, other: "Scalar") -> "Scalar":
        return _Added(self.left, self.right, self, other)

    def __mul__(self, other: "Scalar") -> "Scalar":
        return _Multiplied(self.left, self.right, self, other)


@dataclass(frozen=True, eq=False)
class Stationary(Scalar):
    """The Matérn profile of smoothness `nu` at the distance |rates · (left_i - right_j)|.

    Attributes:
        left: the points of the rows, (..., n, p).
        right: the points of the columns, (..., m, p).
        nu: 0.5, 1.5, 2.5, or `math.inf` for the RBF.
        rates: √(2ν) / lengthscale, or 1 / lengthscale for the RBF, as (1, p) or (1, 1).
        source: the raw parameter of that lengthscale, if the rates depend on nothing else.

    Raises:
        ValueError: if `nu` is any other number.

    Examples:
        >>> import torch
        >>> from opgp.kernels import symbolic
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> scalar = symbolic.Stationary(x, x, 0.5, torch.ones(1, 1))
        >>> round(scalar.matrix[0, 1].item(), 3)
        0.368
    """

    nu: float
    rates: Tensor
    source: Tensor | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.nu not in (*MARKOV_TERMS, torch.inf):
            raise ValueError(f"nu must be 0.5, 1.5, 2.5 or math.inf, not {self.nu}.")

    def scaled(self) -> tuple[Tensor, Tensor]:
        """Both sets of points times the rates, about a centre that keeps Unix times' digits.

        Returns:
            The scaled `left`, (..., n, p), and the scaled `right`, (..., m, p).
        """
        centre = self.right[..., :1, :].detach() if self.right.shape[-2] else 0
        left = (self.left - centre) * self.rates
        return left, left if self.right is self.left else (self.right - centre) * self.rates

    def evaluate(self) -> Tensor:
        return matern_matrix(*self.scaled(), self.nu)

    def differentiated(self, values: Mapping[int, Tensor]) -> tuple[Tensor, list[Slope]]:
        if (lengths := values.get(id(self.source))) is None or self.left.requires_grad:
            return self.matrix, []
        points = self._centred / lengths
        matrix, slope = profile(points, points, self.nu)
        return matrix, [Stretch(id(self.source), slope, points, steepness(self.nu))]

    @cached_property
    def _centred(self) -> Tensor:
        return (self.left - self.left[:1]) * (1 if self.nu == torch.inf else (2 * self.nu) ** 0.5)

    def products(self) -> list[Product]:
        return [Product(1.0, (self,))]


@dataclass(frozen=True, eq=False)
class Constant(Scalar):
    """The same `value` for every pair of points.

    Attributes:
        left: the points of the rows, (..., n, p).
        right: the points of the columns, (..., m, p).
        value: a tensor with no axes, or with the batch axes.
        source: the raw parameter of that value, if it depends on nothing else.

    Examples:
        >>> import torch
        >>> from opgp.kernels import symbolic
        >>> x = torch.zeros(2, 1)
        >>> symbolic.Constant(x, x, torch.tensor(3.0)).matrix.tolist()
        [[3.0, 3.0], [3.0, 3.0]]
    """

    value: Tensor
    source: Tensor | None = field(default=None, kw_only=True)

    def differentiated(self, values: Mapping[int, Tensor]) -> tuple[Tensor, list[Slope]]:
        matrix = values.get(id(self.source), self.value).expand(len(self.left), len(self.left))
        return matrix, [Slope(id(self.source), matrix)] * (id(self.source) in values)

    def evaluate(self) -> Tensor:
        batch = torch.broadcast_shapes(self.left.shape[:-2], self.right.shape[:-2])
        ones = self.left.new_ones(*batch, self.left.shape[-2], self.right.shape[-2])
        return ones * self.value[..., None, None]

    def products(self) -> list[Product]:
        return [Product(self.value, ())]


@dataclass(frozen=True, eq=False)
class Opaque(Scalar):
    """A kernel known only by `function`, which maps the two sets of points to its matrix.

    Attributes:
        left: the points of the rows, (..., n, p).
        right: the points of the columns, (..., m, p).
        function: maps `left` and `right` to (..., n, m). Evaluating raises `ValueError` if it
            returns another shape.
        name: what `unknown` calls this kernel.

    Examples:
        >>> import torch
        >>> from opgp.kernels import symbolic
        >>> x = torch.tensor([[1.0], [2.0]])
        >>> linear = symbolic.Opaque(x, x, lambda s, t: s @ t.mT, "linear")
        >>> linear.matrix.tolist(), linear.products()
        ([[1.0, 2.0], [2.0, 4.0]], None)
    """

    function: Callable[[Tensor, Tensor], Tensor]
    name: str

    @property
    def unknown(self) -> str:
        return self.name

    def evaluate(self) -> Tensor:
        values = self.function(self.left, self.right)
        if values.shape[-2:] != (self.left.shape[-2], self.right.shape[-2]):
            raise ValueError("base_kernel must be scalar, but has several outputs per input.")
        return values if values.is_complex() else values.to(self.left.dtype)

    def products(self) -> None:
        return None


@dataclass(frozen=True, eq=False)
class _Added(Scalar):
    first: Scalar
    second: Scalar

    @property
    def unknown(self) -> str | None:
        return self.first.unknown or self.second.unknown

    def evaluate(self) -> Tensor:
        return self.first.evaluate() + self.second.evaluate()

    def differentiated(self, values: Mapping[int, Tensor]) -> tuple[Tensor, list[Slope]]:
        (a, of_a), (b, of_b) = self.first.differentiated(values), self.second.differentiated(values)
        return a + b, of_a + of_b

    def products(self) -> list[Product] | None:
        first, second = self.first.products(), self.second.products()
        return first and second and first + second

    def expanded(self) -> list[tuple[Scalar, ...]]:
        return self.first.expanded() + self.second.expanded()


@dataclass(frozen=True, eq=False)
class _Multiplied(_Added):
    def evaluate(self) -> Tensor:
        if isinstance(self.second, Constant):
            return self.first.evaluate() * self.second.value[..., None, None]
        return self.first.evaluate() * self.second.evaluate()

    def differentiated(self, values: Mapping[int, Tensor]) -> tuple[Tensor, list[Slope]]:
        (a, of_a), (b, of_b) = self.first.differentiated(values), self.second.differentiated(values)
        return a * b, [slope.times(b) for slope in of_a] + [slope.times(a) for slope in of_b]

    def products(self) -> list[Product] | None:
        first, second = self.first.products() or [], self.second.products() or []
        return [Product(v * w, a + b) for v, a in first for w, b in second] or None

    def expanded(self) -> list[tuple[Scalar, ...]]:
        return [a + b for a in self.first.expanded() for b in self.second.expanded()]


@dataclass(frozen=True, eq=False)
class SymbolicTerm:
    """scalar(s, t) · B. `scale`, `congruence` and `modulated` keep the formula.

    Anything else that a `Term` offers, such as `kernel` or `dense()`, evaluates it.

    Attributes:
        unit: the term at one pair of points where the scalar is 1, which holds B.
        scalar: the formula of the scalar part.
        source: the coupling whose matrix B is, if B is just that.

    Examples:
        >>> import torch
        >>> from opgp.kernels import symbolic
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> scalar = symbolic.Stationary(x, x, 0.5, torch.ones(1, 1))
        >>> symbolic.SymbolicTerm.of(scalar, torch.eye(3)).shape
        (2, 3, 2, 3)
    """

    scalar: Scalar
    unit: SeparableTerm | TensorTerm
    source: torch.nn.Module | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, scalar: Scalar, coupling: Tensor) -> "SymbolicTerm":
        """Makes the term scalar(s, t) · B.

        Args:
            scalar: the formula of the scalar part.
            coupling: B, a tensor (d, d).

        Returns:
            The term, which is not evaluated.
        """
        return cls(scalar, SeparableTerm(scalar.left.new_ones(1, 1), coupling))

    @property
    def coupling(self) -> Tensor:
        """The matrix B, (d, e)."""
        return multiplied_out(self.unit).tensors[1]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The sizes (n, d, m, e): points and outputs of the rows, then of the columns."""
        _, d, _, e = self.unit.shape
        return self.scalar.left.shape[-2], d, self.scalar.right.shape[-2], e

    def scale(self, factor: Tensor) -> "SymbolicTerm":
        """Multiplies the term by a number.

        Args:
            factor: a tensor with no axes, or with the batch axes.

        Returns:
            A term with the same formula.
        """
        return SymbolicTerm(self.scalar, self.unit.scale(factor))  # type: ignore[arg-type]

    def congruence(self, left: Tensor | None, right: Tensor | None) -> "SymbolicTerm":
        """Maps the outputs, so that B becomes left · B · right*.

        Args:
            left: a matrix (d', d), or None for the identity.
            right: a matrix (e', e), or None for the identity.

        Returns:
            A term with the same formula, of shape (n, d', m, e').
        """
        return SymbolicTerm(self.scalar, self.unit.congruence(left, right))  # type: ignore[arg-type]

    def evaluated(self) -> Term:
        """Evaluates the formula.

        Returns:
            The term that holds the scalar Gram matrix, (..., n, m), and B.

        Raises:
            MemoryError: if that matrix cannot fit.
        """
        return replace(self.unit, kernel=self.scalar.matrix)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.evaluated(), name)


Lowered = tuple[Term | SymbolicTerm, ...]
"""A Gram matrix as a sum of terms, of which the separable ones may still be formulas."""


def evaluated(terms: Lowered) -> Terms:
    """Evaluates every formula among some terms.

    Args:
        terms: a tuple of terms, as from `OperatorKernel.lower`.

    Returns:
        The terms in the same order, none of them symbolic.

    Examples:
        >>> import torch
        >>> from opgp.kernels import symbolic
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> scalar = symbolic.Stationary(x, x, 0.5, torch.ones(1, 1))
        >>> (term,) = symbolic.evaluated((symbolic.SymbolicTerm.of(scalar, torch.eye(3)),))
        >>> term.dense().shape
        torch.Size([2, 3, 2, 3])
    """
    return tuple(term.evaluated() if isinstance(term, SymbolicTerm) else term for term in terms)


def modulated(terms: Lowered, scalar: Scalar) -> Lowered:
    """Each term times a scalar kernel. A constant one costs no term its structure.

    Args:
        terms: a tuple of terms, as from `OperatorKernel.lower`.
        scalar: the factor, between the same points as the terms.

    Returns:
        The products, in the same order. Symbolic terms stay symbolic.

    Examples:
        >>> import torch
        >>> from opgp.kernels import symbolic
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> scalar = symbolic.Stationary(x, x, 0.5, torch.ones(1, 1))
        >>> (term,) = symbolic.modulated((symbolic.SymbolicTerm.of(scalar, torch.eye(3)),), scalar)
        >>> len(term.scalar.products()[0].factors)
        2
    """
    products = scalar.products()
    if products and not any(factors for _, factors in products):
        weight = reduce(torch.add, (torch.as_tensor(weight) for weight, _ in products))
        return tuple(term.scale(weight) for term in terms)
    return tuple(
        replace(term, scalar=term.scalar * scalar)
        if isinstance(term, SymbolicTerm)
        else term.hadamard(scalar.matrix)
        for term in terms
    )


def stationary_parts(terms: Lowered) -> list[tuple[Stationary, Tensor]] | None:
    """Profiles with their couplings that sum to the terms, or None if there are none such.

    A constant becomes a profile of rate zero on the points of the first true one.

    Args:
        terms: a tuple of terms, as from `OperatorKernel.lower`.

    Returns:
        Pairs of a profile and its coupling, (d, d); or None if a term is not symbolic, has no
        formula, or multiplies two profiles.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import MaternKernel
        >>> from opgp import kernels
        >>> from opgp.kernels import symbolic
        >>> kernel, x = kernels.Separable(MaternKernel(1.5), torch.eye(2)), torch.rand(4, 1)
        >>> [part.nu for part, _ in symbolic.stationary_parts(kernel.lower(x, x))]
        [1.5]
    """
    found: list[tuple[tuple[Stationary, ...], Tensor]] = []
    for term in terms:
        if not isinstance(term, SymbolicTerm) or (products := term.scalar.products()) is None:
            return None
        found += [(factors, weight * term.coupling) for weight, factors in products]
        like: Scalar = term.scalar
    if any(len(factors) > 1 for factors, _ in found):
        return None
    like = next((factors[0] for factors, _ in found if factors), like)
    flat = Stationary(like.left, like.right, 0.5, like.left.new_zeros(1, 1))
    return [(factors[0] if factors else flat, coupling) for factors, coupling in found]
