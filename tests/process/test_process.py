import copy
import pickle
import subprocess
import sys

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import opgp
from opgp import GaussianProcess, Observations, kernels
from tests.catalogue import DATA, KERNELS, normal, points, positive, problem, with_gaps
from tests.reference import Dense, assert_close, assert_draws, assert_same_gradients, kron

COMPLEX = pytest.mark.parametrize("complex", [False, True], ids=["real", "complex"])


def assert_predicts(process, dense, tolerance=1e-8):
    x = points(4)
    law, (mean, covariance) = process.predict(x), dense.predict(x)
    assert_close(law.mean, mean, tolerance)
    assert_close(law.covariance, covariance, tolerance)


@COMPLEX
@pytest.mark.parametrize("data", DATA)
def test_conditioning_in_steps_equals_conditioning_at_once(data, complex):
    case = problem("separable", data, complex=complex)
    process, density = case.prior, 0
    for rows in torch.arange(len(case.data)).tensor_split([0, 1, 3, 8]):
        part = case.data.take(rows)
        if len(rows) == 0 or part.observed.any():
            density = density + process.log_prob(part)
            process = process.condition(part)
    assert_close(density, case.dense.log_prob())
    x = points(3)
    assert_close(process.predict(x).covariance, case.dense.predict(x)[1])


@COMPLEX
def test_steps_may_mix_vectors_and_directions(complex):
    kernel, gram = KERNELS["separable"](3, complex)
    x, y, a = points(9), normal(9, 3, complex=complex), normal(9, 3, 3, complex=complex)
    a[:5], y[5:, 1:] = torch.eye(3), torch.nan
    first = Observations(x[:5], y[:5], noise=0.1)
    second = Observations(x[5:], y[5:, 0], directions=a[5:, 0], noise=0.3)
    noise = torch.tensor([0.1] * 5 + [0.3] * 4, dtype=torch.float64)[:, None]
    posterior = GaussianProcess(kernel).condition(first).condition(second)
    assert_predicts(posterior, Dense(gram, x, y, directions=a, noise=noise))


@COMPLEX
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("name", ["separable", "factored"])
def test_a_noise_kernel_is_shared_by_those_who_name_it(name, shared, complex):
    (kernel, gram), (noise, noise_gram) = KERNELS[name](2, complex), KERNELS[name](2, complex)
    x, y = points(6)[[0, 1, 2, 3, 4, 5, 0, 1]], normal(8, 2, complex=complex)
    first = Observations(x[:5], y[:5], noise=0.1, noise_kernel=noise)
    second = Observations(
        x[5:], y[5:], noise=0.1, noise_kernel=noise if shared else copy.deepcopy(noise)
    )
    apart = torch.block_diag(noise_gram(x[:5], x[:5]), noise_gram(x[5:], x[5:]))
    dense = Dense(gram, x, y, noise=0.1, noise_gram=noise_gram(x, x) if shared else apart)
    prior = GaussianProcess(kernel)
    posterior = prior.condition(first).condition(second)
    assert_predicts(posterior, dense)
    assert_close(prior.log_prob(first) + prior.condition(first).log_prob(second), dense.log_prob())
    new = points(12)
    assert_draws(posterior.sample(new, 20_000), *dense.predict(new))


def test_a_direction_is_conjugated():
    kernel = kernels.Factored(lambda x: torch.ones(len(x), 1, 1))
    data = Observations([0.0], [-1j], directions=[[1j]])
    assert_close(GaussianProcess(kernel, complex=True).condition(data).predict([0.0]).mean, [[1.0]])


def test_complex_data_under_a_real_kernel():
    kernel, gram = KERNELS["separable"](3, False)
    x, y = points(40), with_gaps(normal(40, 3, complex=True))
    prior, data = GaussianProcess(kernel, complex=True), Observations(x, y, noise=0.2)
    dense = Dense(gram, x, y, noise=0.2, complex=True)
    for solver in (opgp.solvers.Dense(), opgp.solvers.Eigen()):
        density = prior.log_prob(data, solver=solver)
        assert_close(density, dense.log_prob())
        assert_same_gradients(density, dense.log_prob(), list(kernel.parameters()))
        assert_predicts(prior.condition(data, solver=solver), dense)


@COMPLEX
@pytest.mark.parametrize("m", [2, 14], ids=["by a root", "by an update"])
@pytest.mark.parametrize(
    ("kernel", "data"),
    [*(("separable", data) for data in DATA), *((kernel, "gaps") for kernel in KERNELS)],
)
def test_draws_carry_the_whole_covariance(kernel, data, m, complex):
    case, x = problem(kernel, data, n=8, complex=complex), points(m)
    with torch.no_grad():
        assert_draws(case.prior.condition(case.data).sample(x, 8000), *case.dense.predict(x))


def test_prior_draws_above_800_rows_have_the_stated_variance():
    kernel, gram = KERNELS["separable"](3, False)
    kernel.base_kernel.lengthscale, x = 0.02, points(267)
    draws = GaussianProcess(kernel).sample(x, 200).detach().flatten(1)
    whitened = torch.linalg.solve_triangular(
        torch.linalg.cholesky(gram(x, x)), draws.T, upper=False
    )
    assert abs(whitened.square().mean() - 1) < 0.02


def test_draws_are_seeded_and_differentiable():
    case, x = problem("separable", "gaps"), points(30).requires_grad_()
    posterior = case.prior.condition(case.data)

    def total(at):
        return posterior.sample(at, 2, generator=torch.Generator().manual_seed(1)).sum()

    (gradient,), step = torch.autograd.grad(total(x), x), 1e-6 * normal(30, 2)
    assert_close((gradient * step).sum(), (total(x + step) - total(x - step)) / 2, 1e-4)


@COMPLEX
def test_noisy_predictions_along_directions(complex):
    case, x = problem("separable", "gaps", complex=complex), points(4)
    a, known = normal(4, 2, 3, complex=complex), torch.rand(4, 2, dtype=torch.float64)
    law = case.prior.condition(case.data).predict(x, noisy=True, noise=known, directions=a)
    mean, covariance = case.dense.predict(x)
    noise = kron(torch.eye(4, dtype=torch.float64), case.data.sources[0].module.matrix)
    read = torch.block_diag(*a.conj())
    expected = read @ (covariance.view(12, 12) + noise) @ read.mH + known.flatten().diag()
    assert_close(law.mean.flatten(), read @ mean.flatten())
    assert_close(law.covariance.view(8, 8), expected)
    assert_close(law.variance.flatten(), expected.diagonal().real)
    assert_close(law.point_covariance[1], expected[2:4, 2:4])
    assert_draws(law.sample(20_000), law.mean, expected)


@COMPLEX
def test_distribution_and_interval_agree_with_the_moments(complex):
    case, x = problem("coregionalization", "complete", complex=complex), points(4)
    law, (mean, covariance) = case.prior.condition(case.data).predict(x), case.dense.predict(x)
    value = law.sample()[0].detach()
    expected = Dense(lambda *_: covariance.view(12, 12), x, value - mean).log_prob()
    real = torch.view_as_real(value).flatten(1) if complex else value
    assert_close(law.distribution.log_prob(real), expected)
    draws, (lower, upper) = law.sample(20_000), law.interval(0.9)
    for part in (torch.real, torch.imag) if complex else (torch.real,):
        inside = (part(lower) < part(draws)) & (part(draws) < part(upper))
        assert abs(inside.double().mean() - 0.9) < 0.01


def test_nothing_goes_stale_and_a_prediction_is_a_snapshot():
    kernel, gram = KERNELS["separable"](2, False)
    x, y, new = points(10), normal(10, 2), points(3)
    posterior = GaussianProcess(kernel).condition(Observations(x, y, noise=0.1))
    earlier, expected = posterior.predict(new), Dense(gram, x, y, noise=0.1).predict(new)[1]
    kernel.base_kernel.lengthscale = 0.05
    assert_predicts(posterior, Dense(gram, x, y, noise=0.1))
    assert_close(earlier.covariance, expected)
    kernel.base_kernel.nu = 0.5  # not a parameter
    assert_close(
        posterior.predict(new).mean,
        GaussianProcess(kernel).condition(posterior.data).predict(new).mean,
    )


def test_a_posterior_is_factored_once_and_serves_many_backward_passes():
    case = problem("separable", "gaps")
    posterior = case.prior.condition(case.data)
    factorization = posterior.conditioning().inverse.factorization
    for _ in range(2):
        posterior.predict(points(2)).variance.sum().backward()
    assert posterior.conditioning().inverse.factorization is factorization


def test_observations_are_copies():
    x, y = np.linspace(0, 1, 5), np.ones(5)
    data = Observations(x, y)
    x[0] = y[0] = 7
    assert (data.x[0], data.y[0]) == (0, 1)


@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize("base", [MaternKernel, RBFKernel])
@pytest.mark.parametrize("n", [12, 150])
def test_zero_noise_interpolates(base, n, gaps):
    x = torch.linspace(0, 5, n, dtype=torch.float64)
    y = with_gaps(torch.stack([x.sin(), x.cos(), (x / 2).sin()], 1), gaps)
    prior = GaussianProcess(kernels.Separable(base(), positive(3)))
    law, seen = prior.condition(Observations(x, y, noise=0)).predict(x), ~y.isnan()
    assert_close(law.mean[seen], y[seen], 1e-5)
    assert law.variance.min() >= 0
    assert law.variance[seen].max() < 1e-8


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_repeated_inputs_in_single_precision(scale):
    x = torch.linspace(0, 1, 30).repeat(3)
    y = scale * torch.stack([(4 * x).sin(), x], 1)
    kernel = kernels.Separable(RBFKernel(), scale**2 * torch.eye(2))
    posterior = GaussianProcess(kernel).condition(Observations(x, y, noise=1e-8 * scale**2))
    law = posterior.predict(x)
    assert law.mean.dtype == torch.float32
    assert law.variance.min() >= 0
    assert_close(law.mean, y, 0.02)
    assert 0 < posterior.report.jitter <= 1e-4
    assert "jitter" in str(posterior.report)


def test_woodbury_stays_accurate_at_low_noise():
    kernel, _ = KERNELS["factored"](2, False)
    x, new, weights = points(2000), points(5), normal(5)
    data = Observations(x, (weights @ kernel.v(x)).detach(), noise=1e-10)
    posterior = GaussianProcess(kernel).condition(data)
    assert posterior.report.solver == "Woodbury"
    assert_close(posterior.predict(new).mean, weights @ kernel.v(new))


def test_variances_need_memory_linear_in_the_points():
    case = problem("separable", "gaps")
    with torch.no_grad():
        x = points(400_000)  # a joint covariance would take 11 TB
        law = case.prior.condition(case.data).predict(x)
        assert_close(
            law.variance[-2:].flatten(), case.dense.predict(x[-2:])[1].view(6, 6).diagonal()
        )
        with pytest.raises(MemoryError, match="variance"):
            _ = law.covariance


def test_no_points_to_predict():
    case = problem("separable", "complete")
    law = case.prior.condition(case.data).predict(points(0))
    assert law.mean.shape == law.variance.shape == (0, 3)
    assert law.sample(2).shape == (2, 0, 3)


def test_pickle_and_deepcopy_with_priors():
    base = MaternKernel(lengthscale_prior=gpytorch.priors.GammaPrior(2.0, 3.0))
    prior = GaussianProcess(kernels.Separable(base, opgp.Covariance(2)), mean=[1.0, 2.0])
    posterior, x = prior.condition(Observations(points(6), normal(6, 2), noise=0.1)), points(2)
    expected = posterior.predict(x).mean
    for twin in (copy.deepcopy(posterior), pickle.loads(pickle.dumps(posterior))):
        assert_close(twin.predict(x).mean, expected)


SCRIPT = """
import sys, torch
if sys.argv[1] == "botorch":
    import botorch
    torch.set_default_dtype(torch.float64)
from tests.catalogue import problem
from tests.solvers.test_exactness import check
for kernel, data in [("separable", "gaps"), ("coregionalization", "complete")]:
    torch.manual_seed(0)
    check(problem(kernel, data, n=270), None, gradients=False)
assert ("botorch" in sys.modules) == (sys.argv[1] == "botorch")
"""


@pytest.mark.parametrize("mode", ["botorch", "plain"])
def test_results_do_not_depend_on_botorch_or_the_default_dtype(mode, request):
    done = subprocess.run([sys.executable, "-c", SCRIPT, mode], cwd=request.config.rootpath)
    assert done.returncode == 0


@pytest.mark.parametrize(
    "solver", [None, opgp.solvers.Inducing(5), opgp.solvers.Iterative(tolerance=1e-12)], ids=str
)
@pytest.mark.parametrize("form", ["plain", "complex", "log", "directions"])
def test_a_batch_is_its_parts(form, solver):
    kernel, y = KERNELS["coregionalization"](2, form == "complex")[0], normal(9, 2).exp()
    model = opgp.ExactModel(
        opgp.Observations(points(9), y),
        kernel,
        transform="log" if form == "log" else None,
        solver=solver,
    )
    x, options = points(24).view(2, 3, 4, 2), {"noise": torch.rand(2, 3, 4, 2).double()}
    if form == "directions":
        options["directions"] = normal(2, 3, 4, 2, 2)
    with torch.no_grad():
        whole, part = (
            model.predict(x, **options),
            model.predict(x[1, 2], **{k: v[1, 2] for k, v in options.items()}),
        )
    for name in "mean", "median", "variance", "point_covariance", "covariance":
        assert_close(getattr(whole, name)[1, 2], getattr(part, name), 1e-7)
    if form != "log":
        assert_close(
            whole.distribution.covariance_matrix[1, 2], part.distribution.covariance_matrix, 1e-7
        )
        draws = whole.sample(4000)
        assert_draws(draws[:, 1, 2], part.mean, part.covariance)
    assert model.predict(x[:0]).covariance.shape == (0, 3, 4, 2, 4, 2)
    assert model.predict(x[:, :, :0]).sample(5).shape == (5, 2, 3, 0, 2)
