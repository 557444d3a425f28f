"""`diagnose` and `suggest` against dense algebra on the raw readings, in NumPy and SciPy alone."""

from functools import reduce
from itertools import product

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from scipy.linalg import block_diag, null_space
from scipy.stats import norm, truncnorm

import opgp
from opgp.quantum import Measurements, fit_states

PAULI = {
    "I": np.eye(2),
    "X": np.array([[0, 1], [1, 0]]),
    "Y": np.array([[0, -1j], [1j, 0]]),
    "Z": np.diag([1, -1]),
}
LABELS = ["".join(letters) for letters in product("IXYZ", repeat=2)][1:]
MATRICES = np.array([reduce(np.kron, [PAULI[letter] for letter in label]) for label in LABELS])
TIMES, VARIANCE, LENGTH = np.linspace(0, 4, 9), 0.05, 1.3


def prior(a, b):
    scalar = np.exp(-((np.subtract.outer(a, b) / LENGTH) ** 2) / 2)
    return np.kron(scalar, VARIANCE * np.eye(15))


class Case:
    """Each of `labels` is measured twice at every time, with errors that are stated too small."""

    def __init__(self, labels, excess_noise):
        rng, n = np.random.default_rng(0), len(TIMES)
        self.picks = np.eye(15)[[LABELS.index(label) for label in labels]]
        truth = rng.multivariate_normal(np.zeros(15 * n), prior(TIMES, TIMES)).reshape(n, 15)
        truth += 0.04 * rng.normal(size=truth.shape)
        self.errors = rng.uniform(0.02, 0.06, (n, 2, len(labels)))
        self.values = (truth @ self.picks.T)[:, None] + 1.5 * rng.normal(0, self.errors)
        values, errors = (table.reshape(2 * n, -1) for table in (self.values, self.errors))
        data = Measurements.from_expectations(TIMES.repeat(2), labels, values, errors=errors)
        base = RBFKernel().double().requires_grad_(False)
        base.lengthscale = torch.tensor(LENGTH, dtype=torch.float64)
        kernel = opgp.kernels.Separable(base, VARIANCE * torch.eye(15).double())
        self.model = fit_states(data, kernel=kernel, excess_noise=excess_noise)

        # Only the learned drift is read from the model. Everything below is the reference.
        learned = self.model.regression.noise_modules
        self.drift = learned[0](torch.float64).numpy(force=True) if learned else np.zeros((15, 15))
        apart = (np.diff(self.values, axis=1)[:, 0] ** 2 / (self.errors**2).sum(1)).flatten()
        self.dispersion = (apart.sum() + 4) / (len(apart) + 4) if excess_noise else 1
        self.design = np.kron(np.eye(n), np.vstack([self.picks] * 2))
        self.signal = self.design @ prior(TIMES, TIMES) @ self.design.T
        self.noise = self.design @ np.kron(np.eye(n), self.drift) @ self.design.T
        self.noise += np.diag(self.dispersion * self.errors.flatten() ** 2)
        self.total, self.y = self.signal + self.noise, self.values.flatten()

    def posterior(self, s):
        cross = prior([s], TIMES) @ self.design.T
        gain = np.linalg.solve(self.total, cross.T).T
        return gain @ self.y, prior([s], [s]) - gain @ cross.T

    def held_out_scores(self):
        """Of the weighted average of each pair of values, given all the other times."""
        weights = self.errors**-2 / (self.errors**-2).sum(1, keepdims=True)
        average = block_diag(*(np.hstack([np.diag(a), np.diag(b)]) for a, b in weights))
        y, total = average @ self.y, average @ self.total @ average.T
        for held in np.eye(len(TIMES), dtype=bool).repeat(len(self.picks), 1):
            gain = np.linalg.solve(total[~held][:, ~held], total[~held][:, held]).T
            variances = np.diag(total[held][:, held] - gain @ total[~held][:, held])
            yield (y[held] - gain @ y[~held]) / np.sqrt(variances)

    def information(self, s, effects, shots):
        """The fall in the entropy of the state, from the multinomial's Gaussian approximation."""
        mean, covariance = self.posterior(s)
        slopes = np.einsum("kij,aji->ka", effects, MATRICES).real / 4
        centre = np.einsum("kii->k", effects).real / 4 + slopes @ mean
        deviation = np.sqrt(np.diag(slopes @ covariance @ slopes.T))
        shots = shots / self.dispersion
        p = truncnorm.mean(-centre / deviation, np.inf, centre, deviation) + 0.5 / shots
        p, slopes = (p / p.sum())[:-1], slopes[:-1]  # the last outcome follows from the others
        noise = (np.diag(p) - np.outer(p, p)) / shots + slopes @ self.drift @ slopes.T
        precision = np.linalg.inv(covariance) + slopes.T @ np.linalg.solve(noise, slopes)
        return np.linalg.slogdet(covariance @ precision)[1] / 2


def effects_of(setting, readout):
    """The effects of the outcomes as they are read, with qubit 0 first."""
    factors = [
        np.tensordot(confusion, [PAULI["I"] + PAULI[letter], PAULI["I"] - PAULI[letter]], 1) / 2
        for letter, confusion in zip(setting, readout, strict=True)
    ]
    return np.array([np.kron(a, b) for a, b in product(*factors)])


@pytest.mark.parametrize("excess_noise", [False, True])
@pytest.mark.parametrize("labels", [LABELS, ["ZI", "IZ", "ZZ", "XY"]], ids=["all", "some"])
def test_diagnose(labels, excess_noise):
    case = Case(labels, excess_noise)
    scores = np.abs(list(case.held_out_scores()))
    for level in 0.3, 0.6, 0.95:
        found = case.model.diagnose(level)
        assert found.coverage == pytest.approx(np.mean(scores < norm.ppf((1 + level) / 2)))
    hat = case.signal @ np.linalg.inv(case.total)
    scatter = np.sum(((case.y - hat @ case.y) / case.errors.flatten()) ** 2)
    assert found.overdispersion == pytest.approx(scatter / (len(case.y) - np.trace(hat)))
    assert case.model.dispersion == pytest.approx(case.dispersion)
    assert found.unmeasured == [label for label in LABELS if label not in labels]
    ours, theirs = np.einsum("kij,aji->ak", found.blind.numpy(), MATRICES), null_space(case.picks)
    assert ours @ ours.T / 16 == pytest.approx(theirs @ theirs.T, abs=1e-9)


@pytest.mark.parametrize("excess_noise", [False, True])
def test_suggest(excess_noise):
    case, times = Case(LABELS, excess_noise), [0.2, 2.1, 4.9]
    readout = np.array([[[0.95, 0.2], [0.05, 0.8]], [[0.9, 0.02], [0.1, 0.98]]])
    settings = ["".join(letters) for letters in product("XYZ", repeat=2)]
    povms = [effects_of(setting, readout) for setting in settings]
    gains = np.array([[case.information(s, povm, 300) for povm in povms] for s in times])
    point, best = np.unravel_index(gains.argmax(), gains.shape)
    found = case.model.suggest(times, shots=300, readout=readout)
    assert found.gains.numpy() == pytest.approx(gains)
    assert found[:3] == (times[point], settings[best], pytest.approx(gains.max()))
    assert case.model.suggest(times, povms, shots=300).gains.numpy() == pytest.approx(gains)
    backwards = [setting[::-1] for setting in settings]
    found = case.model.suggest(times, backwards, shots=300, readout=readout, bit_order="qiskit")
    assert found.gains.numpy() == pytest.approx(gains)
