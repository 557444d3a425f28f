"""GPyTorch's own kernels, and its sums, products and scales of ours, as operator-valued ones."""

from functools import reduce

import torch
from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    LCMKernel,
    MultitaskKernel,
    ProductKernel,
    ScaleKernel,
)
from torch import Tensor

from ..linalg.terms import DenseTerm, SeparableTerm, Terms, total
from .algebra import OperatorKernel, Signed, strictest
from .base import Scaling
from .scalar import active, scalar_gram
from .start import assign, is_untouched, start_scalar


def as_operator_kernel(
    kernel: Kernel, name: str = "kernel", *, signed: bool = False
) -> OperatorKernel:
    """`kernel` itself if it is one, or else a view of it that shares its parameters."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be an opgp or GPyTorch kernel, not {type(kernel).__name__}.")
    if not signed and any(isinstance(part, Signed) for part in kernel.modules()):
        raise ValueError(
            f"{name} is a difference of kernels, which has no process; see dilation.realize."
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
        parts = [part for part in self.kernel.modules() if isinstance(part, OperatorKernel)]
        if parts:
            return strictest(parts)
        return "each" if isinstance(self.kernel, MultitaskKernel | LCMKernel) else "none"

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        return _terms(self.kernel, x1, x2)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        if any(isinstance(part, OperatorKernel) for part in self.kernel.modules()):
            self.kernel = _started(self.kernel, x, covariance)
            return self
        for part in self.kernel.modules():
            if isinstance(part, MultitaskKernel):
                start_scalar(part.data_covar_module, active(part, x)[0])
        return super().start(x, covariance)


def _started(kernel: Kernel, x: Tensor, covariance: Tensor) -> Kernel:
    if isinstance(kernel, OperatorKernel):
        return kernel.started(x, covariance)
    if is_scalar(kernel, x):
        start_scalar(kernel, x)
    elif type(kernel) is ScaleKernel:
        kernel.base_kernel = _started(kernel.base_kernel, x, covariance)
        if is_untouched(kernel.raw_outputscale):
            terms = _terms(kernel.base_kernel, x[:100], x[:100])
            size = total(term.diagonal().real for term in terms).mean(0).sum()
            assign(kernel, "raw_outputscale", covariance.trace().real / size)
    elif type(kernel) in (AdditiveKernel, ProductKernel):
        share = covariance / (len(kernel.kernels) if type(kernel) is AdditiveKernel else 1)
        for i, part in enumerate(kernel.kernels):
            kernel.kernels[i] = _started(part, active(kernel, x)[0], share)
    return kernel


def _terms(kernel: Kernel, x1: Tensor, x2: Tensor) -> Terms:
    if isinstance(kernel, OperatorKernel):
        return kernel.terms(x1, x2)
    if is_scalar(kernel, x1):
        return (SeparableTerm(scalar_gram(kernel, x1, x2), x1.new_ones(1, 1)),)
    if type(kernel) is ScaleKernel:
        return tuple(t.scale(kernel.outputscale.to(x1)) for t in _terms(kernel.base_kernel, x1, x2))
    left, right = active(kernel, x1, x2)
    if type(kernel) in (AdditiveKernel, LCMKernel):
        parts = kernel.kernels if type(kernel) is AdditiveKernel else kernel.covar_module_list
        return tuple(term for part in parts for term in _terms(part, left, right))
    if type(kernel) is MultitaskKernel:
        coupling = kernel.task_covar_module.covar_matrix.to_dense().to(x1.dtype)
        return (SeparableTerm(scalar_gram(kernel.data_covar_module, left, right), coupling),)
    if type(kernel) is ProductKernel:
        scalars = [scalar_gram(k, left, right) for k in kernel.kernels if is_scalar(k, left)]
        if len(scalars) == len(kernel.kernels) - 1:
            (matrix,) = (part for part in kernel.kernels if not is_scalar(part, left))
            return tuple(
                t.hadamard(reduce(torch.mul, scalars)) for t in _terms(matrix, left, right)
            )
    if any(isinstance(part, OperatorKernel) for part in kernel.modules()):
        raise TypeError(
            f"This {type(kernel).__name__} holds operator-valued kernels in a way that opgp cannot "
            "follow. Combine them with +, *, .congruence and .warp, or subclass OperatorKernel."
        )
    d, values = kernel.num_outputs_per_input(x1, x2), kernel(x1, x2).to_dense().to(x1.dtype)
    return (DenseTerm(values.reshape(*values.shape[:-2], x1.shape[-2], d, x2.shape[-2], d)),)
