"""Values computed in pieces without a graph, whose backward pass evaluates each piece again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._utils.modules import first_order


def leaves_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that their gradients end in: parameters, and any that a closure holds."""
    found = {id(t): t for t in tensors if t.requires_grad and t.is_leaf}
    stack, seen = [t.grad_fn for t in tensors], set()
    while stack:
        if (node := stack.pop()) is None or node in seen:
            continue
        seen.add(node)
        if (leaf := getattr(node, "variable", None)) is not None:
            found[id(leaf)] = leaf
        stack += [earlier for earlier, _ in node.next_functions]
    return list(found.values())


def deferred(
    values: Sequence[Tensor],
    pieces: Sequence[tuple[Callable[..., Iterable[Tensor]], Sequence[Tensor]]],
    leaves: Sequence[Tensor],
    combine: Callable[[Tensor], Tensor] = lambda gradient: gradient,
) -> tuple[Tensor, ...]:
    """`values`, with the gradient of a sum of pieces.

    Args:
        pieces: functions with their inputs. Called with the gradients of `values` and then those
            inputs, a function yields shares of Re <gradients, values>.
        leaves: what else the functions depend on.
        combine: is applied to each finished gradient, as to add those of several processes.
    """
    inputs = {id(t): t for _, own in pieces for t in own if t.requires_grad}
    if not (torch.is_grad_enabled() and (inputs or leaves)):
        return tuple(values)
    return _Deferred.apply(values, pieces, combine, list(inputs), *inputs.values(), *leaves)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Any, pieces: Any, combine: Any, keys: list[int], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.pieces, ctx.combine, ctx.slots = pieces, combine, {key: i for i, key in enumerate(keys)}
        ctx.save_for_backward(*tensors)
        return tuple(value.clone() for value in values)

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        sums = [torch.zeros_like(tensor) for tensor in tensors]
        for function, inputs in ctx.pieces:
            fresh = [t.detach().requires_grad_(t.requires_grad) for t in inputs]
            targets = [
                (ctx.slots[id(t)], f) for t, f in zip(inputs, fresh, strict=True) if f.requires_grad
            ]
            targets += list(enumerate(tensors))[len(ctx.slots) :]
            if not (wanted := [target for _, target in targets]):
                continue
            with torch.enable_grad():
                for share in (s for s in function(*upstream, *fresh) if s.requires_grad):
                    parts = torch.autograd.grad(share, wanted, retain_graph=True, allow_unused=True)
                    for (slot, _), part in zip(targets, parts, strict=True):
                        if part is not None:
                            sums[slot] += part
        return None, None, None, None, *map(ctx.combine, sums)
