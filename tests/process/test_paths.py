import pytest
import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel

import opgp
from opgp import kernels
from tests.catalogue import KERNELS, normal, points, positive, problem
from tests.reference import assert_close, assert_draws

COMPLEX = pytest.mark.parametrize("complex", [False, True], ids=["real", "complex"])


@COMPLEX
@pytest.mark.parametrize("data", ["gaps", "same directions", "long format", "many directions"])
def test_paths_of_a_factored_kernel_are_exact(data, complex):
    case, x = problem("two factored", data, n=4, complex=complex), points(4)
    assert_draws(case.prior.condition(case.data).sample_paths(20_000)(x), *case.dense.predict(x))


@COMPLEX
@pytest.mark.parametrize("name", ["separable", "subclass", "complex base"])
def test_paths_are_exact_at_the_anchors(name, complex):
    case, x = problem(name, "gaps", n=8, complex=complex), points(4)
    paths = case.prior.condition(case.data).sample_paths(20_000, anchors=x)
    assert_draws(paths(x), *case.dense.predict(x))
    assert_draws(
        case.prior.sample_paths(20_000, anchors=x)(x), case.dense.mean(x), case.dense.gram(x, x)
    )


@COMPLEX
@pytest.mark.parametrize("name", ["coregionalization", "shared coupling", "separable + factored"])
def test_random_features_approach_the_posterior(name, complex):
    case, x = problem(name, "gaps", n=5, d=2, complex=complex), points(3)
    draws = case.prior.condition(case.data).sample_paths(2000, features=2000)(x).flatten(1)
    mean, covariance = case.dense.predict(x)
    assert_close(draws.T.cov(), covariance.view(6, 6), 0.15)
    assert ((draws.mean(0) - mean.flatten()).abs() < 0.15 * draws.std(0)).all()


def test_random_features_follow_the_algebra():
    base = ScaleKernel(MaternKernel(0.5, active_dims=[1])) * RBFKernel(active_dims=[0])
    inner = kernels.Separable(base, positive(3, complex=True)) * MaternKernel(1.5)
    kernel, x = (3.0 * inner).warp(lambda x: 2 * x.square()).congruence(normal(3, 2)), points(4)
    draws = opgp.GaussianProcess(kernel).sample_paths(2000, features=1500)(x).flatten(1)
    assert_close(draws.T.cov(), kernel.gram(x).to_dense(), 0.1)


@pytest.mark.parametrize("how", [{"features": 50}, {"anchors": points(10)}])
def test_paths_are_fixed_seeded_differentiable_functions(how):
    case, x = problem("separable", "complete"), points(6).requires_grad_()
    posterior = case.prior.condition(case.data)
    paths, twin = (
        posterior.sample_paths(3, generator=torch.Generator().manual_seed(4), **how)
        for _ in range(2)
    )
    values = paths(x)
    case.prior.kernel.base_kernel.lengthscale = 5.0
    assert_close(paths(x[[4, 1]]), values[:, [4, 1]], 1e-12)
    assert_close(twin(x), values, 1e-12)
    assert torch.autograd.gradcheck(paths, x, atol=1e-4)


def test_the_approximation_must_be_named_and_apply():
    x = points(2)
    with pytest.raises(ValueError, match="name the approximation"):
        opgp.GaussianProcess(KERNELS["separable"](2, False)[0]).sample_paths()(x)
    with pytest.raises(ValueError, match="not PeriodicKernel"):
        opgp.GaussianProcess(PeriodicKernel()).sample_paths(features=5)(x)
