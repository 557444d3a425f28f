"""Comparing candidates, and the record of it."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..kernels import OperatorKernel
from ..solvers import Inducing
from .adequacy import run_inducing
from .candidate import Candidate, Parts
from .optimise import Outcome
from .subsets import FEW
from .training import Training

SEARCH_FLOPS = 4e9
"""Candidates are compared on a subset if a step on all the data costs much more than this."""


class ConvergenceWarning(UserWarning):
    """`fit` stopped at `max_steps`. Predictions are exact for hyperparameters that may be poor."""


class Trial(NamedTuple):
    """One candidate kernel.

    Attributes:
        name: describes the kernel.
        score: its log evidence on the rows compared, less one for each parameter.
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
    """

    trials: tuple[Trial, ...]
    chosen: str
    rows: int  # on which the candidates were compared
    steps: int  # densities with gradients, in all
    converged: bool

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
        if len(self.trials) > 1:
            best = max(trial.score for trial in self.trials)
            lines.append(
                f"Log evidence less parameter count on {self.rows} rows, against the best:"
            )
            lines += [f"  {t.score - best:>9.1f}  {t.name}" for t in self.trials]
        return "\n".join(lines)


class Fitted(NamedTuple):
    candidate: Candidate
    outcome: Outcome

    @property
    def parts(self) -> Parts:
        return self.candidate.parts

    @property
    def score(self) -> float:
        return self.outcome.evidence - self.candidate.count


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

    def attempt(self, name: str, candidate: Candidate) -> Fitted:
        self[name] = Fitted(candidate, self.training.run(candidate, self.rows))
        return self[name]

    def finish(self) -> tuple[Parts, Search]:
        """The best candidate, trained on all rows."""
        training, rows, name = self.training, self.rows, self.best
        candidate, outcome = self[name]
        if rows is None:
            outcome = outcome._replace(steps=0)
        elif isinstance(training.solver, Inducing):
            outcome = run_inducing(training, candidate, training.solver, rows)
        else:
            outcome = training.run(candidate, None)
        outcome = training.reweigh(candidate, outcome)
        if candidate.crowded():
            last = training.release(candidate).after(outcome)
            outcome = last._replace(converged=last.converged and outcome.converged)
        candidate.require_support()
        trials = tuple(Trial(key, value.score, value.outcome.steps) for key, value in self.items())
        steps = outcome.steps + sum(trial.steps for trial in trials)
        count = len(training.data if rows is None else rows)
        return candidate.parts, Search(trials, name, count, steps, outcome.converged)


def only(kernel: OperatorKernel, found: Comparison) -> None:
    """The search for a kernel that was given. A large problem starts on a subset."""
    training = found.training
    candidate = training.begin(kernel)
    if isinstance(training.solver, Inducing):
        found.rows = training.subset(candidate, max(training.cost(candidate) / 30, SEARCH_FLOPS))
    elif len(training.data) > FEW and (cost := training.cost(candidate)) >= SEARCH_FLOPS:
        found.rows = training.subset(candidate, cost / 30)
    found.attempt(type(kernel).__name__, candidate)
