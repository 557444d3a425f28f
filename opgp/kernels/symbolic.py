"""Terms whose scalar part is a formula and not yet a matrix.

`OperatorKernel.structure` returns them. Each solver reads what it needs from the formula: the Gram
matrix, a state space, a fused product or random features. Maps of the input are already applied to
the points that a formula holds, and maps of the outputs to its coupling.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.memory import AT_SCALE, require_memory
from ..linalg.markov import MARKOV_TERMS
from ..linalg.stationary import matern_matrix
from ..linalg.terms import SeparableTerm, TensorTerm, Term, Terms, multiplied_out


class Product(NamedTuple):
    """`weight` times the product of `factors`, of which a constant has none."""

    weight: Tensor | float
    factors: tuple["Stationary", ...]


@dataclass(frozen=True, eq=False)
class Scalar(ABC):
    """A scalar kernel between the points `left`, (..., n, p), and `right`, (..., m, p)."""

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
        """`matrix`, without the check and not kept."""

    @abstractmethod
    def products(self) -> list[Product] | None:
        """The kernel as a sum of products of `Stationary` factors, or None if it is not one."""

    @property
    def unknown(self) -> str | None:
        """The name of a part that has no formula."""
        return None

    def __add__(self, other: "Scalar") -> "Scalar":
        return _Added(self.left, self.right, self, other)

    def __mul__(self, other: "Scalar") -> "Scalar":
        return _Multiplied(self.left, self.right, self, other)


@dataclass(frozen=True, eq=False)
class Stationary(Scalar):
    """The Matérn profile of smoothness `nu` at the distance |rates · (left_i - right_j)|.

    Args:
        nu: 0.5, 1.5, 2.5, or `math.inf` for the RBF.
        rates: (1, p) or (1, 1): √(2ν) / lengthscale, or 1 / lengthscale for the RBF.
    """

    nu: float
    rates: Tensor

    def __post_init__(self) -> None:
        if self.nu not in (*MARKOV_TERMS, torch.inf):
            raise ValueError(f"nu must be 0.5, 1.5, 2.5 or math.inf, not {self.nu}.")

    def scaled(self) -> tuple[Tensor, Tensor]:
        """Both sets of points times the rates, about a centre that keeps Unix times' digits."""
        centre = self.right[..., :1, :].detach() if self.right.shape[-2] else 0
        left = (self.left - centre) * self.rates
        return left, left if self.right is self.left else (self.right - centre) * self.rates

    def evaluate(self) -> Tensor:
        return matern_matrix(*self.scaled(), self.nu)

    def products(self) -> list[Product]:
        return [Product(1.0, (self,))]


@dataclass(frozen=True, eq=False)
class Constant(Scalar):
    """The same `value` for every pair of points."""

    value: Tensor

    def evaluate(self) -> Tensor:
        batch = torch.broadcast_shapes(self.left.shape[:-2], self.right.shape[:-2])
        ones = self.left.new_ones(*batch, self.left.shape[-2], self.right.shape[-2])
        return ones * self.value[..., None, None]

    def products(self) -> list[Product]:
        return [Product(self.value, ())]


@dataclass(frozen=True, eq=False)
class Opaque(Scalar):
    """A kernel known only by `function`, which maps the two sets of points to its matrix."""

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

    def products(self) -> list[Product] | None:
        first, second = self.first.products(), self.second.products()
        return first and second and first + second


@dataclass(frozen=True, eq=False)
class _Multiplied(_Added):
    def evaluate(self) -> Tensor:
        if isinstance(self.second, Constant):
            return self.first.evaluate() * self.second.value[..., None, None]
        return self.first.evaluate() * self.second.evaluate()

    def products(self) -> list[Product] | None:
        first, second = self.first.products() or [], self.second.products() or []
        return [Product(v * w, a + b) for v, a in first for w, b in second] or None


@dataclass(frozen=True, eq=False)
class SymbolicTerm:
    """scalar(s, t) · B. `scale`, `congruence` and `modulated` keep the formula.

    Anything else that a `Term` offers, such as `kernel` or `dense()`, evaluates it.

    Attributes:
        unit: the term at one pair of points where the scalar is 1, which holds B.
    """

    scalar: Scalar
    unit: SeparableTerm | TensorTerm

    @classmethod
    def of(cls, scalar: Scalar, coupling: Tensor) -> "SymbolicTerm":
        """The term with the (d, d) matrix `coupling` as B."""
        return cls(scalar, SeparableTerm(scalar.left.new_ones(1, 1), coupling))

    @property
    def coupling(self) -> Tensor:
        return multiplied_out(self.unit).tensors[1]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        _, d, _, e = self.unit.shape
        return self.scalar.left.shape[-2], d, self.scalar.right.shape[-2], e

    def scale(self, factor: Tensor) -> "SymbolicTerm":
        return replace(self, unit=self.unit.scale(factor))  # type: ignore[arg-type]

    def congruence(self, left: Tensor | None, right: Tensor | None) -> "SymbolicTerm":
        return replace(self, unit=self.unit.congruence(left, right))  # type: ignore[arg-type]

    def evaluated(self) -> Term:
        return replace(self.unit, kernel=self.scalar.matrix)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.evaluated(), name)


Lowered = tuple[Term | SymbolicTerm, ...]
"""A Gram matrix as a sum of terms, of which the separable ones may still be formulas."""


def evaluated(terms: Lowered) -> Terms:
    return tuple(term.evaluated() if isinstance(term, SymbolicTerm) else term for term in terms)


def modulated(terms: Lowered, scalar: Scalar) -> Lowered:
    """Each term times a scalar kernel. A constant one costs no term its structure."""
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


def markov_terms(terms: Lowered) -> Terms | None:
    """The terms as a state space, or None unless all are Matérn kernels of the same times."""
    if (parts := stationary_parts(terms)) is None:
        return None
    times = parts[0][0]
    for part, _ in parts:
        if part.nu not in MARKOV_TERMS or part.left.shape[1:] != (1,):
            return None
        if not (torch.equal(part.left, times.left) and torch.equal(part.right, times.right)):
            return None
    return tuple(
        MARKOV_TERMS[part.nu](part.left[:, 0], part.right[:, 0], part.rates.reshape(()), coupling)
        for part, coupling in parts
    )
