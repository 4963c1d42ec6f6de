"""All file access: local paths and any fsspec URL."""

from beam_tok.storage.files import Entry, Storage
from beam_tok.storage.urls import absolute, is_local, join, protocol_of

__all__ = ["Entry", "Storage", "absolute", "is_local", "join", "protocol_of"]
