import pytest
import torch

import opgp
from opgp import Observations, kernels
from opgp.kernel_ridge import path as path_module
from tests.catalogue import DATA, KERNELS, normal, points, positive, scalar
from tests.reference import Dense, assert_close
from tests.tables import Table, sites

TOLERANCE = 1e-9
COMPLEX = pytest.mark.parametrize("complex", [False, True], ids=["real", "complex"])


class Case:
    """A ridge problem, with its K̃, L̃ and y as dense matrices on the observed values."""

    def __init__(self, kernel, data, complex, noise="identity"):
        self.kernel, self.gram = KERNELS[kernel](3, complex)
        given = {"x": points(9), "y": normal(9, 3, complex=complex), **DATA[data](9, 3, complex)}
        dense = dict(given)
        if noise in ("kernel", "both"):
            given["noise_kernel"], noise_gram = KERNELS["fixed"](3, complex)
            dense["noise_gram"] = noise_gram(given["x"], given["x"])
        if noise in ("covariance", "both"):
            given["noise_covariance"] = dense["noise_covariance"] = positive(3, complex=complex)
        if not any(name.startswith("noise") for name in given):
            dense["noise"] = 1.0
        self.data, self.dense = Observations(**given), Dense(self.gram, **dense, complex=complex)
        a = self.dense.a
        self.k = (a @ self.gram(given["x"], given["x"]).to(a.dtype) @ a.mH).detach()
        self.l, self.y = self.dense.covariance.detach() - self.k, self.dense.residual


@COMPLEX
@pytest.mark.parametrize(
    ("data", "noise"),
    [
        *((data, "identity") for data in DATA),
        ("gaps", "kernel"),
        ("one direction", "kernel"),
        ("long format", "both"),
    ],
)
def test_it_solves_the_primal_problem(data, noise, complex):
    """Least squares over coordinates h of F = V* h, on the observed and the new points."""
    case, new, penalty = Case("separable", data, complex, noise), points(2), 0.3
    both = torch.cat([new, case.data.x])
    values, vectors = torch.linalg.eigh(case.gram(both, both).detach().to(case.y.dtype))
    features = vectors * values.clamp_min(0).sqrt()
    whiten = torch.linalg.cholesky(case.l).inverse()
    design = torch.cat(
        [whiten @ case.dense.a @ features[6:], penalty**0.5 * torch.eye(len(values)).double()]
    )
    target = torch.cat([whiten @ case.y, torch.zeros(len(values))])
    h = torch.linalg.lstsq(design, target[:, None]).solution[:, 0]

    fit = opgp.ridge(case.kernel, case.data, penalty=penalty)
    expected = (features[:6] @ h).view(2, 3)
    assert_close(fit.predict(new), expected, TOLERANCE)
    assert_close(fit.function(new), expected, TOLERANCE)
    assert_close(fit.process.predict(new).mean, expected, TOLERANCE)
    assert_close(fit.norm, h.norm(), TOLERANCE)
    assert_close(fit.objective, (design @ h - target).norm() ** 2, TOLERANCE)
    assert fit.coefficients.shape == case.data.y.shape
    coefficients = fit.coefficients.flatten()[case.dense.seen]
    assert_close(case.k @ coefficients, case.dense.a @ features[6:] @ h, TOLERANCE)


@COMPLEX
@pytest.mark.parametrize("count", [1, 30], ids=["few penalties", "many"])
@pytest.mark.parametrize(
    ("kernel", "data", "noise"),
    [
        *(("separable", data, "identity") for data in DATA),
        *((kernel, "complete", "covariance") for kernel in KERNELS),
        *(
            ("separable", data, noise)
            for data in ("complete", "gaps")
            for noise in ("kernel", "both")
        ),
        ("complex base", "complete", "kernel"),
    ],
)
def test_the_path_equals_refitting(kernel, data, noise, count, complex, monkeypatch):
    case, penalties = (
        Case(kernel, data, complex, noise),
        torch.logspace(-2, 1, count, dtype=torch.float64),
    )
    monkeypatch.setattr(path_module, "_DENSE_COST", 0 if count > 1 else 1e9)
    path = opgp.ridge_path(case.kernel, case.data, penalties)
    rows = case.dense.seen.nonzero()[:, 0] // case.data.values.shape[1]
    for i in (0, count - 1):
        matrix, residuals = case.k + penalties[i] * case.l, torch.zeros_like(case.y)
        for row in rows.unique():
            out, rest = rows == row, rows != row
            fitted = case.k[out][:, rest] @ torch.linalg.solve(matrix[rest][:, rest], case.y[rest])
            residuals[out] = case.y[out] - fitted
        assert_close(path.loo_residuals[i].flatten()[case.dense.seen], residuals, TOLERANCE)
        assert_close(path.loo_errors[i], residuals.abs().square().mean(), TOLERANCE)
        assert_close(path.norms[i], path[i].norm, TOLERANCE)
        assert_close(path.objectives[i], path[i].objective, TOLERANCE)
    assert path.best().penalty == path.best_penalty == penalties[path.loo_errors.argmin()]


def test_directions_are_conjugated():
    for y, expected in [(-1j, 1), (1j, -1)]:
        fit = opgp.ridge(Table([[1.0]]), Observations(sites(1), [y], directions=[[1j]], noise=0))
        assert fit.predict(sites(1)).item() == pytest.approx(expected)


def test_singular_noise_confines_the_residuals():
    one = Table([[1.0]])
    assert (
        opgp.ridge(one, Observations(sites(1), [1.0], noise_kernel=0 * one)).predict(sites(1)) == 1
    )
    (kernel, _), x, y = KERNELS["separable"](3, True), points(5), normal(5, 3, complex=True)
    v = normal(3, 1, complex=True)
    residuals = y - opgp.ridge(kernel, Observations(x, y, noise_covariance=v @ v.mH)).predict(x)
    assert_close(residuals @ v.conj() @ v.T / v.norm() ** 2, residuals, TOLERANCE)


def test_a_noise_kernel_gives_repeats_the_same_noise():
    one, x = Table([[1.0]]), [0.0, 0.0]
    fit = opgp.ridge(one, Observations(x, [1.0, 1.0], noise_kernel=one))
    assert fit.predict([0.0]).item() == pytest.approx(1 / 2)
    assert opgp.ridge(one, Observations(x, [1.0, 1.0])).predict([0.0]).item() == pytest.approx(
        2 / 3
    )
    contradictory = Observations(x, [1.0, 2.0], noise_kernel=one)
    for use in (
        lambda: opgp.ridge(one, contradictory),
        lambda: opgp.ridge_path(one, contradictory, [1, 2]),
    ):
        with pytest.raises(ValueError, match="outside its range"):
            use()


def test_a_large_separable_path_stays_factored():
    """K̃ would take 33 GB."""
    (base, k), coupling, x, c = scalar(), positive(64), points(1000), normal(1000, 64)
    y = k(x, x).detach() @ c @ coupling + 0.5 * c
    path = opgp.ridge_path(kernels.Separable(base, coupling), Observations(x, y), [0.5, 2.0])
    assert_close(path[0].coefficients, c, 1e-8)
    assert_close(path.objectives[0], 0.5 * (y * c).sum(), TOLERANCE)


@pytest.mark.parametrize("cost", [0, 1e9], ids=["dense", "one by one"])
def test_leave_one_out_when_signal_and_noise_together_are_singular(cost, monkeypatch):
    monkeypatch.setattr(path_module, "_DENSE_COST", cost)
    x, errors = torch.linspace(0, 3, 6, dtype=torch.float64), normal(6)
    kernel = kernels.Factored(lambda s: torch.stack([s**0, s], 1).expand(-1, -1, 2))
    y = torch.stack([2 * x + errors, 2 * x - errors], 1)
    path = opgp.ridge_path(kernel, Observations(x, y, noise_covariance=[[1, -1], [-1, 1]]), [0.3])
    assert_close(path.loo_residuals[0, :, 0], errors, 1e-5)
