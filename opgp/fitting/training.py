"""From a kernel to a trained model: the start, and training on some rows or on all."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import rounding_of, spread
from .._utils.modules import independent_copy
from ..data.observations import NoiseSource, Observations
from ..kernels import Coupling, Covariance, OperatorKernel, VaryingNoise, Warped
from ..kernels.means import Mean
from ..kernels.scalar import active, distances
from ..kernels.start import has_open_lengthscale, is_untouched, start_periods
from ..likelihoods.outputs import Likelihoods
from ..models.average import Parts
from ..models.likelihood import noise_for
from ..models.moments import Moments
from ..models.transforms import MAX_ROUNDS, Transform, fitted_levels, have_settled, log_of
from ..process.process import GaussianProcess
from ..solvers import Automatic, Inducing, NotPositiveDefinite, Solver
from ..solvers.choice import as_solver
from ..solvers.problem import Problem
from ..solvers.sites import Propagation, for_data
from .optimiser.blocks import Array, Block, LearnedCovariance, Positive, host
from .optimiser.candidate import Candidate
from .optimiser.objective import Objective
from .optimiser.optimise import Outcome, optimise
from .optimiser.subsets import FEW, affordable_rows
from .starts import as_table, scale_planes

_SCAN_FLOPS = 1e8
_MANY = 3000  # rows


class Variation(NamedTuple):
    """How the level of the noise may vary: the arguments of `VaryingNoise`."""

    columns: list[int]
    knots: Tensor
    each: bool


class _Quick(Automatic):
    """For a subset, where a few digits matter less than the time of a matrix."""

    _least_noise = 1e-13


@dataclass
class Training:
    """What all candidates of one fit share. `data` is on the modelled scale."""

    data: Observations
    moments: Moments
    mean: Mean
    excess_noise: bool
    complex: bool = False
    solver: Solver | None = None
    max_steps: int = 1000
    on_step: Callable[[], object] = bool
    unlogged: Observations | None = None  # the data as given, if their known noise was converted
    levels: Tensor | None = None
    variation: Variation | None = None
    transform: Transform = None
    likelihoods: Likelihoods | None = None  # if some are not Gaussian; `data` then have first sites
    settled: Observations | None = None  # those data, with the sites of the last fit to them all

    def begin(self, kernel: OperatorKernel, *, scan: bool = True, tied: bool = False) -> Candidate:
        """A model of `kernel`, which is on the data's device, started from the data.

        If `tied`, the lengthscales of each kernel keep the ratios of the columns' spreads.
        """
        data, moments = self.data, self.moments
        x = data.x[data.layout.distinct]
        noise = self._noise(kernel).to(x) if self.excess_noise else None
        sources = copy.deepcopy([source.module for source in data.sources])
        modules: list[torch.nn.Module] = [kernel, *sources]
        parts = [part for module in modules for part in module.modules()]
        unset = [part.raw_lengthscale for part in parts if has_open_lengthscale(part)]
        own = (raw for part in parts if isinstance(part, OperatorKernel) for raw in part.scanned())
        unset += [raw for raw in own if is_untouched(raw)]
        kernel.eval()  # dropout or batch statistics would make the density no function
        table = None if any(isinstance(part, Warped) for part in parts) else as_table(data)
        with torch.no_grad():
            if table is not None and self._may_fit(kernel, data, noise):  # this may take seconds
                residuals = table - self.mean.at(data.x, data.d)
                start_periods(kernel, data.x, residuals)
                for part in kernel.modules():
                    if isinstance(part, OperatorKernel):
                        part.inspect(active(part, data.x)[0], residuals)
            kernel = kernel.started(x, moments.covariance)
            for module in [noise, *sources]:
                if isinstance(module, OperatorKernel):
                    module.started(x, 0.1 * moments.covariance)
                elif isinstance(module, Coupling):
                    module.start(torch.diag(0.1 * moments.variances))
        candidate = Candidate(Parts(kernel, copy.deepcopy(self.mean), noise, sources), moments)
        scale_planes(candidate, x)
        self.use(candidate, None)
        if len(x) > FEW:
            # This refuses what cannot fit before any work is done.
            candidate.solver.cost(candidate.problem)
        for block in candidate.blocks if data.directions is None else ():
            if isinstance(block, LearnedCovariance) and block.module.d == data.d:
                block.allow_for(self._rounding)
        if isinstance(noise, Covariance):
            noise.approximate(0.1 * moments.covariance)
            if data.noise is not None and data.directions is None:
                stated = data.noise.where(data.observed, torch.nan).nanmedian(0).values
                if (stated > 0).all():
                    stated = (10 * stated / moments.variances).clamp(1e-5, 1)
                    candidate.block_of(noise.raw_factor).stated = host(stated)
        lengths = [b for b in candidate.blocks if any(b.raw is raw for raw in unset)]
        for block in lengths:
            if isinstance(block, Positive):
                block.tied = tied
        if scan:
            with candidate.uncorrelated():
                self._scan(candidate, lengths, noise)
        return candidate

    @cached_property
    def _rounding(self) -> Array:
        return host(rounding_of(self.data.values))

    def _noise(self, kernel: OperatorKernel) -> Coupling:
        if self.likelihoods is not None:
            return independent_copy(self.likelihoods)
        noise = noise_for(kernel, self.data, self.complex)
        if self.variation is None or type(noise) is not Covariance:
            return noise
        columns, knots, each = self.variation
        options = {"complex": noise.complex, "diagonal": noise.diagonal}
        return VaryingNoise(noise.d, columns, knots, each=each, **options)

    def _may_fit(self, kernel: OperatorKernel, data: Observations, noise: Coupling | None) -> bool:
        """Whether memory may suffice, judged before any parameter is started."""
        noisy = data.replace(sources=(*data.sources, NoiseSource(noise))) if noise else data
        try:
            if len(data) > _MANY:
                as_solver(self.solver).cost(GaussianProcess(kernel).problem(noisy))
        except MemoryError:
            return False
        return True

    def use(self, candidate: Candidate, rows: Tensor | None) -> None:
        """Gives it those rows of the data, or all. A subset is solved exactly."""
        parts, solver = candidate.parts, as_solver(self.solver)
        asked = self.solver is not None and solver.exact
        data = self.settled or self.data
        data = parts.noisy(data if rows is None else data.take(rows))
        candidate.solver = for_data(solver if rows is None or asked else _Quick(), data, warm=True)
        kernel = parts.mean.around(parts.kernel)
        candidate.problem = Problem(kernel, parts.mean, data, data.x.dtype, self.complex)
        candidate.rows = self.moments.counts.mean().item() * len(data) / len(self.data)

    def subset(self, candidate: Candidate, flops: float) -> Tensor | None:
        """Rows on which a step costs about `flops`, or None if all of them cost no more.

        For inducing points there are always some, as those are judged against an exact fit.
        """
        self.use(candidate, None)
        rows = affordable_rows(candidate.problem, solver := candidate.solver, flops)
        return self.data.layout.rows if rows is None and isinstance(solver, Inducing) else rows

    def run(self, candidate: Candidate, rows: Tensor | None, rival: float = -math.inf) -> Outcome:
        """Trains on those rows. If they are few for the outputs, correlations stay at zero."""
        self.use(candidate, rows)
        with candidate.uncorrelated():
            outcome = optimise(Objective(candidate), self.max_steps, self.on_step, rival)
        if rows is None and candidate.sites is not None:
            self.settled = candidate.sites.as_data().replace(sources=())
        return outcome

    def reweigh(self, candidate: Candidate, outcome: Outcome) -> Outcome:
        """Converts known noise to the log scale at the fitted levels and trains again, until those
        settle. The steps are added to those of `outcome`."""
        if self.unlogged is None:
            return outcome
        for _ in range(MAX_ROUNDS):
            earlier = self.unlogged.y if self.levels is None else self.levels
            self.levels = fitted_levels(candidate.posterior, self.unlogged, self.transform)
            self.data = log_of(self.unlogged, self.transform, self.levels)
            outcome = self.run(candidate, None).after(outcome)
            if have_settled(self.levels, earlier):
                break
        return outcome

    def release(self, candidate: Candidate) -> Outcome:
        """Learns the correlations that `run` held, and nothing else.

        With about as many outputs as rows they can fit anything, so lengthscales and variances
        learned along with them would be arbitrary.
        """
        crowded = candidate.crowded()
        for block in crowded:
            block.anchor = host(block.module.matrix).diagonal().real
        blocks, candidate.blocks = candidate.blocks, list(crowded)
        outcome = optimise(Objective(candidate), self.max_steps, self.on_step)
        candidate.blocks = [block for block in blocks if block not in crowded]
        return outcome._replace(peak=None)

    def _scan(self, candidate: Candidate, lengths: list[Block], noise: Coupling | None) -> None:
        """The best of a coarse grid of lengthscales and noise levels, to avoid poor optima."""
        if not lengths:
            return
        self.use(candidate, self.subset(candidate, _SCAN_FLOPS))
        if isinstance(candidate.solver, Propagation):  # the first sites do for a coarse look
            candidate.solver = candidate.solver.inner
        objective = Objective(candidate)
        origin = objective.centre()
        apart = np.linspace(-0.7, 0.7, len(lengths)) if len(lengths) > 1 else [0.0]
        longer, louder = np.zeros((2, len(origin)))
        for block, span in zip(objective.blocks, objective.spans, strict=True):
            if block in lengths:
                longer[span], origin[span] = 1, apart[lengths.index(block)]
            elif isinstance(block, LearnedCovariance) and block.module is noise:
                louder[span] = block.common / 2

        def score(u: Array) -> float:
            objective.move(u)
            try:
                return objective.density.value(tracked=False)
            except NotPositiveDefinite:
                return -math.inf

        def best_from(start: Array, x: Tensor) -> tuple[float, Array]:
            finest = _finest_shift(x)
            shifts = np.linspace(1, finest, min(2 - math.floor(finest), 16))
            levels = np.log([2, 0.1]) if louder.any() else [0]
            grid = [start + a * longer + b * louder for a, b in product(shifts, levels)]
            return max(((score(u), u) for u in grid), key=itemgetter(0))

        x = candidate.problem.x
        x = (x - x[:1]) / spread(x)
        value, best = best_from(origin, x)
        each = [block for block in lengths if isinstance(block, Positive)]
        each = [block for block in each if block.count == x.shape[1] and block.expected is not None]
        if each and (logs := _crowding(x)).any():  # the spread may come of a far input, or of voids
            start = origin.copy()
            for block in each:
                start[objective.spans[objective.blocks.index(block)]] += host(logs)
            if (other := best_from(start, x / logs.exp()))[0] > value:
                best = other[1]
                for block in each:
                    block.expected = block.expected + host(logs)
        objective.place(best)
        self.use(candidate, None)


def _crowding(x: Tensor) -> Tensor:
    """For columns of unit spread, the logarithm of the spread that their typical gaps suggest, or
    zero where that is not much less."""
    gaps = x.sort(0).values.diff(dim=0)
    if len(gaps) < 4:
        return x.new_zeros(x.shape[1])
    typical = gaps.where(gaps > 1e-12, torch.nan).nanmedian(0).values
    logs = (typical * (gaps > 1e-12).sum(0) / 2.4).log()
    return logs.where(logs < -1.5, 0)


def _finest_shift(x: Tensor) -> float:
    """The logarithm of the typical gap between neighbours, for columns of about unit spread."""
    x = x / x.shape[1] ** 0.5
    gaps = distances(x[:: 1 + len(x) // 200], x)
    nearest = gaps.masked_fill(gaps == 0, torch.inf).amin(1).median()
    return min(nearest.log().item(), -1.0)
