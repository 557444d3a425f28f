"""A model's trainable parameters, by kind, and the weak priors that `fit` puts on them.

The priors matter only when data are few, where they keep lengthscales finite, noise above zero
and covariances invertible. They are relative to the data's own scales, so free of units. A module
on which the caller registered a GPyTorch prior gets none of them.
"""

from dataclasses import dataclass

import gpytorch
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.utils.transforms import inv_softplus
from torch import Tensor, nn

from ..arrays import correlation
from ..kernels import Covariance
from ..models import ExactModel
from ..solvers.linalg import cholesky, factor_logdet


@dataclass
class Positive:
    """A parameter that GPyTorch keeps above a bound through softplus."""

    raw: nn.Parameter
    name: str
    centre: Tensor | None  # of the prior on its logarithm

    def log(self) -> Tensor:
        return nn.functional.softplus(self.raw).log()

    @staticmethod
    def raw_from(log: Tensor) -> Tensor:
        return inv_softplus(log.exp())


@dataclass
class Coupling:
    module: Covariance
    is_noise: bool
    variances: Tensor | None  # the centre of the prior


class Parameters:
    """Made when a model has just been started: the priors are centred on those values."""

    def __init__(self, model: ExactModel, variances: Tensor, rows: float) -> None:
        self.model, self.rows, self.variances = model, rows, variances
        self.positives: list[Positive] = []
        self.couplings: list[Coupling] = []
        self.free: list[nn.Parameter] = []
        noises = {*model.likelihood.modules(), *model.noise_modules}
        for module in model.modules():
            is_ours = isinstance(module, gpytorch.Module)
            default = is_ours and not module._priors
            for name, raw in module.named_parameters(recurse=False):
                if not raw.requires_grad:
                    continue
                constraint = module.constraint_for_parameter_name(name) if is_ours else None
                if isinstance(module, Covariance):
                    centre = module.matrix.detach().diagonal().real.clamp_min(1e-300)
                    self.couplings.append(
                        Coupling(module, module in noises, centre if default else None)
                    )
                elif (
                    isinstance(constraint, GreaterThan)
                    and constraint._transform is nn.functional.softplus
                    or isinstance(getattr(constraint, "_transform", None), nn.Softplus)
                ):
                    self.positives.append(Positive(raw, name, None))
                    self.positives[-1].centre = (
                        self.positives[-1].log().detach() if default else None
                    )
                else:
                    self.free.append(raw)

    @property
    def raw(self) -> list[nn.Parameter]:
        couplings = (coupling.module.raw_factor for coupling in self.couplings)
        return [*(positive.raw for positive in self.positives), *couplings, *self.free]

    @property
    def count(self) -> int:
        """The number of degrees of freedom."""
        count = sum(p.raw.numel() for p in self.positives) + sum(raw.numel() for raw in self.free)
        for coupling in self.couplings:
            d, rank = coupling.module.d, coupling.module.rank
            if coupling.module.diagonal:
                count += d
            else:
                count += (
                    2 * d * rank - rank**2
                    if coupling.module.complex
                    else d * rank - rank * (rank - 1) // 2
                )
        return count

    def log_prior(self) -> Tensor:
        total = self.variances.new_zeros(())
        for _, module, prior, closure, _ in self.model.named_priors():
            total = total + prior.log_prob(closure(module)).sum()
        for positive in self.positives:
            if positive.centre is not None:
                total = total - (positive.log() - positive.centre).square().sum() / (2 * 2.0**2)
        for coupling in self.couplings:
            if coupling.variances is not None:
                total = total - self._penalty(
                    coupling.module, coupling.variances, coupling.is_noise
                )
        return total

    def _penalty(self, module: Covariance, centre: Tensor, is_noise: bool) -> Tensor:
        matrix, d = module.matrix, module.d
        relative = matrix.diagonal().real / centre
        if module.rank < d:
            return relative.mean().log().square() / (2 * 2.0**2)
        penalty = relative.log().square().sum() / (2 * (3.0 if is_noise else 2.0) ** 2)
        factor = cholesky(correlation(matrix))
        inflation = torch.cholesky_inverse(factor).diagonal().real
        # As if `weight` more rows had shown uncorrelated outputs: d of them when d >= n.
        weight = d * min(d / self.rows, 1.0) ** 2
        penalty = penalty + weight / 2 * (factor_logdet(factor) + inflation.sum() - d)
        if is_noise:  # as if the data were rounded, which keeps the system well conditioned
            floor = 1e-8 if matrix.real.dtype == torch.float64 else 1e-3
            penalty = penalty + self.rows / 2 * floor * (inflation / relative).sum()
        return penalty
