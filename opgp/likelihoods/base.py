"""What a likelihood answers, all from its log density unless it knows better."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import gpytorch
import torch
from torch import Tensor

from ..linalg.matrices import slices
from .links import Link, expected, latent_of
from .quadrature import Tilted, tilt

_CELLS = 400  # of the table of a new value's law
_REACH = 14.0  # its cells grow from the centre as sinh does, up to this
_CHUNK = 2**13  # integrals at a time


class Likelihood(gpytorch.Module):
    """The law of one value y, given the latent value f of its output at its point.

    A subclass needs only `log_density`. Its parameters are learned by `opgp.fit`. Intervals and
    draws of new values are found from the density, and so is everything else.

    Attributes:
        link: how f gives the expected value that `predict` describes: "identity" as it is, "log" as
            exp f, and "probit" as Φ(f).
        support: "real", "positive", or "counts" for 0, 1, 2 and so on.

    Examples:
        >>> import torch, opgp
        >>> class Exponential(opgp.likelihoods.Likelihood):
        ...     link, support = "log", "positive"
        ...     def log_density(self, y, f):
        ...         return -f - y * torch.exp(-f)
        >>> model = opgp.fit([0, 1, 2, 3], [1.2, 0.3, 2.5, 0.9], likelihood=Exponential())
        >>> bool(model.predict([1.5]).interval()[0] > 0)
        True
    """

    link: ClassVar[Link] = "identity"
    support: ClassVar[Literal["real", "positive", "counts"]] = "real"
    setting: ClassVar[str | None] = None
    """The name of a number that may differ from row to row, and that `log_density` also takes."""

    given: Any = 1.0
    """That number, or one for each row; or None once the data hold those."""

    width = 1
    """Its latent outputs."""

    def log_density(self, y: Tensor, f: Tensor, *setting: Tensor) -> Tensor:
        """log p(y | f), with its normalising constant.

        Args:
            y: values.
            f: latent values, of a shape that broadcasts with y.
            *setting: the exposure or the trials of each value, if the likelihood has those.

        Returns:
            The log density, or for counts the log probability, of each pair.
        """
        raise NotImplementedError(f"{type(self).__name__} must define log_density(y, f).")

    # Below, y and s are vectors in double precision, and s holds the settings.

    def _log(self, y: Tensor, f: Tensor, s: Tensor) -> Tensor:
        return self.log_density(y, f, s) if self.setting else self.log_density(y, f)

    def _objections(self, y: Tensor, s: Tensor) -> Iterator[tuple[Tensor, str]]:
        """Masks of values that it cannot produce, each with what it needs instead."""
        if self.support == "counts":
            yield (y < 0) | (y != y.round()), "whole numbers from 0"
        elif self.support == "positive":
            yield y <= 0, "positive values"

    def _read(self, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        """The values and the settings as `log_density` takes them, before any transform."""
        return y, s

    def _start(self, y: Tensor) -> None:
        """Sets the parameters that are still as constructed, from its values."""

    def _gain(self, s: Tensor) -> Tensor:
        """The factor between the expected value and the mean of a new value."""
        return torch.ones_like(s)

    def _peak(self, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor | None]:
        """About where the likelihood is largest or turns, and its width there if that is known."""
        y = y + 0.5 * (self.support == "counts")
        if self.link != "identity":
            y = y.clamp(0.1, 0.9) if self.link == "probit" else y.clamp_min(1e-300)
        return latent_of(self.link, y), None

    def _first(self, y: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        """The means and the deviations of the sites from which a fit starts."""
        peak, width = self._peak(y, s)
        spread = peak.std(correction=0).clamp_min(1e-6).expand(peak.shape) / 2
        return peak, spread if width is None else width

    def _scatter(self, first: Tensor, second: Tensor, s: Tensor) -> Tensor | None:
        """E Var(y | f), from the first two moments of the expected value, if that is known."""
        return None

    def _tilted(self, y: Tensor, s: Tensor, mean: Tensor, variance: Tensor) -> Tilted:
        def part(rows: slice) -> Tilted:
            values, settings = y[rows, None], s[rows, None]
            with torch.no_grad():
                peak, width = self._peak(y[rows], s[rows])
                width = variance[rows].sqrt() / 4 if width is None else width
            return tilt(
                lambda i, f: self._log(values[i], f, settings[i]),
                mean[rows],
                variance[rows],
                peak,
                width,
            )

        return Tilted(*map(torch.cat, zip(*map(part, slices(len(y), _CHUNK)), strict=True)))

    def _draw(self, f: Tensor, s: Tensor, generator: torch.Generator | None) -> Tensor:
        """A new value for each f, on the generator's device."""
        levels = torch.rand(len(f), 1, dtype=f.dtype, device=f.device, generator=generator)
        return self._quantiles(levels, s, f, None)[:, 0]

    @torch.no_grad()
    def _tables(
        self, s: Tensor, mean: Tensor, variance: Tensor | None
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The laws of new values, given f itself or a normal law of it.

        Yields:
            Some rows, the edges of their cells, (k, cells + 1), and the cells' probabilities.
        """
        steps = torch.linspace(-_REACH, _REACH, _CELLS + 1).to(mean).sinh() / 1000
        for rows in slices(len(mean), _CHUNK // 8):
            centre, setting, gain = mean[rows], s[rows], self._gain(s[rows])
            spread = 0 * centre if variance is None else variance[rows]
            width = self._peak(gain * expected(self.link, centre), setting)[1]
            if width is None:
                width = centre.abs().clamp_min(1e-6) if self.link == "identity" else 0 * centre + 1
            size = (width**2 + spread).sqrt()
            edges = gain[:, None] * expected(self.link, centre[:, None] + size[:, None] * steps)
            if self.support != "real":
                edges = edges.clamp(0, 1e100)
            if self.support == "counts":
                edges = edges.clamp_max(2**51).round() + 0.5
                edges[:, 0] = -0.5
                # The law may pile up at an end, so the cells there are narrow.
                low = (1.25 ** torch.arange(-4.0, 44).to(mean)).round() + 0.5
                ends = [low.expand(len(edges), -1), gain[:, None] - low][
                    : 1 + (self.link == "probit")
                ]
                ends = [end.clamp(edges[:, :1], edges[:, -1:]) for end in ends]
                edges = torch.cat([edges, *ends], 1).sort(1).values
            row, cell = (edges.diff() > 0).nonzero().T
            low, high = edges[row, cell], edges[row, cell + 1]
            y = ((low + high) / 2).round() if self.support == "counts" else (low + high) / 2
            if variance is None:
                logs = self._log(y, centre[row], setting[row])
            else:
                logs = self._tilted(y, setting[row], centre[row], spread[row]).log_mass
            table = torch.full_like(edges[:, 1:], -math.inf)
            table[row, cell] = logs.nan_to_num(-math.inf) + (high - low).log()
            yield rows, edges, table.softmax(1)

    def _quantiles(
        self, levels: Tensor, s: Tensor, mean: Tensor, variance: Tensor | None
    ) -> Tensor:
        """Of new values, (k, levels), for levels of that shape."""
        parts = []
        for rows, edges, shares in self._tables(s, mean, variance):
            wanted, below = levels[rows].contiguous(), shares.cumsum(1)
            cell = torch.searchsorted(below, wanted).clamp_max(below.shape[1] - 1)
            rest = (below.gather(1, cell) - wanted) / shares.gather(1, cell).clamp_min(1e-300)
            high, low = edges.gather(1, cell + 1), edges.gather(1, cell)
            parts.append(high.lerp(low, rest.clamp(1e-9, 1 - 1e-9)))
        values = torch.cat(parts)
        return values.round().abs() if self.support == "counts" else values

    def _moments(self, s: Tensor, mean: Tensor, variance: Tensor, logged: bool) -> Tensor:
        """The mean and the variance of new values, or of their exponentials, (k, 2)."""
        parts = []
        for _, edges, shares in self._tables(s, mean, variance):
            y = (edges[:, 1:] + edges[:, :-1]) / 2
            y = (expected("log", y) if logged else y).where(shares > 0, 0)
            first = (shares * y).sum(1, keepdim=True)
            parts.append(torch.cat([first, (shares * (y - first).square()).sum(1, True)], 1))
        return torch.cat(parts)
