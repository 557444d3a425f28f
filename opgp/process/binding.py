"""A posterior's factorization, kept with the frozen prior that it belongs to."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._utils.arrays import some
from .._utils.modules import evaluating
from ..kernels.radial.kernel import Memory
from ..kernels.symbolic import SymbolicTerm
from ..linalg.terms import tensors_of
from ..solvers.base import Conditioning
from ..solvers.problem import Problem

_PLAIN = bool, int, float, complex, str, bytes, np.generic, Tensor, np.ndarray
_BY_IDENTITY = type, ModuleType, FunctionType, BuiltinFunctionType
_IGNORED = {*vars(nn.Module())} - {"_parameters", "_buffers", "_modules"}  # modes and hooks
_LIBRARIES = "builtins", "abc", "typing", "torch", "gpytorch", "opgp"
_COLUMNS, _BLOCK = 3, 64  # of the Gram matrix, by which a kernel without a formula is known


@dataclass(frozen=True)
class Binding:
    """Observations that were solved under a copy of the prior, which nothing changes any more.

    Attributes:
        state: what the prior was then, as `state_of` gives it.
        captures: whether the copy reaches tensors that need gradients, as through a closure.
    """

    state: list[Any]
    given: Conditioning
    captures: bool

    def holds_for(self, state: list[Any]) -> bool:
        return is_same(state, self.state)


@torch.no_grad()
def state_of(process: nn.Module, problem: Problem) -> list[Any]:
    """All that a posterior depends on, in time linear in the points.

    That is all that its modules hold and, since code may read anything, what the kernels and the
    mean give at each point. A kernel that draws its weights when first called does so here.
    """
    with evaluating(process):
        state = values_of(problem)
    state += contents_of(process.children())
    return [
        *state,
        problem.complex,
        *(tensor for tensor in problem.data.tensors if tensor.requires_grad),
    ]


def contents_of(modules: Iterable[nn.Module]) -> list[Any]:
    state: list[Any] = []
    _add_contents(modules, state, set())
    return state


def is_same(state: list[Any], other: list[Any]) -> bool:
    return len(state) == len(other) and all(map(_same, state, other))


def _add_contents(values: Iterable[Any], state: list[Any], seen: set[int]) -> None:
    """Everything that a deep copy of `values` would freeze, and their own classes' attributes."""
    for value in values:
        if value is None or isinstance(value, _PLAIN + _BY_IDENTITY):
            state.append(value)
        elif isinstance(value, list | tuple | set | dict) and not value:
            continue
        elif id(value) not in seen and not isinstance(value, Memory):
            seen.add(id(value))
            state.append(type(value))
            _add_contents(_parts(value), state, seen)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return value
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    own = getattr(value, "__dict__", {})
    parts = [own[name] for name in sorted(own.keys() - _IGNORED)]
    for kind in _users_classes(type(value)):  # type: ignore[arg-type]
        parts += (part for name, part in vars(kind).items() if not name.startswith("_"))
    return parts


@cache
def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]


def values_of(problem: Problem) -> list[Any]:
    """The mean at every point, and each term's formula or else some entries of its matrix."""
    x = problem.x
    values: list[Any] = [problem.mean(x)]
    for kernel in problem.kernel, *(kernel for kernel, _ in problem.noise_kernels):
        opaque = False
        for term in kernel.lower(x, some(x, _COLUMNS)):
            if not isinstance(term, SymbolicTerm) or (products := term.scalar.products()) is None:
                values, opaque = [*values, *term.tensors], True
                continue
            values += term.unit.tensors
            for weight, factors in products:
                values += [weight, *(v for f in factors for v in (f.nu, f.left, f.rates))]
        if opaque:
            few = some(x, max(_BLOCK // problem.data.d, _COLUMNS))
            values += tensors_of(kernel.terms(few, few))
    return values


def kept(state: list[Any]) -> list[Any]:
    """A copy that later changes in place do not reach."""
    return [
        v.detach().clone()
        if isinstance(v, Tensor)
        else v.copy()
        if isinstance(v, np.ndarray)
        else v
        for v in state
    ]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.dtype, a.device, a.shape) == (b.dtype, b.device, b.shape) and (
            torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
        )
    if type(a) is not type(b):
        return False
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else a is b or bool(a == b)
