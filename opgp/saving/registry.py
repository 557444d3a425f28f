"""The closed table of the types that a file may name."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gpytorch.kernels import Kernel

_KERNEL_OPTIONS = ("ard_num_dims", "batch_shape", "active_dims")


@dataclass
class Call:
    """An object that is described by its declared type and arguments."""

    type: str
    args: dict[str, Any]


@dataclass(frozen=True)
class Declaration:
    """How the objects of one type are written and rebuilt.

    Attributes:
        name: the type's name in a file.
        kind: the class, or None for a type that is written only as a `Call`.
        build: the constructor, or a function that calls it. Its signature names the arguments.
        readers: functions of the object, for the arguments that it does not keep under their own
            names. None in place of a function leaves the argument at its default.
        free: the buffers that change after construction. A file's other buffers must equal those
            that the constructor makes.
        omit: the buffers and submodules that only the constructor sets.
        settings: for state that no argument sets, its public name and its attribute.
        probe: for a model, a function of it and of optional points. It gives the points as "x",
            and by name the values there that a loaded model must reproduce.
        is_copy: whether the user's objects within it are copies of the model's, in the same order.
    """

    name: str
    kind: type | None
    build: Callable[..., Any]
    readers: Mapping[str, Callable[[Any], Any] | None] = field(default_factory=dict)
    free: tuple[str, ...] = ()
    omit: tuple[str, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    probe: Callable[..., dict[str, Any]] | None = None
    is_copy: bool = False

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The arguments that a file may give. Priors and constraints are registered afterwards."""
        found = dict(inspect.signature(self.build).parameters)
        if "kwargs" in found and self.kind and issubclass(self.kind, Kernel):
            only = inspect.Parameter.KEYWORD_ONLY
            found = {n: inspect.Parameter(n, only, default=None) for n in _KERNEL_OPTIONS} | found
        return {
            name: parameter
            for name, parameter in found.items()
            if self.readers.get(name, not name.endswith(("prior", "_constraint")))
            and name not in ("args", "kwargs", "device", "dtype")
        }

    def arguments(self, value: Any) -> dict[str, Any]:
        """Those from which `value` is built. A None that is also the default is left out."""
        state, found = state_of(value), {}
        for name, parameter in self.parameters.items():
            if reader := self.readers.get(name):
                found[name] = reader(value)
            elif kept := [key for key in (f"_{name}", name) if key in state]:
                found[name] = state[kept[0]]
            if found.get(name) is None and parameter.default is None:
                found.pop(name, None)
        return found

    def construct(self, arguments: dict[str, Any]) -> Any:
        if self.kind is None:  # The function is ours, and takes only what a file may give.
            return self.build(**arguments)
        named, listed = {}, ()
        for name, value in arguments.items():
            if self.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
                listed = value
            else:
                named[name] = value
        return self.build(*listed, **named)


BY_NAME: dict[str, Declaration] = {}
BY_CLASS: dict[type, Declaration] = {}


def declare(
    kind: type | str,
    build: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    free: tuple[str, ...] = (),
    omit: tuple[str, ...] = (),
    settings: Mapping[str, str] | None = None,
    probe: Callable[..., dict[str, Any]] | None = None,
    is_copy: bool = False,
    **readers: Callable[[Any], Any] | None,
) -> None:
    """Lets files hold the class `kind`, or the type of that name. See `Declaration`.

    A class is named by its package and its own name, which a move to another file does not change.
    """
    if isinstance(kind, str):
        assert build is not None
        BY_NAME[kind] = Declaration(kind, None, build)
        return
    name = name or f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    BY_NAME[name] = BY_CLASS[kind] = Declaration(
        name, kind, build or kind, readers, free, omit, settings or {}, probe, is_copy
    )


def declaration_of(value: Any) -> Declaration | None:
    """A subclass of a model is saved as that model. Any other subclass is the user's own."""
    inherited = (BY_CLASS[kind] for kind in type(value).__mro__ if kind in BY_CLASS)
    return next((d for d in inherited if d.probe or d.kind is type(value)), None)


def members(value: Any) -> dict[str, Any]:
    """A module's own submodules, parameters and buffers."""
    tables = (vars(value).get(name, {}) for name in ("_modules", "_parameters", "_buffers"))
    return {name: member for table in tables for name, member in table.items()}


def state_of(value: Any) -> dict[str, Any]:
    """What an object holds by name, without its methods and properties."""
    if hasattr(value, "_asdict"):
        return value._asdict()
    return vars(value) | members(value) if hasattr(value, "__dict__") else {}


def leaves(value: Any) -> Iterator[Any]:
    """What nested lists, tuples and dictionaries hold."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value
