"""Comparing candidates, and the record of it."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..kernels import Bump, OperatorKernel, VaryingNoise
from ..models.average import Average, Parts
from ..solvers import Inducing, NotConverged
from ..solvers.choice import as_solver
from .adequacy import run_inducing
from .averaging import average_of
from .optimiser.candidate import Candidate
from .optimiser.optimise import Outcome
from .residuals import Residuals
from .training import Training

SEARCH_FLOPS = 4e9
"""Candidates are compared on a subset if a step on all the data costs much more than this."""


_SELECTED = 4.0  # nats that a bump or varying noise pays, as the same data chose its place
_HOPELESS = 6.0  # nats below the best candidate


class ConvergenceWarning(UserWarning):
    """`fit` stopped at `max_steps`. Predictions are exact for hyperparameters that may be poor."""


class Trial(NamedTuple):
    """One candidate kernel.

    Attributes:
        name: describes the kernel.
        score: its log evidence on the rows compared, with its parameters integrated out.
        steps: the densities with gradients that it took.
    """

    name: str
    score: float
    steps: int


@dataclass(frozen=True)
class Search:
    """What `fit` did. Printing it gives a table of the candidates.

    Attributes:
        trials: the candidates, in the order in which they were tried.
        chosen: the name of the one that was kept.
        rows: the number of rows on which they were compared.
        steps: the densities with gradients, in all.
        converged: whether the chosen one converged within `max_steps`.
        held_out: the number of rows by which a network was stopped, or 0 if none was.
        network_share: its weight in predictions. A kernel without a network has the rest.
    """

    trials: tuple[Trial, ...]
    chosen: str
    rows: int  # on which the candidates were compared
    steps: int  # densities with gradients, in all
    converged: bool
    held_out: int = 0
    network_share: float = 1.0

    def warn(self) -> None:
        """Gives a `ConvergenceWarning` if the fit did not converge."""
        if not self.converged:
            warnings.warn(
                f"fit did not converge in {self.steps} steps; raise max_steps, or continue with "
                "fit(x, y, kernel=model.kernel).",
                ConvergenceWarning,
                stacklevel=5,
            )

    def __str__(self) -> str:
        lines = [
            f"Fit {'converged' if self.converged else 'DID NOT CONVERGE'} in {self.steps} steps."
        ]
        if self.held_out:
            lines.append(
                f"The network was stopped where it best predicted {self.held_out} held-out rows."
            )
        if self.network_share < 1:
            lines.append(f"A kernel without it has {1 - self.network_share:.0%} of the weight.")
        if len(self.trials) > 1:
            best = max(trial.score for trial in self.trials)
            lines.append(f"Log evidence on {self.rows} rows, against the best:")
            lines += [f"  {t.score - best:>9.1f}  {t.name}" for t in self.trials]
        return "\n".join(lines)


@dataclass
class Fitted:
    candidate: Candidate
    outcome: Outcome
    residuals: Residuals | None = None

    @property
    def parts(self) -> Parts:
        return self.candidate.parts

    @property
    def varies(self) -> bool:
        return isinstance(self.parts.noise, VaryingNoise)

    @cached_property
    def score(self) -> float:
        """The log evidence, with the parameters integrated out by Laplace's method."""
        if (peak := self.outcome.peak) is None:
            return self.outcome.evidence
        chosen = _SELECTED * sum(isinstance(m, Bump | VaryingNoise) for m in self.parts.modules())
        return float(-peak.loss - peak.objective.laplace(peak.curvature)[0] - chosen)


class Comparison(dict[str, Fitted]):
    """Candidates by name, all trained on the same `rows` of the data, or on all if that is None.

    A search is a function that `attempt`s some, each perhaps started where earlier ones ended.
    """

    rows: Tensor | None = None

    def __init__(self, training: Training) -> None:
        self.training = training

    @property
    def best(self) -> str:
        return max(self, key=lambda name: self[name].score)

    @property
    def steady(self) -> "Comparison":
        """Its candidates with constant noise, as a comparison in which later ones have that too."""
        result = Comparison(replace(self.training, variation=None))
        result.update({name: fitted for name, fitted in self.items() if not fitted.varies})
        result.rows = self.rows
        return result

    def merge(self, other: "Comparison") -> None:
        """Takes its candidates too. Of two with one name, the better stays."""
        for name, fitted in other.items():
            self[name] = max(self.get(name, fitted), fitted, key=lambda each: each.score)

    def attempt(self, name: str, candidate: Candidate) -> Fitted:
        """Trains it, for as long as it may come near the best so far."""
        rival = -np.inf
        if self and (peak := self.leader.outcome.peak):
            simpler = candidate.count < self.leader.candidate.count  # it may narrow its prior less
            rival = (self.leader.score if simpler else -peak.loss) - _HOPELESS
        try:
            outcome = self.training.run(candidate, self.rows, rival)
        except NotConverged:  # sites may not settle under a model that is far from the data
            if not self or self.training.likelihoods is None:
                raise
            outcome = Outcome(-np.inf, 0, False)
        self[name] = Fitted(candidate, outcome)
        return self[name]

    @property
    def leader(self) -> Fitted:
        return self[self.best]

    def finish(self) -> tuple[Parts, Search]:
        """The best candidate, trained on all rows."""
        name, scores = self.best, {key: fitted.score for key, fitted in self.items()}
        training, rows = self.training, self.rows
        candidate, outcome = self[name].candidate, self[name].outcome
        if rows is None and (outcome.converged or outcome.steps >= training.max_steps):
            outcome = outcome._replace(steps=0)
        elif rows is not None and isinstance(training.solver, Inducing):
            outcome = run_inducing(training, candidate, training.solver, rows)
        else:  # it has seen a subset, or was given up too soon
            outcome = training.run(candidate, None)
        outcome = training.reweigh(candidate, outcome)
        if candidate.crowded():
            last = training.release(candidate).after(outcome)
            outcome = last._replace(converged=last.converged and outcome.converged)
        candidate.require_support()
        trials = tuple(Trial(key, scores[key], value.outcome.steps) for key, value in self.items())
        trials = tuple(trial for trial in trials if trial.score > -np.inf)
        self[name].outcome = outcome
        steps = outcome.steps + sum(trial.steps for trial in trials)
        count = len(training.data if rows is None else rows)
        return candidate.parts, Search(trials, name, count, steps, outcome.converged)

    def average(self) -> Average | None:
        """After `finish`, the plausible candidates at plausible parameters; or None if that is the
        best one alone. Candidates that saw only a subset, or other levels, take no part."""
        training = self.training
        if not as_solver(training.solver).exact:
            return None
        alike = self.rows is None and training.unlogged is None
        rivals = [
            f for f in self.values() if f is self.leader or (alike and not f.candidate.crowded())
        ]
        # The error of Laplace's method grows with the parameters, and the scores count for less.
        doubt = max(1.0, self.leader.candidate.count**0.5 / 3)
        weights = np.exp([(fitted.score - self.leader.score) / doubt for fitted in rivals])
        return average_of([(f.candidate, f.outcome) for f in rivals], weights / weights.sum())


def only(kernel: OperatorKernel, found: Comparison) -> None:
    """The search for a kernel that was given. A large problem starts on a subset."""
    training = found.training
    candidate = training.begin(kernel)
    if isinstance(training.solver, Inducing):
        found.rows = training.subset(candidate, max(candidate.cost / 30, SEARCH_FLOPS))
    elif (cost := candidate.cost) >= SEARCH_FLOPS:
        found.rows = training.subset(candidate, cost / 30)
    found.attempt(type(kernel).__name__, candidate)
