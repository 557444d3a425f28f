"""From a model's latent laws to the terms of its outputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._utils.arrays import as_tensor
from .._utils.modules import snapshot
from ..data.observations import (
    as_variances,
    picks_outputs,
)
from ..data.schema import Labels, Schema
from ..likelihoods import Classes
from ..process.prediction import Prediction
from ..solvers.sites import likelihoods_of
from .average import mean_parameters
from .linked import LinkedPrediction, column_names
from .trainable import TrainableModel
from .transforms import (
    LogNormalPrediction,
    log_variances_at_median,
    logged,
)


class LinkingModel(TrainableModel):
    """It takes predictions through the transforms and the likelihoods, and names their columns."""

    @property
    def _latent_schema(self) -> Schema:
        if not (self.schema.outputs and self.schema.levels):
            return self.schema
        names = column_names(self.likelihoods, self.schema.outputs, self.schema.levels)[1]
        return replace(self.schema, outputs=names, keys=None, levels=None)

    def _settings(self, x: Any, **given: Any) -> dict[str, Any]:
        """Those that are not None. A table's columns are matched to the outputs by name."""
        given = {name: value for name, value in given.items() if value is not None}
        if given and self._likelihoods is None:
            raise ValueError(f"No likelihood of this model takes {next(iter(given))}=.")
        return {name: self.schema.setting(x, name, value) for name, value in given.items()}

    @property
    def _is_linked(self) -> bool:
        return self._likelihoods is not None or isinstance(self.transform, tuple)

    def _linked(self, latent: Prediction, *arguments: Any) -> LinkedPrediction:
        logs = logged(self.transform, torch.arange(self.data.d, device="cpu")).tolist()
        if self._likelihoods is None:
            return LinkedPrediction(latent, self.likelihoods, logs, *arguments)
        each, posteriors = (
            snapshot(self._likelihoods.each, linked=not self.detached),
            self.posteriors,
        )
        if len(posteriors.processes) > 1:
            members = [likelihoods_of(process.data).each for process in posteriors.processes]
            mean_parameters(each, posteriors.weights, members)
        return LinkedPrediction(latent, each, logs, *arguments)

    def _labelled(self, law: Prediction, labels: Labels) -> Prediction:
        """A column of labels is shown by its classes. Its latent outputs are their questions."""
        law.latent.labels = labels
        if labels.names and labels.levels:
            shown, latent = column_names(self.likelihoods, labels.names, labels.levels)
            law.latent.labels = Labels(latent, None, labels.rows, labels.backend)
            labels = labels._replace(shown=shown)
        law.labels = labels
        return law

    def _predict(
        self,
        x: Any,
        noisy: bool | None,
        noise: Any,
        covariance: Any,
        directions: Any,
        at: Any,
        given: dict[str, Any],
    ) -> Prediction:
        posteriors, likelihoods = self.posteriors, self._likelihoods

        def predict(**options: Any) -> Prediction:
            return posteriors.law(lambda p: p.predict(x, directions=directions, at=at, **options))

        if not (self.transform or likelihoods):
            return predict(noisy=noisy, noise=noise, noise_covariance=covariance)
        kind = 'transform="log"' if self.transform else "these likelihoods"
        if covariance is not None:
            raise ValueError(f"Under {kind}, pass noise= and not noise_covariance=.")
        picks = None if directions is None else as_tensor(directions, "directions")
        wide = likelihoods is not None and any(isinstance(k, Classes) for k in likelihoods.each)
        if (picks is not None and (wide or not picks_outputs(picks))) or (
            at is not None and self._is_linked
        ):
            raise ValueError(f"Mixtures cannot be predicted under {kind}; use .sample.")
        law = predict(noisy=noisy)
        table = law._mean[:, likelihoods.firsts] if likelihoods and wide else law._mean
        outputs = torch.arange(table.shape[1], device=table.device).expand(table.shape)
        outputs = outputs if picks is None else picks.argmax(-1).to(table.device).view(table.shape)
        if noise is not None:
            shape, noise = table.shape[1:] if wide else law.output_shape, as_tensor(noise, "noise")
            noise = noise.reshape(-1, *shape) if noise.shape == law._points + shape else noise
            noise = as_variances(noise, table.isfinite(), shape).expand(table.shape)
            if likelihoods:
                likelihoods.require_noiseless(noise, outputs)
            own = logged(self.transform, outputs)
            noise = log_variances_at_median(noise, table.where(own, 0).exp()).where(own, noise)
            noise = noise[:, likelihoods.owners] if likelihoods and wide else noise
            law = predict(noisy=noisy, noise=noise.reshape(law.mean.shape))
            noisy = noisy is not False
        if not self._is_linked:
            return LogNormalPrediction(law)
        settings = torch.ones_like(table) if noisy else None
        if noisy and likelihoods:
            settings = likelihoods.settings_for(outputs, given, table)
        return self._linked(law, outputs, settings)

    def _of_table(self, law: Prediction, known: Tensor | None = None) -> Prediction:
        data, schema = self.data, self.schema
        if self._is_linked:
            settings = torch.ones_like(data.values) if data.settings is None else data.settings
            law = self._linked(law, data.outputs, settings, known)
        elif self.transform:
            law = LogNormalPrediction(law)
        names = None if schema.task else schema.outputs
        return self._labelled(
            law, Labels(names, schema.keys, self.index, schema.backend, schema.levels)
        )
