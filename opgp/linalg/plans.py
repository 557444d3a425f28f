"""Which exact solver is cheapest for a structure.

Costs are those of one density with its gradient, counted in the operations that a large matrix
product does in the same time. The constants are fixed, so the choice never depends on a clock.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Protocol

import torch

from .._utils.memory import AT_SCALE, fits, require_memory
from .banded import KernelBand, band_width
from .decoupled import KernelEigen, OutputBasis, OutputCholesky, decoupling_basis
from .dense import DenseCholesky, GridCholesky
from .downdates import EigenGaps, Gaps, LowRankUpdate
from .factorization import Factorization, NoiseAlone
from .independent import IndependentOutputs, have_diagonal_couplings, is_diagonal
from .markov import MarkovTerm
from .matrices import NotPositiveDefinite
from .projections import (
    Collapsed,
    LatentProjection,
    Levelled,
    PointStatistics,
    Projected,
    Replicates,
    signal_range,
)
from .state_space import KalmanSmoother
from .system import System
from .tensor import TensorEigen
from .terms import FactoredTerm, common_dtype

_CALL = 1e6  # a torch call on small tensors
_SMALL_GRID = 1500  # values, gaps included


class Step(Enum):
    """A method, or a reduction around one. Its value is its name in reports."""

    DENSE = "dense"
    CHOLESKY = "Cholesky per output"
    EIGEN = "eigendecomposition"
    BAND = "band"
    TENSOR = "eigendecomposition of each factor"
    INDEPENDENT = "independent outputs"
    STATE_SPACE = "state space"
    STATE_SPACE_PER_OUTPUT = "state space per output"
    WOODBURY = "Woodbury"
    MIXING = "low-rank mixing"
    GAPS = "gaps"
    LEVELS = "noise levels"
    POOLED = "pooled points"


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]  # outermost first
    flops: float
    numbers: float  # held at the peak, besides the system itself
    build: Callable[[], Factorization]

    def __str__(self) -> str:
        return " + ".join(step.value for step in self.steps)

    def wrap(
        self,
        step: Step,
        wrapper: Callable[[Factorization], Factorization],
        flops: float,
        numbers: float,
    ) -> "Plan":
        return Plan(
            (step, *self.steps),
            self.flops + flops,
            self.numbers + numbers,
            lambda: wrapper(self.build()),
        )


class Request(Protocol):
    """A user's wish for some of the plans. Messages quote its `repr`."""

    def accepts(self, plan: Plan) -> bool: ...


def _weight(dtype: torch.dtype) -> int:
    return 4 if dtype.is_complex else 1


def _basis_cost(system: System) -> float:
    """Of finding the basis in which the outputs are independent, and of leaving it again."""
    return _weight(system.dtype) * (10.0 + 10 * len(system.terms)) * system.grid[1] ** 3


def _obstacle(system: System) -> str | None:
    """Why the system is not a sum of Kronecker products on a grid, if it is not."""
    if system.is_markov:
        return "x is one column and the kernel a sum of Matérn terms"
    if system.is_isotropic:
        return "the coupling is a tensor product and the noise isotropic"
    if len(system.separable_terms) < len(system.terms):
        return "the kernel is not a sum of separable terms"
    if system.directions is not None:
        return "the directions differ from row to row"
    if len(system.noise) > 1 and not Levelled.applies(system):
        return "the noise differs from point to point"
    if system.points is not None:
        return "points are repeated"
    return None


def plans(system: System, *, every: bool = True) -> Iterator[Plan]:
    """Every exact way to factor the system, or without `every` those that could be cheapest."""
    size, weight = system.size, _weight(system.dtype)
    if system.is_markov:
        updated = isinstance(system.terms[-1], FactoredTerm)
        yield from _woodbury_plans(system) if updated else _state_space_plans(system)
        return
    if system.is_isotropic:
        sides = [len(tensor) for tensor in system.terms[0].tensors]
        flops = weight * sum(11.0 * side**3 + 10 * size * side for side in sides)
        numbers = 4 * sum(side**2 for side in sides) + 6 * size
        yield Plan((Step.TENSOR,), flops, numbers, partial(TensorEigen, system))
        return
    (n, d), plain = system.shape, system.points is None and system.directions is None
    count = len(system.terms)
    if plain and count == len(system.separable_terms) and n * d <= min(_SMALL_GRID, 2 * size):
        flops = weight * (1.1 * size**3 + (400 + 10 * count) * (n * d) ** 2) + 5 * _CALL
        yield Plan((Step.DENSE,), flops, 5 * (n * d) ** 2, partial(GridCholesky, system))
        if not every and flops < 15 * _CALL * min(d, 2):  # the calls of any other cost more
            return
    else:
        flops = weight * (1.1 * size**3 + (400 + 400 * count) * size**2) + 100 * _CALL
        yield Plan((Step.DENSE,), flops, 3 * size**2, partial(DenseCholesky, system))
    if plain and d > 1 and have_diagonal_couplings(system.terms) and is_diagonal(system.noise):
        seen = d if system.observed is None else int(system.observed.any(0).sum())
        flops = seen * weight * (2 * n**3 + (1000 + 200 * count) * n**2) + 30 * _CALL
        build = partial(IndependentOutputs, system)
        yield Plan((Step.INDEPENDENT,), flops, 3 * seen * n**2, build)
        if not every and flops < _basis_cost(system) and system.size == n * d:
            return
    # The next two need invertible noise.
    with suppress(NotPositiveDefinite):
        yield from _woodbury_plans(system)
    with suppress(NotPositiveDefinite):
        yield from _collapsed_plans(system)
    if _obstacle(system) is None:
        with suppress(NotPositiveDefinite):
            yield from _separable_plans(system)


def _separable_plans(system: System) -> Iterator[Plan]:
    if len(system.noise) == 1:
        yield from _grid_plans(system) if system.observed is None else _gap_plans(system)
        return
    (n, d), count = system.shape, len(system.terms)
    flops, numbers = 200 * n * (count * n + d**2) + 30 * _CALL, 2 * count * n**2 + 3 * n * d**2
    for plan in _separable_plans(Levelled.reduce(system)):
        yield plan.wrap(Step.LEVELS, partial(Levelled, system), flops, numbers)


def _state_space_plans(system: System) -> Iterator[Plan]:
    (n, q), d = system.shape, system.grid[1]
    filters = sum(term.order for term in system.terms if isinstance(term, MarkovTerm))
    options: list[tuple[Step, int, int, OutputBasis | None]] = [
        (Step.STATE_SPACE, 1, filters * d, None)
    ]
    if d > 1 and system.directions is None and system.observed is None and len(system.noise) == 1:
        with suppress(NotPositiveDefinite):
            if (basis := decoupling_basis(system)) is not None:
                options.append((Step.STATE_SPACE_PER_OUTPUT, d, filters, basis))
    for step, chains, size, basis in options:
        rows = q // chains
        each = 150 * (size + rows) ** 3 + 3000 * size**2 + 100_000 * (size > 2) + 20_000
        weight = _weight(system.dtype) if basis is None else 1
        flops = weight * n * chains * each + 70 * _CALL * n.bit_length()
        numbers = n * chains * (6 * size**2 + 4 * size * rows + 4 * rows**2 + 30 * filters)
        yield Plan((step,), flops, numbers, partial(KalmanSmoother, system, basis))


def _grid_plans(system: System) -> Iterator[Plan]:
    (n, d), count = system.shape, len(system.terms)
    weight = _weight(common_dtype(term.kernel for term in system.separable_terms))
    basis = _basis_cost(system)
    if count == 1 or decoupling_basis(system) is not None:
        flops = basis + d * (weight * (1.3 * n**3 + (600 + 200 * count) * n**2) + 15 * _CALL)
        build = partial(OutputCholesky, system)
        yield Plan((Step.CHOLESKY,), flops, (d + count + 2) * n**2, build)
    if count == 1:
        flops = basis + weight * (9 * n**3 + 4500 * n**2 + 6 * d * n**2) + 20 * _CALL
        yield Plan((Step.EIGEN,), flops, 4 * n**2, partial(KernelEigen, system))
        b = band_width(n)
        flops = basis + weight * (5.5 * n**3 + 1500 * n**2 + d * n * b * (2 * n + 6000))
        numbers = 3 * n**2 + 5 * d * n * b
        yield Plan((Step.BAND,), flops + 50 * _CALL * n / b, numbers, partial(KernelBand, system))
    if d > 1 and (span := signal_range(system)) is not None:
        projection = LatentProjection(system, span)
        for plan in plans(projection.reduced):
            wrapper = partial(Projected, projection)
            yield plan.wrap(Step.MIXING, wrapper, 8 * n * d**2 + 30 * _CALL, 4 * n * d)


def _gap_plans(system: System) -> Iterator[Plan]:
    n, d = system.shape
    g, weight = n * d - system.size, _weight(system.dtype)
    # Without noise the complete grid may be singular where the observed values are not, and the
    # downdate then loses every digit. That is worth much more work to avoid.
    risk = 0 if system.has_noise(1e-12) else 1e11
    for plan in _grid_plans(replace(system, observed=None)):
        plan = replace(plan, flops=plan.flops + risk)
        if plan.steps == (Step.EIGEN,):
            h = min(n, g)
            flops = 1.1 * g**3 + (3 * n + 100 * d + 400) * g**2 + 2 * n**3 + 6 * n * d**3
            flops += d * (2 * n * h**2 + 1.3 * h * n**2 + 200 * n * (n + g) + (30 + d) * _CALL)
            wrapper = partial(EigenGaps, system)
            yield plan.wrap(Step.GAPS, wrapper, weight * flops, 3 * g**2 + 3 * g * n + 2 * n**2)
        elif len(system.terms) > 1 or d * g <= 4 * n:  # one term keeps to O(n² + gn) memory
            solve = 2 * (n * d) ** 2 if Step.DENSE in plan.steps else 4 * d * n**2
            flops = g * (solve + 4 * len(system.terms) * d * n**2 + 3 * g * n * d) + 60 * _CALL
            yield plan.wrap(Step.GAPS, partial(Gaps, system), weight * flops, 4 * g * n * d)


def _woodbury_plans(system: System) -> Iterator[Plan]:
    factored = [term for term in system.terms if isinstance(term, FactoredTerm)]
    if not factored or not all(torch.equal(term.left, term.right) for term in factored):
        return
    (n, q), rank = system.shape, sum(term.left.shape[-1] for term in factored)
    flops = _weight(system.dtype) * (8 * n * q * rank * (rank + q) + rank**3) + 50 * _CALL
    numbers = 6 * n * q * rank + 2 * rank**2
    others = system.unfactored
    if not others.terms:
        yield Plan(
            (Step.WOODBURY,), flops, numbers, partial(LowRankUpdate, system, NoiseAlone(system))
        )
        return
    if system.is_markov:  # each column takes a few scans for each term, and the filter again
        states = sum(
            term.order * term.shape[1] for term in others.terms if isinstance(term, MarkovTerm)
        )
        flops += 25_000 * rank * n * states + 10 * _CALL * n.bit_length() * len(others.terms)
        numbers += 6 * rank * n * states
    else:
        flops += 8 * rank * q * n**2
    for plan in plans(others):
        yield plan.wrap(Step.WOODBURY, partial(LowRankUpdate, system), flops, numbers)


def _collapsed_plans(system: System) -> Iterator[Plan]:
    (n, q), (u, d) = system.shape, system.grid
    if system.points is None and q <= d:
        return
    if system.size <= u * d and system.entries.points.bincount().max() <= d:
        return
    statistics: Replicates | PointStatistics
    uniform = system.observed is None and len(system.noise) == 1
    if uniform and _obstacle(replace(system, points=None)) is None:
        statistics, numbers = Replicates(system), 6 * n * d
    else:
        statistics, numbers = PointStatistics(system), 6 * n * q * d
    for plan in plans(statistics.reduced):
        flops = numbers * (q + d) + 60 * _CALL
        yield plan.wrap(Step.POOLED, partial(Collapsed, statistics), flops, numbers)


def cheapest(system: System) -> float:
    """The least cost of any plan."""
    return min(plan.flops for plan in plans(system, every=False))


def choose(system: System, solver: Request | None = None) -> tuple[Plan, str]:
    """The cheapest plan that fits in memory, and why it was chosen.

    Raises:
        MemoryError: if none fits.
        ValueError: if `solver` does not apply.
    """
    options = sorted(plans(system, every=solver is not None), key=lambda plan: plan.flops)
    alone = len(options) == 1
    structure = _obstacle(system) or "the couplings neither commute nor have low rank"
    if solver is not None:
        options = [plan for plan in options if solver.accepts(plan)]
        if not options:
            raise ValueError(
                f"solver={solver} does not apply to this kernel and these observations"
                f"{f' ({structure})' if alone else ''}. Pass solver=None to have one chosen."
            )
    device = system.noise.device
    size = system.dtype.itemsize
    held = 2 * sum(tensor.numel() * tensor.element_size() for tensor in system.tensors)
    plan = next((plan for plan in options if fits(plan.numbers * size + held, device)), None)
    if plan is None:
        plan = min(options, key=lambda plan: plan.numbers)
        require_memory(
            plan.numbers * size + held,
            device,
            f"Exact inference on the {system.size:,} values of y at {system.grid[0]:,} points of x",
            ("Pass solver=None. " if solver else "")
            + (
                f"It has to be dense because {structure}. "
                if plan.steps[-1] is Step.DENSE and not solver
                else ""
            )
            + AT_SCALE,
        )
    if solver is not None:
        return plan, f"solver={solver} was asked for"
    if alone:
        small = plan.steps == (Step.DENSE,) and plan.flops < 30 * _CALL
        return plan, f"there are only {system.size} values" if small else structure
    rival = next(other for other in options if other is not plan)
    return plan, (
        f"it costs {plan.flops:.1e} operations a step, against {rival.flops:.1e} for {rival}"
    )
