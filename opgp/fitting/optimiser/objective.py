"""What a fit minimises: the negative log density and priors, over one vector of coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .blocks import Array
from .candidate import Candidate
from .formula import density_of

_WHOLE = 45  # coordinates of a block, at most, that are each a group
_GROUPS = 250
_FLOOR = 0.02  # of the curvature, for what neither the data nor a prior constrain


class Curvature(NamedTuple):
    """Of the data and of the priors, each between the groups and for single coordinates."""

    data: Array
    data_diagonal: Array
    prior: Array
    prior_diagonal: Array


class Objective:
    """The curvature is a matrix between groups of coordinates, and a diagonal.

    Each coordinate is a group of its own, unless its block has too many. Then only the block's
    common size is one, and each coordinate is also on the diagonal.

    Attributes:
        evidence: the log density at the last `value`.
    """

    def __init__(self, candidate: Candidate) -> None:
        self.candidate, self.blocks = candidate, candidate.blocks
        sizes = [block.count for block in self.blocks]
        most = _WHOLE
        while sum(size for size in sizes if size <= most) > _GROUPS:
            most = max((size for size in sizes if size < most), default=0)
        for block in self.blocks:
            block.whole = block.count <= most
        self.many = np.repeat([not block.whole for block in self.blocks], sizes)
        self.density = density_of(candidate)
        self.spans = list(self.density.spans.values())

    def centre(self) -> Array:
        """Moves the origin to the modules' values, and returns it."""
        self.candidate.centre()
        self.reach = np.concatenate([block.reach for block in self.blocks])
        self.groups, self.places, count = np.zeros(len(self.reach), int), [], 0
        for block, span in zip(self.blocks, self.spans, strict=True):
            own = np.arange(1, block.count + 1) if block.whole else block.common.astype(int)
            self.groups[span] = own + count * (own > 0)
            self.places.append(slice(count, count := count + own.max()))
        self.of_priors: Array | None = None
        self.information: tuple[Array, Array] | None = None
        return np.zeros(len(self.reach))

    def spread(self, values: Array) -> Array:
        """From the groups to their coordinates."""
        zero = np.zeros((*values.shape[:-1], 1))
        return np.concatenate([zero, values], -1)[..., self.groups]

    def move(self, u: Array) -> None:
        for block, span in zip(self.blocks, self.spans, strict=True):
            block.move(u[span])

    def place(self, u: Array) -> None:
        """Moves there, and gives the modules those values."""
        self.move(u)
        self.density.write()

    def value(self, u: Array, *, tracked: bool = True) -> float:
        """Unless `tracked`, no gradient will be asked for."""
        if self.of_priors is None:
            self.of_priors = self._curvature_of_priors()
        self.move(u)
        self.u = u
        self.evidence = self.density.value(tracked=tracked)
        self.penalties = [block.penalty() for block in self.blocks]
        value = sum(penalty.value for penalty in self.penalties if penalty) - self.evidence
        if self.candidate.priors:
            self.density.write()
            with torch.enable_grad():
                self.log_prior = self.candidate.log_prior()
            value -= self.log_prior.item()
        return value

    def gradient(self) -> Array:
        """At the last `value`."""
        gradient = self.density.gradient()
        if self.candidate.priors:
            gradient += self.density.gradient_of(self.log_prior)
        for penalty, span in zip(self.penalties, self.spans, strict=True):
            if penalty:
                gradient[span] -= penalty.gradient
        return -gradient

    @torch.enable_grad()
    def _curvature_of_priors(self) -> Array:
        """That of the caller's priors between the groups, by finite differences at the origin."""
        count, step, slopes = self.groups.max(), 1e-3, []
        if not self.candidate.priors:
            return np.zeros((count, count))
        for group in range(count + 1):
            self.place(step * (self.groups == group) * (group > 0))
            gradient = self.density.gradient_of(self.candidate.log_prior())
            slopes.append(np.bincount(self.groups, gradient)[1:])
        matrix = np.nan_to_num(slopes[0] - np.array(slopes)[1:]) / step
        values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
        return vectors * values.clip(0) @ vectors.T

    def curvature(self) -> Curvature:
        """At the last `value`, or at the first since `centre` if the density does not follow."""
        assert self.of_priors is not None
        if self.information is None or self.density.follows:
            self.information = self.density.information(
                self.places, lambda change: self.move(self.u + self.spread(change))
            )
        matrix, diagonal = self.of_priors.copy(), np.zeros(len(self.groups))
        for i, penalty in enumerate(self.penalties):
            if penalty:
                own = self.blocks[i].joint_curvature(penalty.curvature)
                matrix[self.places[i], self.places[i]] += own
                diagonal[self.spans[i]] = penalty.curvature
        return Curvature(*self.information, matrix, diagonal)

    def laplace(self, curvature: Curvature) -> tuple[float, Array]:
        """By Laplace's method, the logarithm of the factor by which the data narrow the prior; and
        the precision of the groups.

        Single coordinates share their information in ways that the diagonal does not show, so
        each counts for at most one nat.
        """
        vague = np.repeat([b.vague for b in self.blocks], [b.count for b in self.blocks])
        vague = vague / self.reach**2
        least = np.zeros(self.groups.max() + 1)
        least[self.groups] = vague
        prior = curvature.prior + np.diag(least[1:] + 1e-6)
        posterior = prior + curvature.data
        each = np.log1p(curvature.data_diagonal / (curvature.prior_diagonal + vague))[self.many]
        narrowing = (
            np.linalg.slogdet(posterior)[1] - np.linalg.slogdet(prior)[1] + each.clip(max=2).sum()
        )
        return narrowing / 2, posterior

    def newton(self, curvature: Curvature, gradient: Array) -> Callable[[Array], Array]:
        """The inverse curvature, damped so that no coordinate would go much past its reach."""
        matrix = curvature.data + curvature.prior
        diagonal = curvature.data_diagonal + curvature.prior_diagonal
        damping = abs(gradient) / (1.2 * self.reach) + _FLOOR
        matrix.flat[:: len(matrix) + 1] += np.bincount(self.groups, damping * ~self.many)[1:] + 1e-3
        scale = matrix.diagonal() ** -0.5
        inverse = np.linalg.inv(matrix * scale * scale[:, None]) * scale * scale[:, None]
        if not self.many.any():
            return inverse.dot
        inverse, each = np.pad(inverse, (1, 0)), self.many / (diagonal + damping)
        return lambda v: (inverse @ np.bincount(self.groups, v))[self.groups] + each * v
