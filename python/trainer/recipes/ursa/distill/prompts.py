"""How distillation reads its prompts, the same in every stage."""

import itertools
from typing import Any

from torch import Tensor

import tokenstream
from trainer.data.held_out import ScoredRows
from trainer.data.rows import blaming
from trainer.data.streams import open_stream
from trainer.errors import UserError
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.prompts import Prompts, with_motion
from trainer.recipes.ursa.distill.settings import DiMOSettings, DistillSettings
from trainer.recipes.ursa.survey import read_motion_score

_BATCH = 256


def training_options(settings: DistillSettings, teacher: URSACheckpoint) -> dict[str, Any]:
    """Return the stream options that choose, order and encode the training rows."""
    shuffles, holdout = settings.prompt_dataloader.shuffles, settings.evaluation.holdout
    options = {"shuffle": shuffles, "holdout": holdout, **_encoding(settings, teacher)}
    if column := settings.distill.motion_column:
        options["columns"] = [column]
    return options


def scored_prompts(
    dimo: DiMOSettings, stream: tokenstream.Stream, batch: tokenstream.Batch
) -> list[str]:
    """Return a batch's prompts, each after the motion score of its row unless it has its own."""
    assert dimo.motion_column
    if not batch.text:
        raise UserError("distill.motion_column needs prompts as text, not as token ids.")
    prompts, cells = [], batch.columns[dimo.motion_column].tolist()
    for row, text, cell in zip(batch.row_ids, batch.text, cells, strict=True):
        with blaming(stream, row):
            score = read_motion_score(cell, dimo.motion_column)
        prompts.append(with_motion(text, dimo.motion_score if score is None else score))
    return prompts


def open_training_prompts(settings: DistillSettings, teacher: URSACheckpoint) -> tokenstream.Stream:
    """Open all ranks' prompts, in the order of training."""
    return open_stream(
        settings.distill.prompt_source,
        settings.prompt_dataloader,
        batch_size=_BATCH,
        epochs=None,
        seed=settings.training.seed,
        **training_options(settings, teacher),
    )


def evaluation_prompts(settings: DistillSettings, teacher: URSACheckpoint, count: int) -> Prompts:
    """Return up to `count` prompts: always the same, and unseen if any are."""
    with _open_evaluation_prompts(settings, teacher, count) as stream:
        return teacher.tokenizer.first_prompts(stream)


class UnseenPrompts:
    """The prompts that are kept for evaluation. Rows that give the same ids are the same prompt."""

    def __init__(self, settings: DistillSettings, teacher: URSACheckpoint) -> None:
        self._ids: set[bytes] = set()
        if settings.evaluation.has_data:
            with _open_evaluation_prompts(settings, teacher, _BATCH) as stream:
                rows = (ids for batch in stream for ids in teacher.tokenizer.ids_of(batch))
                self._ids = {
                    ids.numpy().tobytes() for ids in itertools.islice(rows, stream.num_rows)
                }

    def __contains__(self, ids: Tensor) -> bool:
        return ids.numpy().tobytes() in self._ids


def pool_captions(settings: DistillSettings, teacher: URSACheckpoint) -> list[str]:
    """Return the first prompts of training, less any that evaluation has too."""
    dimo, unseen = settings.distill, UnseenPrompts(settings, teacher)
    captions, read = list[str](), 0
    with open_training_prompts(settings, teacher) as stream:
        while len(captions) < dimo.target_samples:
            batch = next(stream)
            if not batch.text:
                raise UserError("distill.target_samples needs prompts as text, not as token ids.")
            texts = scored_prompts(dimo, stream, batch) if dimo.motion_column else batch.text
            rows = zip(texts, teacher.tokenizer.ids_of(batch), strict=True)
            captions += [caption for caption, ids in rows if ids not in unseen]
            read += _BATCH
            if not captions and read >= stream.num_rows:
                raise UserError(
                    "Every prompt of distill.prompt_source is also one for evaluation, which "
                    "leaves none for the pool. Give others with evaluation.data=FILE."
                )
    return captions[: dimo.target_samples]


def _open_evaluation_prompts(
    settings: DistillSettings, teacher: URSACheckpoint, batch_size: int
) -> tokenstream.Stream:
    rows = ScoredRows.of(
        settings.evaluation, settings.distill.prompt_source, settings.prompt_dataloader
    )
    return rows.open(batch_size=batch_size, epochs=None, **_encoding(settings, teacher))


def _encoding(settings: DistillSettings, teacher: URSACheckpoint) -> dict[str, Any]:
    dimo = settings.distill
    return teacher.tokenizer.options(dimo.max_prompt_length, dimo.motion_score)
