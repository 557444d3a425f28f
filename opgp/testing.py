"""A conformance check for kernels, yours included."""

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ._utils.arrays import ArrayLike
from ._utils.modules import independent_copy
from .kernels import OperatorKernel, as_operator_kernel
from .linalg.matrices import mm, real_form, white_noise


def check_kernel(
    kernel: Kernel, x: ArrayLike, *, trials: int = 5, generator: torch.Generator | None = None
) -> None:
    """Checks a copy of `kernel` on a few points x, at its parameters and at `trials` random ones.

    It must be Hermitian and positive semidefinite, even with a point repeated; agree with itself
    on subsets, as a lazy operator and through GPyTorch; and have finite gradients in its
    parameters that match finite differences.

    Args:
        kernel: an operator-valued kernel, or a GPyTorch kernel. It is not changed.
        x: points, (n,) or (n, p), or of any kind that the kernel encodes.
        trials: how many random settings of the parameters to try.
        generator: the source of those settings. Without one they are always the same.

    Raises:
        AssertionError: naming the property that fails.

    Examples:
        >>> import opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.Separable(RBFKernel(), opgp.Covariance(2))
        >>> opgp.testing.check_kernel(kernel, [0.0, 0.4, 1.0], trials=1)
    """
    generator = generator or torch.Generator().manual_seed(0)
    copy = independent_copy(as_operator_kernel(kernel)).double()
    points = copy.encode(x).detach().double()
    points = torch.cat([points, points[:1]])
    parameters = [p for p in copy.parameters() if p.requires_grad]
    start = [p.detach().clone() for p in parameters]
    for trial in range(trials + 1):
        where = "at random parameters" if trial else "at its parameters"
        for parameter, value in zip(parameters, start, strict=True):
            shift = white_noise(*value.shape, like=value, generator=generator)
            parameter.data = value + shift if trial else value.clone()
        with torch.no_grad():
            _check_values(copy, points, generator, where)
        if parameters:
            _check_gradient(copy, points, parameters, generator, where)


def _require(error: Tensor, scale: Tensor, failure: str, tolerance: float = 1e-9) -> None:
    if not error <= tolerance * scale:
        raise AssertionError(
            f"The kernel {failure}: off by {error:.3g}, on a scale of {scale:.3g}."
        )


def _check_values(
    kernel: OperatorKernel, x: Tensor, generator: torch.Generator, where: str
) -> None:
    blocks = kernel.blocks(x, x)
    n, _, d, _ = blocks.shape
    dense = blocks.transpose(1, 2).reshape(n * d, n * d)
    scale = dense.abs().max()
    _require((dense - dense.mH).abs().max(), scale, f"is not finite and Hermitian {where}")
    values = torch.linalg.eigvalsh(dense)
    _require(-values[0], values[-1], f"is not positive semidefinite {where}")
    rhs, lazy = white_noise(n * d, 2, like=dense, generator=generator), kernel.gram(x)
    real = real_form(dense) / 2 if dense.is_complex() else dense
    for name, actual, expected in [
        ("on a subset of the points", kernel.blocks(x[1:], x[:2]), blocks[1:, :2]),
        ("as a lazy product", lazy @ rhs, mm(dense, rhs)),
        ("as a lazy slice", lazy[d:, : 2 * d].to_dense(), dense[d:, : 2 * d]),
        ("through GPyTorch", kernel(x).to_dense(), real),
        ("on its diagonal", kernel(x, diag=True), real.diagonal()),
    ]:
        error = (actual - expected).abs().max()
        _require(error, scale * n, f"differs from its own blocks {name}, {where}")


def _check_gradient(
    kernel: OperatorKernel, x: Tensor, parameters: list, generator: torch.Generator, where: str
) -> None:
    blocks = kernel.blocks(x, x)
    weights = white_noise(*blocks.shape, like=blocks.detach(), generator=generator)
    value = (blocks * weights).real.sum()
    if not value.requires_grad:
        raise AssertionError("The kernel has parameters, but its blocks carry no gradient to them.")
    gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        start = parameter.data
        step, ends = 1e-5 * white_noise(*start.shape, like=start, generator=generator), []
        for sign in (1, -1):
            parameter.data = start + sign * step
            ends.append((kernel.blocks(x, x).detach() * weights).real.sum())
        parameter.data = start
        slope = (ends[0] - ends[1]) / 2
        scale = slope.abs() + 1e-5 * blocks.detach().norm()
        error = ((gradient * step).sum() - slope).abs()
        _require(error, scale, f"has a wrong gradient {where}", 1e-4)
