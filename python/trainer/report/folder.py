"""A report's folder: `index.html`, and the files that it shows, each named by its content."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from trainer.errors import UserError, explaining_os_errors
from trainer.io.files import atomically, digest

# The page has this in its head, and that is how a report's folder is known.
SIGNATURE = '<meta name="generator" content="tokenstream-trainer report">'
_NAME_LENGTH = 20
_OUR_NAMES = re.compile(rf"[0-9a-f]{{{_NAME_LENGTH}}}\.\w+")


class ReportFolder:
    """Refreshes a report in place. The old page stays whole until the new one replaces it."""

    def __init__(self, path: Path) -> None:
        self.page, self._files = path / "index.html", path / "report-files"
        self._in_use: set[Path] = set()
        with explaining_os_errors(f"--output {path} cannot be used"):
            if path.exists() and not self._is_ours():
                raise UserError(
                    f"{path} is not empty, and is not a report. Choose another --output."
                )

    def cached(self, key: object, suffix: str, write: Callable[[Path], None]) -> Path:
        """Return the file that `key` stands for. Call `write` with its path if it is not there."""
        path = self._files / f"{digest(key)[:_NAME_LENGTH]}{suffix}"
        if not path.exists():
            write(path)
        return path

    def store(self, content: bytes, suffix: str) -> str:
        """Add a file, and return its address on the page."""

        def write(path: Path) -> None:
            with atomically(path) as draft:
                draft.write_bytes(content)

        return self.include(self.cached(hashlib.sha256(content).hexdigest(), suffix, write))

    def include(self, file: Path) -> str:
        """Return a file's address on the page. A file from elsewhere is copied in."""
        if file.parent != self._files:
            return self.store(file.read_bytes(), file.suffix)
        self._in_use.add(file)
        return f"{self._files.name}/{file.name}"

    def publish(self, html: str) -> None:
        """Replace the page, and then remove the files that only earlier pages showed."""
        with atomically(self.page) as draft:
            draft.write_text(html, encoding="utf-8", errors="replace")
        for file in set(self._files.glob("*")) - self._in_use:
            if _OUR_NAMES.fullmatch(file.name):
                file.unlink(missing_ok=True)

    def _is_ours(self) -> bool:
        if self.page.exists():
            with self.page.open("rb") as file:
                return SIGNATURE.encode() in file.read(1024)
        # A first report that was interrupted has files and no page.
        return set(self.page.parent.iterdir()) <= {self._files}
