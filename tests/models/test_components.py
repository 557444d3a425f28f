"""The posterior of each summand, against the joint law of that summand and the data."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import opgp
from opgp import kernels, solvers
from opgp.linalg.system import System
from opgp.solvers import extended
from tests import catalogue
from tests.catalogue import KERNELS, added, normal, points, positive, problem, separable
from tests.models.test_models import COMPLEX, model_of
from tests.reference import Dense, assert_close, assert_draws, assert_same_gradients, kron, matern
from tests.solvers.test_exactness import every_solver


def posterior(dense, gram, x):
    cross = gram(x, dense.x).to(dense.dtype) @ dense.a.mH
    gain = torch.linalg.solve(dense.covariance, cross.mH).mH
    return (gain @ dense.residual).view(len(x), -1), gram(x, x) - gain @ cross.mH


def check(model, dense, grams, x, tolerance=1e-8):
    parts = model.components(x)
    assert_close(sum(part.mean for part in parts.values()), model.predict(x).mean, tolerance)
    mean = parts.pop("mean")
    assert_close(mean.mean, dense.mean(x))
    assert not mean.variance.any() and not mean.covariance.any()
    assert_close(mean.sample()[0], mean.mean)
    for part, gram in zip(parts.values(), grams, strict=True):
        expected, covariance = posterior(dense, gram, x)
        assert_close(part.mean, expected, tolerance)
        assert_close(part.variance.flatten(), covariance.diagonal().real, tolerance)
        assert_close(part.covariance.view(covariance.shape), covariance, tolerance)
    return parts


def scalar_sum(d, complex):
    rough, smooth, coupling = MaternKernel(0.5), MaternKernel(2.5), positive(d, complex=complex)
    scaled = ScaleKernel(rough)
    kernel = kernels.Separable(scaled + smooth, coupling).double()
    grams = [
        lambda a, b: scaled.outputscale * kron(matern(a, b, rough.lengthscale, 0.5), coupling),
        lambda a, b: kron(matern(a, b, smooth.lengthscale, 2.5), coupling),
    ]
    return kernel, grams


def of_pairs(*pairs):
    return added(*pairs)[0], [gram for _, gram in pairs]


def twins(d, complex):
    """Equal profiles, of which the first reaches only one direction."""
    pairs = [separable(d, complex, 1.5, rank) for rank in (1, None)]
    pairs[1][0].base_kernel.load_state_dict(pairs[0][0].base_kernel.state_dict())
    return of_pairs(*pairs)


SUMS = {
    "one term": lambda d, c: of_pairs(separable(d, c)),
    "scalar sum": scalar_sum,
    "twins": twins,
    "low rank": lambda d, c: of_pairs(separable(d, c, 0.5, 1), separable(d, c, 2.5, 1)),
    "with factored": lambda d, c: of_pairs(separable(d, c), KERNELS["factored"](d, c)),
}


@pytest.fixture
def case_of(monkeypatch):
    def make(name, data, complex):
        kernel, grams = SUMS[name](3, complex)
        whole = kernel, lambda a, b: sum(gram(a, b) for gram in grams)
        monkeypatch.setattr(catalogue, "KERNELS", {name: lambda d, c: whole})
        return problem(name, data, n=12, complex=complex), grams

    return make


@COMPLEX
@pytest.mark.parametrize(
    "data", ["complete", "gaps", "long format", "same directions", "replicates"]
)
@pytest.mark.parametrize("name", SUMS)
def test_every_exact_solver(name, data, complex, case_of):
    case, grams = case_of(name, data, complex)
    model = model_of(case)
    for model.solver in every_solver(case):
        check(model, case.dense, grams, points(4))


@COMPLEX
@pytest.mark.parametrize("data", ["complete", "gaps", "one direction"])
@pytest.mark.parametrize("name", ["scalar sum", "twins", "low rank"])
def test_a_state_space_smooths_each_part(name, data, complex, case_of, monkeypatch):
    monkeypatch.setattr(catalogue, "P", 1)
    case, grams = case_of(name, data, complex)
    model, x = model_of(case), points(4)
    model.solver = solvers.StateSpace()
    expected = check(model, case.dense, grams, x)
    monkeypatch.delattr(System, "columns")  # which would take time n for each new point
    with torch.no_grad():
        variances = {name: part.variance for name, part in model.components(x).items()}
    for name, part in expected.items():
        assert_close(variances[name], part.variance)


@COMPLEX
@pytest.mark.parametrize("name", ["scalar sum", "twins"])
def test_approximate_solvers_and_a_reused_factorization(name, complex, monkeypatch):
    kernel, grams = SUMS[name](2, complex)
    x, y = points(60), normal(60, 2, complex=complex)
    options = {"likelihood": opgp.GaussianNoise(None)}
    dense = Dense(lambda a, b: grams[0](a, b) + grams[1](a, b), x, y, noise=0.1)
    for solver in solvers.Inducing(x), solvers.Iterative(tolerance=1e-10):
        model = opgp.ExactModel(
            opgp.Observations(x, y, noise=0.1), kernel, solver=solver, **options
        )
        check(model, dense, grams, points(3), 1e-4)
    monkeypatch.setattr(extended, "_CHEAP", 0)
    data = opgp.Observations(x[1:], y[1:], noise=0.1)
    model = opgp.ExactModel(data, kernel, solver=solvers.Dense(), **options)
    model.predict(x)
    model = model.update(x[:1], y[:1], noise=0.1)
    with torch.no_grad():
        assert "reuse" in model.report.reason
        check(model, dense, grams, points(3))


@COMPLEX
def test_draws_and_gradients(complex, case_of):
    case, grams = case_of("scalar sum", "gaps", complex)
    x = points(9).requires_grad_()
    part, (mean, covariance) = (
        model_of(case).components(x)["matern"],
        posterior(case.dense, grams[0], x),
    )
    found, expected = part.mean.sum() + part.variance.sum(), mean.sum() + covariance.trace()
    assert_same_gradients(found.real, expected.real, [x, *case.leaves])
    with torch.no_grad():
        assert_draws(part.sample(20_000), mean, covariance)


def named(kernel, name):
    kernel.name = name
    return kernel


def coupled(kernel):
    return kernels.Separable(kernel, opgp.Covariance(2))


class Squared(kernels.Separable):
    def blocks(self, x1, x2):
        return super().blocks(x1, x2).square()


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: MaternKernel() + MaternKernel(0.5) + RBFKernel(), ["matern", "matern 2", "rbf"]),
        (lambda: ScaleKernel(named(RBFKernel(), "mean")) + RBFKernel(), ["mean 2", "rbf"]),
        (
            lambda: coupled(named(RBFKernel() + RBFKernel(), "both")) + coupled(RBFKernel()),
            ["both", "rbf"],
        ),
        (lambda: RBFKernel() * (RBFKernel() + MaternKernel()), ["product"]),
        (lambda: ScaleKernel(RBFKernel() + stock.RQKernel(), active_dims=[1]), ["rbf", "rq"]),
        (
            lambda: stock.LCMKernel([RBFKernel() + MaternKernel(), RBFKernel()], 2),
            ["rbf", "matern", "rbf 2"],
        ),
        (
            lambda: (
                (2 * coupled(RBFKernel() + MaternKernel())).warp(torch.sin).congruence(normal(2, 2))
            ),
            ["rbf", "matern"],
        ),
        (
            lambda: kernels.Sum(coupled(RBFKernel()), kernels.Convolved(2), active_dims=[0]),
            ["rbf", "convolved"],
        ),
        (kernels.Helmholtz, ["curl free", "divergence free"]),
        (lambda: Squared(RBFKernel() + MaternKernel(), torch.eye(2)), ["squared"]),
    ],
)
def test_names_survive_a_fit_and_the_parts_add_up(make, names):
    x, new = points(15), points(6).view(2, 3, 2)
    model = opgp.fit(x, (3 * x).sin() + 0.1 * normal(15, 2), kernel=make())
    before, parts = str(model), model.components(new)
    assert list(parts) == ["mean", *names]
    assert_close(sum(part.mean for part in parts.values()), model.predict(new).mean)
    assert str(model) == before


def test_tables_logarithms_and_saving(tmp_path):
    table = pd.DataFrame(
        {"t": normal(24), "site": pd.Categorical([*"abc"] * 8), "what": ["u", "v"] * 12},
        index=np.arange(24) + 100,
    )
    kernel = named(RBFKernel(active_dims=[0]), "time") + ScaleKernel(RBFKernel(active_dims=[1]))
    model = opgp.fit(
        table, np.exp(table["t"] + normal(24).numpy()), task="what", kernel=kernel, transform="log"
    )
    model.save(tmp_path / "model.opgp")
    for new, columns in (table[:3], ["mean"]), (table[["t", "site"]][:3], ["u", "v"]):
        parts = opgp.load(tmp_path / "model.opgp").components(new)
        assert list(parts) == ["mean", "time", "rbf"]
        frame = sum(part.to_frame() for part in parts.values())
        assert (frame.index.tolist(), frame.columns.tolist()) == ([100, 101, 102], columns)
        assert_close(frame.to_numpy().squeeze().copy(), model.predict(new).log.mean)
    with pytest.raises(ValueError, match="no column 'site'"):
        model.components(table[["t"]])
