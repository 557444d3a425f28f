"""Measures as rows of a tensor.

A row is a header (a mark, the dimension p, whether atoms have covariances) and then one record for
each atom: its weight, its position and perhaps its covariance. Zeros at the end are atoms of no
weight, so rows of different lengths can be padded.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, Normal
from torch.nn.utils.rnn import pad_sequence

from ..._utils.arrays import ArrayLike, as_covariance, as_inputs, as_tensor, as_weights
from ...linalg.terms import common_dtype

_MARK = -8_675_309.0  # exact in single precision; tells packed rows from bags of numbers


class Bag(NamedTuple):
    """A weighted sample, or a mixture of Gaussians, as one point for a distance between measures.

    It is checked when a kernel encodes it, which raises a `ValueError` if it is empty or its fields
    are not as below.

    Attributes:
        points: the atoms, (m,) or (m, p).
        weights: (m,), ≥ 0 and not all zero, by default 1/m. They need not sum to 1.
        covariances: (m, p, p), positive semidefinite, which make each atom a Gaussian.

    Examples:
        >>> from opgp.kernels import Bag, Radial, distances
        >>> x = [Bag([0.0, 1.0], weights=[0.9, 0.1]), Bag([0.0, 1.0, 2.0])]
        >>> Radial(distances.MeanEmbedding())(x).shape
        torch.Size([2, 2])
    """

    points: ArrayLike
    weights: ArrayLike | None = None
    covariances: ArrayLike | None = None


class Measures(NamedTuple):
    weights: Tensor  # (n, M)
    points: Tensor  # (n, M, p)
    covariances: Tensor | None  # (n, M, p, p)

    def take(self, rows: slice) -> "Measures":
        """Those measures, without the padding that none of them needs."""
        used = self.weights[rows].detach().any(0).nonzero()
        part = rows, slice(int(used[-1]) + 1 if len(used) else 1)
        spread = None if self.covariances is None else self.covariances[part]
        return Measures(self.weights[part], self.points[part], spread)


def looks_like_bags(x: ArrayLike) -> bool:
    """Whether x cannot be a table of points, but can be a list of measures."""
    if not isinstance(x, list | tuple) or not len(x):
        return False
    if any(isinstance(item, Bag | Distribution) for item in x):
        return True
    if not all(isinstance(item, Tensor | np.ndarray) for item in x):
        return False  # ragged lists of lists are likelier a mistake
    return any(item.ndim == 2 or item.shape != x[0].shape for item in x)


def _as_bag(item: ArrayLike, name: str) -> Measures:
    if isinstance(item, MultivariateNormal):
        item = Bag(item.mean[None], None, item.covariance_matrix[None])
    elif isinstance(item, Normal):
        item = Bag(item.mean.reshape(1, -1), None, item.variance.flatten().diag()[None])
    elif not isinstance(item, Bag):
        item = Bag(item)
    points = as_inputs(item.points, name)
    m, p = points.shape
    if not m:
        raise ValueError(f"{name} is an empty sample.")
    weights = points.new_full((m,), 1 / m)
    if item.weights is not None:
        weights = as_weights(item.weights, f"The weights of {name}", points)
    if item.covariances is None:
        return Measures(weights, points, None)
    covariances = as_covariance(item.covariances, f"The covariances of {name}", batched=True)
    if covariances.shape != (m, p, p):
        raise ValueError(f"The covariances of {name} must have shape {(m, p, p)}.")
    return Measures(weights, points, covariances.to(points))


def is_packed(x: ArrayLike) -> bool:
    is_table = isinstance(x, Tensor) and x.ndim >= 2 and x.numel() > 0
    return is_table and x.shape[-1] > 3 and bool((x[..., 0] == _MARK).all())


def pack_bags(x: ArrayLike, name: str) -> Tensor:
    """A list of samples, `Bag`s or Gaussians, or an array (n, m) or (n, m, p), as rows."""
    if is_packed(x):
        return x
    if isinstance(x, Bag | Distribution):
        raise TypeError(f"{name} must be a list of measures; for one, pass [{name}].")
    items = x if isinstance(x, list | tuple) else as_tensor(x, name)
    if not len(items):
        return torch.zeros(0, 5, dtype=torch.float64)
    bags = [_as_bag(item, f"{name}[{i}]") for i, item in enumerate(items)]
    if len(sizes := {bag.points.shape[1] for bag in bags}) > 1:
        raise ValueError(f"The measures of {name} have different dimensions: {sorted(sizes)}.")
    p, spread = sizes.pop(), any(bag.covariances is not None for bag in bags)
    dtype, rows = common_dtype(bag.points for bag in bags), []
    for weights, points, covariances in bags:
        if covariances is None:
            covariances = points.new_zeros(len(points), p * spread, p)
        records = torch.cat([weights[:, None], points, covariances.flatten(1)], 1).to(dtype)
        rows.append(torch.cat([records.new_tensor([_MARK, p, spread]), records.flatten()]))
    return pad_sequence(rows, batch_first=True)


def unpack_bags(rows: Tensor) -> Measures:
    if not is_packed(rows):
        raise ValueError("x must be measures; pass them through kernel.encode first.")
    if (rows[:, :3] != rows[:1, :3]).any():
        raise ValueError("Samples and Gaussians, or different dimensions, cannot be joined in x.")
    p, spread = (int(value) for value in rows[0, 1:3].tolist())
    records = rows[:, 3:].unflatten(1, (-1, 1 + p + spread * p * p))
    covariances = records[..., 1 + p :].unflatten(2, (p, p)) if spread else None
    return Measures(records[..., 0], records[..., 1 : 1 + p], covariances)
