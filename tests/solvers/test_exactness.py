"""Every solver, on every kernel and kind of data, against the dense reference."""

import random

import pytest
import torch

import opgp
from opgp import solvers
from opgp.linalg.plans import plans
from opgp.linalg.projections import Levelled
from opgp.solvers.choice import Requested
from tests.catalogue import DATA, KERNELS, Problem, normal, points, problem, separable, with_gaps
from tests.reference import Dense, assert_close, assert_same_gradients

COMPLEX = pytest.mark.parametrize("complex", [False, True], ids=["real", "complex"])


class Exactly(Requested):
    def __init__(self, plan):
        self.steps, self.name = plan.steps, str(plan)

    def accepts(self, plan):
        return plan.steps == self.steps


def every_solver(case):
    system = solvers.Automatic().system(case.prior.problem(case.data)).detach()
    found = [Exactly(plan) for plan in plans(system)]
    assert "dense" in [solver.name for solver in found]
    return found


SEPARABLE = {"separable", "fixed", "repeated eigenvalues", "rank one", "complex base", "composed"}
SEPARABLE |= {"seasonal"}
GAPS = "gaps", "few gaps", "mostly gaps", "long format"
LEVELS = {"noise levels": "", "noise levels with gaps": "gaps + "}
BY_ROW = "noise by row", "diagonal noise", *LEVELS
POOLED = "many directions", "replicates", "replicates with gaps"


def expected_plans(kernel, data):
    """Those that the structure of the kernel and the data must offer, whatever the values."""
    grid = set()  # for a table without gaps
    if kernel in SEPARABLE | {"separable + factored"}:
        grid = {"Cholesky per output", "eigendecomposition", "band"}
    elif kernel == "shared coupling":
        grid = {"Cholesky per output"}
    mixed = {f"low-rank mixing + {plan}" for plan in {"dense", *grid}}
    if kernel in ("rank one", "low-rank mixing"):
        grid |= mixed

    found = {"dense"}
    if data in ("complete", "same directions"):
        found |= grid
    if data == "same directions" and kernel not in ("factored", "two factored", "subclass"):
        found |= mixed
    if data in GAPS:  # with one term and very many gaps, the others would need too much memory
        many = data == "mostly gaps" and kernel not in ("shared coupling", "low-rank mixing")
        found |= {f"gaps + {plan}" for plan in (grid & {"eigendecomposition"} if many else grid)}
    if data in LEVELS:
        found |= {f"noise levels + {LEVELS[data]}{plan}" for plan in grid}
    if data in POOLED:
        inner = {"dense", *grid} if data == "replicates" else {"dense"}
        found |= {f"pooled points + {plan}" for plan in inner}
    if kernel in ("diagonal", "repeated eigenvalues") and data in ("diagonal noise", "long format"):
        found.add("independent outputs")
    if kernel == "diagonal" and data == "long format":
        found.add("gaps + Cholesky per output")

    if kernel in ("factored", "two factored"):
        return found | {"Woodbury"} | ({"pooled points + Woodbury"} if data in POOLED else set())
    if kernel == "separable + factored":
        outer = {"pooled points + dense", "pooled points + Woodbury + dense"}
        return {
            "dense",
            *(f"Woodbury + {plan}" for plan in found),
            *(outer if data in POOLED else ()),
        }
    return found


def check(case, solver, gradients=True):
    x = points(4).requires_grad_()
    density, (mean, covariance) = case.dense.log_prob(), case.dense.predict(x)
    log_prob = case.prior.log_prob(case.data, solver=solver)
    assert_close(log_prob, density)
    assert_same_gradients(log_prob, density, case.leaves)

    posterior = case.prior.condition(case.data, solver=solver)
    assert posterior.report.jitter == 0
    prediction = posterior.predict(x)
    blocks = covariance.diagonal(dim1=0, dim2=2).movedim(-1, 0)
    for actual, expected in [
        (prediction.mean, mean),
        (prediction.covariance, covariance),
        (prediction.point_covariance, blocks),
        (prediction.variance, blocks.diagonal(dim1=1, dim2=2).real),
    ]:
        actual = actual.reshape(expected.shape)
        assert_close(actual, expected)
        if gradients:
            weights = normal(*expected.shape, complex=expected.is_complex())
            totals = ((weights * value).real.sum() for value in (actual, expected))
            assert_same_gradients(*totals, [x, *case.leaves])

    pairs = torch.stack([covariance[:2, :, :2], covariance[2:, :, 2:]])
    weights = normal(*pairs.shape, complex=pairs.is_complex())
    for process, leaves in (posterior, [x, *case.leaves]), (posterior.detach(), [x]):
        actual = process.predict(x.view(2, 2, -1)).covariance.reshape(pairs.shape)
        assert_close(actual, pairs)
        if gradients:
            assert_same_gradients(*((weights * v).real.sum() for v in (actual, pairs)), leaves)

    inverse = posterior.conditioning().inverse
    n, q = inverse.system.shape
    units = inverse.system.mask(torch.eye(n * q, dtype=torch.float64).view(n, q, -1))
    whole = inverse.solve(units).view(n, q, n, q).diagonal(dim1=0, dim2=2).movedim(-1, 0)
    assert_close(inverse.factorization.inverse_blocks(), whole)
    assert_close(inverse.factorization.inverse_diagonal(), whole.diagonal(dim1=1, dim2=2).real)
    vectors = inverse.system.mask(normal(n, q, 2, complex=True))
    products = vectors.flatten(0, 1).mH @ inverse.solve(vectors).flatten(0, 1)
    assert_close(inverse.factorization.gram(vectors), products)
    return posterior.report.solver


@COMPLEX
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_solver_matches_the_reference(kernel, data, complex):
    case = problem(kernel, data, n=37 if data in ("complete", "few gaps") else 12, complex=complex)
    offered = {solver.name: solver for solver in every_solver(case)}
    assert expected_plans(kernel, data) - set(offered) == set()
    for name, solver in offered.items():
        assert check(case, solver) == name


@COMPLEX
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("kernel", ["separable", "factored"])
def test_gradients_reach_inputs_directions_and_known_noise(kernel, data, complex):
    case = problem(kernel, data, n=10, complex=complex, inputs=True)
    if data in BY_ROW:  # a covariance varies only among Hermitian matrices
        case.leaves[-1].register_hook(lambda gradient: (gradient + gradient.mH) / 2)
    check(case, None)


@COMPLEX
@pytest.mark.parametrize("data", LEVELS)
@pytest.mark.parametrize("kernel", ["rank one", "complex base", "separable + factored"])
def test_every_solver_gives_each_row_the_gradient_of_its_noise(kernel, data, complex):
    case = problem(kernel, data, n=9, complex=complex, inputs=True)
    case.leaves[-1].register_hook(lambda gradient: (gradient + gradient.mH) / 2)
    for solver in every_solver(case):
        check(case, solver)


def with_variances(noise, y):
    (kernel, gram), x = separable(y.shape[1], False), points(len(y))
    data, dense = opgp.Observations(x, y, noise=noise), Dense(gram, x, y, noise=noise.nan_to_num())
    return Problem(opgp.GaussianProcess(kernel), data, dense, list(kernel.parameters()))


@pytest.mark.parametrize(
    ("first", "levelled"),
    [
        ([1e12] * 3, True),
        ([1e-5] * 3, True),
        ([1e-14] * 3, False),
        ([0.0] * 3, False),
        ([0.1, 0.1, 0.1 + 1e-12], False),
    ],
    ids=str,
)
def test_rows_are_levelled_only_where_that_is_exact(first, levelled):
    noise = 0.1 + points(20)[:, :1].repeat(1, 3)
    noise[0] = noise.new_tensor(first)
    case = with_variances(noise, normal(20, 3))
    assert (len(every_solver(case)) > 1) == levelled
    for solver in every_solver(case):
        check(case, solver)


def test_levels_ignore_the_noise_at_gaps_and_spare_unwanted_gradients(monkeypatch):
    y = torch.cat([with_gaps(normal(19, 3)), normal(1, 3)])
    case = with_variances((0.1 + points(20)[:, :1]) + 0 * y, y)
    assert check(case, solvers.Eigen()) == "noise levels + gaps + eigendecomposition"
    monkeypatch.setattr(Levelled, "inverse_blocks", None)
    case.prior.log_prob(case.data, solver=solvers.Eigen()).backward()


@COMPLEX
@pytest.mark.parametrize(
    ("kernel", "data", "solver"),
    [
        ("separable", "complete", solvers.Eigen()),
        ("separable", "complete", solvers.Band()),
        ("complex base", "complete", solvers.Band()),
        ("separable", "complete", solvers.PerOutput()),
        ("separable", "gaps", solvers.Eigen()),
        ("repeated eigenvalues", "gaps", solvers.Eigen()),
        ("low-rank mixing", "few gaps", solvers.LowRankMixing()),
        ("factored", "known variances", solvers.Woodbury()),
        ("coregionalization", "few gaps", solvers.Dense()),
    ],
    ids=str,
)
def test_above_800_rows(kernel, data, solver, complex):
    check(problem(kernel, data, n=301, complex=complex), solver, gradients=False)


@pytest.mark.parametrize("seed", range(60))
def test_random_problems(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    sizes = {"n": pick([1, 2, 3, 9, 33, 65]), "d": pick([1, 2, 5]), "complex": pick([False, True])}
    case = problem(pick(list(KERNELS)), pick(list(DATA)), **sizes)
    for solver in every_solver(case):
        check(case, solver, gradients=False)


@pytest.mark.parametrize(
    ("kernel", "data", "n", "d", "expected"),
    [
        ("separable", "complete", 600, 2, "Cholesky per output"),
        ("separable", "complete", 1500, 8, "band"),
        ("separable", "complete", 300, 60, "eigendecomposition"),
        ("separable", "gaps", 300, 8, "gaps + eigendecomposition"),
        ("separable", "long format", 300, 8, "gaps + eigendecomposition"),
        ("separable", "mostly gaps", 300, 8, "dense"),
        ("separable", "replicates", 1000, 8, "pooled points + eigendecomposition"),
        ("separable", "many directions", 200, 4, "pooled points + dense"),
        ("separable", "noise levels", 300, 60, "noise levels + eigendecomposition"),
        ("separable", "noise levels with gaps", 300, 8, "noise levels + gaps + eigendecomposition"),
        ("shared coupling", "complete", 300, 4, "Cholesky per output"),
        ("low-rank mixing", "complete", 300, 8, "low-rank mixing + dense"),
        ("factored", "gaps", 300, 4, "Woodbury"),
        ("coregionalization", "complete", 100, 3, "dense"),
    ],
)
def test_structure_is_found(kernel, data, n, d, expected):
    prior = opgp.GaussianProcess(KERNELS[kernel](d, False)[0])
    given = {"x": points(n), "y": normal(n, d), **DATA[data](n, d, False)}
    data = opgp.Observations(**{"noise_covariance": opgp.Covariance(d), **given})
    assert prior.condition(data).report.solver == expected
