import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qKnowledgeGradient
from botorch.acquisition.logei import qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import MaternKernel

import opgp
from opgp.botorch import Model
from tests.catalogue import normal, points, separable, with_gaps
from tests.reference import Dense, assert_close, assert_draws, assert_same_gradients

BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)


def objectives(x):
    return -torch.stack([(x - centre).square().sum(-1) for centre in (0.3, 0.5)], -1)


def fitted(scale=1.0, **options):
    x = points(20)
    y = scale * (1 + with_gaps(objectives(x), 0.1) + 0.003 * normal(20, 2))
    return x, Model(opgp.fit(x, y, kernel=MaternKernel(), **options))


@pytest.fixture
def twins():
    (kernel, gram), x, y = separable(3, False), points(10), with_gaps(normal(10, 3))
    model = opgp.ExactModel(opgp.Observations(x, y, noise=0.2), kernel)
    noise = model.likelihood.covariance.matrix.detach()

    def dense(more_x=x[:0], more_y=y[:0]):
        both = torch.cat([x, more_x]), torch.cat([y, more_y])
        return Dense(gram, *both, noise=0.2, noise_covariance=noise)

    return Model(model), dense, noise


def test_the_posterior_and_its_gradient(twins):
    (model, dense, noise), x = twins, points(8).view(2, 2, 2, 2).requires_grad_()
    posterior, (mean, covariance) = model.posterior(x), dense().predict(x[1, 0])
    found = posterior.distribution.covariance_matrix[1, 0]
    assert_close(posterior.mean[1, 0], mean)
    assert_close(found, covariance.view(6, 6))
    assert_same_gradients(
        found.sum() + posterior.mean[1, 0].sum(), covariance.sum() + mean.sum(), [x]
    )
    assert_draws(posterior.rsample(torch.Size([5000]))[:, 1, 0], mean, covariance)
    draws = SobolQMCNormalSampler(torch.Size([4096]))(posterior)
    assert_draws(draws[:, 1, 0], mean, covariance)
    noisy = model.posterior(x, output_indices=[2], observation_noise=True)
    assert_close(noisy.variance, posterior.variance[..., 2:] + noise[2, 2] + 0.2)


def test_fantasies_equal_conditioning(twins):
    (model, dense, _), sampler = twins, SobolQMCNormalSampler(torch.Size([4]))
    pending, later, x = points(6).view(3, 2, 2).requires_grad_(), points(1), points(2)
    fantasy = model.fantasize(pending, sampler)
    fantasy = fantasy.condition_on_observations(later, y := normal(1, 3))
    assert fantasy.batch_shape == (4, 3) and model.batch_shape == ()
    drawn = sampler(model.posterior(pending, observation_noise=True))[2, 1]
    mean, covariance = dense(torch.cat([pending[1], later]), torch.cat([drawn, y])).predict(x)
    posterior = fantasy.posterior(x)
    assert_close(posterior.mean[2, 1], mean)
    assert_close(posterior.distribution.covariance_matrix[2, 1], covariance.view(6, 6))
    assert_same_gradients(posterior.mean[2, 1].sum(), mean.sum(), [pending])


def best(acquisition, q=1):
    options = {
        "num_restarts": 3,
        "raw_samples": 128,
        "sequential": True,
        "options": {"maxiter": 30},
    }
    return optimize_acqf(acquisition, BOUNDS, q, **options)[0]


@pytest.mark.parametrize("options", [{}, {"transform": "log"}], ids=str)
def test_noisy_expected_improvement(options):
    x, model = fitted(**options)
    objective = LinearMCObjective(torch.ones(2, dtype=torch.float64))
    assert (
        best(qLogNoisyExpectedImprovement(model, x, objective=objective)) - 0.4
    ).abs().max() < 0.1


def test_noisy_hypervolume_improvement():
    x, model = fitted()
    acquisition = qLogNoisyExpectedHypervolumeImprovement(model, [0.8, 0.8], x)
    assert (best(acquisition, 2) - 0.4).abs().max() < 0.2  # the front runs from 0.3 to 0.5


def test_analytic_and_look_ahead_acquisitions():
    _, model = fitted()
    summed = ScalarizedPosteriorTransform(torch.ones(2, dtype=torch.float64))
    assert (
        best(LogExpectedImprovement(model, 1.9, posterior_transform=summed)) - 0.4
    ).abs().max() < 0.1
    assert best(qKnowledgeGradient(model, 4, posterior_transform=summed)).shape == (1, 2)


def test_draws_at_repeated_points_keep_tiny_units():
    x, model = fitted(1e-8)
    posterior = model.posterior(x[[0, 0, 1]])
    assert posterior.rsample(torch.Size([100])).std(0).max() < 1e-9
