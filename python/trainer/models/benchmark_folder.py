"""Filling a benchmark's folder. That takes hours, so it can be stopped and continued."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trainer.errors import UserError, explaining_os_errors
from trainer.io.benchmarks import Benchmark, VBench
from trainer.io.files import draft_of, remove, write_text
from trainer.io.locks import lock
from trainer.io.terminal import log
from trainer.models.family import Sample, SampleRequest
from trainer.runs import migrations


class BenchmarkFolder:
    """A benchmark's folder. Its record lies beside it, since VBench takes any file for a video."""

    def __init__(self, request: SampleRequest, benchmark: Benchmark) -> None:
        self._request, self._benchmark = request, benchmark
        self._path = request.output.resolve()
        self._record = Path(f"{self._path}.sampling.json")

    @contextmanager
    def missing(self, settings: Mapping[str, Any]) -> Iterator[dict[Sample, Path]]:
        """Yield the files still to be made. `settings` are whatever else shapes a sample."""
        world = self._request.world
        with ExitStack() as held:
            missing = world.on_leader(lambda: self._begin(settings, held))
            yield missing
            world.gather(None)  # The lock is held until every rank is done.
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
        migrations.BENCHMARK.write(self._record, {"settings": settings, "prompts": prompts})
        for name, text in benchmark.other_files().items():
            if not (self._path / name).exists():
                write_text(self._path / name, text)

        owners: dict[Path, Sample] = {}
        for sample in request.samples():
            path = self._path / benchmark.file(*sample)
            owners.setdefault(path, sample)
            if isinstance(benchmark, VBench):
                migrations.rename_vbench_file(path, benchmark.entries[sample.place], sample.number)
        if repeats := len(request.prompts) - len(owners) // request.samples_per_prompt:
            log.info(f"Left out {repeats:,} prompts that repeat an earlier one, and so its files.")
        return {sample: path for path, sample in owners.items() if not path.exists()}

    def _continued(self, settings: dict[str, Any], prompts: list[list[str]]) -> list[list[str]]:
        """Return the longer list of prompts. Refuse a folder that was sampled in another way."""
        advice = "Choose another --output."
        if not self._record.exists():
            raise UserError(
                f"{self._path} is not empty, and there is no {self._record.name} beside it to say "
                f"how its files were made. {advice}"
            )
        record = migrations.BENCHMARK.read(self._record)
        if [type(record.get(key)) for key in ("settings", "prompts")] != [dict, list]:
            raise UserError(f"{self._record} is damaged. {advice}")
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
        with explaining_os_errors(f"{self._path} cannot be written"):
            self._path.mkdir(parents=True, exist_ok=True)
            (marker := self._path.with_name(f".{self._path.name}.lock")).touch()
            if not lock(marker, held):
                raise UserError(f"Another command is sampling into {self._path}.")
            held.callback(marker.unlink)
