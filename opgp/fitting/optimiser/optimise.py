"""Maximising the marginal likelihood, by Newton steps that L-BFGS corrects."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ...solvers import NotConverged, NotPositiveDefinite
from .blocks import Array
from .objective import Curvature, Objective

_WINDOW = 3  # iterations over which progress is judged
_FAR = 0.35  # of its reach: after such a step, fresh information knows better than the steps before


class Peak(NamedTuple):
    """Where a search ended: at the coordinates `u` of `objective`, with that loss and curvature."""

    objective: Objective
    u: Array
    loss: float
    curvature: Curvature


class Outcome(NamedTuple):
    evidence: float  # the log marginal likelihood
    steps: int
    converged: bool
    peak: Peak | None = None

    def after(self, earlier: "Outcome") -> "Outcome":
        """With the steps of an earlier run counted too."""
        return self._replace(steps=earlier.steps + self.steps)


def optimise(
    objective: Objective, max_steps: int, on_step: Callable[[], object], rival: float = -np.inf
) -> Outcome:
    """Searches in rounds, each in coordinates about the point where the last one ended.

    It has converged when neither the last steps nor the next gain the parameters' `tolerance`.
    It gives up once it is clear that the log posterior will stay far below `rival`.
    """
    if not objective.blocks:
        with torch.no_grad():
            return Outcome(objective.candidate.log_prob().item(), 0, True)
    search, length = _Search(objective, max_steps, on_step, rival), 8
    with np.errstate(all="ignore"):
        while not (converged := search.run(length)) and search.steps < search.max_steps:
            length *= 2
    objective.density.forget()
    peak = Peak(objective, search.u, search.loss, search.curvature)
    return Outcome(search.evidence, search.steps, converged, peak)


class _Search:
    def __init__(
        self, objective: Objective, max_steps: int, on_step: Callable[[], object], rival: float
    ) -> None:
        self.objective, self.max_steps, self.on_step = objective, max_steps, on_step
        self.tolerance, self.steps, self.rival = objective.candidate.tolerance, 0, rival

    def _value(self, u: Array) -> float:
        self.steps += 1
        self.on_step()
        return self.objective.value(u)

    def run(self, length: int) -> bool:
        """At most `length` iterations. Returns whether it converged."""
        objective = self.objective
        self.u = objective.centre()
        self.loss, self.gradient = self._value(self.u), objective.gradient()
        self.evidence, follows = objective.evidence, objective.density.follows
        if not np.isfinite(self.loss + self.gradient.sum()):
            raise NotPositiveDefinite(
                "The density or its gradient is not finite; check the kernel."
            )
        pairs: deque[tuple[Array, Array]] = deque(maxlen=30)
        losses, converged = [self.loss], False
        for _ in range(length):
            self.curvature = objective.curvature()
            newton = objective.newton(self.curvature, self.gradient)
            direction = -_corrected(newton, pairs, self.gradient, rescale=not follows)
            expected = -self.gradient @ direction / 2
            flat = len(losses) > _WINDOW and losses[-1 - _WINDOW] - self.loss < self.tolerance
            if converged := expected < self.tolerance * (1 if follows or flat else 0.03):
                break
            pace = losses[max(-len(losses), -1 - _WINDOW)] - self.loss + expected
            if len(losses) > 2 and 3 * pace - self.loss < self.rival:
                self.max_steps = self.steps
                break
            before, slope = self.u, self.gradient
            if not (size := self._advance(direction)):
                converged = self.steps < self.max_steps and losses[0] - self.loss < self.tolerance
                break
            step, change = self.u - before, self.gradient - slope
            # Powell's damping keeps the curvature positive, and lengthens short steps.
            modelled, found = -size * slope @ step, change @ step
            if found < 0.2 * modelled:
                share = 0.8 * modelled / (modelled - found)
                change = share * change - (1 - share) * size * slope
            pairs.append((step, change))
            if follows and abs(step / objective.reach).max() > _FAR:
                pairs.clear()
            losses.append(self.loss)
        objective.place(self.u)
        # Curvature that was found far from here neither shows convergence nor serves an average.
        return converged and (follows or losses[0] - self.loss < max(3, 30 * self.tolerance))

    def _advance(self, direction: Array) -> float:
        """Goes along it as far as lowers the loss enough. Returns the fraction taken, or 0."""
        objective, slope = self.objective, self.gradient @ direction
        size = min(1, 2 / abs(direction / objective.reach).max())
        while self.steps < self.max_steps and -size * slope > 1e-3 * self.tolerance:
            try:
                loss = self._value(self.u + size * direction)
                if loss < self.loss + 1e-4 * size * slope:
                    gradient = objective.gradient()
                    if np.isfinite(gradient.sum()):
                        self.u, self.loss, self.gradient = self.u + size * direction, loss, gradient
                        self.evidence = objective.evidence
                        return size
            except (NotPositiveDefinite, NotConverged, np.linalg.LinAlgError):
                loss = np.inf
            best = -slope * size / (2 * (loss - self.loss - slope * size))  # of the parabola
            size *= min(best, 0.5) if best > 0.1 else 0.1
        return 0.0


def _corrected(
    newton: Callable[[Array], Array], pairs: deque[tuple[Array, Array]], v: Array, rescale: bool
) -> Array:
    """L-BFGS's two loops: `newton`, made to agree with these steps and changes of the gradient."""
    shares = []
    for step, change in reversed(pairs):
        shares.append(step @ v / (step @ change))
        v = v - shares[-1] * change
    v = newton(v)
    if rescale and pairs:
        step, change = pairs[-1]
        v *= step @ change / (change @ newton(change))
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        v += (share - change @ v / (step @ change)) * step
    return v
