"""Folders that benchmarks read. Filling one takes hours, so it can be stopped and continued."""

import fcntl
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from trainer.errors import UserError
from trainer.io.files import draft_of, read_json, read_text, remove, write_json, write_text
from trainer.io.terminal import log
from trainer.models.family import Sample, SampleRequest

_FORMAT_VERSION = 1
_LONGEST_FILE_NAME = 255
_GENEVAL_KEYS = {"tag", "include", "prompt"}


class Benchmark(ABC):
    name: ClassVar[str]
    usual_samples: ClassVar[int]
    format: ClassVar[str]
    # What the benchmark knows each prompt by, whichever text is sampled for it.
    entries: Sequence[str]

    @abstractmethod
    def file(self, sample: Sample) -> Path:
        """Within the folder."""

    def former_file(self, sample: Sample) -> Path | None:
        """Return the name that release 0.1 gave the file, if that was another."""
        return None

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
            problem = self._why_not_a_name(Sample(place, samples_per_prompt - 1))
            if owners.setdefault(self._stem(place), prompt.strip()) != prompt.strip():
                problem = f"an earlier prompt has the same first {self.name_length} characters"
            if problem:
                raise UserError(
                    f"Prompt {place + 1}, {prompt!r:.60}, cannot name a file for VBench: {problem}."
                )

    def file(self, sample: Sample) -> Path:
        return Path(f"{self._stem(sample.place)}-{sample.number}.mp4")

    def former_file(self, sample: Sample) -> Path | None:
        entry = self.entries[sample.place]
        is_stripped = entry != entry.strip() and "/" not in entry
        return Path(f"{entry}-{sample.number}.mp4") if is_stripped else None

    def _stem(self, place: int) -> str:
        """Some of VBench's lists have spaces at the ends of lines, and its scorer's has none."""
        return self.entries[place].strip()[: self.name_length]

    def _why_not_a_name(self, sample: Sample) -> str | None:
        prompt = self._stem(sample.place)
        if not prompt:
            return "it is blank"
        if forbidden := {"/", "\0"} & set(prompt):
            return f"it contains {min(forbidden)!r}"
        try:
            excess = len(os.fsencode(draft_of(self.file(sample)))) - _LONGEST_FILE_NAME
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
        """The lines of its evaluation_metadata.jsonl, and the prompts in them."""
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

    def file(self, sample: Sample) -> Path:
        return Path(f"{sample.place:05d}/samples/{sample.number:05d}.png")

    def other_files(self) -> dict[Path, str]:
        lines = enumerate(self.entries)
        return {Path(f"{place:05d}/metadata.jsonl"): f"{line}\n" for place, line in lines}


class BenchmarkFolder:
    """Its record lies beside it, since VBench takes any file in the folder for a video."""

    def __init__(self, request: SampleRequest, benchmark: Benchmark) -> None:
        self._request, self._benchmark = request, benchmark
        self._path = request.output.resolve()
        self._record = Path(f"{self._path}.sampling.json")

    @contextmanager
    def missing(self, settings: Mapping[str, Any]) -> Iterator[dict[Sample, Path]]:
        """Yield the files still to be made. `settings` are whatever else shapes a sample."""
        ranks = self._request.ranks
        with ExitStack() as held:
            missing = ranks.on_leader(lambda: self._begin(settings, held))
            yield missing
            ranks.gather(None)  # The lock is held until every rank is done.
        log.info(f"{self._path} is complete. {len(missing):,} samples are new.")

    def _begin(self, settings: Mapping[str, Any], held: ExitStack) -> dict[Sample, Path]:
        request, benchmark = self._request, self._benchmark
        self._lock(held)
        prompts = [list(pair) for pair in zip(benchmark.entries, request.prompts, strict=True)]
        settings = {"layout": benchmark.name, **settings}
        # In a folder without our record, they are another command's.
        drafts = set(self._path.rglob(draft_of(Path("*")).name) if self._record.exists() else ())
        if set(self._path.iterdir()) - drafts:
            prompts = self._continued(settings, prompts)
        for draft in drafts:
            remove(draft)
        record = {"format_version": _FORMAT_VERSION, "settings": settings, "prompts": prompts}
        write_json(self._record, record)
        for name, text in benchmark.other_files().items():
            if not (self._path / name).exists():
                write_text(self._path / name, text)

        owners: dict[Path, Sample] = {}
        for sample in request.samples():
            path = self._path / benchmark.file(sample)
            owners.setdefault(path, sample)
            if (former := benchmark.former_file(sample)) and not path.exists():
                with suppress(OSError):
                    (self._path / former).rename(path)
        if repeats := len(request.prompts) - len(owners) // request.samples_per_prompt:
            log.info(f"Left out {repeats:,} prompts that repeat an earlier one, and so its files.")
        return {sample: path for path, sample in owners.items() if not path.exists()}

    def _continued(self, settings: dict[str, Any], prompts: list[list[str]]) -> list[list[str]]:
        """The longer list of prompts, if the folder's files were made as these would be."""
        advice = "Choose another --output."
        if not self._record.exists():
            raise UserError(
                f"{self._path} is not empty, and there is no {self._record.name} beside it to say "
                f"how its files were made. {advice}"
            )
        record = read_json(self._record)
        is_whole = [type(record.get(key)) for key in ("settings", "prompts")] == [dict, list]
        if record.get("format_version") != _FORMAT_VERSION or not is_whole:
            raise UserError(f"{self._record} is damaged, or from a newer release. {advice}")
        # The first records have no digest of all the weights.
        before = {"model_content": settings.get("model_content")} | record["settings"]
        earlier = record["prompts"]
        changes = [
            f"{key} was {before.get(key)!r} and is now {settings.get(key)!r}"
            for key in settings | before
            if before.get(key) != settings.get(key)
        ]
        pairs = enumerate(zip(earlier, prompts, strict=False), 1)
        changes += [f"prompt {n} was {then!r:.200}" for n, (then, now) in pairs if then != now][:1]
        if changes:
            raise UserError(f"{self._path} was sampled otherwise: {'; '.join(changes)}. {advice}")
        return max(earlier, prompts, key=len)

    def _lock(self, held: ExitStack) -> None:
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"{self._path} cannot be written: {error.strerror}.") from None
        held.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another command is sampling into {self._path}.") from None
        except OSError as error:
            log.warning(f"{self._path} cannot be locked ({error.strerror}): keep other runs out.")
