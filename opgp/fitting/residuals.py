"""Cheap evidence, from a model's leave-one-out errors, of what it misses."""

import math
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.arrays import rounding_of, some, spread
from ..data.observations import Observations
from ..kernels.varying import knot_features
from ..linalg.matrices import identity, squared_modulus
from .optimiser.candidate import Candidate
from .training import Variation

_GROSS = (8.0, 0.5), (20.0, 0.15)
"""An error is gross beyond so many typical errors, and so much of its output's spread."""

_MOST = 0.15  # of an output's values may be suspects
_LEAST = 8  # values, below which an output has none
_NEAR = 5  # points that must agree on a peak or a jump
_DENSE = 1000  # values, up to which each output may have its own level of noise


class Residuals(NamedTuple):
    """Of each value from all the others, (n, q), with NaN at the gaps.

    Attributes:
        errors: their sizes.
        scores: those over their deviations.
    """

    data: Observations
    errors: Tensor
    scores: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, candidate: Candidate, whole: Observations | None = None) -> "Residuals":
        """`whole` has the same rows, and values where the candidate's data have gaps."""
        data, law = candidate.problem.data, candidate.held_out("entry")
        shape = data.values.shape
        mean, variance = law.mean.reshape(shape), law.variance.reshape(shape)
        if whole is not None and (hidden := whole.observed & ~data.observed).any():
            rows = hidden.any(1)
            plain = candidate.posterior.detach().observed(whole.take(rows))
            mean[hidden] = plain.mean.reshape(-1, shape[1])[hidden[rows]]
            variance[hidden] = plain.variance.reshape(-1, shape[1])[hidden[rows]]
        errors = ((whole or data).values - mean).abs()
        return cls(whole or data, errors, errors / variance.sqrt())

    def suspects(self, known: Tensor, held: Tensor | None = None) -> Tensor:
        """Gross outliers: those `known` that are still far out, and the worst of the others.

        Only the rows `held` out from a network, if there is one, say what errors are typical.
        """
        outputs = self.data.outputs
        ignored = known if held is None else known | ~held[:, None]
        typical = _by_output(self.scores.masked_fill(ignored, torch.nan), outputs, self.data.d)
        real = self.data.values.real
        sizes = _by_output(
            (real - _by_output(real, outputs, self.data.d)).abs(), outputs, self.data.d
        )
        counts = outputs[self.data.observed].bincount(minlength=self.data.d)
        scores = (self.scores / (1.48 * typical).clamp_min(0.1)).nan_to_num()
        far = reduce(or_, ((scores > a) & (self.errors > 1.48 * b * sizes) for a, b in _GROSS))
        far |= ~known & (scores > 4.5) & (self.errors > 3 * sizes)  # they may hide one another
        far &= (sizes > 0) & (counts[outputs] >= _LEAST)
        while not torch.equal(far, far := self._stands_out(far, outputs)):
            continue  # one that is cleared may clear its neighbour
        # One outlier throws off the rest of its row, and its neighbours.
        scores = scores * (far & ~known)
        worst = (scores == scores.amax(1, keepdim=True)) & (scores > scores.max() / 3)
        found = far & (known | worst)
        few = outputs[found].bincount(minlength=self.data.d) <= (_MOST * counts).clamp_min(1)
        return found.where(few[outputs], known & far)

    def _stands_out(self, far: Tensor, outputs: Tensor) -> Tensor:
        """Which of the `far` values miss by much more than their nearest others differ. At a steep
        end or a jump a model may miss by far, but the values change fast there too."""
        x, y = (self.data.x - self.data.x[:1]) / spread(self.data.x), self.data.values
        result = torch.zeros_like(far)
        for output in outputs[far].unique().tolist():
            own, others = far & (outputs == output), self.data.observed & ~far & (outputs == output)
            near, here = x[others.nonzero()[:, 0]], x[own.nonzero()[:, 0]]
            if not len(near):
                continue
            count, pieces = min(_NEAR - 1, len(near)), here.split(max(2**22 // len(near), 1))
            nearest = torch.cat([torch.cdist(a, near).topk(count, 1, False)[1] for a in pieces])
            around, offsets = y[others][nearest], near[nearest] - here[:, None]
            widths = (around[:, None] - around[..., None]).abs().amax((1, 2))
            at_edge = offsets.mean(1).norm(dim=-1) > 0.95 * offsets.norm(dim=-1).mean(1)
            result[own] = self.errors[own] > torch.where(at_edge, 8, 3) * widths
        return result

    def variation(self, skipped: list[bool], *, certain: bool = False) -> Variation | None:
        """How the noise seems to vary along the columns that are not `skipped`, if it does.

        If it is `certain` to, that is along the likeliest column at least.
        """
        used = some(self.data.layout.rows, 2000)
        x, squares, (n, q) = self.data.x[used], self.scores[used].square(), self.scores[used].shape
        low, high = x.aminmax(dim=0)
        columns = ((high > low) & ~low.new_tensor(skipped, dtype=torch.bool)).nonzero()[:, 0]
        few = n < (_LEAST if certain else 40 + len(columns))
        if few or not 0 < len(columns) * n <= 1e6 or rounding_of(self.data.values[used]).any():
            return None
        x, shares = x[:, columns], torch.linspace(0, 1, min(max(n // 12, 4), 12)).to(x)
        ranked = x.sort(0).values[(shares * (n - 1)).round().long()].T
        knots = 0.9 * ranked + 0.1 * torch.lerp(low[columns, None], high[columns, None], shares)
        features = knot_features(x, knots).transpose(0, 1)
        rows = squares.nanmean(1, keepdim=True)
        gains = _gains(features, torch.cat([rows, squares], 1) if q > 1 else rows) - math.log(
            len(columns)
        )
        each = gains[:, 1:].clamp_min(0).sum(1) - math.log(q + 1)
        apart = q > 1 and 60 <= n <= _DENSE / q and self.data.directions is None
        apart = apart and bool(each.max() > gains[:, 0].max() + 2 * q)
        best = (each if apart else gains[:, 0]).topk(
            min(1 if apart else 1 + n // 100, 3, len(columns))
        )
        chosen = best.indices[best.values > max(2.0, n / 100)].sort().values
        chosen = best.indices[:1] if certain and not len(chosen) else chosen
        if not len(chosen) or (knots[chosen].diff() <= 0).any():
            return None
        return Variation(columns[chosen].tolist(), knots[chosen], apart)

    def trouble(self) -> tuple[Tensor, Tensor, float] | None:
        """Of a place where several errors are large, if there is one: the centre, the width, and
        the largest square of a value there, in units of the outputs' variances."""
        rows = self.data.layout.rows
        x, squares = self.data.x[rows], self.scores[rows].square().nanmean(1)
        if len(x) < 4 * _NEAR:
            return None
        units, worst = spread(x), squares.topk(min(20, len(x))).indices
        nearest = torch.cdist((x[worst] - x[:1]) / units, (x - x[:1]) / units).topk(_NEAR, 1, False)
        levels = squares[nearest.indices].topk(2).values[:, 1]
        best = levels.argmax()
        chance = (20 + 4 * math.log(len(x))) * squares.median()
        if not levels[best] > chance or not nearest.values[best, -1] > 0:
            return None
        near, y = nearest.indices[best], self.data.values[rows]
        shares, heights = squares[near] / squares[near].sum(), squared_modulus(y - y.nanmean(0))
        size = (heights / heights.nanmean(0))[near].nan_to_num().max().clamp_min(1).item()
        centre = x[near[0]] + shares @ (x[near] - x[near[0]])
        return centre, 1.5 * nearest.values[best, -1] * units, size


def _by_output(values: Tensor, outputs: Tensor, d: int) -> Tensor:
    """For each value, the median of those of its output."""
    if values.shape[1] == d and (outputs == torch.arange(d, device=outputs.device)).all():
        return values.nanmedian(0).values.expand(values.shape)
    return torch.stack([values.where(outputs == j, torch.nan).nanmedian() for j in range(d)])[
        outputs
    ]


def _gains(features: Tensor, squares: Tensor) -> Tensor:
    """For features (c, n, k) and squared scores (n, q), the log evidence (c, q) that their
    logarithms depend on those features. Logarithms keep a few outliers from deciding."""
    gains = []
    for column in squares.T:
        seen = ~column.isnan()
        logs = (column[seen] + 0.05 * column.nanmedian() + 1e-30).log()
        logs, design = logs - logs.mean(), features[:, seen] - features[:, seen].mean(1, True)
        ratio = 0.2 / logs.square().mean().clamp_min(1e-3)
        inner = identity(design.shape[-1], design) + ratio * design.mT @ design
        pull = (design.mT @ logs)[..., None]
        explained = ratio * (pull * torch.linalg.solve(inner, pull)).sum((1, 2))
        share = (explained / logs.square().sum().clamp_min(1e-30)).clamp_max(0.999)
        gains.append((-len(logs) * (-share).log1p() - inner.logdet()).nan_to_num() / 2)
    return torch.stack(gains, 1)
