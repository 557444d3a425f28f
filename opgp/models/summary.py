"""What a model learned, as text in the user's units."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.arrays import correlation
from ..kernels import Bump, Coupling, Covariance, OwnKernels, Triangular, VaryingNoise
from ..kernels.couplings import Fixed, Lifted
from ..kernels.own import Loadings, TriangularNoise
from ..likelihoods.outputs import Likelihoods
from .linear import LinearMean

_LISTED = 10  # outliers

_SHOWN = {Bump: ("centre", "width"), OwnKernels: ("units",), Triangular: ("units", "mixing")}
"""What stands for the parameters of these kernels, which mean little by themselves."""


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
    yield f"{label + ': ':<14}{head.strip() if not rest else head[1:].lstrip()}"
    yield from (" " * 14 + line.lstrip() for line in rest)


def listing(label: str, names: Iterable[object]) -> Iterator[str]:
    """Names in the order of the numbers below. One that could be misread is quoted."""
    texts = (
        text if text.isprintable() and "," not in text else repr(text) for text in map(str, names)
    )
    yield f"{label + ':':<14}{', '.join(texts)}"


def describe_covariance(matrix: Tensor) -> Iterator[str]:
    yield from numbers("deviation", matrix.diagonal().real.sqrt())
    if len(matrix) > 1:
        yield from numbers("correlation", correlation(matrix), "+.2f")


def indented(lines: Iterator[str]) -> Iterator[str]:
    return ("  " + line for line in lines)


def describe(module: nn.Module) -> Iterator[str]:
    """The module's name, then its constrained parameters and its children, indented."""
    if isinstance(module, Covariance | Fixed | Lifted | TriangularNoise):
        yield type(module).__name__
        yield from indented(describe_covariance(module.matrix))
        return
    if not isinstance(module, Kernel | Coupling):
        yield f"{type(module).__name__}, {sum(p.numel() for p in module.parameters())} parameters"
        return
    yield type(module).__name__ + (f", nu={module.nu}" if hasattr(module, "nu") else "")
    raws = {n.removeprefix("raw_"): raw for n, raw in module.named_parameters(recurse=False)}
    for name in _SHOWN.get(type(module), raws):
        yield from indented(
            numbers(name, getattr(module, name) if hasattr(module, name) else raws[name])
        )
    for name in {"factor", "transform"} & set(dir(module)):
        if isinstance(value := getattr(module, name), Tensor) and not value.requires_grad:
            yield from indented(numbers(name, value))
    children = (
        part for c in module.children() for part in (c if isinstance(c, nn.ModuleList) else [c])
    )
    for child in (child for child in children if not isinstance(child, Loadings)):
        if isinstance(child, Kernel | Coupling) or any(True for _ in child.parameters()):
            yield from indented(describe(child))


def describe_mean(model: Any) -> Iterator[str]:
    if isinstance(model.mean, LinearMean):
        yield "Linear mean, with standard errors"
        yield from indented(iter(str(model.coefficients).splitlines()))
        return
    yield "Mean"
    function = model.mean.function
    constant = numbers("constant", model.mean.constant)
    yield from indented(constant if function is None else iter([" ".join(repr(function).split())]))


def describe_aside(model: Any) -> Iterator[str]:
    """Outliers by the labels of their rows and columns, or else by their positions."""
    data, aside, names = model.data, model.aside, model.schema.outputs
    if count := int(aside.outliers.sum()):
        yield f"Set aside as {'outliers' if count > 1 else 'an outlier'}: {count:,}"
    for row, column in aside.outliers.nonzero()[:_LISTED].tolist():
        place = f"row {row if model.index is None else model.index[row]}"
        if names and model.schema.task is not None:
            place += f", {names[int(data.directions[row, column].abs().argmax())]}"
        elif names and len(names) == data.values.shape[1]:
            place += f", column {names[column]}"
        elif data.y.ndim > 1:
            place += f", column {column}"
        yield f"  {place}: {data.values[row, column].item():.4g}"
    if count > _LISTED:
        yield f"  and {count - _LISTED:,} more, which model.outliers marks"
    if copies := int(aside.copies.sum()):
        yield f"Rows set aside as pasted copies of earlier ones: {copies:,}"


def describe_variation(model: Any) -> Iterator[str]:
    """The range over the data of noise that varies."""
    noise, inputs = model.learned_noise, model.schema.inputs
    for part in noise.modules():
        if isinstance(part, VaryingNoise):
            yield from listing(
                "varies with", (inputs[i] if inputs else f"x{i}" for i in part.columns)
            )
            deviations = noise.at(model.data.x).diagonal(dim1=1, dim2=2).real.sqrt()
            yield from numbers("lowest", deviations.amin(0))
            yield from numbers("highest", deviations.amax(0))


def describe_likelihoods(model: Any) -> Iterator[str]:
    for name, one in zip(
        model.schema.outputs or range(model.data.d), model.likelihoods, strict=False
    ):
        raws = {key.removeprefix("raw_"): raw for key, raw in one.named_parameters(recurse=False)}
        yield from listing(str(name), [type(one).__name__, *filter(None, [one.extra_repr()])])
        for key, raw in raws.items():
            yield from indented(numbers(key, getattr(one, key, raw)))


def describe_model(model: Any) -> Iterator[str]:
    """Of an `ExactModel`."""
    scale = ", modelled on the log scale" if model.transform == "log" else ""
    yield f"ExactModel of {model.data!r}{scale}"
    for label, names in ("inputs", model.schema.inputs), ("outputs", model.schema.outputs):
        if names:
            yield from listing(label, names)
    if isinstance(model.transform, tuple):
        yield from listing("transforms", (one or "none" for one in model.transform))
    if model.aside is not None:
        yield from describe_aside(model)
    if (count := len(model.posteriors.processes)) > 1:
        yield f"Predictions average over {count} models. This is the best single one:"
    yield from describe(model.kernel)
    yield from describe_mean(model)
    if isinstance(noise := model.learned_noise, Likelihoods):
        yield "Likelihoods"
        yield from indented(describe_likelihoods(model))
        noise = noise.covariance
    if noise is not None:
        yield "Learned noise"
        matrix = noise(torch.float64)
        yield from indented(
            describe(noise) if isinstance(noise, Coupling) else describe_covariance(matrix)
        )
        yield from indented(describe_variation(model))
    for module in model.noise_modules:
        yield "Noise of the observations"
        yield from indented(describe(module))
    if model.search is not None:
        yield str(model.search)
        yield str(model.report)
