"""Every solver reads the same kernel, however it was put together."""

import pytest
import torch
from gpytorch import kernels as stock

import opgp
from opgp import kernels
from tests.catalogue import normal, points, positive
from tests.reference import Dense, assert_close, kron, matern

B = torch.tensor([[1.0, 0.6], [0.6, 2.0]], dtype=torch.float64)


class Hundredfold(kernels.Separable):
    def structure(self, x1, x2):
        return tuple(term.scale(x1.new_tensor(100.0)) for term in super().structure(x1, x2))


class Doubled(kernels.Separable):
    def blocks(self, x1, x2):
        return 2 * super().blocks(x1, x2)


class Empty(kernels.Separable):
    pass


class EmptyMatern(stock.MaternKernel):
    pass


def base(kind=stock.MaternKernel, **options):
    kernel = kind(1.5, **options).double()
    kernel.lengthscale = 0.5
    return kernel


def constant():
    kernel = stock.ConstantKernel().double()
    kernel.constant = torch.tensor([3.0], dtype=torch.float64)
    return kernel


def same(x):
    return x


SERIES = {
    "scaling subclass": (lambda b: Hundredfold(base(), b), 100, same),
    "empty subclass": (lambda b: Empty(base(), b), 1, same),
    "scalar subclass": (lambda b: kernels.Separable(base(EmptyMatern), b), 1, same),
    "warp": (lambda b: kernels.Separable(base(), b).warp(torch.log1p), 1, torch.log1p),
    "constant factor": (lambda b: kernels.Separable(base(), b) * constant(), 3, same),
    "inner factor": (lambda b: kernels.Separable(constant() * base(), b), 3, same),
}


@pytest.mark.parametrize("complex", [False, True])
@pytest.mark.parametrize("name", SERIES)
def test_the_state_space_survives(name, complex):
    (make, size, warp), coupling = SERIES[name], positive(2, complex=complex)
    x, y, new = 9 * points(60)[:, :1], normal(60, 2, complex=complex), 9 * points(4)[:, :1]
    prior, solver = opgp.GaussianProcess(make(coupling)), opgp.solvers.StateSpace()
    dense = Dense(
        lambda a, b: size * kron(matern(warp(a), warp(b), 0.5, 1.5), coupling), x, y, noise=0.1
    )
    data = opgp.Observations(x, y, noise=0.1)
    law, (mean, covariance) = prior.condition(data, solver=solver).predict(new), dense.predict(new)
    assert_close(prior.log_prob(data, solver=solver), dense.log_prob())
    assert_close(law.mean, mean)
    assert_close(law.variance.flatten(), covariance.view(8, 8).diagonal().real, 1e-7)


@pytest.mark.parametrize("name", SERIES)
def test_long_series_find_it_unasked(name):
    x = 500 * points(100_000)[:, 0]
    posterior = opgp.GaussianProcess(SERIES[name][0](B)).condition(
        opgp.Observations(x, normal(len(x), 2), noise=0.1)
    )
    assert posterior.report.solver.startswith("state space")


def test_terms_on_different_times_have_no_state_space():
    kernel = kernels.Separable(base(), B) + kernels.Separable(base(), B).warp(torch.relu)
    x = torch.linspace(3, -3, 400, dtype=torch.float64)
    data = opgp.Observations(x, normal(400, 2), noise=0.1)
    prior = opgp.GaussianProcess(kernel)
    assert_close(prior.log_prob(data), prior.log_prob(data, solver=opgp.solvers.Dense()))


@pytest.mark.parametrize("name", SERIES)
def test_random_features_have_the_kernel_s_covariance(name):
    (make, size, warp), x = SERIES[name], points(3)[:, :1]
    paths = opgp.GaussianProcess(make(B)).sample_paths(3000, features=1000)
    expected = size * kron(matern(warp(x), warp(x), 0.5, 1.5), B)
    assert_close(paths(x).flatten(1).T.cov(), expected, 0.1)


def test_a_subclass_that_redefines_blocks_is_evaluated_by_them():
    x, y = points(8), normal(8, 2)
    dense = Dense(lambda a, b: 2 * kron(matern(a, b, 0.5, 1.5), B), x, y, noise=0.1)
    data = opgp.Observations(x, y, noise=0.1)
    assert_close(opgp.GaussianProcess(Doubled(base(), B)).log_prob(data), dense.log_prob())


STOCK = {
    "scale of multitask": lambda: stock.ScaleKernel(
        stock.MultitaskKernel(stock.RBFKernel(), 2), active_dims=[0]
    ),
    "scale of ours": lambda: stock.ScaleKernel(kernels.Separable(base(), B), active_dims=[1]),
    "scale of ours with columns": lambda: stock.ScaleKernel(
        kernels.Separable(base(), B, active_dims=[1])
    ),
    "gradients": lambda: stock.RBFKernelGrad(active_dims=[0]),
    "scale of gradients": lambda: stock.ScaleKernel(stock.RBFKernelGrad(active_dims=[1])),
    "grid": lambda: stock.GridInterpolationKernel(
        stock.RBFKernel(), 40, grid_bounds=[(-0.5, 1.5)] * 2
    ),
}


@pytest.mark.parametrize("name", STOCK)
def test_gpytorch_s_kernels_give_gpytorch_s_matrix(name):
    kernel, x = STOCK[name]().double().eval(), points(12)
    expected = kernel(x).to_dense()
    found = opgp.GaussianProcess(kernel).predict(x).covariance
    assert_close(found.reshape(expected.shape), expected)
    y = (3 * x[:, :1]).sin() + 0.1 * normal(12, len(expected) // 12)
    assert opgp.fit(x, y, kernel=kernel).search.converged


def test_a_kernel_that_caches_its_grid_follows_its_parameters():
    kernel, x = STOCK["grid"]().double().eval(), points(12)
    prior = opgp.GaussianProcess(kernel)
    prior.predict(x).covariance  # noqa: B018
    kernel.base_kernel.lengthscale = 0.3
    assert_close(prior.predict(x).covariance.view(12, 12), matern(x, x, 0.3, torch.inf), 1e-2)


def test_a_grid_that_follows_the_points_is_the_kernel_it_stands_for():
    kernel = stock.GridInterpolationKernel(stock.RBFKernel(), 100, num_dims=1).double().eval()
    x = points(12)[:, :1]
    expected = kernel(x).to_dense()
    law = opgp.GaussianProcess(kernel).predict(x)
    assert_close(law.covariance.view(12, 12), expected, 1e-4)
    assert_close(law.variance[:, 0], expected.diagonal(), 1e-4)


def test_the_columns_of_a_multitask_kernel_s_child_are_honoured():
    kernel, x = stock.MultitaskKernel(base(active_dims=[0]), 2).double(), points(5)
    coupling = kernel.task_covar_module.covar_matrix.to_dense()
    expected = kron(matern(x[:, :1], x[:, :1], 0.5, 1.5), coupling)
    assert_close(opgp.GaussianProcess(kernel).predict(x).covariance.view(10, 10), expected)


def test_a_scalar_subclass_that_changes_the_distance_keeps_it():
    class Circular(stock.RBFKernel):
        def covar_dist(self, x1, x2, **options):
            return super().covar_dist(x1.sin(), x2.sin(), **options)

    kernel, x = Circular().double(), 9 * points(4)
    assert_close(
        opgp.GaussianProcess(kernel).predict(x).covariance.view(4, 4), kernel(x).to_dense()
    )


def test_blocks_from_a_mixin_and_with_columns():
    class Twice:
        def blocks(self, x1, x2):
            return 2 * super().blocks(x1, x2)

    class Mixed(Twice, kernels.Separable):
        pass

    kernel, x = Mixed(base(), B, active_dims=[1]), points(4)
    expected = 2 * kron(matern(x[:, 1:], x[:, 1:], 0.5, 1.5), B)
    assert_close(kernel.blocks(x, x).transpose(1, 2).reshape(8, 8), expected)
    assert_close(opgp.GaussianProcess(kernel).predict(x).covariance.view(8, 8), expected)


def test_an_overridden_forward_is_refused():
    class Forward(kernels.Separable):
        def forward(self, *args, **options):
            return 2 * super().forward(*args, **options)

    with pytest.raises(TypeError, match="Override blocks or structure"):
        opgp.GaussianProcess(Forward(base(), B))
