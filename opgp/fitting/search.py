"""Choosing a kernel when the caller gives none."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel

from ..kernels import Covariance, OperatorKernel, Separable
from ..kernels.categorical import with_categories
from ..models.exact import ExactModel
from ..solvers import Inducing, StateSpace
from .adequacy import run_inducing
from .optimise import Outcome
from .parameters import Parameters
from .training import Training

SEARCH_FLOPS = 4e9
"""Candidates are compared on a subset if a step on all the data costs much more than this."""

DENSE_FLOPS = 1e10
"""Two terms with separate couplings are tried if a step on all the data costs at most this."""

LONG = 1000
"""A series of more points is fitted with Matérn kernels alone."""

_SMOOTHNESS = {"Matérn-1/2": 0.5, "Matérn-3/2": 1.5, "Matérn-5/2": 2.5, "RBF": None}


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
    cost, name, rows = training.cost(parameters.model), type(kernel).__name__, None
    if isinstance(training.solver, Inducing):
        rows = training.subset(parameters, max(cost / 30, SEARCH_FLOPS))
    elif cost >= SEARCH_FLOPS:
        rows = training.subset(parameters, cost / 30)
    return _finish(training, {name: _Fitted(parameters, training.run(parameters, rows))}, rows)


def choose_kernel(training: Training, categorical: list[str | None]) -> ExactModel:
    """Four smoothnesses; then the roughest plus the best other, with one coupling or two.

    Each candidate starts where a similar one ended.
    """
    p, d = training.data.x.shape[1], training.data.d

    def base(name: str) -> Kernel:
        nu = _SMOOTHNESS[name]
        return RBFKernel(ard_num_dims=p) if nu is None else MaternKernel(nu, ard_num_dims=p)

    def term(kernel: Kernel) -> Separable:
        return Separable(
            with_categories(kernel, categorical), Covariance(d, complex=training.complex)
        )

    first = training.begin(term(base("Matérn-3/2")))
    chain = training.solver is None and p == 1 and len(training.data.layout.distinct) > LONG
    rows = training.subset(first, SEARCH_FLOPS / (3 if chain else 1))  # sums double the state
    fitted = {"Matérn-3/2": _Fitted(first, training.run(first, rows))}

    def attempt(name: str, kernel: OperatorKernel, *sources: str, stretch: float = 1.0) -> None:
        parameters = training.begin(kernel, scan=False)
        _warm_start(parameters.model, [fitted[s].parameters.model for s in sources], stretch)
        fitted[name] = _Fitted(parameters, training.run(parameters, rows))

    rough = "Matérn-1/2"
    attempt(rough, term(base(rough)), "Matérn-3/2", stretch=2.0)
    attempt("Matérn-5/2", term(base("Matérn-5/2")), "Matérn-3/2", stretch=0.7)
    # An RBF kernel has no state space, so on a long series it would cost far more than the others.
    if not (chain or isinstance(training.solver, StateSpace)):
        attempt("RBF", term(base("RBF")), "Matérn-5/2", stretch=0.6)
    smooth = max({"Matérn-5/2", "RBF"} & set(fitted), key=lambda name: (fitted[name].score, name))
    attempt(f"{rough} + {smooth}", term(ScaleKernel(base(rough)) + base(smooth)), rough, smooth)
    values = int(training.data.observed.sum())
    dense = (4 if training.complex else 1) * values**3
    affordable = min(dense, 1e4 * d**2 * values if chain else dense) <= DENSE_FLOPS
    *singles, summed = (candidate.outcome.evidence for candidate in fitted.values())
    promising = summed > max(singles) + 0.5 and d > 1 and values >= 5 * d**2
    if promising and affordable and training.solver is None:
        parameters = training.begin(term(base(rough)) + term(base(smooth)), scan=False)
        _split(parameters.model, fitted[f"{rough} + {smooth}"].parameters.model)
        name = f"{rough} + {smooth}, a coupling each"
        fitted[name] = _Fitted(parameters, training.run(parameters, rows))
    return _finish(training, fitted, rows)


@torch.no_grad()
def _warm_start(model: ExactModel, sources: list[ExactModel], stretch: float) -> None:
    """Gives each scalar kernel of `model` the lengthscales of one source, and its variance a share.

    A source that explained the data much worse than the other gets a small share.
    """
    evidence = torch.stack([source.log_prob() for source in sources])
    shares = (evidence / len(sources[0].data) * 10).softmax(0).clamp_min(1e-3).tolist()
    best = sources[int(evidence.argmax())]
    model.mean.load_state_dict(best.mean.state_dict())
    model.likelihood.load_state_dict(best.likelihood.state_dict())
    parts = list(model.kernel.modules())
    bases = [part for part in parts if isinstance(part, MaternKernel | RBFKernel)]
    for part, source in zip(bases, sources, strict=True):
        part.lengthscale = stretch * source.kernel.base_kernel.lengthscale
    couplings = [part for part in parts if isinstance(part, Covariance)]
    matrices = [share * s.kernel.coupling.matrix for share, s in zip(shares, sources, strict=True)]
    for coupling, matrix in zip(couplings, matrices[-len(couplings) :], strict=True):
        coupling.approximate(matrix)
    for part in parts:
        if isinstance(part, ScaleKernel):
            part.outputscale = (matrices[0].diagonal() / matrices[1].diagonal()).real.median()


@torch.no_grad()
def _split(model: ExactModel, summed: ExactModel) -> None:
    """Makes two terms with a coupling each equal to a sum that shares one."""
    model.mean.load_state_dict(summed.mean.state_dict())
    model.likelihood.load_state_dict(summed.likelihood.state_dict())
    scaled, plain = summed.kernel.base_kernel.kernels
    sources = (scaled.base_kernel, scaled.outputscale), (plain, 1.0)
    for term, (base, size) in zip(model.kernel.kernels, sources, strict=True):
        term.base_kernel.lengthscale = base.lengthscale
        term.coupling.approximate(size * summed.kernel.coupling.matrix)


def _finish(
    training: Training, fitted: dict[str, _Fitted], rows: torch.Tensor | None
) -> ExactModel:
    """The best candidate, trained on all rows."""
    name = max(fitted, key=lambda name: fitted[name].score)
    parameters, outcome = fitted[name]
    steps = sum(candidate.outcome.steps for candidate in fitted.values())
    if rows is None:
        outcome = outcome._replace(steps=0)
    elif isinstance(training.solver, Inducing):
        outcome = run_inducing(training, parameters, training.solver, rows)
    else:
        outcome = training.run(parameters, None)
    outcome = training.reweigh(parameters, outcome)
    steps += outcome.steps
    if parameters.hold_correlations:
        last = training.release(parameters)
        steps, outcome = (
            steps + last.steps,
            last._replace(converged=last.converged and outcome.converged),
        )
    parameters.require_support()
    trials = tuple(Trial(key, value.score, value.outcome.steps) for key, value in fitted.items())
    count = len(training.data if rows is None else rows)
    parameters.model.search = Search(trials, name, count, steps, outcome.converged)
    return parameters.model
