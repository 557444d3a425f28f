"""A network is stopped on held-out rows, and a small module is trained to convergence."""

import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from torch import nn

import opgp
from opgp import kernels, solvers
from opgp.fitting import ConvergenceWarning, stopping

pytestmark = pytest.mark.filterwarnings("error::opgp.fitting.ConvergenceWarning")


def network(p, width):
    torch.manual_seed(0)
    layers = nn.Linear(p, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, width)
    return nn.Sequential(*layers).double()


def separable(d=1, **options):
    return kernels.Separable(MaternKernel(), opgp.Covariance(d, **options))


def smooth(x):
    return torch.stack([(2 * x[:, 0]).sin() + x[:, 1] / 2, x[:, 0] * x[:, 1]], 1)


def sample(n=90, p=3, f=smooth, noise=0.2):
    generator = torch.Generator().manual_seed(1)
    x = 3 * torch.rand(n + 400, p, generator=generator, dtype=torch.float64) - 1.5
    y = f(x) + noise * torch.randn(f(x).shape, generator=generator, dtype=f(x).dtype)
    return x[:n], y[:n], x[n:], y[n:]


def scores(model, x, y):
    """The RMSE, and the coverage of 95% intervals."""
    law = model.predict(x, noisy=True)
    errors = (law.mean - y).abs()
    covered = errors < (1.73 if y.is_complex() else 1.96) * law.variance.sqrt()
    return errors.square().mean().sqrt().item(), covered.double().mean().item()


PLACES = {
    "warp": lambda: {"kernel": separable(2).warp(network(3, 2))},
    "factors": lambda: {
        "kernel": kernels.Factored(nn.Sequential(network(3, 24), nn.Unflatten(1, (12, 2))))
    },
    "mean": lambda: {"kernel": separable(2), "mean": network(3, 2)},
    "mean of the default kernel": lambda: {"mean": network(3, 2)},
}


@pytest.mark.parametrize("place", PLACES)
def test_error_bars_hold_and_errors_are_near_those_without_a_network(place):
    x, y, *test = sample()
    y[:15, 0] = torch.nan
    model = opgp.fit(x, y, **PLACES[place]())
    error, coverage = scores(model, *test)
    assert coverage > 0.88
    assert error < 1.25 * scores(opgp.fit(x, y, kernel=MaternKernel(ard_num_dims=3)), *test)[0]
    assert model.search.converged and model.search.held_out == 25
    assert "best predicted 25 held-out rows" in str(model.search)
    assert len(model.process.data) == 90


@pytest.mark.parametrize(
    "options",
    [
        {"average": False},
        {"solver": solvers.Inducing(60)},
        {"solver": solvers.Iterative()},
        {"noise": 0.01, "average": False},
    ],
    ids=["alone", "inducing", "iterative", "known noise"],
)
def test_the_network_has_honest_error_bars_by_itself(options):
    x, y, *test = sample()
    model = opgp.fit(x, y, **PLACES["warp"](), **options)
    error, coverage = scores(model, *test)
    assert coverage > 0.88 and error < 0.5
    assert model.average is None and model.search.network_share == 1


def test_complex_data():
    x, y, *test = sample(f=lambda x: (2j * x[:, :1]).exp())
    model = opgp.fit(x, y, kernel=separable(complex=True).warp(network(3, 2)))
    error, coverage = scores(model, *test)
    assert coverage > 0.88 and error < 0.27


def test_a_long_table_holds_out_whole_points():
    x, y, *test = sample()
    directions = torch.eye(2).repeat(90, 1)
    x = x.repeat_interleave(2, 0)
    model = opgp.fit(x, y.flatten(), directions=directions, **PLACES["warp"]())
    assert model.search.held_out == 50 and scores(model, *test)[1] > 0.88


def test_a_network_that_helps_still_does():
    x, y, *test = sample(150, 1, lambda x: (30 * x).tanh(), 0.05)
    model = opgp.fit(x, y, kernel=separable().warp(network(1, 2)))
    assert model.search.network_share > 0.5
    assert scores(model, *test)[0] < 0.9 * scores(opgp.fit(x, y, kernel=separable()), *test)[0]


def test_the_fit_repeats_saves_and_leaves_the_weights_trainable_as_they_were(tmp_path):
    x, y, new, _ = sample(45)
    kernel = PLACES["warp"]()["kernel"]
    given = kernel.function[0].requires_grad_(False).weight.clone()
    state = torch.get_rng_state()
    first, second = (opgp.fit(x, y, kernel=kernel) for _ in range(2))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first.predict(new).variance, second.predict(new).variance)
    trained = first.kernel.function
    assert [w.requires_grad for w in trained.parameters()] == 2 * [False] + 4 * [True]
    assert torch.equal(trained[0].weight, given)
    assert not torch.equal(trained[2].weight, kernel.function[2].weight)
    first.save(tmp_path / "model")
    loaded = opgp.load(tmp_path / "model")
    assert loaded.search == first.search


def test_outliers_cost_one_more_training_and_varying_noise_none(monkeypatch):
    runs, descend = [], stopping._descend
    monkeypatch.setattr(stopping, "_descend", lambda *a: runs.append(1) or descend(*a))
    x, truth, *_ = sample(120, 1, lambda x: (2 * x).sin(), 0)
    noise = torch.randn(120, 1, generator=torch.Generator().manual_seed(0))
    kernel = separable().warp(network(1, 2))
    model = opgp.fit(x, truth + 0.05 * (1.2 * x).exp() * noise, kernel=kernel)
    assert len(runs) == 1 and "varying noise" in model.search.chosen
    y = truth + 0.1 * noise
    slips = x[:, 0].argsort()[5::22].sort().values
    y[slips] += 8
    model = opgp.fit(x, y, kernel=kernel)
    assert len(runs) == 3 and torch.equal(model.outliers.nonzero()[:, 0], slips)
    assert (model.predict(x).mean - truth).std() < 0.06


def test_a_small_module_is_trained_to_convergence():
    x, y, *_ = sample(40, 2, lambda x: (x[:, :1] + 2 * x[:, 1:]).sin(), 0.02)
    torch.manual_seed(0)
    model = opgp.fit(x, y, kernel=separable().warp(nn.Linear(2, 2, bias=False).double()))
    assert model.search.held_out == 0
    direction = torch.linalg.svd(model.kernel.function.weight).Vh[0]
    assert (direction[1] / direction[0]).item() == pytest.approx(2, abs=0.05)


def test_running_out_of_steps_warns():
    x, y, *_ = sample()
    with pytest.warns(ConvergenceWarning):
        opgp.fit(x, y, **PLACES["warp"](), max_steps=30)


def test_a_product_takes_a_factor_once_and_a_sum_in_each_term():
    scaled = kernels.Separable(ScaleKernel(MaternKernel()), opgp.Covariance(2))
    fixed = kernels.Separable(ScaleKernel(MaternKernel()), torch.eye(2))
    kernel = scaled + fixed + kernels.Separable(MaternKernel(), kernels.Isotropic(2))
    before = kernel.blocks([0.0], [0.0])
    with torch.no_grad():
        stopping._scale(kernel, torch.tensor([3.0, 3.0]))
    assert torch.allclose(kernel.blocks([0.0], [0.0]), 3 * before)
