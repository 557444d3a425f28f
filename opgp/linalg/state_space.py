"""Exact inference on Markov terms, in time and memory linear in the number of rows."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from .._utils.arrays import correlation, deviations
from .decoupled import OutputBasis
from .factorization import Extent, Factorization, is_joint
from .kalman import Adjoint, Stretch
from .markov import SEGMENT, MarkovTerm, ModulatedTerm, in_order
from .matrices import (
    diagonal,
    generalised_inverse,
    identity,
    mm,
    on_outputs,
    sandwich,
    slices,
    sum_rows,
)
from .scans import around, arranged, empty, product
from .system import System
from .terms import Terms, common_dtype, total

_RIGHT = 1, 5  # where a term holds the times of its columns, and their amplitudes if it has any


class KalmanSmoother(Factorization):
    """Each row is a step of a chain, whose state holds each term's filters for each output.

    With a `basis` in which the outputs are independent, each output has a chain of its own.
    The state is in units of each output's deviation. Amplitudes enter only where it is read.
    """

    def __init__(self, system: System, basis: OutputBasis | None) -> None:
        self.system, self.basis = system, basis
        self.terms = cast(tuple[MarkovTerm, ...], system.terms)
        times = self.terms[0].left[system.point_of_row]
        self.order = in_order(times)
        self.times = times[self.order]
        self.gaps = self.times.diff(prepend=times.new_full((1,), -torch.inf))
        if basis is None:
            couplings = torch.stack([t.coupling.to(system.dtype) for t in self.terms])[:, None]
        else:
            negligible = basis.signal < torch.finfo(times.dtype).eps * basis.signal.amax(0)
            couplings = basis.signal.masked_fill(negligible, 0).clamp_min(0)[..., None, None]
        # Each is (terms, chains, outputs of a chain, ...).
        self.scales, self.shapes = deviations(couplings), correlation(couplings)
        self.chains, self.width = couplings.shape[1:3]
        ends = list(accumulate(term.order * self.width for term in self.terms))
        self.blocks, self.size = list(map(slice, [0, *ends], ends)), ends[-1]
        self.stationary = self._joined([term.stationary[None] for term in self.terms], self.shapes)[
            0
        ]
        self.reading = self._reading(torch.diag_embed(self.scales).to(couplings.dtype))

        self.modulated = any(isinstance(term, ModulatedTerm) for term in self.terms)

        self.pieces = list(slices(len(times), max(SEGMENT // (self.chains * self.size**2), 256)))
        self.stretches: list[Stretch] = []
        self.added: list[list[Tensor]] = []  # each term's scalar Q
        start = self.stationary
        for rows in self.pieces:
            h, r = self._observation(self.order[rows])
            if self.modulated:
                h = arranged(self._modulate(h, self.terms, system.point_of_row[self.order[rows]]))
            floor = torch.finfo(times.dtype).eps * diagonal(around(h, self.stationary)).real
            self.added.append([t.innovations(t.steps(self.gaps[rows])) for t in self.terms])
            a, q = self._transitions(self.gaps[rows]), self._joined(self.added[-1], self.shapes)
            self.stretches.append(Stretch(a, q, h, r, start, floor))
            start = self.stretches[-1].filtered[-1]
        self.logdet = total(stretch.logdet for stretch in self.stretches)
        self.logdet = self.logdet + (0 if basis is None else len(times) * basis.logdet)

    def _joined(self, scalars: list[Tensor], matrices: Tensor) -> Tensor:
        """The block diagonal of scalars[t] ⊗ matrices[t]: (steps, chains, size, size)."""
        result = empty(matrices, len(scalars[0]), self.chains, self.size, self.size).zero_()
        for scalar, matrix, block in zip(scalars, matrices, self.blocks, strict=True):
            self._block(result, block).copy_(
                scalar[:, None, :, None, :, None] * matrix[:, None, :, None]
            )
        return result

    def _block(self, matrices: Tensor, block: slice) -> Tensor:
        """One term's part, as (steps, chains, filters, outputs, filters, outputs)."""
        split = -1, self.width
        return matrices[..., block, block].unflatten(-1, split).unflatten(-3, split)

    def _reading(self, matrices: Tensor | list[Tensor]) -> Tensor:
        """The map from the state to Σ_t matrices[t] · (term t's process), (chains, rows, size)."""
        result = matrices[0].new_zeros(*matrices[0].shape[:2], self.size)
        for matrix, block in zip(matrices, self.blocks, strict=False):
            result[..., block.stop - self.width : block.stop] = matrix
        return result

    def _modulate(self, reading: Tensor, terms: Terms, points: Tensor) -> Tensor:
        """A map from the state at each of those points, with the terms' left amplitudes in it."""
        amplitudes = self.gaps.new_ones(len(points), self.size)
        for term, block in zip(terms, self.blocks, strict=False):
            if isinstance(term, ModulatedTerm):
                amplitudes[:, block] = term.left_amplitude[points, None]
        return reading * amplitudes[:, None, None]

    def _transitions(self, gaps: Tensor) -> Tensor:
        units = identity(self.width, self.shapes).expand(self.shapes.shape)
        return self._joined([term.transitions(term.steps(gaps)) for term in self.terms], units)

    def _observation(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """H, without amplitudes, and R for those rows. A gap observes nothing, with unit noise."""
        system, h = self.system, self.reading
        if self.basis is not None:
            return h, self.basis.noise[:, None, None]
        r = system.noise if len(system.noise) == 1 else arranged(system.noise[rows, None])
        if system.directions is not None:
            h = arranged(mm(system.directions[rows, None], h))
        if system.observed is not None:
            seen = arranged(system.observed[rows, None, :, None])
            h, r = h * seen, torch.where(seen & seen.mT, r, identity(r.shape[-1], r))
        return h, r

    def _unsorted(self, parts: list[Tensor]) -> Tensor:
        values = torch.cat(parts)
        return values.new_empty(values.shape).index_copy_(0, self.order, values)

    def _sweeps(self, rhs: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """From the last stretch to the first: C⁻¹ rhs, the filtered means before each step, and
        the pull of later values on each state."""
        rhs = self.system.mask(rhs).to(torch.promote_types(rhs.dtype, self.shapes.dtype))
        mean = pull = rhs.new_zeros(self.chains, self.size, rhs.shape[-1])
        passed = []
        for rows, stretch in zip(self.pieces, self.stretches, strict=True):
            y = rhs[self.order[rows]]
            y = y[:, None] if self.basis is None else on_outputs(self.basis.matrix, y)[:, :, None]
            weighted, means, mean = stretch.forward(arranged(y), mean)
            passed.append((weighted, means))
        for stretch in self.stretches[::-1]:
            weighted, means = passed.pop()
            solution, later, pull = stretch.backward(weighted, pull)
            yield solution, means, later

    def solve(self, rhs: Tensor) -> Tensor:
        solution = rhs.new_empty(rhs.shape, dtype=torch.promote_types(rhs.dtype, self.system.dtype))
        for rows, (part, _, _) in zip(self.pieces[::-1], self._sweeps(rhs), strict=True):
            part = part.flatten(1, 2)
            part = part if self.basis is None else on_outputs(self.basis.matrix.mH, part)
            solution[self.order[rows]] = part.to(solution.dtype)
        return solution

    def _adjoints(self) -> Iterator[tuple[slice, Stretch, Adjoint]]:
        """From the last stretch to the first."""
        curvature = torch.zeros_like(self.stationary)
        for rows, stretch in zip(self.pieces[::-1], self.stretches[::-1], strict=True):
            adjoint, curvature = stretch.adjoint(curvature)
            yield rows, stretch, adjoint

    def _restored(self, blocks: Tensor) -> Tensor:
        """Gradients in each chain's (..., chains, w, w) as one in the outputs' (..., d, d)."""
        return blocks[..., 0, :, :] if self.basis is None else self.basis.restore(blocks[..., 0, 0])

    def _noise_blocks(self, parts: list[Tensor]) -> Tensor:
        return self.system.mask(self._restored(self._unsorted(parts[::-1])))

    def inverse_blocks(self) -> Tensor:
        return self._noise_blocks([adjoint.noise for _, _, adjoint in self._adjoints()])

    def logdet_gradient(self) -> list[Tensor]:
        nothing = self.gaps.new_zeros(*self.system.shape, 1)
        return self.density_gradient(nothing, nothing, nothing[0, 0], 1.0)

    def density_gradient(
        self, rhs: Tensor, solution: Tensor, weights: Tensor, logdet: float, noise: bool = True
    ) -> list[Tensor]:
        """With r the pull on a predicted state, whose mean is m and covariance P, Q gets
        G = N - r r*, and the step's length 2 Re tr(F ((P - Π) G - m r*)). F = shift - I drives the
        filters. The outputs' matrices get their share of r r* across chains too.

        H gets 2 K* (I - N P) - 2 u x*, for the gain K, the filtered covariance P, the N after it,
        the solution u and the smoothed state x. An amplitude gets its columns' share of that."""
        system, width = self.system, self.width
        slopes = self.gaps.new_zeros(len(self.terms), len(self.gaps))
        amplitudes = torch.zeros_like(slopes)
        couplings, noises = [self.gaps.new_zeros(())] * len(self.terms), []
        pooled = system.observed is None and len(system.noise) == 1
        sweeps = zip(self._adjoints(), self._sweeps(rhs), self.added[::-1], strict=True)
        for (rows, stretch, adjoint), (solved, means, later), added in sweeps:
            noises.append(adjoint.noise.sum(0) if pooled else adjoint.noise)
            pull, change = (
                later + product(stretch.h.mH, solved),
                stretch.predicted - self.stationary,
            )
            target = product(stretch.a, means) + product(change, pull)
            if self.modulated:
                gain, state = stretch.gain.mH, target + product(self.stationary, pull)
                of_h = logdet * (gain - product(product(gain, adjoint.later), stretch.filtered))
                of_h = of_h - product(solved * weights, state.mH)
                shares = (of_h * self._observation(self.order[rows])[0].conj()).real.sum((1, 2))
                amplitudes[:, rows] = torch.stack([shares[:, b].sum(1) for b in self.blocks])
            for t, (block, q) in enumerate(zip(self.blocks, added, strict=True)):
                own = (self._block(adjoint.state, block) * q[:, None, :, None, :, None]).sum(
                    (0, 2, 4)
                )
                scales, r = self.scales[t], pull[..., block, :]
                own = self._restored(own / scales[..., None] / scales[..., None, :])
                slopes[t, rows] = 2 * (
                    logdet * self._driven(adjoint.state[..., block, :], change[..., block, :])
                    - self._driven(r * weights, target[..., block, :])
                )
                # (steps, filters, outputs, k), in the outputs' units
                r = (
                    (r.unflatten(2, (-1, width)) / scales[:, None, :, None])
                    .transpose(1, 2)
                    .flatten(2, 3)
                )
                mixed = product(q, (r * weights).flatten(2)).view(r.shape)
                across = mm(mixed.movedim(2, 0).flatten(1), r.movedim(2, 0).flatten(1).mH)
                across = across if self.basis is None else sandwich(self.basis.matrix.mH, across)
                couplings[t] = couplings[t] + logdet * own - across
        slopes[:, 0] = 0
        gradient = []
        for t, (term, slope) in enumerate(zip(self.terms, slopes, strict=True)):
            pull = self._at_points(slope - slope.roll(-1)) * term.rate / 2
            gradient += [pull, pull, slope[1:] @ self.gaps[1:], couplings[t]]
            if isinstance(term, ModulatedTerm):  # each side takes half
                gradient += 2 * [self._at_points(amplitudes[t])]
        blocks = (
            self._restored(total(noises))[None]
            if pooled
            else system.pool(self._noise_blocks(noises))
        )
        return [*gradient, logdet * blocks - system.noise_gradient(solution * weights, solution)]

    def _at_points(self, values: Tensor) -> Tensor:
        """The sums, over each point's rows, of values that are in the order of time."""
        values, points = self._unsorted([values]), self.system.points
        return values if points is None else sum_rows(values, points, self.system.grid[0])

    def _driven(self, left: Tensor, right: Tensor) -> Tensor:
        """Re <left, F right> for each step, on one term's rows."""
        driven = -right
        driven[..., self.width :, :] += right[..., : -self.width, :]
        return (left.conj() * driven).real.sum((1, 2, 3))

    @cached_property
    def _smoothed(self) -> tuple[Tensor, Tensor]:
        """For each place between rows: the filtered covariance before it, and the N after it."""
        filtered = [self.stationary[None], *(stretch.filtered for stretch in self.stretches)]
        curvatures = [adjoint.state for _, _, adjoint in self._adjoints()][::-1]
        return torch.cat(filtered), torch.cat([*curvatures, torch.zeros_like(filtered[0])])

    def _is_own(self, cross: Terms) -> bool:
        """Whether `cross` is made of this system's leading terms, with other rows."""
        return len(cross) <= len(self.terms) and all(
            type(new) is type(own)
            and new.tensors[2] == own.rate
            and all(
                torch.equal(new.tensors[i], own.tensors[i]) for i in _RIGHT if i < len(own.ranks)
            )
            for new, own in zip(cross, self.terms, strict=False)
        )

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        if is_joint(extent) or not self._is_own(cross):
            return super().explain(cross, extent)
        # A new value is a combination of the state at its time, which is smoothed like any other.
        gains = []
        for new, scales, shape in zip(cross, self.scales, self.shapes, strict=False):
            coupling = new.tensors[3][None]
            if self.basis is not None:
                coupling = mm(coupling[0], self.basis.matrix.mH).T[..., None]
            gains.append(mm(coupling / scales[:, None], generalised_inverse(shape)))
        dtype = common_dtype(gains)
        times = cross[0].tensors[0].contiguous()
        place = torch.searchsorted(self.times, times, right=True)
        edges = torch.cat([self.gaps[:1].neg(), self.times, self.gaps[:1]])
        before, after = (part[place] for part in self._smoothed)
        known = around(self._transitions(times - edges[place]), self.stationary - before)
        onward = product(self._transitions(edges[place + 1] - times), self.stationary - known)
        known = known + around(onward.mH, after)
        reading = self._reading([gain.to(dtype) for gain in gains])
        if self.modulated:
            reading = self._modulate(reading, cross, torch.arange(len(times), device=times.device))
        blocks = around(reading, known).sum(1)
        return diagonal(blocks).real if extent == "variance" else blocks

    def explain_cost(self, cross: Terms) -> int:
        if not self._is_own(cross):
            return super().explain_cost(cross)
        return self.chains * (10 * self.size**2 + cross[0].shape[1] ** 2)
