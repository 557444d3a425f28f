"""Documents of version 1 as documents of version 2.

Version 1 holds the attributes of each module. They are read into a `Dump`, which has no code, and
from which the encoder takes arguments and values as it would from the module.
"""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import nn

from .encode import SEQUENCES, Accessor, Dump, Encoder, Own
from .own import FUNCTIONS
from .registry import Call


def from_version_1(
    document: dict[str, Any], arrays: list[np.ndarray]
) -> tuple[dict[str, Any], list[np.ndarray]]:
    record, encode = _Reader(arrays)(document["model"]), Encoder({})
    model = _regression(record["regression"])
    if (states := record.get("states")) is not None:
        search = _search(states["search"])
        model = Call("opgp.StateModel", states | {"regression": model, "search": search})
    nodes = {"model": encode(model), "probes": encode(record["probes"])}
    return nodes | {"objects": encode.objects}, encode.arrays


def _search(record: dict[str, Any] | None) -> Call | None:
    if record is None:
        return None
    trials = _calls("opgp.Trial", ("name", "score", "steps"), record["trials"])
    return Call("opgp.Search", record | {"trials": trials})


def _calls(kind: str, names: tuple[str, ...], rows: Any) -> tuple[Call, ...]:
    return tuple(Call(kind, dict(zip(names, row, strict=True))) for row in rows)


def _regression(record: dict[str, Any]) -> Call:
    data, schema, solver = record["data"], record["schema"], record["solver"]
    y, inputs = data["y"], schema["inputs"]
    has_noise = data["noise"] is not None or data["noise_covariance"] is not None
    data["y"] = y.reshape(len(y), *record["row_shape"])
    schema["inputs"] = inputs and _calls("opgp.Input", ("name", "kind", "origin"), inputs)
    if solver is not None:
        solver = Dump(f"opgp.solvers.{solver[0]}")
        vars(solver).update(record["solver"][1])
    kept = ("kernel", "mean", "likelihood", "transform", "training")
    arguments = {name: record[name] for name in kept} | {
        "data": Call("opgp.Observations", data | {"sources": record["sources"]}),
        "solver": solver,
        "levels": y if record["transform"] == "log" and has_noise else None,
        "schema": Call("opgp.Schema", schema),
        "search": _search(record["search"]),
        "fitted": record["settled"],
    }
    return Call("opgp.ExactModel", arguments)


class _Reader:
    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays
        self._seen: list[Any] = []
        self._counts: Counter[str] = Counter()

    def __call__(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in SEQUENCES:
            return SEQUENCES[kind]([self(item) for item in content])
        match kind, content:
            case "dict", pairs:
                return {self(key): self(item) for key, item in pairs}
            case "memory", _:
                return None
            case "function", name:
                return FUNCTIONS[name]
            case "method", [owner, name]:
                self(owner)
                return Accessor(__name__=name)
            case "same", position:
                return self._seen[position]
            case "tensor" | "parameter", [position, trained]:
                tensor = torch.from_numpy(self._arrays[position])
                self._seen.append(nn.Parameter(tensor, trained) if kind == "parameter" else tensor)
                return self._seen[-1]
            case "object", [name, state]:
                self._seen.append(dump := Dump(name.replace("._", ".")))
                vars(dump).update(self(state))
                return dump
            case "own", [name, state]:
                place = len(self._seen)
                self._seen.append(None)
                self._seen[place] = Own(name, self._counts[name], self(state))
                self._counts[name] += 1
                return self._seen[place]
        raise KeyError(kind)
