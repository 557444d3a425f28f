"""What a model learned, as text in the user's units."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel
from torch import Tensor, nn

from .arrays import correlation
from .kernels import Covariance, Separable, Sum


def numbers(label: str, values: Tensor, style: str = ".4g") -> Iterator[str]:
    """A labelled vector or matrix. Long axes are shortened."""

    def show(value: Any) -> str:
        return format(value, style)

    text = np.array2string(
        values.detach().cpu().squeeze().numpy(),
        formatter={"all": show},
        threshold=200,
        max_line_width=110,
    )
    head, *rest = text.replace("[", " ").replace("]", "").splitlines()
    yield f"{label + ':':<14}{head.strip() if not rest else head[1:].lstrip()}"
    yield from (" " * 14 + line.lstrip() for line in rest)


def describe_covariance(matrix: Tensor) -> Iterator[str]:
    yield from numbers("deviation", matrix.diagonal().real.sqrt())
    if len(matrix) > 1:
        yield from numbers("correlation", correlation(matrix), "+.2f")


def indented(lines: Iterator[str]) -> Iterator[str]:
    return ("  " + line for line in lines)


def describe(module: nn.Module) -> Iterator[str]:
    """The module's name, then its constrained parameters and its children, indented."""
    if isinstance(module, Covariance):
        yield "Covariance"
        yield from indented(describe_covariance(module.matrix))
        return
    if not isinstance(module, Kernel):
        yield f"{type(module).__name__}, {sum(p.numel() for p in module.parameters())} parameters"
        return
    yield type(module).__name__ + (f", nu={module.nu}" if hasattr(module, "nu") else "")
    for name, parameter in module.named_parameters(recurse=False):
        name = name.removeprefix("raw_")
        yield from indented(numbers(name, getattr(module, name, parameter)))
    if isinstance(module, Separable):
        yield from indented(describe(module.base_kernel))
        yield from indented(describe_covariance(module.coupling_matrix()))
        return
    for name in {"factor", "transform"} & set(dir(module)):
        if isinstance(value := getattr(module, name), Tensor) and not value.requires_grad:
            yield from indented(numbers(name, value))
    lists = isinstance(module, Sum | AdditiveKernel | ProductKernel)
    for child in module.kernels if lists else module.children():
        if isinstance(child, Kernel | Covariance) or any(True for _ in child.parameters()):
            yield from indented(describe(child))
