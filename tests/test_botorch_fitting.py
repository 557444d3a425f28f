"""BoTorch's `fit_gpytorch_mll` trains an `ExactModel`."""

import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood

import opgp
from tests.catalogue import normal, points, with_gaps


def coupled():
    return opgp.kernels.Separable(MaternKernel(), opgp.Covariance(2))


def model_of(x, y, kernel, noise=None, **options):
    return opgp.ExactModel(opgp.Observations(x, y, noise=noise), kernel, **options).double()


MODELS = {
    "gaps": lambda x, y: model_of(x, with_gaps(y, 0.1), coupled()),
    "known noise": lambda x, y: model_of(x, y, coupled(), 0.002),
    "log": lambda x, y: model_of(x, y.exp(), coupled(), transform="log"),
    "scalar": lambda x, y: model_of(
        x, y[:, 0], ScaleKernel(MaternKernel()), likelihood=GaussianLikelihood()
    ),
    "multitask": lambda x, y: model_of(x, y, coupled(), likelihood=MultitaskGaussianLikelihood(2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_reaches_a_maximum_of_the_likelihood(name):
    x = points(30)
    model = MODELS[name](x, (4 * x).sin() + 0.1 * normal(30, 2))
    before = model.log_prob().item()
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    after = model.log_prob()
    slopes = torch.autograd.grad(after, list(model.parameters()))
    assert after > before + 5 and max(slope.abs().max() for slope in slopes) < 0.05
    assert not model.training


@pytest.mark.parametrize("complex", [False, True])
def test_it_continues_from_a_fit(complex):
    x = points(30)
    y = (4j * x).exp() if complex else (4 * x).sin()
    model = opgp.fit(x, y + 0.1 * torch.randn_like(y), kernel=MaternKernel())
    before = model.log_prob().item()
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    assert before - 1e-6 <= model.log_prob() < before + 3
