"""The model that `fit` returns: its predictions, and new data."""

import os
from typing import Any, Literal

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor
from .._utils.guards import guarded
from .._utils.modules import independent_copy
from ..data.groups import as_groups
from ..data.observations import (
    NoiseSource,
    Observations,
    concatenate,
    observations_of,
)
from ..process.components import predict_components
from ..process.prediction import Prediction
from ..process.process import GaussianProcess
from ..saving import save
from ..solvers.exact import exactly
from .aside import without
from .average import blend_parts
from .held_out import fill_gaps, leave_one_out
from .linear import Coefficients, LinearMean
from .linking import LinkingModel
from .summary import describe_model
from .trainable import with_noise
from .transforms import (
    modelled,
)


@guarded
class ExactModel(LinkingModel):
    """Data, a prior and learned noise. `opgp.fit` returns one; it also trains in GPyTorch's loop.

    Args:
        data: the observations.
        kernel: shared, not copied, and not rescaled.
        mean: as for `GaussianProcess`; or "linear" for an intercept and slopes that are integrated
            out, and that `coefficients` reports.
        likelihood: an `opgp.GaussianNoise`, or GPyTorch's `MultitaskGaussianLikelihood` or
            `GaussianLikelihood`. By default a full noise covariance is learned. Or the likelihoods
            of the outputs, as for `fit`; those are copied, and `likelihoods` has the copies.
        transform: "log" makes kernel, mean and learned noise describe log y. A list, or a dict by
            position, has one for each output.
        solver: None for the cheapest exact one.
        levels: under a transform, the expected values of y, shaped like y, at which known noise
            is converted to the log scale. By default they are estimated from the data.
        sites: the means and variances from which expectation propagation starts, (n, d, 2).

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

    @property
    @torch.no_grad()
    def coefficients(self) -> Coefficients:
        """The intercept and slopes of `mean="linear"`, with their standard errors.

        Behind a transform or a link they are those of the latent process. Any other mean raises a
        `ValueError`.
        """
        if not isinstance(self.mean, LinearMean):
            raise ValueError('Only a linear mean has coefficients; pass mean="linear" to fit.')
        given = self.process.conditioning()
        assert given is not None
        return self.mean.coefficients(given, self._latent_schema)

    def predict(
        self,
        x: ArrayLike,
        *,
        noisy: bool | None = None,
        noise: ArrayLike | None = None,
        noise_covariance: ArrayLike | None = None,
        directions: ArrayLike | None = None,
        at: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        trials: ArrayLike | None = None,
        limit: ArrayLike | None = None,
    ) -> Prediction:
        """The law of the outputs' expected values at x: levels, probabilities or rates.

        If `fit` left an average, it is the Gaussian law with that mixture's mean and covariance.
        For a model fresh from `fit`, results carry gradients to x alone, so they convert to NumPy
        as they are. After `model.train()`, or through `model.process`, they reach the parameters.

        Args:
            x: m points, (m,) or (m, p), or batches of them, (..., m, p). It may be a table.
            noisy: predicts new observations, with the learned noise or through the likelihood.
                By default it is set if known noise or one of the last three arguments is given.
                The known noise of the data is never reused.
            noise: known variances to add: a number, (d,), (m,) or (m, d).
            noise_covariance: a known covariance on H to add, (d, d) or (m, d, d).
                It is refused under a transform.
            directions: vectors a, (m, d) or (m, q, d), to predict ⟨a, f(x)⟩ in place of f(x).
            at: for outputs that are functions, the positions at which to evaluate them, (q,).
            exposure: of new counts: a number, (m,), or (m, d) if it differs between the outputs.
            trials: of new binomial values, likewise.
            limit: the lower limit of new censored values, likewise.

        Returns:
            A `Prediction` of (m, d) values; with `directions` or `at`, of (m,) or (m, q).

        Raises:
            ValueError: if x is not finite or has other columns than the data, if a shape does not
                match, or if `noisy` is true and the observations have different noise modules.
        """
        points, _, noise, directions = self.schema.arrays(x, None, noise, directions)
        settings = self._settings(x, exposure=exposure, trials=trials, limit=limit)
        if noisy is None and settings:
            noisy = True
        result = self._predict(points, noisy, noise, noise_covariance, directions, at, settings)
        named = directions is None and at is None and self._has_names
        return self._labelled(result, self.schema.labels(x, named=named))

    @property
    def _has_names(self) -> bool:
        """Whether the schema's outputs are those of the process, and not mixtures of them."""
        return self.data.directions is None or self.schema.task is not None

    def components(
        self, x: ArrayLike, *, directions: ArrayLike | None = None
    ) -> dict[str, Prediction]:
        """The laws of the mean and of each summand of the kernel at x, given all the data.

        Their means add up to that of `predict(x)`. Their variances do not, as the parts are
        correlated given the data. Behind a transform or a link they are components of the latent
        process, and add up to `predict(x).latent`.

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
        solved: list[Any] = [process.conditioning() for process in posteriors.processes]
        each = [predict_components(given, points, directions) for given in solved]
        parts = blend_parts(posteriors.weights, each)
        for part in parts.values():
            part.labels = self._latent_schema.labels(
                x, named=directions is None and self._has_names
            )
        return parts

    def fill(self) -> Prediction:
        """The table y with its gaps predicted; observed values are themselves, with variance 0.

        Unlike `predict(x, noisy=True)`, which is about new rows, it also uses what the rest of a
        row reveals about the noise that the row shares. Outliers are predicted like gaps.

        Returns:
            A `Prediction` with the shape of y.

        Raises:
            ValueError: if the data have directions, or are a long table.
        """
        known = self.data if self.aside is None else without(self.data, self.aside.outliers)
        given, known = known.values, modelled(known, self.transform, self._likelihoods, self.levels)
        if (
            self._likelihoods and known.sites is not None
        ):  # those values are predicted as if they were gaps
            other = (known.sites[..., 2] > 0) | ~known.observed
            noise = (
                torch.zeros_like(given)
                if self.data.noise is None
                else self.data.noise.expand(given.shape)
            )
            y = known.y.masked_fill(other.view(known.y.shape), torch.nan)
            known = known.replace(y=y, noise=noise[:, self._likelihoods.owners])

        def fill(process: GaussianProcess) -> Prediction:
            assert process.data is not None
            return fill_gaps(process, process.problem(known.replace(sources=process.data.sources)))

        return self._of_table(self.posteriors.law(fill), given)

    @torch.no_grad()
    def loo(self, by: Literal["point", "entry"] | ArrayLike = "point") -> Prediction:
        """Each row of y, value or group of rows, predicted from all the others, noise included.

        It takes one factorization and keeps the hyperparameters. Gaps of y are NaN in the result.
        An average keeps its weights. An outlier is predicted from all the values that are
        modelled, and a pasted row gets the prediction of its original.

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
        exposure: ArrayLike | None = None,
        trials: ArrayLike | None = None,
        limit: ArrayLike | None = None,
    ) -> "ExactModel":
        """A new model with these observations too, and a copy of the same hyperparameters.

        The models of an average are weighed anew, by how well each predicted the new values. Those
        values are never set aside as outliers. In a single model, a few rows reuse the
        factorization.

        Args:
            x: k points, (k,) or (k, p), or a table; or `Observations` in place of all four.
            y: their values, (k, d) or (k,), with NaN for gaps.
            noise: their known variances. They are needed if the model's data came with some.
            directions: as for `Observations`.
            exposure: of new counts, as for `predict`.
            trials: of new binomial values.
            limit: the lower limit of new censored values.

        Returns:
            The new model. This one stays as it is.

        Raises:
            ValueError: if the columns or outputs differ from the model's, or `noise` is missing.
            MemoryError: if the larger model could not be solved in memory.
        """
        model = independent_copy(self)
        settings = self._settings(x, exposure=exposure, trials=trials, limit=limit)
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
        if self._likelihoods:
            new = self._likelihoods.checked(new, self.schema.outputs, settings)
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
        first = modelled(data, self.transform, self._likelihoods)
        self._inference.cost(model.prior.problem(with_noise(first, model.learned_noise)))
        same = self.levels is not None and self.levels.shape[1:] == data.y.shape[1:]
        model._set_data(data, self.levels if same else None, self.sites)
        if same or model.levels is None:
            model.process.continue_from(self.process)
        model._set_average(self.average)
        model.index = None if self.index is None or rows is None else self.index.append(rows)
        return model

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

    def get_fantasy_model(self, inputs: Tensor, targets: Tensor, **kwargs: Any) -> "ExactModel":
        return self.update(inputs, targets, **kwargs)

    def __str__(self) -> str:
        with torch.no_grad():
            return "\n".join(describe_model(self))
