"""The candidates that are compared when the caller gives no kernel.

Each family is tried only where cheap evidence says that it may matter, and each candidate starts
where a similar one ended.
"""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import ConstantKernel, Kernel, MaternKernel, RBFKernel, ScaleKernel
from torch import Tensor

from .._utils.arrays import spread
from ..kernels import Bump, Covariance, OperatorKernel, Season, Separable, Trend
from ..kernels.categorical import with_categories
from ..kernels.periodogram import periods
from ..kernels.scalar import scalar_gram
from ..linalg.matrices import mm
from ..solvers import StateSpace
from .noise_forms import VARYING
from .optimiser.candidate import Candidate
from .optimiser.subsets import DENSE_FLOPS
from .residuals import Residuals
from .search import SEARCH_FLOPS, Comparison, Fitted
from .starts import as_table

LONG = 1000
"""A series of more points is fitted with kernels that have a state space."""

WIDE = 45
"""Of more columns, the lengthscales are learned for only one kernel at a time."""

ROUGH, FIRST, SMOOTH, RBF = "Matérn-1/2", "Matérn-3/2", "Matérn-5/2", "RBF"
TIED = ", one lengthscale"

_NU = {ROUGH: 0.5, FIRST: 1.5, SMOOTH: 2.5, RBF: None}
_LENGTH = {ROUGH: 2.0, FIRST: 1.0, SMOOTH: 0.7, RBF: 0.45}  # at which they look alike
_NEARLY = 8.0  # nats below the best, within which a rough guess is worth a fit
_BUMPS = 3
_CHEAP = 1e9  # operations a step, up to which bumps are sought


class Columns(NamedTuple):
    """For each column of x, its name if it is categorical; and the columns that are times."""

    categorical: Sequence[str | None]
    times: Sequence[int]


@dataclass
class Menu:
    """Makes the candidates of one comparison."""

    found: Comparison
    columns: Columns

    def __post_init__(self) -> None:
        self.training = self.found.training
        self.data = self.training.data
        self.p, self.d = self.data.x.shape[1], self.data.d
        self.points = len(self.data.layout.distinct)
        self.free = self.training.solver is None
        self.chain = self.free and self.p == 1 and self.points > LONG

    # Parts

    def base(self, smoothness: str, lengthscale: Tensor | None = None, **options: Any) -> Kernel:
        nu, options = _NU[smoothness], options or {"ard_num_dims": self.p}
        kernel = (RBFKernel(**options) if nu is None else MaternKernel(nu, **options)).to(
            self.data.x
        )
        if lengthscale is not None:
            kernel.lengthscale = lengthscale
        return kernel

    def scaled(self, kernel: Kernel, share: float, name: str | None = None) -> Kernel:
        result = ScaleKernel(kernel).to(self.data.x)
        result.outputscale = self.data.x.new_tensor(share)
        if name:
            result.name = name
        return result

    def coded(self, kernel: Kernel) -> Kernel:
        return with_categories(kernel, self.columns.categorical)

    def term(self, kernel: Kernel) -> Separable:
        coupling = Covariance(self.d, complex=self.training.complex)
        return Separable(self.coded(kernel), coupling).to(self.data.x)

    def attempt(self, name: str, candidate: Candidate) -> Fitted:
        varies = hasattr(candidate.parts.noise, "raw_levels")
        return self.found.attempt(name + VARYING * varies, candidate)

    def affordable(self, name: str, candidate: Candidate) -> Fitted | None:
        """`attempt`, unless a step would cost too much."""
        self.training.use(candidate, self.found.rows)
        with suppress(MemoryError):
            if candidate.cost <= DENSE_FLOPS:
                return self.attempt(name, candidate)
        return None

    def single(self, smoothness: str, tied: bool) -> Fitted | None:
        """The better fit of that one kernel, under either noise."""
        names = (smoothness + TIED * tied + noise for noise in ("", VARYING))
        fits = [self.found[name] for name in names if name in self.found]
        return max(fits, key=lambda fitted: fitted.score, default=None)

    def best_single(self, among: Sequence[str] = tuple(_NU)) -> tuple[str, bool, Fitted]:
        fits = ((s, tied, self.single(s, tied)) for s in among for tied in (False, True))
        return max(((s, tied, f) for s, tied, f in fits if f), key=lambda each: each[2].score)

    @torch.no_grad()
    def vary(self, smoothness: str, tied: bool, like: str, old: Fitted) -> Fitted:
        """One kernel, started from the fit `old` of the smoothness `like`."""
        candidate = self.training.begin(self.term(self.base(smoothness)), scan=False)
        candidate.start_as(old.candidate, kernel=True)
        base = stationary(candidate.parts.kernel)[0]
        block = candidate.block_of(base.raw_lengthscale)
        if tied and not block.tied:
            logs = base.lengthscale.log() - base.lengthscale.new_tensor(block.expected)
            base.lengthscale = base.lengthscale / (logs - logs.mean()).exp()
        block.tied = tied
        base.lengthscale = base.lengthscale * _LENGTH[smoothness] / _LENGTH[like]
        return self.attempt(smoothness + TIED * tied, candidate)

    # Families

    def first(self) -> None:
        """Many columns start with one lengthscale for all."""
        tied = self.p > max(4, self.points / 10)
        candidate = self.training.begin(self.term(self.base(FIRST)), tied=tied)
        self.found.rows = self.training.subset(candidate, SEARCH_FLOPS / (3 if self.chain else 1))
        self.attempt(FIRST + TIED * tied, candidate)

    def singles(self) -> None:
        """One lengthscale or one for each column, and then smoother or rougher while that gains."""
        _, tied, first = self.best_single()
        lengths = stationary(first.parts.kernel)[0].raw_lengthscale
        if tied or (self.p > 1 and self.points < 40 * self.p and _alike(first, lengths)):
            self.vary(FIRST, not tied, FIRST, first)
        _, tied, first = self.best_single()
        smooth = self.vary(SMOOTH, tied, FIRST, first)
        if smooth.score < first.score + 1:
            self.vary(ROUGH, tied, FIRST, first)
        # An RBF kernel has no state space, so on a long series it would cost far more.
        no_rbf = self.chain or isinstance(self.training.solver, StateSpace)
        if smooth.score > first.score - 1 and not no_rbf:
            self.vary(RBF, tied, SMOOTH, smooth)

    def simple(self) -> None:
        """Noise alone, and a straight line, where the signal takes few degrees of freedom."""
        peak = self.best_single()[2].outcome.peak
        if not (self.training.excess_noise or self.data.has_known_noise) or peak is None:
            return
        freedom = peak.objective.density.freedom / self.d
        if (
            freedom < 2 * self.p + 4
            and self.points > self.p + 1
            and not any(self.columns.categorical)
        ):
            line = self.training.begin(self.term(Trend()))
            if self.training.likelihoods:  # their scales start at that of the data, far too wide
                line.start_as(self.best_single()[2].candidate)
            self.attempt("linear", line)
        moments = self.training.moments
        alone = -(moments.counts * (math.tau * math.e * moments.variances).log()).sum().item() / 2
        if freedom < 5 or (self.d == 1 and alone > self.found.leader.score - _NEARLY):
            level = ConstantKernel().to(self.data.x).requires_grad_(False)
            kernel = Separable(level, moments.covariance).to(self.data.x)
            self.attempt("noise alone", self.training.begin(kernel))

    def sums(self) -> None:
        """The roughest kernel plus a smooth one."""
        if self.points < 15 * min(self.p + 1, 8) or self.p > WIDE:
            return
        smoothness, tied, _ = self.best_single((SMOOTH, RBF))
        like, _, best = self.best_single()
        kernel = self.term(ScaleKernel(self.base(ROUGH)) + self.base(smoothness))
        candidate = self.training.begin(kernel, scan=False, tied=tied)
        candidate.start_as(best.candidate)
        with torch.no_grad():
            rough, slow = stationary(kernel)
            lengths = stationary(best.parts.kernel)[0].lengthscale / _LENGTH[like]
            is_rough = like == ROUGH
            rough.lengthscale = lengths * (0.7 if is_rough else 1)
            slow.lengthscale = lengths * _LENGTH[smoothness] * (1 if like == smoothness else 1.5)
            kernel.coupling.approximate(
                best.parts.kernel.coupling.matrix * (0.5 if is_rough else 1)
            )
            kernel.base_kernel.kernels[0].outputscale = lengths.new_tensor(
                0.5 if is_rough else 0.02
            )
        self.attempt(f"{ROUGH} + {smoothness}" + TIED * tied, candidate)

    def seasons(self) -> None:
        """A trend, seasons and a rest, for the periods that the periodogram of a time shows."""
        if (y := as_table(self.data)) is None:
            return
        least = -3 if self.points <= 60 else 0  # a few cycles show little gain, and cost little
        for column in self.columns.times:
            times, on = self.data.x[:, column], {"active_dims": [column]} if self.p > 1 else {}
            lengths = [period.length for period in periods(times, y, 3) if period.gain > least]
            for count in range(1, len(lengths) + 1):
                self._seasonal(lengths[:count], on, spread(times[:, None]), count == len(lengths))
            self._trended(on, spread(times[:, None]))

    def _seasonal(self, lengths: list[float], on: dict, width: Tensor, last: bool) -> None:
        def attempt(trend: str, season: str, like: Fitted | None) -> Fitted | None:
            parts = [self.scaled(Trend(**on), 0.5, "trend")]
            if "curved" in trend:
                parts[0] = Trend(**on) + self.scaled(self.base(SMOOTH, 4 * width, **on), 1.0)
                parts[0] = self.scaled(parts[0], 0.5, "trend")
            for length in lengths:
                wave = Season(length, **on)
                if "drifting" in season:
                    wave = wave * self.base(FIRST, 8 * width, **on)
                if "growing" in season:
                    wave = wave * Trend(**on)
                parts.append(self.scaled(wave, 0.3 / len(lengths), "season"))
            short = self.data.x.new_full((self.p,), min(lengths)) if self.p == 1 else None
            parts.append(
                self.scaled(self.base(ROUGH if self.p == 1 else SMOOTH, short), 0.02, "rest")
            )
            candidate = self.training.begin(self.term(reduce(add, parts)))
            if like is not None:
                _continue(candidate, like.candidate)
            count = f"{len(lengths)} " * (len(lengths) > 1)
            name = f"{trend} + {count}{season}{'s' * bool(count)} + rest"
            return self.affordable(name, candidate)

        best, trend = attempt("trend", "season", None), "trend"
        if best is None or not (last or best is self.found.leader):
            return
        if (curved := attempt("curved trend", "season", best)) and curved.score > best.score:
            best, trend = curved, "curved trend"
        if best.score > self.found.leader.score - 3 * _NEARLY:
            drifting = attempt(trend, "drifting season", best)
            if drifting and drifting.score > best.score:
                attempt(trend, "growing drifting season", drifting)

    def _trended(self, on: dict, width: Tensor) -> None:
        """A straight line plus the best single kernel, where the line explains much."""
        smoothness, tied, single = self.best_single()
        if self.found.leader.score > single.score + _NEARLY or self.points < 10:
            return
        x, y = self.data.x[:, on.get("active_dims", [0])], self.data.values.real
        x, y = (x - x.mean(0)) / width, (y - y.nanmean(0))
        if not ((x * y).nanmean(0).square() > 0.5 * y.square().nanmean(0)).any():
            return
        rest = self.scaled(self.base(smoothness), 0.1, "rest")
        kernel = self.term(self.scaled(Trend(**on), 1.0, "trend") + rest)
        self.attempt(f"trend + {smoothness}", self.training.begin(kernel, tied=tied))

    def bumps(self) -> None:
        """Short terms that act near the places where the errors are large, while each gains."""
        if self.p > 3 or any(self.columns.categorical) or self.found.leader.candidate.cost > _CHEAP:
            return
        last = self.found.steady.leader
        places: list[tuple[Tensor, Tensor, float]] = []
        short = stationary(self.best_single()[2].parts.kernel)[0].lengthscale.detach()
        training = replace(self.training, variation=None)
        while len(places) < _BUMPS and (place := self._trouble(last)):
            places.append(place)
            terms = [
                self.scaled(Bump(*at[:2]) * self.base(FIRST, short.minimum(at[1])), at[2], "bump")
                for at in places
            ]
            candidate = training.begin(self.term(reduce(add, terms, self.base(SMOOTH))), scan=False)
            candidate.start_as(last.candidate)
            if places[1:]:
                _continue(candidate, last.candidate)
            name = f"{SMOOTH} + {len(places)} bump{'s' * (len(places) > 1)}"
            fitted = self.attempt(name, candidate)
            if _is_spike(candidate, terms[-1]):
                del self.found[name]
                return
            # A bump can mimic noise that is loud in one place, so it must win by far to replace it.
            rivals = [rival.score for rival in self.found.values() if rival.varies]
            if all(fitted.score > score + _NEARLY for score in rivals):
                self.training.variation = None
            if fitted.score < last.score + 1:
                return
            last = fitted

    @torch.no_grad()
    def _trouble(self, fitted: Fitted) -> tuple[Tensor, Tensor, float] | None:
        """A peak shortens the lengthscale and lowers the noise until no error shows it. So the
        errors are those of a longer lengthscale, and then of that with much noise."""
        parts, before = fitted.parts, copy.deepcopy(fitted.parts.state_dict())
        background = stationary(parts.kernel)[0]
        background.lengthscale = 3 * background.lengthscale
        place = Residuals.of(fitted.candidate).trouble()
        if place is None and isinstance(parts.noise, Covariance):
            parts.noise.approximate(0.5 * self.training.moments.covariance)
            place = Residuals.of(fitted.candidate).trouble()
        parts.load_state_dict(before)
        return place


@torch.no_grad()
def _is_spike(candidate: Candidate, term: Kernel) -> bool:
    """Whether that scalar term explains under three points, which is an outlier's doing."""
    x, weights = candidate.problem.x, candidate.solver.condition(candidate.problem).weights[..., 0]
    near = scalar_gram(term, x[:, None], x[:, None]).flatten().topk(min(200, len(x))).indices
    values = mm(scalar_gram(term, x[near], x[near]), weights[near])
    sizes = (
        mm(values, candidate.parts.kernel.coupling.matrix.T) / candidate.variances.sqrt()
    ).norm(dim=1)
    first, _, third = sizes.topk(3).values
    return bool(third < 0.1 * first)


def stationary(kernel: OperatorKernel) -> list[Any]:
    return [part for part in kernel.modules() if isinstance(part, MaternKernel | RBFKernel)]


def _alike(fitted: Fitted, raw: Tensor) -> bool:
    """Whether the lengthscales lie so close that one for all may do."""
    block = fitted.candidate.block_of(raw)
    return bool((block.log - block.expected).std() < 1.2)


@torch.no_grad()
def _continue(candidate: Candidate, old: Candidate) -> None:
    """Starts a sum where a similar one ended, in each parameter that has the same place in both."""
    candidate.start_as(old)
    own, theirs = candidate.parts.kernel.state_dict(), old.parts.kernel.state_dict()
    for name in own.keys() & theirs.keys():
        own[name].copy_(theirs[name])
    seasons = ([k for k in c.parts.modules() if isinstance(k, Season)] for c in (candidate, old))
    for season, earlier in zip(*seasons, strict=True):
        season.load_state_dict(earlier.state_dict())
