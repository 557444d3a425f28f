"""Modelling the logarithm of positive outputs."""

import torch
from torch import Tensor

from .._utils.arrays import first_index
from ..data.observations import Observations
from ..linalg.factorization import Extent, outer
from ..process.prediction import Prediction


def log_variances(variances: Tensor, values: Tensor) -> Tensor:
    """The variance of log y for a log-normal y with these variances and means."""
    return (variances / values.square()).log1p()


def picks_outputs(directions: Tensor) -> bool:
    """Whether each is a unit vector, as in long format."""
    return bool((((directions == 1).sum(-1) == 1) & (directions.count_nonzero(-1) == 1)).all())


def log_of(data: Observations) -> Observations:
    """The observations of log y. Known noise is carried over from the units of y."""
    if data.dtype.is_complex or not (data.directions is None or picks_outputs(data.directions)):
        raise ValueError('transform="log" needs real y, and no directions that mix outputs.')
    if data.directions is not None and data.noise_covariance is not None:
        raise ValueError('With directions, transform="log" takes noise=, not noise_covariance=.')
    if (bad := data.y <= 0).any():
        raise ValueError(
            f'transform="log" needs positive y, but y{first_index(bad)} is {data.y[bad][0]:g}. '
            "Shift that output, mark the value as NaN, or drop the transform."
        )
    values, changes = data.values.nan_to_num(1.0), {"y": data.y.log()}
    if data.noise is not None:
        changes["noise"] = log_variances(data.noise, values)
    if data.noise_covariance is not None:  # to first order, which keeps it positive
        changes["noise_covariance"] = data.noise_covariance / values[:, :, None] / values[:, None]
    return data.replace(**changes)


class LogNormalPrediction(Prediction):
    """The law of exp(g) for a Gaussian g, which is `.log`."""

    def __init__(self, log: Prediction) -> None:
        super().__init__(log._mean, log._covariance, log._draw, shape=log._shape, batch=log._points)
        self.log = log

    @property
    def _expected(self) -> Tensor:
        return (self._mean + self.log._moment("variance") / 2).exp()

    @property
    def mean(self) -> Tensor:
        return self._shaped(self._expected)

    @property
    def median(self) -> Tensor:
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

    def sample(self, count: int = 1, *, generator: torch.Generator | None = None) -> Tensor:
        return self.log.sample(count, generator=generator).exp()
