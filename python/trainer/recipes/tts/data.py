"""Shards as batches, for training and for evaluation."""

import dataclasses
import hashlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import tokenstream
from trainer.compute.world import World
from trainer.data.memo import rows_identity
from trainer.data.planned_stream import PlannedStream, group_by_length, pack
from trainer.data.streams import opening, reader_threads
from trainer.errors import UserError
from trainer.io.locations import folder_of
from trainer.io.terminal import Notices, log
from trainer.models.omnivoice.checkpoint import DataCodec, Origin
from trainer.models.omnivoice.inputs import Codes, Conditions, Inputs, Processor, Utterance, collate
from trainer.recipes.tts.settings import BatchingSettings, TTSSettings
from trainer.recipes.tts.shards import Repeats, read_data_config

_FAULTS_TO_NAME = 100


def _data_config(settings: TTSSettings) -> str:
    if not settings.tts.data_config:
        raise UserError(
            "The data config is not set. Pass tts.data_config=FILE, "
            "or with OmniVoice's training JSON data_config=FILE."
        )
    return settings.tts.data_config


def read_splits(settings: TTSSettings) -> dict[str, Repeats]:
    return read_data_config(_data_config(settings), settings.dataloader.cache_dir)


class Window:
    def __init__(
        self,
        rows: tokenstream.CodeBatch,
        conditions: dict[int, Conditions],
        processor: Processor,
        batching: BatchingSettings,
        pad_id: int,
    ) -> None:
        self._rows, self._conditions, self._processor = rows, conditions, processor
        self._batching, self._pad_id = batching, pad_id
        # No batch has room for a sample whose label is unusable.
        lengths = [len(conditions[n]) if n in conditions else sys.maxsize for n in range(len(rows))]
        if batching.mode == "packed":
            self.batches = pack(lengths, batching.batch_tokens_per_gpu, batching.open_packs)
        else:
            self.batches = group_by_length(
                lengths,
                batching.batch_tokens_per_gpu,
                shortest=batching.min_sample_tokens,
                longest=batching.max_sample_tokens,
                most_samples=batching.max_batch_size,
            )

    def load(self, members: Sequence[int]) -> Inputs:
        samples = [
            self._processor.sample(self._conditions[member], self._rows.codes(member))
            for member in members
        ]
        if self._batching.mode == "packed":
            return collate([samples], self._pad_id, self._batching.batch_tokens_per_gpu)
        return collate([[sample] for sample in samples], self._pad_id)

    def why_dropped(self, sample: int) -> str:
        if sample not in self._conditions:
            return f"{self._rows.locate(sample)} has an unusable label."
        length, name = len(self._conditions[sample]), "batch_tokens_per_gpu"
        if self._batching.mode == "grouped":
            is_short = length < self._batching.min_sample_tokens
            name = "min_sample_tokens" if is_short else "max_sample_tokens"
        limit = getattr(self._batching, name)
        return f"{self._rows.locate(sample)} has {length:,} tokens, and {name} is {limit:,}."


class SpeechData:
    """The splits of a data config. Opening one checks all its codes against the model."""

    def __init__(self, settings: TTSSettings, origin: Origin) -> None:
        self._settings, self._origin = settings, origin
        self._root, self._splits = folder_of(_data_config(settings)), read_splits(settings)
        self._notices = Notices(_FAULTS_TO_NAME)
        self.has_dev = bool(self._splits["dev"])
        self.codec = DataCodec.beside(_data_config(settings))
        #: Of the training windows planned so far. The planner's thread replaces the whole set.
        self.languages = frozenset[str]()
        self._processor = Processor(
            settings.processor, origin.tokenizer, origin.audio.audio_mask_id
        )

    def training(self, world: World) -> PlannedStream[Inputs]:
        """Open the training stream. Each visit to a sample has draws keyed by its position."""
        training, batching = self._settings.training, self._settings.batching
        source = self._open("train", batch_size=batching.window, seed=training.seed, epochs=None)
        if unused := source.unused_labels:
            log.warning(f"{unused:,} labels have no codes in their shard's tar, and are left out.")
        if names := batching.unused_settings():
            log.warning(
                f"Batches are {batching.mode}, so these have no effect: {', '.join(names)}."
            )
        rounds = training.gradient_accumulation_steps
        log.info(
            f"Training on {source.num_rows:,} samples per epoch, {batching.mode} into "
            f"{rounds * world.size} × {batching.batch_tokens_per_gpu:,} tokens per step, "
            f"on {world.size} × {world.device.type}."
        )

        def plan(rows: tokenstream.CodeBatch) -> Window:
            named = (label.get("language_id") for label in rows.labels)
            self.languages |= {name for name in named if isinstance(name, str)}
            return self._window(rows, training.seed, rows.positions)

        return PlannedStream(source, plan, world, rounds)

    def dev_windows(self) -> Iterator[Window]:
        """Yield the dev split. Draws depend only on samples' ids, so evaluations are comparable."""
        for rows in self._open("dev", batch_size=self._settings.batching.window, shuffle=False):
            digests = (hashlib.sha256(name.encode()).digest() for name in rows.ids)
            yield self._window(rows, 0, [int.from_bytes(digest[:8]) for digest in digests])

    def dev_identity(self) -> list[object]:
        """Return JSON values that change whenever the dev samples or their masks may."""
        rows = self._open("dev", batch_size=1, shuffle=False)
        return [rows_identity(rows), dataclasses.asdict(self._settings.processor)]

    def check_dev(self) -> None:
        """Refuse a dev split with no usable sample now, before an evaluation ends the run."""
        cause = "It has none."
        for window in self.dev_windows():
            if window.batches.members:
                return
            cause = window.why_dropped(0)
        raise UserError(f"Every dev sample is dropped. {cause}")

    def first_samples(self, count: int) -> list[tuple[Utterance, Codes]]:
        """Return the first samples of the dev split, or else of the training split."""
        rows = next(self._open("dev" if self.has_dev else "train", batch_size=count, shuffle=False))
        return [(utterance, rows.codes(row)) for row, utterance in self._usable(rows).items()]

    def _open(self, split: str, **options: Any) -> tokenstream.CodeStream:
        loader, audio = self._settings.dataloader, self._origin.audio
        with opening([self._root, *self._splits[split]]) as progress:
            return tokenstream.CodeStream(
                self._splits[split],
                root=self._root,
                world_size=1,
                codebooks=audio.num_audio_codebook,
                codebook_size=audio.audio_mask_id,
                threads=reader_threads(loader.num_workers),
                cache_dir=loader.cache_dir,
                progress=progress,
                **options,
            )

    def _window(self, rows: tokenstream.CodeBatch, seed: int, keys: Sequence[int]) -> Window:
        usable = self._usable(rows)
        drawn = self._processor.conditions(list(usable.values()), seed, [keys[n] for n in usable])
        conditions, pad_id = dict(zip(usable, drawn, strict=True)), self._origin.tokenizer.pad_id
        return Window(rows, conditions, self._processor, self._settings.batching, pad_id)

    def _usable(self, rows: tokenstream.CodeBatch) -> dict[int, Utterance]:
        """Read the labels. A bad one drops its sample, and does not stop a run."""
        utterances = {}
        for row, (label, frames) in enumerate(zip(rows.labels, rows.lengths.tolist(), strict=True)):
            try:
                utterances[row] = Utterance.from_label(label, frames)
            except ValueError as error:
                self._notices.warn(f"{rows.locate(row)} is dropped: in its label, {error}.")
        return utterances
