"""Predictions behind links and likelihoods, in the outputs' own terms."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine
from torch.special import ndtr, ndtri

from .._utils.arrays import ArrayLike
from .._utils.guards import guarded
from ..data.schema import Levels
from ..likelihoods import Censored, Classes, Gaussian, Likelihood
from ..likelihoods.links import LINKS, Link, covariance_of, expected
from ..likelihoods.outputs import require_possible
from ..linalg.factorization import Extent, is_joint
from ..linalg.matrices import semidefinite_root, slices
from ..linalg.terms import flatten
from ..process.prediction import Prediction, require_level
from .average import Blend

_POINTS = 1024  # of a Sobol sequence, over the latent values of classes


class _Values(NamedTuple):
    """Those of one output, as vectors. `noise` is its likelihood, if that adds anything."""

    mask: Tensor
    link: Link
    logged: bool
    noise: Likelihood | None
    settings: Tensor
    mean: Tensor
    variance: Tensor


@guarded
class LinkedPrediction(Prediction):
    """The law of levels, probabilities and rates, or of new values, behind a Gaussian `latent`.

    A model with likelihoods other than the Gaussian, or with a transform of some outputs, predicts
    it. It has all the members of a `Prediction`, except that reading `distribution` raises
    `TypeError`. An output of k classes has k columns, which hold probabilities, and a new value is
    1 in one of them. With classes, or for new values under a likelihood of your own, there is no
    `covariance` between values; use `sample`. The bounds of new counts are whole numbers, and
    belong to the interval, which therefore holds at least its level.

    Args:
        latent: the Gaussian law of the latent values, with the noise of the Gaussian outputs.
        each: the likelihood of each output.
        logged: for each output, whether its logarithm is modelled.
        outputs: for each column of y, or for each of its values, the output that it is of.
        settings: the exposures, trials or limits of new values, shaped like y; or None for the law
            of the expected values.
        known: values that are certain, shaped like y, with NaN elsewhere.

    Examples:
        >>> import opgp
        >>> law = opgp.fit(range(6), [0, 1, 0, 4, 7, 9], likelihood="poisson").predict([2.5])
        >>> bool(law.interval()[0] > 0), bool((law.median - law.latent.mean.exp()).abs() < 1e-12)
        (True, True)
    """

    def __init__(
        self,
        latent: Prediction,
        each: Sequence[Likelihood],
        logged: Sequence[bool],
        outputs: Tensor,
        settings: Tensor | None,
        known: Tensor | None = None,
    ) -> None:
        widths = [one.width + isinstance(one, Classes) for one in each]
        self._classes = any(isinstance(one, Classes) for one in each)
        shape = (sum(widths),) if self._classes else latent._shape
        probit = [one.link == "probit" for one in each]
        if isinstance(latent, Blend) and any(probit):
            own = torch.tensor(probit, device=outputs.device)[outputs]
            counts = outputs.new_tensor([one.width for one in each])
            latent = latent.keeping_chances(
                own.repeat_interleave(counts, 1) if self._classes else own
            )
        super().__init__(
            latent._mean, latent._covariance, latent._draw, shape=shape, batch=latent._points
        )
        self._latent, self._each, self._logged = latent, each, logged
        self._outputs, self._settings, self._known = outputs, settings, known
        self._first = [sum(one.width for one in each[:j]) for j in range(len(each))]

    @property
    def latent(self) -> Prediction:
        return self._latent

    def _narrowed(self, values: Tensor) -> Tensor:
        """From the latent columns to those of y."""
        return (values[..., self._first] if self._classes else values).double()

    def _values(self) -> Iterator[_Values]:
        mean, variance = map(self._narrowed, (self._mean, self._latent._moment("variance")))
        noisy = self._settings is not None
        for j, (one, logged) in enumerate(zip(self._each, self._logged, strict=True)):
            own = (self._outputs == j) & ~mean.isnan()
            settings = torch.ones_like(mean) if self._settings is None else self._settings.double()
            # The reading before it is cut off is predicted.
            settings = torch.zeros_like(mean) if isinstance(one, Censored) else settings
            noise = one if noisy and not isinstance(one, Gaussian) else None
            if own.any() and not isinstance(one, Classes):
                parts = settings[own], mean[own], variance[own].clamp_min(1e-100)
                yield _Values(own, "log" if logged else one.link, logged, noise, *parts)

    def _table(
        self,
        of_values: Callable[[_Values], Tensor],
        of_classes: Callable[[Classes, slice], Tensor],
        certain: Callable[[Tensor], Tensor] = lambda y: y,
        lead: tuple[int, ...] = (),
    ) -> Tensor:
        """(*lead, m, columns), from a function for each kind of output and one of known values."""
        table = self._mean.new_full((*lead, *self._outputs.shape), torch.nan, dtype=torch.float64)
        known = torch.full_like(table, torch.nan) if self._known is None else self._known.double()
        for values in self._values():
            table[..., values.mask] = of_values(values)
        parts = [table.where(known.isnan(), certain(known))]
        if self._classes:
            parts = list(parts[0].split(1, -1))
        for j, (one, first) in enumerate(zip(self._each, self._first, strict=True)):
            if isinstance(one, Classes):
                picked = (known[..., j, None] == torch.arange(one.width + 1).to(known)).double()
                found = of_classes(one, slice(first, first + one.width))
                parts[j] = found.where(known[..., j, None].isnan(), certain(picked))
        return torch.cat(parts, -1).to(self._mean.dtype)

    # Classes

    def _roots(self, own: slice, extra: float) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """In pieces: means, roots of the covariances with `extra` variance, and even points."""
        mean, blocks = self._mean[:, own].double(), self._latent._moment("point")[:, own, own]
        unit = torch.eye(mean.shape[1]).to(mean)
        points = SobolEngine(len(unit)).draw(_POINTS, dtype=mean.dtype).to(mean) + 0.5 / _POINTS
        for rows in slices(len(mean), 2**11 // len(unit)):
            yield mean[rows], semidefinite_root(blocks[rows].nan_to_num() + extra * unit), points

    def _chances(self, one: Classes, own: slice) -> Tensor:
        """Each question's answer is drawn given that the earlier ones were no (Genz, 1992)."""
        parts = []
        for mean, root, points in self._roots(own, 1.0):
            points = points[: 1 if one.width == 1 else _POINTS // 4]
            level, scores = mean[:, None].expand(-1, len(points), -1), []
            for i in range(one.width):
                scores.append(level[..., i] / root[:, None, i, i])
                draw = ndtri((points[:, i] * ndtr(-scores[-1])).clamp_min(1e-300))
                level = level + draw[..., None] * root[:, None, :, i]
            z = torch.stack(scores, -1)
            parts.append(one._shares(ndtr(z), ndtr(-z)).mean(1))
        return torch.cat(parts)

    def _over_chances(self, one: Classes, own: slice, statistic: Callable[..., Tensor]) -> Tensor:
        latents = (m[:, None] + ndtri(points) @ root.mT for m, root, points in self._roots(own, 0))
        return torch.cat([statistic(one._shares(ndtr(f), ndtr(-f))) for f in latents])

    # Moments

    def _moments_of(self, values: _Values) -> tuple[Tensor, Tensor, Tensor | None]:
        """The means and the variances; and the latter's part that is independent, if known."""
        _, link, logged, noise, settings, mean, variance = values
        first = expected(link, mean, variance)
        pairs = mean.expand(2, -1), variance.expand(2, -1)
        spread = covariance_of((link, link), *pairs, variance)
        if noise is None:
            return first, spread, 0 * spread
        scatter = None if logged else noise._scatter(first, spread + first**2, settings)
        if scatter is None:
            first, spread = noise._moments(settings, mean, variance, logged).T
            return first, spread, None
        gain = noise._gain(settings)
        return gain * first, gain**2 * spread + scatter, scatter

    @property
    def mean(self) -> Tensor:
        """The mean of each value, (m, d)."""
        with torch.set_grad_enabled(self._tracked and torch.is_grad_enabled()):
            return self._shaped(self._table(lambda v: self._moments_of(v)[0], self._chances))

    def _second_moments(self, extent: Extent) -> Tensor:
        def of_classes(one: Classes, own: slice) -> Tensor:
            if self._settings is None:
                return self._over_chances(one, own, lambda shares: shares.var(1))
            return (chances := self._chances(one, own)) * (1 - chances)

        with torch.set_grad_enabled(self._tracked and torch.is_grad_enabled()):
            if extent == "variance":
                return self._table(lambda v: self._moments_of(v)[1], of_classes, torch.zeros_like)
            return self._between(extent)

    def _between(self, extent: Extent) -> Tensor:
        table = self._mean.new_zeros(5, *self._outputs.shape, dtype=torch.float64)
        for values in self._values():
            scatter, gain = self._moments_of(values)[2], torch.ones_like(values.mean)
            if scatter is None or self._classes:
                break
            gain = gain if values.noise is None else values.noise._gain(values.settings)
            code = LINKS.index(values.link) + 0 * gain
            table[:, values.mask] = torch.stack([code, values.mean, values.variance, gain, scatter])
        else:
            if not self._classes:
                if self._known is not None:
                    table[3:] = table[3:] * self._known.isnan()
                return _covariances(table, self._latent._moment(extent), extent)
        raise TypeError("These values have no covariance in closed form; estimate it by .sample.")

    def _quantile(self, level: float) -> Tensor:
        def of_values(values: _Values) -> Tensor:
            _, link, logged, noise, settings, mean, variance = values
            if noise is None:
                return expected(link, mean + NormalDist().inv_cdf(level) * variance.sqrt())
            found = noise._quantiles(0 * mean[:, None] + level, settings, mean, variance)[:, 0]
            return found.exp() if logged else found

        def of_classes(one: Classes, own: slice) -> Tensor:
            if self._settings is None:
                return self._over_chances(one, own, lambda shares: shares.quantile(level, 1))
            chances = self._chances(one, own)
            return (chances > 1 - level) + 0 * chances

        return self._shaped(self._table(of_values, of_classes))

    @property
    def median(self) -> Tensor:
        """The median of each value, (m, d)."""
        return self._quantile(0.5)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        require_level(level)
        return self._quantile((1 - level) / 2), self._quantile((1 + level) / 2)

    @property
    def distribution(self) -> None:
        raise TypeError("Behind a link the law is not Gaussian; use .latent.distribution.")

    def log_density(self, y: ArrayLike) -> Tensor:
        """The log density of each value on its own, or its log probability if it is a count, a
        label or censored.

        Args:
            y: values as `fit` takes them, with one column for an output of classes.

        Returns:
            Real values shaped like y, and NaN where it is NaN.

        Raises:
            ValueError: if y has another shape or holds a value that its likelihood cannot produce,
                or if counts or labels were predicted without `noisy=True`.
        """
        if self._settings is None and any(one.link != "identity" for one in self._each):
            raise ValueError("To score counts or labels, predict them with noisy=True.")
        given = self._as_values(y, self._points + self._outputs.shape[1:])
        y = given.to(self._mean.device, torch.float64).reshape(self._outputs.shape)
        if self._settings is not None:
            require_possible(self._each, y, self._settings, self._outputs, self.labels.names)

        def of_values(values: _Values) -> Tensor:
            own, _, logged, noise, settings, mean, variance = values
            seen, exact = y[own].nan_to_num(1.0), torch.ones_like(mean)
            if noise is not None and self._settings is not None:
                seen, settings = noise._read(seen, self._settings[own].double())
                exact = exact * (settings == 0) if isinstance(noise, Censored) else exact
            value = seen.where(seen > 0, 1).log() if logged else seen
            if noise is None:
                found = torch.distributions.Normal(mean, variance.sqrt()).log_prob(value)
            else:
                found = noise._tilted(value, settings, mean, variance).log_mass
            return (found - exact * value).where(seen > 0, -torch.inf) if logged else found

        table = self._table(of_values, lambda *own: self._chances(*own).log(), torch.zeros_like)
        if self._classes:
            each = [isinstance(one, Classes) for one in self._each]
            first = [start + sum(each[:j]) for j, start in enumerate(self._first)]
            table = table.gather(
                1, (y.nan_to_num() * y.new_tensor(each) + y.new_tensor(first)).long()
            )
        if self._known is not None:
            table = table.where(self._known.isnan() | (self._known == y), -torch.inf)
        return table.where(~y.isnan(), torch.nan).reshape(given.shape)

    def sample(self, count: int = 1, *, generator: torch.Generator | None = None) -> Tensor:
        latent = self._latent.sample(count, generator=generator).reshape(count, *self._mean.shape)
        device = latent.device if generator is None else generator.device

        def drawn(one: Likelihood, f: Tensor, settings: Tensor) -> Tensor:
            flat, each = (
                part.detach().expand(f.shape).flatten().to(device) for part in (f, settings)
            )
            with torch.no_grad():
                return one._draw(flat, each, generator).to(f).view(f.shape)

        def of_values(values: _Values) -> Tensor:
            f = self._narrowed(latent)[:, values.mask]
            if values.noise is None:
                return expected(values.link, f)
            new = drawn(values.noise, f, values.settings)
            return new.exp() if values.logged else new

        def of_classes(one: Classes, own: slice) -> Tensor:
            f = latent[..., own].double()
            if self._settings is None:
                return one._shares(ndtr(f), ndtr(-f))
            return one._shares(yes := drawn(one, f, f.new_ones(())), 1 - yes)

        table = self._table(of_values, of_classes, lead=(count,))
        return table.reshape(count, *self._points, *self._shape)


def _covariances(table: Tensor, latent: Tensor, extent: Extent) -> Tensor:
    """From each value's link, latent mean and variance, gain and scatter, (5, m, d)."""
    matrix = (flatten(latent) if is_joint(extent) else latent).double()
    table = table.reshape(5, *matrix.shape[:-1])
    codes, means, variances, gains = torch.stack(
        torch.broadcast_tensors(table[:4, ..., None], table[:4, ..., None, :]), 1
    )
    result = torch.zeros_like(matrix)
    for a, b in product(table[0].unique().long().tolist(), repeat=2):
        own = (codes[0] == a) & (codes[1] == b)
        links = LINKS[a], LINKS[b]
        result[own] = covariance_of(links, means[:, own], variances[:, own], matrix[own])
    return (result * gains.prod(0) + table[4].diag_embed()).to(latent).view(latent.shape)


def column_names(
    each: Sequence[Likelihood], names: Sequence[str], levels: Levels
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those of a prediction, and those of its latent law."""
    shown: list[str] = []
    latent: list[str] = []
    for one, name, labels in zip(each, names, levels, strict=True):
        own = [f"{name}={label}" for label in labels] if labels else [name]
        order = one.order if isinstance(one, Classes) else None
        shown += own if order else own[-1:]
        latent += [own[code] for code in order[:-1]] if order else own[-1:]
    return tuple(shown), tuple(latent)
