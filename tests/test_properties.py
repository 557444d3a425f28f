"""Awkward input for every public entry: the right answer or a clear error, and nothing changed."""

import contextlib
import copy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel
from hypothesis import assume, given
from hypothesis import strategies as st

import opgp
from opgp import dilation, kernels, quantum, stats
from opgp.sklearn import GaussianProcessRegressor, RidgeRegressor
from opgp.solvers import Inducing, Iterative, NotConverged, NotPositiveDefinite, StateSpace
from tests.reference import Dense, assert_close, kron, matern
from tests.strategies import SCALES, seeded

FORMS = {
    "array": lambda a: a,
    "strided": lambda a: np.repeat(a, 2, 0)[::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "by column": np.asfortranarray,
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "tensor": lambda a: torch.tensor(a).mT.contiguous().mT,
    "single": lambda a: a.astype("F" if a.dtype.kind == "c" else "f"),
}


@st.composite
def tables(draw, complex=True):
    """x, y and new points in unit scale, the scales, and the form in which they are passed."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    n, m = draw(st.sampled_from([1, 2, 3, 12])), draw(st.sampled_from([0, 1, 4]))
    p, d = draw(st.sampled_from([1, 3])), draw(st.sampled_from([1, 2, 5]))
    x, y = rng.uniform(size=(n, p)), rng.normal(size=(n, d))
    if complex and draw(st.booleans()):
        y = y + 1j * rng.normal(size=(n, d))
    if draw(st.booleans()):
        x[-1], y[-1] = x[0], y[0]
    if n > 2 and draw(st.booleans()):
        y[1, 0] = np.nan
    scales = draw(SCALES), np.array([draw(SCALES) for _ in range(d)])
    return x, y, rng.uniform(size=(m, p)), scales, draw(st.sampled_from(list(FORMS)))


@contextlib.contextmanager
def unchanged(*arrays):
    before = copy.deepcopy(arrays)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield
    for old, new in zip(before, arrays, strict=True):
        np.testing.assert_array_equal(np.asarray(old), np.asarray(new))


def assert_sound(law):
    for values in law.mean, law.covariance, law.point_covariance, *law.interval(), law.sample(2):
        assert values.isfinite().all()
    assert (law.variance >= 0).all()


@seeded(60)
@given(tables(), st.sampled_from([None, None, Inducing(5), Iterative()]))
def test_fit_does_not_depend_on_units(case, solver):
    x, y, new, (length, size), form = case
    arrays = [FORMS[form](a) for a in (x * length, y * size, new * length)]
    options = {"kernel": MaternKernel(), "solver": solver}
    with unchanged(*arrays):
        model = opgp.fit(*arrays[:2], **options)
        law = model.predict(arrays[2], noisy=True)
        for other in law, model.fill(), model.update(*arrays[:2]).predict(arrays[2]):
            assert_sound(other)
        assert solver or not (model.loo().variance < 0).any()
    plain = opgp.fit(x, y, **options).predict(new, noisy=True)
    assert ((law.mean / torch.tensor(size) - plain.mean).abs() <= 0.3 * plain.stddev).all()


@seeded(25)
@given(tables(complex=False), st.sampled_from([torch.float32, torch.float64]))
def test_the_default_fit_and_its_adapters(tmp_path_factory, case, dtype):
    x, y, new, (length, size), form = case
    x, y, new = (FORMS[form](a) for a in (x * length, y * size, new * length))
    path = tmp_path_factory.mktemp("model") / "file"
    with unchanged(x, y, new):
        model = opgp.fit(x, y, dtype=dtype)
        model.save(path)
        assert_sound(law := model.predict(new))
        assert torch.equal(opgp.load(path).predict(new).mean, law.mean)
        for estimator in GaussianProcessRegressor(MaternKernel()), RidgeRegressor():
            assert np.isfinite(estimator.fit(x, y).predict(x)).all()


@seeded(200)
@given(
    tables(),
    st.booleans(),
    st.sampled_from([0, 0.1]),
    st.sampled_from([None, StateSpace(), Iterative(tolerance=1e-9), Inducing()]),
)
def test_a_process_is_right_or_says_why_not(case, singular, noise, solver):
    x, y, new, (length, size), form = case
    assume(x.shape[1] == 1 or not isinstance(solver, StateSpace))
    d, base = y.shape[1], MaternKernel(1.5).double()
    base.lengthscale = torch.tensor(0.5 * length, dtype=torch.float64)
    coupling = torch.ones(d, d).double() + (not singular) * torch.eye(d)
    kernel = kernels.Separable(base, coupling.numpy() * np.outer(size, size))
    prior = opgp.GaussianProcess(kernel, complex=y.dtype.kind == "c")
    arrays = [FORMS[form](a) for a in (x * length, y * size, new * length)]
    with unchanged(*arrays), torch.no_grad():
        data = opgp.Observations(*arrays[:2], noise=noise * size[None] ** 2)
        try:
            posterior = prior.condition(data, solver=solver)
            assert_sound(law := posterior.predict(arrays[2]))
        except (NotPositiveDefinite, NotConverged) as error:
            assert not noise and "needs noise" in str(error)
            return
        assert prior.log_prob(data, solver=solver).isfinite()
        assert posterior.sample_paths(2, features=8)(arrays[2]).isfinite().all()
    if noise and len(new):
        x, y, new = map(torch.tensor, (x, y, new))
        dense = Dense(
            lambda a, b: kron(matern(a, b, 0.5, 1.5), coupling),
            x,
            y,
            noise=noise,
            complex=prior.complex,
        )
        mean, covariance = dense.predict(new)
        assert_close(law.mean / torch.tensor(size), mean, 1e-4)
        assert_close(
            law.variance / torch.tensor(size) ** 2, torch.einsum("iaia->ia", covariance).real, 1e-4
        )
        if solver is None:
            assert_close(
                opgp.ridge(kernel, data).predict(arrays[2]) / torch.tensor(size), mean, 1e-4
            )
            assert opgp.ridge_path(kernel, data, [0.1, 1.0]).norms.isfinite().all()


@seeded(40)
@given(tables(), st.booleans())
def test_dilations(case, singular):
    x, y, _, (length, size), form = case
    d, base = y.shape[1], MaternKernel(0.5).double()
    base.lengthscale = torch.tensor(length, dtype=torch.float64)
    coupling = (torch.ones(d, d).double() + (not singular) * torch.eye(d)) * size[0] ** 2
    kernel, x = kernels.Separable(base, coupling), FORMS[form](x * length)
    with unchanged(x):
        factor = dilation.dilate(kernel, x).at(0)
        assert_close(factor.mH @ factor, coupling)
        values = dilation.radon_nikodym(0.25 * kernel, kernel, x).eigenvalues
        assert_close(values, torch.full_like(values, 0.25), 1e-6)


@seeded(60)
@given(tables(complex=False))
def test_scores_and_tests_scale_with_their_data(case):
    x, _, new, (length, _), form = case
    assume(len(new))
    a, b = (FORMS[form](part * length) for part in (x, new))
    with unchanged(a, b):
        assert_close(stats.energy_score(a, b[0]) / length, stats.energy_score(x, new[0]), 1e-5)
        assert_close(stats.crps(a.T, b[0]) / length, stats.crps(x.T, new[0]), 1e-5)
        if min(len(x), len(new)) > 1:
            assert abs(stats.mmd2(a, b) - stats.mmd2(x, new)) < 1e-4
            assert 0 < stats.two_sample_test(a, b, permutations=20).pvalue <= 1


@seeded(25)
@given(tables(complex=False), st.sampled_from([1, 20, 10**9]), st.sampled_from(["Z", "XYZ"]))
def test_quantum_states_are_physical(case, shots, bases):
    x, y, new, (length, _), form = case
    ups = np.round(shots * np.clip(np.nan_to_num(y[:, 0]), 0, 1)).astype(int)
    counts = [{"0": up, "1": shots - up} for up in ups]
    s, new = (FORMS[form](part * length) for part in (x, new))
    with unchanged(s, new):
        rows = [bases[i % len(bases)] for i in range(len(s))]
        model = quantum.fit_states(
            quantum.Measurements.from_counts(s, rows, counts, bit_order="big")
        )
        states = model.predict(new)
        assert_sound(states.expect(["X", "Z"]))
        for matrices in states.state, states.sample(2):
            assert (torch.linalg.eigvalsh(matrices) > -1e-12).all()
        for law in states.purity(), states.entropy(count=20), states.fidelity([1, 0]):
            assert all(bound.isfinite().all() for bound in (law.mean, *law.interval()))
        assert np.isfinite([model.diagnose().overdispersion, model.suggest(s).gain]).all()


@pytest.mark.parametrize("step", [1, 3])
def test_an_interrupted_fit_leaves_its_arguments_usable(step):
    x, y = torch.rand(20, 2).double().requires_grad_(), torch.randn(20, 2)
    kernel, calls = kernels.Separable(MaternKernel(), opgp.Covariance(2)), iter(range(10**6))
    expected, threads = (
        opgp.fit(x, y, kernel=kernel, mean=torch.cos).predict(x).mean,
        torch.get_num_threads(),
    )
    before = copy.deepcopy(kernel.state_dict())

    def mean(x):
        if next(calls) == step:
            raise KeyboardInterrupt
        return x.cos()

    with pytest.raises(KeyboardInterrupt):
        opgp.fit(x, y, kernel=kernel, mean=mean)
    assert all(torch.equal(before[key], value) for key, value in kernel.state_dict().items())
    assert (x.grad, torch.is_grad_enabled(), torch.get_num_threads()) == (None, True, threads)
    assert torch.equal(opgp.fit(x, y, kernel=kernel, mean=mean).predict(x).mean, expected)


LARGE = """
import resource, torch, opgp
from gpytorch.kernels import MaternKernel
from opgp.solvers import Inducing, Iterative

torch.set_num_threads(1)
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
kernel = opgp.kernels.Separable(MaternKernel(1.5), opgp.Covariance(2)).double()
prior = opgp.GaussianProcess(kernel)
for n, p, m, solver in [
    (500_000, 1, 500_000, None),
    (200_000, 2, 200_000, Inducing(50)),
    (12_000, 2, 2, Iterative(tolerance=0.01, rank=300, probes=2)),
    (500, 2, 200_000, None),
]:
    data = opgp.Observations(torch.rand(n, p).double(), torch.randn(n, 2), noise=1.0)
    prior.log_prob(data, solver=solver).backward()
    with torch.no_grad():
        law = prior.condition(data, solver=solver).predict(torch.rand(m, p))
        assert (law.variance > 0).all() and law.mean.abs().max() < 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on the data segment")
def test_large_problems_under_a_memory_cap():
    """The Gram matrix or cross covariance of each would need more than the 2 GB, with its work."""
    done = subprocess.run(
        [sys.executable, "-c", LARGE], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
