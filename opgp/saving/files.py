"""`save` and `load`."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.devices import on_host
from . import archive
from .budget import Budget, OverBudget
from .decode import Decoder
from .encode import Encoder
from .migration import from_version_1
from .own import MissingPart, own_parts
from .registry import declaration_of


def save(model: Any, path: str | os.PathLike) -> None:
    """Writes `model`, once it has been rebuilt from what is about to be written."""
    own = own_parts(model)
    encode = Encoder(own)
    document = {"model": encode(model), "probes": encode(_probe(model))}
    document["objects"] = encode.objects
    try:
        with torch.random.fork_rng(devices=[]), on_host():
            _rebuild(document, [array.copy() for array in encode.arrays], own)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"The model cannot be saved, because its constructors do not rebuild it ({error}). "
            "In place of changing an object's methods or fixed attributes, write a subclass."
        ) from error
    archive.write(path, document, encode.arrays)


@on_host()
def load(
    path: str | os.PathLike,
    *,
    kernel: Kernel | None = None,
    mean: Any = None,
    parts: Iterable[Any] = (),
    max_bytes: float | None = None,
) -> Any:
    """Reads a model that `save` wrote, in this or an earlier release. No code in the file is run.

    `kernel`, `mean` and `parts` are needed only if the model has classes or functions of your own.
    They are copied, and given the saved values of their parameters.

    Args:
        path: the file.
        kernel: one built as that which was fitted.
        mean: the function or module, or the simulator of a `StateModel`.
        parts: any others, such as a noise kernel.
        max_bytes: the memory that tensors may take while the model is rebuilt. By default it is
            256 MiB more than 32 times the size of the file.

    Returns:
        The `ExactModel` or `StateModel`, on the CPU.

    Raises:
        ValueError: if the file is damaged, foreign or of a newer format; if it needs more than
            `max_bytes`; or if a part of your own is missing or gives other values than it did.
        OSError: if the file cannot be opened.

    Examples:
        >>> import os, tempfile
        >>> from gpytorch.kernels import RBFKernel
        >>> import opgp
        >>> model = opgp.fit([0.0, 1.0, 2.0, 3.0], [0.1, 0.9, 1.1, 0.2], kernel=RBFKernel())
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(path := os.path.join(folder, "model.opgp"))
        ...     loaded = opgp.load(path)
        >>> loaded.predict([1.5]).mean.allclose(model.predict([1.5]).mean)
        True
    """
    document, arrays = archive.read(path)
    own = own_parts(kernel, mean, *parts)
    limit = 2**28 + 32 * os.path.getsize(path) if max_bytes is None else max_bytes
    try:
        with torch.random.fork_rng(devices=[]), Budget(limit):
            if document["version"] == 1:
                document, arrays = from_version_1(document, arrays)
            return _rebuild(document, arrays, own)
    except MissingPart:
        raise
    except OverBudget as error:
        raise ValueError(
            f"{path} was not loaded, because {error}. If you trust it, raise max_bytes."
        ) from None
    except Exception as error:  # A constructor may raise anything for arguments of the wrong kind.
        raise ValueError(f"{path} holds no model that opgp can rebuild ({error!r}).") from error


@torch.no_grad()
def _probe(model: Any, x: Tensor | None = None) -> dict[str, Tensor]:
    declared = declaration_of(model)
    if declared is None or declared.probe is None:
        raise TypeError(f"A {type(model).__name__} is not a model.")
    return declared.probe(model, x)


def _rebuild(document: dict[str, Any], arrays: list[Any], own: dict[str, list[Any]]) -> Any:
    decode = Decoder(document["objects"], arrays, own)
    model, expected = decode(document["model"]), decode(document["probes"])
    try:
        probes = _probe(model, expected.get("x"))
    except OverBudget as error:  # A few large points, such as bags of samples, can cost this much.
        warnings.warn(f"The model's values were not checked, because {error}.", stacklevel=3)
        return model
    for name, found in probes.items():
        saved = expected.get(name, found) if name == "x" else expected[name]
        sizes = saved.abs().amax(0)  # of each output
        if found.shape != saved.shape or not ((found - saved).abs() <= 1e-4 * sizes).all():
            raise MissingPart(
                f"The {name} does not give the values that it gave when the model was saved. If "
                "you passed your own, pass the one that the model was fitted with."
            )
    return model
