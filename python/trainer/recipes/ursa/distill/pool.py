"""The pool: samples of the guided teacher, as `denoise` reads them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.engine.recipe import Stages
from trainer.errors import UserError
from trainer.io.files import atomically, discard
from trainer.io.terminal import WorkLeft, log
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.grids import write_grids
from trainer.models.ursa.prompts import split_motion
from trainer.models.ursa.sampler import Sampler
from trainer.recipes.ursa.distill.prompts import UnseenPrompts, pool_captions
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.runs.folder import RunFolder

# `denoise` reads a row group at a time, so one should be small.
_CODES_PER_ROW_GROUP = 2**22
_DAMAGE = (OSError, pa.ArrowException)


class Pool:
    """A run's pool. It grows as parts, each named for its first row, which then become one file."""

    def __init__(self, run: Path) -> None:
        self.file = run / "pool.parquet"
        self.parts = run / "pool.parts"

    def captions(self) -> list[str]:
        """Return the captions of the rows that can be read."""
        paths = [self.file] if self.file.exists() else self._part_files()
        groups = (rows for path in paths for _, rows in _sound_groups(path, ["caption"]))
        return [caption for rows in groups for caption in rows["caption"].to_pylist()]

    def is_complete(self, size: int) -> bool:
        """Read the whole file, and return whether it has `size` sound rows."""
        return _sound_rows(self.file) == size

    def grids(self) -> Tensor:
        """Return all rows' codes, flat. Only for a pool that fits in memory."""
        with pq.ParquetFile(self.file) as file:
            return _codes_of(file, range(file.metadata.num_rows))

    def first_kept_for_evaluation(
        self, settings: DistillSettings, teacher: URSACheckpoint
    ) -> str | None:
        """Name the first row whose prompt these settings take to be unseen."""
        dimo, unseen = settings.distill, UnseenPrompts(settings, teacher)
        captions = self.captions()[: dimo.target_samples]
        # A prefix may have come from the column, or be the prompt's own.
        bare = [split_motion(caption)[1] for caption in captions] if dimo.motion_column else []
        for texts in filter(None, (bare, captions)):
            rows = teacher.tokenizer.encode(texts, dimo.max_prompt_length, dimo.motion_score)
            for number, (text, ids) in enumerate(zip(texts, rows, strict=True), 1):
                if ids in unseen:
                    return f"row {number}: {text!r}"
        return None

    def start_from(self, other: "Pool", most_rows: int) -> int:
        """Take what is sound of another pool's first rows, as parts, and return how many."""
        taken = 0
        for first, rows in _sound_groups(other.file):
            if first >= most_rows:
                break
            rows = rows[: most_rows - first]
            with atomically(self._part(first)) as draft:
                pq.write_table(rows, draft, write_page_checksum=True)
            taken += len(rows)
        return taken

    def complete(
        self, settings: DistillSettings, teacher: URSACheckpoint, stages: Stages, left: WorkLeft
    ) -> None:
        """Draw the missing samples. Each depends on its row alone, and not on the ranks."""
        dimo, training, world = settings.distill, settings.training, stages.world
        if gaps := world.on_leader(partial(self._clear_gaps, dimo.target_samples)):
            log.info(f"Stage 1 of 3: drawing {sum(map(len, gaps)):,} teacher samples.")
            captions = pool_captions(settings, teacher)
            ids = teacher.tokenizer.encode(captions, dimo.max_prompt_length, dimo.pool_motion_score)
            record = dimo.teacher_record(teacher.sampling.num_inference_steps)
            network = teacher.load(compiled=training.compile)
            sampler = Sampler.of(teacher, network, record, backend=training.loss_backend)
            if dimo.pool_steps:
                sampler = replace(sampler, steps=dimo.pool_steps, corrected_jumps=True)
            size = dimo.batch_size_per_gpu
            for gap in gaps:
                row, draws = gap.start, Draws(training.seed, 0, gap, scope="pool ")
                for grids in sampler.on_ranks(ids, draws, size, world, "pool", None, left):
                    world.on_leader(
                        partial(self._add, row, captions[row : row + len(grids)], grids)
                    )
                    row += len(grids)
                    stages.stop_if_asked()
        world.on_leader(self._join)

    def _clear_gaps(self, size: int) -> list[range]:
        """Leave only sound parts that do not overlap, and return the rows that they lack."""
        if self.file.exists():
            kept = self.start_from(self, size)
            # Not removed: a read that failed today may work tomorrow.
            aside = RunFolder(self.file.parent).set_aside(self.file)
            log.warning(
                f"{self.file} is short or damaged: {kept:,} of {size:,} samples are kept. "
                f"The file has been moved to {aside}."
            )
        gaps, reached = [], 0
        for path in self._part_files():
            first, rows = int(path.stem.removeprefix("from-")), _sound_rows(path)
            if rows and reached <= first <= size - rows:
                gaps.append(range(reached, first))
                reached = first + rows
            else:
                log.warning(f"{path} is damaged or out of place, and is not used.")
                path.unlink()
        return [gap for gap in [*gaps, range(reached, size)] if gap]

    def _add(self, first: int, captions: list[str], grids: Tensor) -> None:
        with atomically(self._part(first)) as draft:
            write_grids(draft, captions, grids)

    def _join(self) -> None:
        """Join the parts into one file, which does not depend on how the rows were split."""
        parts = self._part_files()
        schema = pq.read_schema(parts[0])
        waiting = schema.empty_table()
        with (
            atomically(self.file) as draft,
            pq.ParquetWriter(draft, schema, write_page_checksum=True) as writer,
        ):
            for rows in (rows for part in parts for rows in pq.ParquetFile(part).iter_batches(64)):
                waiting = pa.concat_tables([waiting, pa.table(rows)])
                size = max(1, _CODES_PER_ROW_GROUP // len(rows["codes"][0]))
                while len(waiting) >= size:
                    writer.write_table(waiting[:size].combine_chunks())
                    waiting = waiting[size:]
            if waiting:
                writer.write_table(waiting.combine_chunks())
        discard(self.parts)

    def _part(self, first_row: int) -> Path:
        return self.parts / f"from-{first_row:09d}.parquet"

    def _part_files(self) -> list[Path]:
        return sorted(self.parts.glob(f"from-{'[0-9]' * 9}.parquet"))


class PoolRows:
    """A finished pool, of which only the captions stay in memory. It is opened at first use."""

    def __init__(self, pool: Pool, encode: Callable[[list[str]], Tensor]) -> None:
        self._pool, self._encode = pool, encode

    def draw(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """Draw a row for each sample, and return the prompts' ids and the codes."""
        path = self._pool.file
        try:
            with pq.ParquetFile(path) as file:
                rows = draws.integers("pool row", len(self._captions)).tolist()
                return self._encode([self._captions[row] for row in rows]), _codes_of(file, rows)
        except _DAMAGE as error:
            raise UserError(
                f"{path} cannot be read, and distill.image_to_video needs it: {error}"
            ) from None

    @cached_property
    def _captions(self) -> list[str]:
        return self._pool.captions()


def _codes_of(file: pq.ParquetFile, rows: Iterable[int]) -> Tensor:
    read = cache(lambda group: file.read_row_group(group, ["codes"])["codes"])
    places = (divmod(row, file.metadata.row_group(0).num_rows) for row in rows)
    codes = np.stack([read(group)[row].values.to_numpy() for group, row in places])
    return torch.from_numpy(codes).long()


def _sound_groups(path: Path, columns: list[str] | None = None) -> Iterator[tuple[int, pa.Table]]:
    """Yield each row group that can be read and matches its checksums, after its first row."""
    with suppress(*_DAMAGE), pq.ParquetFile(path, page_checksum_verification=True) as file:
        first = 0
        for group in range(file.num_row_groups):
            with suppress(*_DAMAGE):
                yield first, file.read_row_group(group, columns)
            first += file.metadata.row_group(group).num_rows


def _sound_rows(path: Path) -> int:
    """Count a file's rows, or return 0 if it is absent or any of it is damaged."""
    sound = sum(len(rows) for _, rows in _sound_groups(path))
    return sound if sound and sound == pq.read_metadata(path).num_rows else 0
