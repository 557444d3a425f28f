import copy

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import opgp
from opgp import kernels
from tests.catalogue import Delayed, Features, normal, points
from tests.reference import assert_close, matern


def simulate(n, d, *, p=1, noise=0.2, complex=False):
    """n rows to fit and 100 to test, of outputs that share three smooth factors."""
    x = torch.rand(n + 100, p, dtype=torch.float64)
    root = torch.linalg.cholesky(matern(x, x, 0.4, 2.5) + 1e-9 * torch.eye(n + 100))
    mixing = torch.cat([normal(3, d, complex=complex) / 3**0.5, 0.3 * torch.eye(d)])
    y = root.to(mixing.dtype) @ normal(n + 100, 3 + d, complex=complex) @ mixing
    y = y + noise * normal(n + 100, d, complex=complex)
    return x[:n], y[:n], x[n:], y[n:]


def coverage(model, x, y):
    lower, upper = model.predict(x, noisy=True).interval(0.95)
    return ((lower.real <= y.real) & (y.real <= upper.real)).double().mean().item()


def rmse(model, x, y):
    return (model.predict(x).mean - y).abs().square().mean().sqrt().item()


@pytest.mark.parametrize("complex", [False, True])
def test_the_default_fit_is_accurate_and_calibrated(complex):
    x, y, new, truth = simulate(80, 3, p=2, complex=complex)
    model = opgp.fit(x, y)
    assert rmse(model, new, truth) < 0.32
    assert 0.9 < coverage(model, new, truth) < 0.99
    assert model.search.converged
    assert len(model.search.trials) >= 5


@pytest.mark.parametrize(("n", "d"), [(3, 1), (5, 3), (10, 40), (20, 100)])
def test_few_points_and_many_outputs(n, d):
    covered = []
    for _ in range(4):
        x, y, new, truth = simulate(n, d)
        model = opgp.fit(x, y)
        covered.append(coverage(model, new, truth))
        assert rmse(model, new, truth) < 1.5 * (y.mean(0) - truth).square().mean().sqrt()
    assert np.mean(covered) > 0.85


def test_signs_units_and_offsets_change_nothing_else():
    x, y, new, _ = simulate(40, 3, p=2)
    y[:15, 0] = torch.nan
    plain = opgp.fit(x, y).predict(new)
    scale, stretch = torch.tensor([-1, 1e3, 1e-8]).double(), torch.tensor([1e6, 1e-5]).double()
    offset = torch.tensor([1.7e9, 0]).double()
    other = opgp.fit(x * stretch + offset, (y + 100) * scale).predict(new * stretch + offset)
    assert_close(other.mean / scale - 100, plain.mean, 1e-5)
    assert_close(other.variance / scale**2, plain.variance, 1e-5)


def test_a_gap_is_filled_from_an_opposite_output():
    x = torch.linspace(0, 10, 60, dtype=torch.float64)
    truth = torch.stack([x.sin(), -3 * x.sin()], 1)
    y = truth + 0.02 * normal(60, 2)
    y[30:, 1] = torch.nan
    model = opgp.fit(x, y)
    assert_close(model.predict(x).mean, truth, 0.1)
    assert "-1.00" in str(model)


def test_it_is_repeatable_and_leaves_its_arguments_alone():
    x, y, new, _ = simulate(30, 2)
    kernel = kernels.Separable(MaternKernel(), opgp.Covariance(2))
    before, state = copy.deepcopy((kernel.state_dict(), y)), torch.get_rng_state()
    first, second = (opgp.fit(x, y, kernel=kernel).predict(new).mean for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close((kernel.state_dict(), y), before, rtol=0, atol=0)


def test_results_convert_to_numpy_until_training_resumes():
    x, y, new, _ = simulate(20, 2)
    model = opgp.fit(x, y, kernel=RBFKernel())
    assert model.predict(new).variance.numpy().shape == (100, 2)
    assert model.predict(new.clone().requires_grad_()).variance.requires_grad
    assert model.process.predict(new).mean.requires_grad
    assert model.train().predict(new).mean.requires_grad


def test_values_that_the_caller_set_are_the_start_and_frozen_ones_stay():
    x, y, _, _ = simulate(30, 2)
    base = MaternKernel()
    base.lengthscale = 7.0
    with pytest.warns(opgp.ConvergenceWarning):
        model = opgp.fit(x, y, kernel=base, max_steps=1)
    assert "DID NOT CONVERGE" in str(model)
    assert_close(model.kernel.base_kernel.lengthscale, [[7.0]], 1e-6)
    base.raw_lengthscale.requires_grad_(False)
    assert_close(opgp.fit(x, y, kernel=base).kernel.base_kernel.lengthscale, [[7.0]], 1e-6)


def test_a_prior_of_the_caller_is_used():
    x, y, _, _ = simulate(30, 2)
    base = MaternKernel(lengthscale_prior=gpytorch.priors.NormalPrior(3.0, 0.001))
    assert_close(opgp.fit(x, y, kernel=base).kernel.base_kernel.lengthscale, [[3.0]], 1e-2)


class UnitSized(Delayed):
    output_scaling = "each"


class AllAlike(Delayed):
    output_scaling = "shared"


def learned(base, **options):
    return kernels.Separable(base, opgp.Covariance(2, **options))


@pytest.mark.parametrize(
    "build",
    [
        lambda: learned(MaternKernel(), rank=1) + learned(RBFKernel(), rank=1),
        lambda: learned(MaternKernel(), diagonal=True),
        lambda: 3.0 * learned(RBFKernel()) * MaternKernel(),
        lambda: ScaleKernel(learned(RBFKernel())),
        lambda: learned(MaternKernel()).warp(torch.nn.Linear(1, 2)),
        lambda: gpytorch.kernels.MultitaskKernel(RBFKernel(), 2),
        lambda: UnitSized(2),
        lambda: AllAlike(2),
    ],
)
def test_given_kernels_are_fitted_in_the_units_of_y(build):
    x = torch.linspace(0, 4, 80, dtype=torch.float64)
    truth = 5e4 + 1e3 * torch.stack([(2 * x).sin(), (2 * x + 1).sin()], 1)
    y = truth + 50 * normal(80, 2)
    model = opgp.fit(x[::2], y[::2], kernel=build())
    assert rmse(model, x, truth) < 60
    assert coverage(model, x, y) > 0.88
    assert "Learned noise" in str(model)


def test_a_fixed_coupling_is_neither_centred_nor_scaled():
    x, y, _, _ = simulate(30, 2)
    coupling = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
    model = opgp.fit(x, y + 3, kernel=kernels.Separable(MaternKernel(), coupling))
    assert_close(model.kernel.blocks(x, x)[0, 0], coupling)
    assert model.predict([1e6]).mean.abs().max() < 1e-20


def test_factored_features_and_a_mean_module_train():
    x = points(300)
    truth = x @ normal(2, 2) + (3 * x[:, :1]).sin()
    mean = gpytorch.means.MultitaskMean(gpytorch.means.LinearMean(2), 2)
    kernel = kernels.Factored(Features(2, False))
    model = opgp.fit(x, truth + 0.05 * normal(300, 2), kernel=kernel, mean=mean)
    assert model.report.solver == "Woodbury"
    assert rmse(model, x, truth) < 0.03


def test_long_format_is_fitted_like_wide():
    x, y, new, truth = simulate(60, 3)
    rows, outputs = (torch.rand(60, 3) < 0.8).nonzero().T
    model = opgp.fit(x[rows], y[rows, outputs], directions=torch.eye(3)[outputs])
    assert rmse(model, new, truth) < 0.26


def test_known_noise_and_excess():
    x, y, _, _ = simulate(150, 2, noise=0.3)
    excess = opgp.fit(x, y, noise=0.04, kernel=MaternKernel()).likelihood.covariance.matrix
    assert_close(excess.diagonal(), [0.05, 0.05], 0.5)
    x, y, _, _ = simulate(25, 2, noise=0)
    assert_close(opgp.fit(x, y, noise=0, excess_noise=False).predict(x).mean, y, 1e-5)


def test_many_points_start_on_a_subset():
    x, y, new, truth = simulate(1100, 2)
    model = opgp.fit(x, y, kernel=RBFKernel())
    assert model.search.rows < len(model.data) == 1100
    assert rmse(model, new, truth) < 0.22


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (np.column_stack([x, np.full(30, 5.0)]), y),
        lambda x, y: (x, np.column_stack([y, np.full(30, 5.0), np.zeros(30)])),
        lambda x, y: (np.tile(x, 2), np.tile(y, (2, 1))),
        lambda x, y: (np.append(x, [3, 4]), np.vstack([y, np.full((2, 2), np.nan)])),
        lambda x, y: (x.astype(np.int16), y.astype(np.int32)),
        lambda x, y: (x.astype(np.int64) * 10**9 + 1_700_000_000 * 10**9, y),
        lambda x, y: (x.tolist(), [[None, b] if i == 7 else [a, b] for i, (a, b) in enumerate(y)]),
        lambda x, y: (x[::-1], np.ma.masked_equal(np.where(y == y[7, 0], -999, y), -999)[::-1]),
        lambda x, y: (torch.tensor(x).float(), torch.tensor(y[:, 0]).float()),
    ],
    ids=[
        *("constant input", "constant outputs", "repeats", "empty rows", "integers"),
        *("Unix nanoseconds", "None in lists", "masked and reversed", "one float32 output"),
    ],
)
def test_data_as_users_hold_it(change):
    x = np.arange(30.0)
    x, y = change(x, np.round(1000 * np.column_stack([np.sin(x / 4), np.cos(x / 5)])))
    model = opgp.fit(x, y)
    law, seen = model.predict(x), ~model.data.y.isnan()
    assert law.mean.dtype == torch.float64
    assert law.variance.isfinite().all()
    assert_close(law.mean[seen], model.data.y[seen], 0.01)
    assert law.mean.abs().max() < 1100


def test_one_point():
    law = opgp.fit([1.0], [[2.0, -300.0]]).predict([1.0, 50.0])
    assert_close(law.mean[0], [2.0, -300.0], 1e-6)
    assert (law.variance[1] > law.variance[0]).all()


def test_single_precision_on_request():
    x, y, new, truth = simulate(50, 2)
    model = opgp.fit(x, y, dtype=torch.float32)
    assert model.predict(new).mean.dtype == torch.float32
    assert rmse(model, new, truth) < 0.26


def waves(x):
    return torch.stack([x.sin(), x.cos() - 2 * x.sin()], 1)


@pytest.mark.parametrize("far", [1, 40])
def test_distant_points_do_not_hide_the_lengthscale(far):
    x = torch.linspace(0, 10, 40, dtype=torch.float64)
    both = torch.cat([x, x[:far] + 1e5])
    assert rmse(opgp.fit(both, waves(both) + 0.1 * normal(40 + far, 2)), x, waves(x)) < 0.07


@pytest.mark.parametrize(
    "build",
    [
        lambda: ScaleKernel(kernels.Separable(RBFKernel(), torch.eye(2))),
        lambda: RBFKernel() + gpytorch.kernels.LinearKernel(),
        lambda: gpytorch.kernels.SpectralMixtureKernel(2),
        lambda: gpytorch.kernels.PeriodicKernel(),
        lambda: gpytorch.kernels.CosineKernel(),
    ],
)
def test_stock_parameters_start_from_the_data(build):
    x = torch.linspace(0, 30, 90, dtype=torch.float64)
    model = opgp.fit(100 * x + 2000, 100 * waves(x) + 10 * normal(90, 2), kernel=build())
    assert rmse(model, 100 * x + 2000, 100 * waves(x)) < 7


def test_complex_outputs_with_a_real_coupling():
    x = torch.linspace(0, 10, 40, dtype=torch.float64)
    truth = (1j * x).exp()[:, None] * torch.tensor([1, 2j])
    model = opgp.fit(x, truth + 0.1 * normal(40, 2, complex=True), kernel=learned(RBFKernel()))
    assert rmse(model, x, truth) < 0.07


def test_inference_mode_and_a_state_loaded_by_hand():
    x, y, new, _ = simulate(20, 2)
    with torch.inference_mode():
        model = opgp.fit(x.clone(), y.clone(), kernel=RBFKernel(), average=False)
    twin = opgp.ExactModel(opgp.Observations(x, y), learned(RBFKernel())).double()
    twin.load_state_dict(model.state_dict())
    assert_close(twin.predict(new).mean, model.predict(new).mean)


def test_outputs_of_different_roughness_get_a_kernel_each():
    x = torch.linspace(0, 10, 120, dtype=torch.float64)
    y = torch.stack([x.sin(), 0.2 * normal(120).cumsum(0)], 1) + 0.02 * normal(120, 2)
    assert isinstance(opgp.fit(x, y).kernel, kernels.OwnKernels)


def test_the_default_dtype_changes_nothing():
    x, y, new, _ = simulate(130, 2, p=2)
    expected = opgp.fit(x, y).predict(new).mean
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(opgp.fit(x, y).predict(new).mean, expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_network_with_batch_statistics():
    layers = torch.nn.Linear(1, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout()
    kernel = opgp.kernels.Separable(MaternKernel(), opgp.Covariance(2)).warp(
        torch.nn.Sequential(*layers)
    )
    x, y, new, truth = simulate(60, 2)
    assert rmse(opgp.fit(x, y, kernel=kernel), new, truth) < 2 * rmse(opgp.fit(x, y), new, truth)
    assert kernel.training


def test_single_precision_claims_no_certainty():
    t = 20 * torch.rand(300, dtype=torch.float64)
    model = opgp.fit(
        t, t.sin() + 1e-3 * torch.randn(300), kernel=MaternKernel(), dtype=torch.float32
    )
    law = model.predict(t[:50])
    assert (law.variance > 0).all() and (law.covariance.diagonal() > 0).all()
    assert ((law.mean - t[:50].sin()).abs() < 4 * law.stddev).all()


def test_far_more_outputs_than_rows_never_need_a_dense_system():
    random = np.random.default_rng(0)
    x = random.uniform(size=(25, 2))
    y = np.sin(x @ random.normal(0, 2, (2, 120))) + 0.1 * random.normal(size=(25, 120))
    model = opgp.fit(x, y)
    assert not any("own" in trial.name for trial in model.search.trials)
    assert model.report.flops < 1e9
