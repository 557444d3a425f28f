"""What was measured, from any source."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import ArrayLike, as_indices, as_inputs
from .._utils.devices import on_host
from ..data.schema import require_same_index
from .expectations import as_real, decorrelated, require_no_lone_zero, squared_errors, two_outcomes
from .local import LocalObservables, estimate
from .objects import (
    BitOrder,
    as_array,
    as_observables,
    as_povm,
    as_states,
    common_dims,
    declared_dims,
    is_single,
    listed,
    numbered,
    pauli_sum,
)
from .readings import Readings
from .shots import Shots, as_confusion, read_counts, read_shadows
from .space import Space

Dims = Sequence[int] | None


class _Part(NamedTuple):
    s: Tensor  # of each row
    records: Shots | Readings


class Measurements:
    """Measurements of states ρ(s). Make them with a `from_` method, and join them with `+`.

    s is (n,) or (n, p): times or parameters, one for each row. Points may repeat and come in any
    order, and what is measured may differ between them. Outcome 0 is the eigenvalue +1.

    The `from_` methods raise ValueError if pandas objects with a row for each of s have different
    indexes, or if objects of QuTiP or Qiskit disagree on the sizes of the subsystems.

    Args:
        space: the subsystems. The `from_` methods supply it.
        parts: the points and the records of each batch of rows, which they supply too.

    Examples:
        >>> from opgp import quantum
        >>> z = quantum.Measurements.from_counts([0.0], "Z", [{"0": 9, "1": 1}], bit_order="big")
        >>> z + quantum.Measurements.from_expectations([0.0, 1.0], "X", [0.1, 0.7], errors=0.05)
        Measurements(3 rows at 2 points, dims=(2,))
    """

    def __init__(self, space: Space, parts: Sequence[_Part]) -> None:
        self.space, self._parts = space, tuple(parts)

    @classmethod
    @on_host()
    def from_counts(
        cls,
        s: ArrayLike,
        settings: Sequence[str] | str,
        counts: Sequence[Mapping[str, int]],
        *,
        bit_order: BitOrder,
        readout: ArrayLike | None = None,
    ) -> "Measurements":
        """Counts in Pauli bases, one row for each circuit.

        Args:
            s: the point of each row, (n,) or (n, p).
            settings: strings such as "XZ", or one for all rows. I is a qubit that is not measured;
                its bit may be present or left out.
            counts: dictionaries such as {"01": 37}, as Qiskit and PennyLane return them.
            bit_order: of both strings. "qiskit" puts qubit 0 last, "big" puts it first.
            readout: confusion matrices with P(read i | true j) at [i, j]: (2, 2), or (qubits, 2, 2)
                with qubit 0 first whatever `bit_order` is.

        Returns:
            Measurements with n rows, of as many qubits as a setting has letters.

        Raises:
            TypeError: if an item of `counts` is not a dictionary.
            ValueError: if the lengths differ, a setting, key or `bit_order` is malformed, a count
                is not a whole number ≥ 0, there are no shots, or `readout` is singular or has
                columns that do not sum to 1.
        """
        require_same_index(s=s, settings=settings, counts=counts)
        settings = [settings] * len(counts) if isinstance(settings, str) else list(settings)
        points = _points(s, settings=settings, counts=counts)
        shots = read_counts(settings, list(counts), bit_order, readout)
        return cls(Space((2,) * len(shots.readout)), [_Part(points, shots)])

    @classmethod
    @on_host()
    def from_shadows(
        cls,
        s: ArrayLike,
        bits: ArrayLike,
        recipes: ArrayLike,
        *,
        bases: str,
        readout: ArrayLike | None = None,
    ) -> "Measurements":
        """Classical shadows of any number of qubits.

        Args:
            s: the point of each row, (n,) or (n, p).
            bits: for each row, the outcomes 0 and 1 as (snapshots, qubits), with qubit 0 first.
            recipes: the same shape, holding the basis codes 0, 1 and 2.
            bases: what those codes mean: "XYZ" for PennyLane, "ZXY" for qiskit-experiments.
            readout: as for `from_counts`.

        Returns:
            Measurements with n rows.

        Raises:
            ValueError: if the lengths or shapes differ, a bit or code is out of range, there are no
                snapshots, `bases` is not an order of X, Y and Z, or `readout` is not valid.
        """
        require_same_index(s=s, bits=bits, recipes=recipes)
        points = _points(s, bits=bits, recipes=recipes)
        shots = read_shadows(bits, recipes, bases, readout)
        return cls(Space((2,) * len(shots.readout)), [_Part(points, shots)])

    @classmethod
    @on_host()
    def from_expectations(
        cls,
        s: ArrayLike,
        operators: Any,
        values: ArrayLike,
        *,
        errors: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
        shots: ArrayLike | None = None,
        bit_order: BitOrder = "big",
        dims: Dims = None,
    ) -> "Measurements":
        """Expectation values (n, q) of q operators. NaN is a gap; any other value is accepted.

        Args:
            s: the point of each row, (n,) or (n, p).
            operators: matrices, Pauli strings, dictionaries of their coefficients, or operators of
                Qiskit, PennyLane or QuTiP.
            values: the expectation values, (n, q), or (n,) for one operator.
            errors: standard errors, broadcast to `values`.
            covariance: (q, q) or (n, q, q), in place of `errors`, for values that share shots.
            shots: in place of `errors`, for operators of eigenvalues ±1 that were each measured
                apart. The errors then come from the fit, as for counts.
            bit_order: of plain Pauli strings.
            dims: the sizes of the subsystems, if the operators do not show them.

        Returns:
            Measurements with n rows, or with `shots` a row for each of the n q values.

        Raises:
            ValueError: unless exactly one of `errors`, `covariance` and `shots` is given; or if a
                shape does not fit, an operator is not Hermitian, a value is infinite or complex, an
                error is negative, only some errors are zero, or the dimension exceeds 32.
        """
        operators = listed(operators)
        space = _space(numbered(operators, "operators"), dims, "operators")
        effects, table = as_observables(operators, space, bit_order, "operators"), as_real(values)
        # Beside a table of values, a Series of errors or shots runs over the operators.
        by_row = {"values": values, "errors": errors, "shots": shots}
        by_row = {name: t for name, t in by_row.items() if getattr(t, "ndim", 0) == table.ndim}
        require_same_index(s=s, **by_row)
        points, q = _points(s, values=table), len(effects)
        table = table[:, None] if table.ndim == 1 else table
        if table.shape[1:] != (q,):
            raise ValueError(
                f"values must have shape {(len(points), q)}, not {tuple(table.shape)}."
            )
        if table.isinf().any() or table.isnan().all():
            raise ValueError("values must be finite, with NaN for gaps, and not all gaps.")
        if sum(option is not None for option in (errors, covariance, shots)) != 1:
            raise ValueError("Pass errors= or covariance= or shots=. For exact values, errors=0.")
        if shots is not None:
            points = points.repeat_interleave(q, 0)
            readings = two_outcomes(space, effects, table, shots)
        elif covariance is None:
            effect, variances = torch.arange(q).expand(table.shape), squared_errors(errors, table)
            require_no_lone_zero(variances, table, "errors")
            readings = Readings.stated(effects, effect, table, variances)
        else:
            readings = decorrelated(effects, table, covariance)
        return cls(space, [_Part(points, readings)])

    @classmethod
    @on_host()
    def from_povm(
        cls,
        s: ArrayLike,
        effects: Any,
        counts: ArrayLike,
        *,
        readout: ArrayLike | None = None,
        dims: Dims = None,
    ) -> "Measurements":
        """Counts of the outcomes of general measurements, on qubits or qudits.

        Args:
            s: the point of each row, (n,) or (n, p).
            effects: K positive matrices (D, D) that sum to the identity, or such a list for each
                row.
            counts: for each row, a count for each of its effects: (n, K), or a list of lists.
            readout: a (K, K) confusion matrix, with P(read i | true j) at [i, j].
            dims: the sizes of the subsystems, if the effects do not show them.

        Returns:
            Measurements with n rows.

        Raises:
            ValueError: if the lengths differ, the effects are not positive or do not sum to the
                identity, a count is not a whole number ≥ 0, there are no shots, `readout` is not
                valid, or D exceeds 32.
        """
        povms = list(effects)
        shared = not povms or is_single(povms[0])
        require_same_index(s=s, counts=counts, effects=None if shared else effects)
        counts = np.asarray(counts) if getattr(counts, "ndim", 1) == 2 else list(counts)
        points = _points(s, counts=counts, **({} if shared else {"effects": povms}))
        named = [("effects", povms)] * len(points) if shared else numbered(povms, "effects")
        distinct = {id(povm): (name, povm) for name, povm in named}.values()
        every_effect = [pair for name, povm in distinct for pair in numbered(listed(povm), name)]
        space = _space(every_effect, dims, "effects")
        tables: dict[int, tuple[int, Tensor]] = {}  # by object, as rows often share a few
        effect, numbers, size = [], [], 0
        for i, (row, (name, povm)) in enumerate(zip(counts, named, strict=True)):
            if id(povm) not in tables:
                table = as_povm(povm, space, name)
                tables[id(povm)] = size, as_confusion(readout, len(table)) @ table
                size += len(table)
            start, table = tables[id(povm)]
            numbers.append(as_indices(row, f"counts[{i}]").cpu().double())
            if numbers[-1].shape != table.shape[:1]:
                raise ValueError(
                    f"counts[{i}] must have {len(table)} numbers, one for each effect."
                )
            effect.append(torch.arange(start, start + len(table)))
        if not torch.cat(numbers).any():
            raise ValueError("Nothing is observed: counts hold no shots.")
        readings = Readings.counted(
            torch.cat([table for _, table in tables.values()]),
            torch.cat(effect),
            torch.repeat_interleave(torch.tensor(list(map(len, effect)))),
            torch.cat(numbers),
        )
        return cls(space, [_Part(points, readings)])

    @classmethod
    @on_host()
    def from_states(
        cls, s: ArrayLike, states: Any, *, errors: ArrayLike = 0.0, dims: Dims = None
    ) -> "Measurements":
        """Density matrices or kets, one for each row: arrays, or objects of QuTiP or Qiskit.

        Args:
            s: the point of each row, (n,) or (n, p).
            states: kets, (n, D), or Hermitian matrices of unit trace, (n, D, D), or a list of
                objects.
            errors: the standard error of each Pauli expectation: one number, or one for each row.
            dims: the sizes of the subsystems, if the states do not show them.

        Returns:
            Measurements with n rows, each of all D² - 1 Pauli expectations.

        Raises:
            ValueError: if the lengths differ, a state is not Hermitian or not normalised, an error
                is negative, or D exceeds 32.
        """
        require_same_index(s=s, states=states, errors=errors)
        points, named = _points(s, states=states), numbered(states, "states")
        space = _space(named, dims, "states")
        table = space.coordinates(as_states(named, space))[:, 1:]
        effects = torch.eye(space.size**2, dtype=torch.float64)[1:]
        variances = squared_errors(errors, table[:, :1]).expand(table.shape)
        effect = torch.arange(len(effects)).expand(table.shape)
        return cls(space, [_Part(points, Readings.stated(effects, effect, table, variances))])

    def __add__(self, other: "Measurements") -> "Measurements":
        """Joins two sets of measurements.

        Args:
            other: measurements of the same subsystems, with as many columns in s.

        Returns:
            The rows of both.

        Raises:
            ValueError: if the subsystems or the columns differ.
        """
        if not isinstance(other, Measurements):
            return NotImplemented
        ours, theirs = ((data.dims, data._parts[0].s.shape[1]) for data in (self, other))
        if ours != theirs:
            raise ValueError(f"The subsystems and columns of s differ: {ours} and {theirs}.")
        return Measurements(self.space, self._parts + other._parts)

    def __len__(self) -> int:
        return sum(len(part.s) for part in self._parts)

    def __repr__(self) -> str:
        return f"Measurements({len(self)} rows at {len(self.s)} points, dims={self.dims})"

    @property
    def dims(self) -> tuple[int, ...]:
        """The sizes of the subsystems."""
        return self.space.dims

    @property
    def s(self) -> Tensor:
        """The distinct points, (n, p), in the order in which they first occur."""
        return self._distinct()[0]

    @on_host()
    def _distinct(self) -> tuple[Tensor, list[Tensor]]:
        """Those points, and for each part the point of each of its rows."""
        rows = torch.cat([part.s for part in self._parts])
        numbers: dict[tuple[float, ...], int] = {}
        point = torch.tensor(
            [numbers.setdefault(tuple(row), len(numbers)) for row in rows.tolist()]
        )
        return rows.new_tensor(list(numbers)), list(point.split([len(p.s) for p in self._parts]))

    @on_host()
    def readings(self) -> tuple[Readings, Tensor]:
        """Everything as numbers that are linear in the state, as `fit_states` reads it.

        Returns:
            The readings, and for each of their rows the position of its point in `s`.

        Raises:
            ValueError: if the dimension exceeds 32.
        """
        self.space.require_small()
        readings, points = [], []
        for (_, records), point in zip(self._parts, self._distinct()[1], strict=True):
            if isinstance(records, Shots):
                records, rows = records.readings()
                point = point[rows]
            readings.append(records)
            points.append(point)
        return Readings.joined(readings, list(map(len, points))), torch.cat(points)

    def _shots(self, method: str) -> list[Shots]:
        shots = [part.records for part in self._parts if isinstance(part.records, Shots)]
        if len(shots) < len(self._parts):
            raise ValueError(f"{method} needs data from from_counts or from_shadows alone.")
        return shots

    @on_host()
    def reduced(self, qubits: Sequence[int]) -> "Measurements":
        """The counts or shadows of some qubits alone.

        Args:
            qubits: the positions of those to keep, which become qubits 0, 1, ...

        Returns:
            Measurements with the same rows, of `len(qubits)` qubits.

        Raises:
            ValueError: if the data are not counts or shadows, or `qubits` is empty, repeats a qubit
                or names one that is not there.
        """
        chosen = as_indices(qubits, "qubits", len(self.dims)).flatten()
        if len(chosen.unique()) < max(len(chosen), 1):
            raise ValueError(f"qubits must list one or more qubits, each once, not {qubits}.")
        pairs = zip(self._parts, self._shots("reduced"), strict=True)
        parts = [_Part(part.s, shots.reduced(chosen)) for part, shots in pairs]
        return Measurements(Space((2,) * len(chosen)), parts)

    @on_host()
    def local_observables(
        self,
        operators: Any,
        *,
        bit_order: BitOrder = "big",
        estimator: Literal["matched", "shadow"] = "matched",
        covariance: bool = False,
    ) -> LocalObservables:
        """Pauli sums at each point, with their variances, from counts or shadows of any size.

        Args:
            operators: Pauli strings, dictionaries of their coefficients, or Pauli sums of Qiskit or
                PennyLane.
            bit_order: of plain Pauli strings.
            estimator: "matched" averages a string over the shots that measured it, and suits any
                settings. "shadow" is the classical estimator, 3^weight times the sign on those
                shots and zero on the rest; it is noisier, and needs uniformly random bases. Each
                basis may get many shots, and the errors allow for that.
            covariance: whether to give the covariance between the estimates too.

        Returns:
            The values and variances of the q operators at the n distinct points, each (n, q).

        Raises:
            ValueError: if the data are not counts or shadows, or if the estimator is "shadow" and
                the bases at some point cannot have been drawn uniformly.
            TypeError: if an operator is not a Pauli string or a sum of them.
        """
        sums = []
        for i, operator in enumerate(listed(operators)):
            if not (terms := pauli_sum(operator, len(self.dims), f"operators[{i}]", bit_order)):
                raise TypeError(f"operators[{i}] must be a Pauli string or a sum of them.")
            sums.append(terms)
        if not sums:
            raise ValueError("operators is empty.")
        s, points = self._distinct()
        parts = list(zip(self._shots("local_observables"), points, strict=True))
        return estimate(parts, s, sums, estimator, covariance)


def _points(s: ArrayLike, **columns: Any) -> Tensor:
    points = as_inputs(s, "s").detach().cpu().double()
    for name, column in columns.items():
        if isinstance(column, Mapping) or len(column) != len(points):
            found = "is one dictionary" if isinstance(column, Mapping) else f"has {len(column)}"
            raise ValueError(f"s has {len(points)} rows, but {name} {found}; give one for each.")
    if not len(points):
        raise ValueError("Nothing is observed: s has no rows.")
    return points


def _space(named: list[tuple[str, Any]], dims: Dims, name: str) -> Space:
    """That of `dims`, or else the finest division into subsystems that the objects declare."""
    if not named:
        raise ValueError(f"{name} is empty.")
    label, first = named[0]
    sizes = declared_dims(first, label) if dims is None else tuple(dims)
    if sizes is None and hasattr(first, "wires"):
        raise ValueError("PennyLane's operators do not show the number of qubits; pass dims=.")
    size = len(as_array(first, label)) if sizes is None else math.prod(sizes)
    space = Space.of(size, sizes)
    space.require_small()
    finest = common_dims(named, space.dims, label if dims is None else "dims")
    return Space.of(size, finest) if dims is None else space
