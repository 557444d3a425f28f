"""Comparing two samples of vectors, curves or measures. Memory is linear in their sizes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel, RBFKernel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._utils.arrays import ArrayLike, as_weights, same_width
from .._utils.devices import fixed_order, follow
from .._utils.guards import guarded
from .._utils.memory import require_memory
from .._utils.modules import independent_copy
from ..kernels import Radial, as_operator_kernel, distances
from ..kernels.algebra import require_scalar
from ..kernels.radial.bags import looks_like_bags
from ..kernels.radial.kernel import typical
from ..kernels.scalar import active, scalar_gram, squared_distances
from ..kernels.start import assign, has_open_lengthscale
from ..linalg.matrices import slices
from ..linalg.terms import common_dtype, total
from ..process.latent import matching_points

Gram = Callable[[Tensor, Tensor], Tensor]

_TILE = 1024


class TestResult(NamedTuple):
    """What `two_sample_test` returns.

    Attributes:
        statistic: the plug-in MMD².
        pvalue: (1 + how many permutations reach it) / (1 + permutations), valid at any count.
        null: the statistic of each permutation, (permutations,).
        kernel: the kernel as used, with its bandwidth.

    Examples:
        >>> from opgp import stats
        >>> stats.two_sample_test([0.0, 1.0], [2.0, 3.0], permutations=9).null.shape
        torch.Size([9])
    """

    statistic: float
    pvalue: float
    null: Tensor
    kernel: Kernel


class _Pooled(NamedTuple):
    points: Tensor
    n: int  # the first n are x
    kernel: Kernel

    def gram(self, a: Tensor, b: Tensor) -> Tensor:
        return scalar_gram(self.kernel, a, b)


def _pool(x: ArrayLike, y: ArrayLike, kernel: Kernel | None, *, calibrate: bool = False) -> _Pooled:
    if kernel is None:
        on_bags, calibrate = looks_like_bags(x) or looks_like_bags(y), True
        kernel = Radial(distances.MeanEmbedding()) if on_bags else RBFKernel()
    require_scalar(kernel, "kernel")
    reader = as_operator_kernel(kernel)
    samples = [reader.encode(x, "x"), reader.encode(y, "y")]
    first, second = same_width(samples) if reader.ragged else samples
    if first.shape[1] != second.shape[1] or not (len(first) and len(second)):
        raise ValueError(
            "x and y must each hold at least one point, of one kind, but have shapes "
            f"{tuple(first.shape)} and {tuple(second.shape)}."
        )
    points = torch.cat([follow(first, second), follow(second, first)]).to(common_dtype(samples))
    return _Pooled(points, len(first), _calibrated(kernel, points) if calibrate else kernel)


@torch.no_grad()
def _calibrated(kernel: Kernel, points: Tensor) -> Kernel:
    """A copy whose untouched lengthscales are the median distance. It ignores the labels."""
    kernel = independent_copy(kernel).to(points)
    order = fixed_order(len(points), points.device)
    # Sorted, so that the choice depends on the pooled points alone and the p-value stays exact.
    few = points[np.lexsort(points[:, :8].cpu().numpy().T)][order[:500]]
    inner = {m for d in kernel.modules() if isinstance(d, distances.Distance) for m in d.modules()}
    for part in kernel.modules():
        if isinstance(part, Radial):
            part.start_from_points(few)
        elif has_open_lengthscale(part) and part not in inner:
            (seen,) = active(part, few)
            assign(part, "raw_lengthscale", typical(squared_distances(seen, seen)).sqrt())
    return kernel.requires_grad_(False)


def _forms(gram: Gram, points: Tensor, weights: Tensor) -> Tensor:
    """wᵀ K w for each column w, from the tiles on and above the diagonal."""

    def tile(rows: slice, columns: slice) -> Tensor:
        a = points[rows]
        values = gram(a, a if rows == columns else points[columns])
        return (1 if rows == columns else 2) * (weights[rows] * (values @ weights[columns])).sum(0)

    parts = list(slices(len(points), _TILE))
    pairs = [(rows, columns) for i, rows in enumerate(parts) for columns in parts[i:]]
    if len(parts) > 1 and torch.is_grad_enabled():
        return total(checkpoint(tile, *pair, use_reentrant=False) for pair in pairs)
    return total(tile(*pair) for pair in pairs)


def _masses(given: ArrayLike | None, points: Tensor, name: str) -> Tensor:
    if given is None:
        return points.new_full((len(points),), 1 / len(points))
    weights = as_weights(given, name, points)
    return weights / weights.sum()


def _discrepancy(
    gram: Gram,
    pooled: _Pooled,
    x_weights: ArrayLike | None,
    y_weights: ArrayLike | None,
    unbiased: bool,
) -> Tensor:
    x, y = pooled.points.tensor_split([pooled.n])
    p, q = _masses(x_weights, x, "x_weights"), _masses(y_weights, y, "y_weights")
    if not unbiased:
        return _forms(gram, pooled.points, torch.cat([p, -q])[:, None])[0].clamp_min(0)
    if min(p.count_nonzero(), q.count_nonzero()) < 2:
        raise ValueError("The unbiased estimate needs at least two points in x and in y.")
    columns = torch.stack([torch.cat([p, -q]), torch.cat([p, 0 * q]), torch.cat([0 * p, q])], 1)
    result, *within = _forms(gram, pooled.points, columns)
    for points, weights, whole in zip((x, y), (p, q), within, strict=True):
        own = weights.square() @ gram(points[:, None], points[:, None])[:, 0, 0]
        result = result - whole + (whole - own) / (1 - weights.square().sum())
    return result


@guarded
def mmd2(
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: Kernel | None = None,
    unbiased: bool = False,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
) -> Tensor:
    """The squared maximum mean discrepancy, (p - q)ᵀ K (p - q).

    It is differentiable, at a fixed bandwidth.

    Args:
        x: the first sample, (n,) or (n, p), or n points of any kind that the kernel encodes.
        y: the second sample, of m points of the same kind.
        kernel: a real scalar kernel, used as it is. By default RBF with the median distance as its
            lengthscale, or for lists of samples a kernel on their mean embeddings.
        unbiased: leaves out the pairs of a point with itself. The result may then be negative.
        x_weights: a mass for each point of x, (n,), equal by default. They are scaled to sum to 1.
        y_weights: the same for y, (m,).

    Returns:
        The estimate, a tensor with no axes.

    Raises:
        TypeError: if `kernel` is not a scalar kernel.
        ValueError: if a sample is empty, the two differ in columns, a weight is negative or all are
            zero, or `unbiased` is set with fewer than two points in a sample.

    Examples:
        >>> from opgp import stats
        >>> round(stats.mmd2([0.0, 1.0], [2.0, 3.0]).item(), 3)
        1.162
    """
    pooled = _pool(x, y, kernel)
    return _discrepancy(pooled.gram, pooled, x_weights, y_weights, unbiased)


@guarded
def energy_distance(
    x: ArrayLike,
    y: ArrayLike,
    *,
    distance: distances.Distance | None = None,
    unbiased: bool = False,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
) -> Tensor:
    """The energy distance 2 E ρ(X, Y) - E ρ(X, X') - E ρ(Y, Y'), not its root.

    Args:
        x: the first sample, (n,) or (n, p), or n points of any kind that the distance encodes.
        y: the second sample, of m points of the same kind.
        distance: ρ, from `kernels.distances`. By default it is the Euclidean distance.
        unbiased: leaves out the pairs of a point with itself. The result may then be negative.
        x_weights: a mass for each point of x, (n,), equal by default. They are scaled to sum to 1.
        y_weights: the same for y, (m,).

    Returns:
        The estimate, a tensor with no axes.

    Raises:
        ValueError: if a sample is empty, the two differ in columns, a weight is negative or all are
            zero, or `unbiased` is set with fewer than two points in a sample.

    Examples:
        >>> from opgp import stats
        >>> round(stats.energy_distance([0.0, 1.0], [2.0, 3.0]).item(), 6)
        3.0
    """
    rho = distances.Lp(None, 2) if distance is None else distance
    pooled = _pool(x, y, Radial(rho))
    return _discrepancy(lambda a, b: -rho.matrix(a, b), pooled, x_weights, y_weights, unbiased)


@guarded
def witness(
    x: ArrayLike, y: ArrayLike, *, kernel: Kernel | None = None
) -> Callable[[ArrayLike], Tensor]:
    """The function s ↦ mean k(s, x) - mean k(s, y): positive where x has the more mass.

    Args:
        x: the first sample, (n,) or (n, p), or n points of any kind that the kernel encodes.
        y: the second sample, of m points of the same kind.
        kernel: as for `mmd2`.

    Returns:
        A function from k points, of the kind that x holds, to its values there, (k,).

    Raises:
        TypeError: if `kernel` is not a scalar kernel.
        ValueError: if a sample is empty, or the two differ in columns.

    Examples:
        >>> from opgp import stats
        >>> stats.witness([0.0, 1.0], [2.0, 3.0])([0.0, 3.0]).sign().tolist()
        [1.0, -1.0]
    """
    pooled = _pool(x, y, kernel)
    first, second = pooled.points.tensor_split([pooled.n])
    weights = torch.cat([_masses(None, first, ""), -_masses(None, second, "")])

    def evaluate(s: ArrayLike) -> Tensor:
        reader = as_operator_kernel(pooled.kernel)
        points = matching_points(reader.encode(s, "s"), pooled.points, reader, "s")
        chunks = slices(len(points), _TILE**2 // len(weights))
        return torch.cat([pooled.gram(points[rows], pooled.points) @ weights for rows in chunks])

    return evaluate


@torch.no_grad()
@guarded
def two_sample_test(
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: Kernel | None = None,
    permutations: int = 1000,
    generator: torch.Generator | None = None,
) -> TestResult:
    """A permutation test that x and y have one law, in O(N² · permutations) time for N points.

    Args:
        x: the first sample, (n,) or (n, p), or n points of any kind that the kernel encodes.
        y: the second sample, of m points of the same kind.
        kernel: as for `mmd2`, but untouched lengthscales become the median distance.
        permutations: how many random relabellings to compare with. The p-value is at least 1 /
            (1 + permutations).
        generator: without one, the permutations are always the same.

    Returns:
        The statistic, the p-value, the statistics of the permutations and the kernel.

    Raises:
        TypeError: if `kernel` is not a scalar kernel.
        ValueError: if a sample is empty, the two differ in columns, `permutations` is below 1, or
            the kernel is not finite on them.
        MemoryError: if the permutations cannot fit.

    Examples:
        >>> import torch
        >>> from opgp import stats
        >>> x = torch.linspace(0, 1, 10)
        >>> stats.two_sample_test(x, x + 2, permutations=199).pvalue < 0.05
        True
    """
    if permutations < 1:
        raise ValueError(f"permutations must be at least 1, not {permutations}.")
    pooled = _pool(x, y, kernel, calibrate=True)
    points, n = pooled.points, pooled.n
    size = (permutations + 1) * len(points) * (points.element_size() + 2)
    require_memory(size, points.device, "This test", "Use fewer permutations.")
    seed = 0
    if generator is not None:
        seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    labels = np.tile(np.arange(len(points)) < n, (permutations + 1, 1))
    np.random.default_rng(seed).permuted(labels[1:], axis=1, out=labels[1:])
    shares = points.new_tensor(1 / n), points.new_tensor(-1 / (len(points) - n))
    weights = torch.where(torch.from_numpy(labels).to(points.device), *shares)
    values = _forms(pooled.gram, points, weights.T)
    if not values.isfinite().all():
        raise ValueError("kernel gave NaN or infinity on x and y.")
    level = pooled.gram(points[:_TILE, None], points[:_TILE, None]).abs().max()
    reached = values[1:] >= values[0] - 16 * torch.finfo(values.dtype).eps * level  # ties count
    pvalue = (1 + int(reached.sum())) / (1 + permutations)
    return TestResult(values[0].item(), pvalue, values[1:], pooled.kernel)
