"""The labels of rows and columns: pandas' indexes, and the scalars that they hold.

pandas is imported only for a file that has its objects. Where it is missing they load as None.
"""

import contextlib
import datetime as dt
import decimal
import fractions
import sys
import uuid
import warnings
import zoneinfo
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from .registry import Call, declare

_AS_TEXT: dict[type, Callable[[str], Any]] = {
    dt.date: dt.date.fromisoformat,
    dt.time: dt.time.fromisoformat,
    decimal.Decimal: decimal.Decimal,
    uuid.UUID: uuid.UUID,
    complex: complex,
}


def describe(value: Any) -> Call:
    """A scalar or an index as a `Call`. It raises a `TypeError` for anything else."""
    if (pd := sys.modules.get("pandas")) is not None:
        if isinstance(value, pd.Index):
            kind, arguments = _index(pd, value)
            return Call(f"pandas.{kind}", arguments | {"names": label(tuple(value.names))})
        if isinstance(value, pd.Interval):
            ends = value.left, value.right
            return Call("pandas.Interval", {"ends": ends, "closed": value.closed})
        if value is pd.NaT or value is pd.NA:
            return Call("pandas.missing", {"time": value is pd.NaT})
        if isinstance(value, pd.Timestamp | pd.Timedelta | pd.Period):
            return Call("pandas.scalar", {"index": pd.Index([value])})
    if isinstance(value, np.str_ | np.bytes_):
        return Call("numpy.text", {"value": label(value.item())})
    if isinstance(value, np.generic) and value.dtype.kind in "biufcmM":
        return Call("numpy.scalar", _packed(np.array([value])))
    if isinstance(value, dt.datetime):
        text, zone = value.replace(tzinfo=None).isoformat(), _zone_name(value)
        return Call("python.datetime", {"text": text, "zone": zone, "fold": value.fold})
    if isinstance(value, dt.timedelta):
        return Call("python.timedelta", {"microseconds": value // dt.timedelta.resolution})
    if isinstance(value, fractions.Fraction):
        return Call("python.Fraction", {"ratio": value.as_integer_ratio()})
    if isinstance(value, bytes):
        return Call("python.bytes", {"text": value.hex()})
    if isinstance(value, frozenset):
        return Call("python.frozenset", {"items": label(tuple(value))})
    if type(value) in _AS_TEXT:
        return Call(f"python.{type(value).__name__}", {"text": str(value)})
    raise TypeError(f"The model holds a {type(value).__name__}, which cannot be saved.")


def label(value: Any) -> Any:
    """`value` in a form that is saved with its type, or else as its text, with a warning."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tuple):
        return tuple(map(label, value))
    try:
        return describe(value)
    except TypeError:
        warnings.warn(f"A label of type {type(value).__name__} is saved as text.", stacklevel=2)
        return str(value)


def _index(pd: Any, index: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(index, pd.RangeIndex):
        return "RangeIndex", {"range": (index.start, index.stop, index.step)}
    if isinstance(index, pd.MultiIndex):
        codes = [torch.tensor(codes) for codes in index.codes]
        return "MultiIndex", {"levels": list(index.levels), "codes": codes}
    if isinstance(index, pd.CategoricalIndex):
        options = {"categories": index.categories, "ordered": index.ordered}
        return "CategoricalIndex", {"codes": torch.tensor(index.codes), **options}
    if isinstance(index, pd.IntervalIndex):
        return "IntervalIndex", {"left": index.left, "right": index.right, "closed": index.closed}
    if isinstance(index, pd.PeriodIndex):
        return "PeriodIndex", {"ordinals": torch.tensor(index.asi8), "dtype_name": str(index.dtype)}
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        zone = _zone_name(index) if isinstance(index, pd.DatetimeIndex) else None
        times = (index if zone is None else index.tz_convert(None)).to_numpy()
        return "TimeIndex", _packed(times) | {"zone": zone, "freq": _frequency(index.freq)}
    if isinstance(index.dtype, np.dtype) and index.dtype.kind != "O":
        return "NumberIndex", _packed(index.to_numpy())
    return "Index", {"items": label(tuple(index)), "dtype_name": str(index.dtype)}


def _frequency(offset: Any) -> Call | None:
    if offset is None:
        return None
    kind = type(offset).__name__
    options = {name: value for name, value in offset.kwds.items() if name != "calendar"}
    options |= {"n": offset.n, "normalize": offset.normalize}
    with contextlib.suppress(KeyError, TypeError, ValueError, UserWarning):
        if _offset(sys.modules["pandas"], kind, options) == offset:
            with warnings.catch_warnings(action="error"):
                options = {name: label(value) for name, value in options.items()}
            return Call("pandas.offset", {"name": kind, "options": options})
    return None


def _offset(pd: Any, name: str, options: dict[str, Any]) -> Any:
    return {key: getattr(pd.offsets, key) for key in pd.offsets.__all__}[name](**options)


def _packed(array: np.ndarray) -> dict[str, Any]:
    numbers = array.view(np.int64) if array.dtype.kind in "mM" else array
    unit = str(array.dtype) if array.dtype.kind in "mM" else None
    return {"numbers": torch.from_numpy(numbers.copy()), "unit": unit}


def _unpacked(numbers: torch.Tensor, unit: str | None) -> np.ndarray:
    if unit is not None and np.dtype(unit).kind not in "mM":
        raise ValueError(f"{unit} is no unit of time")
    return numbers.numpy() if unit is None else numbers.numpy().view(unit)


def _zone_name(times: Any) -> str | float | None:
    """The zone's name in the IANA database, or else its offset from UTC in seconds."""
    if (zone := times.tzinfo) is None:
        return None
    file = getattr(zone, "_filename", "").partition("zoneinfo/")[2]  # dateutil keeps no other name.
    name = getattr(zone, "key", None) or getattr(zone, "zone", None) or file
    moment = times if isinstance(times, dt.datetime) else None
    return name or (zone.utcoffset(moment) or dt.timedelta()).total_seconds()


def _zone(name: str | float | None) -> dt.tzinfo | None:
    if isinstance(name, str):
        return zoneinfo.ZoneInfo(name)
    return None if name is None else dt.timezone(dt.timedelta(seconds=name))


def _times(pd: Any, numbers: Any, unit: str, zone: Any, freq: Any) -> Any:
    index = pd.Index(_unpacked(numbers, unit))
    index = index if zone is None else index.tz_localize("UTC").tz_convert(_zone(zone))
    with contextlib.suppress(ValueError):  # The rules of a zone may differ on this machine.
        index.freq = freq
    return index


def _objects(pd: Any, items: tuple[Any, ...], dtype_name: str) -> Any:
    index = pd.Index(list(items), dtype=object, tupleize_cols=False)
    try:
        dtype = pd.api.types.pandas_dtype(dtype_name)
        return index if isinstance(dtype, np.dtype) else index.astype(dtype)
    except (TypeError, ImportError, NotImplementedError):  # The type is another package's.
        return index


def _with_pandas(build: Callable[..., Any], /, names: Any = None, **arguments: Any) -> Any:
    """`build` takes pandas and then the arguments. An index also has `names`."""
    try:
        pd = import_module("pandas")
    except ImportError:
        return None
    result = build(pd, **arguments)
    return result if names is None else result.set_names(list(names))


_PANDAS: dict[str, Callable[..., Any]] = {
    "RangeIndex": lambda pd, range: pd.RangeIndex(*range),
    "MultiIndex": lambda pd, levels, codes: pd.MultiIndex(levels, [c.numpy() for c in codes]),
    "CategoricalIndex": lambda pd, codes, categories, ordered: pd.Index(
        pd.Categorical.from_codes(codes.numpy(), categories, ordered)
    ),
    "IntervalIndex": lambda pd, left, right, closed: pd.IntervalIndex.from_arrays(
        left, right, closed
    ),
    "PeriodIndex": lambda pd, ordinals, dtype_name: pd.Index(
        pd.arrays.PeriodArray(ordinals.numpy(), dtype=dtype_name)
    ),
    "TimeIndex": _times,
    "NumberIndex": lambda pd, numbers, unit: pd.Index(_unpacked(numbers, unit)),
    "Index": _objects,
    "offset": _offset,
    "Interval": lambda pd, ends, closed: pd.Interval(*ends, closed),
    "scalar": lambda pd, index: index[0],
    "missing": lambda pd, time: pd.NaT if time else pd.NA,
}
for _name, _build in _PANDAS.items():
    declare(f"pandas.{_name}", partial(_with_pandas, _build))

declare("numpy.scalar", lambda numbers, unit: _unpacked(numbers, unit)[0])
declare("numpy.text", lambda value: np.bytes_(value) if type(value) is bytes else np.str_(value))
declare("python.timedelta", lambda microseconds: dt.timedelta(microseconds=microseconds))
declare("python.Fraction", lambda ratio: fractions.Fraction(*map(int, ratio)))
declare("python.bytes", lambda text: bytes.fromhex(text))
declare("python.frozenset", lambda items: frozenset(items))
declare(
    "python.datetime",
    lambda text, zone, fold: dt.datetime.fromisoformat(text).replace(tzinfo=_zone(zone), fold=fold),
)
for _kind, _parse in _AS_TEXT.items():
    declare(f"python.{_kind.__name__}", partial(lambda parse, text: parse(text), _parse))
