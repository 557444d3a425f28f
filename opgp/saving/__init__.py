"""Models as files. Higher packages `declare` their types here; docs/saving.md has the format."""

from . import labels, stock
from .files import load, save
from .registry import declare

__all__ = ["declare", "labels", "load", "save", "stock"]
