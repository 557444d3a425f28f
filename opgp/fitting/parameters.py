"""A model's trainable parameters, by kind, and the weak priors that `fit` puts on them.

The priors matter only when data are few, where they keep lengthscales finite, variances from
collapsing and covariances invertible. They are relative to the starting values, so free of units.
A module on which the caller registered a GPyTorch prior gets none of them.
"""

from dataclasses import dataclass

import gpytorch
import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.utils.transforms import inv_softplus
from torch import Tensor, nn

from .._utils.arrays import correlation
from ..kernels import Covariance
from ..linalg.matrices import cholesky, factor_logdet
from ..models.exact import ExactModel
from ..solvers.deferred import leaves_of

_SIZES = "lengthscale", "outputscale", "variance", "period_length"  # never negative


class OutsidePrior(ValueError):
    """A prior gives the parameters no density."""


@dataclass
class Positive:
    """A parameter that GPyTorch keeps above a bound through softplus."""

    raw: nn.Parameter
    centre: Tensor | None = None  # of the prior on its logarithm

    def log(self) -> Tensor:
        return nn.functional.softplus(self.raw).log()

    def raw_from(self, log: Tensor) -> Tensor:
        return inv_softplus(log.exp())

    def penalty(self) -> Tensor:
        """Student's t, both for the common shift of the logarithms and for how they differ."""
        assert self.centre is not None
        shift = self.log() - self.centre
        apart = (shift - shift.mean()) / 0.8
        scores = torch.cat([shift.mean()[None] / 2, apart.flatten()])
        return 2.5 * (scores.square() / 4).log1p().sum()


@dataclass(kw_only=True)
class Bounded(Positive):
    """A parameter with bounds that GPyTorch leaves to the optimiser, or that its prior sets.

    Its "logarithm" is that of the distance from the one bound, or of the odds between two.
    """

    constraint: Interval
    low: Tensor
    high: Tensor

    def __post_init__(self) -> None:
        """Moves a value that is not well inside the bounds there."""
        value = self.constraint.transform(self.raw.detach())
        finite = self.low.where(self.low.isfinite(), self.high)
        margin = (0.1 * finite.abs().maximum(value.abs())).minimum(0.1 * (self.high - self.low))
        margin = margin.where(margin > 0, 0.1 * (self.high - self.low).clamp_max(1))
        value = value.where(value > self.low, self.low + margin)
        value = value.where(value < self.high, self.high - margin)
        self.raw.data.copy_(self.constraint.inverse_transform(value))

    def log(self) -> Tensor:
        value = self.constraint.transform(self.raw)
        above, below = value - self.low, self.high - value
        return (above.where(self.low.isfinite(), 1) / below.where(self.high.isfinite(), 1)).log()

    def raw_from(self, log: Tensor) -> Tensor:
        low, high = (bound.nan_to_num(posinf=0, neginf=0) for bound in (self.low, self.high))
        least = 64 * torch.finfo(log.dtype).eps
        between = low + (high - low) * log.sigmoid().clamp(least, 1 - least)
        value = torch.where(
            self.low.isfinite(),
            between.where(self.high.isfinite(), low + log.exp() + least * low.abs()),
            high - (-log).exp() - least * high.abs(),
        )
        return self.constraint.inverse_transform(value)


@torch.enable_grad()
def _bounded(module: nn.Module, name: str, raw: nn.Parameter) -> Bounded | None:
    """None if the parameter's own transform keeps it wherever it may be."""
    if not isinstance(module, gpytorch.Module):
        return None
    constraint = module.constraint_for_parameter_name(name)
    constraint = constraint or Interval(-1, 1, transform=None, inv_transform=None)
    own = constraint.lower_bound.to(raw), constraint.upper_bound.to(raw)
    if module.constraint_for_parameter_name(name) is None:
        own = own[0] - torch.inf, own[1] + torch.inf
    (low, high), value = own, constraint.transform(raw)
    if not constraint.enforced and name.endswith(_SIZES):
        low = low.clamp_min(0)
    for _, owner, prior, closure, _ in module.named_priors():
        if owner is module and _is_prior_of(closure(owner), raw, value):
            support = getattr(prior.support, "base_constraint", prior.support)
            low = low.maximum(torch.as_tensor(getattr(support, "lower_bound", -torch.inf)).to(raw))
            high = high.minimum(torch.as_tensor(getattr(support, "upper_bound", torch.inf)).to(raw))
    if (low >= high).any():
        raise ValueError(f"The prior and the constraint of {name} leave it no value.")
    kept = constraint.enforced and (low == own[0]).all() and (high == own[1]).all()
    if kept or not (low.isfinite() | high.isfinite()).all():
        return None
    return Bounded(raw, constraint=constraint, low=low, high=high)


def _is_prior_of(argument: Tensor, raw: Tensor, value: Tensor) -> bool:
    """Whether a prior's argument is this parameter's value, and not another that equals it."""
    return torch.equal(argument, value) and any(leaf is raw for leaf in leaves_of([argument]))


@dataclass
class LearnedCovariance:
    module: Covariance
    is_noise: bool
    centre: Tensor | None = None  # of the prior on its variances
    anchor: Tensor | None = None  # the variances it is shrunk towards; by default its own

    @property
    def count(self) -> int:
        d, rank = self.module.d, self.module.rank
        if self.module.diagonal:
            return d
        return rank * (2 * d - rank) if self.module.complex else rank * (2 * d - rank + 1) // 2

    def shrinkage(self, rows: float) -> float:
        """The prior acts like this many more rows of uncorrelated outputs: d of them if d >= n."""
        return self.module.d * min(self.module.d / rows, 1.0) ** 2

    def penalty(self, rows: float) -> Tensor:
        assert self.centre is not None
        matrix, d = self.module.matrix, self.module.d
        variances = matrix.diagonal().real
        relative = variances / self.centre
        full_rank = self.module.rank == d
        log = relative.log() if full_rank else relative.mean().log()
        # The maximum understates a variance, as a sum of squares over n does. The part linear in
        # the logarithm gives back a few degrees of freedom: three to noise, two to signal.
        if self.is_noise:
            penalty = 1.5 * (relative / 10 - log).sum()
        else:
            penalty = ((log / 1.5).square() / 2 - log).sum()
        if not full_rank:
            return penalty
        factor = cholesky(correlation(matrix))
        inflation = torch.cholesky_inverse(factor).diagonal().real
        share = (variances if self.anchor is None else self.anchor) / variances
        divergence = factor_logdet(factor) + (share * inflation - share.log() - 1).sum()
        penalty = penalty + self.shrinkage(rows) / 2 * divergence
        if self.is_noise:  # as if the data were rounded, which keeps the system well conditioned
            floor = 1e-8 if variances.dtype == torch.float64 else 1e-3
            penalty = penalty + rows / 2 * floor * (inflation / relative).sum()
        return penalty


class Parameters:
    """Made when a model has just been started: the priors are centred on those values.

    Attributes:
        variances: of the outputs.
        rows: how many values an output has, on average.
        hold_correlations: whether only the variances of each covariance may move.
    """

    def __init__(self, model: ExactModel, variances: Tensor, rows: float) -> None:
        self.model, self.variances, self.rows = model, variances, rows
        self.hold_correlations = False
        self.positives: list[Positive] = []
        self.couplings: list[LearnedCovariance] = []
        self.free: list[nn.Parameter] = []
        noises = {*model.likelihood.modules(), *model.noise_modules}
        for module in model.modules():
            default = isinstance(module, gpytorch.Module) and not module._priors
            for name, raw in module.named_parameters(recurse=False):
                if not raw.requires_grad:
                    continue
                if isinstance(module, Covariance):
                    centre = module.matrix.detach().diagonal().real.clamp_min(1e-300)
                    self.couplings.append(
                        LearnedCovariance(module, module in noises, centre if default else None)
                    )
                elif (bounded := _bounded(module, name, raw)) is not None:
                    bounded.centre = bounded.log().detach() if default else None
                    self.positives.append(bounded)
                elif _is_softplus(module, name):
                    centre = Positive(raw).log().detach()
                    self.positives.append(Positive(raw, centre if default else None))
                else:
                    self.free.append(raw)

    @property
    def raw(self) -> list[nn.Parameter]:
        couplings = (coupling.module.raw_factor for coupling in self.couplings)
        return [*(positive.raw for positive in self.positives), *couplings, *self.free]

    @property
    def count(self) -> int:
        """The number of degrees of freedom."""
        plain = [*(positive.raw for positive in self.positives), *self.free]
        return sum(raw.numel() for raw in plain) + sum(c.count for c in self.couplings)

    def crowded(self) -> list[LearnedCovariance]:
        """The covariances that have more than one output for every three rows."""
        full = [c for c in self.couplings if c.centre is not None and not c.module.diagonal]
        return [c for c in full if c.module.rank == c.module.d > max(1, self.rows / 3)]

    def log_prior(self) -> Tensor:
        total = self.variances.new_zeros(())
        for name, module, prior, closure, _ in self.model.named_priors():
            if not prior.support.check(value := closure(module)).all():
                raise OutsidePrior(f"The values that {name} is a prior of lie outside its support.")
            total = total + prior.log_prob(value).sum()
        total = total - sum(p.penalty() for p in self.positives if p.centre is not None)
        return total - sum(c.penalty(self.rows) for c in self.couplings if c.centre is not None)


def _is_softplus(module: nn.Module, name: str) -> bool:
    if not isinstance(module, gpytorch.Module):
        return False
    constraint = module.constraint_for_parameter_name(name)
    return isinstance(constraint, GreaterThan) and isinstance(constraint._transform, nn.Softplus)
