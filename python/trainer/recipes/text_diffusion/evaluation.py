"""Sample whole splits, and score what is written."""

import dataclasses
import json
import statistics
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from sacrebleu.metrics import BLEU

from trainer.compute.placement import Placement, for_inference
from trainer.compute.world import World
from trainer.data.held_out import dealt
from trainer.errors import UserError
from trainer.io.files import write_text
from trainer.io.terminal import log, progress_if_slow
from trainer.models.diffusion_gemma.family import DiffusionGemmaModel
from trainer.models.diffusion_gemma.sampler import Generation, Sampler
from trainer.models.diffusion_gemma.text import ChatTokenizer, Encoder, Truncations
from trainer.models.library import LibraryNetwork
from trainer.recipes.text_diffusion.pubmedqa import stated_decision
from trainer.recipes.text_diffusion.records import Record, Records
from trainer.recipes.text_diffusion.settings import TextDiffusionSettings
from trainer.runs.folder import tag_of
from trainer.runs.saved import SavedRun

_BLEU = BLEU(tokenize="13a", smooth_method="floor", smooth_value=0.1, effective_order=True)


@dataclasses.dataclass(frozen=True)
class Answer:
    prompt: str
    reference: str
    text: str
    correct: bool
    bleu: float
    denoising_steps: int
    canvases: int
    # The canvases ran out before a stop token.
    unfinished: bool


def score(record: Record, reference: str, text: str, generation: Generation) -> Answer:
    """Score a response. `reference` is as much of the record's own as the canvases hold."""
    if record.decision:
        correct = stated_decision(text) == record.decision
    else:
        correct = text.strip() == record.response.strip()
    bleu = _BLEU.sentence_score(text, [reference]).score
    counts = generation.denoising_steps, generation.canvases
    unfinished = not generation.has_stopped
    return Answer(record.prompt, reference, text, correct, bleu, *counts, unfinished)


def summary(answers: Sequence[Answer]) -> dict[str, float]:
    def mean(name: str) -> float:
        return statistics.fmean(getattr(answer, name) for answer in answers)

    return {
        "examples": len(answers),
        "accuracy": mean("correct"),
        "bleu": mean("bleu"),
        "denoising_steps": mean("denoising_steps"),
        "canvases": mean("canvases"),
        "steps_per_canvas": mean("denoising_steps") / mean("canvases"),
        "unfinished": sum(answer.unfinished for answer in answers),
    }


def write_answers(path: Path, answers: Iterable[Answer]) -> None:
    lines = (json.dumps(dataclasses.asdict(answer), ensure_ascii=False) for answer in answers)
    write_text(path, "".join(f"{line}\n" for line in lines))


class Examiner:
    """Deals batches of records out to the ranks, and gives every rank all the answers."""

    def __init__(
        self,
        network: LibraryNetwork,
        tokenizer: ChatTokenizer,
        settings: TextDiffusionSettings,
        world: World,
    ) -> None:
        objective = settings.text_diffusion
        self._tokenizer, self._settings, self._world = tokenizer, settings, world
        self.encode = Encoder(tokenizer, objective, objective.system_text)
        self._sampler = Sampler(network, settings.sampler, objective, tokenizer.stop_ids, world.any)

    def answers(self, records: Sequence[Record]) -> list[Answer]:
        answers: list[Answer] = []
        size, answer = self._settings.evaluation.batch_size, partial(self._answer, records)
        with progress_if_slow("sampling") as report:
            for batch in dealt(range(len(records)), size, self._world, answer):
                answers += batch
                report(len(answers), len(records))
        return answers

    def _answer(self, every: Sequence[Record], places: range) -> list[Answer]:
        records, first = every[places.start : places.stop], places.start
        examples = [self.encode(record.prompt, record.response) for record in records]
        decode = self._tokenizer.decode
        prompts = [example.prompt for example in examples]
        generations = self._sampler(prompts, self._settings.training.seed, first)
        return [
            score(record, decode(example.response), decode(generation.ids), generation)
            for record, example, generation in zip(records, examples, generations, strict=True)
        ]


def evaluate(
    run: SavedRun[TextDiffusionSettings], model: DiffusionGemmaModel, world: World
) -> dict[str, Any]:
    settings, options = run.settings, run.settings.evaluation
    options.require_data()
    source, name = Records.scored(settings), "test" if options.data else "holdout"
    limit = options.batches and options.batches * options.batch_size
    records = source.first(limit) if options.data else source.held_out[:limit]
    if not (options.data or source.holds_out_as_in(run.checkpoint.within("stream").values)):
        raise UserError(
            f"text_diffusion.data no longer begins with the {options.holdout:,} prompts that "
            "the run held out. Put the data back."
        )
    network = model.place(_placement(settings, world).place)
    examiner = Examiner(network, model.base.tokenizer, settings, world)
    truncations = Truncations()
    for record in records:
        truncations.add(source.locate(record), examiner.encode(record.prompt, record.response).cuts)
    answers = examiner.answers(records)
    path = run.folder.samples / f"eval-{name}{tag_of(run.changes)}.jsonl"
    world.on_leader(lambda: write_answers(path, answers))
    figures = summary(answers) | truncations.counts
    log.info(
        "{name}: accuracy {accuracy:.1%} and BLEU {bleu:.1f} on {examples:,} records, with "
        "{canvases:.2f} canvases of {steps_per_canvas:.1f} steps".format(name=name, **figures)
    )
    if unfinished := figures["unfinished"]:
        log.warning(f"{name}: {unfinished:,} of the responses ran out of canvases.")
    return {
        "step": run.checkpoint.step,
        "sampler": dataclasses.asdict(settings.sampler),
        name: figures,
    }


def _placement(settings: TextDiffusionSettings, world: World) -> Placement:
    """Shard as in training, so that it fits. Whole networks need no FSDP, which would copy them."""
    parallel = settings.parallel
    if dist.is_initialized() and (parallel.sharding != "replicated" or parallel.cpu_offload):
        return for_inference(world, settings.training, parallel)
    return for_inference(World(device=world.device), settings.training)
