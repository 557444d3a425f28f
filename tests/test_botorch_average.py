"""BoTorch sees the law that `predict` gives: the average, and noise that varies."""

import pytest
import torch
from botorch.sampling.pathwise import draw_matheron_paths

from opgp.botorch import Model
from tests.averaged import COPY, OUTLIER, D, averaged
from tests.catalogue import normal, points
from tests.reference import assert_close, assert_draws, assert_same_gradients


def moments(posterior):
    return posterior.mean, posterior.distribution.covariance_matrix


def fantasised(case, x, y, at):
    """The Gaussian process with the mixture's moments, given y at x."""
    mean, covariance = case.predict(torch.cat([x, at]))
    joint, k = covariance.view(mean.numel(), -1), y.numel()
    gain = torch.linalg.solve(joint[:k, :k] + case.noise(x).view(k, k), joint[:k, k:]).T
    shift = gain @ (y - mean[: len(x)]).flatten()
    return mean[len(x) :] + shift.view(-1, D), joint[k:, k:] - gain @ joint[:k, k:]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("noisy", [False, True])
def test_the_posterior_its_gradients_and_its_subsets(count, noisy):
    case, x = averaged(count=count, aside=True), points(6).view(2, 3, 2).requires_grad_()
    model, (mean, covariance) = Model(case.model), case.predict(x[1])
    covariance = covariance + noisy * case.noise(x[1])
    found, spread = moments(model.posterior(x, observation_noise=noisy))
    assert_close(found[1], mean)
    assert_close(spread[1], covariance.view(6, 6))
    assert_same_gradients(found[1].sum() + spread[1].sum(), mean.sum() + covariance.sum(), [x])
    second = model.subset_output([1]).posterior(x[1], observation_noise=noisy)
    assert_close(moments(second)[1], covariance[:, 1, :, 1])


def test_fantasies_have_the_noise_of_their_points():
    case, x, y, at = averaged(), points(4).view(2, 2, 2), normal(2, 2, D), points(3)
    found = moments(Model(case.model).condition_on_observations(x, y).posterior(at))
    for i in range(2):
        for actual, expected in zip(found, fantasised(case, x[i], y[i], at), strict=True):
            assert_close(actual[i], expected)


def test_paths_have_that_law():
    case, x, y, at = averaged(), points(1), normal(1, D), points(3)
    model = Model(case.model)
    for source, law in (
        (model, case.predict(at)),
        (model.condition_on_observations(x, y), fantasised(case, x, y, at)),
    ):
        paths = draw_matheron_paths(source, torch.Size([2000]))
        assert_draws(paths(at).mT, *law)
        assert_close(paths(at[:1]), paths(at)[..., :1])


def test_conversion_and_training_reach_no_other_model():
    case, x = averaged(), points(3)
    model, mean = Model(case.model), case.predict(x)[0]
    single = model.subset_output([0, 1]).float()
    assert_close(single.posterior(x.float()).mean, mean, 1e-4)
    assert_close(case.model.predict(x).mean, mean)
    case.model.train().kernel.base_kernel.lengthscale = 9.0
    assert_close(model.posterior(x).mean, mean)


def test_the_training_data_lack_what_is_set_aside():
    case = averaged(aside=True)
    model, rows = Model(case.model), torch.arange(12) != COPY
    assert_close(model.train_inputs[0][0], case.x[rows])
    assert_close(model.train_targets.T, case.y[rows])
    assert model.train_targets.T[OUTLIER].isnan()
