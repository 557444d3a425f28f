"""Objects from JSON and arrays, through their constructors.

A name in a file only selects an entry of the registry. What the file assigns afterwards cannot
hide a method, or change what the constructor has checked.
"""

from abc import ABC
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn

from .._utils.modules import independent_copy
from .encode import SEQUENCES
from .own import ACCESSORS, FUNCTIONS, MissingPart
from .registry import BY_NAME, Declaration, leaves, members

_ALLOWANCE = 2**16  # By this much a count may exceed what the file's own size explains.


class Decoder:
    """Builds `objects` in order. Called with JSON that refers to them, it then gives the value.

    `own` has the user's objects, as from `own_parts`. Notes that a constructor has made
    unnecessary are removed from `objects`.
    """

    def __init__(
        self, objects: list[dict[str, Any]], arrays: list[np.ndarray], own: dict[str, list[Any]]
    ) -> None:
        self._arrays, self._own = arrays, own
        self._largest = _ALLOWANCE + sum(array.nbytes for array in arrays)
        self._tensors: dict[int, Tensor] = {}
        self._built: list[tuple[Any, int]] = []
        for node in objects:
            self._paths = 1  # Sharing can describe a tree whose size is exponential in the file's.
            self._built.append((self._object(node), self._paths))
        self._paths = 0

    def __call__(self, node: Any) -> Any:
        if not isinstance(node, dict | list):
            return node
        ((kind, content),) = dict(node).items()
        if kind in SEQUENCES:
            return SEQUENCES[kind]([self(item) for item in content])
        match kind:
            case "dict":
                return {self(key): self(item) for key, item in content}
            case "function":
                return FUNCTIONS[content]
            case "object":
                value, paths = self._built[content]
                self._paths += paths
                if self._paths > _ALLOWANCE + 8 * len(self._built):
                    raise ValueError("its parts are shared too many times over")
                return value
            case "tensor" | "parameter" | "frozen":
                if content not in self._tensors:
                    tensor = torch.from_numpy(self._arrays[content])
                    if kind != "tensor":
                        tensor = nn.Parameter(tensor, requires_grad=kind == "parameter")
                    self._tensors[content] = tensor
                return self._tensors[content]
        raise KeyError(kind)

    def _named(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: self(node) for name, node in nodes.items()}

    def _object(self, node: dict[str, Any]) -> Any:
        arguments, values = (self._named(node.get(key, {})) for key in ("args", "values"))
        if node["type"] == "own":
            return self._users(**arguments)
        declared = BY_NAME[node["type"]]
        is_part = not declared.probe and issubclass(declared.kind or object, nn.Module)
        if is_part and any(type(n) is int and n > self._largest for n in leaves(arguments)):
            raise ValueError(f"{declared.name} is larger than the file")
        result = declared.construct(arguments)
        for name, attribute in declared.settings.items():
            if name in values:
                _set(result, attribute, values.pop(name))
        if not is_part:
            if values:
                raise KeyError(*values)
            return result
        given = {id(leaf) for leaf in leaves(arguments)}
        # Submodules go first, because a constraint may write its initial value to the parameter.
        for name, value in sorted(values.items(), key=lambda item: isinstance(item[1], Tensor)):
            old = members(result).get(name)
            is_given = name in arguments or id(old) in given
            if name in declared.omit or (is_given and isinstance(old, nn.Module)):
                raise ValueError(f"only the constructor of {declared.name} sets {name}")
            _assign(result, name, value, declared)
        for entry in node.get("priors", ()):
            _register_prior(result, **self._named(entry))
        for name, value in self._named(node.get("notes", {})).items():
            if name in result._parameters:  # A hook had put a plain tensor in its place.
                delattr(result, name)
            if _is_vacant(result, name) and not any(map(callable, leaves(value))):
                setattr(result, name, value)
            else:
                del node["notes"][name]
        if not node.get("notes"):
            node.pop("notes", None)
        return result

    def _users(self, name: str, position: int, state: dict[str, Any] | None) -> Any:
        if position >= len(self._own[name]):
            raise MissingPart(
                f"The model uses your own {name}, and a file holds no code. Pass it back in, as "
                "in opgp.load(path, kernel=...), mean=... or parts=[...]."
            )
        value = self._own[name][position]
        value = independent_copy(value) if isinstance(value, nn.Module) else value
        if state is not None:
            try:
                value.load_state_dict(state, assign=True)
            except RuntimeError as error:
                raise MissingPart(f"Your {name} is not built like the saved one. {error}") from None
        return value


def _is_vacant(module: nn.Module, name: str) -> bool:
    return name[0] != "_" and not hasattr(type(module), name) and not hasattr(module, name)


def _set(target: Any, attribute: str, value: Any) -> None:
    old = getattr(target, attribute)
    if not isinstance(value, Tensor if old is None else type(old)):
        raise TypeError(f"{attribute.strip('_')} cannot be a {type(value).__name__}")
    (setattr if isinstance(target, nn.Module) else object.__setattr__)(target, attribute, value)


def _family(module: nn.Module) -> type:
    """Its most general class that still says what it is for, such as `Kernel` or `Interval`."""
    general = (object, ABC, nn.Module, gpytorch.Module)
    return next((kind for kind in type(module).__mro__[::-1] if kind not in general), nn.Module)


def _assign(module: Any, name: str, value: Any, declared: Declaration) -> None:
    """Replaces a submodule, parameter or buffer by one like it, or adds one under a new name."""
    held = members(module)
    old = held.get(name)
    is_free = name == "active_dims" or name.rstrip("_0123456789") in declared.free
    if name not in held:
        fits = _is_vacant(module, name) and isinstance(value, nn.Module | Tensor)
    elif isinstance(old, nn.Module):
        fits = isinstance(value, _family(old))
    elif old is None or not isinstance(value, Tensor):
        fits = is_free and isinstance(value, Tensor)
    elif is_free or name in module._parameters:  # Only our constructors check their shapes.
        fits = old.shape == value.shape or name == "active_dims" or declared.name[:5] != "opgp."
    else:
        coarser = min(old.dtype, value.dtype, key=lambda dtype: dtype.itemsize)
        fits = old.shape == value.shape and bool(
            old.to(coarser).isclose(value.to(coarser), 0, 0, equal_nan=True).all()
        )
    if not fits or name[0] == "_":
        raise ValueError(f"the value of {name} does not go with this {declared.name}")
    parameter = name.removesuffix("_constraint")
    if isinstance(value, gpytorch.constraints.Interval) and parameter in module._parameters:
        module.register_constraint(parameter, value)
    elif isinstance(value, nn.Module | nn.Parameter):
        setattr(module, name, value)
    else:
        module._parameters.pop(name, None)
        module.register_buffer(name, value)


def _register_prior(module: Any, name: str, prior: Any, read: Any, set: Any) -> None:
    if not _is_vacant(module, name):
        raise ValueError(f"a prior cannot be called {name}")
    functions = (
        getattr(type(module), f"_{function}{ending}").__get__(module)
        if isinstance(function, str)
        else function
        for function, ending in zip((read, set), ACCESSORS, strict=True)
    )
    module.register_prior(name, prior, *functions)
