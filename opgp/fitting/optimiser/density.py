"""The log density of any model as a function of its parameters, through autograd.

Its curvature is the average information, ½ (∂ₐC α)* C⁻¹ (∂ᵦC α) for α = C⁻¹ y. That takes only
products with C and solves, so every solver gives it, and it is never indefinite.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...likelihoods.outputs import Likelihoods
from ...linalg.inverse import Inverse
from ...linalg.system import System
from ...solvers import Automatic
from ...solvers.sites import Propagation
from .blocks import Array, Block, Positive, host
from .candidate import Candidate
from .subsets import DENSE_FLOPS, affordable_rows

_FLOPS = 1e9  # of a step on the rows by which the curvature of a costlier problem is judged


def information_of(columns: Tensor, inverse: Inverse, is_complex: bool) -> Array:
    """From the columns ∂C α + √2 ∂mean, (n, q, k)."""
    matrix = host(inverse.factorization.gram(columns)).real
    return (matrix + matrix.T) / (2 if is_complex else 4)


def freedom_of(system: System, solution: Tensor) -> float:
    return torch.vdot(solution.flatten(), system.signal(solution).flatten()).item().real


class Density:
    """It is evaluated where the blocks of the parameters were last moved to.

    Attributes:
        spans: by the `id` of each block, its coordinates.
        follows: whether the information is so cheap that it is found anew at each step.
        freedom: about how many degrees of freedom the signal took up, when that was last found.
    """

    follows = False
    freedom = 0.0
    _value: Tensor | None = None

    def __init__(self, candidate: Candidate) -> None:
        self.candidate, self.blocks = candidate, candidate.blocks
        ends = np.cumsum([0, *(block.count for block in self.blocks)]).tolist()
        self.spans = {id(b): slice(*ends[i : i + 2]) for i, b in enumerate(self.blocks)}
        self.size = ends[-1]

    def write(self) -> None:
        for block in self.blocks:
            block.write()

    def value(self, *, tracked: bool = True) -> float:
        """Unless `tracked`, no derivatives will be asked for."""
        self.write()
        self.forget()
        with torch.set_grad_enabled(tracked):
            self._value = self.candidate.log_prob()
        return self._value.item()

    def gradient(self) -> Array:
        """Of the last value."""
        assert self._value is not None
        return self.gradient_of(self._value)

    def forget(self) -> None:
        """Frees what the last value holds."""
        self._value = None

    def gradient_of(self, value: Tensor) -> Array:
        raw = [block.raw for block in self.blocks]
        pulls: Sequence[Tensor] = [torch.zeros_like(tensor) for tensor in raw]
        if value.requires_grad:
            pulls = torch.autograd.grad(value, raw, materialize_grads=True)
        return np.concatenate(
            [b.from_raw(pull) for b, pull in zip(self.blocks, pulls, strict=True)]
        )

    @torch.no_grad()
    def information(
        self, places: list[slice], move: Callable[[Array], None]
    ) -> tuple[Array, Array]:
        """At the last value. Here by finite differences, on as many rows as are cheap to solve.

        Args:
            places: for each block, its groups of coordinates.
            move: moves the blocks from there by so much in each group.

        Returns:
            The information between the groups, and a guess at that of each single coordinate.
        """
        guess, count = not all(block.whole for block in self.blocks), places[-1].stop
        problem, solver = self.candidate.problem, self.candidate.solver
        if isinstance(solver, Propagation) and solver.last:
            problem, solver = replace(problem, data=solver.last.as_data()), solver.inner
        solver = solver if isinstance(solver, Automatic) else Automatic()
        cheap = self.candidate.solver.exact and self.candidate.cost <= DENSE_FLOPS
        rows = None if cheap else affordable_rows(problem, self.candidate.solver, _FLOPS)
        if rows is not None:
            problem = replace(problem, data=problem.data.take(rows))
        weight = len(self.candidate.problem.data) / len(problem.data)
        self.write()
        with torch.set_grad_enabled(guess):
            system = solver.system(problem)
        residual, inverse = problem.residual(system), Inverse.of(system)
        solution = inverse.factorization.solve(residual)
        self.freedom = freedom_of(system, solution)
        pulls: list[Array] = len(self.blocks) * [None]
        if guess:
            with torch.enable_grad():
                pull = self.gradient_of((solution.conj() * system.matmul(solution)).real.sum())
            pulls = [pull[span] for span in self.spans.values()]
        step, columns = torch.finfo(problem.dtype).eps ** 0.3, []
        for change in step * np.eye(count + 1, count):  # the last is no change
            move(change)
            self.write()
            moved = solver.system(problem)
            columns.append(moved.matmul(solution) - 2**0.5 * problem.residual(moved))
        changes = (torch.cat(columns, -1) - columns[-1]) / step
        matrix = information_of(changes, inverse, residual.is_complex())[:count, :count]
        return weight * matrix + self._of_likelihoods(places, move), weight * self._guesses(pulls)

    @cached_property
    def _likelihood_blocks(self) -> list[Block]:
        noise = self.candidate.parts.noise
        own = set(map(id, noise.each.parameters() if isinstance(noise, Likelihoods) else ()))
        return [block for block in self.blocks if id(block.raw) in own]

    @torch.no_grad()
    def _of_likelihoods(self, places: list[slice], move: Callable[[Array], None]) -> Array:
        """The information in their parameters, from the scatter of each value's slopes."""
        count, sites, step = places[-1].stop, self.candidate.sites, 1e-4
        if sites is None or not self._likelihood_blocks:
            return 0.0
        slopes = np.zeros((count, len(sites.y)))
        for block, place in zip(self.blocks, places, strict=True):
            if block not in self._likelihood_blocks:
                continue
            for group in range(count)[place]:
                move(step * (np.arange(count) == group))
                block.write()
                slopes[group] = slope = host(sites.changes(block.raw)) / step
                # Far from the peak the squares overstate it. A value says at most 2 of a logarithm.
                if isinstance(block, Positive) and slope.any():
                    slopes[group] /= max(slope @ slope / (2 * np.count_nonzero(slope)), 1) ** 0.5
            move(np.zeros(count))
            block.write()
        return slopes @ slopes.T

    def _guesses(self, pulls: list[Array]) -> Array:
        """From the gradients of α* C α in the blocks that are not `whole`."""
        pairs = zip(self.blocks, pulls, strict=True)
        each = [np.zeros(b.count) if b.whole else b.information(p, self.freedom) for b, p in pairs]
        return np.concatenate(each)
