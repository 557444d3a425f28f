"""Integrals of a normal density times a likelihood, one for each value."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_BULK = -7.5, -3.6, -1.6, 0.0, 1.6, 3.6, 7.5  # ends of panels, in deviations of the normal law
_PEAK = -30.0, -8.0, -3.6, -1.6, 0.0, 1.6, 3.6, 8.0, 30.0  # and in widths of the other factor
_RESOLVED = 0.18  # the largest share of one node. A normal law on its own panels gives 0.13.
_ZOOMS = 12


class Tilted(NamedTuple):
    """The logarithm of the integral, and the moments of the normalised product.

    Only the first has a gradient. `shift` is the change of the mean, and `gain` that of the
    precision.
    """

    log_mass: Tensor
    shift: Tensor
    gain: Tensor


@cache
def legendre(count: int) -> tuple[list[float], list[float]]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return ((nodes + 1) / 2).tolist(), (weights / 2).tolist()


def _panels(centre: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and log weights (k, nodes) for a standard normal law and a peak of that width."""
    bulk = centre.new_tensor(_BULK).expand(len(centre), -1)
    ends = torch.cat([bulk, centre[:, None] + width[:, None] * centre.new_tensor(_PEAK)], 1)
    ends = ends.sort(1).values[..., None]
    nodes, weights = map(centre.new_tensor, legendre(5))
    lengths = ends.diff(dim=1)
    return (ends[:, :-1] + lengths * nodes).flatten(1), (lengths * weights).log().flatten(1)


def _moments(nodes: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    mean = (shares * nodes).sum(1)
    return mean, (shares * (nodes - mean[:, None]).square()).sum(1)


def tilt(
    log_density: Callable[[Tensor | slice, Tensor], Tensor],
    mean: Tensor,
    variance: Tensor,
    peak: Tensor,
    width: Tensor,
) -> Tilted:
    """By Gauss-Legendre panels about both factors. Where the product lies elsewhere or is
    narrower, the second set closes in on it.

    Args:
        log_density: from some of the k values and a row of latent values for each, to its logs.
        mean: of the normal law, (k,).
        variance: of the normal law, (k,).
        peak: about where the likelihood is largest, or turns.
        width: about how wide it is there.
    """
    origin, unit = mean.detach()[:, None], variance.detach().sqrt()[:, None]
    centre, width = (peak - origin[:, 0]) / unit[:, 0], width / unit[:, 0]
    nodes, weights = _panels(centre, width)
    logs = log_density(slice(None), origin + unit * nodes)
    with torch.no_grad():
        shares = (logs + weights - nodes.square() / 2).softmax(1)
        rows, zooms = torch.arange(len(mean), device=mean.device), 0
        while zooms < _ZOOMS:
            middle, spread = _moments(nodes[rows], shares)
            astray = (middle.abs() > 4) & ((middle - centre).abs() > 3 * width)
            if not (coarse := astray | (shares.amax(1) > _RESOLVED)).any():
                break
            rows, shares, zooms = rows[coarse], shares[coarse], zooms + 1
            step = weights[rows].gather(1, shares.argmax(1, keepdim=True))[:, 0].exp()
            centre, width = middle[coarse], spread[coarse].sqrt().maximum(step / 5)
            nodes[rows], weights[rows] = _panels(centre, width)
            closer = log_density(rows, origin[rows] + unit[rows] * nodes[rows])
            shares = (closer + weights[rows] - nodes[rows].square() / 2).softmax(1)
    if zooms:
        logs = log_density(slice(None), origin + unit * nodes)
    standard = (nodes + (origin - mean[:, None]) / unit) * (unit / variance.sqrt()[:, None])
    prior = weights - standard.square() / 2
    log_mass = (prior + logs).logsumexp(1) - (math.tau * variance / unit[:, 0] ** 2).log() / 2
    with torch.no_grad():
        # The rule's own error on the normal law would drown what a weak likelihood adds.
        (before, wide), (after, narrow) = (
            _moments(nodes, p.softmax(1)) for p in (prior, prior + logs)
        )
        return Tilted(
            log_mass,
            (after - before * narrow.clamp_max(1)) * unit[:, 0],
            (1 / narrow - 1 / wide) / variance,
        )
