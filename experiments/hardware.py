"""Held-out points of three quantum devices: python -m experiments.hardware --data DIR."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from opgp import quantum
from opgp.quantum import Measurements

from .figures import options

FOLDS = 4


class Series(NamedTuple):
    """Measured expectation values (n, q) and their shot noise; `data(rows)` is what is fitted."""

    s: np.ndarray
    operators: list
    values: np.ndarray
    variances: np.ndarray
    data: object


def rigetti(folder):
    """Readout-corrected values. ZZ, ZI and IZ share shots, so they come with their covariance."""
    table = np.load(folder / "rigetti_h2_sweep" / "h2_sweep.npz")
    s, paulis, scale = table["theta"], table["paulis"].tolist(), table["calibration"]
    signs, p = np.array([[1, -1, -1, 1], [1, 1, -1, -1], [1, -1, 1, -1]]), table["zz_counts"] / 1e4
    raw = table["raw"]
    covariance = np.einsum("na,ab->nab", 1 - raw**2, np.eye(5))
    covariance[:, 2:, 2:] = np.einsum("ak,nk,bk->nab", signs, p, signs)
    covariance[:, 2:, 2:] -= np.einsum("na,nb->nab", p @ signs.T, p @ signs.T)
    covariance /= 1e4 * np.outer(scale, scale)
    values = table["corrected"]

    def data(rows):
        return Measurements.from_expectations(
            s[rows], paulis, values[rows], covariance=covariance[rows]
        )

    return [Series(s, paulis, values, np.einsum("naa->na", covariance), data)]


def _joint(s, settings, counts):
    """Three-qubit counts (time, setting, 8), scored on the seven Pauli strings of each setting."""
    bits = np.array([[k >> 2, k >> 1 & 1, k & 1] for k in range(8)])
    means = counts @ (-1.0) ** (bits @ bits[1:].T) / counts.sum(-1, keepdims=True)
    strings = ["".join(np.where(m, list(setting), "I")) for setting in settings for m in bits[1:]]
    values = means.reshape(len(s), -1)

    def data(rows):
        tables = [{f"{k:03b}": c for k, c in enumerate(row)} for row in counts[rows].reshape(-1, 8)]
        times = s[rows].repeat(len(settings))
        return Measurements.from_counts(times, settings * rows.sum(), tables, bit_order="big")

    return Series(s, strings, values, (1 - values**2) / 1024, data)


def ibm_chain(folder):
    table = np.load(folder / "ibm_cusco_dynamics" / "chain3_graph.npz")
    return [_joint(table["t_us"], table["settings"].tolist(), table["counts"])]


def ibm_ring(folder):
    """Each qubit of the ring with its two neighbours."""
    table = np.load(folder / "ibm_cusco_dynamics" / "ring12_graph.npz")
    return [_joint(table["t_us"], ["ZXZ"], table["zxz_counts"][:, [i]]) for i in range(12)]


def ibm_plus(folder):
    """Only each qubit's own counts were kept, so each is a one-qubit state."""
    table = np.load(folder / "ibm_cusco_dynamics" / "chain3_plus.npz")
    s, bases = table["t_us"], table["bases"].tolist()

    def series(zeros):
        def data(rows):
            tables = [{"0": count, "1": 1024 - count} for count in zeros[rows].flatten()]
            times = s[rows].repeat(2)
            return Measurements.from_counts(times, bases * rows.sum(), tables, bit_order="big")

        values = zeros / 512 - 1
        return Series(s, bases, values, (1 - values**2) / 1024, data)

    return [series(table["count0"][:, qubit]) for qubit in range(3)]


def transmon(folder):
    """Every tenth preparation in the first run, each measured along 100 directions."""
    table = np.load(folder / "transmon_decay" / "transmon_decay.npz")
    s, shots = table["wait_us"], table["shots"][0][:, None]
    paulis = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
    spins = np.einsum("ka,aij->kij", table["directions_inferred"], paulis)
    povms = [np.stack([np.eye(2) + spin, np.eye(2) - spin]) / 2 for spin in spins]
    # The table at zero wait is about 0.451 + 0.35 cos(angle), which gives the readout errors.
    readout = np.array([[0.801, 0.101], [0.199, 0.899]])
    measured = 0.451 * np.eye(2) + 0.35 * spins

    def series(ups):
        def data(rows):
            counts = np.stack([ups, shots - ups], -1)[rows].reshape(-1, 2)
            times = s[rows].repeat(100)
            return Measurements.from_povm(times, povms * rows.sum(), counts, readout=readout)

        p = ups / shots
        return Series(s, measured, p, p * (1 - p) / shots, data)

    return [series(table["counts"][0, :, k].astype(int)) for k in range(5, 100, 10)]


SETS = {
    "Rigetti": rigetti,
    "IBM, three qubits in +": ibm_plus,
    "IBM, three-qubit graph state": ibm_chain,
    "IBM, twelve-qubit ring": ibm_ring,
    "Transmon": transmon,
}


def held_out(series, excess_noise=True):
    """Every fourth point in order of s is left out in turn, except the two ends."""
    rank, found = series.s.argsort().argsort(), []
    for fold in range(FOLDS):
        test = (rank % FOLDS == fold) & (rank > 0) & (rank < rank.max())
        model = quantum.fit_states(series.data(~test), excess_noise=excess_noise)
        law = model.predict(series.s[test]).expect(series.operators, noise=series.variances[test])
        order, truth = series.s[~test].argsort(), series.values[test]
        known = series.s[~test][order], series.values[~test][order]
        lines = np.column_stack([np.interp(series.s[test], known[0], y) for y in known[1].T])
        miss = law.mean.numpy() - truth
        columns = miss**2, (lines - truth) ** 2, abs(miss) <= 1.96 * law.stddev.numpy()
        found.append(np.stack([*columns, series.variances[test]], -1).reshape(-1, 4))
    return np.concatenate(found)


def run(name, folder, excess_noise=True):
    means = np.concatenate([held_out(series, excess_noise) for series in SETS[name](folder)]).mean(
        0
    )
    return {
        "data": name,
        "RMSE": means[0] ** 0.5,
        "linear interpolation": means[1] ** 0.5,
        "shot noise": means[3] ** 0.5,
        "coverage": means[2],
    }


def main():
    folder = options(__doc__, data=True).data
    rows = [
        run(name, folder) | {"without excess noise": run(name, folder, False)["coverage"]}
        for name in SETS
    ]
    print(pd.DataFrame(rows).round(4).to_string(index=False))


if __name__ == "__main__":
    main()
