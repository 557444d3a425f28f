"""Models as files. docs/saving.md describes the format."""

from .archive import read, write
from .tree import Decoder, Encoder, MissingPart

__all__ = ["Decoder", "Encoder", "MissingPart", "read", "write"]
