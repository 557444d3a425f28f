"""The search's gradients and curvature, against finite differences of a dense density."""

import numpy as np
import pytest
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import ConstantKernel, MaternKernel, RBFKernel, RQKernel, ScaleKernel
from gpytorch.priors import GammaPrior

import opgp
from opgp import solvers
from opgp.fitting.optimiser.density import Density
from opgp.fitting.optimiser.formula import Formula
from opgp.fitting.optimiser.objective import Objective
from opgp.fitting.training import Training, Variation
from opgp.kernels import Separable
from opgp.kernels.means import Mean
from opgp.models.moments import Moments
from tests.catalogue import normal, points
from tests.reference import assert_close


def term(base, complex, **options):
    return Separable(
        base, opgp.Covariance(3, complex=complex and "diagonal" not in options, **options)
    )


def shared_twice(complex):
    base = MaternKernel(1.5, ard_num_dims=2)
    return term(base, complex, rank=1) + term(base * RBFKernel(), complex, diagonal=True)


FORMULAS = {
    "one": lambda c: term(MaternKernel(2.5, ard_num_dims=2), c),
    "floor": lambda c: term(MaternKernel(0.5, lengthscale_constraint=GreaterThan(0.1)), c, rank=2),
    "prior": lambda c: term(RBFKernel(lengthscale_prior=GammaPrior(3.0, 6.0)), c),
    "sum": lambda c: term(ScaleKernel(MaternKernel(active_dims=[1])) + ConstantKernel(), c),
    "shared": shared_twice,
}
OTHERS = {
    "no formula": lambda c: term(RQKernel(ard_num_dims=2), c),
    "scaled": lambda c: 2.0 * term(RBFKernel(), c),
    "warped": lambda c: term(RBFKernel(), c).warp(torch.nn.Linear(2, 2)),
}


def started(build, complex, gaps, solver=None):
    x, y = points(14), normal(14, 3, complex=complex)
    y[: 4 * gaps, 1] = torch.nan
    data = opgp.Observations(x, y, noise=0.01)
    moments = Moments.of(data)
    training = Training(data, moments, Mean(moments.centre, learned=True), True, complex, solver)
    objective = Objective(training.begin(build(complex).double(), scan=False))
    return objective, 0.2 * np.cos(np.arange(len(objective.centre())))


def dense(objective, u):
    """C and the residual."""
    objective.move(u)
    objective.density.write()
    parts, data = objective.candidate.parts, objective.candidate.problem.data
    with torch.no_grad():
        blocks = parts.kernel.blocks(data.x, data.x).transpose(1, 2).reshape(42, 42).numpy()
        noise = np.kron(np.eye(14), parts.noise.matrix.numpy() + 0.01 * np.eye(3))
        residual = (data.y - parts.mean.constant).flatten().numpy()
    seen = ~np.isnan(residual)
    return (blocks + noise)[seen][:, seen], residual[seen]


def differences(function, u):
    return np.array([(function(u + e) - function(u - e)) / 2e-5 for e in 1e-5 * np.eye(len(u))])


@pytest.mark.parametrize(("complex", "gaps"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("name", [*FORMULAS, *OTHERS])
def test_value_gradient_and_information(name, complex, gaps):
    objective, u = started((FORMULAS | OTHERS)[name], complex, gaps)
    assert type(objective.density) is (Formula if name in FORMULAS else Density)
    objective.value(0 * u)
    information = objective.curvature().data
    covariance, residual = dense(objective, 0 * u)
    alpha, half = np.linalg.solve(covariance, residual), 1 if complex else 0.5
    quadratic, logdet = np.vdot(residual, alpha).real, np.linalg.slogdet(np.pi / half * covariance)
    assert objective.evidence == pytest.approx(-half * (quadratic + logdet[1]), 1e-10)

    def column(at):
        moved, left = dense(objective, at)
        return moved @ alpha - 2**0.5 * left

    columns = differences(column, 0 * u)
    expected = half * (columns.conj() @ np.linalg.solve(covariance, columns.T)).real
    assert_close(information, expected, 1e-3)
    objective.value(u)
    assert_close(objective.gradient(), differences(objective.value, u), 1e-6)


@pytest.mark.parametrize("complex", [False, True])
@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("solver", ["Eigen", "Band", "PerOutput", "LowRankMixing"])
def test_every_exact_solver_gives_the_gradient(solver, gaps, complex):
    objective, u = started(FORMULAS["floor"], complex, gaps, getattr(solvers, solver)())
    objective.value(u)
    assert_close(objective.gradient(), differences(objective.value, u), 1e-6)


def test_a_small_fit_takes_few_steps():
    x = points(60)
    y = torch.stack([(4 * x[:, 0]).sin(), x[:, 1] ** 2], 1) + 0.1 * normal(60, 2)
    assert opgp.fit(x, y, kernel=MaternKernel(ard_num_dims=2)).search.steps <= 12


@pytest.mark.parametrize("each", [False, True])
@pytest.mark.parametrize("complex", [False, True])
def test_varying_noise_and_a_scarce_output(complex, each):
    """The formula against autograd, and both against finite differences."""
    x, y = points(14), normal(14, 3, complex=complex)
    y[3:, 1] = torch.nan
    moments = Moments.of(data := opgp.Observations(x, y))
    training = Training(data, moments, Mean(moments.centre, learned=True), True, complex)
    training.variation = Variation([1], torch.tensor([[0.0, 0.4, 1.0]]).double(), each)
    objective = Objective(training.begin(FORMULAS["one"](complex).double(), scan=False, tied=True))
    found, u = [], 0.2 * np.cos(np.arange(len(objective.centre())))
    for density in objective.density, Density(objective.candidate):
        objective.density, objective.information = density, None
        objective.value(u)
        gradient = objective.gradient()
        found.append(objective.curvature().data)
        assert_close(gradient, differences(objective.value, u), 1e-6)
    assert_close(*found, 1e-3)
