"""Real output of Qiskit, PennyLane and QuTiP, for states that no swap or conjugation preserves."""

from itertools import product

import numpy as np
import pandas as pd
import pennylane as qml
import pytest
import qutip
from qiskit import QuantumCircuit
from qiskit.primitives import StatevectorSampler
from qiskit.quantum_info import DensityMatrix, Operator, Pauli, SparsePauliOp, Statevector

from experiments.driven import pauli
from opgp.quantum import Measurements, fit_states

SETTINGS = ["".join(letters) for letters in product("XYZ", repeat=2)]
LABELS = ["".join(letters) for letters in product("IXYZ", repeat=2)][1:]
SHOTS = 20_000

KET = np.kron([np.cos(1.2), np.sin(1.2)], [np.cos(0.4), -1j * np.sin(0.4)])
KET = np.diag([1, 1, 1, -1]) @ KET
RHO = np.outer(KET, KET.conj())
VALUES = np.array([np.trace(pauli(label).full() @ RHO).real for label in LABELS])


def qiskit_circuit():
    circuit = QuantumCircuit(2)
    circuit.ry(2.4, 0)
    circuit.rx(0.8, 1)
    circuit.cz(0, 1)
    return circuit


def pennylane(measure, shots=None):
    @qml.qnode(qml.device("default.qubit", wires=2, seed=0))
    def circuit():
        qml.RY(2.4, 0)
        qml.RX(0.8, 1)
        qml.CZ([0, 1])
        return measure()

    return qml.set_shots(circuit, shots)()


def states_of(data):
    return fit_states(data).predict([0.0])


def assert_recovered(data, tolerance):
    assert np.abs(states_of(data).state[0].numpy() - RHO).max() < tolerance


@pytest.fixture(scope="module")
def exact():
    return states_of(Measurements.from_states([0.0], [KET]))


def test_qiskit_counts():
    circuits = []
    for setting in SETTINGS:
        circuits.append(circuit := qiskit_circuit())
        for qubit, letter in enumerate(reversed(setting)):
            if letter == "Y":
                circuit.sdg(qubit)
            if letter != "Z":
                circuit.h(qubit)
        circuit.measure_all()
    results = StatevectorSampler(seed=0).run(circuits, shots=SHOTS).result()
    counts = [result.data.meas.get_counts() for result in results]
    assert_recovered(Measurements.from_counts([0] * 9, SETTINGS, counts, bit_order="qiskit"), 0.01)


def test_pennylane_counts():
    def measure(setting):
        for wire, letter in enumerate(setting):
            if letter == "Y":
                qml.adjoint(qml.S(wire))
            if letter != "Z":
                qml.Hadamard(wire)
        return qml.counts(wires=[0, 1])

    counts = [pennylane(lambda s=setting: measure(s), SHOTS) for setting in SETTINGS]
    assert_recovered(Measurements.from_counts([0] * 9, SETTINGS, counts, bit_order="big"), 0.01)


def test_pennylane_shadows():
    bits, recipes = pennylane(lambda: qml.classical_shadow([0, 1], seed=0), SHOTS)
    data = Measurements.from_shadows([0], [bits], [recipes], bases="XYZ")
    assert_recovered(data, 0.03)
    operator = 0.5 * qml.X(0) @ qml.Z(1) - 2 * qml.Y(1) + 0.25 * qml.Identity(0)
    found = data.local_observables(operator, estimator="shadow")
    assert found.values.item() == pytest.approx(qml.ClassicalShadow(bits, recipes).expval(operator))
    recoded = Measurements.from_shadows([0], [bits], [(recipes + 1) % 3], bases="ZXY")
    assert recoded.local_observables(operator, estimator="shadow").values == found.values


@pytest.mark.parametrize(
    "make",
    [
        lambda: Statevector(qiskit_circuit()),
        lambda: DensityMatrix(qiskit_circuit()),
        lambda: pennylane(qml.state),
        lambda: pennylane(lambda: qml.density_matrix([0, 1])),
        lambda: qutip.Qobj(KET, dims=[[2, 2], [1, 1]]),
        lambda: qutip.Qobj(KET, dims=[[2, 2], [1, 1]]).dag(),
        lambda: qutip.Qobj(RHO, dims=[[2, 2], [2, 2]]),
        lambda: RHO.tolist(),
        lambda: KET.astype(np.complex64),
    ],
)
def test_states(make, exact):
    assert_recovered(Measurements.from_states([0.0], [make()]), 1e-4)
    assert exact.fidelity(make()).mean.item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda label: label,
        lambda label: {label: 1.0},
        lambda label: pauli(label),
        lambda label: pauli(label).full(),
        lambda label: Pauli(label[::-1]),
        lambda label: SparsePauliOp(label[::-1]),
        lambda label: Operator.from_label(label[::-1]),
        lambda label: qml.pauli.string_to_pauli_word(label),
        lambda label: qml.Hermitian(pauli(label[::-1]).full(), [1, 0]),
    ],
)
def test_operators(make, exact):
    operators = [make(label) for label in LABELS]
    data = Measurements.from_expectations([0], operators, [VALUES], errors=1e-4, dims=(2, 2))
    assert_recovered(data, 1e-3)
    assert exact.expect(operators).mean[0].numpy() == pytest.approx(VALUES, abs=1e-4)
    assert exact.expect(operators[1]).mean.item() == pytest.approx(VALUES[1], abs=1e-4)


def test_strings_in_qiskits_order(exact):
    assert exact.expect("IZ", bit_order="qiskit").mean == exact.expect("ZI").mean
    assert exact.expect(Pauli("-IZ")).mean == -exact.expect("ZI").mean


def test_only_expectations_are_read(exact):
    assert exact.expect(qml.expval(qml.Z(0))).mean == exact.expect("ZI").mean
    for operator in qml.var(qml.Z(0)), qml.probs(op=qml.Z(0)), qml.Z(5), qiskit_circuit():
        with pytest.raises((TypeError, ValueError), match=r"expval|wires|convert"):
            exact.expect(operator)


def test_exports(exact):
    assert np.allclose(exact.to_qiskit()[0].data, DensityMatrix(qiskit_circuit()).data, atol=1e-4)
    assert qutip.expect(pauli("ZI"), exact.to_qutip()[0]) == pytest.approx(np.cos(2.4), abs=1e-4)


def test_a_qubit_and_a_qutrit():
    first, second = qutip.rand_dm(2, seed=1), qutip.rand_dm(3, seed=2)
    theirs = DensityMatrix(first.full()).expand(DensityMatrix(second.full()))
    for state in qutip.tensor(first, second), theirs:
        states = states_of(Measurements.from_states([0], [state]))
        assert (states.to_qutip()[0].ptrace(1) - second).norm() < 1e-3
        assert states.to_qiskit()[0].dims() == theirs.dims()
        assert np.allclose(states.to_qiskit()[0].data, theirs.data, atol=1e-4)


def test_a_qutrit_povm_with_readout_errors():
    rng, state = np.random.default_rng(0), qutip.rand_dm(3, seed=0).full()
    readout = np.array([[0.9, 0.2, 0.0], [0.1, 0.7, 0.1], [0.0, 0.1, 0.9]])
    bases = [qutip.rand_unitary(3, seed=seed).full() for seed in range(12)]
    povms = [[np.outer(v, v.conj()) for v in basis.T] for basis in bases]
    counts = [rng.multinomial(10**6, readout @ np.einsum("kij,ji", p, state).real) for p in povms]
    data = Measurements.from_povm([0] * 12, povms, counts, readout=readout)
    assert np.abs(states_of(data).state[0].numpy() - state).max() < 3e-3


def test_readout_errors_of_each_qubit():
    readout = np.array([[[0.95, 0.2], [0.05, 0.8]], [[0.9, 0.02], [0.1, 0.98]]])
    counts = []
    for a, b in SETTINGS:
        effects = [
            (pauli("II") + u * pauli(a + "I")) * (pauli("II") + v * pauli("I" + b)) / 4
            for u, v in product([1, -1], repeat=2)
        ]
        p = np.kron(*readout) @ [np.trace(effect.full() @ RHO).real for effect in effects]
        counts.append({f"{k:02b}": round(1e7 * share) for k, share in enumerate(p)})
    data = Measurements.from_counts([0] * 9, SETTINGS, counts, bit_order="big", readout=readout)
    assert_recovered(data, 1e-3)
    assert data.local_observables(LABELS).values[0].numpy() == pytest.approx(VALUES, abs=1e-5)
    second = states_of(data.reduced([1])).state[0].numpy()
    assert np.allclose(second, np.einsum("iaib", RHO.reshape(2, 2, 2, 2)), atol=1e-3)


def test_unmeasured_qubits_may_have_a_bit_or_not():
    def mean(counts):
        data = Measurements.from_counts([0], "IZX", [counts], bit_order="qiskit")
        return states_of(data).expect(["XII", "IZI", "XZI"]).mean

    whole = mean({"0 01": 30, "1 01": 40, "0 11": 10, "1 00": 20})
    assert whole.numpy() == pytest.approx(mean({"01": 70, "11": 10, "00": 20}).numpy())
    assert whole[0].numpy() == pytest.approx([-0.6, 0.8, -0.4], abs=0.05)


def counts(table, setting="XZ", **options):
    rows = [{"00": 1}, table]
    return Measurements.from_counts(
        [0, 1], ["XZ", setting], rows, **{"bit_order": "big", **options}
    )


UP, DOWN = np.diag([1.0, 0]), np.diag([0, 1.0])
ZEROS = np.zeros((5, 2), dtype=int)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: counts({"01": -1}), r"counts\[1\]\['01'\] is -1"),
        (lambda: counts({"01": 0.5}), r"counts\[1\].*whole numbers"),
        (lambda: counts({"01": float("nan")}), r"counts\[1\].*whole numbers"),
        (lambda: counts({"01": 1, "011": 2}), r"counts\[1\] has the key '011'"),
        (lambda: counts({"01": 1, "1": 2}, "XI"), r"counts\[1\] has the key '1'"),
        (lambda: counts({3: 1}), r"counts\[1\] has the key 3"),
        (lambda: counts([1, 2]), r"counts\[1\] must be a dictionary"),
        (lambda: counts({"01": 1}, "XQ"), r"settings\[1\]"),
        (lambda: counts({"01": 1}, bit_order="little"), "bit_order"),
        (lambda: counts({"01": 1}, readout=[[0.9, 0.1], [0.2, 0.8]]), "transpose"),
        (lambda: counts({"01": 1}, readout=[[0.5, 0.5], [0.5, 0.5]]), "singular"),
        (lambda: Measurements.from_counts([0, 1], "Z", [{"0": 1}], bit_order="big"), "2 rows"),
        (
            lambda: Measurements.from_shadows([0], [ZEROS], [ZEROS + 3], bases="XYZ"),
            r"recipes\[0\]",
        ),
        (lambda: Measurements.from_shadows([0], [ZEROS], [ZEROS[1:]], bases="XYZ"), r"bits\[0\]"),
        (lambda: Measurements.from_shadows([0], [ZEROS], [ZEROS], bases="pennylane"), "bases"),
        (
            lambda: Measurements.from_povm([0, 1], [[UP, DOWN], [UP, UP]], [[1, 1]] * 2),
            r"effects\[1\] do not sum to the identity",
        ),
        (lambda: Measurements.from_povm([0], [2 * UP, DOWN - UP], [[1, 1]]), "not positive"),
        (lambda: Measurements.from_povm([0, 1], [UP, DOWN], [[1, 1], [1, -1]]), r"counts\[1\]"),
        (
            lambda: Measurements.from_expectations([0], [UP, [[0, 1], [0, 0]]], [[0, 0]], errors=1),
            r"operators\[1\] is not Hermitian",
        ),
        (lambda: Measurements.from_expectations([0], [{"X": 1j}], [0], errors=1), "not Hermitian"),
        (lambda: Measurements.from_expectations([0], "X", [0], errors=-1), "negative"),
        (lambda: Measurements.from_expectations([0], "X", [0]), "errors= or covariance="),
        (lambda: Measurements.from_states([0, 1], [UP, 2 * UP]), r"states\[1\] has the trace 2"),
        (lambda: Measurements.from_states([0, 1], [UP, np.eye(3) / 3]), r"states\[1\] must have"),
        (lambda: counts({}) + Measurements.from_states([0], [UP]), "differ"),
    ],
)
def test_errors_name_the_row(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def mixed(library, dims):
    if library == "qutip":
        return qutip.Qobj(np.eye(6) / 6, dims=[list(dims)] * 2)
    return DensityMatrix(np.eye(6) / 6, dims)


def identity(library, dims):
    return 6 * mixed(library, dims) if library == "qutip" else Operator(np.eye(6), dims, dims)


@pytest.mark.parametrize("library", ["qutip", "qiskit"])
def test_subsystems_in_another_order_are_refused(library):
    state, swapped, flat = (mixed(library, dims) for dims in [(2, 3), (3, 2), (6,)])
    operators = [identity(library, dims) for dims in [(2, 3), (3, 2)]]
    data = Measurements.from_states([0, 1], [flat, state], errors=0.1)
    model = fit_states(data)
    states = model.predict([0, 1])
    undivided = fit_states(Measurements.from_states([0], [flat], errors=0.1))
    for call in [
        lambda: Measurements.from_states([0, 1], [state, swapped]),
        lambda: Measurements.from_states([0, 1, 2], [np.eye(6) / 6, state, swapped]),
        lambda: Measurements.from_states([0], [swapped], dims=(2, 3)),
        lambda: Measurements.from_expectations([0], operators, [[1, 1]], errors=1),
        lambda: Measurements.from_povm([0, 1], [operators[:1], operators[1:]], [[1], [1]]),
        lambda: states.expect(operators[1]),
        lambda: states.fidelity(swapped),
        lambda: states.fidelity([state, swapped]),
        lambda: fit_states(data, mean=lambda _: swapped),
        lambda: model.suggest([0], [operators[1:]]),
        lambda: undivided.suggest([0], [operators[:1], operators[1:]]),
    ]:
        with pytest.raises(ValueError, match=r"subsystems differ.*\(2, 3\).*\(3, 2\)"):
            call()
    assert data.dims == (2, 3)
    assert states.expect([operators[0], identity(library, (6,))]).mean.numpy() == pytest.approx(1)


def test_an_undivided_object_of_qiskit_is_in_its_order_too():
    state = DensityMatrix(qutip.rand_dm(6, seed=0).full(), (2, 3))
    states = states_of(Measurements.from_states([0], [state]))
    assert states.fidelity(DensityMatrix(state.data)).mean.item() == pytest.approx(1, abs=1e-4)
    assert states.expect(Operator(state.data)).mean.item() == pytest.approx(state.purity().real)


def test_operators_between_different_subsystems_are_refused():
    for operator in qutip.Qobj(np.eye(6), [[2, 3], [3, 2]]), Operator(np.eye(6), (2, 3), (3, 2)):
        with pytest.raises(ValueError, match=r"one side of operators\[0\]"):
            Measurements.from_expectations([0], [operator], [1], errors=1)
    with pytest.raises(TypeError, match="super"):
        Measurements.from_expectations([0], [qutip.spre(pauli("Z"))], [1], errors=1)


@pytest.mark.parametrize("count", ["724670.33", "1.0000001", "-3", "1e+30", "nan"])
def test_a_count_that_is_not_whole_is_quoted_in_full(count):
    with pytest.raises(ValueError, match="whole number") as caught:
        Measurements.from_povm([0], [UP, DOWN], [[5, float(count)]])
    assert f"counts[0][1] is {count};" in str(caught.value)


def test_pandas_objects_with_different_indexes_are_refused():
    table = pd.DataFrame({"s": [0.0, 1, 2], "up": 9, "down": 1, "setting": "Z"})
    table["counts"], table["state"] = [{"0": 1}] * 3, [UP] * 3
    s, later = table["s"][:-1], table[1:]
    for call in [
        lambda: Measurements.from_counts(s, later["setting"], later["counts"], bit_order="big"),
        lambda: Measurements.from_expectations(s, "Z", later["down"], errors=1),
        lambda: Measurements.from_expectations(s, "Z", s, errors=later["down"]),
        lambda: Measurements.from_povm(table.index[:-1], [UP, DOWN], later[["up", "down"]]),
        lambda: Measurements.from_states(s, later["state"]),
    ]:
        with pytest.raises(ValueError, match="different indexes"):
            call()
    values = table[["up", "down"]]
    data = Measurements.from_expectations(table["s"], ["X", "Z"], values, errors=values.iloc[0])
    assert data.readings()[0].variances.tolist() == [81, 1] * 3
