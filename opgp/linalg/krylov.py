"""Preconditioned conjugate gradients, and the log-determinant that their coefficients give.

Vectors are (rows, systems, k): each of several independent systems has k right-hand sides.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .matrices import NotPositiveDefinite, diagonal, hermitian_product, mm, slices, white_noise

Operator = Callable[[Tensor], Tensor]


class NotConverged(torch.linalg.LinAlgError):
    """An iterative solver did not reach its tolerance.

    It ran out of iterations, or rounding kept the error from falling. The message says which.
    """


def dots(left: Tensor, right: Tensor) -> Tensor:
    """Re <left, right>, (systems, k)."""
    return (left.conj() * right).real.sum(0)


class LowRank:
    """P_j = I + gains[j] · F F*, for features F (rows, r). It is applied in r · rows operations."""

    def __init__(self, features: Tensor, gains: Tensor) -> None:
        self.features, self.gains = features, gains
        precise = torch.promote_types(features.dtype, torch.float64)
        gram = features.new_zeros(2 * features.shape[1:], dtype=precise)
        for rows in slices(len(features), 2**24 // features.shape[1]):
            part = features[rows].to(precise)
            gram += hermitian_product(part.mH, part)
        if not gram.sum().isfinite():
            raise NotPositiveDefinite("The kernel gave NaN or infinity; check its parameters.")
        values, vectors = torch.linalg.eigh(gram)
        scaled = values.clamp_min(0)[:, None] * gains
        self.vectors, self.logdet = vectors.to(features.dtype), scaled.log1p().sum().to(gains.dtype)
        self.shrink = (gains / (1 + scaled)).to(gains.dtype)[..., None]

    def solve(self, vectors: Tensor) -> Tensor:
        inner = mm(self.vectors.mH, mm(self.features.mH, vectors.flatten(1)))
        inner = (inner.unflatten(1, vectors.shape[1:]) * self.shrink).flatten(1)
        return vectors - mm(self.features, mm(self.vectors, inner)).view(vectors.shape)

    def draw(self, count: int, like: Tensor, generator: torch.Generator) -> Tensor:
        """Vectors of covariance P."""
        plain, inner = (
            white_noise(size, len(self.gains), count, like=like, generator=generator)
            for size in self.features.shape
        )
        inner = (inner * self.gains.sqrt()[:, None]).flatten(1)
        return plain + mm(self.features, inner).view(plain.shape)


class Solution(NamedTuple):
    values: Tensor
    residual: Tensor  # the true one
    iterations: int
    lanczos: list[tuple[Tensor, Tensor]]  # each iteration's α and β, up to the first restart


def conjugate_gradients(
    operator: Operator,
    precondition: Operator,
    rhs: Tensor,
    excess: Callable[[Tensor, Tensor, Tensor], float],
    max_iterations: int,
) -> Solution:
    """Solves until `excess(solution, r, r* P⁻¹ r)` is at most 1 for the true residual r.

    The recurrence's own residual only says when to look. If the true one lags, it restarts there.
    """
    x, r, count, last = torch.zeros_like(rhs), rhs, 0, torch.inf
    lanczos: list[tuple[Tensor, Tensor]] = []
    while True:
        direction = precondition(r)
        size = dots(r, direction)
        if (miss := excess(x, r, size)) <= 1:
            return Solution(x, r, count, lanczos)
        if count >= max_iterations or not miss < 0.9 * last:
            remedy = (
                "Raise max_iterations or rank"
                if count >= max_iterations
                else "Rounding keeps it from falling: use double precision or more noise"
            )
            raise NotConverged(
                f"After {count} iterations of conjugate gradients the error is {miss:.3g} times "
                f"the tolerance. {remedy}, or raise the tolerance of solver=Iterative(...)."
            )
        first, last, floor = count == 0, miss, torch.finfo(size.dtype).eps ** 2 * size
        while count < max_iterations:
            image, live = operator(direction), size > floor
            curvature = dots(direction, image)
            if not (curvature[live] > 0).all():
                raise NotPositiveDefinite("The covariance of the observations is not positive.")
            alpha = torch.where(live, size / curvature, 0)
            x, r = x + alpha * direction, r - alpha * image
            smoothed, before = precondition(r), size
            size = dots(r, smoothed)
            beta = torch.where(live, size / before, 0).clamp_min(0)
            direction, count = smoothed + beta * direction, count + 1
            lanczos += [(alpha, beta)] * first
            if excess(x, r, size) <= 0.9 or not live.any():
                break
        r = rhs - operator(x)


def log_quadratures(lanczos: list[tuple[Tensor, Tensor]]) -> Tensor:
    """e₁ᵀ log(T) e₁ for each right-hand side, where T is the Lanczos matrix of P⁻¹ C."""
    alpha, beta = (torch.stack(parts, -1).double() for parts in zip(*lanczos, strict=True))
    live = alpha > 0
    inverse = torch.where(live, 1 / alpha, 1)
    matrix = torch.diag_embed((beta.sqrt() * inverse)[..., :-1] * live[..., 1:], offset=-1)
    diagonal(matrix).add_(inverse)[..., 1:].add_((beta * inverse)[..., :-1] * live[..., 1:])
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors[..., 0, :].square() * values.clamp_min(1e-300).log()).sum(-1)
