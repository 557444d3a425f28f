"""Matérn terms on the line, known by their times and never as a matrix.

White noise passed through m equal first-order filters is a Matérn process with ν = m - 1/2. Over
a step δ, in units of 1/rate, the filters' outputs z move by A_ij = e^-δ δ^(i-j)/(i-j)! and gain the
covariance Q_ij = Π_ij P(i + j + 1, 2δ). Here Π_ij ∝ C(i + j, i)/2^(i+j) is their stationary
covariance and P the incomplete gamma function. Nothing cancels, however close two times are.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from .matrices import diagonal, mm, on_outputs, semidefinite_root, slices, sum_rows
from .scans import arranged, product, vector_scan
from .terms import Entries, Noise, SeparableTerm, Term

FAR = 80.0
"""A step after which nothing is remembered. Longer ones would only bring subnormal numbers."""

SEGMENT = 2**20
"""Numbers in one array of a scan. Longer series go in pieces, which stay in the cache."""


def _powers(steps: Tensor, count: int) -> list[Tensor]:
    """e^-δ δ^k / k! for k < count."""
    values = [(-steps).exp()]
    for k in range(1, count):
        values.append(values[-1] * steps / k)
    return values


def _matrices(rows: list[list[Tensor]]) -> Tensor:
    return torch.stack([torch.stack(row) for row in rows]).movedim(-1, 0)


def in_order(times: Tensor) -> Tensor:
    """The permutation that sorts them."""
    if (times[1:] >= times[:-1]).all():
        return torch.arange(len(times), device=times.device)
    return times.argsort(stable=True)


@dataclass(frozen=True)
class MarkovTerm(Term):
    """k(rate · |left_i - right_j|) ⊗ coupling, for times in any order. It has no batch axes."""

    left: Tensor
    right: Tensor
    rate: Tensor
    coupling: Tensor
    ranks = (1, 1, 0, 2)
    weights: ClassVar[tuple[float, ...]]  # k(δ) = Σ weights[k] e^-δ δ^k / k!

    @property
    def order(self) -> int:
        return len(self.weights)

    @property
    def stationary(self) -> Tensor:
        """Π, with 1 as the variance of the last filter, which is the process."""
        span = range(self.order)
        values = self.rate.new_tensor(
            [[math.comb(i + j, i) / 2 ** (i + j) for j in span] for i in span]
        )
        return values / values[-1, -1]

    def steps(self, gaps: Tensor) -> Tensor:
        """δ for gaps of time, of which an infinite one stays infinite even at rate zero."""
        endless = gaps.isinf()
        return (gaps.masked_fill(endless, 0) * self.rate).clamp_max(FAR).masked_fill(endless, FAR)

    def transitions(self, steps: Tensor) -> Tensor:
        """A, (n, m, m)."""
        values, span = [*_powers(steps, self.order), torch.zeros_like(steps)], range(self.order)
        return _matrices([[values[max(i - j, -1)] for j in span] for i in span])

    def innovations(self, steps: Tensor) -> Tensor:
        """Q, (n, m, m)."""
        top, span = 2 * self.order - 1, range(self.order)
        shares = [torch.special.gammainc(steps.new_tensor(top), 2 * steps)]
        for term in reversed(_powers(2 * steps, top)[1:]):
            shares.insert(0, shares[0] + term)
        return _matrices([[shares[i + j] for j in span] for i in span]) * self.stationary

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.left), len(self.coupling), len(self.right), self.coupling.shape[1]

    def _kernel(self, left: Tensor, right: Tensor) -> Tensor:
        powers = _powers(self.steps((left[:, None] - right).abs()), self.order)
        return torch.stack(powers, -1) @ left.new_tensor(self.weights)

    def dense(self) -> Tensor:
        return SeparableTerm(self._kernel(self.left, self.right), self.coupling).dense()

    def entries(self, rows: Entries, columns: Entries) -> Tensor:
        couplings = mm(mm(rows.vectors, self.coupling), columns.vectors.mH)
        return self._kernel(self.left[rows.points], self.right[columns.points]) * couplings

    def diagonal(self) -> Tensor:
        variances = self._kernel(self.left - self.right, self.left.new_zeros(1))
        return variances * diagonal(self.coupling)

    def transpose(self) -> Term:
        return replace(self, left=self.right, right=self.left, coupling=self.coupling.mT)

    def scale(self, factor: Tensor) -> Term:
        return replace(self, coupling=self.coupling * factor)

    def congruence(self, left: Tensor | None, right: Tensor | None) -> Term:
        coupling = SeparableTerm(self.rate, self.coupling).congruence(left, right).tensors[1]
        return replace(self, coupling=coupling)

    def select(self, rows: Tensor | slice, columns: Tensor | slice) -> Term:
        return replace(self, left=self.left[rows], right=self.right[columns])

    def _filtered(self, gaps: Tensor, inputs: Tensor) -> Tensor:
        """The states (n, m, k) after each input."""
        parts: list[Tensor] = []
        for rows in slices(len(gaps), SEGMENT // max(inputs[0].numel(), 1)):
            moves, start = (
                self.transitions(self.steps(gaps[rows])),
                parts[-1][-1] if parts else None,
            )
            parts.append(vector_scan(moves, arranged(inputs[rows]), start))
        return torch.cat(parts)

    def _sides(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Σ_j w(δ_ij) values_j over the right times up to each left one, and over those after it.

        `values` is (m, k). Each row of `weights` gives a w, and a result is (n, rows, k).
        """
        order, found = in_order(self.right), []
        times, values = self.right[order], values[order]
        inputs = torch.nn.functional.pad(values[:, None], (0, 0, 0, self.order - 1))
        before = torch.searchsorted(times.detach(), self.left.detach().contiguous(), right=True)
        for sign, last in (1, before - 1), (-1, len(times) - 1 - before):
            own, fed = (times, inputs) if sign == 1 else (-times.flip(0), inputs.flip(0))
            states = self._filtered(own.diff(prepend=own[:1]), fed)[last]
            rest = (sign * self.left - own[last]).masked_fill(last < 0, torch.inf)
            read = weights @ self.transitions(self.steps(rest)) * (last >= 0)[:, None, None]
            found.append(product(read, states))
        return found[0], found[1]

    def matmul(self, rhs: Tensor) -> Tensor:
        sides = self._sides(rhs.flatten(1), self.rate.new_tensor([self.weights]))
        return on_outputs(self.coupling, (sides[0] + sides[1]).view(len(self.left), *rhs.shape[1:]))

    def outer_gradient(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        """For a square term with the same times on both sides."""
        return self._outer_gradient(left, right)[0]

    def _outer_gradient(
        self, left: Tensor, right: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """That gradient, and the scalar kernel's products with `right` and with `left`."""
        weights = self.rate.new_tensor([self.weights, (*self.weights[1:], 0)])
        weights[1] -= weights[0]  # those of k'
        both = torch.cat([right, left], -1)
        past, future = (
            side.unflatten(-1, both.shape[1:]) for side in self._sides(both.flatten(1), weights)
        )
        smoothed, smoothed_left = (past[:, 0] + future[:, 0]).chunk(2, -1)
        of_right, of_left = (past[:, 1] - future[:, 1]).chunk(2, -1)
        # The pull on each time, in units of 1/rate.
        first = (left.conj() * on_outputs(self.coupling, of_right)).real.sum((1, 2))
        second = (right.conj() * on_outputs(self.coupling.mH, of_left)).real.sum((1, 2))
        if self.order == 1:
            ties = self._ties(left, right)
            first, second = first + ties[0], second + ties[1]
        centred = self.left - self.left.mean()
        gradient = (
            first * self.rate,
            second * self.rate,
            (first + second) @ centred,
            mm(left.transpose(0, 1).flatten(1), smoothed.transpose(0, 1).flatten(1).mH),
        )
        return gradient, smoothed, smoothed_left

    def _ties(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """What takes back the slope -1 of e^-δ at equal times, where it has no derivative."""
        group = self.left.unique(return_inverse=True)[1]
        sums = [sum_rows(side, group, len(group))[group] for side in (right, left)]
        return (
            (left.conj() * on_outputs(self.coupling, sums[0])).real.sum((1, 2)),
            (right.conj() * on_outputs(self.coupling.mH, sums[1])).real.sum((1, 2)),
        )

    def draw(self, noise: Noise) -> Tensor:
        order, (n, d, _, _) = in_order(self.left), self.shape
        gaps = self.left[order].diff(prepend=self.left.new_full((1,), -torch.inf))
        white = noise(n, self.order, d)
        roots = semidefinite_root(self.innovations(self.steps(gaps)))
        values = self._filtered(gaps, mm(roots, white.flatten(2)))[:, -1]
        values = values[order.argsort()].unflatten(1, white.shape[2:])
        return on_outputs(semidefinite_root(self.coupling), values)


class Matern12Term(MarkovTerm):
    weights = (1.0,)


class Matern32Term(MarkovTerm):
    weights = (1.0, 1.0)


class Matern52Term(MarkovTerm):
    weights = (1.0, 1.0, 2 / 3)


@dataclass(frozen=True)
class ModulatedTerm(MarkovTerm):
    """The covariance of a(t) g(t), for a Markov process g and a known real amplitude a."""

    left_amplitude: Tensor
    right_amplitude: Tensor
    ranks = (1, 1, 0, 2, 1, 1)  # type: ignore[assignment]

    def dense(self) -> Tensor:
        sizes = self.left_amplitude[:, None] * self.right_amplitude
        return super().dense() * sizes[:, None, :, None]

    def entries(self, rows: Entries, columns: Entries) -> Tensor:
        sizes = self.left_amplitude[rows.points, None] * self.right_amplitude[columns.points]
        return super().entries(rows, columns) * sizes

    def diagonal(self) -> Tensor:
        return super().diagonal() * (self.left_amplitude * self.right_amplitude)[:, None]

    def transpose(self) -> Term:
        left, right, rate, coupling, first, second = self.tensors
        return type(self)(right, left, rate, coupling.mT, second, first)

    def select(self, rows: Tensor | slice, columns: Tensor | slice) -> Term:
        left, right, rate, coupling, first, second = self.tensors
        return type(self)(left[rows], right[columns], rate, coupling, first[rows], second[columns])

    def matmul(self, rhs: Tensor) -> Tensor:
        values = super().matmul(rhs * self.right_amplitude[:, None, None])
        return values * self.left_amplitude[:, None, None]

    def outer_gradient(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        near = left * self.left_amplitude[:, None, None]
        far = right * self.right_amplitude[:, None, None]
        gradient, of_far, of_near = self._outer_gradient(near, far)
        first = (left.conj() * on_outputs(self.coupling, of_far)).real.sum((1, 2))
        second = (right.conj() * on_outputs(self.coupling.mH, of_near)).real.sum((1, 2))
        return *gradient, first, second

    def draw(self, noise: Noise) -> Tensor:
        return super().draw(noise) * self.left_amplitude[:, None, None]


class Modulated12Term(ModulatedTerm, Matern12Term):
    pass


class Modulated32Term(ModulatedTerm, Matern32Term):
    pass


class Modulated52Term(ModulatedTerm, Matern52Term):
    pass


MARKOV_TERMS = {0.5: Matern12Term, 1.5: Matern32Term, 2.5: Matern52Term}
MODULATED_TERMS = {0.5: Modulated12Term, 1.5: Modulated32Term, 2.5: Modulated52Term}
