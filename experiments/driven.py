"""Two driven qubits, beside per-point tomography: python -m experiments.driven."""

import time
from itertools import product

import numpy as np
import pandas as pd
import qutip
import torch
from scipy.interpolate import CubicSpline, make_smoothing_spline

from opgp import quantum

TIMES = np.linspace(0, 10, 40)
UNSEEN = (TIMES[1:] + TIMES[:-1]) / 2
PAULIS = {"I": qutip.qeye(2), "X": qutip.sigmax(), "Y": qutip.sigmay(), "Z": qutip.sigmaz()}
TO_Z = {"X": [[1, 1], [1, -1]], "Y": [[1, -1j], [1, 1j]], "Z": [[2**0.5, 0], [0, 2**0.5]]}


def pauli(string):
    return qutip.tensor([PAULIS[letter] for letter in string])


def on(qubits, letters, at):
    return pauli("I" * at + letters + "I" * (qubits - at - len(letters)))


def evolve(seed, qubits=2):
    """The states at TIMES and at UNSEEN of a chain that starts in |10...>, and the generator."""
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(0.5, 1.5, 2 * qubits - 1), rng.uniform(-0.5, 0.5, qubits)
    h = sum(a[q] * on(qubits, "X", q) + b[q] * on(qubits, "Z", q) for q in range(qubits)) / 2
    for q, strength in enumerate(a[qubits:]):
        h += strength * (on(qubits, "XX", q) + on(qubits, "YY", q)) / 4
    jumps = [0.05**0.5 * (on(qubits, "X", q) + 1j * on(qubits, "Y", q)) / 2 for q in range(qubits)]
    jumps += [0.0125**0.5 * on(qubits, "Z", q) for q in range(qubits)]
    start = qutip.basis([2] * qubits, [1] + [0] * (qubits - 1))
    states = qutip.mesolve(h, start, np.linspace(0, 10, 79), jumps).states
    return states[::2], states[1::2], rng


def measure(states, rng, per_time=None, shots=100):
    """Times, settings and counts, with qubit 0 first."""
    qubits, rows = len(states[0].dims[0]), []
    every = ["".join(letters) for letters in product("XYZ", repeat=qubits)]
    turns = {s: qutip.tensor([qutip.Qobj(TO_Z[c]) / 2**0.5 for c in s]).full() for s in every}
    for t, state in zip(TIMES, states, strict=True):
        for setting in every if per_time is None else rng.choice(every, per_time, replace=False):
            p = np.diag(turns[setting] @ state.full() @ turns[setting].conj().T).real.clip(0)
            counts = enumerate(rng.multinomial(shots, p / p.sum()))
            rows.append((t, setting, {f"{k:0{qubits}b}": count for k, count in counts if count}))
    return tuple(zip(*rows, strict=True))


def fidelity(a, b):
    a, b = (np.asarray(x.full() if isinstance(x, qutip.Qobj) else x) for x in (a, b))
    return np.sqrt(np.linalg.eigvals(a @ b).real.clip(0)).sum() ** 2


def infidelity(estimates, truth):
    return 1 - np.mean([fidelity(a, b) for a, b in zip(estimates, truth, strict=True)])


def covered(law, truth):
    lower, upper = (bound.numpy() for bound in law.interval(0.95))
    return np.mean((lower <= truth) & (truth <= upper))


def ours(seed, per_time, qubits=2, functions=True):
    seen, unseen, rng = evolve(seed, qubits)
    rows = measure(seen, rng, per_time)
    started = time.perf_counter()
    model = quantum.fit_states(quantum.Measurements.from_counts(*rows, bit_order="big"))
    found = {"seconds": time.perf_counter() - started}
    states, labels = model.predict(UNSEEN), model.space.labels
    found["infidelity"] = infidelity(states.state.numpy(), unseen)
    truth = np.transpose(qutip.expect([pauli(label) for label in labels], unseen))
    found["Pauli coverage"] = covered(states.coordinates, truth)
    if functions:
        random = {"generator": torch.Generator().manual_seed(seed)}
        kets = [state.eigenstates()[1][-1] for state in unseen]
        near, other = [0.8 * state + 0.2 * seen[-1] for state in unseen], evolve(seed + 10)[1]
        for name, law, values in [
            ("purity", states.purity(**random), [state.purity() for state in unseen]),
            ("entropy", states.entropy(**random), [qutip.entropy_vn(r, 2) for r in unseen]),
            ("pure target", states.fidelity(kets, **random), map(qutip.expect, unseen, kets)),
            ("near mixed target", states.fidelity(near, **random), map(fidelity, unseen, near)),
            ("far mixed target", states.fidelity(other, **random), map(fidelity, unseen, other)),
        ]:
            found[f"{name} coverage"] = covered(law, np.array(list(values)))
    return found


def tomography(settings, counts):
    """qiskit-experiments' weighted least squares over positive states, at one time."""
    from qiskit_experiments.library.tomography import basis, fitters

    outcomes = np.array([[[table.get(f"{k:02b}", 0) for k in range(4)] for table in counts]])
    codes = np.array([["ZXY".index(letter) for letter in setting[::-1]] for setting in settings])
    state, _ = fitters.cvxpy_gaussian_lstsq(
        outcomes,
        outcomes[0].sum(1),
        codes,
        np.zeros((len(codes), 0), dtype=int),
        measurement_basis=basis.PauliMeasurementBasis(),
        trace=1,
    )
    return np.asarray(state)


def clipped(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values.clip(0)) @ vectors.conj().T / values.clip(0).sum()


def peers(seed, per_time):
    seen, unseen, rng = evolve(seed)
    _, settings, counts = measure(seen, rng, per_time)
    step, started = per_time or 9, time.perf_counter()
    starts = range(0, len(settings), step)
    states = np.array([tomography(settings[i : i + step], counts[i : i + step]) for i in starts])
    found = {"tomography, seconds": time.perf_counter() - started}
    parts = states.reshape(len(TIMES), -1).view(float)
    smooth = np.column_stack([make_smoothing_spline(TIMES, part)(UNSEEN) for part in parts.T])
    return found | {
        "tomography, measured times": infidelity(states, seen),
        "cubic spline": infidelity(map(clipped, CubicSpline(TIMES, states)(UNSEEN)), unseen),
        "smoothing spline": infidelity(
            map(clipped, smooth.view(complex).reshape(-1, 4, 4)), unseen
        ),
    }


def four_qubits():
    return lambda: ours(0, None, qubits=4, functions=False)


def main():
    from .benchmarks.harness import measure as timed

    for per_time in None, 2:
        table = pd.DataFrame([ours(seed, per_time) | peers(seed, per_time) for seed in range(10)])
        print(f"\n{per_time or 9} settings a time\n{table.agg(['mean', 'max']).T.round(4)}")
    print("\nFour qubits, fit and prediction:", timed(four_qubits))


if __name__ == "__main__":
    main()
