"""Operators and states as users hold them: arrays, Pauli sums, and other libraries' objects.

An object of Qiskit, PennyLane or QuTiP is read in that library's own order of qubits. None of the
three is imported.
"""

from collections.abc import Mapping
from numbers import Number
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import as_tensor, require_finite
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
        if (
            not isinstance(string, str)
            or len(string) != qubits
            or set(string.upper()) - set("IXYZ")
        ):
            raise ValueError(
                f"{name} has {string!r}, which is not {qubits} of the letters I, X, Y and Z."
            )
        string = qubit_0_first(string.upper(), bit_order)
        terms[string] = terms.get(string, 0) + complex(coefficient)
    limit = TOLERANCE * max(map(abs, terms.values()), default=0)
    if not all(np.isfinite(c) and abs(c.imag) <= limit for c in terms.values()):
        raise ValueError(f"{name} is not Hermitian: its coefficients must be real and finite.")
    return {string: coefficient.real for string, coefficient in terms.items()}


def declared_dims(value: Any) -> tuple[int, ...] | None:
    """The sizes of the subsystems, if the object or the first of a list knows them."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, Mapping):
        value = next(iter(value), None)
    if isinstance(value, str):
        return (2,) * len(value)
    if _library(value) == "qutip":
        return tuple(value.dims[value.isbra])
    if _library(value) == "qiskit":
        if not hasattr(value, "__array__"):
            raise TypeError(
                f"Qiskit's {type(value).__name__} is not read; convert it to a Statevector, "
                "DensityMatrix, Operator or SparsePauliOp."
            )
        return tuple(value.output_dims() if hasattr(value, "output_dims") else value.dims())
    return None


def reversed_factors(values: Tensor, dims: tuple[int, ...], axes: int) -> Tensor:
    """Reverses the factors, of sizes `dims`, of each of the last `axes` axes."""
    order = torch.arange(values.shape[-1]).view(dims).permute(*range(len(dims))[::-1]).flatten()
    return values[..., order] if axes == 1 else values[..., order[:, None], order]


def as_array(value: Any, name: str) -> Tensor:
    """A ket or a matrix, complex, with qubit 0 as the first factor."""
    if _library(value) == "qutip":
        array = as_tensor((value.dag() if value.isbra else value).full(), name)
    elif _library(value) == "qiskit":
        dims, array = declared_dims(value) or (), as_tensor(np.asarray(value), name)
        array = reversed_factors(array, dims[::-1], array.ndim)
    else:
        array = as_tensor(value.toarray() if hasattr(value, "toarray") else value, name)
    require_finite(array, name, "it must be finite")
    array = array.detach().to("cpu", torch.complex128)
    return array[:, 0] if array.shape[1:] == (1,) else array


def as_hermitian(value: Any, name: str, size: int) -> Tensor:
    matrix = as_array(value, name)
    if matrix.shape != (size, size):
        raise ValueError(f"{name} must have shape {(size, size)}, not {tuple(matrix.shape)}.")
    if (matrix - matrix.mH).abs().max() > TOLERANCE * matrix.abs().max():
        raise ValueError(f"{name} is not Hermitian.")
    return matrix


def as_observables(operators: Any, space: Space, bit_order: BitOrder, name: str) -> Tensor:
    """(q, D²): the c with <O> = Σ c_a f_a, for each operator."""
    space.require_small()
    operators = listed(operators)
    rows = torch.zeros(len(operators), space.size**2, dtype=torch.float64)
    for i, (row, operator) in enumerate(zip(rows, operators, strict=True)):
        label = f"{name}[{i}]"
        if (terms := pauli_sum(operator, len(space.dims), label, bit_order)) is None:
            if _library(operator) == "pennylane" and hasattr(operator, "wires"):
                operator = getattr(operator, "obs", operator).matrix(range(len(space.dims)))
            row += space.coordinates(as_hermitian(operator, label, space.size)) / space.size
        elif not space.is_qubits:
            raise ValueError(
                f"{label} is a Pauli sum, but the sizes are {space.dims}; use a matrix."
            )
        for string, coefficient in (terms or {}).items():
            row[int(string.translate(str.maketrans("IXYZ", "0123")), 4)] = coefficient
    return rows


def as_state(value: Any, name: str, size: int) -> Tensor:
    """A Hermitian matrix of unit trace, from that or from a ket. It need not be positive."""
    array = as_array(value, name)
    matrix = as_hermitian(array.outer(array.conj()) if array.ndim == 1 else array, name, size)
    if abs((trace := matrix.trace().real.item()) - 1) > 10 * TOLERANCE:
        what = "squared norm" if array.ndim == 1 else "trace"
        raise ValueError(f"{name} has the {what} {trace:.6g}; a state's is 1.")
    return matrix / trace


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
