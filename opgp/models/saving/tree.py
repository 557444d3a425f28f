"""Modules as JSON and arrays, and back.

Nothing is imported, constructed or called by a name in the file. A name selects an entry of a
table of known classes, whose instance is made empty and given its attributes. Any other object is
the user's own: only its `state_dict` is kept, and the caller passes the object back in.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gpytorch.utils.transforms import inv_sigmoid, inv_softplus
from torch import Tensor, distributions, nn

from ..._utils.modules import independent_copy
from ...kernels.radial.kernel import Memory

_MODULES = (
    *("opgp.kernels.", "opgp.models.likelihood", "opgp.joint"),
    *(f"gpytorch.{part}." for part in ("kernels", "means", "constraints", "priors", "likelihoods")),
    *(f"torch.nn.modules.{part}" for part in ("container", "linear", "activation")),
    "torch.distributions.",
)
_FUNCTIONS = {
    f.__name__: f for f in (torch.sigmoid, torch.exp, torch.log, inv_sigmoid, inv_softplus)
}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, torch.Size)}
_ACCESSORS = ("_param", "_closure")  # the methods by which GPyTorch's priors reach a parameter
_BOOKKEEPING = set(vars(nn.Module())) - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_non_persistent_buffers_set",
}


def known_classes() -> dict[str, type]:
    """By package and name, which a move to another file does not change."""
    found, stack = {}, [nn.Module, distributions.Distribution, distributions.Transform]
    while stack:
        kind = stack.pop()
        stack += kind.__subclasses__()
        if kind.__module__.startswith(_MODULES) and ".keops" not in kind.__module__:
            found[_name(kind)] = kind
    return found


def _name(kind: type) -> str:
    package = "distributions" if kind.__module__.startswith("torch.dist") else kind.__module__
    return f"{package.partition('.')[0]}.{kind.__qualname__}"


def _own_name(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


class Encoder:
    """Attributes:
    arrays: what the trees refer to by position.
    own: the user's objects, in the order in which they were met.
    """

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.own: list[Any] = []
        self._classes = set(known_classes().values())
        self._seen: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) in _SEQUENCES.values():
            items = sorted(value) if isinstance(value, set) else value
            return {type(value).__name__: [self(item) for item in items]}
        if type(value) in (dict, OrderedDict):
            return {"dict": [[self(key), self(item)] for key, item in value.items()]}
        if isinstance(value, Memory):
            return {"memory": None}
        if any(value is function for function in _FUNCTIONS.values()):
            return {"function": value.__name__}
        owner = value.__self__ if inspect.ismethod(value) else None
        if type(owner) in self._classes and value.__name__.endswith(_ACCESSORS):
            return {"method": [self(owner), value.__name__]}
        if id(value) in self._seen:
            return {"same": self._seen[id(value)][0]}
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, Tensor):
            self.arrays.append(value.numpy(force=True))
            kind = "parameter" if isinstance(value, nn.Parameter) else "tensor"
            return {kind: [len(self.arrays) - 1, value.requires_grad]}
        if type(value) in self._classes:
            state = {k: v for k, v in value.__getstate__().items() if k not in _BOOKKEEPING}
            return {"object": [_name(type(value)), self(state)]}
        if not callable(value):
            raise TypeError(f"The model holds a {type(value).__name__}, which cannot be saved.")
        self.own.append(value)
        values = dict(value.state_dict()) if isinstance(value, nn.Module) else None
        return {"own": [_own_name(value), self(values)]}


class Decoder:
    """`given` are objects in which to find the user's own, by name and in order."""

    def __init__(self, arrays: list[np.ndarray], given: Iterable[Any]) -> None:
        self.arrays, self._classes, finder = arrays, known_classes(), Encoder()
        finder([value for value in given if callable(value)])
        self._own = finder.own
        self._seen: list[Any] = []

    def __call__(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in _SEQUENCES:
            return _SEQUENCES[kind]([self(item) for item in content])
        match kind, content:
            case "dict", pairs:
                return {self(key): self(item) for key, item in pairs}
            case "memory", _:
                return Memory()
            case "function", name:
                return _FUNCTIONS[name]
            case "method", [owner, name] if name.endswith(_ACCESSORS):
                owner = self(owner)
                return getattr(type(owner), name).__get__(owner)
            case "same", position:
                return self._seen[position]
            case "tensor" | "parameter", [position, trained]:
                tensor = torch.from_numpy(self.arrays[position])
                self._seen.append(nn.Parameter(tensor, trained) if kind == "parameter" else tensor)
                return self._seen[-1]
            case "object", [name, state]:
                return self._object(self._classes[name], state)
            case "own", [name, state]:
                return self._users(name, state)
        raise KeyError(kind)

    def _object(self, kind: type, state: Any) -> Any:
        result: Any = object.__new__(kind)
        self._seen.append(result)
        if isinstance(result, nn.Module):
            nn.Module.__init__(result)
        attributes = self(state)
        if forbidden := [name for name in attributes if name in _BOOKKEEPING or name[:2] == "__"]:
            raise KeyError(forbidden[0])
        vars(result).update(attributes)
        return result

    def _users(self, name: str, state: Any) -> Any:
        place = next((i for i, value in enumerate(self._own) if _own_name(value) == name), None)
        if place is None:
            raise MissingPart(
                f"The model uses your own {name}, and a file holds no code. Pass it back in, as "
                "in opgp.load(path, kernel=...), mean=... or parts=[...]."
            )
        value = self._own.pop(place)
        self._seen.append(
            value := independent_copy(value) if isinstance(value, nn.Module) else value
        )
        if (values := self(state)) is not None:
            try:
                value.load_state_dict(values, assign=True)
            except RuntimeError as error:
                raise MissingPart(f"Your {name} is not built like the saved one. {error}") from None
        return value


class MissingPart(ValueError):
    """An object of the user's that a saved model needs was not passed back in."""
