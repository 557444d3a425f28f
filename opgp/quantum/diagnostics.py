"""How far a fit can be trusted, and what to measure next."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .readings import probabilities


@dataclass(frozen=True)
class Diagnostics:
    """What `StateModel.diagnose` returns. Printing it gives a summary.

    Attributes:
        level: the probability of the intervals.
        coverage: the share of measured values inside their interval, each predicted from the other
            points. Values are taken along the axes of a point's errors.
        overdispersion: the scatter of the data about the fit, as a multiple of the shot noise or
            the stated errors. Near 1 if those explain it.
        unmeasured: the Pauli strings, qubit 0 first, that were never measured in full. Predictions
            of them come from the prior.
        blind: a basis of the operators about which the data say nothing, (k, D, D).

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels, quantum
        >>> data = quantum.Measurements.from_states([0.0, 1.0], [[1, 0], [0.6, 0.8]], errors=0.1)
        >>> fixed = kernels.Separable(RBFKernel(), torch.eye(3)).requires_grad_(False)
        >>> model = quantum.fit_states(data, kernel=fixed, excess_noise=False)
        >>> model.diagnose().unmeasured
        []
    """

    level: float
    coverage: float
    overdispersion: float
    unmeasured: list[str]
    blind: Tensor

    def __str__(self) -> str:
        names = ", ".join(self.unmeasured[:12]) + ", ..." * (len(self.unmeasured) > 12)
        return (
            f"Held-out coverage of {self.level:.0%} intervals: {self.coverage:.1%}\n"
            f"Scatter over shot noise: {self.overdispersion:.2f}\n"
            f"Directions never measured: {len(self.blind)}{f' ({names})' if names else ''}"
        )


class Suggestion(NamedTuple):
    """The point and setting that would tell most about the state.

    `StateModel.suggest` returns it.

    Attributes:
        s: the best point: a float, or a tensor (p,) if there are several columns.
        setting: the best of the candidate settings, as it was given.
        gain: the expected information, in nats.
        gains: that of every candidate, (points, settings).

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels, quantum
        >>> data = quantum.Measurements.from_states([0.0, 1.0], [[1, 0], [0.6, 0.8]], errors=0.1)
        >>> fixed = kernels.Separable(RBFKernel(), torch.eye(3)).requires_grad_(False)
        >>> model = quantum.fit_states(data, kernel=fixed, excess_noise=False)
        >>> best = model.suggest([0.5, 5.0])
        >>> best.s, best.gains.shape
        (5.0, torch.Size([2, 3]))
    """

    s: float | Tensor
    setting: Any
    gain: float
    gains: Tensor


def information(
    effects: Tensor, mean: Tensor, covariance: Tensor, drift: Tensor, shots: float
) -> Tensor:
    """½ log det(N + A S Aᵀ) - ½ log det N at each point, for one measurement's `effects`."""
    a = effects[:, 1:]
    signal = a @ covariance @ a.T
    deviation = signal.diagonal(dim1=1, dim2=2).clamp_min(0).sqrt()
    p = probabilities(effects[:, 0] + mean @ a.T, deviation) + 0.5 / shots
    noise = torch.diag_embed(p / p.sum(1, keepdim=True) / shots) + a @ drift @ a.T
    return ((noise + signal).logdet() - noise.logdet()) / 2
