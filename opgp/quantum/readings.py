"""Measured numbers that are linear in the state, and their sufficient statistics at each point."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.observations import Observations
from ..kernels import Coupling
from ..linalg.matrices import slices, sum_rows

EXACT = 1e-12
"""The variance given to a value that is stated to have none."""


@dataclass(frozen=True)
class Readings:
    """Value i is effects[effect[i]] · (1, f) plus noise, for the state f of row[i].

    It is the frequency of an outcome among shots[i] shots, or, if those are zero, a value with
    the stated variances[i]. All the outcomes of a row are listed, seen or not.
    """

    effects: Tensor
    effect: Tensor
    row: Tensor
    values: Tensor
    shots: Tensor
    variances: Tensor

    @classmethod
    def counted(cls, effects: Tensor, effect: Tensor, row: Tensor, counts: Tensor) -> "Readings":
        shots = sum_rows(counts, row, int(row.max()) + 1)[row]
        run = shots > 0
        zeros = torch.zeros_like(shots[run])
        return cls(effects, effect[run], row[run], (counts / shots)[run], shots[run], zeros)

    @classmethod
    def stated(
        cls, effects: Tensor, effect: Tensor, values: Tensor, variances: Tensor
    ) -> "Readings":
        """From tables (rows, q), in which NaN is a gap."""
        seen, scales = ~values.isnan(), effects.square().sum(1)[effect]
        variances = variances.maximum(EXACT * scales.where(scales > 0, 1))[seen]
        row = seen.nonzero()[:, 0]
        return cls(effects, effect[seen], row, values[seen], torch.zeros_like(variances), variances)

    @classmethod
    def joined(cls, parts: Sequence["Readings"], rows: Sequence[int]) -> "Readings":
        """`rows` counts the rows of each part."""
        shifted, effects, start = [], 0, 0
        for part, count in zip(parts, rows, strict=True):
            shifted.append(replace(part, effect=part.effect + effects, row=part.row + start))
            effects, start = effects + len(part.effects), start + count
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in shifted), strict=True)))

    def expected(self, states: Tensor, point: Tensor, power: int = 1) -> Tensor:
        """Each value without noise, for states (points, D²); with `power` 2, from variances."""
        parts = slices(len(self.row), 2**22 // states.shape[1])
        pairs = ((self.effects[self.effect[part]], states[point[self.row[part]]]) for part in parts)
        return torch.cat([(effects**power * state).sum(1) for effects, state in pairs])

    def noise(self, point: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Each value's variance, if the states are believed to have these means and variances.

        An outcome of probability p gets p / shots. As frequencies sum to 1 and so do the model's,
        these independent errors give the same likelihood as the multinomial (diag p - p pᵀ)/shots.
        """
        centre = self.expected(pad(mean, (1, 0), value=1.0), point)
        deviation = self.expected(pad(variance, (1, 0)), point, 2).sqrt()
        at = point[self.row]
        in_all = sum_rows(self.values * self.shots, at, len(mean))[at]
        p = probabilities(centre, deviation) + 0.5 / in_all.clamp_min(1)
        p = p / sum_rows(p, self.row, len(point))[self.row]
        return self.variances.where(self.shots == 0, p / self.shots)

    def pool(self, point: Tensor, noise: Tensor, centres: Tensor) -> "Pooled":
        """Weighted least squares at each point, for the state less its centre."""
        at = point[self.row]
        residuals = self.values - self.expected(pad(centres, (1, 0), value=1.0), point)
        groups = at.argsort(stable=True).split(at.bincount(minlength=len(centres)).tolist())
        found, scatter = [], 0.0
        for rows in groups:
            scale = noise[rows].rsqrt()
            design = self.effects[self.effect[rows], 1:] * scale[:, None]
            target = residuals[rows] * scale
            left, singular, right = torch.linalg.svd(design, full_matrices=False)
            rank = int((singular > 1e-9 * singular[:1]).sum())
            parts = left[:, :rank].T @ target
            scatter += (target - left[:, :rank] @ parts).square().sum().item()
            found.append((right[:rank], parts / singular[:rank], singular[:rank] ** -2))
        directions, values, variances = (
            torch.nn.utils.rnn.pad_sequence(list(column), True, padding)
            for column, padding in zip(zip(*found, strict=True), (0.0, torch.nan, 0.0), strict=True)
        )
        circuits = len(self.row[self.shots > 0].unique())  # the frequencies of each sum to 1
        freedom = len(at) - circuits - int(values.isfinite().sum())
        return Pooled(directions, values, variances, scatter, freedom)


def probabilities(centre: Tensor, deviation: Tensor) -> Tensor:
    """The mean of a normal belief about a probability, given that it is positive."""
    z = centre / deviation.clamp_min(1e-9)
    hazard = (2 / torch.pi) ** 0.5 / torch.special.erfcx(-z / 2**0.5)
    return (centre + deviation * hazard).clamp(0, 1)


@dataclass(frozen=True)
class Pooled:
    """At each point, independent estimates of the state along orthonormal directions.

    Attributes:
        directions: (points, q, d), zero where `values` are NaN.
        scatter: the χ² of the readings about these estimates.
        scatter_freedom: the degrees of freedom of that χ².
    """

    directions: Tensor
    values: Tensor
    variances: Tensor
    scatter: float
    scatter_freedom: int

    @property
    def dispersion(self) -> float:
        """How far readings at one point disagree, in stated variances. Four more degrees of
        freedom at 1 steady it."""
        return max(1.0, (self.scatter + 4) / (self.scatter_freedom + 4))

    @cached_property
    def unmeasured_directions(self) -> Tensor:
        """(k, d): an orthonormal basis of the directions that were measured nowhere."""
        flat = self.directions.flatten(0, 1)
        seen, axes = torch.linalg.eigh(flat.T @ flat)
        return axes[:, seen < 1e-9 * seen[-1]].T

    @cached_property
    def shares(self) -> Tensor:
        """(points, d): how much of each f_a lies along the measured directions, from 0 to 1."""
        return self.directions.square().sum(1)

    @cached_property
    def estimates(self) -> Tensor:
        """(points, d): the least-squares estimate of each f_a, NaN if none of it was measured."""
        values = (self.values.nan_to_num()[:, None] @ self.directions)[:, 0]
        return values.where(self.shares > 1e-6, torch.nan)

    def exact(self, s: Tensor, factor: float, drift: Coupling | None) -> Observations:
        noise = factor * self.variances
        return Observations(
            s, self.values, directions=self.directions, noise=noise, noise_covariance=drift
        )

    def marginal(self, s: Tensor, factor: float, drift: Coupling | None) -> Observations | None:
        """Each f_a's own estimate, without the correlations between their errors.

        None if what was measured somewhere is not a set of whole f_a.
        """
        if (self.shares - self.shares.round()).abs().max() > 1e-6:
            return None
        noise = factor * (self.variances[:, None] @ self.directions.square())[:, 0]
        return Observations(s, self.estimates, noise=noise, noise_covariance=drift)
