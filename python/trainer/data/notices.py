"""Warnings about data, which every epoch and every rereading would otherwise repeat."""

import math

from trainer.io.terminal import log


class Notices:
    def __init__(self, most: float = math.inf) -> None:
        self._most = most
        self._subjects: set[str] = set()

    def warn(self, message: str, subject: str = "") -> None:
        """Once per subject, which by default is the message itself."""
        if (subject or message) not in self._subjects and len(self._subjects) < self._most:
            self._subjects.add(subject or message)
            log.warning(message)
