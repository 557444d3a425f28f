"""Starting values for GPyTorch's scalar kernels, taken from the data."""

import math

from gpytorch import Module
from gpytorch.kernels import (
    AdditiveKernel,
    CosineKernel,
    GridKernel,
    Kernel,
    LCMKernel,
    LinearKernel,
    MultitaskKernel,
    PeriodicKernel,
    ProductKernel,
    ScaleKernel,
    SpectralMixtureKernel,
)
from torch import Tensor

from .._utils.arrays import spread
from .periodogram import sinusoids
from .scalar import active


def start_scalar(
    kernel: Kernel, x: Tensor, variance: float | None = None, *, selected: bool = False
) -> None:
    """Gives untouched lengthscales the spread of x, and untouched output scales `variance`.

    `selected` says that x is already cut to the kernel's `active_dims`.
    """
    (x,) = [x] if selected else active(kernel, x)
    if hasattr(kernel, "start_from_points"):
        kernel.start_from_points(x)
    if isinstance(kernel, LinearKernel) and is_untouched(kernel.raw_variance):
        assign(kernel, "raw_variance", (variance or 1) / x.square().sum(1).mean())
    if has_open_lengthscale(kernel):
        scales, varying = spread(x), (x != x[:1]).any(0)
        if kernel.raw_lengthscale.shape[-1] == len(scales):
            assign(kernel, "raw_lengthscale", scales * max(int(varying.sum()), 1) ** 0.5)
        else:
            assign(kernel, "raw_lengthscale", (scales[varying] if varying.any() else scales).norm())
    if isinstance(kernel, ScaleKernel):  # it has taken over its child's active_dims
        if variance and is_untouched(kernel.raw_outputscale):
            assign(kernel, "raw_outputscale", x.new_tensor(variance))
        start_scalar(kernel.base_kernel, x, selected=True)
    elif isinstance(kernel, GridKernel):
        start_scalar(kernel.base_kernel, x, selected=True)
    elif isinstance(kernel, MultitaskKernel):
        start_scalar(kernel.data_covar_module, x)
    elif isinstance(kernel, LCMKernel):
        for part in kernel.covar_module_list:
            start_scalar(part, x)
    elif isinstance(kernel, AdditiveKernel | ProductKernel):
        for part in kernel.kernels:
            start_scalar(part, x, variance if isinstance(kernel, AdditiveKernel) else None)


def has_open_lengthscale(kernel: Module) -> bool:
    """Whether it has an untouched lengthscale in the units of x. A periodic kernel's has none."""
    measured = getattr(kernel, "has_lengthscale", False) and not isinstance(kernel, PeriodicKernel)
    return measured and is_untouched(kernel.raw_lengthscale)


def start_periods(kernel: Kernel, x: Tensor, y: Tensor) -> None:
    """Gives untouched periods the strongest peaks of the periodogram of y, (n, d)."""
    if isinstance(kernel, PeriodicKernel | CosineKernel) and is_untouched(kernel.raw_period_length):
        frequency = sinusoids(active(kernel, x)[0], y, 1, complex=y.is_complex())[0].abs()[0]
        half_turns = 2 if isinstance(kernel, PeriodicKernel) else 1
        wanted = (
            frequency if kernel.raw_period_length.numel() == len(frequency) else frequency.norm()
        )
        assign(kernel, "raw_period_length", half_turns * math.pi / wanted)
    elif isinstance(kernel, SpectralMixtureKernel) and is_untouched(kernel.raw_mixture_means):
        (x,) = active(kernel, x)
        peaks, widths = (
            sinusoids(x, y, kernel.num_mixtures, complex=y.is_complex())[0],
            1 / spread(x),
        )
        assign(kernel, "raw_mixture_means", peaks.abs().maximum(widths / 100)[:, None] / math.tau)
        if is_untouched(kernel.raw_mixture_scales):
            assign(kernel, "raw_mixture_scales", widths / math.tau)


def is_untouched(raw: Tensor) -> bool:
    """Whether a GPyTorch parameter is trainable and still as constructed."""
    return raw.requires_grad and not raw.any()


def assign(module: Module, name: str, value: Tensor) -> None:
    """Sets the raw parameter `name` to give `value`, wherever its constraint allows that."""
    raw = getattr(module, name)
    wanted = module.constraint_for_parameter_name(name).inverse_transform(value.to(raw))
    raw.data.copy_(wanted.where(wanted.isfinite(), raw.data))
