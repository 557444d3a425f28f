"""How an output's values arise from its latent process. Pass these as `likelihood=`."""

from .base import Likelihood
from .continuous import Censored, Gaussian, StudentT
from .discrete import Bernoulli, Binomial, Classes, NegativeBinomial, Poisson

__all__ = [
    "Bernoulli",
    "Binomial",
    "Censored",
    "Classes",
    "Gaussian",
    "Likelihood",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
]
