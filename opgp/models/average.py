"""Predictions that average over several models of the same data."""

import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor, nn

from .._utils.modules import independent_copy
from ..data.observations import NoiseSource, Observations
from ..kernels import Coupling, OperatorKernel
from ..kernels.means import Mean
from ..linalg.factorization import Extent, outer
from ..linalg.matrices import white_noise
from ..linalg.terms import tensors_of, total
from ..process.binding import contents_of, is_same, kept
from ..process.prediction import Prediction
from ..process.process import GaussianProcess
from ..solvers import Solver
from ..solvers.choice import as_solver
from ..solvers.exact import Exact

_NEGLIGIBLE = 1e-3  # a weight

Weights = Sequence[Any]
"""Numbers, or scalar tensors where they depend on data that need gradients."""


class Parts(gpytorch.Module):
    """What a model learns. `sources` are the observations' own noise modules."""

    def __init__(
        self,
        kernel: OperatorKernel,
        mean: Mean,
        noise: Coupling | None,
        sources: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.kernel, self.mean, self.noise = kernel, mean, noise
        self.sources: Any = nn.ModuleList(sources) if sources else ()

    def noisy(self, data: Observations) -> Observations:
        """The observations with this model's noise. Modules that came later stay as they are."""
        pairs = zip(data.sources, self.sources, strict=False)
        sources = [source._replace(module=module) for source, module in pairs]
        sources += data.sources[len(sources) :]
        return data.replace(sources=(*sources, *([NoiseSource(self.noise)] if self.noise else [])))


class Average:
    """Models that nothing changes any more, and how plausible each is.

    `fit` makes it. The arguments are kept as attributes.

    Args:
        members: the models, each with a `kernel`, a `mean` and a learned `noise`.
        weights: their probabilities, given the data on which they were weighed.
        densities: the log density of those data under each.
        values: the number of those data.
    """

    def __init__(
        self, members: list[Parts], weights: list[float], densities: list[float], values: int
    ) -> None:
        valid = len(members) == len(weights) == len(densities) > 0 and min(weights) > 0
        valid = valid and all(map(math.isfinite, [*weights, *densities, values]))
        if not valid or not all(isinstance(member, Parts) for member in members):
            raise ValueError("an average needs a positive weight and a density for each member")
        self.members, self.weights, self.densities = members, weights, densities
        self.values = values

    def __deepcopy__(self, memo: dict) -> "Average":
        return self

    def converted(
        self,
        function: Callable[[Tensor], Tensor],
        data: Observations,
        is_complex: bool,
        solver: Solver | None,
    ) -> "Average":
        """A copy after one of the conversions of `Module.to`. It is weighed on `data` first, so
        that a lower precision does not change the weights."""
        with torch.no_grad():
            _, weights, densities = self._weighed(data, is_complex, solver)
        members = [independent_copy(member)._apply(function) for member in self.members]
        shares = weights.clamp_min(1e-300).tolist()
        return Average(members, shares, densities.tolist(), int(data.observed.sum()))

    def _weighed(
        self, data: Observations, is_complex: bool, solver: Solver | None
    ) -> tuple[list[GaussianProcess], Tensor, Tensor]:
        """The members' posteriors, weights and log densities, given `data`."""
        processes = [
            GaussianProcess(member.kernel, mean=member.mean, complex=is_complex)
            .given(member.noisy(data), solver=solver)
            .fixed()
            for member in self.members
        ]
        weights, old = torch.tensor(
            [self.weights, self.densities], dtype=torch.float64, device="cpu"
        )
        if int(data.observed.sum()) == self.values:
            return processes, weights, old
        with torch.set_grad_enabled(torch.is_grad_enabled() and is_tracked(data)):
            new = torch.stack([_density(process, solver) for process in processes])
        return processes, (weights.log() + new - old).softmax(0), new

    def given(self, data: Observations, is_complex: bool, solver: Solver | None) -> "Posteriors":
        """If the data have grown, the members are weighed anew by Bayes' rule."""
        processes, weights, _ = self._weighed(data, is_complex, solver)
        live = weights >= _NEGLIGIBLE
        shares = weights[live] / weights[live].sum()
        return Posteriors(
            shares.unbind() if shares.requires_grad else shares.tolist(),
            [processes[i] for i in live.nonzero()[:, 0].tolist()],
        )


def is_tracked(data: Observations) -> bool:
    return any(tensor.requires_grad for tensor in data.tensors)


def _density(process: GaussianProcess, solver: Solver | None) -> Tensor:
    """Of its data. An exact solver has it from the factorization that predictions will use."""
    data = process.data
    assert data is not None
    if not torch.is_grad_enabled() and isinstance(given := process.conditioning(), Exact):
        return torch.tensor(given.log_prob(), dtype=torch.float64, device="cpu")
    return as_solver(solver).log_prob(process.problem(data)).to("cpu", torch.float64)


class Averaged(NamedTuple):
    """An average, and the state of the best single model that it belongs to."""

    average: Average
    state: list[Any]

    @classmethod
    def of(cls, average: Average, model: Any) -> "Averaged":
        return cls(average, kept(_state(model)))

    def holds_for(self, model: Any) -> bool:
        return is_same(_state(model), self.state)


@torch.no_grad()
def _state(model: Any) -> list[Any]:
    """All that its prior and its noise hold, and what code that they call gives at two points."""
    x, prior = model.data.x[:2], model.prior
    state = contents_of([model.kernel, model.mean, model.likelihood, *model.noise_modules])
    if any(isinstance(part, FunctionType) for part in state):
        state += [prior.mean(x), *tensors_of(prior.kernel.terms(x, x))]
    return state


class Posteriors:
    """The posteriors over which a model's predictions average.

    Args:
        weights: k probabilities that sum to 1. It is kept as an attribute.
        processes: the k posterior `GaussianProcess`es. It is kept as an attribute.
    """

    def __init__(self, weights: Weights, processes: list[GaussianProcess]) -> None:
        self.weights, self.processes = weights, processes

    def law(self, predict: Callable[[GaussianProcess], Prediction]) -> Prediction:
        return blend(self.weights, [predict(process) for process in self.processes])


def centred(weights: Tensor, means: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The weighted mean of k tensors, and a root (..., k) of their covariance."""
    each = torch.stack(list(means), -1)
    mean = means[0] + ((each - each[..., :1]) * weights).sum(-1)  # exact where they agree
    return mean, (each - mean[..., None]) * weights.sqrt()


class Blend(Prediction):
    shares: Tensor
    laws: list[Prediction]

    def keeping_chances(self, own: Tensor) -> Prediction:
        """Moved so that E Φ(f) is the mixture's, for the values that the mask `own` marks.

        Models that are all sure of a label may differ widely in the size of its latent value. The
        moments alone would turn that into doubt.
        """

        def scale(law: Prediction) -> Tensor:
            return (1 + law._moment("variance")).sqrt()

        scores = torch.stack([law._mean / scale(law) for law in self.laws], -1)
        side = torch.ones_like(self._mean).copysign(scores.detach() @ self.shares)
        tail = torch.special.ndtr(-side[..., None] * scores) @ self.shares
        mean = (
            -side * torch.special.ndtri(tail.clamp_min(torch.finfo(tail.dtype).tiny)) * scale(self)
        )
        return Prediction(
            mean.where(own, self._mean),
            self._covariance,
            self._draw,
            shape=self._shape,
            batch=self._points,
        )


@torch.no_grad()
def mean_parameters(target: nn.Module, weights: Weights, modules: list[nn.Module]) -> None:
    """Gives `target` the weighted means of the parameters of modules of its own form."""
    for parts in zip(target.modules(), *(module.modules() for module in modules), strict=True):
        for name, raw in parts[0].named_parameters(recurse=False):
            bounds = getattr(parts[0], f"{name}_constraint", None)
            each = (getattr(part, name) for part in parts[1:])
            each = (bounds.transform(value) if bounds else value for value in each)
            mean = total(w * value for w, value in zip(weights, each, strict=True))
            raw.copy_(bounds.inverse_transform(mean) if bounds else mean)


def blend(weights: Weights, laws: list[Prediction]) -> Prediction:
    """The Gaussian law with the mean and the covariance of this mixture."""
    first = laws[0]
    if len(laws) == 1:
        return first
    shares = torch.stack([torch.as_tensor(w, dtype=torch.float64, device="cpu") for w in weights])
    shares = shares.to(first._mean.real)
    mean, apart = centred(shares, [law._mean for law in laws])

    def covariance(extent: Extent) -> Tensor:
        within = total(w * law._covariance(extent) for w, law in zip(shares, laws, strict=True))
        return within + outer(apart, apart, extent)

    def draw(count: int, generator: torch.Generator | None) -> Tensor:
        pairs = zip(shares, laws, strict=True)
        within = total(w**0.5 * law._draw(count, generator) for w, law in pairs)
        *batch, m = first._points
        loadings = apart.view(*batch, m * mean.shape[1], len(laws))
        between = loadings @ white_noise(*batch, len(laws), count, like=mean, generator=generator)
        return within + between.movedim(-1, 0).reshape(within.shape)

    result = Blend(mean, covariance, draw, shape=first._shape, batch=first._points)
    result.shares, result.laws = shares, laws
    return result


def blend_parts(weights: Weights, each: list[dict[str, Prediction]]) -> dict[str, Prediction]:
    """Named parts of several models. Where a model lacks one, that part is zero."""
    like = each[0]["mean"]

    def nothing(extent: Extent) -> Tensor:
        return torch.zeros_like(like._covariance(extent))

    def still(count: int, generator: torch.Generator | None) -> Tensor:
        return like._mean.new_zeros(count, *like._mean.shape)

    zero = Prediction(0 * like._mean, nothing, still, shape=like._shape, batch=like._points)
    names = dict.fromkeys(name for parts in each for name in parts)
    return {name: blend(weights, [parts.get(name, zero) for parts in each]) for name in names}
