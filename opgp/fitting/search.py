"""Choosing a kernel when the caller gives none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel

from ..kernels import Covariance, OperatorKernel, Separable
from ..models import ExactModel
from .optimise import Outcome
from .parameters import Parameters
from .training import Training

SEARCH_FLOPS = 4e9
"""Candidates are compared on a subset if a step on all the data costs much more than this."""

DENSE_FLOPS = 1e10
"""Two terms with separate couplings are tried if a step on all the data costs at most this."""


class Trial(NamedTuple):
    """A candidate's log evidence on the rows compared, less one for each parameter."""

    name: str
    score: float
    steps: int


@dataclass(frozen=True)
class Search:
    """What `fit` did."""

    trials: tuple[Trial, ...]
    chosen: str
    rows: int  # on which the candidates were compared
    steps: int  # densities with gradients, in all
    converged: bool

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


class _Fitted(NamedTuple):
    parameters: Parameters
    outcome: Outcome

    @property
    def score(self) -> float:
        return self.outcome.evidence - self.parameters.count


def train_given(training: Training, kernel: OperatorKernel) -> ExactModel:
    parameters = training.begin(kernel)
    rows = training.subset(parameters, training.cost(parameters.model) / 30)
    if training.cost(parameters.model) < SEARCH_FLOPS:
        rows = None
    name = type(kernel).__name__
    return _finish(training, {name: _Fitted(parameters, training.run(parameters, rows))}, rows)


def choose_kernel(training: Training) -> ExactModel:
    """Four smoothnesses, then a rough and a smooth kernel summed, with one coupling or two."""
    p, d = training.data.x.shape[1], training.data.d

    def term(base: Kernel) -> Separable:
        return Separable(base, Covariance(d, complex=training.complex))

    def matern(nu: float) -> Kernel:
        return MaternKernel(nu, ard_num_dims=p)

    first = training.begin(term(matern(1.5)))
    rows = training.subset(first, SEARCH_FLOPS)
    fitted = {"Matérn-3/2": _Fitted(first, training.run(first, rows))}

    def attempt(name: str, kernel: OperatorKernel, warm: Callable[[ExactModel], None]) -> None:
        parameters = training.begin(kernel, scan=False)
        with torch.no_grad():
            warm(parameters.model)
        fitted[name] = _Fitted(parameters, training.run(parameters, rows))

    def like(name: str, stretch: float) -> Callable[[ExactModel], None]:
        def warm(model: ExactModel) -> None:
            model.load_state_dict(fitted[name].parameters.model.state_dict())
            model.kernel.base_kernel.lengthscale *= stretch

        return warm

    attempt("Matérn-1/2", term(matern(0.5)), like("Matérn-3/2", 2.0))
    attempt("Matérn-5/2", term(matern(2.5)), like("Matérn-3/2", 0.7))
    attempt("RBF", term(RBFKernel(ard_num_dims=p)), like("Matérn-5/2", 0.6))

    rough, smooth = (fitted[name].parameters.model for name in ("Matérn-1/2", "Matérn-5/2"))

    def warm_sum(model: ExactModel) -> None:
        parts = [part for part in model.kernel.modules() if isinstance(part, MaternKernel)]
        for part, source in zip(parts, (rough, smooth), strict=True):
            part.lengthscale = source.kernel.base_kernel.lengthscale
        couplings = [part for part in model.kernel.modules() if isinstance(part, Covariance)]
        for coupling, source in zip(couplings, (rough, smooth), strict=False):
            coupling.approximate(source.kernel.coupling.matrix / 2)
        model.likelihood.load_state_dict(rough.likelihood.state_dict())

    attempt("Matérn-1/2 + 5/2", term(matern(0.5) + ScaleKernel(matern(2.5))), warm_sum)
    if (
        d > 1
        and 1.1 * (4 if training.complex else 1) * int(training.data.observed.sum()) ** 3
        < DENSE_FLOPS
        and training.solver is None
    ):
        attempt(
            "Matérn-1/2 + 5/2, a coupling each", term(matern(0.5)) + term(matern(2.5)), warm_sum
        )
    return _finish(training, fitted, rows)


def _finish(
    training: Training, fitted: dict[str, _Fitted], rows: torch.Tensor | None
) -> ExactModel:
    """The best candidate, trained on all rows."""
    name = max(fitted, key=lambda name: fitted[name].score)
    parameters, outcome = fitted[name]
    steps = sum(candidate.outcome.steps for candidate in fitted.values())
    if rows is not None:
        outcome = training.run(parameters, None)
        steps += outcome.steps
    trials = tuple(Trial(key, value.score, value.outcome.steps) for key, value in fitted.items())
    count = len(training.data if rows is None else rows)
    parameters.model.search = Search(trials, name, count, steps, outcome.converged)
    return parameters.model
