"""Kernels made from a sample: estimated from draws, or the two signs of a Hermitian one."""

from collections.abc import Callable

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_inputs, as_tensor, pack, require_finite, unpack
from .._utils.devices import follow
from .._utils.modules import apply_to_points
from ..kernels import Factored, OperatorKernel, Signed
from ..kernels.scalar import distances
from ..linalg.spectrum import Spectrum
from ..linalg.terms import total
from ..process.latent import matching_points
from ..process.paths import Paths
from .rkhs import frozen, sample_points


class _Table(nn.Module):
    """V(s), known at the points of a sample only."""

    x: Tensor
    values: Tensor

    def __init__(self, x: Tensor, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("x", x)
        self.register_buffer("values", pack(values))

    def forward(self, s: Tensor) -> Tensor:
        gaps, rows = distances(s.detach().to(self.x), self.x).min(1)
        if (gaps > 1e-7 * (self.x.amax(0) - self.x.amin(0)).norm()).any():
            raise ValueError(
                f"The point {s[gaps.argmax()].tolist()} is not among those where the draws were "
                "taken. Estimate from `Paths` to get a kernel that is defined everywhere."
            )
        return unpack(self.values)[rows]


class _Sampled(Factored):
    """A factored kernel made from another, whose points it takes, at their own precision."""

    def __init__(self, v: Callable[[Tensor], Tensor], encoder: Callable[..., Tensor]) -> None:
        super().__init__(v)
        self.encoder = encoder

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        return self.encoder(x, name, batched=batched)

    def _features(self, x: Tensor) -> Tensor:
        return apply_to_points(self.v.__call__, x).mH  # type: ignore[operator]


def estimate_kernel(
    draws: Paths | ArrayLike, x: ArrayLike | None = None, *, centre: bool = True
) -> Factored:
    """The average of W(s) W(t)* over draws, as a factored kernel.

    Args:
        draws: `Paths`, which give a kernel everywhere; or values (count, n, d) at the rows x.
        x: the points of the values, (n,) or (n, p). It is not used with `Paths`.
        centre: subtracts the average draw and divides by count - 1. Turn it off if the mean is
            known to be zero.

    Returns:
        A kernel of rank at most count. If made from values, it raises `ValueError` at any point
        that is not among x.

    Raises:
        ValueError: if the draws are too few, are not finite, or do not match x.
        TypeError: if values come without x.

    Examples:
        >>> from opgp import dilation
        >>> kernel = dilation.estimate_kernel([[1.0, 2.0], [-1.0, -2.0]], [0.0, 1.0], centre=False)
        >>> round(kernel.blocks([0.0], [1.0]).item(), 6)
        2.0
    """

    def factor(values: Tensor) -> Tensor:
        if len(values) <= centre:
            raise ValueError(f"draws must number at least {1 + centre}, but are {len(values)}.")
        values = values.reshape(*values.shape[:2], values.shape[2:].numel())
        deviations = values - values.mean(0) if centre else values
        return deviations.conj().transpose(0, 1) / (len(values) - centre) ** 0.5

    if isinstance(draws, Paths):
        return _Sampled(lambda s: factor(draws(s)), draws.kernel.encode)
    points, values = as_inputs(x).detach(), as_tensor(draws, "draws")
    if values.shape[1:2] != (len(points),):
        raise ValueError(
            f"draws must have shape (count, {len(points)}, d), not {tuple(values.shape)}."
        )
    require_finite(values, "draws", "they must be complete")
    return Factored(_Table(follow(points, values), factor(follow(values, points))))


class _Eigenfunctions(nn.Module):
    """V(s) = |Λ|^-½ U* K(x, s), for some of the eigenvalues of a Hermitian Gram matrix."""

    x: Tensor
    weights: Tensor

    def __init__(self, kernel: OperatorKernel, x: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.kernel = kernel
        self.register_buffer("x", x)
        self.register_buffer("weights", pack(weights))

    def forward(self, s: Tensor) -> Tensor:
        terms = self.kernel.terms(matching_points(s, self.x, self.kernel), self.x)
        return total(term.matmul(unpack(self.weights)) for term in terms).mH


@torch.no_grad()
def split(kernel: Kernel, x: ArrayLike) -> Signed:
    """A Hermitian kernel as K1 - K2 on x: the positive and negative parts of its Gram matrix.

    Both parts are positive kernels everywhere. Their difference is `kernel` wherever one of the
    two arguments lies in the span of the sample.

    Args:
        kernel: a kernel with K(s, t) = K(t, s)*, which need not be positive.
        x: the sample, (n,) or (n, p).

    Returns:
        The difference, whose `positive` and `negative` are K1 and K2.

    Raises:
        TypeError: if `kernel` is not a kernel.
        ValueError: if x is empty or not finite.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> first, second = (kernels.Separable(RBFKernel(), torch.diag(v)) for v in torch.eye(2))
        >>> parts = dilation.split(first - second, [0.0, 1.0])
        >>> parts.positive.blocks([0.0], [0.0])[0, 0].diagonal().round().tolist()
        [1.0, 0.0]
    """
    kernel = frozen(kernel, x)
    points = sample_points(kernel, x)
    spectrum = Spectrum.of(kernel.terms(points, points), signed=True)
    weights = spectrum.dual.synthesise(torch.diag(spectrum.values.abs().rsqrt()))
    weights = weights.unflatten(0, (len(points), kernel.output_space(points).d))
    positive = spectrum.values > 0
    parts = (_Eigenfunctions(kernel, points, weights[..., k]) for k in (positive, ~positive))
    return Signed(*(_Sampled(part, kernel.encode) for part in parts))
