"""Taking a kernel apart into named summands."""

import re
from collections.abc import Iterator

from gpytorch.kernels import AdditiveKernel, LCMKernel, MultitaskKernel, ScaleKernel
from torch import nn

from .algebra import Congruence, OperatorKernel, Scaled, Sum, Warped
from .categorical import Categorical
from .separable import Separable
from .stock import Stock

_LINEAR: dict[type, str | None] = {
    Sum: None,
    nn.ModuleList: None,
    AdditiveKernel: "kernels",
    LCMKernel: "covar_module_list",
    MultitaskKernel: "data_covar_module",
    ScaleKernel: "base_kernel",
    Separable: "base_kernel",
    **dict.fromkeys((Scaled, Congruence, Warped, Stock), "kernel"),
}
"""The modules that are linear in one child, with its name; or with None, the sum of them all."""


def named_summands(
    kernel: OperatorKernel, taken: tuple[str, ...] = ()
) -> dict[str, OperatorKernel]:
    """Kernels that sum to `kernel`, in the order of its terms, and share its parameters.

    A name that is `taken`, or is that of an earlier summand, gets a number.
    """
    found: dict[str, OperatorKernel] = {}
    for name, part in _split(kernel):
        unique, count = name, 1
        while unique in found or unique in taken:
            count += 1
            unique = f"{name} {count}"
        found[unique] = part  # type: ignore[assignment]
    return found


def _split(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each summand comes inside copies of all that held it, so columns and couplings apply."""
    kind = next((kind for kind in _LINEAR if _computes_as(module, kind)), None)
    if kind is None or _own_name(module):
        yield _name(module), module
        return
    child = _LINEAR[kind]
    for key in module._modules if child is None else [child]:
        for name, part in _split(module.get_submodule(key)):
            copy = object.__new__(type(module))  # `copy.copy` of a kernel would share its __dict__
            children = {"0": part} if child is None else {**module._modules, key: part}
            vars(copy).update(vars(module), _modules=children)
            yield name, copy


def _computes_as(module: nn.Module, kind: type) -> bool:
    method = "structure" if issubclass(kind, OperatorKernel) else "forward"
    own = getattr(getattr(module, method, None), "__func__", None)
    return isinstance(module, kind) and own is getattr(kind, method)


def _own_name(module: nn.Module) -> str | None:
    name = getattr(module, "name", None)
    return name if isinstance(name, str) else None


def _name(kernel: nn.Module) -> str:
    if isinstance(kernel, Categorical) and not _own_name(kernel):
        return _name(kernel.base_kernel)
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", type(kernel).__name__.removesuffix("Kernel"))
    return _own_name(kernel) or words.lower()
