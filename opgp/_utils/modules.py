"""Calling and copying the modules that users supply."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

import gpytorch
import torch
from torch import Tensor, nn

from .arrays import with_precision
from .guards import guarded

M = TypeVar("M", bound=nn.Module)


def apply_to_points(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function`, which maps (n, p) to (n, ...), on x of shape (..., n, p).

    A module is called at the precision of its weights; the result has that of x.
    """
    weight = next(function.parameters(), x) if isinstance(function, nn.Module) else x
    points = with_precision(x.flatten(end_dim=-2), weight.dtype)
    values = function(points)
    if not isinstance(values, Tensor) or values.shape[:1] != points.shape[:1]:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"{getattr(function, '__name__', type(function).__name__)} must return a tensor with "
            f"one row for each of its {len(points)} points, but returned {found}."
        )
    return with_precision(values, x.dtype).unflatten(0, x.shape[:-1])


def without_cycle(module: gpytorch.Module) -> None:
    """Lets a module that holds much memory, and no parameter of its own, be freed at once.

    GPyTorch gives each module a hook for loading those, which refers back to the module.
    """
    module._load_state_dict_pre_hooks.clear()


def clear_caches(module: nn.Module) -> None:
    """In eval mode some of GPyTorch's kernels keep matrices, which go stale and do not copy."""
    for part in module.modules():
        if isinstance(part, gpytorch.Module):
            part._clear_cache()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a while, so that dropout is off and running statistics stay put."""
    training = [vars(part) for part in module.modules() if part.training]
    for attributes in training:
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


def snapshot(module: M, *, linked: bool) -> M:
    """A copy in eval mode that keeps today's values. If `linked`, gradients reach the original."""
    memo: dict[int, Any] = {
        id(tensor): (tensor if linked else tensor.detach()).clone()
        for tensor in (*module.parameters(), *module.buffers())
    }
    return _copy(module, memo).eval()


def independent_copy(module: M) -> M:
    """A trainable copy that shares neither values nor graph with the original."""
    return _copy(module, {id(b): b.detach().clone() for b in module.buffers()})


def _copy(module: M, memo: dict[int, Any]) -> M:
    clear_caches(module)
    # Most of a deep copy's time would go on each module's dozen empty tables of hooks.
    values = (value for part in module.modules() for value in vars(part).values())
    memo.update({id(v): OrderedDict() for v in values if type(v) is OrderedDict and not v})
    return copy.deepcopy(module, memo)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a custom backward pass that records no graph. torch's `once_differentiable` lets a second
    derivative come out wrong, where no incoming gradient needs a gradient itself."""

    @wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("opgp has first derivatives only; drop create_graph=True.")
        return backward(*arguments)

    return guarded(checked)
