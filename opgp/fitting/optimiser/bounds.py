"""Parameters that must stay within bounds, and the logarithms in which they are searched."""

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor, nn

from ...solvers.deferred import leaves_of
from .blocks import Array, Positive, host

_SIZES = "lengthscale", "outputscale", "variance", "period_length"  # never negative
_MARGIN = 0.02  # of a support's width, within which its wall is felt


class Bounded(Positive):
    """A parameter with bounds that GPyTorch leaves to the optimiser, or that its prior sets.

    Its "logarithm" is that of the distance from the one bound, or of the odds between two.

    Attributes:
        priors: the names of those whose support it keeps to.
    """

    def __init__(
        self,
        raw: Tensor,
        constraint: Interval,
        low: Tensor,
        high: Tensor,
        priors: list[str],
        width: float | None,
    ) -> None:
        """Moves a value that is not well inside the bounds there."""
        self.constraint, self.low, self.high, self.priors = constraint, low, high, priors
        value, finite = constraint.transform(raw.detach()), low.where(low.isfinite(), high)
        margin = (0.1 * finite.abs().maximum(value.abs())).minimum(0.1 * (high - low))
        margin = margin.where(margin > 0, 0.1 * (high - low).clamp_max(1))
        value = value.where(value > low, low + margin)
        raw.data.copy_(constraint.inverse_transform(value.where(value < high, high - margin)))
        super().__init__(raw, width=None if priors else width)

    def centre(self) -> None:
        value = self.constraint.transform(self.raw.detach())
        above, below = value - self.low, self.high - value
        odds = above.where(self.low.isfinite(), 1) / below.where(self.high.isfinite(), 1)
        self.origin = host(odds.log()).ravel()
        self.reach, self.common = np.ones(self.count), np.ones(self.count, bool)

    @torch.enable_grad()
    def _raw(self) -> tuple[Tensor, Tensor]:
        """The raw value, and the logarithm of which it is a function."""
        log = torch.from_numpy(self.log).view(self.raw.shape).to(self.raw).requires_grad_()
        low, high = (bound.nan_to_num(posinf=0, neginf=0) for bound in (self.low, self.high))
        least = 64 * torch.finfo(log.dtype).eps
        between = low + (high - low) * log.sigmoid().clamp(least, 1 - least)
        value = torch.where(
            self.low.isfinite(),
            between.where(self.high.isfinite(), low + log.exp() + least * low.abs()),
            high - (-log).exp() - least * high.abs(),
        )
        return self.constraint.inverse_transform(value), log

    def write(self) -> None:
        self.raw.data.copy_(self._raw()[0].detach())

    def from_raw(self, gradient: Tensor) -> Array:
        return host(torch.autograd.grad(*self._raw(), gradient)[0]).ravel()


def support_of(prior: Prior, like: Tensor) -> tuple[Tensor, Tensor]:
    """Its lower and upper bounds, which may be infinite."""
    support = getattr(prior.support, "base_constraint", prior.support)
    low, high = (
        torch.as_tensor(getattr(support, name, default), dtype=like.dtype).to(like.device)
        for name, default in (("lower_bound", -torch.inf), ("upper_bound", torch.inf))
    )
    return low, high


@torch.enable_grad()
def bounded(
    model: gpytorch.Module, module: nn.Module, name: str, *, width: float | None
) -> Bounded | None:
    """The parameter `name` of `module`, or None if its own transform keeps it where it may be."""
    if not isinstance(module, gpytorch.Module):
        return None
    raw, constraint = getattr(module, name), module.constraint_for_parameter_name(name)
    if constraint is None:
        constraint = Interval(-1, 1, transform=None, inv_transform=None)  # the identity
        own = raw.new_tensor(-torch.inf), raw.new_tensor(torch.inf)
    else:
        own = constraint.lower_bound.to(raw), constraint.upper_bound.to(raw)
    (low, high), value = own, constraint.transform(raw)
    priors: list[str] = []
    if name.removeprefix("raw_") in _SIZES and hasattr(module, f"{name}_constraint"):
        low = low.clamp_min(0)
    for key, owner, law, closure, _ in model.named_priors():
        if _is_prior_of(closure(owner), raw, value):
            below, above = support_of(law, raw)
            low, high, priors = low.maximum(below), high.minimum(above), [*priors, key]
    if (low >= high).any():
        raise ValueError(f"The prior and the constraint of {name} leave it no value.")
    kept = constraint.enforced and (low == own[0]).all() and (high == own[1]).all()
    if kept or not (low.isfinite() | high.isfinite()).all():
        return None
    return Bounded(raw, constraint, low, high, priors, width)


def walled_log_prob(prior: Prior, value: Tensor, stiffness: float) -> Tensor:
    """The log density of a function of the parameters, with a steep slope in place of each wall.

    The search can then start outside the support, and slide along its edge. A bound at zero is left
    alone: it belongs to a quantity that is positive anyway.
    """
    low, high = support_of(prior, value)
    size = low.nan_to_num(neginf=0).abs().maximum(high.nan_to_num(posinf=0).abs())
    width = (high - low).where((high - low).isfinite(), size)
    if not width.any():
        return prior.log_prob(value).sum()
    inside = value.clamp(low + _MARGIN * width * (low != 0), high - _MARGIN * width)
    beyond = ((value - inside).abs() / width.where(width > 0, 1)).log1p()
    return prior.log_prob(inside).sum() - stiffness * beyond.square().sum()


def _is_prior_of(argument: Tensor, raw: Tensor, value: Tensor) -> bool:
    """Whether a prior's argument is this parameter's value, and not another that equals it."""
    return torch.equal(argument, value) and any(leaf is raw for leaf in leaves_of([argument]))
