"""Scalar kernels that are inner products of a few features, and their formula."""

from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any, ClassVar

from gpytorch.kernels import Kernel
from torch import Tensor

from .symbolic import Constant, Product, Scalar


@dataclass(frozen=True, eq=False)
class Finite(Scalar):
    """φ(s) · φ(t), for r real features φ. Times a Matérn kernel of time, it has a state space.

    Attributes:
        left: the points of the rows, (..., n, p).
        right: the points of the columns, (..., m, p).
        left_features: φ at `left`, (..., n, r).
        right_features: φ at `right`, (..., m, r).
        name: what the kernel stands for, such as "trend" or "season".

    Examples:
        >>> import torch
        >>> from opgp.kernels.finite import Finite
        >>> x = torch.tensor([[1.0], [2.0]])
        >>> Finite(x, x, x, x, "slope").matrix.tolist()
        [[1.0, 2.0], [2.0, 4.0]]
    """

    left_features: Tensor
    right_features: Tensor
    name: str

    def evaluate(self) -> Tensor:
        return self.left_features @ self.right_features.mT

    def products(self) -> None:
        return None


Features = tuple[Tensor, Tensor]
"""Their values at the left points, (..., n, r), and at the right ones, (..., m, r)."""


def products_with_features(scalar: Scalar) -> list[tuple[Product, Features | None]] | None:
    """The kernel as a sum of `Product`s, each perhaps times an inner product of features.

    The result is None if the kernel is not such a sum.
    """
    if (plain := scalar.products()) is not None:
        return [(product, None) for product in plain]
    one: Scalar = Constant(scalar.left, scalar.right, scalar.left.new_ones(()))
    found: list[tuple[Product, Features | None]] = []
    for factors in scalar.expanded():
        products = reduce(mul, (f for f in factors if not isinstance(f, Finite)), one).products()
        if products is None:
            return None
        sides = [(f.left_features, f.right_features) for f in factors if isinstance(f, Finite)]
        found += [(product, reduce(_paired, sides) if sides else None) for product in products]
    return found


def _paired(first: Features, second: Features) -> Features:
    """The features of a product of two kernels."""
    left, right = (a[..., :, None] * b[..., None, :] for a, b in zip(first, second, strict=True))
    return left.flatten(-2), right.flatten(-2)


class FiniteKernel(Kernel):
    """k(s, t) = φ(s) · φ(t). A subclass defines `features`, and has a `name`."""

    name: ClassVar[str]

    def features(self, x: Tensor, origin: Tensor) -> Tensor:
        """φ at points (..., n, p), as (..., n, r).

        A stationary kernel measures x from the point `origin`, which keeps Unix times' digits.
        """
        raise NotImplementedError

    @property
    def has_formula(self) -> bool:
        """Whether `formula` still gives its values, as it does unless `forward` was replaced."""
        return getattr(self.forward, "__func__", None) is FiniteKernel.forward

    def formula(self, x1: Tensor, x2: Tensor) -> Finite:
        """The kernel between points that are cut to `active_dims`."""
        origin = x2[..., :1, :].detach().sum(-2, keepdim=True)  # zero if there are no points
        left = self.features(x1, origin)
        return Finite(x1, x2, left, left if x2 is x1 else self.features(x2, origin), self.name)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        formula = self.formula(x1, x2)
        if diag:
            return (formula.left_features * formula.right_features).sum(-1)
        return formula.evaluate()
