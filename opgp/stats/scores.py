"""Proper scores of ensembles and predictions. Lower is better.

Each is E ρ(X, y) - ½ E ρ(X, X'), for members X and the outcome y. The plug-in form scores the
ensemble as it stands. The fair form leaves out the pairs of a member with itself, so is unbiased
for the law that the members were drawn from. A NaN outcome gives a NaN score.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.special import ndtr

from .._utils.arrays import ArrayLike, as_tensor, pack, require_finite
from .._utils.devices import follow
from .._utils.guards import guarded
from ..kernels import as_operator_kernel
from ..kernels.algebra import require_scalar
from ..kernels.scalar import distances, scalar_gram
from ..linalg.matrices import diagonal, mm, semidefinite_root, slices, white_noise
from ..linalg.terms import common_dtype
from ..models.linked import LinkedPrediction
from ..models.transforms import LogNormalPrediction
from ..process.prediction import Prediction

_CHUNK = 2**18  # numbers at a time, so that they stay in the cache

Rule = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""From members (b, M, d), outcomes (b, d) and weights: E ρ(X, y) and the plug-in E ρ(X, X')."""


def _viewed(value: ArrayLike, name: str) -> Tensor:
    """`as_tensor`, without a copy where none is needed."""
    plain = type(value) is np.ndarray and value.dtype == np.float64 and value.flags.carray
    if plain and min(value.strides, default=0) >= 0:
        return torch.as_tensor(value)
    is_double = isinstance(value, Tensor) and value.dtype == torch.float64
    return value if is_double else as_tensor(value, name)


def _batch_shape(members: Tensor, outcome: Tensor, weights: Tensor | None) -> torch.Size:
    """What the batch axes of members (..., M, d), outcomes (..., d) and weights broadcast to."""
    count, d = members.shape[-2:]
    last = (count,) if weights is None else weights.shape
    if count and outcome.shape[-1] == d and last[-1:] == (count,):
        with suppress(RuntimeError):
            return torch.broadcast_shapes(members.shape[:-2], outcome.shape[:-1], last[:-1])
    raise ValueError(
        "ensemble must have the shape of outcome with one more axis for its members, "
        "and weights one entry for each member."
    )


def _score(
    rule: Rule, members: Tensor, outcome: Tensor, weights: ArrayLike | None, fair: bool, cost: int
) -> Tensor:
    count, d = members.shape[-2:]
    shares = None if weights is None else as_tensor(weights, "weights")
    members = follow(members, outcome, shares)
    shares = None if shares is None else shares.to(members.device)
    batch = _batch_shape(members, outcome, shares)
    if not members.sum().isfinite():
        members = members if shares is None else members.where(shares[..., None] != 0, 0)
        require_finite(members, "ensemble", "members must be finite; give absent ones weight 0")
    dtype = common_dtype([members, outcome])
    members = members.to(dtype).expand(*batch, count, d).reshape(-1, count, d)
    outcome = outcome.to(members).expand(*batch, d).reshape(-1, d)
    distinct: Tensor | float = 1 - 1 / count  # the weight of pairs of different members
    if shares is not None:
        if not ((shares >= 0) & shares.isfinite()).all() or not shares.any(-1).all():
            raise ValueError("weights must be finite and ≥ 0, and not all zero in an ensemble.")
        shares = (shares / shares.sum(-1, keepdim=True)).to(outcome.real)
        shares = shares.expand(*batch, count).reshape(-1, count)
        distinct = 1 - shares.square().sum(1)
    if fair and torch.as_tensor(distinct <= 0).any():
        raise ValueError("fair=True needs at least two members in each ensemble.")
    missing = outcome.isnan().any(1)
    outcome = outcome.masked_fill(missing[:, None], 0)
    chunks = slices(len(members), _CHUNK // cost)
    parts = (rule(members[c], outcome[c], None if shares is None else shares[c]) for c in chunks)
    miss, spread = map(torch.cat, zip(*parts, strict=True))
    scores = miss - spread / (2 * distinct if fair else 2)
    return scores.masked_fill(missing, torch.nan).view(batch)


def _average(values: Tensor, weights: Tensor | None) -> Tensor:
    """Over the members, which are the last axis."""
    if weights is None:
        return values.mean(-1)
    return (values * (weights if values.ndim == 2 else weights[:, None])).sum(-1)


def _sorted_rule(members: Tensor, outcome: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """E|X - X'| = 2 Σ w_i x_i (2 F_i - w_i - 1) over the sorted members."""
    errors = members[..., 0] - outcome
    if weights is not None:
        errors, order = errors.sort(1)
        weights = weights.gather(1, order)
        ranks = 2 * weights.cumsum(1) - weights - 1
        return _average(errors.abs(), weights), 2 * _average(errors * ranks, weights)
    if not errors.is_cpu or errors.requires_grad:
        errors = errors.sort(1).values
    else:
        errors.numpy().sort(1)  # NumPy's vectorised sort is several times faster
    count = errors.shape[1]
    ranks = torch.arange(1 - count, count, 2, dtype=errors.dtype, device=errors.device)
    return errors.abs().mean(1), errors @ (2 * ranks / count**2)


def _euclidean_rule(
    members: Tensor, outcome: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    if members.is_complex():
        members, outcome = pack(members).flatten(-2), pack(outcome).flatten(-2)
    miss = _average((members - outcome[:, None]).norm(dim=-1), weights)
    if members.requires_grad:
        pairs = torch.cdist(members, members, compute_mode="donot_use_mm_for_euclid_dist")
    else:
        pairs = _pairwise(members)
    return miss, _average(_average(pairs, weights), weights)


def _pairwise(members: Tensor) -> Tensor:
    """Distances from inner products, redone from differences where two members nearly coincide."""
    centred = members - members.mean(1, keepdim=True)
    sizes = centred.square().sum(-1, keepdim=True)
    ones = torch.ones_like(sizes)
    squares = torch.cat([-2 * centred, sizes, ones], -1) @ torch.cat([centred, ones, sizes], -1).mT
    diagonal(squares).fill_(math.inf)
    floor = torch.finfo(squares.dtype).eps ** 0.4 * sizes.flatten(1).amax(1)
    close = squares.flatten(1).amin(1) <= floor
    diagonal(squares).zero_()
    pairs = squares.sqrt_()
    if close.any():
        pairs[close] = distances(centred[close], centred[close])
    return pairs


def _gaussian(law: Prediction) -> Prediction:
    if isinstance(law, LinkedPrediction):
        raise TypeError(
            "This prediction is neither normal nor log-normal. Score its draws, as "
            "prediction.sample(1000).movedim(0, -2), or use its log_density."
        )
    return law.latent


def _outcome_of(law: Prediction, outcome: ArrayLike) -> Tensor:
    values = as_tensor(outcome, "outcome").to(law.mean.device)
    if values.shape != law.mean.shape:
        raise ValueError(f"outcome must have the prediction's shape {tuple(law.mean.shape)}.")
    return values


def _vectors(
    ensemble: ArrayLike | Prediction,
    outcome: ArrayLike,
    draws: int,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Members (..., M, d) and outcomes (..., d). A prediction is sampled point by point."""
    if not isinstance(ensemble, Prediction):
        members, values = _viewed(ensemble, "ensemble"), _viewed(outcome, "outcome")
        if members.ndim < 2 or values.ndim < 1:
            raise ValueError("ensemble must have shape (..., members, d), and outcome (..., d).")
        return members, values
    law = _gaussian(ensemble)
    shape = len(law.mean), law.mean.shape[1:].numel()
    mean, covariance = law.mean.reshape(shape), law.point_covariance.reshape(*shape, shape[1])
    if mean.isnan().any():
        raise ValueError("ensemble has gaps, so its rows have no law; score them with crps.")
    generator = generator or torch.Generator().manual_seed(0)
    noise = white_noise(*shape, draws, like=mean, generator=generator)
    members = mean[:, None] + mm(semidefinite_root(covariance), noise).mT
    values = _outcome_of(ensemble, outcome).reshape(shape)
    return members if law is ensemble else members.exp(), values


def _exact_crps(law: Prediction, y: Tensor) -> Tensor:
    is_log = isinstance(law, LogNormalPrediction)
    gaussian = _gaussian(law)
    tiny = torch.finfo(y.dtype).tiny ** 0.25
    sd = gaussian.variance.clamp_min(tiny).sqrt()
    missing, y = y.isnan(), y.nan_to_num(1.0)
    z = ((y.clamp_min(tiny).log() if is_log else y) - gaussian.mean) / sd
    if is_log:
        score = y * (2 * ndtr(z) - 1) - 2 * law.mean * (ndtr(z - sd) + ndtr(sd / 2**0.5) - 1)
    else:
        density = (2 / math.pi) ** 0.5 * (-z * z / 2).exp()
        score = sd * (z * (2 * ndtr(z) - 1) + density - math.pi**-0.5)
    return score.masked_fill(missing, torch.nan)


@guarded
def crps(
    ensemble: ArrayLike | Prediction,
    outcome: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    fair: bool = False,
) -> Tensor:
    """The continuous ranked probability score, ρ = |x - y|, in O(M log M) for M members.

    Args:
        ensemble: M real members, (..., M); or a prediction, which is scored exactly, and so
            fairly, and takes no `weights`.
        outcome: what happened, (...,); for a prediction, in the shape of its mean.
        weights: of the members, (..., M). They are scaled to sum to 1.
        fair: whether to leave out the pairs of a member with itself, which makes the score unbiased
            for the law that the members were drawn from.

    Returns:
        The scores, (...,), with NaN where the outcome is NaN. Lower is better.

    Raises:
        ValueError: if the shapes do not fit, a value is complex, a member is not finite, a weight
            is negative or all are zero, or `fair` is set with fewer than two members.

    Examples:
        >>> from opgp import stats
        >>> stats.crps([0.0, 2.0], 1.0).item()
        0.5
    """
    is_law = isinstance(ensemble, Prediction)
    members = ensemble.mean if is_law else _viewed(ensemble, "ensemble")
    values = _outcome_of(ensemble, outcome) if is_law else _viewed(outcome, "outcome")
    if members.is_complex() or values.is_complex() or not members.ndim:
        raise ValueError("crps takes a real ensemble (..., members); for complex use energy_score.")
    if is_law:
        if weights is not None:
            raise ValueError("weights belong to the members of an ensemble; a prediction has none.")
        return _exact_crps(ensemble, values.to(members.dtype))
    count = members.shape[-1]
    return _score(_sorted_rule, members[..., None], values[..., None], weights, fair, count)


@guarded
def energy_score(
    ensemble: ArrayLike | Prediction,
    outcome: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    fair: bool = False,
    draws: int = 256,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The energy score, ρ = ‖x - y‖, for real or complex vectors.

    Args:
        ensemble: M members, (..., M, d); or a prediction at m points, which gets the fair score of
            `draws` draws at each point.
        outcome: what happened, (..., d); for a prediction, in the shape of its mean.
        weights: of the members, (..., M). They are scaled to sum to 1.
        fair: whether to leave out the pairs of a member with itself, which makes the score unbiased
            for the law that the members were drawn from.
        draws: how many members to draw at each point of a prediction.
        generator: the source of those draws. Without one they are always the same.

    Returns:
        The scores, (...,), or (m,) for a prediction, with NaN where an outcome has a NaN. Lower is
        better.

    Raises:
        ValueError: if the shapes do not fit, a member is not finite, a weight is negative or all
            are zero, a prediction has gaps, or a fair score has fewer than two members.

    Examples:
        >>> from opgp import stats
        >>> stats.energy_score([[3.0, 4.0], [-3.0, -4.0]], [0.0, 0.0]).item()
        2.5
    """
    members, values = _vectors(ensemble, outcome, draws, generator)
    fair = fair or isinstance(ensemble, Prediction)
    return _score(_euclidean_rule, members, values, weights, fair, members.shape[-2] ** 2)


@guarded
def kernel_score(
    ensemble: ArrayLike | Prediction,
    outcome: ArrayLike,
    kernel: Kernel,
    *,
    weights: ArrayLike | None = None,
    fair: bool = False,
    draws: int = 256,
    generator: torch.Generator | None = None,
) -> Tensor:
    """-E k(X, y) + ½ E k(X, X') + ½ k(y, y): half the MMD² between ensemble and outcome.

    Args:
        ensemble: M members, (..., M, d); or a prediction at m points, which gets the fair score of
            `draws` draws at each point.
        outcome: what happened, (..., d); for a prediction, in the shape of its mean.
        kernel: k, a real scalar kernel on vectors of length d.
        weights: of the members, (..., M). They are scaled to sum to 1.
        fair: whether to leave out the pairs of a member with itself, which makes the score unbiased
            for the law that the members were drawn from.
        draws: how many members to draw at each point of a prediction.
        generator: the source of those draws. Without one they are always the same.

    Returns:
        The scores, (...,), or (m,) for a prediction, with NaN where an outcome has a NaN. Lower is
        better.

    Raises:
        TypeError: if `kernel` is not a scalar kernel.
        ValueError: if a value is complex, and in the cases of `energy_score`.

    Examples:
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import stats
        >>> round(stats.kernel_score([[0.0], [2.0]], [1.0], RBFKernel()).item(), 3)
        0.401
    """
    require_scalar(kernel, "kernel")
    reader = as_operator_kernel(kernel)
    members, values = _vectors(ensemble, outcome, draws, generator)
    if members.is_complex() or values.is_complex():
        raise ValueError(
            "kernel_score takes real vectors; pass real and imaginary parts as columns."
        )

    def rule(members: Tensor, outcome: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        both = torch.cat([outcome[:, None], members], 1)
        both = reader.encode(both.flatten(0, 1), "ensemble").unflatten(0, both.shape[:2])
        gram = scalar_gram(kernel, both, both)
        rho = (diagonal(gram)[:, :, None] + diagonal(gram)[:, None]) / 2 - gram
        spread = _average(_average(rho[:, 1:, 1:], weights), weights)
        return _average(rho[:, 0, 1:], weights), spread

    fair = fair or isinstance(ensemble, Prediction)
    return _score(rule, follow(members, kernel), values, weights, fair, members.shape[-2] ** 2)
