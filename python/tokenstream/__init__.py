"""Shuffled, tokenised, exactly resumable batches from raw data files."""

from tokenstream._batch import Batch
from tokenstream._codes import CodeBatch, CodeStream
from tokenstream._errors import (
    DataChangedError,
    DataError,
    Error,
    FileError,
    SettingsError,
    StateError,
    TokenizerError,
    WorkerError,
)
from tokenstream._messages import printable, redact
from tokenstream._mirror import fetch
from tokenstream._packing import Packer
from tokenstream._remote import pinned_versions
from tokenstream._stream import Stream
from tokenstream._tokenizer import encode

__all__ = [
    "Batch",
    "CodeBatch",
    "CodeStream",
    "DataChangedError",
    "DataError",
    "Error",
    "FileError",
    "Packer",
    "SettingsError",
    "StateError",
    "Stream",
    "TokenizerError",
    "WorkerError",
    "encode",
    "fetch",
    "pinned_versions",
    "printable",
    "redact",
]
