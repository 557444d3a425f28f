"""The user's own modules and functions, which a file names and the caller passes back in."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from gpytorch.utils.transforms import inv_sigmoid, inv_softplus
from torch import nn

from .registry import BY_CLASS, declaration_of, leaves

FUNCTIONS = {
    f.__name__: f for f in (torch.sigmoid, torch.exp, torch.log, inv_sigmoid, inv_softplus)
}
"""The functions that a file may name."""

ACCESSORS = ("_param", "_closure")
"""The endings of the methods by which GPyTorch's priors read and set a parameter."""

HOOKS = {name for name in vars(nn.Module()) if "hook" in name}


class MissingPart(ValueError):
    """An object of the user's that a saved model needs was not passed back in."""


def name_of(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def is_function(value: Any) -> bool:
    return any(value is function for function in FUNCTIONS.values())


def is_accessor(value: Any) -> bool:
    bound = inspect.ismethod(value) and type(value.__self__) in BY_CLASS
    return bound and value.__name__.endswith(ACCESSORS)


def own_parts(*values: Any) -> dict[str, list[Any]]:
    """The user's objects within `values`, by name. Those of one name are told apart by order."""
    found, seen = defaultdict(list), set()

    def visit(holder: Any) -> None:
        for value in leaves(holder):
            if id(value) in seen or is_function(value) or is_accessor(value):
                continue
            seen.add(id(value))
            if declared := declaration_of(value):
                held = getattr(value, "__dict__", {})
                state = declared.arguments(value) if declared.probe else held
                visit([item for name, item in state.items() if name not in HOOKS])
            elif callable(value):
                found[name_of(value)].append(value)

    visit(values)
    return found
