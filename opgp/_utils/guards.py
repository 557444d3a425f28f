"""Keeping torch's ambient modes away from the arithmetic."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from inspect import isfunction
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_DEVICES = "cpu", "cuda"
_PRODUCTS: Any = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def guarded(target: F) -> F:
    """Makes a function, or a class's public methods, run eagerly and at their tensors' precision.

    Autocast and TF32 products are off inside, and `torch.compile` steps around it. The transforms
    of `torch.func` get an error, as the solvers branch on values.
    """
    if isinstance(target, type):
        for name, member in vars(target).items():
            if name.startswith("_") and name != "__call__":
                continue
            if isinstance(member, property) and member.fget is not None:
                setattr(target, name, member.getter(guarded(member.fget)))
            elif isfunction(member):
                setattr(target, name, guarded(member))
        return target

    @wraps(target)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(call)(*args, **kwargs)
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                "opgp does not support vmap, jacrev or the other transforms of torch.func. Pass "
                "points in batches, (..., m, p), and use torch.autograd.grad or "
                "torch.autograd.functional.jacobian."
            )
        cast = [device for device in _DEVICES if torch.is_autocast_enabled(device)]
        coarse = [kind for kind in _PRODUCTS if kind.fp32_precision in ("tf32", "bf16")]
        if not (cast or coarse):
            return target(*args, **kwargs)
        with ExitStack() as stack:
            for device in cast:
                stack.enter_context(torch.autocast(device, enabled=False))
            for kind in coarse:
                stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
                kind.fp32_precision = "ieee"
            return target(*args, **kwargs)

    return call  # type: ignore[return-value]
