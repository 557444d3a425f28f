"""`mean="linear"`, against generalised least squares and universal kriging."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel

import opgp
from opgp import kernels, solvers
from tests.catalogue import DATA, normal, points, positive, separable
from tests.reference import Dense, assert_close, assert_draws, assert_same_gradients, kron
from tests.solvers.test_exactness import COMPLEX

FLAT = 2e-3  # how far the wide prior may be from a flat one


class Kriging:
    """With a flat prior on the coefficients."""

    def __init__(self, dense):
        self.dense, self.precision = dense, torch.linalg.inv(dense.covariance)
        self.seen = dense.a @ self.design(dense.x)
        self.covariance = torch.linalg.inv(self.seen.mH @ self.precision @ self.seen)
        self.estimate = self.covariance @ self.seen.mH @ self.precision @ dense.residual
        self.rest = dense.residual - self.seen @ self.estimate

    def design(self, x):
        rows = torch.column_stack([torch.ones(len(x)), x])
        return kron(rows, torch.eye(self.dense.d).double()).to(self.dense.dtype)

    def predict(self, x):
        dense, design = self.dense, self.design(x)
        gain = dense.gram(x, dense.x).to(dense.dtype) @ dense.a.mH @ self.precision
        unsure = design - gain @ self.seen
        covariance = dense.predict(x)[1].flatten(2).flatten(0, 1)
        mean = design @ self.estimate + gain @ self.rest
        return mean.view(len(x), -1), covariance + unsure @ self.covariance @ unsure.mH

    def restricted_log_prob(self):
        """Up to a constant."""
        matrices = self.precision, self.covariance
        logdets = sum(torch.linalg.slogdet(matrix)[1] for matrix in matrices)
        quadratic = (self.rest.conj() @ self.precision @ self.rest).real
        return (logdets - quadratic) / (1 if self.dense.complex else 2)


def case(data="complete", complex=False, *, n=30, d=2, **options):
    (kernel, gram), given = separable(d, complex), DATA[data](n, d, complex)
    given = {"x": points(n), "y": normal(n, d, complex=complex), **given}
    given = {"noise_covariance": 0.3 * positive(d, complex=complex), **given}
    none = opgp.GaussianNoise(None)
    observations = opgp.Observations(**given)
    model = opgp.ExactModel(observations, kernel, mean="linear", likelihood=none, **options)
    return model, Kriging(Dense(gram, **given, complex=complex)), gram, given


def assert_agrees(model, kriging, tolerance=FLAT):
    x, found = 3 * points(4), model.coefficients
    law, (mean, covariance) = model.predict(x), kriging.predict(x)
    assert_close(found.estimate.flatten(), kriging.estimate, tolerance)
    errors = kriging.covariance.diagonal().real.sqrt()
    assert_close(found.standard_error.flatten(), errors, tolerance)
    assert_close(law.mean, mean, tolerance)
    assert_close(law.covariance.reshape(covariance.shape), covariance, tolerance)
    assert_close(law.variance.flatten(), covariance.diagonal().real, tolerance)


@COMPLEX
@pytest.mark.parametrize("data", sorted(set(DATA) - {"mostly gaps"}))
def test_it_is_universal_kriging(data, complex):
    model, kriging, _, _ = case(data, complex)
    assert_agrees(model, kriging)
    leaves = list(model.kernel.parameters())
    assert_same_gradients(model.log_prob(), kriging.restricted_log_prob(), leaves, 10 * FLAT)


@pytest.mark.parametrize(
    "solver",
    [solvers.Dense(), solvers.Eigen(), solvers.Inducing(30), solvers.Iterative(tolerance=1e-8)],
    ids=str,
)
def test_every_kind_of_solver_serves(solver):
    assert_agrees(*case(solver=solver)[:2])


@COMPLEX
@torch.no_grad()
def test_update_loo_fill_and_draws_carry_the_uncertainty(complex):
    model, kriging, gram, given = case("gaps", complex, n=14)
    x, y, noise = given["x"], given["y"], given["noise_covariance"]

    def on(x, y):
        return Kriging(Dense(gram, x, y, noise_covariance=noise, complex=complex))

    assert_draws(model.predict(3 * x[:3]).sample(20_000), *kriging.predict(3 * x[:3]))
    paths = model.process.sample_paths(5000, anchors=3 * x[:3])
    assert_draws(paths(3 * x[:3]), *kriging.predict(3 * x[:3]))

    held, (mean, covariance) = model.loo(), on(x[1:], y[1:]).predict(x[:1])
    assert_close(held.mean[0, 0], mean[0, 0], 5 * FLAT)
    assert_close(held.variance[0, 0], (covariance + noise)[0, 0].real, FLAT)

    more = 2 * points(3), normal(3, 2, complex=complex)
    updated = model.update(opgp.Observations(*more, noise_covariance=noise))
    assert_agrees(updated, on(torch.cat([x, more[0]]), torch.cat([y, more[1]])))

    far = torch.full((1, 2), 3.0).double()
    data = opgp.Observations(
        torch.cat([x, far]), torch.cat([y, math.nan * y[:1]]), noise_covariance=noise
    )
    filled = opgp.ExactModel(data, model.kernel, mean="linear", likelihood=model.likelihood).fill()
    mean, covariance = kriging.predict(far)
    assert_close(filled.mean[-1:], mean, FLAT)
    assert_close(filled.variance[-1], (covariance + noise).diagonal().real, FLAT)


def test_it_keeps_the_fast_solvers():
    def solver(x, d, base):
        kernel = kernels.Separable(base, opgp.Covariance(d)).double()
        data = opgp.Observations(x, normal(len(x), d))
        return opgp.ExactModel(data, kernel, mean="linear").report.solver

    assert solver(points(200), 8, MaternKernel()).startswith("Woodbury + ")
    assert "dense" not in solver(points(200), 8, MaternKernel())
    in_time = MaternKernel(1.5, active_dims=[0])
    assert solver(points(5000), 2, in_time) == "Woodbury + state space per output"


def sample(n=50):
    x = points(n)
    smooth = (6 * x[:, :1]).sin() * (5 * x[:, 1:]).cos()
    return x, 3 + x @ torch.tensor([[20.0, 1], [-10, 0]]).double() + smooth + 0.1 * normal(n, 2)


def test_a_fit_is_the_same_in_map_coordinates_and_any_units():
    (x, y), new = sample(), 2 * points(5)
    origin, units = torch.tensor([5e6, 2000.0]).double(), torch.tensor([1e4, 1e-2]).double()
    plain = opgp.fit(x, y, mean="linear")
    moved = opgp.fit(origin + units * x, 1e-6 * y + 7, mean="linear")
    first, second = plain.predict(new), moved.predict(origin + units * new)
    assert_close(1e6 * (second.mean - 7), first.mean, 1e-3)
    assert_close(1e6 * second.stddev, first.stddev, 1e-2)
    slopes = plain.coefficients.estimate[1:]
    assert_close(1e6 * moved.coefficients.estimate[1:] * units[:, None], slopes, 1e-3)
    error = slopes - torch.tensor([[20.0, 1], [-10, 0]])
    assert (error.abs() < 3 * plain.coefficients.standard_error[1:]).all()


def test_constant_and_collinear_columns_change_no_prediction():
    (x, y), new = sample(), 2 * points(5)

    def wide(x):
        return torch.column_stack([x, 1e3 * x.sum(1), torch.full((len(x),), 0.1).double()])

    kernel = kernels.Separable(MaternKernel(active_dims=[0, 1]), opgp.Covariance(2)).double()
    plain, padded = (
        opgp.ExactModel(opgp.Observations(z, y), kernel, mean="linear") for z in (x, wide(x))
    )
    assert_close(padded.predict(wide(new)).mean, plain.predict(new).mean, 1e-6)
    assert_close(padded.predict(wide(new)).variance, plain.predict(new).variance, 1e-6)
    found = padded.coefficients
    assert (found.estimate[4] == 0).all()
    assert found.standard_error[4].isinf().all()
    assert (found.standard_error[1:3] > 10 * plain.coefficients.standard_error[1:]).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-3)])
def test_values_on_a_plane_are_fitted(dtype, tolerance):
    x = points(20)
    model = opgp.fit(x, 1 + 2 * x[:, 0] - 3 * x[:, 1], mean="linear", dtype=dtype)
    assert_close(model.coefficients.estimate, torch.tensor([1.0, 2, -3]), tolerance)


def test_tables_name_the_coefficients_and_logarithms_have_their_own():
    x, y = sample()
    inputs = pd.DataFrame(x.numpy(), columns=["east", "north"])
    outputs = pd.DataFrame(np.exp(y.numpy() / 10), columns=["lead", "zinc"])
    model = opgp.fit(inputs, outputs, mean="linear", transform="log", kernel=MaternKernel())
    found = model.coefficients
    assert (found.names, found.outputs) == (("intercept", "east", "north"), ("lead", "zinc"))
    assert found.estimate[1, 0].item() == pytest.approx(2, abs=0.3)
    assert f"{found.estimate[1, 0]:.6g} ± {found.standard_error[1, 0]:.2g}" in str(model)


def test_errors_name_the_cause():
    x, y = sample(10)
    with pytest.raises(ValueError, match='pass mean="linear"'):
        _ = opgp.fit(x, y, kernel=MaternKernel()).coefficients
    with pytest.raises(ValueError, match="not 'quadratic'"):
        opgp.fit(x, y, mean="quadratic")
    with pytest.raises(ValueError, match="output 0 has 3 for 3"):
        opgp.fit(x[:3], y[:3], mean="linear")
    with pytest.raises(TypeError, match="Only fit and ExactModel"):
        opgp.GaussianProcess(MaternKernel(), mean="linear")
    with pytest.raises(ValueError, match="holds measures"):
        opgp.fit([normal(3 + i, 2) for i in range(10)], y, mean="linear")


@pytest.mark.parametrize("solver", [None, solvers.StateSpace(), solvers.Iterative()])
def test_the_component_of_the_mean_is_the_line_with_its_doubt(solver):
    x, new = points(30)[:, :1], torch.tensor([[0.0], [1.0], [5.0]], dtype=torch.float64)
    data = opgp.Observations(x, 3 * x + normal(30, 2))
    kernel = kernels.Separable(MaternKernel(1.5), opgp.Covariance(2)).double()
    model = opgp.ExactModel(data, kernel, mean="linear", solver=solver)
    parts, line = model.components(new), model.coefficients
    assert list(parts) == ["mean", "matern"]
    assert_close(parts["mean"].mean + parts["matern"].mean, model.predict(new).mean, 1e-4)
    assert_close(parts["mean"].mean, line.estimate[0] + new * line.estimate[1], 1e-4)
    assert_close(parts["mean"].stddev[0], line.standard_error[0], 1e-2)
