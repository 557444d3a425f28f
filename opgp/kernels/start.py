"""Starting values for GPyTorch's scalar kernels, taken from the data."""

import math
from collections.abc import Iterator

import torch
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
from torch import Tensor, nn

from .._utils.arrays import spread
from .periodogram import HARMONICS, detrended, mixture_peaks, periods, sinusoids
from .scalar import active
from .seasons import Season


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


def parts_with_points(
    module: nn.Module, x: Tensor, *, selected: bool = False
) -> Iterator[tuple[Kernel, Tensor]]:
    """Every kernel in `module`, with the columns of x that it acts on."""
    if isinstance(module, Kernel):
        x = x if selected else active(module, x)[0]
        yield module, x
    selects = isinstance(module, ScaleKernel | GridKernel) or hasattr(module, "selects_columns")
    for child in module.children():
        yield from parts_with_points(child, x, selected=selects)


def start_periods(kernel: Kernel, x: Tensor, y: Tensor) -> None:
    """Gives the untouched periods in a kernel successive peaks of the periodogram of y, (n, d)."""
    groups: list[tuple[Tensor, list[Kernel]]] = []  # the periodic kernels on the same columns
    for part, own in parts_with_points(kernel, x):
        if isinstance(part, SpectralMixtureKernel) and is_untouched(part.raw_mixture_means):
            _start_mixture(part, own, y)
        elif isinstance(part, Season | PeriodicKernel | CosineKernel):
            if not any(torch.equal(own, points) for points, _ in groups):
                groups.append((own, []))
            next(parts for points, parts in groups if torch.equal(own, points)).append(part)
    for points, parts in groups:
        _start_group(list(dict.fromkeys(parts)), points, y)


def _period_of(kernel: Kernel) -> tuple[str, float, int]:
    """The name of its period, how many of those a cycle lasts, and its number of harmonics."""
    if isinstance(kernel, Season):
        return "period", 1, kernel.harmonics
    return (
        ("period_length", 2, 1)
        if isinstance(kernel, CosineKernel)
        else ("period_length", 1, HARMONICS)
    )


def _start_group(parts: list[Kernel], x: Tensor, y: Tensor) -> None:
    unset, known = [], []
    for part in parts:
        name, cycle, _ = _period_of(part)
        if is_untouched(getattr(part, f"raw_{name}")):
            unset.append(part)
        else:
            known.append(cycle * getattr(part, name).flatten()[0].item())
    if not unset:
        return
    if x.shape[1] == 1:
        harmonics = max(_period_of(part)[2] for part in parts)
        lengths = [
            found.length for found in periods(x, y, len(unset), harmonics=harmonics, known=known)
        ]
        # Without a peak, a period is still in the units of x.
        lengths += [4 * spread(x).item() / k for k in range(1, len(unset) - len(lengths) + 1)]
        frequencies = math.tau / x.new_tensor(lengths)[:, None]
    else:
        frequencies = sinusoids(x, detrended(x, y), len(unset), complex=y.is_complex())[0].abs()
    for part, frequency in zip(unset, frequencies, strict=True):
        name, cycle, _ = _period_of(part)
        each = getattr(part, name).numel() == len(frequency) > 1
        assign(part, f"raw_{name}", math.tau / cycle / (frequency if each else frequency.norm()))


def _start_mixture(kernel: SpectralMixtureKernel, x: Tensor, y: Tensor) -> None:
    peaks, widths = (
        mixture_peaks(x, y, kernel.num_mixtures, complex=y.is_complex())[0],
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
