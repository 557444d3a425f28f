"""Noise whose level varies with the input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_indices, as_tensor, require_finite
from .covariance import Covariance

_REACH = 8.0  # of log w


class VaryingNoise(Covariance):
    """The noise covariance w(x) Σ, for a learned Σ and a learned level w(x) > 0.

    log w is a sum over some columns of x. Each part is linear between its knots, and constant
    beyond them. The sum is squashed to within ±8. `matrix` is Σ, the covariance where the sum is
    at its mean over the knots.

    Args:
        d: the number of outputs.
        columns: the c columns of x on which the level depends.
        knots: (c, k), with k ≥ 2 rising values for each of those columns.
        each: whether each output has a level of its own. One for all keeps the separable solvers.
        complex: whether Σ is complex Hermitian.
        diagonal: whether the outputs' noise is uncorrelated.

    Raises:
        ValueError: if the knots have another shape, or are not finite and rising.

    Examples:
        >>> import torch
        >>> from opgp import kernels
        >>> noise = kernels.VaryingNoise(2, [0], [[0.0, 1.0, 2.0]])
        >>> noise.at(torch.rand(5, 1)).shape
        torch.Size([5, 2, 2])
    """

    knots: Tensor

    def __init__(
        self,
        d: int,
        columns: Sequence[int],
        knots: ArrayLike,
        *,
        each: bool = False,
        complex: bool = False,
        diagonal: bool = False,
    ) -> None:
        super().__init__(d, complex=complex, diagonal=diagonal)
        self.columns, self.each = as_indices(columns, "columns").flatten().tolist(), each
        knots = as_tensor(knots, "knots").detach()
        require_finite(knots, "knots", "they must be finite")
        shaped = knots.ndim == 2 and len(knots) == len(self.columns) > 0 and knots.shape[1] > 1
        if not shaped or knots.is_complex() or (knots.diff() <= 0).any():
            raise ValueError("knots must hold two or more rising values for each of columns.")
        self.register_buffer("knots", knots)
        self.raw_levels = nn.Parameter(torch.zeros(knots.numel(), d if each else 1))

    def features(self, x: Tensor) -> Tensor:
        """What log w is linear in: a line for each column, and the steps of a random walk.

        Args:
            x: points, (n, p).

        Returns:
            (n, c k), scaled so that standard normal `raw_levels` give plausible noise.
        """
        if max(self.columns) >= x.shape[1]:
            raise ValueError(f"x has {x.shape[1]} columns, but the noise reads {self.columns}.")
        return knot_features(x[:, self.columns], self.knots.to(x)).flatten(1)

    def at(self, x: Tensor) -> Tensor:
        """The covariance at each point.

        Args:
            x: points, (n, p).

        Returns:
            (n, d, d), at the precision of x.
        """
        scales = bounded_scales(self.features(x) @ self.raw_levels.to(x))[0]
        return scales[:, :, None] * scales[:, None] * self.forward(x.dtype)


def bounded_scales(sums: Tensor) -> tuple[Tensor, Tensor]:
    """√w, and the derivative of log w in the sums. The bound keeps a few values that happen to
    agree from taking the noise near them to zero."""
    share = (sums / _REACH).tanh()
    return (_REACH / 2 * share).exp(), 1 - share.square()


def knot_features(x: Tensor, knots: Tensor) -> Tensor:
    """(n, c, k) for x (n, c) and knots (c, k). Each has a mean of zero over the knots."""
    steps = knots.shape[1] - 1
    ramps = ((x[..., None] - knots[:, :-1]) / knots.diff()).clamp(0, 1)
    ramps = ramps - torch.arange(steps, 0, -1).to(x) / (steps + 1)
    return torch.cat([3 * ramps.mean(-1, keepdim=True), 3 / steps**0.5 * ramps], -1)
