"""What a model holds, and how GPyTorch trains it."""

import copy
from typing import Any, Literal, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor
from .._utils.guards import guarded
from .._utils.modules import without_cycle
from ..data.observations import (
    NoiseSource,
    Observations,
)
from ..data.schema import Schema
from ..kernels import as_operator_kernel
from ..kernels.means import MeanLike, as_mean
from ..likelihoods import Gaussian
from ..likelihoods import Likelihood as OutputLikelihood
from ..likelihoods.outputs import Likelihoods, by_output
from ..linalg.matrices import mm
from ..process.process import GaussianProcess
from ..solvers import Report, Solver
from ..solvers.choice import as_solver
from ..solvers.sites import for_data
from .aside import Aside, without
from .average import Average, Averaged, Posteriors, is_tracked
from .likelihood import (
    GaussianNoise,
    ScalarTargets,
    StockNoise,
    TargetCovariance,
    VectorTargets,
    check_likelihood,
    default_noise,
)
from .linear import named_mean
from .transforms import (
    MAX_ROUNDS,
    as_transform,
    fitted_levels,
    have_settled,
    log_jacobian,
    log_of,
    modelled,
)


@guarded
class TrainableModel(gpytorch.models.ExactGP):
    """Data, a prior and learned noise, with their density and the posteriors that they give.

    `ExactModel` adds the predictions, and describes the arguments.
    """

    def __init__(
        self,
        data: Observations,
        kernel: Kernel,
        *,
        mean: MeanLike | Literal["linear"] = None,
        likelihood: Any = None,
        transform: Any = None,
        solver: Solver | None = None,
        levels: ArrayLike | None = None,
        sites: Tensor | None = None,
    ) -> None:
        if not isinstance(data, Observations):
            raise TypeError(f"data must be an opgp.Observations(x, y), not {type(data).__name__}.")
        if not len(data):
            raise ValueError("Nothing is observed: x and y have no rows.")
        transform = as_transform(transform, None, data.d)
        if type(self).forward is not TrainableModel.forward:
            raise TypeError(
                "predict would not see an overridden forward. Put a network in front of the "
                "kernel with kernel.warp(network), and pass a mean as mean=."
            )
        as_operator_kernel(kernel)
        data = data.following(kernel)
        if not isinstance(likelihood, Likelihood | None):
            wanted = by_output(likelihood, "likelihood", None, data.d)
            likelihoods, data = Likelihoods.of(wanted, data, None, noisy=True)
            likelihood = likelihoods and GaussianNoise(likelihoods)
        if isinstance(mean, str):
            mean = named_mean(mean, modelled(data, transform, _likelihoods(likelihood)), kernel)
        prior = GaussianProcess(kernel, mean=mean)
        problem = prior.problem(data)
        is_complex = data.dtype.is_complex or prior.kernel.output_space(problem.x).complex
        if transform and is_complex:
            raise ValueError('transform="log" needs real y and a real kernel.')
        if likelihood is None:
            likelihood = default_noise(
                prior.kernel, log_of(data, transform), problem.dtype, is_complex
            )
        check_likelihood(likelihood, data, is_complex)
        super().__init__(data.x, data.y, likelihood)
        without_cycle(self)
        self.kernel, self.mean = kernel, as_mean(prior.mean)
        self.noise_modules = nn.ModuleList(source.module for source in data.sources)
        self.complex, self.transform, self.solver = is_complex, transform, solver
        self.search: Any = None
        self.schema = Schema()
        self._originals: tuple[nn.Module, ...] = ()  # of noise_modules, if those are copies
        self.detached = False
        self.aside: Aside | None = None
        self._averaged: Averaged | None = None
        self._set_data(data, None if levels is None else _as_levels(levels, data), sites)

    def _set_data(
        self, data: Observations, levels: Tensor | None = None, sites: Tensor | None = None
    ) -> None:
        """`levels` and `sites` may cover only the first rows. Those of the others are estimated."""
        self.sites = sites
        self.data, self.train_inputs, self.train_targets = data, (data.x,), data.y
        self.index: Any = None  # pandas' labels of the rows, until the data change
        self.aside = self.aside and self.aside.fitted_to(data)
        self._set_levels(None)
        if not (self.transform and data.has_known_noise):
            return
        given = data.y[:0].detach() if levels is None else levels
        current = torch.cat([given, data.y.detach()[len(given) :]])
        self._set_levels(current)
        for _ in range(MAX_ROUNDS if len(given) < len(data) else 0):
            found = torch.cat(
                [given, fitted_levels(self.process, data, self.transform)[len(given) :]]
            )
            self._set_levels(found)
            if have_settled(found, current):
                break
            current = found

    def _set_levels(self, levels: Tensor | None) -> None:
        self.levels = levels
        self._modelled = modelled(self._kept, self.transform, self._likelihoods, levels, self.sites)
        self._posteriors: tuple[Solver | None, Posteriors] | None = None
        self._processes: tuple[tuple, GaussianProcess, GaussianProcess] | None = None

    @property
    def _kept(self) -> Observations:
        return self.data if self.aside is None else without(self.data, self.aside.mask)

    @property
    def _likelihoods(self) -> Likelihoods | None:
        return _likelihoods(self.likelihood)

    @property
    def likelihoods(self) -> tuple[OutputLikelihood, ...]:
        """That of each output, as objects of `opgp.likelihoods` with their learned parameters."""
        return tuple(self._likelihoods.each if self._likelihoods else self.data.d * [Gaussian()])

    @property
    def _inference(self) -> Solver:
        return for_data(as_solver(self.solver), self._modelled)

    def mark_fitted(
        self, search: Any, originals: list[nn.Module], average: Average | None = None
    ) -> None:
        """Marks the end of a `fit`: eval mode, and predictions without gradients to parameters.

        Args:
            search: what the fit did.
            originals: the noise modules of which it trained copies, for `update` to recognise.
            average: the models over which to average, if there are several.
        """
        self.eval()
        self.search, self._originals, self.detached = search, tuple(originals), True
        self._set_average(average)

    def _set_average(self, average: Average | None) -> None:
        """It holds for as long as the model stays as it is now."""
        self._averaged = None if average is None else Averaged.of(average, self)
        self._posteriors = None

    def set_aside(self, aside: Aside | None) -> None:
        """Marks the values that stay in `data` but are not modelled. `fit` calls it.

        Args:
            aside: the outliers and the pasted rows, or None for none.
        """
        if aside is not None or self.aside is not None:
            self.aside = aside and aside.fitted_to(self.data)
            self._set_levels(self.levels)

    @property
    def outliers(self) -> Tensor:
        """Which values `fit` set aside as gross outliers, as booleans shaped like y."""
        aside = self.aside or Aside.nothing(self.data)
        return aside.outliers.reshape(len(self.data), *self.data.row_shape).clone()

    @property
    def average(self) -> Average | None:
        """The models behind `posteriors`, or None if there is only this one."""
        held = self._averaged if self.detached else None
        return held.average if held and held.holds_for(self) else None

    @property
    def posteriors(self) -> Posteriors:
        """The processes that predictions average over, with their weights.

        They are those that `fit` found plausible, for as long as the model is as `fit` left it.
        Once it is trained further, or a parameter is changed, there is only its own `process`.
        """
        if (average := self.average) is None:
            return Posteriors([1.0], [self.process.detach() if self.detached else self.process])
        if is_tracked(self._modelled):  # each prediction needs a graph of its own
            return average.given(self._modelled, self.complex, self._inference)
        if self._posteriors is None or self._posteriors[0] is not self.solver:
            self._posteriors = (
                self.solver,
                average.given(self._modelled, self.complex, self._inference),
            )
        return self._posteriors[1]

    @property
    def learned_noise(self) -> nn.Module | None:
        """Called with a dtype, it gives the (d, d) covariance."""
        if isinstance(self.likelihood, GaussianNoise):
            return self.likelihood.covariance
        return StockNoise(self.likelihood, torch.Size([1, *self.data.y.shape[1:]]))

    def _prior_and_posterior(self) -> tuple[GaussianProcess, GaussianProcess]:
        parts = (
            self.kernel,
            self.mean,
            self.likelihood,
            self.likelihood.noise_covar if isinstance(self.likelihood, GaussianNoise) else None,
            self.solver,
        )
        if self._processes is None or self._processes[0] != parts:
            prior = GaussianProcess(self.kernel, mean=self.mean, complex=self.complex)
            data = with_noise(self._modelled, self.learned_noise)
            self._processes = parts, prior, prior.given(data, solver=self._inference)
        return self._processes[1:]

    @property
    def prior(self) -> GaussianProcess:
        """The prior `GaussianProcess`, which shares the model's parameters."""
        return self._prior_and_posterior()[0]

    @property
    def process(self) -> GaussianProcess:
        """The posterior, which shares the model's parameters. Under a transform, that of log y."""
        return self._prior_and_posterior()[1]

    @property
    def report(self) -> Report:
        """Which solver serves the model, and why."""
        report = self.process.report
        assert report is not None
        return report

    def log_prob(self) -> Tensor:
        """The log marginal likelihood of y, in total and in the units of y.

        Returns:
            A scalar, differentiable in the parameters.
        """
        assert self.process.data is not None
        return self._density(self.process.data)

    def _density(self, data: Observations, y: ArrayLike | None = None) -> Tensor:
        """The log density of `data`, which is on the modelled scale, or of y in its place."""
        given = None
        if y is not None and y is not self.data.y:
            if data.sites is not None:
                raise ValueError("y must be the model's own train_targets; use set_train_data.")
            y = as_tensor(y, "y").to(data.y.device)
            if self.complex and not y.is_complex() and y.numel() == 2 * data.y.numel():
                y = torch.view_as_complex(y.reshape(*data.y.shape, 2))
            y = y.flatten(1) if y.ndim > 2 else y
            if y.shape != data.y.shape:
                raise ValueError(
                    f"y has shape {tuple(y.shape)}; the model's has {tuple(data.y.shape)}."
                )
            if self.aside is not None:
                y = y.masked_fill(self.aside.mask.view(y.shape), torch.nan)
            if not torch.equal(y.isfinite(), data.y.isfinite()):
                raise ValueError("y has other gaps than the model's data; use set_train_data.")
            given = self.data.replace(y=y)
            data = data.replace(y=log_of(given, self.transform).y)
        density = self.prior.log_prob(data, solver=self._inference)
        if self.transform:
            return density + log_jacobian(given or self._kept, self.transform, self._likelihoods)
        return density

    # What GPyTorch calls

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior law of the training targets, with their known noise but not the learned.

        Args:
            x: the training inputs, (n, p).

        Returns:
            A normal law of y, for GPyTorch's marginal likelihood.
        """
        data = self._modelled if x is self.data.x else self._modelled.map(lambda t: t)
        if x is not self.data.x:
            data.x = x
        problem = self.prior.problem(data)
        mean = self.mean.at(x.to(problem.dtype), data.d)
        if problem.matrices is not None:
            mean = mm(problem.matrices, mean[..., None])[..., 0]
        if self.complex:
            mean = torch.view_as_real(mean.to(mean.dtype.to_complex()).contiguous()).flatten(1)
        covariance = TargetCovariance(
            mean, data=data, problem=self.prior.problem, density=self._density
        )
        if data.y.ndim == 1 and not self.complex:
            return ScalarTargets(mean[:, 0], covariance)
        return VectorTargets(mean, covariance)

    def train(self, mode: bool = True) -> Self:
        self.detached = self.detached and not mode
        return super().train(mode)

    def set_train_data(
        self, inputs: ArrayLike | None = None, targets: ArrayLike | None = None, strict: bool = True
    ) -> None:
        """Replaces x, y or both. Directions and known noise stay, so must still fit.

        Args:
            inputs: the new x, (n, p), or None to keep it.
            targets: the new y, or None to keep it.
            strict: whether their shapes must stay the same.

        Raises:
            ValueError: if a shape does not fit.
        """
        old = self.data
        x = old.x if inputs is None else inputs[0] if isinstance(inputs, tuple) else inputs
        covariance = old.noise_covariance
        data = Observations(
            x,
            old.y.reshape(len(old), *old.row_shape) if targets is None else targets,
            directions=old.directions,
            noise=old.noise,
            noise_covariance=None if covariance is None else covariance.squeeze(0),
        )
        if strict and (data.x.shape, data.y.shape) != (old.x.shape, old.y.shape):
            raise ValueError("The new data have another shape; pass strict=False to allow that.")
        if self._likelihoods:
            same = old.settings if len(data) == len(old) else None
            data = self._likelihoods.checked(data, self.schema.outputs, {}, same)
        data.sources, self.aside, self._averaged = old.sources, None, None
        self._set_data(data)

    def transform_inputs(self, X: Tensor) -> Tensor:
        """X itself. BoTorch's `fit_gpytorch_mll` asks every model for this.

        Args:
            X: points of any shape.

        Returns:
            X.
        """
        return X

    def _apply(self, fn: Any) -> Self:
        data, index = self.data.convert(fn), self.index  # it may refuse
        if average := self.average:
            average = average.converted(fn, self._modelled, self.complex, self._inference)
        super()._apply(fn)
        self._set_data(
            data, *(None if part is None else fn(part) for part in (self.levels, self.sites))
        )
        self.index = index
        self._set_average(average)
        return self

    def __getstate__(self) -> dict[str, Any]:
        caches = dict.fromkeys(("_processes", "_posteriors"))
        return {**super().__getstate__(), **caches, "_averaged": self.average}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_average(state["_averaged"])

    def __deepcopy__(self, memo: dict) -> Self:
        memo.update({id(module): module for module in self._originals})
        result = memo[id(self)] = type(self).__new__(type(self))
        result.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return result


def _likelihoods(likelihood: Likelihood | None) -> Likelihoods | None:
    noise = getattr(likelihood, "covariance", None)
    return noise if isinstance(noise, Likelihoods) else None


def with_noise(data: Observations, noise: nn.Module | None) -> Observations:
    return data if noise is None else data.replace(sources=(*data.sources, NoiseSource(noise)))


def _as_levels(levels: ArrayLike, data: Observations) -> Tensor:
    values = as_tensor(levels, "levels").detach()
    if values.numel() != data.y.numel() or values.is_complex():
        raise ValueError(f"levels must be real and shaped like y, not {tuple(values.shape)}.")
    values = values.to(data.y.device, data.dtype.to_real()).reshape(data.y.shape)
    if not ((values > 0) & values.isfinite())[~data.y.isnan()].all():
        raise ValueError("levels must be positive and finite wherever y is observed.")
    return values
