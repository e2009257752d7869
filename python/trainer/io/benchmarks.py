"""The files that the scorers of VBench and GenEval read."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from trainer.errors import UserError
from trainer.io.files import draft_of, read_text

_LONGEST_FILE_NAME = 255
_GENEVAL_KEYS = {"tag", "include", "prompt"}


class Benchmark(ABC):
    name: ClassVar[str]
    usual_samples: ClassVar[int]
    format: ClassVar[str]
    # What the benchmark knows each prompt by, whichever text is sampled for it.
    entries: Sequence[str]

    @abstractmethod
    def file(self, place: int, number: int) -> Path:
        """Return the path, within the folder, of sample `number` of the prompt at `place`."""

    def other_files(self) -> dict[Path, str]:
        return {}


class VBench(Benchmark):
    name, usual_samples, format = "vbench", 5, "mp4"
    # The scorer looks for files under so many of a prompt's first characters.
    name_length: ClassVar[int | None] = None

    def __init__(self, prompts: Sequence[str], samples_per_prompt: int) -> None:
        self.entries = prompts
        owners: dict[str, str] = {}
        for place, prompt in enumerate(prompts):
            problem = self._why_not_a_name(place, samples_per_prompt - 1)
            if owners.setdefault(self._stem(place), prompt.strip()) != prompt.strip():
                problem = f"an earlier prompt has the same first {self.name_length} characters"
            if problem:
                raise UserError(
                    f"Prompt {place + 1}, {prompt!r:.60}, cannot name a file for VBench: {problem}."
                )

    def file(self, place: int, number: int) -> Path:
        return Path(f"{self._stem(place)}-{number}.mp4")

    def _stem(self, place: int) -> str:
        """Strip a prompt: some of VBench's lists have spaces that its scorer's list lacks."""
        return self.entries[place].strip()[: self.name_length]

    def _why_not_a_name(self, place: int, number: int) -> str | None:
        prompt = self._stem(place)
        if not prompt:
            return "it is blank"
        if forbidden := {"/", "\0"} & set(prompt):
            return f"it contains {min(forbidden)!r}"
        try:
            excess = len(os.fsencode(draft_of(self.file(place, number)))) - _LONGEST_FILE_NAME
        except UnicodeEncodeError:
            return "this locale cannot spell it. Set PYTHONUTF8=1"
        if excess > 0:
            return f"it is {excess:,} bytes too long. Long texts belong in --rewritten"
        return None


class VBench2(VBench):
    name, usual_samples, name_length = "vbench2", 3, 180


VBENCHES = {kind.name: kind for kind in (VBench, VBench2)}


class GenEval(Benchmark):
    name, usual_samples, format = "geneval", 4, "png"

    def __init__(self, lines: Sequence[str]) -> None:
        self.entries = lines

    @staticmethod
    def read(path: Path) -> tuple[list[str], list[str]]:
        """Return the lines of its evaluation_metadata.jsonl, and the prompts in them."""
        lines, prompts = read_text(path).rstrip().split("\n"), []
        for number, line in enumerate(lines, 1):
            entry: Any = None
            with suppress(ValueError, RecursionError):
                entry = json.loads(line)
            is_whole = isinstance(entry, dict) and entry.keys() >= _GENEVAL_KEYS
            if not (is_whole and isinstance(entry["prompt"], str)):
                raise UserError(
                    f"{path}, line {number}: not a JSON object with tag, include and a text "
                    "prompt. --layout geneval reads GenEval's evaluation_metadata.jsonl."
                )
            prompts.append(entry["prompt"])
        return [line.strip() for line in lines], prompts

    def file(self, place: int, number: int) -> Path:
        return Path(f"{place:05d}/samples/{number:05d}.png")

    def other_files(self) -> dict[Path, str]:
        lines = enumerate(self.entries)
        return {Path(f"{place:05d}/metadata.jsonl"): f"{line}\n" for place, line in lines}
