"""The library on CUDA against itself on the host. Without a GPU the device is a stand-in."""

import copy
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition.logei import qLogExpectedImprovement
from botorch.acquisition.objective import LinearMCObjective
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from matplotlib import pyplot

import opgp
from opgp import GaussianProcess, Observations, dilation, kernels, plot, quantum, sklearn, stats
from opgp.botorch import Model
from opgp.kernels.start import start_periods
from opgp.solvers import Inducing, Iterative, StateSpace
from opgp.testing import check_kernel
from tests import catalogue
from tests.averaged import averaged
from tests.catalogue import DATA, KERNELS, points, problem
from tests.kernels.test_catalogue import CATALOGUE, Faulty
from tests.kernels.test_radial import DISTANCES, PROFILES
from tests.reference import assert_close
from tests.searched import SEARCHED
from tests.solvers.test_exactness import every_solver
from tests.standin import default_device

pytestmark = pytest.mark.usefixtures("cuda")

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.random((16, 2)), RANDOM.random((3, 2))
Y = np.sin(3 * X + X[:, ::-1]) + 0.1 * RANDOM.normal(size=X.shape)
GAPS = np.where(np.arange(32).reshape(16, 2) % 7 == 3, np.nan, Y)
MEMBERS = RANDOM.normal(size=(3, 6, 2))
MATRICES = 0.1 * RANDOM.normal(size=(4, 2, 2))
COUPLING = [[2.0, 0.5], [0.5, 1.0]]


@pytest.mark.parametrize("complex", [False, True])
@pytest.mark.parametrize(
    ("kernel", "data"),
    [*(("separable", data) for data in DATA), *((kernel, "few gaps") for kernel in KERNELS)],
)
def test_every_solver_on_cuda(kernel, data, complex):
    case, x = problem(kernel, data, n=40, complex=complex), points(30)
    mean, covariance = case.dense.predict(x)
    expected = torch.autograd.grad(case.dense.log_prob(), list(case.prior.parameters()))
    for solver in every_solver(case):
        posterior = copy.deepcopy(case.prior.given(case.data, solver=solver)).cuda()
        prior = GaussianProcess(posterior.kernel, mean=posterior.mean, complex=complex)
        gradient = torch.autograd.grad(
            prior.log_prob(posterior.data, solver=solver), list(prior.parameters())
        )
        for actual, wanted in zip(gradient, expected, strict=True):
            torch.testing.assert_close(actual.cpu(), wanted)
        law = posterior.predict(x)
        assert_close(law.mean.cpu(), mean)
        assert_close(law.covariance.cpu(), covariance)
        assert law.sample(2).is_cuda


@pytest.mark.parametrize("kernel", ["separable", "coregionalization", "rank one"])
@pytest.mark.parametrize("solver", [StateSpace(), Iterative(tolerance=1e-9), Inducing(40)], ids=str)
def test_the_solvers_for_scale_on_cuda(kernel, solver, monkeypatch):
    monkeypatch.setattr(catalogue, "P", 1)
    case, x = problem(kernel, "gaps", n=40, complex=True), points(5)
    law = copy.deepcopy(case.prior.given(case.data, solver=solver)).cuda().predict(x)
    mean, covariance = case.dense.predict(x)
    assert_close(law.mean.cpu(), mean, 1e-5)
    assert_close(law.covariance.cpu(), covariance, 1e-5)


class Way(NamedTuple):
    """How a user gets onto the device. Lesser arguments are always lists or arrays."""

    moves_modules: bool = False
    moves_data: bool = False
    is_default: bool = False

    @property
    def device(self):
        return "cuda" if any(self) else "cpu"

    def module(self, module):
        return module.double().cuda() if self.moves_modules else module.double()

    def data(self, array):
        return torch.from_numpy(array).cuda() if self.moves_data else array

    def context(self):
        return default_device("cuda" if self.is_default else None)


HOST = Way()
WAYS = {
    "tensors": Way(moves_modules=True, moves_data=True),
    "arrays": Way(moves_modules=True),
    "default device": Way(is_default=True),
}


def assert_same_on_cuda(found, expected, tolerance=1e-7):
    for actual, wanted in zip(found, expected, strict=True):
        if isinstance(actual, torch.Tensor):
            assert actual.is_cuda
            actual = actual.cpu()
        assert_close(actual, wanted, tolerance)


def seeded():
    """A generator on the host gives the same draws on every device."""
    return torch.Generator().manual_seed(1)


def drawn(values):
    """For random values that also depend on the signs of eigenvectors, which devices choose."""
    return values.isfinite().double()


def moments(law):
    return law.mean, law.variance


def separable():
    return kernels.Separable(MaternKernel(), opgp.Covariance(2))


# Every kernel


def on_curves(coupling):
    return kernels.Separable(RBFKernel(), coupling(kernels.Grid([0, 1, 3])))


def on_basis(grid):
    return kernels.Integral(kernels.Basis(lambda t: torch.stack([t, t**2], 1), grid), RBFKernel())


def radial(distance, profile):
    build, sample = DISTANCES[distance]
    return lambda: kernels.Radial(build(), PROFILES[profile]()), sample


EVERY_KERNEL = {
    **{name: (build, lambda: X[:5]) for name, build in CATALOGUE.items()},
    **{name: radial(name, "Gaussian") for name in DISTANCES},
    **{f"profile {name}": radial("Hilbert", name) for name in PROFILES},
    "distance": (
        lambda: ScaleKernel(kernels.DistanceKernel(kernels.distances.Hilbert())),
        lambda: X[:5],
    ),
    "multiplication": (
        lambda: on_curves(lambda grid: kernels.Multiplication(grid, [1, 2, 3])),
        lambda: X[:5],
    ),
    "basis": (lambda: on_curves(on_basis), lambda: X[:5]),
    "lines": (lambda: kernels.Lines([[1.0, 2.0]]), lambda: X[:5]),
    "lattice": (lambda: kernels.Lattice(range(3), [[0, 1], [1, 2]]), lambda: X[:5]),
    "resolvent": (lambda: kernels.Resolvent(0.5 * np.eye(2)), lambda: MATRICES),
    "Szegő": (lambda: kernels.Szego(0.5 * np.eye(2)), lambda: MATRICES),
    "Kraus": (lambda: kernels.CompletelyPositive(1j * MATRICES), lambda: MATRICES),
}


def uses_of(kernel, x):
    prior = GaussianProcess(kernel)
    law = prior.predict(x)
    y = np.cos(np.arange(law.mean.numel())).reshape(law.mean.shape)
    data = Observations(prior.kernel.encode(x), y, noise=0.1)
    density = prior.log_prob(data)
    leaves = [parameter for parameter in prior.parameters() if parameter.requires_grad]
    slopes = torch.autograd.grad(density, leaves, materialize_grads=True) if leaves else ()
    together = torch.cat([value.flatten() for value in (density, *slopes)])
    return law.covariance, together, *moments(prior.condition(data).predict(x))


@pytest.mark.parametrize("way", ["arrays", "default device"])
@pytest.mark.parametrize("name", EVERY_KERNEL)
def test_every_kernel_takes_points_from_the_host(name, way):
    (build, sample), way = EVERY_KERNEL[name], WAYS[way]
    x = sample()
    with way.context():
        kernel = way.module(build())
        found = uses_of(kernel, x)
    assert_same_on_cuda(found, uses_of(copy.deepcopy(kernel).cpu(), x), 1e-6)


@pytest.mark.filterwarnings("ignore::opgp.ConvergenceWarning")
@pytest.mark.parametrize("name", [name for name in EVERY_KERNEL if "profile" not in name])
def test_every_kernel_starts_a_fit_on_cuda(name):
    build, sample = EVERY_KERNEL[name]
    prior = GaussianProcess(build().double())
    x = prior.kernel.encode(sample())
    y = prior.sample(x)[0].detach()
    model = opgp.fit(x.cuda(), y.cuda(), kernel=prior.kernel, noise=0.01, max_steps=1)
    found = moments(model.predict(x))
    assert_same_on_cuda(found, moments(model.cpu().predict(x)), 1e-6)


# Every feature. Each is a generator of results, which must be those that it gives on the host.

FEATURES = []


def feature(tolerance=1e-7, ways=WAYS):
    def register(function):
        for way in ways:
            name = f"{function.__name__}-{way}"
            FEATURES.append(pytest.param(function, WAYS[way], tolerance, id=name))
        return function

    return register


WITHOUT_MODULES = "tensors", "default device"


@feature()
def priors(way):
    prior, new = way.module(GaussianProcess(separable(), mean=[1.0, 2.0])), way.data(NEW)
    yield from moments(prior.predict(new, noise=[0.1, 0.2], noise_covariance=COUPLING))
    yield from moments(prior.predict(new, directions=Y[:3], noise=0.1))
    yield prior.sample(new, 2, generator=seeded())
    yield prior.kernel.blocks(new, X)
    yield prior.log_prob(Observations(way.data(X), GAPS, noise=np.full(Y.shape, 0.1)))
    yield prior.log_prob(Observations(way.data(X), Y[:, 0], directions=Y, noise=0.1))
    yield prior(new).log_prob(prior.predict(new).mean)


@feature()
def kernels_built_from_lists(way):
    base, kernel, new = way.module(RBFKernel()), way.module(separable()), way.data(NEW)
    for built in [
        base,
        kernel.congruence([[1.0, 2.0, 0.0], [0.0, 1.0, 3.0]]),
        2.0 * kernel + kernel * base,
        kernels.Separable(base, COUPLING),
        kernels.Separable(base, kernels.Integral(kernels.Grid([0, 1, 3]), base)),
        kernels.Separable(base, kernels.Multiplication(kernels.Grid([0, 1, 3]), [1, 2, 3])),
        kernels.Views(base, [[0, 1], [1, -1]], group=[[0, 1], [1, 0]]),
        kernels.Views(base, [[0, 1], [1, -1]], group=way.data(np.array([[0, 1], [1, 0]]))),
        kernels.CurlFree(base),
    ]:
        yield from moments(GaussianProcess(built, mean=1.0).predict(new))
    yield GaussianProcess(kernel, mean=[1.0, 2.0]).predict(new).mean


@feature()
def gram_operators(way):
    gram = way.module(separable()).gram(way.data(X)).add_jitter(0.1)
    host = torch.tensor([5, 0, 3], device="cpu")
    for index in host, [5, 0, 3], host.to(gram.device):
        yield gram[index].to_dense()
        yield gram[:, index].to_dense()
        yield gram[index, index]
    yield gram.logdet()
    yield gram.solve(gram.diagonal())
    yield (gram + np.eye(32)).to_dense()
    yield gram.cpu().to(gram.device).to_dense()


@feature()
def paths(way):
    prior, new = way.module(GaussianProcess(separable())), way.data(NEW)
    for process in prior, prior.condition(Observations(way.data(X), GAPS, noise=0.1)):
        yield process.sample_paths(2, features=8, generator=seeded())(new)
        yield drawn(process.sample_paths(2, anchors=X[:4])(new))


@feature()
def seasons_and_a_linear_mean(way):
    t = np.arange(30.0)
    y = np.column_stack([np.sin(t) + 0.1 * np.cos(t**2), t + np.cos(t**3)])
    scalar = kernels.Season(harmonics=2) * MaternKernel(0.5) + kernels.Trend(15, 9)
    kernel = way.module(kernels.Separable(scalar, COUPLING))
    season = next(part for part in kernel.modules() if isinstance(part, kernels.Season))
    data = Observations(way.data(t), way.data(y), noise=0.01)
    model = opgp.ExactModel(data, kernel, mean="linear", solver=opgp.solvers.StateSpace())
    start_periods(kernel, model.data.x, model.data.y)
    yield from (season.period, *torch.autograd.grad(model.log_prob(), season.raw_period))
    yield from moments(model.predict([2.5, 40.0]))
    yield from (model.coefficients.estimate, model.coefficients.standard_error)
    yield model.process.sample_paths(2, features=8, generator=seeded())([2.5])


@feature()
def models(way):
    data = Observations(way.data(X), way.data(GAPS), noise=0.01)
    model = opgp.ExactModel(data, way.module(separable()))
    yield model.log_prob()
    for law in [
        model.predict(NEW, noisy=True),
        model.predict(NEW[None], noise=0.1),
        model.loo(),
        model.loo("entry"),
        model.loo(np.arange(len(X)) % 3),
        *model.components(NEW).values(),
        model.fill(),
        model.update(NEW, Y[:3], noise=0.1).predict(NEW),
    ]:
        yield from moments(law)
    yield model.predict(NEW).to_frame().to_numpy(copy=True)
    yield model.predict(NEW).interval()[0]
    yield model.predict(NEW, noisy=True).log_density(Y[:3])


@feature(1e-2, WITHOUT_MODULES)
def other_likelihoods(way):
    y = np.column_stack([GAPS[:, 0], (3 * X[:, 0]).round(), np.arange(16) % 3])
    each = ["student", opgp.likelihoods.NegativeBinomial(1 + X[:, 1]), "classes"]
    model = opgp.fit(way.data(X), way.data(y), likelihood=each, kernel=RBFKernel(), average=False)
    new = model.update(NEW, y[:3], exposure=2).predict(NEW, exposure=[1, 2, 3])
    yield from (*moments(model.predict(NEW)), *moments(new), new.log_density(y[:3]))
    yield from (model.loo().mean.nan_to_num(), model.fill().mean, drawn(new.interval()[1]))
    yield from (drawn(new.sample(2, generator=seeded())), drawn(new.sample(2)))
    labels = opgp.fit(
        way.data(X), way.data(1.0 * (Y > 0.5)), likelihood="bernoulli", kernel=RBFKernel()
    )
    yield labels.predict(NEW).covariance


@feature(1e-2, WITHOUT_MODULES)
def the_default_fit(way):
    model = opgp.fit(way.data(X), way.data(GAPS))
    yield model.fill().mean
    yield len(str(model).splitlines())


@feature(1e-2)
def fits(way):
    kernel = way.module(MaternKernel())
    model = opgp.fit(way.data(X), np.exp(GAPS), kernel=kernel, noise=0.01, transform="log")
    yield from moments(model.predict(NEW, noise=0.01))
    yield stats.crps(model.predict(NEW), np.exp(Y[:3]))


@feature(1e-2, ["default device"])
def what_is_on_the_host_stays_there(way):
    x, y = torch.from_numpy(X), torch.from_numpy(GAPS)
    model = opgp.fit(x, y, kernel=MaternKernel().cpu())
    for law in model.predict(NEW), model.loo(), model.fill(), model.update(NEW, Y[:3]).loo():
        yield law.variance.numpy()
    derivative = dilation.radon_nikodym(model.kernel, model.kernel + model.kernel, x[:3])
    yield derivative.realize().W.to_dense().norm().numpy()


@feature(1e-2, ["default device"])
def tables_and_scikit_learn(way):
    table = pd.DataFrame(GAPS, pd.date_range("2024-01-01", periods=16), ["a", "b"])
    yield opgp.fit(table.index, table, kernel=MaternKernel()).fill().to_frame().to_numpy(copy=True)
    long = table.reset_index().melt("index", var_name="task")
    model = opgp.fit(long[["index", "task"]], long["value"], task="task", kernel=MaternKernel())
    yield model.predict(long[["index", "task"]]).mean
    regressor = sklearn.GaussianProcessRegressor(kernel=MaternKernel()).fit(X, Y)
    yield from (*regressor.predict(NEW, return_std=True), regressor.sample_y(NEW))
    yield sklearn.RidgeRegressor().fit(X, Y).predict(NEW)


@feature(1e-5)
def solvers_for_scale(way):
    prior = way.module(GaussianProcess(separable()))
    data = Observations(way.data(X[:, 0]), GAPS, noise=0.1)
    for solver in StateSpace(), Iterative(tolerance=1e-9), Inducing(5), Inducing(NEW[:, 0]):
        density = prior.log_prob(data, solver=solver)
        yield density
        for slope in torch.autograd.grad(density, list(prior.parameters())):
            yield drawn(slope) if isinstance(solver, Iterative) else slope
        yield from moments(prior.condition(data, solver=solver).predict(NEW[:, 0]))


@feature()
def curves(way):
    kernel = way.module(on_curves(lambda grid: kernels.Integral(grid, RBFKernel())))
    space = kernel.coupling.space
    data = Observations(way.data(NEW), space.coordinates(MEMBERS[:, :3, 0]), noise=0.1)
    yield from moments(GaussianProcess(kernel).condition(data).predict(X, at=[0.5, 2.0]))
    yield space.evaluate(data.y, [0.5, 2.0])
    yield space.norm(data.y)


@feature()
def ridge(way):
    kernel = way.module(separable())
    for y in Y, GAPS:
        path = opgp.ridge_path(kernel, Observations(way.data(X), y), [0.1, 1.0])
        best = path.best()
        yield from (path.loo_errors, path.norms, best.predict(NEW), best.coefficients)
        yield from (best.norm, best.objective, best.function(NEW))


@feature()
def joint(way):
    kernel = separable()
    pair = way.module(opgp.JointProcess(kernel, 2.0 * kernel, cross=0.5 * kernel))
    new = way.data(NEW)
    yield pair.existence(new).schur
    yield pair.conditional_covariance(new)
    yield from pair.sample(new, 2, generator=seeded())
    yield float(pair.is_independent(new))
    noise = way.module(opgp.Covariance(2))
    data = Observations(way.data(X), GAPS, noise_covariance=noise)
    yield pair.first.log_prob(data)
    yield from moments(pair.condition(second=data).first.predict(NEW, directions=Y[:3]))


@feature()
def dilations(way):
    """Only what does not depend on the basis."""
    kernel, x = way.module(separable()), way.data(X[:4])
    factor = dilation.dilate(kernel, x)
    yield from (factor.eigenvalues, (factor.V.mH @ factor.V).to_dense(), factor.shortfall(NEW))
    yield (factor.V.mH @ factor.V)[torch.tensor([1, 0], device="cpu"), [2, 3]]
    yield dilation.dilate(kernel, x, rank=2).omitted_variance
    yield factor.element(np.eye(8)[0]).norm()
    yield drawn(factor.sample(2))
    yield factor.scalar_kernel.gram(factor.scalar_kernel.pairs(x, Y[:4])).to_dense()
    section = dilation.Element(kernel, x, Y[:4])
    yield (section + dilation.Element(kernel, NEW, Y[:3]))(NEW, Y[:3])
    yield dilation.kaczmarz(kernel, x, Y[:4], sweeps=2).function(NEW)
    yield dilation.split(kernel - 0.5 * kernel.congruence(COUPLING), x).blocks(NEW, NEW)
    yield dilation.estimate_kernel(way.data(MEMBERS), X[:6]).blocks(x, x).to(factor.x)


@feature(1e-6)
def realizations(way):
    kernel, x = way.module(separable()), way.data(X[:4])
    derivative = dilation.radon_nikodym(0.5 * kernel, kernel, x)
    yield derivative.eigenvalues
    fixed = kernels.Separable(MaternKernel().double(), 0.1 * np.eye(2))  # it is never moved
    yield dilation.radon_nikodym(fixed, kernel, x).eigenvalues
    yield dilation.realize(fixed - kernel, fixed - kernel, 1.0, x).W.to_dense().norm()
    yield derivative.realize().diagnose().smallest_singular_value
    yield dilation.intertwiner(0.5 * kernel, kernel, x).to_dense().norm()
    yield dilation.equivalence(0.5 * kernel, kernel, COUPLING, x)[0].blocks(NEW, NEW)
    signed = kernel - 2.0 * kernel
    realization = dilation.realize(signed.congruence(COUPLING), signed, COUPLING, x)
    yield realization.transfer(0).to_dense().norm()
    response = realization.respond(np.eye(8)).flatten(1)
    yield response.mH @ response
    yield drawn(realization.sample(2).k1)


@feature(ways=WITHOUT_MODULES)
def scores(way):
    members, weights = way.data(MEMBERS), [1, 2, 3, 0, 1, 1]
    absent = way.data(np.where(np.arange(6)[:, None] == 3, np.nan, MEMBERS))
    law = way.module(GaussianProcess(separable())).predict(way.data(NEW))
    yield stats.crps(members[..., 0], Y[:3, 0], fair=True)
    yield stats.crps(absent[..., 0], Y[:3, 0], weights=weights)
    yield stats.crps(law, Y[:3])
    yield stats.energy_score(absent, Y[:3], weights=weights, fair=True)
    yield stats.energy_score(MEMBERS, way.data(Y[:3]))
    yield stats.energy_score(law, Y[:3], draws=8)
    yield stats.kernel_score(members, Y[:3], way.module(RBFKernel()), weights=weights)


@feature(ways=WITHOUT_MODULES)
def two_samples(way):
    x = way.data(X)
    yield stats.mmd2(x, Y, x_weights=np.arange(16), unbiased=True)
    yield stats.mmd2(Y, x)
    yield stats.mmd2(list(way.data(MEMBERS)), list(MEMBERS[:2] + 1))
    yield stats.energy_distance(x, Y)
    yield stats.witness(x, Y)(NEW)
    yield stats.two_sample_test(x, Y, permutations=9).null


@feature(ways=["arrays"])
def statistics_follow_their_kernel(way):
    kernel = way.module(ScaleKernel(RBFKernel()))
    yield stats.kernel_score(MEMBERS, Y[:3], kernel)
    yield stats.mmd2(X, Y, kernel=kernel)


@cache
def measured():
    t = np.linspace(0, 2, 6)
    ups = np.random.default_rng(0).binomial(200, 0.5 + 0.4 * np.cos(t[:, None] + np.arange(3)))
    return t.repeat(3), list("XYZ") * 6, [{"0": up, "1": 200 - up} for up in ups.flat]


@feature(1e-2, ["arrays", "default device"])
def quantum_states(way):
    data = quantum.Measurements.from_counts(*measured(), bit_order="big")
    model = quantum.fit_states(data, kernel=way.module(RBFKernel()))
    yield model.predict([0.5]).expect(["X"]).mean.numpy()
    model = model.to(way.device)
    states = model.predict([0.5, 1.2])
    yield from (states.mean, states.state, *moments(states.expect(["X", np.diag([1, -1])])))
    yield states.expect([{"X": 0.5, "Z": 1.0}], noise=0.01).variance
    yield states.sample(2, generator=seeded())
    yield states.purity(count=20, generator=seeded()).stddev
    yield states.entropy(count=20, generator=seeded()).mean
    yield states.fidelity([1, 0], count=20, generator=seeded()).mean
    yield states.fidelity(np.eye(2) / 2, count=20, generator=seeded()).mean
    yield model.suggest([0.5, 3.0], readout=[[0.9, 0.1], [0.1, 0.9]]).gains
    yield model.suggest([0.5], [[np.diag([1, 0]), np.diag([0, 1])]]).gains
    yield model.diagnose().overdispersion
    yield from (states.to_qutip()[0].full(), states.to_qiskit()[0].data)
    yield plot.trajectories(states).axes[0].lines[0].get_ydata()
    pyplot.close("all")


@feature(ways=["default device"])
def quantum_readers(way):
    t, read = [0.0, 1.0], quantum.Measurements
    shots = read.from_shadows(t, [[[0], [1], [0]]] * 2, [[[0], [1], [2]]] * 2, bases="XYZ")
    yield shots.reduced([0]).local_observables(["X", "Z"]).values.numpy()
    for data in [
        shots,
        read.from_expectations(t, ["X", "Z"], 0.5 * Y[:2], shots=100),
        read.from_povm(t, [np.diag([1, 0]), np.diag([0, 1])], [[30, 70], [60, 40]]),
        read.from_states(t, [[1, 0], [0, 1]], errors=0.1),
    ]:
        kernel = kernels.Separable(RBFKernel().requires_grad_(False), np.eye(3))
        yield quantum.fit_states(data, kernel=kernel, excess_noise=False).predict(0.5).mean.numpy()


@feature(ways=["arrays", "default device"])
def botorch(way):
    model = way.module(Model(opgp.ExactModel(Observations(X, GAPS, noise=0.01), separable())))
    new = torch.as_tensor(NEW, device=way.device).requires_grad_()
    yield from moments(model.posterior(new, observation_noise=True))
    more = model.condition_on_observations(new[:2], new[:2].sin(), noise=new[:2] / 10)
    yield from moments(more.posterior(new, output_indices=[1]))
    sampler = SobolQMCNormalSampler(torch.Size([4]), seed=0)
    sampler.base_samples = new.new_tensor(MEMBERS[:2].reshape(4, 1, 3, 2))
    objective = LinearMCObjective(new.new_ones(2))
    value = qLogExpectedImprovement(model, 1.0, sampler, objective)(new[None])
    yield from (value, *torch.autograd.grad(value, new))


@feature(ways=WITHOUT_MODULES)
def plots(way):
    model = opgp.ExactModel(Observations(way.data(X), GAPS), way.module(separable()))
    yield plot.predictions(model, along=0).axes[0].lines[0].get_ydata()
    yield plot.correlations(model).axes[0].images[0].get_array().data
    yield plot.calibration(model, NEW, Y[:3]).axes[0].lines[0].get_ydata()
    yield plot.vector_field(model, arrows=3).axes[0].collections[1].U
    pyplot.close("all")


@pytest.mark.parametrize(("results", "way", "tolerance"), FEATURES)
def test_every_feature(results, way, tolerance):
    with way.context():
        found = list(results(way))
    assert_same_on_cuda(found, on_the_host(results), tolerance)


@cache
def on_the_host(results):
    return list(results(HOST))


@pytest.mark.parametrize("way", WAYS)
def test_a_model_is_saved_from_cuda_and_loaded_anywhere(way, tmp_path):
    way, path = WAYS[way], tmp_path / "model.opgp"
    with way.context():
        kernel = way.module(separable().congruence(COUPLING))
        model = opgp.ExactModel(Observations(way.data(X), GAPS, noise=0.01), kernel)
        model.save(path)
        found = [moments(m.predict(NEW)) for m in (model, opgp.load(path).cuda())]
    for each in found:
        assert_same_on_cuda(each, moments(opgp.load(path).predict(NEW)))


@pytest.mark.parametrize("way", WAYS)
def test_check_kernel_judges_on_cuda(way):
    way = WAYS[way]
    with way.context():
        check_kernel(way.module(separable()), way.data(NEW), trials=1)
        faulty = Faulty(lambda lag, scale: scale * lag.square())
        with pytest.raises(AssertionError, match="not positive"):
            check_kernel(way.module(faulty), way.data(NEW))


@pytest.mark.parametrize("complex", [False, True])
def test_an_average_moves_with_its_model(complex):
    def laws(model):
        more = model.update(NEW, Y[:3]).predict(NEW, noisy=True)
        for law in more, model.loo(), model.fill(), *model.components(NEW).values():
            yield from moments(law)
        yield drawn(more.sample(2))
        yield model.outliers.double()
        yield len(str(model).splitlines())
        if not complex:
            wrapped, at = Model(model), model.data.x[:2]
            yield from moments(wrapped.posterior(at, observation_noise=True))
            yield drawn(draw_matheron_paths(wrapped, torch.Size([2]))(at))

    model = averaged(complex, count=2, aside=True).model
    assert_same_on_cuda(laws(copy.deepcopy(model).cuda()), laws(model))


@pytest.mark.parametrize("name", SEARCHED)
def test_each_kind_of_default_fit_on_cuda(name):
    (x, y), words = SEARCHED[name]
    model = opgp.fit(torch.from_numpy(x).cuda(), torch.from_numpy(y).cuda())
    assert all(word in str(model) for word in words)
    found = moments(model.predict(x[:3], noisy=True))
    assert_same_on_cuda(found, moments(model.cpu().predict(x[:3], noisy=True)), 1e-5)
