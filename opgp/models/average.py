"""Predictions that average over several models of the same data."""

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
from ..solvers.exact import exactly

_NEGLIGIBLE = 1e-3  # a weight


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

    Attributes:
        members: the models.
        weights: their probabilities, given the data on which they were weighed.
        densities: the log density of those data under each.
        values: the number of those data.
    """

    def __init__(
        self, members: list[Parts], weights: list[float], densities: list[float], values: int
    ) -> None:
        valid = len(members) == len(weights) == len(densities) > 0 and min(weights) > 0
        if not valid or not all(isinstance(member, Parts) for member in members):
            raise ValueError("an average needs a positive weight and a density for each member")
        self.members, self.weights, self.densities = members, weights, densities
        self.values = values

    def __deepcopy__(self, memo: dict) -> "Average":
        return self

    def converted(self, function: Callable[[Tensor], Tensor]) -> "Average":
        """A copy after one of the conversions of `Module.to`."""
        members = [independent_copy(member)._apply(function) for member in self.members]
        return Average(members, self.weights, self.densities, self.values)

    def given(self, data: Observations, is_complex: bool, solver: Solver | None) -> "Posteriors":
        """If the data have grown, the members are weighed anew by Bayes' rule."""
        processes = [
            GaussianProcess(member.kernel, mean=member.mean, complex=is_complex)
            .given(member.noisy(data), solver=solver)
            .fixed()
            for member in self.members
        ]
        weights = torch.tensor(self.weights, dtype=torch.float64, device="cpu")
        if int(data.observed.sum()) != self.values:
            with torch.no_grad():
                densities = [exactly(p.conditioning(), "An average").log_prob() for p in processes]
            gains = weights.new_tensor(densities) - weights.new_tensor(self.densities)
            weights = (weights.log() + gains).softmax(0)
        live = weights >= _NEGLIGIBLE
        shares = (weights[live] / weights[live].sum()).tolist()
        return Posteriors(shares, [processes[i] for i in live.nonzero()[:, 0].tolist()])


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
    return [*state, repr(model.solver)]


class Posteriors:
    """Processes with weights that sum to 1."""

    def __init__(self, weights: list[float], processes: list[GaussianProcess]) -> None:
        self.weights, self.processes = weights, processes

    def law(self, predict: Callable[[GaussianProcess], Prediction]) -> Prediction:
        return blend(self.weights, [predict(process) for process in self.processes])


def blend(weights: list[float], laws: list[Prediction]) -> Prediction:
    """The Gaussian law with the mean and the covariance of this mixture."""
    first = laws[0]
    if len(laws) == 1:
        return first
    shares, means = first._mean.real.new_tensor(weights), torch.stack([p._mean for p in laws], -1)
    mean = first._mean + ((means - means[..., :1]) * shares).sum(-1)  # exact where they agree
    apart = (means - mean[..., None]) * shares.sqrt()

    def covariance(extent: Extent) -> Tensor:
        within = total(w * law._covariance(extent) for w, law in zip(weights, laws, strict=True))
        return within + outer(apart, apart, extent)

    def draw(count: int, generator: torch.Generator | None) -> Tensor:
        pairs = zip(weights, laws, strict=True)
        within = total(w**0.5 * law._draw(count, generator) for w, law in pairs)
        *batch, m = first._points
        loadings = apart.view(*batch, m * mean.shape[1], len(laws))
        between = loadings @ white_noise(*batch, len(laws), count, like=mean, generator=generator)
        return within + between.movedim(-1, 0).reshape(within.shape)

    return Prediction(mean, covariance, draw, shape=first._shape, batch=first._points)


def blend_parts(weights: list[float], each: list[dict[str, Prediction]]) -> dict[str, Prediction]:
    """Named parts of several models. Where a model lacks one, that part is zero."""
    like = each[0]["mean"]

    def nothing(extent: Extent) -> Tensor:
        return torch.zeros_like(like._covariance(extent))

    def still(count: int, generator: torch.Generator | None) -> Tensor:
        return like._mean.new_zeros(count, *like._mean.shape)

    zero = Prediction(0 * like._mean, nothing, still, shape=like._shape, batch=like._points)
    names = dict.fromkeys(name for parts in each for name in parts)
    return {name: blend(weights, [parts.get(name, zero) for parts in each]) for name in names}
