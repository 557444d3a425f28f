"""Exact dependence in a table, which would otherwise count as evidence that there is no noise."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._utils.arrays import pack, some, spread
from ..data.layout import first_equal
from ..data.observations import Observations
from ..kernels import Separable
from ..kernels.algebra import InUnits
from ..kernels.couplings import Lifted
from ..kernels.means import Mean
from ..linalg.matrices import identity, mm, squared_modulus
from ..models.average import Parts

_EXACT = 1e-6  # of a column's variance: rounding to three digits leaves less
_SPARE = 5  # rows beyond those that any columns would fit


def pasted_rows(data: Observations) -> Tensor | None:
    """For each row the first that it copies, or None if repeats are no more alike than chance."""
    points, rows = first_equal(data.x), torch.arange(len(data), device=data.x.device)
    if torch.equal(points, rows):
        return None
    y, seen = data.values.nan_to_num(), data.observed
    extras = [t for t in (data.directions,) if t is not None]
    labels = torch.cat([data.x, seen, *(pack(t).flatten(1) for t in extras)], 1)
    points, originals = first_equal(labels), first_equal(torch.cat([labels, pack(y).flatten(1)], 1))
    used = seen.any(1)
    repeats, copies = int(((points != rows) & used).sum()), int(((originals != rows) & used).sum())
    if not copies:
        return None
    # Values that are counts, or are rounded, tie by chance: about as often as those of neighbours
    # do, or once in so many steps as lie between replicates.
    distinct = rows[(points == rows) & used]
    x, few = data.x / spread(data.x), some(distinct, 300)
    nearest = torch.cdist(x[few], x[some(distinct, 5000)]).topk(min(2, len(distinct)), 1, False)[1]
    chance = (y[few] == y[some(distinct, 5000)[nearest[:, -1]]]).all(1).double().mean().item()
    if (others := (points != rows) & (originals == rows) & used).any():
        gaps = pack(y).flatten(1).sort(0).values.diff(dim=0)
        steps = gaps.where(gaps > 0, torch.inf).amin(0)
        widths = pack(y - y[points]).flatten(1)[others].abs().median(0).values
        among = (steps / (2 * widths)).clamp_max(1).prod().item()
        chance = among if others.sum() >= 3 else max(chance, among)
    expected = repeats * chance
    plausible = copies <= expected + 3 * (expected * (1 - chance)) ** 0.5
    plausible |= chance > 0.05 and copies < 0.97 * repeats  # replicates tie more than neighbours
    return None if plausible else originals.where(used, rows)


class Derived(NamedTuple):
    """y = transform · y[kept] + slopes · x + offset, but for errors of the variances `rest`."""

    kept: list[int]
    transform: Tensor
    slopes: Tensor
    offset: Tensor
    rest: Tensor

    @classmethod
    def of(cls, data: Observations) -> "Derived | None":
        """None unless some outputs follow from earlier ones and from x, and others do not."""
        complete = data.observed.all(1)
        x, y, d = data.x[complete].double(), data.values[complete], data.d
        if d < 2 or len(y) < d + _SPARE:
            return None
        y = y.to(torch.promote_types(y.dtype, x.dtype))
        inputs = x if len(y) >= 2 * (x.shape[1] + d) and not y.is_complex() else x[:, :0]
        table, p = torch.cat([inputs.to(y.dtype), y], 1), inputs.shape[1]
        centre, units = table.mean(0), (table - table[:1]).std(0, correction=0)
        unit = (table - centre) / units.where(units > 0, torch.inf) / len(y) ** 0.5
        left = squared_modulus(torch.linalg.qr(unit, mode="r").R.diagonal())
        derived = ((left < _EXACT) & (units > 0))[p:]
        if not derived.any() or not (~derived & (units[p:] > 0)).any():
            return None
        parents = torch.cat([derived.new_ones(p), ~derived])
        weights = torch.linalg.pinv(unit[:, parents], rtol=1e-10) @ unit[:, p:]
        weights = weights.where(weights.abs() > 1e-7, 0)
        errors = squared_modulus(unit[:, p:] - unit[:, parents] @ weights).sum(0)
        # What follows from x alone would have no error bar, so it must follow to the last digit.
        limit = torch.full_like(errors, _EXACT).where(weights[p:].any(0), 1e-20)
        if (errors > limit)[derived].any() or weights.abs().max() > 100:
            return None
        weights = (weights * units[p:] / units[parents].where(units[parents] > 0, 1)[:, None]).T
        weights[~derived] = identity(p + d, weights)[p:, parents][~derived]
        slopes = torch.cat([weights[:, :p].real, x.new_zeros(d, x.shape[1] - p)], 1)
        floor = 1e-9 if data.x.dtype == torch.float64 else 1e-4
        return cls(
            (~derived).nonzero()[:, 0].tolist(),
            weights[:, p:],
            slopes,
            centre[p:] - weights @ centre[parents],
            (errors + floor) * units[p:].square() * derived,
        )

    def reduced(self, data: Observations) -> Observations:
        return Observations(data.x, data.values[:, self.kept])

    def outliers(self, mask: Tensor) -> Tensor:
        """What follows from an outlier is one too."""
        return (mask[:, None] & (self.transform != 0)).any(-1)

    @torch.no_grad()
    def lifted(self, parts: Parts) -> Parts:
        """The model of all outputs."""
        kernel, like, constant = parts.kernel, parts.mean.raw_constant, parts.mean.constant
        if type(kernel) is Separable:
            kernel.coupling = Lifted(kernel.coupling, self.transform, 0 * self.rest)
        else:
            kernel = InUnits(kernel, self.transform.mH)
        wide = constant.to(torch.promote_types(constant.dtype, torch.float64))
        offset = self.offset + mm(self.transform, wide[:, None])[:, 0]
        mean = Mean(offset, learned=like.requires_grad)
        if self.slopes.any():
            line = nn.utils.skip_init(nn.Linear, *self.slopes.shape[::-1]).to(self.slopes)
            line.load_state_dict({"weight": self.slopes, "bias": offset})
            mean = Mean(line.requires_grad_(False))
        noise = parts.noise and Lifted(parts.noise, self.transform, self.rest)
        return Parts(kernel, mean, noise).to(like).train(kernel.training)
