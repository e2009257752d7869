"""A stream's saved state: a position, and what must be the same for it to mean the same rows."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenstream._data import Data
from tokenstream._errors import DataChangedError, StateError

# Version 2 adds a cursor's epoch and turn. A state without them is still written as version 1.
VERSIONS = (1, 2)
# With more files than this, neighbours share a fingerprint, so that a state stays small.
_MAX_FINGERPRINTS = 32


@dataclass(frozen=True)
class Identity:
    #: The arguments that decide the order.
    settings: dict[str, Any]
    files: int
    #: A name, for messages, and a fingerprint, for each file or run of files.
    data: list[list[str]]

    @classmethod
    def of(cls, data: Data, order: Mapping[str, Any]) -> Self:
        request, files = data.request, data.files
        total = sum(source.weight for source in request.sources)
        settings = {
            **order,
            "filter": request.filter,
            "column": request.options.column,
            "columns": list(request.options.columns),
            "weights": [source.weight / total for source in request.sources],
        }
        # Moving a file from one source of a mixture to the next changes the order too.
        owners = [number for number, source in enumerate(request.sources) for _ in source.files]
        marks = [
            (owner, file.rows, file.fingerprint) for owner, file in zip(owners, files, strict=True)
        ]
        return cls.of_files(settings, [file.path.name for file in files], marks)

    @classmethod
    def of_files(cls, settings: dict[str, Any], files: list[str], marks: Sequence[object]) -> Self:
        """`marks` stand for the content of the files with these names."""
        size = -(-len(files) // _MAX_FINGERPRINTS)
        runs = []
        for start in range(0, len(files), size):
            first, *others = files[start : start + size]
            digest = hashlib.sha256(repr(marks[start : start + size]).encode()).hexdigest()[:16]
            runs.append([f"one of {first} to {others[-1]}" if others else first, digest])
        return cls(settings, len(files), runs)

    def save(self, position: int, **extra: Any) -> dict[str, Any]:
        return {
            "version": 2 if extra else 1,
            "position": position,
            **extra,
            "settings": {**self.settings},
            "files": self.files,
            "data": [list(run) for run in self.data],
        }

    def position_in(self, state: Mapping[str, Any]) -> int:
        """The position that `state` holds, if it was saved from a stream like this one."""
        try:
            if state["version"] not in VERSIONS:
                cause = f"the state is of version {state['version']!r}"
                raise StateError(f"{cause}; this tokenstream reads up to version {VERSIONS[-1]}")
            position, files = state["position"], int(state["files"])
            settings = {name: state["settings"][name] for name in self.settings}
            data = [[str(name), str(digest)] for name, digest in state["data"]]
        except StateError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            cause = f"this is not a stream's state ({error!r})"
            raise StateError(f"{cause}; pass the dict that state_dict() returned") from None
        if type(position) is not int or not 0 <= position < 2**62:
            raise StateError(f"the state's position cannot be {position!r}")

        differences = [
            f"{name}={settings[name]!r}, but this stream has {name}={ours!r}"
            for name, ours in self.settings.items()
            if settings[name] != ours
        ]
        if differences:
            raise StateError(f"the state was saved with {'; and with '.join(differences)}")
        if change := self._change_from(files, data):
            raise DataChangedError(f"the data is not what the state was saved from: {change}")
        return position

    def _change_from(self, files: int, data: list[list[str]]) -> str | None:
        if files != self.files or len(data) != len(self.data):
            change = f"there were {files} files and there are now {self.files}"
            if max(files, self.files) <= _MAX_FINGERPRINTS:
                then, now = ({name for name, _ in runs} for runs in (data, self.data))
                change += "".join(f"; {name} is gone" for name in sorted(then - now))
                change += "".join(f"; {name} is new" for name in sorted(now - then))
            return change
        changed = [
            f"{name} has changed" if name == old_name else f"{name} is in the place of {old_name}"
            for (name, digest), (old_name, old_digest) in zip(self.data, data, strict=True)
            if digest != old_digest
        ]
        return "; ".join(changed) or None
