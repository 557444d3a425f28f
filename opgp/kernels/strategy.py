"""Prediction inside a stock `gpytorch.models.ExactGP`."""

from dataclasses import replace
from functools import cached_property

from gpytorch import settings
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator
from torch import Tensor

from ..linalg.inverse import Inverse
from ..linalg.terms import DenseTerm, total
from ..operators import BlockOperator


class ExactPredictionStrategy(DefaultPredictionStrategy):
    """Factors once, with the cheapest exact solver. NaN targets count as not observed.

    GPyTorch's own strategy gives gaps the variance of complete data. It still serves batched
    training data, through the exact `solve` of the operator.
    """

    @cached_property
    def _inverse(self) -> Inverse | None:
        covariance = self.lik_train_train_covar.evaluate_kernel()
        if not isinstance(covariance, BlockOperator) or self.train_labels.ndim > 1:
            return None
        if covariance.batch_shape:
            return None
        system = covariance.system()
        observed = ~self.train_labels.isnan().view(system.shape)
        system = replace(system, observed=None if observed.all() else observed)
        return Inverse.of(system.detach() if settings.detach_test_caches.on() else system)

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        inverse = self._inverse
        if inverse is None or not isinstance(test_train_covar, BlockOperator) or test_mean.ndim > 1:
            return super().exact_prediction(test_mean, test_test_covar, test_train_covar)
        residual = (self.train_labels - self.train_prior_dist.loc).nan_to_num()
        weights = inverse.solve(residual.view(*inverse.system.shape, 1))
        if settings.detach_test_caches.on():
            weights = weights.detach()
        else:
            del self._inverse  # its graph serves one backward pass
        cross = test_train_covar.terms
        mean = test_mean + total(term.matmul(weights) for term in cross).flatten()
        prior = total(term.dense() for term in test_test_covar.terms)
        return mean, BlockOperator.of([DenseTerm(prior - inverse.explain(cross, "joint"))])
