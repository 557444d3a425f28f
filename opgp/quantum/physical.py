"""The density matrix nearest to a Hermitian one, in the metric of a covariance."""

import torch
from torch import Tensor

from .space import Space

_MAX_STEPS = 20_000


def _clipped(space: Space, values: Tensor) -> Tensor:
    """The nearest state in the Frobenius norm: the eigenvalues go to the probability simplex."""
    spectrum, vectors = torch.linalg.eigh(space.states(values))
    counts = torch.arange(1, space.size + 1, device=values.device)
    shift = ((spectrum.flip(-1).cumsum(-1) - 1) / counts).amax(-1, keepdim=True)
    kept = vectors * (spectrum - shift).clamp_min(0)[..., None, :]
    return space.coordinates(kept @ vectors.mH)[..., 1:]


@torch.no_grad()
def nearest(space: Space, values: Tensor, covariance: Tensor, tolerance: float) -> Tensor:
    """The states that minimise (f - value)ᵀ covariance⁻¹ (f - value).

    `values` is (m, k, d) and `covariance` (m, d, d). ADMM alternates between the quadratic, which
    is diagonal in the covariance's axes, and the set of states. It stops within about `tolerance`
    standard deviations, and always on a state.
    """
    dtype, values = values.dtype, values.double()
    variances, axes = torch.linalg.eigh(covariance.double())
    variances = variances.maximum(1e-10 * variances[:, -1:]).clamp_min(1e-18)[:, None]
    result = _clipped(space, values)
    # Only points with some value outside the set stay in the loop, and of their values only
    # those that still move are decomposed.
    moving = (result - values).abs().amax(-1) > 1e-13
    points = torch.arange(len(values), device=values.device)
    target, state = values @ axes, result @ axes
    dual = torch.zeros_like(state)
    stiffness = (variances.amin(-1, True) * variances.mean(-1, True)).rsqrt()
    stiffness = stiffness.expand(*moving.shape, 1)
    for step in range(_MAX_STEPS):
        if not (busy := moving.any(1)).all():
            result[points[~busy]] = state[~busy] @ axes[~busy].mT
            points, moving, target, state, dual, stiffness, variances, axes = (
                part[busy]
                for part in (points, moving, target, state, dual, stiffness, variances, axes)
            )
        if not len(points):
            return result.to(dtype)
        pull = stiffness * variances
        free = (target + pull * (state - dual)) / (1 + pull)
        relaxed = 1.7 * free - 0.7 * state + dual
        moved = state @ axes.mT
        moved[moving] = _clipped(space, (relaxed @ axes.mT)[moving])
        moved = moved @ axes
        size = ((moved - target).square() / variances).sum(-1).sqrt().clamp_min(1)
        apart = ((free - moved).square() / variances).sum(-1).sqrt()
        drift = (((moved - state) * stiffness).square() * variances).sum(-1).sqrt()
        state, dual = moved, relaxed - moved
        moving = moving & (apart.maximum(drift) > tolerance * size)
        if step % 10 == 9 and step < _MAX_STEPS // 2:  # balance the two residuals
            change = ((apart + 1e-30) / (drift + 1e-30)).sqrt().clamp(0.2, 5)[..., None]
            change = change.where(moving[..., None] & (change.log().abs() > 0.7), 1)
            stiffness, dual = stiffness * change, dual / change
    raise RuntimeError(
        f"The nearest physical state at point {points[0]} was not found in {_MAX_STEPS} steps. "
        "Use .mean, which is not projected."
    )
