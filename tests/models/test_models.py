import copy
import pickle

import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood

import opgp
from opgp import ExactModel, Observations, kernels
from tests.catalogue import DATA, KERNELS, normal, points, problem, with_gaps
from tests.reference import Dense, assert_close, assert_draws, assert_same_gradients

COMPLEX = pytest.mark.parametrize("complex", [False, True], ids=["real", "complex"])


def model_of(case):
    """The catalogue's problem, with its learned noise as the likelihood."""
    noise = case.data.sources[0].module if case.data.sources else None
    data = case.data.replace(sources=())
    return ExactModel(
        data, case.prior.kernel, mean=case.prior.mean, likelihood=opgp.GaussianNoise(noise)
    )


def loop_density(model, x, y):
    output = model(x)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return mll(output, y) * output.event_shape.numel()


@COMPLEX
@pytest.mark.parametrize("data", DATA)
def test_the_training_loop_is_exact(data, complex):
    case = problem("separable", data, complex=complex)
    model = model_of(case)
    with gpytorch.settings.fast_computations(False, False, False):
        density = loop_density(model, case.data.x.clone(), case.data.y)
    assert_close(density, case.dense.log_prob())
    assert_same_gradients(density, case.dense.log_prob(), case.leaves)
    if not complex:
        seen = case.dense.seen
        covariance = model.likelihood(model(case.data.x)).covariance_matrix
        assert_close(covariance[seen][:, seen], case.dense.covariance)


@pytest.mark.parametrize("rank", [0, 2, None])
def test_gpytorch_likelihoods_take_the_same_path(rank):
    d = 1 if rank is None else 3
    kernel, gram = KERNELS["separable"](d, False)
    x, y, new = points(300), with_gaps(normal(300, d), 0.05).squeeze(1), points(3)
    likelihood = GaussianLikelihood() if rank is None else MultitaskGaussianLikelihood(3, rank=rank)
    model = ExactModel(Observations(x, y, noise=0.01), kernel, likelihood=likelihood.double())
    noise = likelihood._shaped_noise_covar(torch.Size([1, *y.shape[1:]])).to_dense()
    dense = Dense(gram, x, y, noise=0.01, noise_covariance=noise)
    density = loop_density(model, x, y)
    assert_close(density, dense.log_prob())
    assert_same_gradients(density, dense.log_prob(), list(model.parameters()))
    assert model.report.solver.startswith("dense" if rank is None else "gaps")
    expected = dense.predict(new)[1].view(3 * d, -1) + torch.block_diag(*3 * [noise])
    assert_close(likelihood(model.eval()(new)).covariance_matrix, expected)
    assert_close(model.predict(new, noisy=True).covariance.view(3 * d, -1), expected)


@COMPLEX
def test_our_likelihood_adds_its_noise_in_eval_mode(complex):
    model, new = model_of(problem("separable", "gaps", complex=complex)).eval(), points(3)
    expected = model.predict(new, noisy=True).distribution.covariance_matrix
    assert_close(model.likelihood(model(new)).covariance_matrix, expected)


def test_a_network_in_front_of_the_kernel_trains():
    x = 2 * points(80) - 1
    y = with_gaps((x[:, :1].sign() * torch.tensor([1.0, -2.0])) + 0.05 * normal(80, 2))
    network = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    kernel = kernels.Separable(MaternKernel(), opgp.Covariance(2)).warp(network)
    model = ExactModel(Observations(x, y), kernel)
    optimiser, before = torch.optim.Adam(model.parameters(), lr=0.05), network[0].weight.clone()
    for _ in range(80):
        optimiser.zero_grad()
        (-loop_density(model, x, y)).backward()
        optimiser.step()
    assert not torch.equal(network[0].weight, before)
    expected = torch.tensor([[1.0, -2.0], [-1.0, 2.0]], dtype=torch.float64)
    assert_close(model.predict([[0.3, 0.0], [-0.3, 0.5]]).mean, expected, 0.05)


def test_features_may_be_set_as_training_inputs():
    (kernel, gram), network = KERNELS["separable"](2, False), torch.nn.Linear(2, 2).double()
    x, y = points(9), with_gaps(normal(9, 2))
    model = ExactModel(Observations(x, y, noise=0.1), kernel, likelihood=opgp.GaussianNoise(None))
    model.set_train_data(features := network(x))
    expected = Dense(gram, features, y, noise=0.1).log_prob()
    assert_same_gradients(loop_density(model, features, y), expected, list(network.parameters()))


@COMPLEX
@pytest.mark.parametrize("by", ["point", "entry"])
@pytest.mark.parametrize("data", DATA)
def test_leave_one_out_equals_brute_force(data, by, complex):
    case = problem("separable", data, n=10, complex=complex)
    law, y = model_of(case).loo(by), case.data.y.detach()
    position = case.dense.seen.nonzero()[:, 0]
    groups = position // case.data.values.shape[1] if by == "point" else position
    for group in groups.unique():
        held = (groups == group).nonzero()[:, 0].tolist()
        mean, covariance = case.dense.leave_out(held)
        offset = y.flatten()[position[held]] - case.dense.residual[held]
        assert_close(law.mean.flatten()[position[held]], offset + mean)
        assert_close(law.variance.flatten()[position[held]], covariance.diagonal().real)
        if by == "point":
            block = law.point_covariance[group]
            assert_close(block[~block.isnan()], covariance.flatten())
    assert torch.equal(law.mean.isnan(), y.isnan())


@COMPLEX
@pytest.mark.parametrize("data", ["gaps", "mostly gaps", "replicates with gaps"])
def test_fill_conditions_on_the_noise_of_the_same_row(data, complex):
    case = problem("separable", data, n=10, complex=complex)
    model, y, seen = model_of(case), case.data.y.detach(), case.dense.seen
    noise = model.likelihood.covariance.matrix
    whole = Dense(
        case.dense.gram, case.data.x, y.nan_to_num(), mean=case.dense.mean, noise_covariance=noise
    )
    mean, covariance = whole.leave_out((~seen).nonzero()[:, 0].tolist())
    law = model.fill()
    assert_close(law.mean.flatten()[~seen], mean - whole.residual[~seen])
    assert_close(law.covariance.view(30, 30)[~seen][:, ~seen], covariance)
    assert_close(law.mean.flatten()[seen], y.flatten()[seen])
    assert not law.variance.flatten()[seen].any()


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_update_equals_conditioning_on_everything(count):
    x, y = points(20 + count), 1000 * with_gaps(normal(20 + count, 2))
    noise = 1e4 * torch.rand_like(y)
    model = opgp.fit(x[:20], y[:20], noise=noise[:20], kernel=MaternKernel(), average=False)
    before = model.predict(x).mean
    updated = model.update(x[20:], y[20:], noise=noise[20:])
    whole = ExactModel(
        Observations(x, y, noise=noise), model.kernel, mean=model.mean, likelihood=model.likelihood
    )
    assert_close(updated.predict(x, noisy=True).covariance, whole.predict(x, noisy=True).covariance)
    assert_close(updated.predict(x).mean, whole.predict(x).mean)
    updated.kernel.base_kernel.lengthscale = 9.0
    assert_close(model.predict(x).mean, before, 0)


def test_update_keeps_the_fitted_noise_kernel():
    noise = kernels.Separable(MaternKernel(0.5), opgp.Covariance(2))
    x, y = points(14), normal(14, 2)
    first = Observations(x[:10], y[:10], noise_kernel=noise)
    model = opgp.fit(first, kernel=MaternKernel(), average=False)
    data = Observations(x, y, noise_kernel=model.noise_modules[0])
    whole = ExactModel(data, model.kernel, mean=model.mean, likelihood=model.likelihood)
    for more in [(x[10:], y[10:]), (Observations(x[10:], y[10:], noise_kernel=noise),)]:
        assert_close(model.update(*more).predict(x).mean, whole.predict(x).mean)


def test_known_noise_is_not_reused_for_new_points():
    x, y = points(12), normal(12, 2)
    model = ExactModel(
        Observations(x, y, noise=5 + torch.rand_like(y)), KERNELS["separable"](2, False)[0]
    )
    learned, latent = model.likelihood.covariance.matrix.diagonal(), model.predict(x).variance
    assert_close(model.predict(x, noisy=True).variance, latent + learned)
    assert_close(
        model.predict(x, noise=[1.0, 2.0]).variance, latent + learned + torch.tensor([1, 2])
    )


def test_the_log_transform_gives_the_log_normal_law():
    kernel, gram = KERNELS["separable"](2, False)
    x, y, new = points(30), with_gaps(normal(30, 2)).exp(), points(3)
    model = ExactModel(Observations(x, y), kernel, transform="log")
    dense = Dense(gram, x, y.log(), noise_covariance=model.likelihood.covariance.matrix)
    assert_close(loop_density(model, x, y), dense.log_prob() - y.log().nansum())
    law, (mean, _) = model.predict(new), dense.predict(new)
    draws, (lower, upper) = law.sample(100_000), law.interval(0.8)
    assert_close(law.median, mean.exp())
    assert_draws(draws, law.mean, law.covariance)
    assert_close(law.variance.flatten(), law.covariance.view(6, 6).diagonal())
    assert_close(law.point_covariance[2], law.covariance[2, :, 2])
    assert abs(((lower < draws) & (draws < upper)).double().mean() - 0.8) < 0.01
    with pytest.raises(TypeError, match="not Gaussian"):
        _ = law.distribution


def test_pickle_deepcopy_and_conversion_before_and_after_predicting():
    base = MaternKernel(lengthscale_prior=gpytorch.priors.GammaPrior(2.0, 3.0))
    model, x = opgp.fit(points(15), normal(15, 2, complex=True), kernel=base), points(3)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    expected = model.predict(x).mean
    for twin in [*twins, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]:
        assert_close(twin.predict(x).mean, expected, 0)
    single = model.float().predict(x).mean
    assert single.dtype == torch.complex64
    assert_close(single, expected, 1e-3)


def test_fill_includes_the_known_noise_of_a_gap():
    x, y, noise = points(6), normal(6, 2), 0.1 + torch.rand(6, 2, dtype=torch.float64)
    y[3, 1] = torch.nan
    for given, expected in [(0.2, 0.2), (noise, noise[3, 1])]:
        data, kernel = Observations(x, y, noise=given), KERNELS["separable"](2, False)[0]
        model = ExactModel(data, kernel, likelihood=opgp.GaussianNoise(None))
        assert_close(model.fill().variance[3, 1], model.predict(x).variance[3, 1] + expected)
