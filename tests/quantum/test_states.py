"""Inference on states, against dense algebra, QuTiP and a general optimiser."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import qutip
import torch
from gpytorch.kernels import RBFKernel
from scipy.optimize import minimize

import opgp
from experiments import driven
from experiments.driven import pauli
from opgp.quantum import Estimate, Measurements, fit_states, fitting
from opgp.quantum.physical import nearest
from opgp.quantum.space import Space
from tests.catalogue import normal, positive
from tests.reference import Dense, assert_close, assert_draws, kron, matern

LABELS = ["".join(letters) for letters in product("IXYZ", repeat=2)][1:]
PAULIS = np.array([pauli(label).full() for label in LABELS])


@pytest.fixture(scope="module")
def system():
    seen, unseen, rng = driven.evolve(101)
    data = Measurements.from_counts(*driven.measure(seen, rng), bit_order="big")
    model = fit_states(data)
    return model, model.predict(driven.UNSEEN), unseen


def bloch(t):
    return np.column_stack([0.8 * np.sin(2 * t), 0.3 + 0 * t, 0.5 * np.cos(2 * t)])


def qubit_counts(t, vectors, shots, rng, settings="XYZ"):
    ups = rng.binomial(shots, (1 + vectors[:, ["XYZ".index(s) for s in settings]]) / 2).flatten()
    tables = [{"0": up, "1": shots - up} for up in ups]
    times, settings = np.repeat(t, len(settings)), list(settings) * len(t)
    return Measurements.from_counts(times, settings, tables, bit_order="big")


def test_pooled_counts_give_the_multinomial_posterior():
    """The reference drops each circuit's last outcome and uses (diag p - p pᵀ) / shots."""
    seen, _, rng = driven.evolve(100)
    times, settings, counts = (column[:18] for column in driven.measure(seen, rng, 3))
    data = Measurements.from_counts(times, settings, counts, bit_order="big")
    (readings, point), belief = data.readings(), 0.05 * normal(6, 15)
    variances = readings.noise(point, belief, 0 * belief)
    pooled = readings.pool(point, variances, 0 * belief)
    kernel = RBFKernel().double()
    prior = opgp.GaussianProcess(opgp.kernels.Separable(kernel, 0.2 * torch.eye(15).double()))
    law = prior.condition(pooled.exact(data.s, 1.0, None)).predict([0.3, 2.0])

    signs, directions, noise = np.array([[1, 1], [1, -1], [-1, 1]]), [], []
    for (a, b), p in zip(settings, (100 * variances).view(18, 4)[:, :3], strict=True):
        rows = torch.zeros(3, 15, dtype=torch.float64)
        for label, sign in {
            a + "I": signs[:, 0],
            "I" + b: signs[:, 1],
            a + b: signs.prod(1),
        }.items():
            rows[:, LABELS.index(label)] = torch.tensor(sign / 4)
        directions.append(rows)
        noise.append((p.diag() - p.outer(p)) / 100)
    y = torch.tensor(
        [[c.get(k, 0) / 100 - 0.25 for k in ("00", "01", "10")] for c in counts],
        dtype=torch.float64,
    )
    dense = Dense(
        lambda a, b: kron(matern(a, b, kernel.lengthscale, np.inf), 0.2 * torch.eye(15).double()),
        torch.tensor(times)[:, None],
        y,
        directions=torch.stack(directions),
    )
    dense.covariance = dense.covariance + torch.block_diag(*noise)
    mean, covariance = dense.predict(torch.tensor([[0.3], [2.0]], dtype=torch.float64))
    assert_close(law.mean, mean, 1e-6)
    assert_close(law.covariance, covariance, 1e-6)


def test_values_from_the_same_shots_keep_their_covariance():
    s, values, covariance = np.arange(5.0), 0.3 * normal(5, 3), 0.05 * positive(5, 3)
    values[2, 1], values[0, 0] = torch.nan, 1.2  # a gap, and a corrected value beyond 1
    data = Measurements.from_expectations(s, list("XYZ"), values, covariance=covariance)
    base = RBFKernel().double().requires_grad_(False)
    kernel = opgp.kernels.Separable(base, torch.eye(3).double())
    law = fit_states(data, kernel=kernel, excess_noise=False).predict([1.5]).expect(list("XYZ"))
    mean, expected = Dense(
        lambda a, b: kron(matern(a, b, base.lengthscale, np.inf), torch.eye(3).double()),
        torch.tensor(s)[:, None],
        values,
        noise_covariance=covariance,
    ).predict(torch.tensor([[1.5]]).double())
    assert_close(law.mean, mean)
    assert_close(law.covariance, expected)


@pytest.mark.parametrize("dims", [(2,), (3,), (2, 2)])
@pytest.mark.parametrize("spread", [0, 3])
def test_the_physical_state_is_the_nearest_in_the_metric(dims, spread):
    space = Space(dims)
    size, d = space.size, space.size**2 - 1
    scales = torch.logspace(-spread, 0, d, dtype=torch.float64)
    target, covariance = normal(d), positive(d) * scales.outer(scales)
    target, precision = 2.5 * target / target.norm(), covariance.inverse()

    def distance(f):
        return (f - target) @ precision @ (f - target)

    def objective(raw):
        raw = torch.tensor(raw, requires_grad=True)
        root = torch.view_as_complex(raw.view(size, size, 2))
        value = distance(space.coordinates(root @ root.mH)[1:] / raw.square().sum()).log()
        return value.item(), torch.autograd.grad(value, raw)[0].numpy()

    best = minimize(objective, normal(2 * size**2).numpy(), jac=True, tol=1e-12).fun
    found = nearest(space, target[None, None], covariance[None], 1e-7)[0, 0]
    assert torch.linalg.eigvalsh(space.states(found))[0] > -1e-12
    assert distance(found).log() <= best + 1e-5


def test_driven_qubits(system):
    model, states, truth = system
    assert "spectral" in model.search.chosen
    assert driven.infidelity(states.state.numpy(), truth) < 0.012
    values = np.transpose(qutip.expect([pauli(label) for label in LABELS], truth))
    assert 0.9 <= driven.covered(states.expect(LABELS), values) <= 0.99
    for matrices in states.state, states.sample(3):
        assert torch.linalg.eigvalsh(matrices).min() > -1e-12
    for matrices in states.state, states.mean, states.sample(3, physical=False):
        assert (torch.einsum("...ii", matrices) - 1).abs().max() < 1e-12
    found = model.diagnose()
    assert 0.92 < found.coverage < 0.98
    assert 0.8 < found.overdispersion < 1.2
    assert (found.unmeasured, len(found.blind)) == ([], 0)
    assert model.search.chosen in str(model)


def test_expectations_are_linear_in_the_state(system):
    states = system[0].predict([1.0, 1.2, 11.0])
    operators = positive(2, 4, complex=True)
    law = states.expect(operators)
    assert_close(law.mean, torch.einsum("qij,mji->mq", operators, states.mean).real)
    mixing = torch.einsum("qij,aji->qa", operators, torch.tensor(PAULIS)).real / 4
    expected = torch.einsum("qa,manb,rb->mqnr", mixing, states.coordinates.covariance, mixing)
    assert_close(law.covariance, expected)
    assert_draws(law.sample(4000), law.mean, expected)
    draws = torch.einsum("qij,cmji->cmq", operators, states.sample(4000, physical=False)).real
    assert_draws(draws, law.mean, expected)


def test_functions_of_the_state_match_qutip():
    state, mixed, ket = (
        qutip.rand_dm(4, seed=0),
        qutip.rand_dm(4, seed=1),
        qutip.rand_ket(4, seed=2),
    )
    data = Measurements.from_states([0], [state.full()], errors=1e-4)
    states = fit_states(data).predict([0, 0])
    for estimate, expected in [
        (states.purity(), state.purity()),
        (states.entropy(), qutip.entropy_vn(state, 2)),
        (states.fidelity(mixed), qutip.fidelity(state, mixed) ** 2),
        (states.fidelity([mixed, mixed]), qutip.fidelity(state, mixed) ** 2),
        (states.fidelity(ket), qutip.fidelity(state, ket) ** 2),
        (states.fidelity(np.array(2 * [ket.full()[:, 0]])), qutip.fidelity(state, ket) ** 2),
    ]:
        lower, upper = estimate.interval(0.99)
        assert estimate.mean.tolist() == pytest.approx([expected] * 2, abs=1e-4)
        assert ((lower <= expected) & (expected <= upper) & (upper - lower < 0.01)).all()


def test_intervals_cover_pure_states():
    t, rng = np.linspace(0, 6, 60), np.random.default_rng(0)
    vectors = np.column_stack([np.sin(2 * t), 0 * t, np.cos(2 * t)])
    states = fit_states(qubit_counts(t, vectors, 200, rng)).predict(t)
    kets = np.column_stack([np.cos(t), np.sin(t)])
    for law, truth in (states.purity(), 1), (states.fidelity(kets), 1), (states.entropy(), 0):
        lower, upper = law.interval()
        assert ((lower <= truth + 1e-9) & (truth - 1e-9 <= upper)).double().mean() > 0.85


def test_shots_that_all_agree_have_finite_weight():
    data = Measurements.from_counts(range(8), "Z", [{"0": 50}] * 8, bit_order="big")
    model = fit_states(data)
    law = model.predict([3.5]).expect("Z")
    assert 1e-3 < law.stddev < 0.05
    assert abs(law.mean - 1) < 2 * law.stddev
    found = model.diagnose()
    assert found.unmeasured == ["X", "Y"]
    assert (
        torch.einsum("kij,ji->k", found.blind, torch.tensor(pauli("Z").full())).abs().max() < 1e-9
    )
    assert model.suggest([1.0, 2.0]).setting in "XY"
    assert (data.local_observables("Z").variances > 0).all()


@pytest.mark.parametrize("repeats", [1, 4])
def test_excess_noise_is_learned(repeats):
    t, rng = np.linspace(0, 6, 50).repeat(repeats), np.random.default_rng(0)

    def drifting():
        return bloch(t) + 0.05 * rng.normal(size=(len(t), 3))

    data, fresh = qubit_counts(t, drifting(), 5000, rng), drifting()
    model = fit_states(data)
    law = model.predict(t).expect(list("XYZ"), noise=(1 - fresh**2) / 5000)
    assert 0.88 < driven.covered(law, fresh) < 0.995
    assert 9 < model.diagnose().overdispersion < 25
    assert fit_states(data, excess_noise=False).dispersion == 1


def test_a_simulator_as_the_mean():
    def simulator(t):
        x, y, z = bloch(np.array([t]))[0]
        return (pauli("I") + x * pauli("X") + y * pauli("Y") + z * pauli("Z")) / 2

    t, later = np.linspace(0, 9, 6), np.linspace(0, 12, 30)
    data = qubit_counts(t, bloch(t) - [0, 0.1, 0], 2000, np.random.default_rng(0))
    law = fit_states(data, mean=simulator).predict(later).expect(list("XYZ"))
    assert np.abs(law.mean.numpy() - bloch(later) + [0, 0.1, 0]).max() < 0.06


def test_large_problems_are_conditioned_exactly(monkeypatch):
    t, rng = np.linspace(0, 4, 12), np.random.default_rng(0)
    data = qubit_counts(t, bloch(t), 300, rng)
    whole = fit_states(data, kernel=RBFKernel()).predict(t).coordinates
    monkeypatch.setattr(fitting, "EXACT_VALUES", 0)
    law = fit_states(data, kernel=RBFKernel()).predict(t).coordinates
    assert ((law.mean - whole.mean).abs() < 0.2 * whole.stddev).all()


def test_tilted_measurements_and_two_parameters():
    rng, truth = np.random.default_rng(0), lambda s: bloch(s[:, 0] * s[:, 1])
    s, axes = rng.uniform(size=(80, 2)), rng.normal(size=(80, 3))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    spins = np.einsum("na,aij->nij", axes, [pauli(letter).full() for letter in "XYZ"])
    ups = rng.binomial(2000, (1 + (axes * truth(s)).sum(1)) / 2)
    povms = np.stack([np.eye(2) + spins, np.eye(2) - spins], 1) / 2
    model = fit_states(Measurements.from_povm(s, povms, np.column_stack([ups, 2000 - ups])))
    new = rng.uniform(size=(40, 2))
    law = model.predict(new).expect(list("XYZ"))
    assert np.abs(law.mean.numpy() - truth(new)).mean() < 0.02
    assert driven.covered(law, truth(new)) > 0.85
    assert model.suggest([[0.5, 0.5], [3.0, 3.0]], list(povms[:3])).s.tolist() == [3, 3]


def test_the_order_of_rows_does_not_matter():
    t, rng = np.linspace(0, 4, 10), np.random.default_rng(0)
    first, second = (qubit_counts(t, bloch(t), 300, rng, settings) for settings in ("XY", "Z"))
    a, b = (fit_states(data).predict([1.1]).mean for data in (first + second, second + first))
    assert_close(a, b, 1e-5)


def test_too_large_is_refused_and_local_observables_serve():
    rng = np.random.default_rng(0)
    recipes, bits = rng.integers(3, size=(2, 300, 60)), rng.integers(2, size=(2, 300, 60))
    bits[:, :, 7] *= recipes[:, :, 7] != 2  # qubit 7 is in |0>
    data = Measurements.from_shadows([5.0, 1.0], bits, recipes, bases="XYZ")
    with pytest.raises(ValueError, match=r"5 qubits.*local_observables"):
        fit_states(data)
    found = data.local_observables(["I" * 7 + "Z" + "I" * 52, "X" * 60])
    assert found.s.tolist() == [[5.0], [1.0]]
    assert (found.values[:, 0] == 1).all()
    assert found.values[:, 1].isnan().all()
    with pytest.raises(ValueError, match="20,000"):
        fit_states(
            Measurements.from_expectations(range(7000), list("XYZ"), np.ones((7000, 3)), errors=1)
        )


@pytest.mark.parametrize("estimator", ["matched", "shadow"])
def test_local_observables_have_the_stated_covariance(estimator):
    rng, repeats = np.random.default_rng(0), 1500
    recipes, bits = rng.integers(3, size=(repeats, 600, 2)), rng.integers(2, size=(repeats, 600, 2))
    bits = np.where(recipes == 2, rng.uniform(size=(repeats, 600, 1)) < 0.3, bits)
    data = Measurements.from_shadows(range(repeats), bits, recipes, bases="XYZ")
    operators = ["ZI", "IZ", {"ZI": 1, "XX": 0.5, "II": 2}]
    found = data.local_observables(operators, estimator=estimator, covariance=True)
    assert_draws(found.values, torch.tensor([0.4, 0.4, 2.4]), found.covariance.mean(0))
    assert_close(found.errors.square(), found.covariance.diagonal(dim1=1, dim2=2))
    assert (found.variances.mean(0) > 0.9 * found.values.var(0)).all()
    weights = 1 / found.variances[:, 0]  # a fit's weights must not follow the errors
    assert abs(weights @ found.values[:, 0] / weights.sum() - 0.4) < 0.004


def test_what_was_never_measured_is_unknown():
    data = Measurements.from_counts(range(10), "Z", [{"0": 500, "1": 500}] * 10, bit_order="big")
    states = fit_states(data).predict([5])
    for law, low, high in [
        (states.expect("X"), -1, 1),
        (states.purity(), 0.53, 0.97),
        (states.fidelity([0.5**0.5] * 2), 0.01, 0.99),
        (states.entropy(), 0.2, 0.95),
    ]:
        lower, upper = law.interval()
        assert lower <= low and upper >= high
    assert states.expect("Z").stddev < 0.02
    with pytest.raises(ValueError, match="uniformly random"):
        data.local_observables("Z", estimator="shadow")


def test_values_with_shots_are_counts():
    t, rng = np.linspace(0, 3, 7), np.random.default_rng(0)
    ups = rng.binomial(10, (1 + np.cos(t)) / 2)
    counted = Measurements.from_counts(
        t, "Z", [{"0": k, "1": 10 - k} for k in ups], bit_order="big"
    )
    stated = Measurements.from_expectations(t, "Z", ups / 5 - 1, shots=10)
    assert_close(
        *(fit_states(data).predict(t).expect("Z").stddev for data in (counted, stated)), 1e-4
    )
    with pytest.raises(ValueError, match=r"values\[0, 0\] exact.*shots="):
        Measurements.from_expectations(t, "Z", ups / 5 - 1, errors=np.sqrt(ups * (10 - ups) / 250))


def test_pandas_columns_are_taken_by_position(system):
    settings = pd.Series(["XX", "ZY", "YZ"], index=[7, 0, 1])
    assert system[0].suggest([1.0], settings)[:3] == system[0].suggest([1.0], list(settings))[:3]
    assert_close(system[1].expect(settings).mean, system[1].expect(list(settings)).mean)
    effects = pd.Series([np.diag([1.0, 0]), np.diag([0, 1.0])], index=[3, 4])
    data = Measurements.from_povm(
        [0, 1, 2], effects, pd.DataFrame({"up": [9] * 3, "down": [1] * 3})
    )
    assert data.readings()[0].values.tolist() == [0.9, 0.1] * 3


def test_the_mean_of_a_nearly_pure_state_lies_inside_its_interval():
    t, length = np.linspace(0, 3, 12), (2 * 0.983 - 1) ** 0.5
    vectors = length * np.column_stack([np.sin(t + 0.8), 0 * t, np.cos(t + 0.8)])
    kets = np.column_stack([np.cos(t / 2 + 0.4), np.sin(t / 2 + 0.4)])
    purities = []
    for seed in range(4):
        data = qubit_counts(t, vectors, 200, np.random.default_rng(seed))
        states = fit_states(data, kernel=RBFKernel()).predict(t)
        for law in states.purity(), states.fidelity(kets), states.entropy():
            lower, upper = law.interval()
            assert ((lower + 1e-5 < law.mean) & (law.mean < upper - 1e-5)).all()
        purities.append(states.purity().mean)
    assert torch.cat(purities).mean() == pytest.approx(0.983, abs=0.015)


@pytest.mark.parametrize("centre", [1.0, 1.5])
def test_an_estimate_at_or_past_its_limit_keeps_its_spread(centre):
    """The mean of min(Z, 0) is -1 / √(2π) for a standard normal Z."""
    quantiles = torch.special.ndtri((torch.arange(4001).double() + 0.5) / 4001)
    law = Estimate(centre + 0.01 * quantiles[:, None], 0.0, 1.0)
    assert law.mean.item() == pytest.approx(1 - 0.01 / (2 * np.pi) ** 0.5, abs=1e-5)
    assert torch.cat(law.interval()).tolist() == pytest.approx([1 - 0.0196, 1], abs=1e-4)


def repeated_bases(qubits, shots, rng, shuffled=False):
    """Shadows of qubits with <Z> = 0.7, at 600 points that each have 100 random bases."""
    recipes = [rng.integers(3, size=(100, qubits)).repeat(shots, 0) for _ in range(600)]
    recipes = rng.permutation(recipes, axis=1) if shuffled else np.array(recipes)
    return rng.uniform(size=recipes.shape) < np.where(recipes == 2, 0.15, 0.5), recipes


def assert_calibrated(found, truth, error):
    assert found.values.std() == pytest.approx(error, rel=0.1)
    for variances in found.errors.square(), found.covariance:
        assert variances.mean().sqrt() == pytest.approx(error, rel=0.05)
    assert found.variances.mean().sqrt() > 0.95 * error
    assert 0.92 < ((found.values - truth).abs() < 1.96 * found.errors).double().mean() < 0.98


@pytest.mark.parametrize("qubits", [1, 2, 8])
@pytest.mark.parametrize("shuffled", [False, True])
def test_shadows_with_many_shots_for_each_basis(qubits, shuffled):
    """Over M bases of m shots, the variance is (2 z² + 3 (1 - z²) / m) / M = 0.1028²."""
    shadows = repeated_bases(qubits, 20, np.random.default_rng(0), shuffled)
    data = Measurements.from_shadows(range(600), *shadows, bases="XYZ")
    for estimator, error in ("shadow", 0.1028), ("matched", (0.51 * 3 / 2000) ** 0.5):
        found = data.local_observables("Z".ljust(qubits, "I"), estimator=estimator, covariance=True)
        assert_calibrated(found, 0.7, error)


@pytest.mark.parametrize("shuffled", [False, True])
def test_shadows_with_unequal_shots(shuffled):
    shots = np.arange(100) % 39 + 1
    shadows = repeated_bases(7, shots, np.random.default_rng(0), shuffled)
    data = Measurements.from_shadows(range(600), *shadows, bases="XYZ")
    found = data.local_observables("ZIIIIII", estimator="shadow", covariance=True)
    variance = (2 * 0.49 * shots @ shots + 3 * 0.51 * shots.sum()) / shots.sum() ** 2
    assert_calibrated(found, 0.7, variance**0.5)


def test_counts_in_random_bases_have_the_stated_covariance():
    rng = np.random.default_rng(0)
    letters = rng.choice(list("XYZ"), (600 * 100, 2))
    p = np.where(letters[..., None] == "Z", [0.85, 0.15], 0.5)
    numbers = rng.multinomial(20, (p[:, 0, :, None] * p[:, 1, None]).reshape(-1, 4)).tolist()
    counts = [dict(zip(["00", "01", "10", "11"], row, strict=True)) for row in numbers]
    s, settings = np.arange(600).repeat(100), list(map("".join, letters))
    data = Measurements.from_counts(s, settings, counts, bit_order="big")
    operators = ["ZI", "ZZ", {"ZI": 1, "IZ": -0.5, "XX": 1, "II": 2}]
    found = data.local_observables(operators, estimator="shadow", covariance=True)
    assert found.errors[:, 0].mean() == pytest.approx(0.1028, rel=0.02)
    assert_draws(found.values, torch.tensor([0.7, 0.49, 2.35]), found.covariance.mean(0))


def test_every_basis_equally_often_leaves_only_shot_noise():
    data = qubit_counts([0.0], np.array([[0, 0, 0.7]]), 1000, np.random.default_rng(0))
    shadow, matched = (data.local_observables("Z", estimator=e) for e in ("shadow", "matched"))
    assert_close(shadow.values, matched.values)
    assert_close(shadow.errors, matched.errors)


def test_bases_that_are_not_uniform_are_refused():
    recipes = np.random.default_rng(0).choice(3, (1, 2000, 4), p=[0.2, 0.2, 0.6])
    biased = Measurements.from_shadows([0], 0 * recipes, recipes, bases="XYZ")
    with pytest.raises(ValueError, match="shots at a point measured ZIII"):
        biased.local_observables("ZIII", estimator="shadow")
    partial = Measurements.from_counts([0] * 4, list("XYZI"), [{"0": 9}] * 4, bit_order="big")
    with pytest.raises(ValueError, match="leave out a qubit of Z"):
        partial.local_observables("Z", estimator="shadow")
