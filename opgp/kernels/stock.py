"""GPyTorch's own kernels, and its sums, products and scales of ours, as operator-valued ones."""

from functools import reduce
from operator import mul

from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    LCMKernel,
    MultitaskKernel,
    ProductKernel,
    ScaleKernel,
)
from torch import Tensor

from ..linalg.terms import DenseTerm, total
from .algebra import OperatorKernel, Signed, scaling_of_parts
from .base import Scaling
from .scalar import active, dense_values, is_plain, lower_scalar
from .start import assign, is_untouched, start_scalar
from .symbolic import Lowered, SymbolicTerm, evaluated, modulated


def as_operator_kernel(
    kernel: Kernel, name: str = "kernel", *, signed: bool = False
) -> OperatorKernel:
    """Gives any GPyTorch kernel the methods of an `OperatorKernel`.

    Args:
        kernel: a kernel of opgp or of GPyTorch. A scalar one has one output.
        name: what an error calls it.
        signed: whether to accept a difference of kernels.

    Returns:
        `kernel` itself if it is an `OperatorKernel`, or else a view of it that shares its
        parameters.

    Raises:
        TypeError: if it is not a kernel.
        ValueError: if it has a batch shape, or holds a difference and `signed` is not set.

    Examples:
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> kernel = kernels.as_operator_kernel(RBFKernel())
        >>> kernel.blocks([0.0, 1.0, 2.0], [0.5]).shape
        torch.Size([3, 1, 1, 1])
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be an opgp or GPyTorch kernel, not {type(kernel).__name__}.")
    if not signed and any(isinstance(part, Signed) for part in kernel.modules()):
        raise ValueError(
            f"{name} is a difference of kernels, which has no process; see dilation.realize."
        )
    for part in kernel.modules():
        if isinstance(part, OperatorKernel) and type(part).forward is not OperatorKernel.forward:
            raise TypeError(
                f"{type(part).__name__} overrides forward, which only GPyTorch would call. "
                "Override blocks or structure."
            )
    if kernel.batch_shape:
        raise ValueError(f"{name} has batch shape {tuple(kernel.batch_shape)}; pass {name}[i].")
    return kernel if isinstance(kernel, OperatorKernel) else Stock(kernel)


def is_scalar(kernel: Kernel, x: Tensor) -> bool:
    return not any(
        isinstance(part, OperatorKernel) or part.num_outputs_per_input(x, x) != 1
        for part in kernel.modules()
        if isinstance(part, Kernel) and not isinstance(part, _COMBINATIONS)
    )


_COMBINATIONS = (AdditiveKernel, ProductKernel, ScaleKernel)


class Stock(OperatorKernel):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    @property
    def output_scaling(self) -> Scaling:
        if any(isinstance(part, OperatorKernel) for part in self.kernel.modules()):
            return scaling_of_parts(self)
        learned = any(isinstance(part, MultitaskKernel) for part in self.kernel.modules())
        return "each" if learned else "none"

    def structure(self, x1: Tensor, x2: Tensor) -> Lowered:
        return _lower(self.kernel, x1, x2)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        if not any(isinstance(part, OperatorKernel) for part in self.kernel.modules()):
            return super().start(x, covariance)
        self.kernel = _started(self.kernel, active(self.kernel, x)[0], covariance)
        return self


def _started(kernel: Kernel, x: Tensor, covariance: Tensor) -> Kernel:
    """x is cut to the kernel's `active_dims`."""
    if isinstance(kernel, OperatorKernel):
        return kernel.start(x, covariance)
    if is_plain(kernel, ScaleKernel) and not is_scalar(kernel, x):
        started = _started(kernel.base_kernel, x, covariance)
        if started is not kernel.base_kernel:  # the columns are not to be cut twice
            kernel.base_kernel.active_dims = None
        kernel.base_kernel = started
        if is_untouched(kernel.raw_outputscale):
            terms = evaluated(_lower(started, x[:100], x[:100], selected=True))
            size = total(term.diagonal().real for term in terms).mean(0).sum()
            assign(kernel, "raw_outputscale", covariance.trace().real / size)
    elif is_plain(kernel, AdditiveKernel, ProductKernel) and not is_scalar(kernel, x):
        share = covariance / (len(kernel.kernels) if isinstance(kernel, AdditiveKernel) else 1)
        for i, part in enumerate(kernel.kernels):
            kernel.kernels[i] = _started(part, active(part, x)[0], share)
    else:
        start_scalar(kernel, x, selected=True)
    return kernel


def _lower(kernel: Kernel, x1: Tensor, x2: Tensor, *, selected: bool = False) -> Lowered:
    """As `lower_scalar`, for any number of outputs."""
    if is_scalar(kernel, x1):
        scalar = lower_scalar(kernel, x1, x2, selected=selected)
        return (SymbolicTerm.of(scalar, x1.new_ones(1, 1)),)
    left, right = (x1, x2) if selected else active(kernel, x1, x2)
    if isinstance(kernel, OperatorKernel):
        return kernel.structure(left, right)
    if is_plain(kernel, ScaleKernel):
        terms = _lower(kernel.base_kernel, left, right, selected=True)
        return tuple(term.scale(kernel.outputscale.to(x1)) for term in terms)
    if is_plain(kernel, AdditiveKernel, LCMKernel):
        parts = kernel.covar_module_list if isinstance(kernel, LCMKernel) else kernel.kernels
        return tuple(term for part in parts for term in _lower(part, left, right))
    if is_plain(kernel, MultitaskKernel):
        coupling = kernel.task_covar_module.covar_matrix.to_dense().to(x1.dtype)
        return (SymbolicTerm.of(lower_scalar(kernel.data_covar_module, left, right), coupling),)
    if is_plain(kernel, ProductKernel):
        matrix, *others = sorted(kernel.kernels, key=lambda part: is_scalar(part, left))
        if others and is_scalar(others[0], left):
            scalar = reduce(mul, (lower_scalar(part, left, right) for part in others))
            return modulated(_lower(matrix, left, right), scalar)
    if any(isinstance(part, OperatorKernel) for part in kernel.modules()):
        raise TypeError(
            f"This {type(kernel).__name__} holds operator-valued kernels in a way that opgp cannot "
            "follow. Combine them with +, *, .congruence and .warp, or subclass OperatorKernel."
        )
    values = dense_values(kernel, x1, x2, selected=selected).to(x1.dtype)
    d = kernel.num_outputs_per_input(left, right)
    return (DenseTerm(values.reshape(*values.shape[:-2], x1.shape[-2], d, x2.shape[-2], d)),)
