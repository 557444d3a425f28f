"""From a kernel to a trained model: the start, and training on some rows or on all."""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from gpytorch.means import ConstantMean, MultitaskMean
from torch import Tensor

from .._utils.arrays import spread
from .._utils.devices import fixed_order
from ..data.observations import NoiseSource, Observations
from ..kernels import Coupling, Covariance, OperatorKernel, Warped
from ..kernels.means import Mean
from ..kernels.scalar import active, distances
from ..kernels.start import assign, has_open_lengthscale, is_untouched, start_periods
from ..models.exact import ExactModel
from ..models.likelihood import GaussianNoise, noise_for
from ..models.moments import Moments
from ..models.transforms import MAX_ROUNDS, fitted_levels, have_settled, log_of
from ..process.process import GaussianProcess
from ..solvers import Inducing, NotPositiveDefinite, Solver
from ..solvers.choice import as_solver
from .bounds import Positive
from .optimise import Outcome, optimise
from .parameters import Parameters

_SCAN_FLOPS = 1e8
_MANY = 3000  # rows
_EXACT_VALUES = 3000  # at most, in the subset that starts an approximate fit


@dataclass
class Training:
    """What all candidates of one fit share. `data` is on the modelled scale."""

    data: Observations
    moments: Moments
    mean: Mean
    excess_noise: bool
    complex: bool
    solver: Solver | None
    max_steps: int
    on_step: Callable[[], object]
    unlogged: Observations | None = None  # the data as given, if their known noise was converted
    levels: Tensor | None = None

    def begin(self, kernel: OperatorKernel, *, scan: bool = True) -> Parameters:
        """A model of `kernel`, started from the data."""
        data, moments = copy.deepcopy(self.data), self.moments
        x = data.x[data.layout.distinct]
        noise = None
        if self.excess_noise:
            noise = noise_for(kernel, data, self.complex).to(x)
        sources = [source.module for source in data.sources]
        modules: list[torch.nn.Module] = [kernel, *sources]
        parts = [part for module in modules for part in module.modules()]
        unset = [part.raw_lengthscale for part in parts if has_open_lengthscale(part)]
        own = (raw for part in parts if isinstance(part, OperatorKernel) for raw in part.scanned())
        unset += [raw for raw in own if is_untouched(raw)]
        kernel.eval()  # dropout or batch statistics would make the density no function
        plain = data.directions is None and not any(isinstance(part, Warped) for part in parts)
        with torch.no_grad():
            if plain and self._may_fit(kernel.to(x), data, noise):  # this may take seconds
                residuals = data.values - self.mean.at(data.x, data.d)
                start_periods(kernel, data.x, residuals)
                for part in kernel.modules():
                    if isinstance(part, OperatorKernel):
                        part.inspect(active(part, data.x)[0], residuals)
            kernel = kernel.to(x).started(x, moments.covariance)
            for module in [noise, *sources]:
                if isinstance(module, OperatorKernel):
                    module.started(x, 0.1 * moments.covariance)
                elif isinstance(module, Coupling):
                    module.start(torch.diag(0.1 * moments.variances))
        model = ExactModel(
            data,
            kernel,
            mean=copy.deepcopy(self.mean),
            likelihood=GaussianNoise(noise),
            solver=self.solver,
        )
        self.cost(model)  # refuses what cannot fit before any work is done
        parameters = Parameters(model, moments.variances, moments.counts.mean().item())
        free_noise = noise if isinstance(noise, Covariance) else None
        if free_noise is not None:
            free_noise.approximate(0.1 * moments.covariance)
        if scan:
            lengths = [p for p in parameters.positives if any(p.raw is raw for raw in unset)]
            self._scan(parameters, lengths, free_noise)
        return parameters

    def _may_fit(self, kernel: OperatorKernel, data: Observations, noise: Coupling | None) -> bool:
        """Whether memory may suffice, judged before any parameter is started."""
        noisy = data.replace(sources=(*data.sources, NoiseSource(noise))) if noise else data
        try:
            if len(data) > _MANY:
                as_solver(self.solver).cost(GaussianProcess(kernel).problem(noisy))
        except MemoryError:
            return False
        return True

    @staticmethod
    def cost(model: ExactModel) -> float:
        """The operations of one step."""
        assert model.process.data is not None
        return as_solver(model.solver).cost(model.prior.problem(model.process.data))

    def use(self, parameters: Parameters, rows: Tensor | None) -> None:
        """Puts those rows of the data, or all, into the model. A subset is solved exactly."""
        model = parameters.model
        model.solver = (
            None if rows is not None and not as_solver(self.solver).exact else self.solver
        )
        pairs = zip(self.data.sources, model.noise_modules, strict=True)
        data = self.data.replace(sources=tuple(s._replace(module=m) for s, m in pairs))
        model._set_data(data if rows is None else data.take(rows))
        parameters.rows = self.moments.counts.mean().item() * len(model.data) / len(data)

    def subset(self, parameters: Parameters, flops: float) -> Tensor | None:
        """Rows on which a step costs about `flops`, or None if all of them cost no more.

        For inducing points there are always some, as those are judged against an exact fit.
        """
        count, rows = len(self.data.layout.distinct), None
        if isinstance(self.solver, Inducing):
            most = max(_EXACT_VALUES // self.data.d, 10)
            rows = self.data.layout.rows if count <= most else _spread_and_near(self.data, most)
            count = min(count, most)
        self.use(parameters, rows)
        while count > 100 and (excess := self.cost(parameters.model) / flops) > 1.5:
            count = max(100, int(count * min(excess ** (-1 / 3), 0.8)))
            count = (
                min(count, _EXACT_VALUES // self.data.d)
                if parameters.model.solver is not None and not as_solver(self.solver).exact
                else count
            )
            rows = _spread_and_near(self.data, max(count, 10))
            self.use(parameters, rows)
        self.use(parameters, None)
        return rows

    def run(self, parameters: Parameters, rows: Tensor | None) -> Outcome:
        """Trains on those rows. If they are few for the outputs, correlations stay at zero."""
        self.use(parameters, rows)
        crowded, tolerance = parameters.crowded(), parameters.tolerance
        parameters.hold_correlations = bool(crowded)
        with ExitStack() as held:
            for coupling in crowded:
                held.enter_context(coupling.module.uncorrelated())
            return optimise(parameters, tolerance, self.max_steps, self.on_step)

    def reweigh(self, parameters: Parameters, outcome: Outcome) -> Outcome:
        """Converts known noise to the log scale at the fitted levels and trains again, until those
        settle. The steps are added to those of `outcome`."""
        if self.unlogged is None:
            return outcome
        for _ in range(MAX_ROUNDS):
            earlier = self.unlogged.y if self.levels is None else self.levels
            self.levels = fitted_levels(parameters.model.process, self.unlogged)
            self.data = log_of(self.unlogged, self.levels)
            outcome = self.run(parameters, None).after(outcome)
            if have_settled(self.levels, earlier):
                break
        return outcome

    def release(self, parameters: Parameters) -> Outcome:
        """Learns the correlations that `run` held, and nothing else.

        With about as many outputs as rows they can fit anything, so lengthscales and variances
        learned along with them would be arbitrary.
        """
        parameters.couplings = parameters.crowded()
        parameters.positives, parameters.free, parameters.hold_correlations = [], [], False
        for coupling in parameters.couplings:
            coupling.anchor = coupling.module.matrix.detach().diagonal().real
        return optimise(parameters, parameters.tolerance, self.max_steps, self.on_step)

    @torch.no_grad()
    def _scan(
        self, parameters: Parameters, lengths: list[Positive], noise: Covariance | None
    ) -> None:
        """The best of a coarse grid of lengthscales and noise levels, to avoid poor optima."""
        if not lengths:
            return
        self.use(parameters, self.subset(parameters, _SCAN_FLOPS))
        logs = [length.log() for length in lengths]
        apart = np.linspace(-0.7, 0.7, len(lengths)).tolist() if len(lengths) > 1 else [0.0]
        finest = _finest_shift(parameters.model.data.x)

        def score(point: tuple[float, float]) -> float:
            for length, log, offset in zip(lengths, logs, apart, strict=True):
                length.raw.copy_(length.raw_from(log + point[0] + offset))
            if noise is not None:
                noise.approximate(point[1] * self.moments.covariance)
            try:
                return parameters.model.log_prob().item()
            except NotPositiveDefinite:
                return -torch.inf

        shifts = np.linspace(1, finest, min(2 - math.floor(finest), 16)).tolist()
        score(max(product(shifts, (0.2, 0.01) if noise else (0.0,)), key=score))
        self.use(parameters, None)


def _finest_shift(x: Tensor) -> float:
    """The logarithm of the typical gap between neighbours, over the spread of the points."""
    x = (x - x[:1]) / spread(x) / x.shape[1] ** 0.5
    gaps = distances(x[:: 1 + len(x) // 200], x)
    nearest = gaps.masked_fill(gaps == 0, torch.inf).amin(1).median()
    return min(nearest.log().item(), -1.0)


def _spread_and_near(data: Observations, count: int) -> Tensor:
    """The rows at `count` points: half spread over the data, half in a few tight groups.

    The groups show the short lengthscales that an even thinning would hide.
    """
    layout = data.layout
    x = data.x[layout.distinct]
    x = (x - x[:1]) / spread(x)
    order = fixed_order(len(x), x.device)
    chosen = torch.zeros(len(x), dtype=torch.bool, device=x.device)
    chosen[order[: count // 2]] = True
    for centre in order[:5]:
        distance = (x - x[centre]).square().sum(1).masked_fill(chosen, torch.inf)
        chosen[distance.argsort(stable=True)[: count // 10]] = True
    return layout.rows[chosen if layout.points is None else chosen[layout.points]]


@torch.no_grad()
def start_mean(mean: Mean, centre: Tensor) -> None:
    """Sets GPyTorch's constant means, if untouched, to the outputs' centre."""
    function = mean.function
    parts = list(function.base_means) if isinstance(function, MultitaskMean) else [function]
    values = centre.real if len(parts) == len(centre) else centre.real.mean().expand(len(parts))
    for part, value in zip(parts, values, strict=True):
        if isinstance(part, ConstantMean) and is_untouched(part.raw_constant):
            if part.constraint_for_parameter_name("raw_constant") is None:
                part.constant = value
            else:
                assign(part, "raw_constant", value)
