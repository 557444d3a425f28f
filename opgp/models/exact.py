"""The GPyTorch model."""

import copy
import math
import os
from typing import Any, Literal

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor
from .._utils.guards import guarded
from .._utils.modules import independent_copy, without_cycle
from ..data.groups import as_groups
from ..data.observations import (
    NoiseSource,
    Observations,
    as_variances,
    concatenate,
    observations_of,
)
from ..data.schema import Labels, Schema
from ..kernels import as_operator_kernel
from ..kernels.means import MeanLike, as_mean
from ..linalg.matrices import mm
from ..process.components import predict_components
from ..process.prediction import Prediction
from ..process.process import GaussianProcess
from ..saving import save
from ..solvers import Report, Solver
from ..solvers.choice import as_solver
from ..solvers.exact import exactly
from .aside import Aside, without
from .average import Average, Averaged, Posteriors, blend_parts
from .held_out import fill_gaps, leave_one_out
from .likelihood import (
    GaussianNoise,
    ScalarTargets,
    StockNoise,
    TargetCovariance,
    VectorTargets,
    check_likelihood,
    default_noise,
)
from .linear import Coefficients, LinearMean, named_mean
from .summary import describe_model
from .transforms import (
    MAX_ROUNDS,
    LogNormalPrediction,
    fitted_levels,
    have_settled,
    log_of,
    log_variances_at_median,
    picks_outputs,
)


@guarded
class ExactModel(gpytorch.models.ExactGP):
    """Data, a prior and learned noise. `opgp.fit` returns one; it also trains in GPyTorch's loop.

    Args:
        data: the observations.
        kernel: shared, not copied, and not rescaled.
        mean: as for `GaussianProcess`; or "linear" for an intercept and slopes that are integrated
            out, and that `coefficients` reports.
        likelihood: an `opgp.GaussianNoise`, or GPyTorch's `MultitaskGaussianLikelihood` or
            `GaussianLikelihood`. By default a full noise covariance is learned.
        transform: "log" makes kernel, mean and learned noise describe log y.
        solver: None for the cheapest exact one.
        levels: under a transform, the expected values of y, shaped like y, at which known noise
            is converted to the log scale. By default they are estimated from the data.

    Attributes:
        search: for a model from `fit`, what was tried and whether it converged.
        schema: the columns of the tables that it was fitted to.

    Raises:
        TypeError: if `data` are not `Observations`, or the likelihood does not go with them.
        ValueError: if there are no rows or too many outputs, or the transform does not apply.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import MaternKernel
        >>> data = opgp.Observations(torch.rand(20, 3), torch.randn(20, 2))
        >>> kernel = opgp.kernels.Separable(MaternKernel(), opgp.Covariance(2))
        >>> model = opgp.ExactModel(data, kernel)
        >>> model.log_prob().backward()
        >>> model.predict(torch.rand(5, 3)).variance.shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        data: Observations,
        kernel: Kernel,
        *,
        mean: MeanLike | Literal["linear"] = None,
        likelihood: Likelihood | None = None,
        transform: Literal["log"] | None = None,
        solver: Solver | None = None,
        levels: ArrayLike | None = None,
    ) -> None:
        if not isinstance(data, Observations):
            raise TypeError(f"data must be an opgp.Observations(x, y), not {type(data).__name__}.")
        if not len(data):
            raise ValueError("Nothing is observed: x and y have no rows.")
        if transform not in (None, "log"):
            raise ValueError(f'transform must be None or "log", not {transform!r}.')
        if type(self).forward is not ExactModel.forward:
            raise TypeError(
                "predict would not see an overridden forward. Put a network in front of the "
                "kernel with kernel.warp(network), and pass a mean as mean=."
            )
        as_operator_kernel(kernel)
        data = data.following(kernel)
        if isinstance(mean, str):
            mean = named_mean(mean, log_of(data) if transform else data, kernel)
        prior = GaussianProcess(kernel, mean=mean)
        problem = prior.problem(data)
        is_complex = data.dtype.is_complex or prior.kernel.output_space(problem.x).complex
        if transform and is_complex:
            raise ValueError('transform="log" needs real y and a real kernel.')
        if likelihood is None:
            likelihood = default_noise(
                prior.kernel, log_of(data) if transform else data, problem.dtype, is_complex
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
        self._set_data(data, None if levels is None else _as_levels(levels, data))

    def _set_data(self, data: Observations, levels: Tensor | None = None) -> None:
        """`levels` may cover only the first rows. Those of the others are estimated."""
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
            found = torch.cat([given, fitted_levels(self.process, data)[len(given) :]])
            self._set_levels(found)
            if have_settled(found, current):
                break
            current = found

    def _set_levels(self, levels: Tensor | None) -> None:
        kept = self.data if self.aside is None else without(self.data, self.aside.mask)
        self.levels, self._modelled = levels, log_of(kept, levels) if self.transform else kept
        self._posteriors: Posteriors | None = None
        self._processes: tuple[tuple, GaussianProcess, GaussianProcess] | None = None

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
        if self._posteriors is None:
            self._posteriors = average.given(self._modelled, self.complex, self.solver)
        return self._posteriors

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
            data = _with_noise(self._modelled, self.learned_noise)
            self._processes = parts, prior, prior.given(data, solver=self.solver)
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

    @property
    @torch.no_grad()
    def coefficients(self) -> Coefficients:
        """The intercept and slopes of `mean="linear"`, with their standard errors.

        Under a transform they are those of log y. Any other mean raises a `ValueError`.
        """
        if not isinstance(self.mean, LinearMean):
            raise ValueError('Only a linear mean has coefficients; pass mean="linear" to fit.')
        given = self.process.conditioning()
        assert given is not None
        return self.mean.coefficients(given, self.schema)

    def log_prob(self) -> Tensor:
        """The log marginal likelihood of y, in total and in the units of y.

        Returns:
            A scalar, differentiable in the parameters.
        """
        assert self.process.data is not None
        return self._density(self.process.data)

    def _density(self, data: Observations, y: ArrayLike | None = None) -> Tensor:
        """The log density of `data`, which is on the modelled scale, or of y in its place."""
        if y is not None and y is not self.data.y:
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
            data = data.replace(y=log_of(self.data.replace(y=y)).y if self.transform else y)
        density = self.prior.log_prob(data, solver=self.solver)
        return density - data.y.nansum() if self.transform else density

    def predict(
        self,
        x: ArrayLike,
        *,
        noisy: bool | None = None,
        noise: ArrayLike | None = None,
        noise_covariance: ArrayLike | None = None,
        directions: ArrayLike | None = None,
        at: ArrayLike | None = None,
    ) -> Prediction:
        """The law of the outputs at x, in the units of y.

        For a model fresh from `fit`, results carry gradients to x alone, so they convert to NumPy
        as they are. After `model.train()`, or through `model.process`, they reach the parameters.

        Args:
            x: m points, (m,) or (m, p), or batches of them, (..., m, p). It may be a table.
            noisy: predicts new observations, by adding the learned noise.
                By default it is set if known noise is given here. The known noise of the
                data is never reused.
            noise: known variances to add: a number, (d,), (m,) or (m, d).
            noise_covariance: a known covariance on H to add, (d, d) or (m, d, d).
                It is refused under a transform.
            directions: vectors a, (m, d) or (m, q, d), to predict ⟨a, f(x)⟩ in place of f(x).
            at: for outputs that are functions, the positions at which to evaluate them, (q,).

        Returns:
            A `Prediction` of (m, d) values; with `directions` or `at`, of (m,) or (m, q).

        Raises:
            ValueError: if x is not finite or has other columns than the data, if a shape does not
                match, or if `noisy` is true and the observations have different noise modules.
        """
        points, _, noise, directions = self.schema.arrays(x, None, noise, directions)
        result = self._predict(points, noisy, noise, noise_covariance, directions, at)
        named = directions is None and at is None and self._has_names
        result.labels = self.schema.labels(x, named=named)
        return result

    @property
    def _has_names(self) -> bool:
        """Whether the schema's outputs are those of the process, and not mixtures of them."""
        return self.data.directions is None or self.schema.task is not None

    def _predict(
        self, x: Any, noisy: bool | None, noise: Any, covariance: Any, directions: Any, at: Any
    ) -> Prediction:
        posteriors = self.posteriors

        def predict(**options: Any) -> Prediction:
            return posteriors.law(lambda p: p.predict(x, directions=directions, at=at, **options))

        if not self.transform:
            return predict(noisy=noisy, noise=noise, noise_covariance=covariance)
        if covariance is not None:
            raise ValueError('Under transform="log", pass noise= and not noise_covariance=.')
        if directions is not None and not picks_outputs(as_tensor(directions, "directions")):
            raise ValueError('Mixtures cannot be predicted under transform="log"; use .sample.')
        if noise is not None:
            law = predict()
            shape, median = law.output_shape, law.mean.exp().flatten()
            table = median.view(-1, math.prod(shape))
            noise = as_tensor(noise, "noise")
            noise = noise.reshape(-1, *shape) if noise.shape == law.mean.shape else noise
            noise = log_variances_at_median(as_variances(noise, table > 0, shape), table)
            noise = noise.view(law.mean.shape)
        return LogNormalPrediction(predict(noisy=noisy, noise=noise))

    def components(
        self, x: ArrayLike, *, directions: ArrayLike | None = None
    ) -> dict[str, Prediction]:
        """The laws of the mean and of each summand of the kernel at x, given all the data.

        Their means add up to that of `predict(x)`. Their variances do not, as the parts are
        correlated given the data. Under transform="log" they are the components of log y, and add
        up to `predict(x).log`.

        Args:
            x: m points, (m,) or (m, p), or batches of them, (..., m, p). It may be a table.
            directions: as for `predict`.

        Returns:
            A `Prediction` shaped like that of `predict` for "mean", and then for each summand. One
            that has a `name` attribute stays whole under that name. Any other is named by its type,
            as "matern" or "rbf", and a repeated name gets a number, as "matern 2".

        Raises:
            ValueError: if x is not finite or has other columns than the data.

        Examples:
            >>> import opgp
            >>> from gpytorch.kernels import LinearKernel, RBFKernel
            >>> data = opgp.Observations([0.0, 1.0, 2.0], [0.0, 1.5, 2.0])
            >>> list(opgp.ExactModel(data, LinearKernel() + RBFKernel()).components([3.0]))
            ['mean', 'linear', 'rbf']
        """
        points, _, _, directions = self.schema.arrays(x, None, None, directions)
        posteriors = self.posteriors
        each = [
            predict_components(p.conditioning(), points, directions) for p in posteriors.processes
        ]
        parts = blend_parts(posteriors.weights, each)
        for part in parts.values():
            part.labels = self.schema.labels(x, named=directions is None and self._has_names)
        return parts

    def fill(self) -> Prediction:
        """The table y with its gaps predicted; observed values are themselves, with variance 0.

        Unlike `predict(x, noisy=True)`, which is about new rows, it also uses what the rest of a
        row reveals about the noise that the row shares.

        Returns:
            A `Prediction` with the shape of y.

        Raises:
            ValueError: if the data have directions, or are a long table.
        """
        known = self.data if self.aside is None else without(self.data, self.aside.outliers)
        known = log_of(known, self.levels) if self.transform else known

        def fill(process: GaussianProcess) -> Prediction:
            assert process.data is not None
            return fill_gaps(process, process.problem(known.replace(sources=process.data.sources)))

        return self._of_table(self.posteriors.law(fill))

    @torch.no_grad()
    def loo(self, by: Literal["point", "entry"] | ArrayLike = "point") -> Prediction:
        """Each row of y, value or group of rows, predicted from all the others, noise included.

        It takes one factorization and keeps the hyperparameters. Gaps of y are NaN in the result.

        Args:
            by: "point" leaves out whole rows, and "entry" single values. A list, array or Series
                with a hashable label for each row leaves out all the rows of one label at a time,
                at one solve for each value and memory for the square of the largest group.

        Returns:
            A `Prediction` with the shape of y. It has no joint covariance and no draws.

        Raises:
            ValueError: if the solver is not exact, a label is missing, or the labels have another
                length or pandas index than the data.
            TypeError: if `by` is not a sequence of hashable labels.
            MemoryError: if a group is too large.

        Examples:
            >>> import opgp
            >>> from gpytorch.kernels import RBFKernel
            >>> data = opgp.Observations([0.0, 0.1, 2.0, 2.1], [1.0, 1.1, 3.0, 2.9])
            >>> model = opgp.ExactModel(data, RBFKernel())
            >>> (model.loo(by=["a", "a", "b", "b"]).variance > model.loo().variance).tolist()
            [True, True, True, True]
        """
        by = by if isinstance(by, str) else as_groups(by, len(self.data), self.index)
        posteriors = self.posteriors
        prediction = posteriors.law(lambda p: leave_one_out(exactly(p.conditioning(), "loo"), by))
        if self.aside is not None:
            plain = posteriors.law(lambda process: process.observed(self._modelled))
            prediction = self.aside.restore(prediction, plain)
        return self._of_table(prediction)

    def _of_table(self, prediction: Prediction) -> Prediction:
        result = LogNormalPrediction(prediction) if self.transform else prediction
        names = None if self.schema.task else self.schema.outputs
        result.labels = Labels(names, self.schema.keys, self.index, self.schema.backend)
        return result

    def save(self, path: str | os.PathLike) -> None:
        """Writes the data and the hyperparameters to one file, for `opgp.load`.

        Args:
            path: the file. An old one is replaced only once the new one is whole.

        Raises:
            TypeError: if the model holds something that cannot be saved, such as your own solver.
            ValueError: if the file would not load.
        """
        save(self, path)

    def update(
        self,
        x: ArrayLike | Observations,
        y: ArrayLike | None = None,
        *,
        noise: ArrayLike | None = None,
        directions: ArrayLike | None = None,
    ) -> "ExactModel":
        """A new model with these observations too, and a copy of the same hyperparameters.

        A few rows reuse this model's factorization.

        Args:
            x: k points, (k,) or (k, p), or a table; or `Observations` in place of all four.
            y: their values, (k, d) or (k,), with NaN for gaps.
            noise: their known variances. They are needed if the model's data came with some.
            directions: as for `Observations`.

        Returns:
            The new model. This one stays as it is.

        Raises:
            ValueError: if the columns or outputs differ from the model's, or `noise` is missing.
            MemoryError: if the larger model could not be solved in memory.
        """
        model = independent_copy(self)
        rows = self.schema.labels(y if self.schema.inputs is None else x).rows
        if not isinstance(x, Observations):
            table = x
            x, y, noise, directions = self.schema.arrays(table, y, noise, directions)
            model.schema = self.schema.including(table)
        if not isinstance(x, Observations) and (y is None or not as_tensor(y, "y").isnan().all()):
            if noise is None and self.data.has_known_noise:
                raise ValueError(
                    "The model's data came with known noise, so update needs noise= for the new "
                    "values too. Pass noise=0 if they have none."
                )
        elif not isinstance(x, Observations):
            return model
        new = observations_of(x, y, self.kernel, noise=noise, directions=directions)
        if new.dtype.is_complex and not self.complex:
            raise ValueError("The new y is complex, but the model is real.")
        if isinstance(x, Observations):
            copies = dict(zip(self.noise_modules, model.noise_modules, strict=True))
            copies.update(zip(self._originals, model.noise_modules, strict=False))
            sources = tuple(NoiseSource(copies.get(m, m), rows) for m, rows in new.sources)
        else:
            sources = tuple(source for source in model.data.sources if source.rows is None)
        like = (
            self.data.x.dtype
            if self.detached
            else torch.promote_types(new.x.dtype, self.data.x.dtype)
        )
        data = concatenate(
            [model.data, new.replace(sources=sources)], ragged=self.prior.kernel.ragged
        ).convert(lambda t: t.to(like))
        model.noise_modules = nn.ModuleList(source.module for source in data.sources)
        as_solver(self.solver).cost(model.prior.problem(_with_noise(data, model.learned_noise)))
        same = self.levels is not None and self.levels.shape[1:] == data.y.shape[1:]
        model._set_data(data, self.levels if same else None)
        if same or model.levels is None:
            model.process.continue_from(self.process)
        model.index = None if self.index is None or rows is None else self.index.append(rows)
        return model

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

    def __call__(self, x: ArrayLike) -> MultivariateNormal:
        """In training mode `forward`; in eval mode `predict(x).distribution`.

        Args:
            x: points, (m, p). In training mode they must be the training inputs.

        Returns:
            A `MultivariateNormal`, or for several outputs a `MultitaskMultivariateNormal`.
        """
        if self.training and x is self.data.x:
            return self.forward(x)
        if self.training:
            x = self.prior.kernel.encode(x).to(self.data.x)
            if x.shape != self.data.x.shape or not torch.allclose(
                x, self.data.x, rtol=1e-6, atol=0
            ):
                raise ValueError(
                    "In training mode x must be the training inputs. Use model.predict(x) for "
                    "new points, or set_train_data to change the data."
                )
            return self.forward(x if x.requires_grad else self.data.x)
        law = self.predict(x).distribution
        if not self.data.output_shape and not self.complex:
            return MultivariateNormal(law.loc, law.lazy_covariance_matrix)
        return law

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
        self._averaged = average and Averaged.of(average, self)

    def train(self, mode: bool = True) -> "ExactModel":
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
        data.sources, self.aside, self._averaged = old.sources, None, None
        self._set_data(data)

    def get_fantasy_model(self, inputs: Tensor, targets: Tensor, **kwargs: Any) -> "ExactModel":
        return self.update(inputs, targets, **kwargs)

    def transform_inputs(self, X: Tensor) -> Tensor:
        """X itself. BoTorch's `fit_gpytorch_mll` asks every model for this.

        Args:
            X: points of any shape.

        Returns:
            X.
        """
        return X

    def _apply(self, fn: Any) -> "ExactModel":
        data, index = self.data.convert(fn), self.index  # it may refuse
        average = self.average
        super()._apply(fn)
        self._set_data(data, None if self.levels is None else fn(self.levels))
        self.index, self._averaged = index, average and Averaged.of(average.converted(fn), self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_processes": None, "_posteriors": None}

    def __deepcopy__(self, memo: dict) -> "ExactModel":
        memo.update({id(module): module for module in self._originals})
        result = memo[id(self)] = type(self).__new__(type(self))
        result.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return result

    def __str__(self) -> str:
        with torch.no_grad():
            return "\n".join(describe_model(self))


def _with_noise(data: Observations, noise: nn.Module | None) -> Observations:
    return data if noise is None else data.replace(sources=(*data.sources, NoiseSource(noise)))


def _as_levels(levels: ArrayLike, data: Observations) -> Tensor:
    values = as_tensor(levels, "levels").detach()
    if values.numel() != data.y.numel() or values.is_complex():
        raise ValueError(f"levels must be real and shaped like y, not {tuple(values.shape)}.")
    values = values.to(data.y.device, data.dtype.to_real()).reshape(data.y.shape)
    if not ((values > 0) & values.isfinite())[~data.y.isnan()].all():
        raise ValueError("levels must be positive and finite wherever y is observed.")
    return values
