"""A posterior's factorization, kept with the frozen prior that it belongs to."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._utils.arrays import some
from .._utils.modules import evaluating
from ..kernels.symbolic import SymbolicTerm
from ..solvers.base import Conditioning
from ..solvers.problem import Problem

_PLAIN = bool, int, float, complex, str, Tensor, np.ndarray
_IGNORED = {*vars(nn.Module()), "_detached"}  # modes and bookkeeping
_COLUMNS = 3  # of the Gram matrix, by which a kernel without a formula is known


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
        return len(state) == len(self.state) and all(map(_same, state, self.state))


@torch.no_grad()
def state_of(process: nn.Module, problem: Problem) -> list[Any]:
    """All that a posterior depends on, in time linear in the points.

    That is every module's attributes and, since code may read anything, what the kernels and the
    mean give at each point. A kernel that draws its weights when first called does so here.
    """
    with evaluating(process):
        state = values_of(problem)
    for module in process.modules():
        state += type(module), *module._parameters.values(), *module._buffers.values()
        own = vars(module)
        state += (
            own[name] for name in sorted(own.keys() - _IGNORED) if isinstance(own[name], _PLAIN)
        )
    return [*state, *(tensor for tensor in problem.data.tensors if tensor.requires_grad)]


def values_of(problem: Problem) -> list[Any]:
    """The mean at every point, and each term's formula or else a few columns of its matrix."""
    x = problem.x
    values: list[Any] = [problem.mean(x)]
    for kernel in problem.kernel, *(kernel for kernel, _ in problem.noise_kernels):
        for term in kernel.lower(x, some(x, _COLUMNS)):
            if not isinstance(term, SymbolicTerm) or (products := term.scalar.products()) is None:
                values += term.tensors
                continue
            values += term.unit.tensors
            for weight, factors in products:
                values += [weight, *(v for f in factors for v in (f.nu, f.left, f.rates))]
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
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else a is b or a == b
