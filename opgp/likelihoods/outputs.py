"""A likelihood for each output, and the Gaussian values that stand for the data at first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.arrays import as_tensor
from .._utils.modules import independent_copy
from ..data.observations import Observations
from ..kernels import Coupling, Covariance
from .base import Likelihood
from .continuous import Gaussian, StudentT
from .discrete import Bernoulli, Classes, NegativeBinomial, Poisson

NAMED: dict[str, type[Likelihood]] = {
    "gaussian": Gaussian,
    "varying": Gaussian,
    "student": StudentT,
    "bernoulli": Bernoulli,
    "poisson": Poisson,
    "negative-binomial": NegativeBinomial,
    "classes": Classes,
}


def by_output(value: Any, name: str, names: Sequence[str] | None, count: int) -> list[Any]:
    """An argument that is one for all outputs, a list, or a dict by name or position."""
    if isinstance(value, Mapping):
        known = list(names or map(str, range(count)))
        if unknown := [key for key in value if str(key) not in known]:
            raise ValueError(f"{name} names {unknown[0]!r}, but the outputs are {known}.")
        return list(map({str(key): each for key, each in value.items()}.get, known))
    if not isinstance(value, list | tuple):
        return count * [value]
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but y has {count} outputs.")
    return list(value)


def kind_of(value: Any) -> type[Likelihood]:
    """The class of a likelihood, or the one that a name stands for."""
    if isinstance(value, Likelihood):
        return type(value)
    if value is None or (isinstance(value, str) and value in NAMED):
        return NAMED[value or "gaussian"]
    raise ValueError(
        f"likelihood must be None, one of {list(NAMED)} or an object of opgp.likelihoods, or a "
        f"list or dict of those, not {value!r}."
    )


class Likelihoods(Coupling):
    """As a matrix, it is the learned noise of the Gaussian outputs, with zeros for the others.

    Args:
        each: a likelihood for each output.
        covariance: the noise between the Gaussian ones, or None.
    """

    def __init__(self, each: Sequence[Likelihood], covariance: Covariance | None = None) -> None:
        if not each or not all(isinstance(one, Likelihood) for one in each):
            raise TypeError("each output needs an opgp.likelihoods.Likelihood")
        super().__init__(sum(one.width for one in each))
        self.each: Any = nn.ModuleList(each)
        self.covariance = covariance
        self.owners = [j for j, one in enumerate(each) for _ in range(one.width)]
        self.firsts = [self.owners.index(j) for j in range(len(each))]
        self.gaussian = [a for a, j in enumerate(self.owners) if isinstance(each[j], Gaussian)]
        self.register_buffer("zero", torch.zeros(()))

    @classmethod
    def of(
        cls, wanted: Sequence[Any], data: Observations, names: Sequence[str] | None, noisy: bool
    ) -> tuple["Likelihoods | None", Observations]:
        """Copies of those that are `wanted`, and the data with their settings for each row.

        `noisy` says whether the Gaussian outputs get learned noise. If all are Gaussian, the first
        result is None.
        """
        if all(issubclass(kind_of(one), Gaussian) for one in wanted):
            return None, data
        each = [
            (independent_copy(one) if isinstance(one, Likelihood) else kind_of(one)()).to(data.x)
            for one in wanted
        ]
        if data.dtype.is_complex or data.sources or len(data.output_shape) > 1:
            raise ValueError(
                "A likelihood other than the Gaussian needs a real table y, and no noise modules."
            )
        if not data.unmixed or data.noise_covariance is not None:
            raise ValueError(
                "A likelihood other than the Gaussian takes no noise_covariance, and no directions "
                "that mix outputs."
            )
        if data.directions is not None and any(isinstance(one, Classes) for one in each):
            raise ValueError("Classes need a wide table, without task= or directions.")
        settings = torch.ones_like(data.values) if data.settings is None else data.settings
        for j, one in enumerate(each):
            if one.given is not None:
                given = as_setting(one.given, one.setting or "", (len(data), 1)).to(settings)
                settings = given.where(data.outputs == j, settings)
                one.given = given.item() if given.numel() == 1 else None
        data = data.replace(settings=settings)
        require_possible(each, data.values, settings, data.outputs, names)
        for j, one in enumerate(each):
            if isinstance(one, Classes):
                one._order_by(data.values[data.observed[:, j], j])
        count = sum(isinstance(one, Gaussian) for one in each)
        noise = Covariance(count, diagonal=data.directions is not None) if count and noisy else None
        return cls(each, noise).to(data.x), data

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        matrix = self.zero.new_zeros(self.d, self.d, dtype=dtype or self.zero.dtype)
        if self.covariance is None:
            return matrix
        place = torch.tensor(self.gaussian, device=matrix.device)
        return matrix.index_put((place[:, None], place), self.covariance(matrix.dtype))

    def start(self, covariance: Tensor) -> None:
        if self.covariance is not None:
            self.covariance.start(covariance[self.gaussian][:, self.gaussian])

    @property
    def linked(self) -> list[bool]:
        """For each latent output, whether it lies behind a link, and so has no units."""
        return [self.each[j].link != "identity" for j in self.owners]

    def alone(self, a: int) -> "Likelihoods":
        """For the latent output a by itself."""
        one = self.each[self.owners[a]]
        return Likelihoods([Bernoulli() if isinstance(one, Classes) else one]).to(self.zero)

    def continue_from(self, noises: Sequence[Any]) -> None:
        """Takes the parameters that each latent output learned `alone`, or as Gaussian noise."""
        for j, noise in zip(self.owners, noises, strict=True):
            if isinstance(noise, Likelihoods):
                self.each[j].load_state_dict(noise.each[0].state_dict())
        if self.covariance is not None:
            self.covariance.approximate(
                torch.block_diag(*(noises[a].matrix for a in self.gaussian))
            )

    def groups(self, outputs: Tensor, mask: Tensor) -> Iterator[tuple[Likelihood, Tensor]]:
        """Each likelihood that is not Gaussian, with its part of a mask of latent values."""
        owners = torch.tensor(self.owners, device=outputs.device)[outputs]
        for j, one in enumerate(self.each):
            if not isinstance(one, Gaussian):
                yield one, mask & (owners == j)

    def read(self, data: Observations) -> Observations:
        """With the values and the settings as the log densities take them."""
        assert data.settings is not None
        y, settings = data.values.clone(), data.settings.clone()
        for j, one in enumerate(self.each):
            own = data.observed & (data.outputs == j)
            y[own], settings[own] = one._read(y[own], settings[own])
        return data.replace(y=y.view(data.y.shape), settings=settings)

    def widened(self, data: Observations) -> Observations:
        """With the answers to its questions in place of each column of classes."""
        if not any(isinstance(one, Classes) for one in self.each):
            return data
        pairs = zip(self.each, data.values.T, strict=True)
        y = [one._answers(y) if isinstance(one, Classes) else y[:, None] for one, y in pairs]
        noise, settings = (
            t if t is None else t[:, self.owners] for t in (data.noise, data.settings)
        )
        result = Observations(data.x, torch.cat(y, 1), noise=noise)
        result.settings = settings
        return result

    def working(self, data: Observations, earlier: Tensor | None = None) -> Observations:
        """Data that have been `read`, with a first Gaussian site in place of each other value.

        Args:
            data: the observations.
            earlier: better means and variances for the first rows, (rows, q, 2).
        """
        if data.noise is not None:
            self.require_noiseless(data.noise.where(data.observed, 0), data.outputs)
        data = self.widened(data)
        assert data.settings is not None
        y, seen = data.values.detach(), data.observed
        first = torch.stack([y, torch.zeros_like(y)], -1)
        with torch.no_grad():
            for one, own in self.groups(data.outputs, seen):
                if own.any():
                    one._start(y[own])
                    peak, width = one._first(y[own], data.settings[own])
                    first[own] = torch.stack([peak, width.square()], -1)
        # Equal variances would let a solver count on a structure that the next sweep breaks.
        first[..., 1] *= 1 + 1e-4 * torch.arange(y.numel()).to(y).view(y.shape).cos()
        if earlier is not None:
            first[: len(earlier)] = earlier
        mean, variance = first.unbind(-1)
        return data.replace(
            y=mean.where(variance > 0, data.values).view(data.y.shape),
            noise=variance + ~seen + (0 if data.noise is None else data.noise),
            settings=None,
            sites=torch.stack([y.nan_to_num(), data.settings, variance], -1),
        )

    def require_noiseless(self, noise: Tensor, outputs: Tensor) -> None:
        other = [not isinstance(one, Gaussian) for one in self.each]
        if (noise * noise.new_tensor(other)[outputs]).any():
            raise ValueError("Only Gaussian outputs take known noise; give the others noise=0.")

    def checked(
        self,
        data: Observations,
        names: Sequence[str] | None,
        given: Mapping[str, Any],
        settings: Tensor | None = None,
    ) -> Observations:
        """Further data, with those settings or the ones that `given` has."""
        if data.d != len(self.each) or not data.unmixed:
            raise ValueError(f"y must hold single values of the {len(self.each)} outputs.")
        if settings is None:
            settings = self.settings_for(data.outputs.where(data.observed, -1), given, data.values)
        require_possible(self.each, data.values, settings, data.outputs, names)
        return data.replace(settings=settings)

    def settings_for(self, outputs: Tensor, given: Mapping[str, Any], like: Tensor) -> Tensor:
        """Those of new values of these outputs, (m, q), from arguments such as `exposure`."""
        settings = like.new_ones(outputs.shape)
        for name in given.keys() - {one.setting for one in self.each}:
            raise ValueError(f"No likelihood of this model takes {name}=.")
        for j, one in enumerate(self.each):
            if one.setting and (own := outputs == j).any():
                if (value := given.get(one.setting, one.given)) is None:
                    raise ValueError(
                        f"The data had their own {one.setting} in each row, so new values need "
                        f"{one.setting}= too."
                    )
                settings = (
                    as_setting(value, one.setting, outputs.shape).to(like).where(own, settings)
                )
        return settings


def as_setting(value: Any, name: str, shape: Sequence[int]) -> Tensor:
    values = as_tensor(value, name).detach()
    table = values[:, None] if values.ndim == 1 else values
    if table.ndim and (table.ndim > 2 or tuple(table.shape) not in {(shape[0], 1), tuple(shape)}):
        raise ValueError(
            f"{name} must be a number or have one entry for each of {shape[0]} rows, not the shape "
            f"{tuple(values.shape)}."
        )
    return table


def require_possible(
    each: Sequence[Likelihood],
    y: Tensor,
    settings: Tensor,
    outputs: Tensor,
    names: Sequence[str] | None,
) -> None:
    """Raises `ValueError` for the first value that its likelihood cannot produce."""
    for j, one in enumerate(each):
        for bad, needed in one._objections(y, settings):
            if (bad := bad & ~y.isnan() & (outputs == j)).any():
                setting = f" with {one.setting} {settings[bad][0]:g}" if one.setting else ""
                raise ValueError(
                    f"y is {y[bad][0]:.12g}{setting} in row {int(bad.nonzero()[0, 0])}, counting "
                    f"from 0, and column {repr(names[j]) if names else j}, but "
                    f"{type(one).__name__} needs {needed}."
                )
