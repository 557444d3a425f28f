import copy
from functools import partial

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qKnowledgeGradient
from botorch.acquisition.logei import qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import (
    LinearMCObjective,
    PosteriorTransform,
    ScalarizedPosteriorTransform,
)
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import get_optimal_samples
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import (
    draw_kernel_feature_paths,
    draw_matheron_paths,
    get_matheron_path_model,
)
from gpytorch.kernels import MaternKernel, RQKernel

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

    def dense(more_x=x[:0], more_y=y[:0], variances=None):
        """`variances` are all the noise of the further rows."""
        both = torch.cat([x, more_x]), torch.cat([y, more_y])
        blocks = (noise + 0.2 * torch.eye(3).double()).repeat(len(both[0]), 1, 1)
        if variances is not None:
            blocks[len(x) :] = variances.diag_embed()
        return Dense(gram, *both, noise_covariance=blocks)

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


def assert_law(posterior, mean, covariance, tolerance=1e-8):
    assert_close(posterior.mean, mean, tolerance)
    found = posterior.distribution.covariance_matrix
    assert_close(found, covariance.reshape(found.shape), tolerance)


def test_given_noise_replaces_the_learned(twins):
    (model, dense, _), x, y = twins, points(2), normal(2, 3)
    small = torch.full_like(y, 1e-4)
    assert_close(
        model.posterior(x, observation_noise=small).variance, model.posterior(x).variance + small
    )
    conditioned = model.condition_on_observations(x, y, noise=small)
    assert conditioned.posterior(x).variance.max() <= 1e-4
    assert_law(conditioned.posterior(x), *dense(x, y, small).predict(x))
    sampler = SobolQMCNormalSampler(torch.Size([1]))
    fantasy = model.fantasize(x, sampler, observation_noise=small[:1])
    drawn = sampler(model.posterior(x, observation_noise=small))[0]
    mean, covariance = dense(x, drawn, small).predict(x)
    assert_law(fantasy.posterior(x), mean[None], covariance)


def test_known_noise_between_outputs_keeps_its_correlation():
    x, known = points(6), torch.tensor([[0.2, 0.15], [0.15, 0.2]]).double()
    data = opgp.Observations(x, normal(6, 2), noise_covariance=known)
    kernel = separable(2, False)[0]
    model = Model(opgp.ExactModel(data, kernel, likelihood=opgp.GaussianNoise(None)))
    noisy, plain = (model.posterior(x[:1], observation_noise=flag) for flag in (True, False))
    assert_close(noisy.distribution.covariance_matrix, plain.distribution.covariance_matrix + known)


@pytest.fixture
def positive():
    data = opgp.Observations(points(8), normal(8, 2).exp())
    return Model(opgp.ExactModel(data, separable(2, False)[0], transform="log"))


def test_noise_reaches_the_log_scale_at_the_predicted_median(positive):
    x, v = points(1), torch.tensor([[0.3, 2.0]]).double()
    before = positive(x)
    mean, covariance = before.mean[0], before.covariance_matrix
    noise = ((1 + (1 + 4 * v[0] / (2 * mean).exp()).sqrt()) / 2).log()
    assert_close(noise.expm1() * (2 * mean + noise).exp(), v[0])  # a log-normal's variance
    noisy = positive.posterior(x, observation_noise=v)
    assert_close(noisy.mean[0], (mean + (covariance.diag() + noise) / 2).exp())
    gain = covariance @ (covariance + noise.diag()).inverse()
    for y in 0.01 * v, 100 * v:
        after = positive.condition_on_observations(x, y, noise=v)(x)
        assert_close(after.mean[0], mean + gain @ (y[0].log() - mean))
        assert_close(after.covariance_matrix, covariance - gain @ covariance)


@pytest.mark.parametrize("noise", [[[-1.0]], [[torch.nan]], [[1.0, 1.0]]], ids=str)
def test_bad_noise_is_named(twins, noise):
    with pytest.raises(ValueError, match="observation_noise"):
        twins[0].posterior(points(2), observation_noise=torch.tensor(noise))
    with pytest.raises(ValueError, match="noise"):
        twins[0].condition_on_observations(points(2), normal(2, 3), noise=torch.tensor(noise))


@pytest.mark.parametrize("converted", [0, 1, 2], ids=["parent", "child", "grandchild"])
def test_a_conversion_reaches_one_model_and_all_of_it(twins, converted):
    family, x = [twins[0].double()], points(3)
    for _ in range(2):
        family.append(family[-1].condition_on_observations(points(2), normal(2, 3)))
    before = [model.posterior(x).mean for model in family]
    family[converted].float()
    for i, (model, mean) in enumerate(zip(family, before, strict=True)):
        tensors = *model.parameters(), *model.buffers(), *(model.fantasies or ())[:3]
        assert {t.dtype for t in tensors} == {torch.float32 if i == converted else torch.float64}
        assert_close(model.posterior(x).mean, mean, 1e-4 if i == converted else 0)


def test_a_move_takes_the_fantasies_along(twins):
    child = twins[0].condition_on_observations(points(2), normal(2, 3)).to("meta")
    assert {t.device.type for t in (*child.parameters(), *child.fantasies[:3])} == {"meta"}
    assert {t.device.type for t in (*twins[0].parameters(), *twins[0].buffers())} == {"cpu"}


def test_a_loaded_state_takes_effect_in_that_model_alone():
    data, x = opgp.Observations(points(8), normal(8, 2)), points(3)
    first, second = (Model(opgp.ExactModel(data, separable(2, False)[0])) for _ in range(2))
    before, view = first.posterior(x).mean, copy.deepcopy(first).subset_output([0, 1])
    sibling = first.subset_output([0, 1])
    for model in first, view:
        model.load_state_dict(second.state_dict())
        assert_close(model.posterior(x).mean, second.posterior(x).mean)
    assert_close(sibling.double().posterior(x).mean, before)


def test_a_subset_of_the_outputs_is_their_marginal(twins):
    (model, dense, _), x, more_x, more_y = twins, points(4), points(2), normal(2, 3)
    part = model.condition_on_observations(more_x[:1], more_y[:1]).subset_output([2, 0])
    part = part.condition_on_observations(more_x[1:], more_y[1:, [2, 0]])
    more_y[1, 1] = torch.nan
    mean, covariance = dense(more_x, more_y).predict(x)
    assert (part.num_outputs, model.num_outputs) == (2, 3)
    assert_law(part.posterior(x), mean[:, [2, 0]], covariance[:, [2, 0]][..., [2, 0]])
    assert_law(part.subset_output([1]).posterior(x), mean[:, :1], covariance[:, 0, :, 0])
    assert_close(part.train_targets[:, -2:], more_y[:, [2, 0]].T)
    with pytest.raises(IndexError, match="2 outputs"):
        part.subset_output([2])


def test_the_law_ordered_by_output_is_the_same_law(twins):
    posterior, y = twins[0].posterior(points(2)), normal(2, 3)
    blocks = posterior.distribution.covariance_matrix.view(2, 3, 2, 3)
    assert_close(posterior.mvn.covariance_matrix, blocks.permute(1, 0, 3, 2).reshape(6, 6))
    assert_close(posterior.mvn.mean, posterior.mean)
    assert_close(posterior.mvn.log_prob(y), posterior.distribution.log_prob(y))


def test_a_posterior_transform_is_given_the_points(twins):
    class Points(PosteriorTransform):
        def evaluate(self, Y, X):
            return X

        def forward(self, posterior, X):
            return X

    x = points(2)
    assert twins[0].posterior(x, posterior_transform=Points()) is x


def test_a_fantasy_at_no_points_changes_nothing(twins):
    model, x = twins[0], points(2)
    fantasy = model.fantasize(x[:0], SobolQMCNormalSampler(torch.Size([2])))
    assert_close(fantasy.posterior(x).mean, model.posterior(x).mean.expand(2, 2, 3))


def test_paths_have_the_law_of_the_posterior(twins):
    (model, dense, _), x, more_x, more_y = twins, points(2), points(2), normal(2, 2, 3)
    count, noise = torch.Size([1000]), torch.full((2, 3), 0.01).double()
    draws = get_matheron_path_model(model, count)(x)
    assert_draws(draws, *dense().predict(x))
    fantasy = model.condition_on_observations(more_x, more_y, noise=noise)
    x = torch.cat([x, more_x])
    draws = get_matheron_path_model(fantasy, count)(x)
    assert draws.shape == (1000, 2, 4, 3)
    for i in range(2):
        assert_draws(draws[:, i], *dense(more_x, more_y[i], noise).predict(x))


def test_each_path_and_output_may_have_its_own_points(twins):
    paths, x = draw_matheron_paths(twins[0], torch.Size([2])), points(24).view(2, 3, 4, 2)
    own = paths(x)
    for i, j in (0, 2), (1, 0):
        assert_close(own[i, j], paths(x[i, j])[i, j])
    assert torch.autograd.gradcheck(paths, points(1).requires_grad_())


def test_paths_are_in_the_units_of_y(positive):
    x = points(2)
    draws = get_matheron_path_model(positive, torch.Size([1000]))(x)
    assert_draws(draws.log(), positive(x).mean, positive(x).covariance_matrix)


def test_paths_of_a_kernel_without_features():
    data, x = opgp.Observations(points(8), normal(8)), points(3)
    model = Model(opgp.ExactModel(data, RQKernel().double()))
    draws = draw_matheron_paths(model, torch.Size([1000]))(x)
    assert_draws(draws, model(x).mean, model(x).covariance_matrix)


def test_paths_that_would_be_too_smooth_are_refused():
    kernel = RQKernel().double()
    kernel.lengthscale = 1e-3
    model = Model(opgp.ExactModel(opgp.Observations(points(8), normal(8)), kernel))
    with pytest.raises(ValueError, match="MaxPosteriorSampling"):
        draw_matheron_paths(model, torch.Size([1]))


def test_only_the_number_of_features_can_be_chosen(twins):
    sampler, size = partial(draw_kernel_feature_paths, num_features=8), torch.Size([2])
    assert draw_matheron_paths(twins[0], size, sampler)(points(5)).shape == (2, 3, 5)
    with pytest.raises(ValueError, match="its own paths"):
        draw_matheron_paths(twins[0], size, lambda **_: None)


def test_thompson_sampling_finds_the_optimum():
    _, model = fitted()
    acquisition = PathwiseThompsonSampling(model, LinearMCObjective(torch.ones(2).double()))
    assert (best(acquisition) - 0.4).abs().max() < 0.1
    optima, _ = get_optimal_samples(model.subset_output([0]), BOUNDS, 2, 64, 2)
    assert (optima - 0.3).abs().max() < 0.1
