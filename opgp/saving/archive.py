"""The file: a NumPy archive of arrays, one of which is a JSON document."""

import io
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 2
"""Raise it when a declared name or argument changes, and migrate the older documents."""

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
    """The document and the arrays. It raises a `ValueError` for a damaged or newer file."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            with zipfile.ZipFile(file) as archive:
                entries = archive.infolist()
                if sum(max(e.file_size, e.compress_size) for e in entries) > size:
                    raise ValueError("its entries are larger than the file")
                if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
                    raise ValueError("it is compressed")
                document = json.loads(_array(archive, _DOCUMENT, size).tobytes())
                newer = document["version"] > VERSION
                count = 0 if newer else len(entries) - 1
                arrays = [_array(archive, str(i), size) for i in range(count)]
        except Exception as error:  # Neither zipfile nor NumPy has one error for bad input.
            raise ValueError(
                f"{path} is not a model saved by opgp, or it is truncated or damaged ({error})."
            ) from error
    if newer:
        raise ValueError(
            f"{path} has format version {document['version']}, and this opgp reads up to "
            f"{VERSION}. Upgrade opgp."
        )
    return document, arrays


def _array(archive: zipfile.ZipFile, name: str, size: int) -> np.ndarray:
    """Reading an entry to its end verifies its checksum, so that comes before any parsing."""
    content = archive.read(f"{name}.npy")
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, by_columns, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.kind not in "biufc" or max(shape, default=0) > size:
        raise ValueError(f"entry {name} is no array of numbers that fits in the file")
    values = np.frombuffer(content, dtype, offset=stream.tell())
    return values.reshape(shape, order="F" if by_columns else "C").copy("K")
