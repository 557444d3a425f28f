"""The Kalman filter and its adjoint, for one stretch of a chain x_t = A_t x_(t-1) + N(0, Q_t),
y_t = H_t x_t + N(0, R_t). Arrays are (steps, chains, rows, columns).

The adjoint recursions are de Jong's (1989). They invert no covariance of the state, so times may
repeat and couplings be singular.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .matrices import NotPositiveDefinite, cholesky, diagonal, factor_logdet
from .scans import around, arranged, matrix_scan, product, riccati_scan, shifted, vector_scan


def _inverse(covariance: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """With the log-determinant of all. A variance at the rounding level `floor` is a failure."""
    if not (diagonal(covariance).real > floor).all():
        raise NotPositiveDefinite("the covariance is not positive definite")
    if covariance.shape[-1] == 1:
        return 1 / covariance, covariance.real.log().sum()
    factor = cholesky(covariance)
    return arranged(torch.cholesky_inverse(factor)), factor_logdet(factor)


class Adjoint(NamedTuple):
    """The gradients of the log-determinant in each Q_t and in each R_t, and the covariance of
    the pull of later values on each filtered state."""

    state: Tensor
    noise: Tensor
    later: Tensor


class Stretch:
    """Filters the covariances from `start`, that of the state before the first step.

    Attributes:
        predicted: each state's covariance given the earlier observations.
        filtered: the same, given its own observation too.
    """

    def __init__(
        self, a: Tensor, q: Tensor, h: Tensor, r: Tensor, start: Tensor, floor: Tensor
    ) -> None:
        self.a, self.h, self.ahead = a, h, product(h, a)
        seen = product(h, q)
        precision = _inverse(product(seen, h.mH) + r, floor)[0]
        gain = product(seen.mH, precision)
        self.filtered = riccati_scan(
            a - product(gain, self.ahead),
            q - product(gain, seen),
            around(self.ahead.mH, precision),
            start,
        )
        self.predicted = around(a, shifted(start, self.filtered)) + q
        seen = product(h, self.predicted)
        self.precision, self.logdet = _inverse(product(seen, h.mH) + r, floor)
        self.gain = product(seen.mH, self.precision)
        self.loop = a - product(self.gain, self.ahead)

    def forward(self, y: Tensor, mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The innovations times their precisions; the filtered means before each step; the last."""
        means = vector_scan(self.loop, product(self.gain, y), mean)
        before = shifted(mean, means)
        return product(self.precision, y - product(self.ahead, before)), before, means[-1]

    def backward(self, weighted: Tensor, pull: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """C⁻¹ y; the pull of later values on each state, the last being `pull`; that passed on."""
        pulls = vector_scan(self.loop.mH, product(self.ahead.mH, weighted), pull, reverse=True)
        later = _later(pulls, pull)
        return weighted - product(self.gain.mH, later), later, pulls[0]

    def adjoint(self, curvature: Tensor) -> tuple[Adjoint, Tensor]:
        """The same for the covariance of the pull."""
        own = around(self.ahead.mH, self.precision)
        before = matrix_scan(self.loop.mH, own, curvature, reverse=True)
        after = _later(before, curvature)
        kept = -product(self.gain, self.h)
        diagonal(kept).add_(1)
        state = around(self.h.mH, self.precision) + around(kept.mH, after)
        return Adjoint(state, self.precision + around(self.gain.mH, after), after), before[0]


def _later(values: Tensor, last: Tensor) -> Tensor:
    result = torch.empty_like(values)
    result[:-1], result[-1] = values[1:], last
    return result
