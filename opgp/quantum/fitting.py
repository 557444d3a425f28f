"""`fit_states`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import ConstantKernel, Kernel, MaternKernel, RBFKernel, ScaleKernel
from torch import Tensor

from .._utils.arrays import spread
from .._utils.devices import on_host
from .._utils.memory import require_memory
from ..data.observations import Observations
from ..fitting import Search, Trial, fit
from ..kernels import Fading, Grouped, Lines, Separable
from ..kernels.periodogram import sinusoids
from ..kernels.stock import is_scalar
from ..models.exact import ExactModel
from ..models.likelihood import GaussianNoise
from .measurements import Measurements
from .model import Simulator, StateModel, simulated
from .readings import Pooled, Readings
from .space import USE_LOCAL, Space

MAX_VALUES = 20_000
"""Of the independent values that remain once the measurements at each point are pooled."""

EXACT_VALUES = 1000
"""Up to so many, the chosen kernel is also trained on the exact likelihood."""

MAX_LINES = 6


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
    name = "Matérn-5/2" if kernel is None else type(kernel).__name__
    fitted = {name: _Candidate.of(problem.again(first))}
    if kernel is None:
        _search(problem, fitted)
    chosen = _best(fitted)
    problem.reweigh(fitted[chosen].model)
    model = problem.finish(fitted[chosen].model)
    trials = tuple(Trial(name, c.score, c.model.search.steps) for name, c in fitted.items())
    search = Search(trials, chosen, len(problem.s), problem.steps, model.search.converged)
    pooled = problem.pooled
    return StateModel(
        data.space,
        model,
        search,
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

    def reweigh(self, model: ExactModel) -> None:
        if self.readings.shots.any():
            law = model.predict(self.s, noisy=True)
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

    def train(
        self, kernel: Kernel, like: ExactModel | None = None, exact: bool = False
    ) -> ExactModel:
        """The coupling and the drift start as those of `like`."""
        if is_scalar(kernel, self.s):
            size = self.pooled.values.square().nanmean().clamp_min(1e-6).item()
            kernel = Separable(
                kernel, self._by_weight(size) if like is None else like.kernel.coupling
            )
        drift: Any = None
        if self.excess_noise:
            typical = self.pooled.variances[self.pooled.values.isfinite()].median().item()
            drift = (
                self._by_weight(max(typical / 10, 1e-8)) if like is None else like.noise_modules[0]
            )
        model = fit(self._observations(drift, exact), kernel=kernel, mean=0.0, excess_noise=False)
        self.steps += model.search.steps
        return model

    def again(self, model: ExactModel) -> ExactModel:
        return self.train(model.kernel, model) if self.readings.shots.any() else model

    def finish(self, model: ExactModel) -> ExactModel:
        """The model conditioned on the exact observations.

        What was measured says nothing of the size of what was not, so that gets the variance of a
        value that is uniform on [-1, 1].
        """
        unmeasured = self.pooled.unmeasured_directions
        is_small = self.pooled.values.isfinite().sum() <= EXACT_VALUES
        if is_small:
            model = self.train(model.kernel, model, exact=True)
            if not len(unmeasured):
                return model
        kernel = model.kernel
        if len(unmeasured):
            unknown = MaternKernel(2.5, ard_num_dims=self.s.shape[1]).double().requires_grad_(False)
            unknown.lengthscale = spread(self.s) / 4
            kernel = kernel + Separable(unknown, unmeasured.T @ unmeasured / 3)
        data = self._observations(next(iter(model.noise_modules), None), True)
        result = ExactModel(data, kernel, likelihood=GaussianNoise(None))
        result.mark_fitted(model.search, [])
        if not is_small:  # no training step has shown yet that the exact model can be factored
            with torch.no_grad():
                result.process.conditioning()
        return result


class _Candidate(NamedTuple):
    """A trained model, and its log evidence less one for each parameter of its kernel."""

    model: ExactModel
    score: float

    @classmethod
    @torch.no_grad()
    def of(cls, model: ExactModel) -> "_Candidate":
        parameters = sum(raw.numel() for raw in model.kernel.parameters())
        return cls(model, model.log_prob().item() - parameters)


def _best(fitted: dict[str, _Candidate]) -> str:
    return max(fitted, key=lambda name: fitted[name].score)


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


def _search(problem: _Problem, fitted: dict[str, _Candidate]) -> None:
    """Adds other smoothnesses, and then spectral lines for as long as they raise the score."""
    s, p, first = problem.s, problem.s.shape[1], fitted["Matérn-5/2"].model

    def attempt(name: str, kernel: Kernel) -> float:
        fitted[name] = _Candidate.of(problem.train(kernel, first))
        return fitted[name].score

    lengthscale = first.kernel.base_kernel.kernels[0].lengthscale.detach()
    attempt("RBF", _smooth(None, p, 0.6 * lengthscale))
    attempt("Matérn-3/2", _smooth(1.5, p, 1.5 * lengthscale))
    if _best(fitted) == "Matérn-3/2":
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
