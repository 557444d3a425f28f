"""The candidates that are compared when the caller gives no kernel."""

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel

from ..kernels import Covariance, OperatorKernel, Separable
from ..solvers import StateSpace
from .candidate import Parts
from .search import SEARCH_FLOPS, Comparison, Fitted

DENSE_FLOPS = 1e10
"""Two terms with separate couplings are tried if a step on all the data costs at most this."""

LONG = 1000
"""A series of more points is fitted with Matérn kernels alone."""

_SMOOTHNESS = {"Matérn-1/2": 0.5, "Matérn-3/2": 1.5, "Matérn-5/2": 2.5, "RBF": None}


def choose_kernel(fitted: Comparison) -> None:
    """Four smoothnesses; then the roughest plus the best other, with one coupling or two.

    Each candidate starts where a similar one ended.
    """
    training = fitted.training
    p, d = training.data.x.shape[1], training.data.d

    def base(name: str) -> Kernel:
        nu = _SMOOTHNESS[name]
        return RBFKernel(ard_num_dims=p) if nu is None else MaternKernel(nu, ard_num_dims=p)

    def term(kernel: Kernel) -> Separable:
        return Separable(kernel, Covariance(d, complex=training.complex)).to(training.data.x)

    first = training.begin(term(base("Matérn-3/2")))
    chain = training.solver is None and p == 1 and len(training.data.layout.distinct) > LONG
    fitted.rows = training.subset(
        first, SEARCH_FLOPS / (3 if chain else 1)
    )  # sums double the state
    fitted.attempt("Matérn-3/2", first)

    def attempt(name: str, kernel: OperatorKernel, *sources: str, stretch: float = 1.0) -> None:
        candidate = training.begin(kernel, scan=False)
        _warm_start(candidate.parts, [fitted[s] for s in sources], stretch)
        fitted.attempt(name, candidate)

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
        candidate = training.begin(term(base(rough)) + term(base(smooth)), scan=False)
        _split(candidate.parts, fitted[f"{rough} + {smooth}"].parts)
        name = f"{rough} + {smooth}, a coupling each"
        fitted.attempt(name, candidate)


@torch.no_grad()
def _warm_start(model: Parts, fits: list[Fitted], stretch: float) -> None:
    """Gives each scalar kernel of `model` the lengthscales of one source, and its variance a share.

    A source that explained the data much worse than the other gets a small share.
    """
    sources = [fit.parts for fit in fits]
    evidence = torch.tensor(
        [fit.outcome.evidence for fit in fits], device="cpu", dtype=torch.float64
    )
    shares = (
        (evidence / len(fits[0].candidate.problem.data) * 10).softmax(0).clamp_min(1e-3).tolist()
    )
    best = sources[int(evidence.argmax())]
    model.start_as(best)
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
def _split(model: Parts, summed: Parts) -> None:
    """Makes two terms with a coupling each equal to a sum that shares one."""
    model.start_as(summed)
    scaled, plain = summed.kernel.base_kernel.kernels
    sources = (scaled.base_kernel, scaled.outputscale), (plain, 1.0)
    for term, (base, size) in zip(model.kernel.kernels, sources, strict=True):
        term.base_kernel.lengthscale = base.lengthscale
        term.coupling.approximate(size * summed.kernel.coupling.matrix)
