"""Likelihoods of measurements."""

import math
from collections.abc import Iterator

import torch
from gpytorch.constraints import GreaterThan
from torch import Tensor
from torch.special import log_ndtr

from .._utils.arrays import ArrayLike, rounding_of
from ..kernels.parameters import Constrained, add_parameter
from ..kernels.start import assign, is_untouched
from .base import Likelihood


class Gaussian(Likelihood):
    """Normal noise, which is treated exactly and is correlated between the outputs that have it.

    Its name is "gaussian". It has no parameters of its own: the model's learned noise holds them.

    Examples:
        >>> import opgp
        >>> y = [[0.1, 0], [0.9, 0], [2.1, 1], [2.9, 1]]
        >>> each = [opgp.likelihoods.Gaussian(), "bernoulli"]
        >>> opgp.fit([0, 1, 2, 3], y, likelihood=each).predict([1.5]).mean.shape
        torch.Size([1, 2])
    """


class _Scaled(Likelihood):
    """f plus noise of a learned scale."""

    scale = Constrained()

    def __init__(self) -> None:
        super().__init__()
        add_parameter(self, "scale")

    def _start(self, y: Tensor) -> None:
        if not is_untouched(self.raw_scale):
            return
        distinct = y.unique()  # values that pile up, as at a limit, say little of the noise
        sizes = (distinct - distinct.median()).abs().quantile(0.6), y.abs().mean(), y.new_ones(())
        size = next(size for size in sizes if size > 0)
        least = max(self._least(y), size * torch.finfo(self.raw_scale.dtype).eps ** 0.35)
        self.register_constraint("raw_scale", GreaterThan(0.0).to(self.raw_scale))
        self.raw_scale_constraint.lower_bound.fill_(least)
        assign(self, "raw_scale", least + 0.5 * size)

    def _least(self, y: Tensor) -> Tensor:
        """A floor for the scale, besides that which the precision sets."""
        return y.new_zeros(())

    def _peak(self, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        return y, self.scale.to(y).expand(y.shape)


class StudentT(_Scaled):
    """Noise with heavy tails, which discounts far values. Its name is "student".

    Args:
        df: the degrees of freedom, which are not learned. Fewer give heavier tails.

    Attributes:
        scale: of the noise, which is learned.

    Raises:
        ValueError: unless `df` is finite and at least 1.

    Examples:
        >>> import opgp
        >>> y = [0.1, -0.1, 0.0, 9.0, 0.1, -0.1, 0.05, 0.0]
        >>> model = opgp.fit(range(8), y, likelihood=opgp.likelihoods.StudentT(3))
        >>> bool(model.predict([3]).mean < 1)
        True
    """

    def __init__(self, df: float = 4.0) -> None:
        super().__init__()
        if not 1 <= df < math.inf:
            raise ValueError(f"df must be finite and at least 1, not {df}.")
        self.df = float(df)

    def log_density(self, y: Tensor, f: Tensor, *setting: Tensor) -> Tensor:
        df, scale = self.df, self.scale.to(f)
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        return constant - scale.log() - (df + 1) / 2 * ((y - f).square() / (df * scale**2)).log1p()

    def _least(self, y: Tensor) -> Tensor:
        return rounding_of(y[:, None])[0].sqrt()  # or it would vanish on ties, and gain without end

    def _scatter(self, first: Tensor, second: Tensor, s: Tensor) -> Tensor:
        factor = self.df / (self.df - 2) if self.df > 2 else math.inf
        return (factor * self.scale.to(s) ** 2).expand(s.shape)

    def _moments(self, s: Tensor, mean: Tensor, variance: Tensor, logged: bool) -> Tensor:
        return mean.new_full((len(mean), 2), math.inf)  # its exponential has no moments

    def _draw(self, f: Tensor, s: Tensor, generator: torch.Generator | None) -> Tensor:
        gamma = torch._standard_gamma(torch.full_like(f, self.df / 2), generator=generator)
        normal = torch.empty_like(f).normal_(generator=generator)
        return f + self.scale.to(f) * normal * (self.df / 2 / gamma).sqrt()

    def extra_repr(self) -> str:
        return f"df={self.df:g}"


class Censored(_Scaled):
    """Normal noise, and an instrument that cannot read beyond its limits.

    A value at or below `lower` says only that the reading was below that limit, and likewise for
    `upper`. So a non-detect may be entered as the limit, as half of it or as 0. Predictions are of
    the reading before it is cut off. `log_density` gives a censored value its probability.

    Args:
        lower: the detection limit: a number, or one for each row, (n,). New rows then need
            `limit=`.
        upper: the level at which the instrument saturates.

    Attributes:
        scale: the deviation of the noise, which is learned.

    Raises:
        ValueError: if there is no limit.

    Examples:
        >>> import opgp
        >>> y = [3.1, 2.0, 1.1, 0.5, 0.5, 0.5]
        >>> model = opgp.fit(range(6), y, likelihood=opgp.likelihoods.Censored(lower=0.5))
        >>> bool(model.predict([5]).mean < 0.5)
        True
    """

    setting = "limit"

    def __init__(self, lower: ArrayLike | None = None, upper: float | None = None) -> None:
        super().__init__()
        if lower is None and upper is None:
            raise ValueError("Censored needs a limit: lower=, upper= or both.")
        self.given = -math.inf if lower is None else lower
        self.upper = None if upper is None else float(upper)

    def log_density(self, y: Tensor, f: Tensor, *setting: Tensor) -> Tensor:
        """log p(y | f).

        Args:
            y: values, or their limits where they are censored.
            f: latent values, of a shape that broadcasts with y.
            *setting: -1 where the reading was below y, 1 where it was above, and 0 elsewhere.

        Returns:
            The log density of each pair, or its log probability if it is censored.
        """
        (side,), scale = setting, self.scale.to(f)
        z = (f - y) / scale
        return log_ndtr(side * z).where(side != 0, -(z.square() + (math.tau * scale**2).log()) / 2)

    def _objections(self, y: Tensor, s: Tensor) -> Iterator[tuple[Tensor, str]]:
        yield ~(s < self._top), "a lower limit below the upper one"

    @property
    def _top(self) -> float:
        return math.inf if self.upper is None else self.upper

    def _read(self, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        return y.maximum(s).clamp_max(self._top), (y >= self._top).to(y) - (y <= s).to(y)

    def _scatter(self, first: Tensor, second: Tensor, s: Tensor) -> Tensor:
        return self.scale.to(s).square().expand(s.shape)

    def _draw(self, f: Tensor, s: Tensor, generator: torch.Generator | None) -> Tensor:
        return f + self.scale.to(f) * torch.empty_like(f).normal_(generator=generator)
