"""The file: a NumPy archive of arrays, one of which is a JSON document."""

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 1
"""Raise it when a saved class changes its state, and migrate older documents in `read`."""

_DOCUMENT = "opgp"


def write(path: str | os.PathLike, document: dict[str, Any], arrays: list[np.ndarray]) -> None:
    """Either the whole new file appears, or the old one stays."""
    target = Path(path).resolve()
    text = json.dumps({"version": VERSION, **document})
    entries: dict[str, Any] = {str(i): array for i, array in enumerate(arrays)}
    entries[_DOCUMENT] = np.frombuffer(text.encode(), np.uint8)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no folder {target.parent}.")
    try:
        temporary.touch(target.stat().st_mode & 0o777 if target.is_file() else 0o666)
        with temporary.open("wb") as file:
            np.savez(file, **entries)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: str | os.PathLike) -> tuple[dict[str, Any], list[np.ndarray]]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                document = json.loads(archive[_DOCUMENT].tobytes())
                newer = document["version"] > VERSION
                count = 0 if newer else len(archive) - 1
                arrays = [archive[str(i)] for i in range(count)]
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            KeyError,
            TypeError,
            ValueError,
            OSError,
            NotImplementedError,
        ) as error:
            raise ValueError(
                f"{path} is not a model saved by opgp, or it is truncated or damaged ({error})."
            ) from error
    if newer:
        raise ValueError(
            f"{path} has format version {document['version']}, and this opgp reads up to "
            f"{VERSION}. Upgrade opgp."
        )
    return document, arrays
