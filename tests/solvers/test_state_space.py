"""Series, against the dense reference."""

import pytest
import torch
from gpytorch.kernels import ConstantKernel, LCMKernel, MaternKernel, RBFKernel, ScaleKernel

import opgp
from opgp import kernels, solvers
from opgp.linalg import markov, state_space
from tests import catalogue
from tests.catalogue import DATA, KERNELS, added, normal, points, problem, separable, with_gaps
from tests.reference import assert_close, assert_draws
from tests.solvers.test_exactness import COMPLEX, check

CHAIN = solvers.StateSpace()
SERIES = {
    **{f"Matérn {nu}": lambda d, c, nu=nu: separable(d, c, nu) for nu in (0.5, 1.5, 2.5)},
    "three terms": lambda d, c: added(*(separable(d, c, nu) for nu in (0.5, 1.5, 2.5))),
    **{name: KERNELS[name] for name in ("fixed", "rank one", "low-rank mixing")},
    **{name: KERNELS[name] for name in ("seasonal", "separable + factored")},
}


@pytest.fixture(autouse=True)
def one_column(monkeypatch):
    monkeypatch.setattr(catalogue, "P", 1)
    monkeypatch.setattr(catalogue, "KERNELS", SERIES)


@COMPLEX
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("kernel", SERIES)
def test_it_matches_the_reference(kernel, data, complex):
    steps = check(problem(kernel, data, n=13, complex=complex), CHAIN)
    assert steps.startswith("Woodbury + state space" if "factored" in kernel else "state space")


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("kernel", ["Matérn 0.5", "Matérn 1.5", "three terms"])
@pytest.mark.parametrize("data", ["complete", "known variances"])
def test_several_stretches_and_gradients_in_the_inputs(kernel, data, d, monkeypatch):
    monkeypatch.setattr(state_space, "SEGMENT", 1)
    monkeypatch.setattr(markov, "SEGMENT", 300)
    check(problem(kernel, data, n=530, d=d, complex=d > 1, inputs=True), CHAIN)


@COMPLEX
@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
@pytest.mark.parametrize(("data", "n"), [("complete", 300), ("replicates with gaps", 20)])
def test_drifting_seasons_with_gradients_in_the_inputs(data, n, nu, complex, monkeypatch):
    monkeypatch.setattr(state_space, "SEGMENT", 1)
    monkeypatch.setitem(SERIES, "drift", lambda d, c: catalogue.seasonal(d, c, nu))
    check(problem("drift", data, n=n, d=2, complex=complex, inputs=data == "complete"), CHAIN)


@COMPLEX
def test_a_season_with_its_own_coupling_under_a_low_rank_update(complex, monkeypatch):
    parts = catalogue.factored, catalogue.seasonal, separable
    monkeypatch.setitem(SERIES, "all", lambda d, c: added(*(part(d, c) for part in parts)))
    steps = check(problem("all", "gaps", d=2, complex=complex, inputs=True), CHAIN)
    assert steps == "Woodbury + state space"


@pytest.mark.parametrize("n", [1, 2, 3])
def test_the_shortest_series(n):
    check(problem("three terms", "complete", n=n), CHAIN)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
@pytest.mark.parametrize("noise", [1e-1, 1e-7])
@pytest.mark.parametrize("gaps", [0, 0.3])
def test_unsorted_repeated_and_nearly_equal_times(nu, noise, gaps):
    t = points(40)
    t = torch.cat([t, t[:5], t[5:10] + 1e-13, t[10:15] + 1e-7, 1e4 + t[:3]])
    kernel, gram = separable(2, True, nu)
    y = opgp.GaussianProcess(kernel).sample(t)[0].detach() + noise**0.5 * normal(len(t), 2)
    y, new = with_gaps(y, gaps), torch.cat([t[:2], points(3), points(1) - 5, points(1) + 1e6])
    dense = catalogue.Dense(gram, t, y, noise=noise)
    data, prior = opgp.Observations(t, y, noise=noise), opgp.GaussianProcess(kernel)
    assert_close(prior.log_prob(data, solver=CHAIN), dense.log_prob(), 1e-7)
    law, (mean, covariance) = prior.condition(data, solver=CHAIN).predict(new), dense.predict(new)
    assert_close(law.mean, mean, 1e-7)
    expected = covariance.reshape(14, 14).diagonal().real
    assert_close(law.variance.flatten() / expected, torch.ones(14), 1e-5)


def test_without_noise_it_interpolates():
    t = torch.linspace(0, 30, 50).double()[:, None]
    (kernel, gram), y = separable(2, False, 1.5), normal(50, 2)
    posterior = opgp.GaussianProcess(kernel).condition(opgp.Observations(t, y), solver=CHAIN)
    assert_close(posterior.predict(t).mean, y)
    assert_close(posterior.predict(t + 0.1).mean, catalogue.Dense(gram, t, y).predict(t + 0.1)[0])


@COMPLEX
@pytest.mark.parametrize("kernel", ["three terms", "seasonal", "separable + factored"])
def test_draws(kernel, complex):
    case, x = problem(kernel, "gaps", n=15, d=2, complex=complex), points(4)[[0, 1, 2, 3, 0]]
    with torch.no_grad():
        posterior = case.prior.condition(case.data, solver=CHAIN)
        assert_draws(posterior.sample(x, 20_000), *case.dense.predict(x))
        long = torch.cat([x, points(1100)])
        assert_draws(
            case.prior.sample(long, 2000)[:, :5], case.dense.mean(x), case.dense.gram(x, x)
        )


@pytest.mark.parametrize(
    "make",
    [
        lambda: LCMKernel([MaternKernel(0.5), MaternKernel(2.5)], 2),
        lambda: kernels.OrthogonalMixing([MaternKernel(1.5), MaternKernel(0.5)], 2),
        lambda: kernels.Separable(kernels.Trend() + kernels.Season(0.3), opgp.Covariance(2)),
        lambda: separable(2, False)[0] * (kernels.Trend() * kernels.Lines([3.0, 20.0])),
        lambda: 3 * separable(3, True)[0].congruence(normal(3, 2)),
        lambda: kernels.Separable(
            ScaleKernel(MaternKernel(0.5) + ConstantKernel()) + MaternKernel(), opgp.Covariance(2)
        ),
    ],
)
def test_kernels_are_recognised_with_noise_kernels_too(make):
    prior, noise = opgp.GaussianProcess(make().double()), separable(2, False, 0.5)[0]
    data, x = opgp.Observations(points(20), normal(20, 2), noise=0.1, noise_kernel=noise), points(3)
    laws = [prior.condition(data, solver=solver) for solver in (CHAIN, solvers.Dense())]
    for options in {}, {"noisy": True}, {"directions": [[1, -2]] * 3}:
        assert_close(*(law.predict(x, **options).variance for law in laws))
    assert_close(prior.log_prob(data, solver=CHAIN), prior.log_prob(data, solver=solvers.Dense()))


def test_it_is_chosen_when_cheaper_and_refused_when_wrong():
    def report(n, kernel, **options):
        data = opgp.Observations(points(n), normal(n), noise=0.1)
        return opgp.GaussianProcess(kernel).condition(data, **options).report.solver

    assert report(3000, MaternKernel()) == "state space"
    assert "state" not in report(50, MaternKernel()) + report(1500, RBFKernel())
    seasonal = kernels.Trend() + kernels.Season(0.1) * MaternKernel(0.5) + MaternKernel(1.5)
    assert report(3000, seasonal) == "state space"
    assert "state" not in report(400, seasonal)
    with pytest.raises(ValueError, match="Matérn"):
        report(5, RBFKernel(), solver=CHAIN)


def test_a_long_seasonal_series_is_forecast():
    t = torch.arange(6200, dtype=torch.float64)
    truth = t / 1000 + (t * 2 * torch.pi / 24).sin().exp()
    season = ScaleKernel(kernels.Season(harmonics=3) * MaternKernel(0.5))
    kernel = ScaleKernel(kernels.Trend()) + season + MaternKernel(0.5)
    model = opgp.fit(1.7e9 + 3600 * t[:6000], truth[:6000] + 0.3 * normal(6000), kernel=kernel)
    law = model.predict(1.7e9 + 3600 * t[6000:])
    assert model.report.solver == "state space"
    assert (law.mean - truth[6000:]).square().mean().sqrt() < 0.06
    assert ((law.mean - truth[6000:]).abs() < 4 * law.stddev).all()


def test_fit_on_a_long_series():
    t = 1.7e9 + 60 * torch.arange(30_000, dtype=torch.float64)
    truth = torch.stack([(t / 5000).sin(), 50 * (t / 5000 + 1).sin()], 1)
    model = opgp.fit(t, truth + normal(30_000, 2) * torch.tensor([0.3, 10]))
    law, held = model.predict(t), model.loo()
    assert model.report.solver.startswith("state space")
    assert 0.7 < ((law.mean - truth) / law.stddev).std() < 1.2
    assert 0.97 < ((held.mean - model.data.y) / held.stddev).std() < 1.03
    assert law.sample(2).shape == (2, 30_000, 2)
