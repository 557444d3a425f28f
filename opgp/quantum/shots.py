"""Outcomes of Pauli measurements, held in memory linear in the number of qubits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import ArrayLike, as_indices, as_tensor
from ..linalg.matrices import sum_rows
from .objects import TOLERANCE, BitOrder, is_pauli_string, qubit_0_first
from .readings import Readings

LETTERS = "IXYZ"


@dataclass(frozen=True)
class Shots:
    """Record i: counts[i] shots of row[i] measured `bases[i]` and gave `bits[i]`.

    Attributes:
        bases: (records, qubits), positions in LETTERS. I means not measured.
        readout: (qubits, 2, 2), the probability of [bit read, true bit].
    """

    row: Tensor
    bases: Tensor
    bits: Tensor
    counts: Tensor
    readout: Tensor

    def reduced(self, qubits: Tensor) -> "Shots":
        bases, bits = self.bases[:, qubits], self.bits[:, qubits]
        return replace(self, bases=bases, bits=bits, readout=self.readout[qubits])

    def readings(self) -> tuple[Readings, Tensor]:
        """With a row for each setting of each row here, and for each of those, that row."""
        bases, qubits = self.bases.long(), self.bases.shape[1]
        code = bases @ 4 ** torch.arange(qubits - 1, -1, -1)
        circuits, circuit = (self.row * 4**qubits + code).unique(return_inverse=True)
        settings, setting = (circuits % 4**qubits).unique(return_inverse=True)
        letters = torch.stack(torch.unravel_index(settings, (4,) * qubits), 1).tolist()
        tables = [setting_effects(row, self.readout) for row in letters]
        sizes = torch.tensor([len(table) for table in tables])
        outcomes = sizes[setting]
        starts, row = outcomes.cumsum(0) - outcomes, torch.repeat_interleave(outcomes)
        effect = (sizes.cumsum(0) - sizes)[setting][row] + torch.arange(len(row)) - starts[row]
        measured = (bases > 0).long()
        later = measured.sum(1, keepdim=True) - measured.cumsum(1)
        outcome = (self.bits * measured * 2**later).sum(1)
        counts = sum_rows(self.counts, starts[circuit] + outcome, len(row))
        return Readings.counted(torch.cat(tables), effect, row, counts), circuits // 4**qubits


def setting_effects(bases: Sequence[int], readout: Tensor) -> Tensor:
    """(outcomes, 4^qubits): the probability of each outcome is this times (1, f)."""
    unit = torch.eye(4, dtype=torch.float64, device=readout.device)
    factors = [
        confusion @ torch.stack([unit[0] + unit[basis], unit[0] - unit[basis]]) / 2
        if basis
        else unit[:1]
        for basis, confusion in zip(bases, readout, strict=True)
    ]
    return reduce(torch.kron, factors)


def as_confusion(readout: ArrayLike | None, outcomes: int, count: int | None = None) -> Tensor:
    """One confusion matrix, or one for each of `count` qubits."""
    square = (outcomes, outcomes)
    shape = square if count is None else (count, *square)
    matrices = torch.eye(outcomes) if readout is None else as_tensor(readout, "readout")
    matrices = matrices.detach().cpu().double()
    if matrices.shape not in (square, shape):
        allowed = " or ".join(map(str, dict.fromkeys([square, shape])))
        raise ValueError(f"readout must have shape {allowed}, not {tuple(matrices.shape)}.")
    for i, matrix in enumerate(matrices.view(-1, *square)):
        name = f"readout[{i}]" if matrices.ndim == 3 else "readout"
        if not ((matrix >= 0).all() and ((matrix.sum(0) - 1).abs() <= TOLERANCE).all()):
            hint = " Its rows do: transpose it." if (matrix.sum(1) - 1).abs().max() < 1e-3 else ""
            raise ValueError(
                f"{name} must hold P(read i | true j) at [i, j], so its columns sum to 1.{hint}"
            )
        if torch.linalg.svdvals(matrix)[-1] < TOLERANCE:
            raise ValueError(f"{name} is singular: what is read says nothing about the state.")
    return matrices.expand(shape).clone()


def as_setting(setting: Any, qubits: int, name: str, bit_order: BitOrder) -> list[int]:
    if not is_pauli_string(setting, qubits):
        raise ValueError(
            f"{name} is {setting!r}; it must be {qubits} of the letters I, X, Y and Z."
        )
    return [LETTERS.index(letter) for letter in qubit_0_first(setting.upper(), bit_order)]


def read_counts(
    settings: Sequence[str], counts: Sequence[Mapping], bit_order: BitOrder, readout: ArrayLike
) -> Shots:
    qubits = len(str(settings[0]))
    bases, rows, strings, numbers = [], [], [], []
    for i, (setting, table) in enumerate(zip(settings, counts, strict=True)):
        bases.append(letters := as_setting(setting, qubits, f"settings[{i}]", bit_order))
        if not isinstance(table, Mapping):
            raise TypeError(
                f'counts[{i}] must be a dictionary such as {{"01": 37}}, not {table!r}.'
            )
        measured, widths = qubits - letters.count(0), set()
        for key, count in table.items():
            # Spaces stand between Qiskit's registers.
            bits = key.replace(" ", "") if isinstance(key, str) else "?"
            widths.add(len(bits))
            if bits.strip("01") or len(bits) not in (qubits, measured) or len(widths) > 1:
                raise ValueError(
                    f"counts[{i}] has the key {key!r}; for the setting {setting!r} its keys must "
                    f"all be strings of {' or '.join(map(str, sorted({qubits, measured})))} bits. "
                    "Drop any other classical registers, as Qiskit's marginal_counts does."
                )
            count = count.item() if hasattr(count, "item") else count
            if not isinstance(count, int | float) or not count >= 0 or count % 1 != 0:
                raise ValueError(
                    f"counts[{i}][{key!r}] is {count!r}; counts are whole numbers ≥ 0. For "
                    "corrected or averaged values, use from_expectations."
                )
            bits = qubit_0_first(bits, bit_order)
            if len(bits) < qubits:
                rest = iter(bits)
                bits = "".join(next(rest) if letter else "0" for letter in letters)
            rows.append(i)
            strings.append(bits)
            numbers.append(count)
    if not any(numbers):
        raise ValueError("Nothing is observed: counts hold no shots.")
    row = torch.tensor(rows)
    digits = np.frombuffer("".join(strings).encode(), np.uint8) - ord("0")
    return Shots(
        row,
        torch.tensor(bases, dtype=torch.uint8)[row],
        torch.from_numpy(digits).view(-1, qubits),
        torch.tensor(numbers, dtype=torch.float64),
        as_confusion(readout, 2, qubits),
    )


def read_shadows(bits: Sequence, recipes: Sequence, bases: str, readout: ArrayLike) -> Shots:
    if not isinstance(bases, str) or sorted(bases) != list("XYZ"):
        raise ValueError(
            f'bases names the codes 0, 1 and 2: "XYZ" for PennyLane, "ZXY" for '
            f"qiskit-experiments. Got {bases!r}."
        )
    letters = torch.tensor([LETTERS.index(letter) for letter in bases], dtype=torch.uint8)
    outcomes = [as_indices(b, f"bits[{i}]", 2).to("cpu", torch.uint8) for i, b in enumerate(bits)]
    codes = [letters[as_indices(r, f"recipes[{i}]", 3).cpu()] for i, r in enumerate(recipes)]
    for i, (outcome, code) in enumerate(zip(outcomes, codes, strict=True)):
        if outcome.ndim != 2 or outcome.shape != code.shape or code.shape[1] != codes[0].shape[1]:
            raise ValueError(
                f"bits[{i}] and recipes[{i}] must both have shape (snapshots, qubits), with the "
                f"same qubits in every row, not {tuple(outcome.shape)} and {tuple(code.shape)}."
            )
    row = torch.repeat_interleave(torch.tensor([len(code) for code in codes]))
    if not len(row):
        raise ValueError("Nothing is observed: bits hold no snapshots.")
    ones = torch.ones(len(row), dtype=torch.float64)
    confusion = as_confusion(readout, 2, codes[0].shape[1])
    return Shots(row, torch.cat(codes), torch.cat(outcomes), ones, confusion)
