"""`fit_states`."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from gpytorch.kernels import ConstantKernel, Kernel, MaternKernel, RBFKernel, ScaleKernel
from torch import Tensor

from .._utils.arrays import spread
from .._utils.devices import on_host
from .._utils.guards import guarded
from .._utils.memory import require_memory
from .._utils.modules import independent_copy
from ..data.observations import Observations
from ..fitting.optimiser.candidate import Candidate
from ..fitting.search import Comparison, Search, only
from ..fitting.stages import operator_kernel
from ..fitting.training import Training
from ..kernels import Fading, Grouped, Lines, Separable
from ..kernels.means import Mean
from ..kernels.periodogram import sinusoids
from ..kernels.stock import is_scalar
from ..models.exact import ExactModel
from ..models.likelihood import GaussianNoise
from ..models.moments import Moments
from .measurements import Measurements
from .model import Simulator, StateModel, simulated
from .readings import Pooled, Readings
from .space import USE_LOCAL, Space

MAX_VALUES = 20_000
"""Of the independent values that remain once the measurements at each point are pooled."""

EXACT_VALUES = 1000
"""Up to so many, the chosen kernel is also trained on the exact likelihood."""

MAX_LINES = 6


@guarded
@torch.inference_mode(False)
@on_host()
def fit_states(
    data: Measurements,
    *,
    kernel: Kernel | None = None,
    mean: Simulator | None = None,
    excess_noise: bool = True,
) -> StateModel:
    """Learns ρ(s) as a Gaussian process on the Hermitian operators of unit trace.

    Args:
        data: of at most 5 qubits or dimension 32, and at most 20,000 independent values.
        kernel: a scalar kernel, which gets one variance for each Pauli weight, or an
            operator-valued one on the D² - 1 Pauli expectations. By default smooth and spectral
            kernels are compared by their evidence.
        mean: a simulator, which maps one point (a float, or an array (p,)) to a ket or a density
            matrix. The process then models its error. By default, the maximally mixed state.
        excess_noise: whether to learn noise beyond the shots or the stated errors: a factor on
            them, and a drift of the state from point to point.

    Returns:
        The model, whose `predict` gives the states at any points.

    Raises:
        TypeError: if `data` is not a `Measurements`, or `mean` is not a function.
        ValueError: if the data exceed those limits or say nothing about the state, or `mean` does
            not give states.
        MemoryError: if the fit cannot be held in memory.

    Examples:
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import quantum
        >>> counts = [{"0": 95, "1": 5}, {"0": 60, "1": 40}, {"0": 20, "1": 80}]
        >>> data = quantum.Measurements.from_counts([0, 1, 2], "Z", counts, bit_order="big")
        >>> model = quantum.fit_states(data, kernel=RBFKernel(), excess_noise=False)
        >>> model.predict([0.5, 1.5]).state.shape
        torch.Size([2, 2, 2])
    """
    if not isinstance(data, Measurements):
        raise TypeError(f"data must be a quantum.Measurements, not {type(data).__name__}.")
    if not (mean is None or callable(mean)):
        raise TypeError("mean must be a function from one point to a state, as in lambda s: ket.")
    problem = _Problem.of(data, mean, excess_noise)
    p = problem.s.shape[1]
    first = problem.train(_smooth(2.5, p) if kernel is None else kernel)
    problem.reweigh(first)
    found = problem.comparison(first)
    name = "Matérn-5/2" if kernel is None else type(kernel).__name__
    found.attempt(name, found.training.begin(independent_copy(first.parts.kernel)))
    if kernel is None:
        _search(problem, found, first)
    _, search = found.finish()
    problem.reweigh(best := found[search.chosen].candidate)
    model = problem.finish(best, search)
    pooled = problem.pooled
    return StateModel(
        data.space,
        model,
        model.search,
        simulator=mean,
        dispersion=problem.dispersion,
        scatter=pooled.scatter,
        spare=pooled.scatter_freedom,
        blind=pooled.unmeasured_directions,
    )


@dataclass
class _Problem:
    """The readings, pooled under the shot noise of the latest fit."""

    space: Space
    s: Tensor
    readings: Readings
    point: Tensor
    centres: Tensor
    excess_noise: bool
    steps: int = 0
    converged: bool = True

    @classmethod
    def of(cls, data: Measurements, mean: Simulator | None, excess_noise: bool) -> "_Problem":
        (readings, point), s, d = data.readings(), data.s, data.space.size**2 - 1
        outcomes = point[readings.row].bincount(minlength=len(s))
        circuits = point[readings.row[readings.shots > 0].unique()].bincount(minlength=len(s))
        ranks = (outcomes - circuits).clamp_max(d)
        if (values := int(ranks.sum())) > MAX_VALUES:
            raise ValueError(
                f"fit_states is limited to {MAX_VALUES:,} independent values, and these "
                f"{len(s):,} points have {values:,}. Use fewer points. {USE_LOCAL}"
            )
        numbers = 2.2 * values**2 + 4 * len(s) * int(ranks.max()) * d
        require_memory(8 * numbers, s.device, f"A fit to {values:,} values", USE_LOCAL)
        problem = cls(data.space, s, readings, point, simulated(mean, data.space, s), excess_noise)
        nothing = torch.zeros_like(problem.centres)
        problem._pool(nothing, nothing)  # the maximally mixed state
        if not problem.pooled.values.numel():
            raise ValueError("Nothing is observed: every operator is a multiple of the identity.")
        return problem

    def _pool(self, mean: Tensor, variance: Tensor) -> None:
        noise = self.readings.noise(self.point, mean, variance)
        self.pooled: Pooled = self.readings.pool(self.point, noise, self.centres)

    @torch.no_grad()
    def reweigh(self, fitted: Candidate) -> None:
        if self.readings.shots.any():
            law = fitted.posterior.predict(self.s, noisy=True)
            self._pool(self.centres + law.mean, law.variance)

    @property
    def dispersion(self) -> float:
        return self.pooled.dispersion if self.excess_noise else 1.0

    def _observations(self, drift: Any, exact: bool) -> Observations:
        arguments = self.s, self.dispersion, drift
        return (None if exact else self.pooled.marginal(*arguments)) or self.pooled.exact(
            *arguments
        )

    def _by_weight(self, variance: float | None = None) -> Grouped:
        coupling = Grouped(self.space.weights - 1).double()
        if variance is not None:
            coupling.variances = variance
        return coupling

    def comparison(self, like: Candidate | None, exact: bool = False) -> Comparison:
        """On the readings as they are now pooled. The drift starts as that of `like`."""
        drift: Any = None
        if self.excess_noise:
            typical = self.pooled.variances[self.pooled.values.isfinite()].median().item()
            drift = like.parts.sources[0] if like else self._by_weight(max(typical / 10, 1e-8))
        data, zero = self._observations(drift, exact), Mean(0.0)
        return Comparison(Training(data, Moments.of(data, mean=zero), zero, excess_noise=False))

    def train(
        self, kernel: Kernel, like: Candidate | None = None, exact: bool = False
    ) -> Candidate:
        kernel, found = independent_copy(kernel), self.comparison(like, exact)
        if is_scalar(kernel, self.s):
            size = self.pooled.values.square().nanmean().clamp_min(1e-6).item()
            kernel = Separable(kernel, self._by_weight(size))
        only(operator_kernel(kernel, found.training.data)[0], found)
        _, search = found.finish()
        self.steps += search.steps
        self.converged = search.converged
        return found[search.chosen].candidate

    def finish(self, fitted: Candidate, search: Search) -> ExactModel:
        """The model conditioned on the exact observations.

        What was measured says nothing of the size of what was not, so that gets the variance of a
        value that is uniform on [-1, 1].
        """
        unmeasured, self.converged = self.pooled.unmeasured_directions, search.converged
        if self.pooled.values.isfinite().sum() <= EXACT_VALUES:
            fitted = self.train(fitted.parts.kernel, fitted, exact=True)
        kernel = fitted.parts.kernel
        if len(unmeasured):
            unknown = MaternKernel(2.5, ard_num_dims=self.s.shape[1]).double().requires_grad_(False)
            unknown.lengthscale = spread(self.s) / 4
            kernel = kernel + Separable(unknown, unmeasured.T @ unmeasured / 3)
        data = self._observations(next(iter(fitted.parts.sources), None), True)
        model = ExactModel(data, kernel, likelihood=GaussianNoise(None))
        steps = search.steps + self.steps
        model.mark_fitted(
            replace(search, rows=len(self.s), steps=steps, converged=self.converged), []
        )
        model.search.warn()
        with torch.no_grad():  # perhaps no training step has shown yet that it can be factored
            model.process.conditioning()
        return model


def _smooth(nu: float | None, p: int, lengthscale: Tensor | None = None) -> Kernel:
    """With a constant, since an expectation value need not return to zero."""
    base = RBFKernel(ard_num_dims=p) if nu is None else MaternKernel(nu, ard_num_dims=p)
    kernel = (base + ConstantKernel()).double()
    if lengthscale is not None:
        base.lengthscale = lengthscale
    return kernel


def _spectral(s: Tensor, lines: Lines) -> Kernel:
    """Oscillations that lose their phase and their amplitude, on a slow background."""
    p = s.shape[1]
    phase, background = RBFKernel(ard_num_dims=p).double(), _smooth(None, p, 2 * spread(s))
    phase.lengthscale = 2 * spread(s)
    background = ScaleKernel(background).double()
    background.outputscale = 0.15
    return lines * phase * Fading(s.amin(0), s.amax(0)) + background


def _search(problem: _Problem, found: Comparison, first: Candidate) -> None:
    """Adds other smoothnesses, and then spectral lines for as long as they raise the score."""
    s, p = problem.s, problem.s.shape[1]

    def attempt(name: str, base: Kernel) -> float:
        kernel = Separable(base, independent_copy(first.parts.kernel.coupling)).to(s)
        return found.attempt(name, found.training.begin(kernel)).score

    lengthscale = first.parts.kernel.base_kernel.kernels[0].lengthscale.detach()
    attempt("RBF", _smooth(None, p, 0.6 * lengthscale))
    attempt("Matérn-3/2", _smooth(1.5, p, 1.5 * lengthscale))
    if found.best == "Matérn-3/2":
        attempt("Matérn-1/2", _smooth(0.5, p, 4 * lengthscale))

    y = problem.pooled.estimates
    y = (y - y.nanmean(0))[:, y.isfinite().any(0)]
    most = min(MAX_LINES, len(s) // 4 - 1)
    if most < 1 or not y.nan_to_num().any():
        return
    frequencies, amplitudes = sinusoids(s, y, most, complex=False, alike=True)
    powers, best, misses = amplitudes.abs().square().mean(1), -torch.inf, 0
    for count in range(1, most + 1):
        shares = torch.cat([powers[:1], powers[:count]]) / powers.max() + 1e-3
        kernel = _spectral(s, Lines(frequencies[:count], shares))
        score = attempt(f"{count} spectral line{'s' * (count > 1)}", kernel)
        best, misses = (score, 0) if score > best else (best, misses + 1)
        if misses == 2:
            return
