"""Starting values for GPyTorch's scalar kernels, taken from the data."""

from gpytorch import Module
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from torch import Tensor

from .scalar import active


def spread(x: Tensor) -> Tensor:
    """The deviation of each column; for a constant one its size, or 1."""
    deviation, size = (x - x[:1]).std(0, correction=0), x[0].abs()
    return deviation.where(deviation > 0, size.where(size > 0, 1))


def start_scalar(
    kernel: Kernel, x: Tensor, variance: float | None = None, *, selected: bool = False
) -> None:
    """Gives untouched lengthscales the spread of x, and untouched output scales `variance`.

    `selected` says that x is already cut to the kernel's `active_dims`.
    """
    (x,) = [x] if selected else active(kernel, x)
    if kernel.has_lengthscale and is_untouched(kernel.raw_lengthscale):
        scales, varying = spread(x), (x != x[:1]).any(0)
        if kernel.raw_lengthscale.shape[-1] == len(scales):
            assign(kernel, "raw_lengthscale", scales * max(int(varying.sum()), 1) ** 0.5)
        else:
            assign(kernel, "raw_lengthscale", (scales[varying] if varying.any() else scales).norm())
    if isinstance(kernel, ScaleKernel):  # it has taken over its child's active_dims
        if variance and is_untouched(kernel.raw_outputscale):
            assign(kernel, "raw_outputscale", x.new_tensor(variance))
        start_scalar(kernel.base_kernel, x, selected=True)
    elif isinstance(kernel, AdditiveKernel | ProductKernel):
        for part in kernel.kernels:
            start_scalar(part, x, variance if isinstance(kernel, AdditiveKernel) else None)


def is_untouched(raw: Tensor) -> bool:
    """Whether a GPyTorch parameter is trainable and still as constructed."""
    return raw.requires_grad and not raw.any()


def assign(module: Module, name: str, value: Tensor) -> None:
    """Sets the raw parameter `name` to give `value`, wherever its constraint allows that."""
    raw = getattr(module, name)
    wanted = module.constraint_for_parameter_name(name).inverse_transform(value.to(raw))
    raw.data.copy_(wanted.where(wanted.isfinite(), raw.data))
