"""The result of predicting."""

import math
from collections.abc import Callable
from functools import cached_property
from statistics import NormalDist
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from torch import Tensor

from .._utils.arrays import ArrayLike, as_tensor, first_index, with_precision
from .._utils.guards import guarded
from ..data.schema import Labels
from ..linalg.factorization import Extent, is_joint
from ..linalg.matrices import diagonal, squared_modulus
from ..linalg.terms import DenseTerm, flatten
from ..operators import BlockOperator


def require_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")


@guarded
class Prediction:
    """A Gaussian law of (m, d) values. It is a snapshot: later training does not change it.

    Everything but the mean is computed when first read. For a plain one-dimensional y, or one
    direction for each point, the axes of length d are dropped from every result; for
    tensor-shaped outputs they are unfolded.

    For points in batches, (..., m, p), results have those leading axes, after the count of any
    draws. The batches are independent.

    A complex prediction is circular, and its variance is E|f - mean|².

    The `predict` methods make it; there is no need to call the constructor.

    Args:
        mean: the mean, (m, d).
        covariance: a function that computes the second moments to the extent asked for.
        draw: a function from a count and a generator to centred draws, (count, m, d).
        shape: the shape to which d unfolds.
        batch: the shape to which m unfolds, if the points came in batches.

    Attributes:
        labels: the names and the index with which `to_frame` makes a table.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), torch.eye(2))
        >>> law = opgp.GaussianProcess(kernel).predict([0.0, 1.0, 2.0])
        >>> law.mean.shape, law.covariance.shape
        (torch.Size([3, 2]), torch.Size([3, 2, 3, 2]))
    """

    def __init__(
        self,
        mean: Tensor,
        covariance: Callable[[Extent], Tensor],
        draw: Callable[[int, torch.Generator | None], Tensor],
        *,
        shape: tuple[int, ...],
        batch: tuple[int, ...] | None = None,
    ) -> None:
        """`mean` is (m, d), `draw` gives (count, m, d) centred values, and d unfolds to `shape`.
        m unfolds to `batch`, if that is given."""
        self._mean, self._covariance, self._draw, self._shape = mean, covariance, draw, shape
        self._tracked, self._points = torch.is_grad_enabled(), batch or (len(mean),)
        self.labels = Labels()

    def _second_moments(self, extent: Extent) -> Tensor:
        with torch.set_grad_enabled(self._tracked and torch.is_grad_enabled()):
            values = self._covariance(extent)
            if extent == "variance":
                return values.real.clamp_min(0)  # rounding can leave -1e-16 at a known value
            matrix = flatten(values) if is_joint(extent) else values
            matrix = ((matrix + matrix.mH) / 2).to(self._mean.dtype)
            diagonal(matrix).sub_(diagonal(matrix).real.detach().clamp_max(0))
            return matrix.view(values.shape)

    def _shaped(self, values: Tensor, outputs: int = 1) -> Tensor:
        return values.reshape(self._points + outputs * self._shape)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the values at one point."""
        return self._shape

    @property
    def latent(self) -> "Prediction":
        """The Gaussian law behind a link or a transform. Without one, it is this law itself."""
        return self

    @property
    def mean(self) -> Tensor:
        """The mean of each value, (m, d)."""
        return self._shaped(self._mean).clone()

    @property
    def median(self) -> Tensor:
        """The median of each value, (m, d). It differs from the mean only under a transform."""
        return self.mean

    @property
    def variance(self) -> Tensor:
        """The variance of each value, (m, d), found in memory linear in m."""
        return self._shaped(self._moment("variance"))

    @property
    def stddev(self) -> Tensor:
        """The standard deviation of each value, (m, d)."""
        return self.variance.sqrt()

    @property
    def point_covariance(self) -> Tensor:
        """The covariance between the outputs at each point, (m, d, d)."""
        return self._shaped(self._moment("point"), outputs=2)

    @property
    def covariance(self) -> Tensor:
        """The covariance between all values, (m, d, m, d)."""
        side = self._points[-1], *self._shape
        return self._joint().reshape(self._points[:-1] + 2 * side)

    def _joint(self) -> Tensor:
        """(..., m, d, m, d)."""
        *batch, m = self._points
        shape = *batch, *2 * (m, self._mean.shape[1])
        if batch and not len(self._mean):
            return self._mean.new_zeros(shape)
        return self._moment(m if batch else "joint").view(shape)

    @cached_property
    def _moments(self) -> dict[tuple[Extent, bool], Tensor]:
        return {}

    def _moment(self, extent: Extent) -> Tensor:
        key = extent, self._tracked and torch.is_grad_enabled()
        if key not in self._moments:
            self._moments[key] = self._second_moments(extent)
        return self._moments[key].clone()

    @property
    def distribution(self) -> MultitaskMultivariateNormal:
        """The law for GPyTorch, point-major. If complex, that of (re, im) pairs: 2d tasks."""
        mean = self._mean.unflatten(0, self._points).clone()
        covariance = BlockOperator.of([DenseTerm(self._joint())])
        if mean.is_complex():
            mean, covariance = torch.view_as_real(mean).flatten(-2), covariance.real_form() * 0.5
        return MultitaskMultivariateNormal(mean, covariance)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Central bounds for each value; if complex, for each of its two parts.

        Args:
            level: the probability of each interval, between 0 and 1.

        Returns:
            The lower and the upper bounds, each (m, d).

        Raises:
            ValueError: if `level` is not strictly between 0 and 1.
        """
        require_level(level)
        width = NormalDist().inv_cdf((1 + level) / 2) * self.stddev
        if self._mean.is_complex():
            width = torch.complex(width, width) * 0.5**0.5
        return self.mean - width, self.mean + width

    def log_density(self, y: ArrayLike) -> Tensor:
        """The log density of each value on its own, in the units of y.

        To score observations, predict them with `noisy=True`. The sum is not the joint density,
        since it ignores the correlations. A complex value has a density on the plane. Where the
        variance is zero, the result is infinite at the mean and minus infinity elsewhere.

        Args:
            y: values shaped like `mean`, with NaN for gaps. A table's columns are matched by name,
                and the outputs that it leaves out are gaps.

        Returns:
            Real values shaped like y, and NaN where it is NaN. For a table, the columns are in the
            order of `names`.

        Raises:
            ValueError: if y has another shape, other columns or another pandas index than the
                prediction, is infinite, or is complex while the prediction is real.

        Examples:
            >>> import opgp
            >>> from gpytorch.kernels import RBFKernel
            >>> law = opgp.GaussianProcess(RBFKernel()).predict([0.0, 1.0])
            >>> law.log_density([[1.0], [None]]).detach().numpy().round(3).tolist()
            [[-1.419], [nan]]
        """
        y = self._as_values(y, self._points + self._shape)
        values = with_precision(y.to(self._mean.device), self._mean.dtype).reshape(self._mean.shape)
        gaps = values.isnan()  # they are filled first, or their gradients would be NaN
        densities = self._log_density(values.masked_fill(gaps, 1))
        return densities.masked_fill(gaps, torch.nan).reshape(y.shape)

    def _as_values(self, y: ArrayLike, shape: tuple[int, ...]) -> Tensor:
        y = as_tensor(self.labels.values(y), "y")
        if list(y.squeeze().shape) != [size for size in shape if size != 1]:
            raise ValueError(f"y has shape {tuple(y.shape)}, but the prediction has {shape}.")
        if y.is_complex() and not self._mean.is_complex():
            raise ValueError("y is complex, but the prediction is real.")
        if y.isinf().any():
            raise ValueError(f"y{first_index(y.isinf())} is infinite; use NaN to leave it out.")
        return y

    def _log_density(self, values: Tensor) -> Tensor:
        """Of values (m, d) without gaps."""
        squares, variance = squared_modulus(values - self._mean), self._moment("variance")
        certain, half = variance == 0, 1.0 if self._mean.is_complex() else 0.5
        variance = variance.masked_fill(certain, 1)
        densities = -half * (squares / variance + (math.pi / half * variance).log())
        return densities.masked_fill(certain, torch.inf).masked_fill(
            certain & (squares > 0), -torch.inf
        )

    def sample(self, count: int = 1, *, generator: torch.Generator | None = None) -> Tensor:
        """Draws all the values jointly, with the whole covariance.

        Args:
            count: the number of draws.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            The draws, (count, m, d).

        Raises:
            ValueError: if `count` is negative.
        """
        if count < 0:
            raise ValueError(f"count must not be negative, but is {count}.")
        with torch.set_grad_enabled(self._tracked and torch.is_grad_enabled()):
            return (self._mean + self._draw(count, generator)).reshape(
                count, *self._points, *self._shape
            )

    @property
    def names(self) -> tuple[str, ...] | None:
        """The names of the outputs if the model was fitted to a table, and else None."""
        return self.labels.shown or self.labels.names

    def to_frame(self, statistic: str = "mean", *, level: float = 0.95) -> Any:
        """One statistic as a table.

        Args:
            statistic: "mean", "median", "variance", "stddev", or "lower" or "upper" of `interval`.
            level: the probability of the interval, for "lower" and "upper".

        Returns:
            A DataFrame with a row for each point and a column for each output. If x was a table, it
            is of the same library and has its index.

        Raises:
            ValueError: if `statistic` is none of those.
        """
        if statistic in ("lower", "upper"):
            values = self.interval(level)[statistic == "upper"]
        elif statistic in ("mean", "median", "variance", "stddev"):
            values = getattr(self, statistic)
        else:
            raise ValueError(
                f"statistic is mean, median, variance, stddev, lower or upper, not {statistic!r}."
            )
        return self.labels.frame(values.flatten(end_dim=len(self._points) - 1), statistic)

    def shifted(self, offset: Tensor, shape: tuple[int, ...]) -> "Prediction":
        """The law of these values plus a constant (m, d)."""
        return Prediction(self._mean + offset, self._covariance, self._draw, shape=shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.mean.shape)}, dtype={self.mean.dtype})"
