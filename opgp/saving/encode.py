"""Objects as JSON and arrays."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .labels import describe
from .own import ACCESSORS, is_accessor, is_function, name_of, own_parts
from .registry import BY_NAME, Call, Declaration, declaration_of, leaves, members, state_of

SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, torch.Size)}


class Dump:
    """The attributes that a module of the declared `type` had, without its class or its code."""

    __slots__ = ("__dict__", "_type")

    def __init__(self, type: str) -> None:
        self._type = type

    def __getattr__(self, name: str) -> Any:
        if name not in (held := members(self)):
            raise AttributeError(name)
        return held[name]


@dataclass
class Own:
    """The user's object at `position` among those of its name, with a module's `state_dict`."""

    name: str
    position: int
    state: dict[str, Any] | None


class Accessor(SimpleNamespace):
    """Stands for the method called `__name__`, by which a prior reaches a parameter."""


class Encoder:
    """Called with a value, it gives JSON that refers to `objects` and `arrays` by position.

    An object comes after all that it refers to. `own` has the user's objects, as from `own_parts`.
    """

    def __init__(self, own: dict[str, list[Any]]) -> None:
        self.objects: list[dict[str, Any]] = []
        self.arrays: list[np.ndarray] = []
        self._own = own
        # It keeps the objects, so that their ids stay theirs.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) in SEQUENCES.values():
            items = sorted(value) if isinstance(value, set) else value
            return {type(value).__name__: [self(item) for item in items]}
        if isinstance(value, dict):
            return {"dict": [[self(key), self(item)] for key, item in value.items()]}
        if is_function(value):
            return {"function": value.__name__}
        if id(value) not in self._seen:
            self._seen[id(value)] = self._reference(value), value
        return self._seen[id(value)][0]

    def _reference(self, value: Any) -> dict[str, int]:
        if isinstance(value, Tensor):
            self.arrays.append(value.numpy(force=True))
            kind = "parameter" if value.requires_grad else "frozen"
            return {kind if isinstance(value, nn.Parameter) else "tensor": len(self.arrays) - 1}
        node = self._node(value)
        self.objects.append({key: part for key, part in node.items() if part not in ({}, [])})
        return {"object": len(self.objects) - 1}

    def _named(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in values.items()}

    def _node(self, value: Any) -> dict[str, Any]:
        if isinstance(value, Call):
            return {"type": value.type, "args": self._named(value.args)}
        if isinstance(value, Own):
            return {"type": "own", "args": self._named(vars(value))}
        declared = BY_NAME[value._type] if isinstance(value, Dump) else declaration_of(value)
        if declared is not None:
            outer, self._own = self._own, own_parts(value) if declared.is_copy else self._own
            node, self._own = self._declared(value, declared), outer
            return node
        if not callable(value):
            return self._node(describe(value))
        same = self._own[name_of(value)]
        position = next((i for i, other in enumerate(same) if other is value), len(same))
        state = dict(value.state_dict()) if isinstance(value, nn.Module) else None
        return self._node(Own(name_of(value), position, state))

    def _declared(self, value: Any, declared: Declaration) -> dict[str, Any]:
        arguments, state = declared.arguments(value), state_of(value)
        node: dict[str, Any] = {"type": declared.name, "args": self._named(arguments)}
        values = {name: state.get(key) for name, key in declared.settings.items()}
        if declared.probe is None and "_modules" in state:
            priors, held = state.get("_priors", {}), members(value)
            given = {id(leaf) for leaf in leaves(arguments)}
            public = {n: v for n, v in state.items() if n[0] != "_" and n not in declared.omit}
            for name, member in public.items():
                if name in state["_buffers"] and isinstance(member, nn.Parameter):
                    values[name] = member.detach()
                elif name in held and name not in priors:
                    is_given = name in arguments or id(member) in given
                    values[name] = None if is_given and name in state["_modules"] else member
            known = {*held, *declared.parameters, *values, "training"}
            notes = {n: v for n, v in public.items() if n not in known and _is_data(v)}
            node["notes"] = self._named(notes)
            node["priors"] = [self._prior(name, *entry) for name, entry in priors.items()]
        return node | {"values": self._named({n: v for n, v in values.items() if v is not None})}

    def _prior(self, name: str, prior: Any, *functions: Any) -> dict[str, Any]:
        """A method of GPyTorch's is written as the name of the parameter that it reaches."""
        node = {"name": name, "prior": prior}
        for key, ending, function in zip(("read", "set"), ACCESSORS, functions, strict=True):
            is_method = isinstance(function, Accessor) or is_accessor(function)
            node[key] = function.__name__[1:].removesuffix(ending) if is_method else function
        return self._named(node)


def _is_data(value: Any) -> bool:
    plain = bool | int | float | str | set | Tensor | np.number | None
    return value is not None and all(isinstance(leaf, plain) for leaf in leaves(value))
