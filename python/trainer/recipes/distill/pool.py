"""The pool: samples of the guided teacher at its full step count, as `denoise` reads them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from trainer.draws import Draws
from trainer.engine.stages import Stages
from trainer.errors import UserError
from trainer.io.files import atomically, discard
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.generate import make_sampler
from trainer.models.ursa.grids import write_grids
from trainer.models.ursa.prompts import split_motion
from trainer.recipes.distill.prompts import UnseenPrompts, pool_captions
from trainer.recipes.distill.sampling import sample_in_rounds, teacher_record, teacher_steps
from trainer.recipes.distill.settings import DistillSettings
from trainer.terminal import WorkLeft, log

# `denoise` reads a row group at a time, so one should be small.
_CODES_PER_ROW_GROUP = 2**22


class Pool:
    """It grows as a folder of parts, each named for its first row, which then become one file."""

    def __init__(self, run: Path) -> None:
        self.file = run / "pool.parquet"
        self.parts = run / "pool.parts"

    def captions(self) -> list[str]:
        """Of the rows so far."""
        captions = []
        for path in [self.file] if self.file.exists() else self._part_files():
            try:
                captions += pq.read_table(path, columns=["caption"])["caption"].to_pylist()
            except (OSError, pa.ArrowException) as error:
                raise _unreadable(path, error) from None
        return captions

    def grids(self) -> Tensor:
        """All rows' codes, flat. Only for a pool that fits in memory."""
        with pq.ParquetFile(self.file) as file:
            return _codes_of(file, range(file.metadata.num_rows))

    def first_kept_for_evaluation(
        self, settings: DistillSettings, teacher: URSACheckpoint
    ) -> str | None:
        """Names the first row whose prompt these settings take to be unseen."""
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

    def start_from(self, other: "Pool", most_rows: int) -> None:
        """Take another pool's first rows."""
        with (
            atomically(self._part(0)) as draft,
            pq.ParquetFile(other.file) as source,
            pq.ParquetWriter(draft, source.schema_arrow) as writer,
        ):
            for group in range(source.num_row_groups):
                if rows := source.read_row_group(group)[:most_rows]:
                    writer.write_table(rows)
                    most_rows -= len(rows)

    def rows_so_far(self) -> int:
        return sum(_rows_of(path) for path in self._part_files())

    def complete(
        self, settings: DistillSettings, teacher: URSACheckpoint, stages: Stages, left: WorkLeft
    ) -> None:
        """Draw the missing samples. Each depends on its row alone, and not on the ranks."""
        dimo, training, world = settings.distill, settings.training, stages.world
        done = world.on_leader(self.rows_so_far)
        if done < dimo.target_samples:
            log.info(f"Stage 1 of 3: drawing {dimo.target_samples - done:,} teacher samples.")
            captions = pool_captions(settings, teacher)
            ids = teacher.tokenizer.encode(captions, dimo.max_prompt_length, dimo.pool_motion_score)
            record = teacher_record(dimo, teacher_steps(dimo, teacher))
            network = teacher.load(compiled=training.compile)
            sampler = make_sampler(teacher, network, record, backend=training.loss_backend)
            draws = Draws(training.seed, 0, range(done, len(captions)), scope="pool ")
            size = dimo.batch_size_per_gpu
            for grids in sample_in_rounds(sampler, ids, draws, size, world, "pool", work_left=left):
                world.on_leader(partial(self._add, done, captions[done : done + len(grids)], grids))
                done += len(grids)
                stages.stop_if_asked()
        world.on_leader(self._join)

    def _add(self, first: int, captions: list[str], grids: Tensor) -> None:
        with atomically(self._part(first)) as draft:
            write_grids(draft, captions, grids)

    def _join(self) -> None:
        """The file is the same however the rows were split into parts."""
        parts = self._part_files()
        schema = pq.read_schema(parts[0])
        waiting = schema.empty_table()
        with atomically(self.file) as draft, pq.ParquetWriter(draft, schema) as writer:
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
        return sorted(self.parts.glob("from-*.parquet"))


class PoolByPrompt:
    """A finished pool, of which only the captions stay in memory. It is opened at first use."""

    def __init__(self, pool: Pool, encode: Callable[[list[str]], Tensor]) -> None:
        self._pool, self._encode = pool, encode

    def draw(self, draws: Draws, most: int) -> tuple[Tensor, Tensor]:
        """A prompt's ids, and the codes of some of its samples."""
        shared = replace(draws, samples=range(1))
        with self._opened("pairing") as file:
            caption, rows = self._prompts[int(shared.uniform("prompt")[0] * len(self._prompts))]
            order = shared.uniform("rows", len(rows))[0].argsort()[:most]
            return self._encode([caption]), _codes_of(file, (rows[n] for n in order))

    def draw_each(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """A row for each sample: the prompts' ids, and the codes."""
        with self._opened("distill.image_to_video") as file:
            rows = draws.integers("pool row", len(self._prompts)).tolist()
            return self._encode([self._prompts[row][0] for row in rows]), _codes_of(file, rows)

    @contextmanager
    def _opened(self, user: str) -> Iterator[pq.ParquetFile]:
        path = self._pool.file
        try:
            with pq.ParquetFile(path) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{path} cannot be read, and {user} needs it: {error}") from None

    @cached_property
    def _prompts(self) -> list[tuple[str, list[int]]]:
        """For each row, its caption and all the rows that have it."""
        captions, rows = self._pool.captions(), defaultdict(list)
        for row, caption in enumerate(captions):
            rows[caption].append(row)
        return [(caption, rows[caption]) for caption in captions]


def _codes_of(file: pq.ParquetFile, rows: Iterable[int]) -> Tensor:
    read = cache(lambda group: file.read_row_group(group, ["codes"])["codes"])
    places = (divmod(row, file.metadata.row_group(0).num_rows) for row in rows)
    codes = np.stack([read(group)[row].values.to_numpy() for group, row in places])
    return torch.from_numpy(codes).long()


def _rows_of(part: Path) -> int:
    try:
        return pq.read_metadata(part).num_rows
    except (OSError, pa.ArrowException) as error:
        raise _unreadable(part, error) from None


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{path} cannot be read: {error}\nRemove it and any later parts, to draw them again."
    )
