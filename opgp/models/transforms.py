"""Modelling the logarithm of positive outputs."""

import torch
from torch import Tensor

from .._utils.arrays import first_index
from .._utils.guards import guarded
from ..data.observations import Observations
from ..linalg.factorization import Extent, outer
from ..linalg.matrices import diagonal
from ..process.prediction import Prediction
from ..process.process import GaussianProcess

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
def fitted_levels(process: GaussianProcess, data: Observations) -> Tensor:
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
    return (medians * (log_variances_at_median(variances, medians) / 2).exp()).view(data.y.shape)


def have_settled(levels: Tensor, earlier: Tensor) -> bool:
    return bool((levels / earlier).log().square().nanmean() < 0.01**2)


def picks_outputs(directions: Tensor) -> bool:
    """Whether each is a unit vector, as in long format."""
    return bool((((directions == 1).sum(-1) == 1) & (directions.count_nonzero(-1) == 1)).all())


def log_of(data: Observations, levels: Tensor | None = None) -> Observations:
    """The observations of log y. Known noise is converted at `levels`, by default y itself."""
    if data.dtype.is_complex or not (data.directions is None or picks_outputs(data.directions)):
        raise ValueError('transform="log" needs real y, and no directions that mix outputs.')
    if data.directions is not None and data.noise_covariance is not None:
        raise ValueError('With directions, transform="log" takes noise=, not noise_covariance=.')
    if (bad := data.y <= 0).any():
        raise ValueError(
            f'transform="log" needs positive y, but y{first_index(bad)} is '
            f"{data.y[bad][0].item()}. Shift that output, mark the value as NaN, or drop the "
            "transform."
        )
    values = (data.values if levels is None else levels.view(data.values.shape)).nan_to_num(1.0)
    changes = {"y": data.y.log()}
    if data.noise is not None:
        changes["noise"] = log_variances(data.noise, values)
    if data.noise_covariance is not None:  # to first order, which keeps it positive
        changes["noise_covariance"] = data.noise_covariance / values[:, :, None] / values[:, None]
    return data.replace(**changes)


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
