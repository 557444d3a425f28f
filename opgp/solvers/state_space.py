"""Exact inference on Markov terms, in time and memory linear in the number of rows."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from ..arrays import correlation, deviations
from .decoupled import Basis
from .factorization import Extent, Factorization
from .kalman import Adjoint, Stretch
from .linalg import diagonal, generalised_inverse, identity, mm, on_outputs, slices, sum_rows
from .markov import SEGMENT, MarkovTerm, in_order
from .scans import around, arranged, empty, product
from .system import System
from .terms import Terms, common_dtype, total


class KalmanSmoother(Factorization):
    """Each row is a step of a chain, whose state holds each term's filters for each output.

    With a `basis` in which the outputs are independent, each output has a chain of its own.
    The state is in units of each output's deviation.
    """

    def __init__(self, system: System, basis: Basis | None) -> None:
        self.system, self.basis = system, basis
        self.terms = cast(tuple[MarkovTerm, ...], system.terms)
        times = self.terms[0].left if system.points is None else self.terms[0].left[system.points]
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

        self.pieces = list(slices(len(times), max(SEGMENT // (self.chains * self.size**2), 256)))
        self.stretches: list[Stretch] = []
        start = self.stationary
        for rows in self.pieces:
            h, r = self._observation(self.order[rows])
            floor = torch.finfo(times.dtype).eps * diagonal(around(h, self.stationary)).real
            self.stretches.append(Stretch(*self._dynamics(self.gaps[rows]), h, r, start, floor))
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

    def _dynamics(self, gaps: Tensor) -> tuple[Tensor, Tensor]:
        pairs = [(term, term.steps(gaps)) for term in self.terms]
        units = identity(self.width, self.shapes).expand(self.shapes.shape)
        return (
            self._joined([term.transitions(steps) for term, steps in pairs], units),
            self._joined([term.innovations(steps) for term, steps in pairs], self.shapes),
        )

    def _observation(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """H and R for those rows. A gap observes nothing, with unit noise."""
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

    def solve(self, rhs: Tensor) -> Tensor:
        rhs = self.system.mask(rhs)
        y = rhs[:, None] if self.basis is None else on_outputs(self.basis.matrix, rhs)[:, :, None]
        y = y.to(torch.promote_types(y.dtype, self.shapes.dtype))
        mean = pull = y.new_zeros(self.chains, self.size, y.shape[-1])
        parts = []
        for rows, stretch in zip(self.pieces, self.stretches, strict=True):
            weighted, mean = stretch.forward(arranged(y[self.order[rows]]), mean)
            parts.append(weighted)
        for i, stretch in reversed(list(enumerate(self.stretches))):
            parts[i], pull = stretch.backward(parts[i], pull)
        solution = self._unsorted(parts).flatten(1, 2)
        return solution if self.basis is None else on_outputs(self.basis.matrix.mH, solution)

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
        """With N the gradient in Q, a step's length gets 2 Re tr(N F (P - Π)), where F = shift - I
        drives the filters and P is the predicted covariance."""
        slopes = self.gaps.new_zeros(len(self.terms), len(self.gaps))
        couplings, noises = torch.zeros_like(self.shapes), []
        for rows, stretch, adjoint in self._adjoints():
            noises.append(adjoint.noise)
            change = stretch.predicted - self.stationary
            for t, (term, block) in enumerate(zip(self.terms, self.blocks, strict=True)):
                added = term.innovations(term.steps(self.gaps[rows]))[:, None, :, None, :, None]
                couplings[t] += (self._block(adjoint.state, block) * added).sum((0, 2, 4))
                own, driven = change[..., block, :], -change[..., block, :]
                driven[..., self.width :, :] += own[..., : -self.width, :]
                slopes[t, rows] = 2 * (adjoint.state[..., block, :].conj() * driven).real.sum(
                    (1, 2, 3)
                )
        slopes[:, 0] = 0
        couplings = self._restored(couplings / self.scales[..., None] / self.scales[..., None, :])
        gradient, system = [], self.system
        for term, slope, coupling in zip(self.terms, slopes, couplings, strict=True):
            pull = self._unsorted([slope - slope.roll(-1)]) * term.rate / 2
            pull = pull if system.points is None else sum_rows(pull, system.points, len(term.left))
            gradient += [pull, pull, slope[1:] @ self.gaps[1:], coupling]
        if self.basis is not None:  # without a block for each row
            return [*gradient, self._restored(total(part.sum(0) for part in noises))[None]]
        return [*gradient, system.pool(self._noise_blocks(noises))]

    @cached_property
    def _smoothed(self) -> tuple[Tensor, Tensor]:
        """For each place between rows: the filtered covariance before it, and the N after it."""
        filtered = [self.stationary[None], *(stretch.filtered for stretch in self.stretches)]
        curvatures = [adjoint.state for _, _, adjoint in self._adjoints()][::-1]
        return torch.cat(filtered), torch.cat([*curvatures, torch.zeros_like(filtered[0])])

    def _is_own(self, cross: Terms) -> bool:
        """Whether `cross` is made of this system's leading terms, with other rows."""
        return len(cross) <= len(self.terms) and all(
            type(new) is type(own) and new.tensors[2] == own.rate
            for new, own in zip(cross, self.terms, strict=False)
        )

    def explain(self, cross: Terms, extent: Extent) -> Tensor:
        if extent == "joint" or not self._is_own(cross):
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
        move, added = self._dynamics(times - edges[place])
        predicted = around(move, before) + added
        onward = product(self._dynamics(edges[place + 1] - times)[0], predicted)
        known = self.stationary - predicted + around(onward.mH, after)
        blocks = around(self._reading([gain.to(dtype) for gain in gains]), known).sum(1)
        return diagonal(blocks).real if extent == "variance" else blocks

    def explain_cost(self, cross: Terms) -> int:
        if not self._is_own(cross):
            return super().explain_cost(cross)
        return self.chains * (10 * self.size**2 + cross[0].shape[1] ** 2)


def has_noise(system: System) -> bool:
    """Whether every value has noise of at least √ε times its variance."""
    noise = system.noise
    floor = system.with_jitter(torch.finfo(noise.dtype).eps ** 0.5).noise - noise
    return bool(not torch.linalg.cholesky_ex(noise - floor).info.any())
