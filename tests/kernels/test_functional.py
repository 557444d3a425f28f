"""Outputs that are functions or tensors."""

import math

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import opgp
from opgp import GaussianProcess, Observations, kernels
from tests.catalogue import learned, normal, points, positive, scalar, with_gaps
from tests.reference import Dense, assert_close, assert_draws, assert_same_gradients, kron, matern


def uneven(count):
    return torch.linspace(0, 1, count, dtype=torch.float64) ** 1.5


def curves(x, t):
    return (3 * t + 2 * x[:, :1]).sin() + x[:, 1:] * t


def legendre(count):
    return lambda t: np.polynomial.legendre.legvander(2 * t.numpy() - 1, count - 1)


def test_a_grid_integrates_and_a_basis_projects():
    grid = kernels.Grid(uneven(400))
    assert grid.norm(grid.nodes).item() == pytest.approx(3**-0.5, abs=1e-5)
    for space in (grid, kernels.Basis(lambda t: t[:, None] ** torch.arange(4), grid)):
        f = space.coordinates(grid.nodes**2)
        assert_close(space.evaluate(f, [0.3, 0.77]), [0.09, 0.5929], 1e-4)
        assert (space.directions(grid.nodes) @ f).item() == pytest.approx(1 / 4, abs=1e-5)


@pytest.mark.parametrize("operator", ["integral", "multiplication"])
def test_ridge_converges_as_the_grid_is_refined_and_agrees_with_a_basis(operator):
    (base, _), x, new, t = scalar(), points(8), points(3), [0.2, 0.55, 0.9]

    def fit(space):
        coupling = {
            "integral": lambda: kernels.Integral(space, RBFKernel()),
            "multiplication": lambda: kernels.Multiplication(space, lambda t: 1 + t),
        }[operator]()
        data = Observations(x, space.coordinates(curves(x, space.nodes)))
        result = opgp.ridge(kernels.Separable(base, coupling), data, penalty=0.1)
        return torch.cat([result.predict(new, at=t).flatten(), result.objective[None]])

    coarse, medium, fine = (fit(kernels.Grid(uneven(count))) for count in (15, 60, 240))
    assert (medium - fine).abs().max() < (coarse - fine).abs().max() / 6
    assert_close(fit(kernels.Basis(legendre(12), kernels.Grid(uneven(240)))), fine, 1e-3)


def test_multiplication_is_a_scalar_ridge_at_each_position():
    (base, k), x, grid = scalar(), points(6), kernels.Grid(uneven(5))
    y, h = curves(x, grid.nodes), 1 + grid.nodes
    fit = opgp.ridge(kernels.Separable(base, kernels.Multiplication(grid, h)), Observations(x, y))
    expected = h[3] * k(x, x) @ torch.linalg.solve(h[3] * k(x, x) + torch.eye(6), y[:, 3])
    assert_close(fit.predict(x)[:, 3], expected)


@pytest.mark.parametrize("m", [2, 30])
def test_off_the_grid_an_integral_operator_is_exact(m):
    (base, k), x, new, nodes, t = scalar(), points(7), points(m), uneven(6), uneven(5)[1:4] + 0.01
    g = MaternKernel(1.5).double()
    y = with_gaps(curves(x, nodes))
    kernel = kernels.Separable(base, kernels.Integral(kernels.Grid(nodes), g))
    law = GaussianProcess(kernel).condition(Observations(x, y, noise=0.01)).predict(new, at=t)
    both = torch.cat([t, nodes])[:, None]
    padded = torch.cat([torch.full((7, 3), math.nan), y], 1)
    dense = Dense(
        lambda a, b: kron(k(a, b), matern(both, both, g.lengthscale, 1.5)), x, padded, noise=0.01
    )
    mean, covariance = dense.predict(new)
    assert_close(law.mean, mean[:, :3])
    assert_close(law.covariance, covariance[:, :3, :, :3])
    assert_close(law.variance, covariance.view(9 * m, -1).diagonal().view(m, 9)[:, :3])
    assert_draws(law.sample(10_000), mean[:, :3], covariance[:, :3, :, :3])


def test_fit_learns_curves_in_their_units():
    x, new, nodes, t = points(25), points(40), 365 * uneven(30), 365 * uneven(77)
    y = 500 + 100 * curves(x, nodes / 365) + 5 * normal(25, 30)
    coupling = kernels.Integral(kernels.Grid(nodes), MaternKernel())
    model = opgp.fit(x, y, kernel=kernels.Separable(MaternKernel(ard_num_dims=2), coupling))
    truth = 500 + 100 * curves(new, t / 365)
    assert (model.predict(new, at=t).mean - truth).square().mean().sqrt() < 3
    lower, upper = model.predict(new, at=t, noisy=True).interval()
    observed = truth + 5 * normal(40, 77)
    assert 0.9 < ((lower < observed) & (observed < upper)).double().mean() < 0.99
    assert "CurveNoise" in str(model)


@pytest.mark.parametrize("complex", [False, True])
@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize("shape", [(2, 3), (2, 2, 3)])
def test_tensor_outputs_match_the_flattened_problem(shape, gaps, complex):
    (base, k), factors = scalar(), [learned(d, complex) for d in shape]
    kernel = kernels.Separable(base, kernels.TensorProduct(*(module for module, _ in factors)))

    def gram(x1, x2):
        result = k(x1, x2)
        for _, matrix in factors:
            result = kron(result, matrix())
        return result

    x, new, y = points(7), points(3), with_gaps(normal(7, *shape, complex=complex), gaps)
    noise, d = torch.tensor(0.2, dtype=torch.float64, requires_grad=True), math.prod(shape)
    dense, data = Dense(gram, x, y.flatten(1), noise=noise), Observations(x, y, noise=noise)
    prior, leaves = GaussianProcess(kernel), [noise, *kernel.parameters()]
    assert_close(prior.log_prob(data), dense.log_prob())
    assert_same_gradients(prior.log_prob(data), dense.log_prob(), leaves)
    posterior = prior.condition(data)
    assert ("each factor" in posterior.report.solver) == (gaps == 0)
    law, (mean, covariance) = posterior.predict(new), dense.predict(new)
    variance = covariance.view(3 * d, -1).diagonal().real.view(3, *shape)
    assert_close(law.mean, mean.view(3, *shape))
    assert_close(law.variance, variance)
    assert_same_gradients(law.variance.sum(), variance.sum(), leaves)
    assert_close(law.covariance, covariance.view(3, *shape, 3, *shape))
    assert_draws(law.sample(10_000).flatten(2), mean, covariance)
    assert prior.sample(new, 2).shape == (2, 3, *shape)


def test_large_tensor_outputs_never_form_their_coupling():
    """It would take 65 GB."""
    (base, k), x, first, second = scalar(), points(5), positive(300), positive(300)
    prior = GaussianProcess(kernels.Separable(base, kernels.TensorProduct(first, second)))
    weights = normal(5, 300, 300)
    signal = torch.einsum("nm,mab->nab", k(x, x).detach(), first @ weights @ second)
    data = Observations(x, signal + 0.5 * weights, noise=0.5)
    prior.log_prob(data).backward()
    law = prior.condition(data).predict(x)
    assert_close(law.mean, signal)
    assert 0 < law.variance.min() < law.variance.max() < 0.5
    assert law.sample(2).shape == (2, 5, 300, 300)


def test_fit_takes_tensor_outputs():
    x, new = points(40), points(30)

    def images(x):
        return (
            10
            * (3 * x[:, :1, None] + uneven(4)[:, None] * 2).sin()
            * (1 + x[:, 1:, None] * uneven(5))
        )

    model = opgp.fit(x, images(x) + 0.3 * normal(40, 4, 5))
    assert "each factor" in model.report.solver
    assert (model.predict(new).mean - images(new)).square().mean().sqrt() < 0.2
    assert model.loo().variance.shape == (40, 4, 5)
    assert model.likelihood.covariance.variance.item() == pytest.approx(0.09, rel=0.25)


def test_a_grid_refuses_curves_of_another_length():
    with pytest.raises(ValueError, match=r"curves must have shape \(\.\.\., 3\), not \(2, 4\)"):
        kernels.Grid([0.0, 1.0, 2.0]).coordinates(torch.ones(2, 4))
