"""A model's trainable parameters, by kind, and the weak priors that `fit` puts on them.

The priors matter only when data are few, where they keep lengthscales finite, variances from
collapsing and covariances invertible. They are relative to the starting values, so free of units.
A module on which the caller registered a GPyTorch prior gets none of them.
"""

from dataclasses import dataclass

import gpytorch
import torch
from gpytorch.constraints import GreaterThan
from torch import Tensor, nn

from .._utils.arrays import correlation
from ..kernels import Covariance
from ..linalg.matrices import cholesky, factor_logdet
from ..models.exact import ExactModel
from .bounds import Positive, bounded, walled_log_prob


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
        logdet, inflation = variances.new_zeros(()), torch.ones_like(variances)
        if not (self.module.diagonal or d == 1):
            factor = cholesky(correlation(matrix))
            logdet, inflation = (
                factor_logdet(factor),
                torch.cholesky_inverse(factor).diagonal().real,
            )
        share = (variances if self.anchor is None else self.anchor) / variances
        divergence = logdet + (share * inflation - share.log() - 1).sum()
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
        self._kept: set[str] = set()  # priors whose support the coordinates keep to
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
                elif (kept := bounded(model, module, name)) is not None:
                    kept.centre = kept.log().detach() if default and not kept.priors else None
                    self.positives.append(kept)
                    self._kept.update(kept.priors)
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

    @property
    def tolerance(self) -> float:
        """A gain that is far inside the parameters' own uncertainty: 0.01 nats for each square
        root of a parameter, or 5e-5 nats for each value."""
        return max(0.01 * self.count**0.5, 5e-5 * int(self.model.data.observed.sum()))

    def crowded(self) -> list[LearnedCovariance]:
        """The covariances that have more than one output for every three rows."""
        full = [c for c in self.couplings if c.centre is not None and not c.module.diagonal]
        return [c for c in full if c.module.rank == c.module.d > max(1, self.rows / 3)]

    @torch.no_grad()
    def require_support(self) -> None:
        for name, module, prior, closure, _ in self.model.named_priors():
            if not prior.support.check(closure(module)).all():
                raise ValueError(f"fit found no parameters within the support of the prior {name}.")

    def log_prior(self) -> Tensor:
        total = self.variances.new_zeros(())
        for name, module, prior, closure, _ in self.model.named_priors():
            if name in self._kept:
                total = total + prior.log_prob(closure(module)).sum()
            else:
                total = total + walled_log_prob(prior, closure(module), 100 * max(self.rows, 50))
        total = total - sum(p.penalty() for p in self.positives if p.centre is not None)
        return total - sum(c.penalty(self.rows) for c in self.couplings if c.centre is not None)


def _is_softplus(module: nn.Module, name: str) -> bool:
    if not isinstance(module, gpytorch.Module):
        return False
    constraint = module.constraint_for_parameter_name(name)
    return isinstance(constraint, GreaterThan) and isinstance(constraint._transform, nn.Softplus)
