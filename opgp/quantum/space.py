"""Hermitian operators as real vectors."""

import math
from dataclasses import dataclass
from functools import cache, reduce
from itertools import combinations, product

import torch
from torch import Tensor

from .._utils.devices import on_host

MAX_DIMENSION = 32

USE_LOCAL = (
    "Use data.reduced(qubits) for the state of a few qubits, or data.local_observables(paulis) "
    "with opgp.fit for local observables."
)


@dataclass(frozen=True)
class Space:
    """The operators on subsystems of sizes `dims`, of which the first is the first tensor factor.

    The basis P_a consists of products of Gell-Mann matrices, with tr(P_a P_b) = D δ_ab and P_0 = I.
    For qubits these are the Pauli strings, in the order I, X, Y, Z. A state is ρ = Σ f_a P_a / D
    with f_a = tr(P_a ρ), so its trace is f_0 = 1.

    `Measurements`, `StateModel` and `States` hold one as `space`.

    Attributes:
        dims: the sizes of the subsystems, whose product is D.

    Examples:
        >>> from opgp import quantum
        >>> quantum.Measurements.from_states([0.0], [[1, 0]]).space.labels
        ['X', 'Y', 'Z']
    """

    dims: tuple[int, ...]

    @classmethod
    def of(cls, size: int, dims: tuple[int, ...] | None = None) -> "Space":
        """Unless `dims` say otherwise, a power of two means qubits."""
        if dims is None:
            dims = (2,) * (size.bit_length() - 1) if size.bit_count() == 1 else (size,)
        if math.prod(dims) != size or min(dims, default=1) < 2:
            raise ValueError(
                f"dims must be sizes ≥ 2 whose product is the matrices' size {size}, not {dims}."
            )
        return cls(tuple(map(int, dims)))

    @property
    def size(self) -> int:
        """The dimension D of the whole system."""
        return math.prod(self.dims)

    @property
    def is_qubits(self) -> bool:
        """Whether every subsystem has size 2."""
        return set(self.dims) == {2}

    def require_small(self) -> None:
        if self.size > MAX_DIMENSION:
            what = f"{len(self.dims)} qubits" if self.is_qubits else f"dimension {self.size}"
            raise ValueError(
                f"Whole states are limited to 5 qubits, or dimension {MAX_DIMENSION}, and these "
                f"have {what}. {USE_LOCAL}"
            )

    @property
    def weights(self) -> Tensor:
        """For each P_a but the identity, on how many subsystems it acts."""
        factors = torch.tensor(list(product(*(range(d * d) for d in self.dims))))
        return factors[1:].count_nonzero(1)

    @property
    def labels(self) -> list[str]:
        """The names of the D² - 1 P_a but the identity. A qudit's are numbered, as in "X[3]"."""
        names = (
            "IXYZ" if d == 2 else ["I", *(f"[{a}]" for a in range(1, d * d))] for d in self.dims
        )
        return ["".join(letters) for letters in product(*names)][1:]

    def _basis(self, like: Tensor) -> Tensor:
        self.require_small()
        return _flat_basis(self.dims).to(like.device, like.dtype.to_real())

    def coordinates(self, matrices: Tensor) -> Tensor:
        """Expands Hermitian matrices in the basis.

        Args:
            matrices: M, (..., D, D).

        Returns:
            tr(P_a M) for each a, real, (..., D²).

        Raises:
            ValueError: if D exceeds 32.
        """
        parts = torch.view_as_real(matrices.to(matrices.dtype.to_complex()).resolve_conj())
        return parts.flatten(-3) @ self._basis(parts).T

    def operators(self, coordinates: Tensor) -> Tensor:
        """The inverse of `coordinates`.

        Args:
            coordinates: real numbers, (..., D²).

        Returns:
            Hermitian matrices, (..., D, D).
        """
        parts = coordinates @ self._basis(coordinates) / self.size
        return torch.view_as_complex(parts.unflatten(-1, (self.size, self.size, 2)))

    def states(self, values: Tensor) -> Tensor:
        """Makes matrices of unit trace from expectation values.

        Args:
            values: f_1, f_2, ..., real, (..., D² - 1).

        Returns:
            Hermitian matrices, (..., D, D), which need not be positive.
        """
        return self.operators(torch.nn.functional.pad(values, (1, 0), value=1.0))


@cache
@on_host()
def _flat_basis(dims: tuple[int, ...]) -> Tensor:
    with torch.inference_mode(False):
        return torch.view_as_real(reduce(torch.kron, map(_gell_mann, dims))).flatten(1)


def _gell_mann(d: int) -> Tensor:
    unit = torch.eye(d, dtype=torch.complex128)
    matrices = [unit]
    for j, k in combinations(range(d), 2):
        step = unit[j].outer(unit[k])
        matrices += [step + step.T, 1j * (step.T - step)]
    matrices += [torch.diag(unit[:k].sum(0) - k * unit[k]) for k in range(1, d)]
    return torch.stack([matrix * d**0.5 / matrix.norm() for matrix in matrices])
