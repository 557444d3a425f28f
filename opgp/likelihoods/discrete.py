"""Likelihoods of labels and counts."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.special import log_ndtr, ndtr, ndtri

from .._utils.arrays import ArrayLike
from ..kernels.parameters import Constrained, add_parameter
from ..kernels.start import assign, is_untouched
from .base import Likelihood
from .links import expected
from .quadrature import Tilted

MOST_CLASSES = 100


class Binomial(Likelihood):
    """Successes in a number of trials, each with the probability Φ(f), which is what is predicted.

    Args:
        trials: a number, or one for each row, (n,). New rows then need `trials=`.

    Examples:
        >>> import opgp
        >>> likelihood = opgp.likelihoods.Binomial([10, 10, 20, 20])
        >>> model = opgp.fit([0, 1, 2, 3], [1, 3, 13, 18], likelihood=likelihood)
        >>> bool(model.predict([1.5], trials=8).interval()[1] <= 8)
        True
    """

    link, support, setting = "probit", "counts", "trials"

    def __init__(self, trials: ArrayLike) -> None:
        super().__init__()
        self.given = trials

    def log_density(self, y: Tensor, f: Tensor, *setting: Tensor) -> Tensor:
        n = setting[0] if setting else torch.ones_like(y)
        ways = (n + 1).lgamma() - (y + 1).lgamma() - (n - y + 1).lgamma()
        return ways + y * log_ndtr(f) + (n - y) * log_ndtr(-f)

    def _objections(self, y: Tensor, s: Tensor) -> Iterator[tuple[Tensor, str]]:
        yield ~((s >= 1) & (s == s.round()) & s.isfinite()), "a whole number of trials from 1"
        yield (y < 0) | (y > s) | (y != y.round()), "whole numbers from 0 to the trials"

    def _gain(self, s: Tensor) -> Tensor:
        return s

    def _peak(self, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        share = (y + 0.5) / (s + 1)
        peak = ndtri(share)
        return peak, (math.tau * share * (1 - share) * peak.square().exp() / s).sqrt()

    def _scatter(self, first: Tensor, second: Tensor, s: Tensor) -> Tensor:
        return s * (first - second)

    def _draw(self, f: Tensor, s: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.binomial(s, ndtr(f), generator)


class Bernoulli(Binomial):
    """Yes or no, with the probability Φ(f) of yes. Its name is "bernoulli".

    The values are 0 and 1, or booleans. In `fit` they may be two words, of which the later one
    in sorted order is yes.

    Examples:
        >>> import opgp
        >>> model = opgp.fit(range(6), [0, 0, 0, 1, 1, 1], likelihood="bernoulli")
        >>> (model.predict([0, 5]).mean > 0.5).tolist()
        [False, True]
    """

    setting = None  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__(1.0)

    def _objections(self, y: Tensor, s: Tensor) -> Iterator[tuple[Tensor, str]]:
        yield (y != 0) & (y != 1), "0 or 1"

    def _tilted(self, y: Tensor, s: Tensor, mean: Tensor, variance: Tensor) -> Tilted:
        slope = (2 * y - 1) / (1 + variance).sqrt()
        log_mass = log_ndtr(z := slope * mean)
        with torch.no_grad():
            ratio = (2 / math.pi) ** 0.5 / torch.special.erfcx(-z / 2**0.5)
            bend = (ratio * (z + ratio)).clamp(0, 1)
            return Tilted(log_mass, variance * slope * ratio, bend / (1 + variance * (1 - bend)))


class Classes(Bernoulli):
    """One of several unordered classes. It is the default for a categorical column of y.

    A class is reached by yes-or-no questions: is it the commonest one; if not, is it the next; and
    so on. Each question has a latent output, so k classes take k - 1 of them. A prediction has a
    column for each class, and those sum to 1. Its name is "classes".

    In `fit` the values may be any labels, whose columns come in sorted order. In `Observations`
    they are the numbers 0 to k - 1.

    Args:
        order: the numbers of the classes, in the order of the questions. By default `fit` takes
            them from the data. Labels are numbered in sorted order.

    Raises:
        ValueError: unless `order` holds each of the numbers 0 to k - 1 once, for k ≥ 2.

    Examples:
        >>> import opgp
        >>> model = opgp.fit(range(9), [0, 0, 0, 1, 1, 1, 2, 2, 2], likelihood="classes")
        >>> model.predict([0, 4, 8]).mean.argmax(1).tolist()
        [0, 1, 2]
    """

    def __init__(self, order: Sequence[int] | None = None) -> None:
        super().__init__()
        if order is not None and (len(order) < 2 or sorted(order) != list(range(len(order)))):
            raise ValueError(f"order must hold each of 0 to k - 1 once, for k ≥ 2, not {order}.")
        self.order = None if order is None else list(order)

    @property
    def width(self) -> int:  # type: ignore[override]
        return len(self.order or "01") - 1

    def _objections(self, y: Tensor, s: Tensor) -> Iterator[tuple[Tensor, str]]:
        count = len(self.order) if self.order else MOST_CLASSES
        yield (y < 0) | (y >= count) | (y != y.round()), f"whole numbers from 0 to {count - 1}"

    def _order_by(self, y: Tensor) -> None:
        """The commonest first. Ties go by first rows, so that the labels' names do not matter."""
        codes = y.long().tolist()
        counts = y.long().bincount(minlength=2).tolist()
        known = dict.fromkeys([*codes, *range(len(counts))])
        self.order = self.order or sorted(known, key=lambda code: -counts[code])

    def _answers(self, y: Tensor) -> Tensor:
        """To the questions, (n, k - 1), with NaN where one is not asked."""
        place = y.new_tensor(self.order).argsort()[y.nan_to_num().long()].to(y)
        left = place.where(~y.isnan(), -1)[:, None] - torch.arange(self.width).to(y)
        return (left == 0).to(y).where(left >= 0, torch.nan)

    def _shares(self, yes: Tensor, no: Tensor) -> Tensor:
        """Of the classes, (..., k), from the chances of the answers, (..., k - 1)."""
        one = torch.ones_like(yes[..., :1])
        asked = torch.cat([one, no], -1).cumprod(-1) * torch.cat([yes, one], -1)
        return asked[..., yes.new_tensor(self.order).argsort()]


class Poisson(Likelihood):
    """Counts with the mean exposure · exp f. The rate exp f is what is predicted.

    Its name is "poisson".

    Args:
        exposure: the time, area or population behind each count: a number, or one for each row,
            (n,). New rows then need `exposure=`.

    Examples:
        >>> import opgp
        >>> likelihood = opgp.likelihoods.Poisson([1, 2, 1, 4])
        >>> model = opgp.fit([0, 1, 2, 3], [10, 21, 9, 40], likelihood=likelihood)
        >>> model.predict([1.5]).median.round().tolist()
        [10.0]
    """

    link, support, setting = "log", "counts", "exposure"

    def __init__(self, exposure: ArrayLike = 1.0) -> None:
        super().__init__()
        self.given = exposure

    def log_density(self, y: Tensor, f: Tensor, *setting: Tensor) -> Tensor:
        log = f + setting[0].log() if setting else f
        return y * log - expected("log", log) - (y + 1).lgamma()

    def _objections(self, y: Tensor, s: Tensor) -> Iterator[tuple[Tensor, str]]:
        yield ~((s > 0) & s.isfinite()), "a positive exposure"
        yield from super()._objections(y, s)

    def _gain(self, s: Tensor) -> Tensor:
        return s

    def _peak(self, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        return ((y + 0.5) / s).log(), (y + 0.5).rsqrt()

    def _first(self, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        pooled = (y.sum() + 0.5) / s.sum()  # a small exposure says little against this rate
        return ((y + 0.5) / (s + 0.5 / pooled)).log(), self._peak(y, s)[1]

    def _scatter(self, first: Tensor, second: Tensor, s: Tensor) -> Tensor:
        return s * first

    def _draw(self, f: Tensor, s: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.poisson((s * f.exp()).clamp_max(2**52), generator)


class NegativeBinomial(Poisson):
    """Counts that scatter more than Poisson's: a mean m has the variance m + dispersion · m².

    Its name is "negative-binomial".

    Args:
        exposure: as for `Poisson`.

    Attributes:
        dispersion: which is learned.

    Examples:
        >>> import opgp
        >>> model = opgp.fit(range(8), [0, 31, 2, 9, 0, 55, 4, 12], likelihood="negative-binomial")
        >>> bool(model.predict([3.5], noisy=True).variance > 100)
        True
    """

    dispersion = Constrained()

    def __init__(self, exposure: ArrayLike = 1.0) -> None:
        super().__init__(exposure)
        add_parameter(self, "dispersion")

    def log_density(self, y: Tensor, f: Tensor, *setting: Tensor) -> Tensor:
        shape = 1 / self.dispersion.to(f)
        odds = (f + setting[0].log() if setting else f) - shape.log()
        ways = (y + shape).lgamma() - shape.lgamma() - (y + 1).lgamma()
        return ways + y * odds + (y + shape) * logsigmoid(-odds)

    def _start(self, y: Tensor) -> None:
        if is_untouched(self.raw_dispersion):
            assign(self, "raw_dispersion", 0.3 * (y + 0.5).log().var(correction=0).clamp(1e-4, 1))

    def _peak(self, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        peak, width = super()._peak(y, s)
        return peak, (width.square() + self.dispersion.to(y)).sqrt()

    def _scatter(self, first: Tensor, second: Tensor, s: Tensor) -> Tensor:
        return s * first + self.dispersion.to(s) * s.square() * second

    def _draw(self, f: Tensor, s: Tensor, generator: torch.Generator | None) -> Tensor:
        dispersion = self.dispersion.detach().to(f).expand(f.shape)
        gamma = torch._standard_gamma(1 / dispersion, generator=generator)
        return super()._draw(f, s * dispersion * gamma, generator)
