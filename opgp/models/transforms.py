"""Modelling the logarithm of positive outputs."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._utils.arrays import first_index
from .._utils.guards import guarded
from ..data.observations import Observations
from ..likelihoods import Censored
from ..likelihoods.outputs import Likelihoods, by_output
from ..linalg.factorization import Extent, outer
from ..linalg.matrices import diagonal
from ..process.prediction import Prediction
from ..process.process import GaussianProcess

Transform = Literal["log"] | tuple[Literal["log"] | None, ...] | None
"""For all outputs, or for each."""

MAX_ROUNDS = 8
"""Of converting known noise at the fitted levels, and fitting those again."""


def log_variances(variances: Tensor, values: Tensor) -> Tensor:
    """The variance of log y for a log-normal y with these variances and means."""
    return (variances / values.square()).log1p()


def log_variances_at_median(variances: Tensor, medians: Tensor) -> Tensor:
    """The same for these medians m: the s² with m² e^s² (e^s² - 1) = variance."""
    ratio = variances / medians.square()
    return (2 * ratio / (1 + (1 + 4 * ratio).sqrt())).log1p()


@torch.no_grad()
def fitted_levels(process: GaussianProcess, data: Observations, transform: Transform) -> Tensor:
    """The expected value of each y under `process`, which is of log y, with its known noise.

    Known noise must be converted there. At the observed y, high values would get the most weight.
    """
    medians = process.predict(data.x, directions=data.directions).mean.exp()
    medians = medians.reshape(data.values.shape).to(data.y)
    variances = torch.zeros_like(medians)
    if data.noise is not None:
        variances = variances + data.noise
    if data.noise_covariance is not None:
        variances = variances + diagonal(data.noise_covariance)
    levels = medians * (log_variances_at_median(variances, medians) / 2).exp()
    return levels.where(logged(transform, data.outputs), 1).view(data.y.shape)


def have_settled(levels: Tensor, earlier: Tensor) -> bool:
    return bool((levels / earlier).log().square().nanmean() < 0.01**2)


def as_transform(value: Any, names: Sequence[str] | None, d: int) -> Transform:
    each = by_output(value, "transform", names, d)
    for one in each:
        if one is not None and not (isinstance(one, str) and one == "log"):
            raise ValueError(
                f'transform must be None or "log", or a list or dict of those, not {one!r}.'
            )
    return each[0] if len(set(each)) == 1 else tuple(each)


def logged(transform: Transform, outputs: Tensor) -> Tensor:
    """Which of the values of these outputs are modelled by their logarithms."""
    if not isinstance(transform, tuple):
        return torch.full_like(outputs, bool(transform), dtype=torch.bool)
    return torch.tensor(list(map(bool, transform)), device=outputs.device)[outputs]


def log_of(data: Observations, transform: Transform, levels: Tensor | None = None) -> Observations:
    """The observations of log y, for the outputs that have the transform. Known noise is converted
    at `levels`, by default y itself."""
    if not transform:
        return data
    if data.dtype.is_complex or not data.unmixed:
        raise ValueError('transform="log" needs real y, and no directions that mix outputs.')
    if data.directions is not None and data.noise_covariance is not None:
        raise ValueError('With directions, transform="log" takes noise=, not noise_covariance=.')
    own = logged(transform, data.outputs)
    if (bad := ((data.values <= 0) & own).view(data.y.shape)).any():
        raise ValueError(
            f'transform="log" needs positive y, but y{first_index(bad)} is '
            f"{data.y[bad][0].item()}. Shift that output, mark the value as NaN, or drop the "
            "transform."
        )
    values = (
        (data.values if levels is None else levels.view(own.shape)).nan_to_num(1.0).where(own, 1)
    )
    changes = {"y": data.values.where(own, 1).log().where(own, data.values).view(data.y.shape)}
    if data.noise is not None:
        changes["noise"] = log_variances(data.noise, values).where(own, data.noise)
    if data.noise_covariance is not None:  # to first order, which keeps it positive
        changes["noise_covariance"] = data.noise_covariance / values[:, :, None] / values[:, None]
    return data.replace(**changes)


def modelled(
    data: Observations,
    transform: Transform,
    likelihoods: Likelihoods | None,
    levels: Tensor | None = None,
    sites: Tensor | None = None,
) -> Observations:
    """What the process is conditioned on: logarithms, and sites in place of other likelihoods."""
    if likelihoods is None:
        return log_of(data, transform, levels)
    if transform and data.has_known_noise:
        raise ValueError("Known noise goes with a transform or with other likelihoods, not both.")
    for j, one in enumerate(likelihoods.each):
        if one.link != "identity" and (transform[j] if isinstance(transform, tuple) else transform):
            raise ValueError(
                f"Output {j} has a {type(one).__name__} likelihood, so it takes no transform. Name "
                'the outputs that do, as in transform={"weight": "log"}.'
            )
    return likelihoods.working(log_of(likelihoods.read(data), transform), sites)


def log_jacobian(
    data: Observations, transform: Transform, likelihoods: Likelihoods | None
) -> Tensor:
    """From the log density of logarithms to that of y. A censored value's probability stays."""
    own = logged(transform, data.outputs)
    if likelihoods is not None:
        data, kinds = (
            likelihoods.read(data),
            [isinstance(one, Censored) for one in likelihoods.each],
        )
        own = own & ~(own.new_tensor(kinds)[data.outputs] & (data.settings != 0))
    return -data.values.where(own, 1).log().nansum()


@guarded
class LogNormalPrediction(Prediction):
    """The law of exp(g) for a Gaussian g, which is `.log`.

    A model with transform="log" predicts it. It has all the members of a `Prediction`, in the units
    of y, except that reading `distribution` raises `TypeError`.

    Args:
        log: the Gaussian law of the logarithms.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> data = opgp.Observations([0.0, 1.0], [1.0, 10.0])
        >>> law = opgp.ExactModel(data, RBFKernel(), transform="log").predict([0.5])
        >>> bool(law.mean > law.median), torch.equal(law.median, law.log.mean.exp())
        (True, True)
    """

    def __init__(self, log: Prediction) -> None:
        super().__init__(log._mean, log._covariance, log._draw, shape=log._shape, batch=log._points)
        self.log = log

    @property
    def latent(self) -> Prediction:
        return self.log

    @property
    def _expected(self) -> Tensor:
        return (self._mean + self.log._moment("variance") / 2).exp()

    @property
    def mean(self) -> Tensor:
        """The mean exp(μ + σ²/2) of each value, (m, d), where g has μ and σ²."""
        return self._shaped(self._expected)

    @property
    def median(self) -> Tensor:
        """The median exp(μ) of each value, (m, d)."""
        return self.log.mean.exp()

    def _second_moments(self, extent: Extent) -> Tensor:
        mean = self._expected[..., None]
        return outer(mean, mean, extent) * self.log._moment(extent).expm1()

    @property
    def distribution(self) -> None:
        raise TypeError('Under transform="log" the law is not Gaussian; use .log.distribution.')

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        lower, upper = self.log.interval(level)
        return lower.exp(), upper.exp()

    def _log_density(self, values: Tensor) -> Tensor:
        logs = values.where(values > 0, 1).log()
        return (self.log._log_density(logs) - logs).masked_fill(values <= 0, -torch.inf)

    def sample(self, count: int = 1, *, generator: torch.Generator | None = None) -> Tensor:
        return self.log.sample(count, generator=generator).exp()
