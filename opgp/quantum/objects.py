"""Operators and states as users hold them: arrays, Pauli sums, and other libraries' objects.

An object of Qiskit, PennyLane or QuTiP is read in that library's own order of qubits. None of the
three is imported.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from numbers import Number
from operator import mul
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import as_tensor, require_finite
from .._utils.devices import on_host
from .space import Space

BitOrder = Literal["big", "qiskit"]

TOLERANCE = 1e-5
"""Of the checks on operators and states, which single precision and ODE solvers must pass."""


def qubit_0_first(text: str, bit_order: BitOrder) -> str:
    if bit_order not in ("big", "qiskit"):
        raise ValueError(
            f'bit_order must be "qiskit" (qubit 0 last) or "big" (qubit 0 first, as in '
            f"PennyLane), not {bit_order!r}."
        )
    return text[::-1] if bit_order == "qiskit" else text


def is_pauli_string(value: Any, qubits: int) -> bool:
    return isinstance(value, str) and len(value) == qubits and set(value.upper()) <= set("IXYZ")


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def is_single(value: Any) -> bool:
    """Whether it is one operator, and not several."""
    if isinstance(value, str | Mapping) or hasattr(value, "wires"):
        return True
    if _library(value) in ("qiskit", "qutip"):
        return type(value).__name__ != "PauliList"
    first = next(iter(value), None)
    if isinstance(first, list | tuple):
        return not first or isinstance(first[0], Number)
    return isinstance(first, np.ndarray | Tensor) and first.ndim == 1


def listed(values: Any) -> list[Any]:
    return [values] if is_single(values) else list(values)


def _observable(value: Any, qubits: int, name: str) -> Any:
    """PennyLane's operator, if `value` is the expectation of one."""
    if _library(value) != "pennylane" or not hasattr(value, "wires"):
        return value
    if hasattr(value, "obs") and type(value).__name__ != "ExpectationMP":
        raise TypeError(f"{name} is {value}; only operators and their expval are linear in ρ.")
    if not set(value.wires) <= set(range(qubits)):
        raise ValueError(f"{name} acts on wires {list(value.wires)}; use 0 to {qubits - 1}.")
    return getattr(value, "obs", value)


def pauli_sum(value: Any, qubits: int, name: str, bit_order: BitOrder) -> dict[str, float] | None:
    """Real coefficients by Pauli string, qubit 0 first. None if `value` is not such a sum."""
    value = _observable(value, qubits, name)
    if type(value).__name__ == "SparsePauliOp":
        pairs, bit_order = value.to_list(), "qiskit"
    elif _library(value) == "qiskit" and type(value).__name__ == "Pauli":
        pairs, bit_order = [(value.to_label().lstrip("-i"), (-1j) ** value.phase)], "qiskit"
    elif (words := getattr(value, "pauli_rep", None)) is not None:
        pairs = [("".join(word[q] for q in range(qubits)), c) for word, c in words.items()]
        bit_order = "big"
    elif isinstance(value, str | Mapping):
        pairs = [(value, 1.0)] if isinstance(value, str) else list(value.items())
    else:
        return None
    terms: dict[str, complex] = {}
    for string, coefficient in pairs:
        if not is_pauli_string(string, qubits):
            raise ValueError(
                f"{name} has {string!r}, which is not {qubits} of the letters I, X, Y and Z."
            )
        string = qubit_0_first(string.upper(), bit_order)
        terms[string] = terms.get(string, 0) + complex(coefficient)
    limit = TOLERANCE * max(map(abs, terms.values()), default=0)
    if not all(np.isfinite(c) and abs(c.imag) <= limit for c in terms.values()):
        raise ValueError(f"{name} is not Hermitian: its coefficients must be real and finite.")
    return {string: coefficient.real for string, coefficient in terms.items()}


def declared_dims(value: Any, name: str) -> tuple[int, ...] | None:
    """The sizes of the subsystems, if the object knows them."""
    if isinstance(value, Mapping):
        value = next(iter(value), None)
    if isinstance(value, str):
        return (2,) * len(value)
    if _library(value) == "qutip":
        if value.type not in ("ket", "bra", "oper"):
            raise TypeError(f"{name} is QuTiP's {value.type!r}; pass a ket or an operator.")
        sides = value.dims if value.isoper else [value.dims[value.isbra]]
    elif _library(value) == "qiskit":
        if not hasattr(value, "__array__"):
            raise TypeError(
                f"{name} is Qiskit's {type(value).__name__}, which is not read; convert it to a "
                "Statevector, DensityMatrix, Operator or SparsePauliOp."
            )
        is_operator = hasattr(value, "output_dims")
        sides = [value.output_dims(), value.input_dims()] if is_operator else [value.dims()]
    else:
        return None
    return _finest({tuple(side): f"one side of {name}" for side in sides})


def _finest(owners: dict[tuple[int, ...], str]) -> tuple[int, ...]:
    """Of several divisions of a space into subsystems, the one that subdivides all the others.

    So (6,) agrees with (2, 3) and with (3, 2), but those two do not agree. Divisions of a space of
    another size than the first's are left to the checks on shapes.
    """
    cuts = {dims: set(accumulate(dims, mul, initial=1)) for dims in owners}
    size = max(next(iter(cuts.values())))
    finest, *others = sorted((d for d in cuts if max(cuts[d]) == size), key=lambda d: -len(cuts[d]))
    for dims in others:
        if not cuts[dims] <= cuts[finest]:
            raise ValueError(
                f"The subsystems differ: {owners[finest]} has the sizes {finest}, but "
                f"{owners[dims]} has {dims}. Put them in one order, as QuTiP's permute does."
            )
    return finest


def common_dims(
    named: Iterable[tuple[str, Any]], dims: tuple[int, ...], owner: str = "the state"
) -> tuple[int, ...]:
    """The finest of `dims` and of those that the named objects declare, which must all agree."""
    owners = {dims: owner}
    for name, value in named:
        if (declared := declared_dims(value, name)) is not None:
            owners.setdefault(declared, name)
    return _finest(owners)


def numbered(values: Iterable[Any], name: str) -> list[tuple[str, Any]]:
    """Each value, after the name by which an error calls it."""
    return [(f"{name}[{i}]", value) for i, value in enumerate(values)]


def reversed_factors(values: Tensor, dims: tuple[int, ...], axes: int) -> Tensor:
    """Reverses the factors, of sizes `dims`, of each of the last `axes` axes."""
    order = torch.arange(values.shape[-1], device=values.device).view(dims)
    order = order.permute(*range(len(dims))[::-1]).flatten()
    return values[..., order] if axes == 1 else values[..., order[:, None], order]


def as_array(value: Any, name: str, dims: tuple[int, ...] = ()) -> Tensor:
    """A ket or a matrix, complex, with qubit 0 as the first factor.

    `dims` say which factors to reverse in an object of Qiskit that is less finely divided.
    """
    if _library(value) == "qutip":
        array = as_tensor((value.dag() if value.isbra else value).full(), name)
    elif _library(value) == "qiskit":
        own, array = declared_dims(value, name) or (), as_tensor(np.asarray(value), name)
        dims = _finest({own: name, dims: "the state"})
        array = reversed_factors(array, dims[::-1], array.ndim)
    else:
        array = as_tensor(value.toarray() if hasattr(value, "toarray") else value, name)
    require_finite(array, name, "it must be finite")
    array = array.detach().to("cpu", torch.complex128)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _hermitian(matrix: Tensor, name: str, size: int) -> Tensor:
    if matrix.shape != (size, size):
        raise ValueError(f"{name} must have shape {(size, size)}, not {tuple(matrix.shape)}.")
    if (matrix - matrix.mH).abs().max() > TOLERANCE * matrix.abs().max():
        raise ValueError(f"{name} is not Hermitian.")
    return matrix


@on_host()
def as_observables(operators: Any, space: Space, bit_order: BitOrder, name: str) -> Tensor:
    """(q, D²): the c with <O> = Σ c_a f_a, for each operator."""
    space.require_small()
    named = numbered(listed(operators), name)
    dims = common_dims(named, space.dims)
    rows = torch.zeros(len(named), space.size**2, dtype=torch.float64)
    for row, (label, operator) in zip(rows, named, strict=True):
        if (terms := pauli_sum(operator, len(space.dims), label, bit_order)) is None:
            if _library(operator) == "pennylane" and hasattr(operator, "wires"):
                operator = getattr(operator, "obs", operator).matrix(range(len(space.dims)))
            matrix = _hermitian(as_array(operator, label, dims), label, space.size)
            row += space.coordinates(matrix) / space.size
        elif not space.is_qubits:
            raise ValueError(
                f"{label} is a Pauli sum, but the sizes are {space.dims}; use a matrix."
            )
        for string, coefficient in (terms or {}).items():
            row[int(string.translate(str.maketrans("IXYZ", "0123")), 4)] = coefficient
    return rows


def as_states(named: Sequence[tuple[str, Any]], space: Space) -> Tensor:
    """(n, D, D): Hermitian matrices of unit trace, perhaps not positive, from those or kets."""
    dims = common_dims(named, space.dims)
    return torch.stack([_as_state(as_array(v, name, dims), name, space.size) for name, v in named])


def _as_state(array: Tensor, name: str, size: int) -> Tensor:
    matrix = _hermitian(array.outer(array.conj()) if array.ndim == 1 else array, name, size)
    if abs((trace := matrix.trace().real.item()) - 1) > 10 * TOLERANCE:
        what = "squared norm" if array.ndim == 1 else "trace"
        raise ValueError(f"{name} has the {what} {trace:.6g}; a state's is 1.")
    return matrix / trace


@on_host()
def as_povm(effects: Any, space: Space, name: str) -> Tensor:
    """(K, D²), as `as_observables`, for positive effects that sum to the identity."""
    rows = as_observables(effects, space, "big", name)
    matrices = space.operators(rows) * space.size
    if (miss := (matrices.sum(0) - torch.eye(space.size)).abs().max()) > TOLERANCE:
        raise ValueError(f"{name} do not sum to the identity: an entry is off by {miss:.3g}.")
    lowest, which = torch.linalg.eigvalsh(matrices)[:, 0].min(0)
    if lowest < -TOLERANCE:
        raise ValueError(f"{name}[{which}] is not positive: it has the eigenvalue {lowest:.3g}.")
    return rows
