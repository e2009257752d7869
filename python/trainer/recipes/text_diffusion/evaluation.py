"""Sample whole splits, and score what is written."""

import dataclasses
import functools
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from sacrebleu.metrics import BLEU

from trainer.compute.world import World
from trainer.config.settings import ParallelSettings
from trainer.engine.recipe import SavedRun
from trainer.errors import UserError
from trainer.io.files import write_text
from trainer.io.terminal import log, progress_if_slow
from trainer.models.diffusion_gemma.sampler import Generation, Sampler
from trainer.models.diffusion_gemma.text import ChatTokenizer
from trainer.models.library import LibraryNetwork
from trainer.recipes.text_diffusion import networks
from trainer.recipes.text_diffusion.examples import Encoder, Truncations
from trainer.recipes.text_diffusion.pubmedqa import stated_decision
from trainer.recipes.text_diffusion.records import Record, Records
from trainer.recipes.text_diffusion.settings import TextDiffusionSettings
from trainer.runs.folder import tag_of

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
    """`reference` is as much of the record's response as the canvases hold."""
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
        self._sampler = Sampler(
            network, settings.sampler, objective, tokenizer.stop_ids, self._on_any_rank
        )

    def answers(self, records: Sequence[Record]) -> list[Answer]:
        world, size = self._world, self._settings.evaluation.batch_size
        answers: list[Answer] = []
        with progress_if_slow("sampling") as report:
            for round_start in range(0, len(records), size * world.size):
                first = round_start + size * world.rank
                batch = records[first : first + size]
                # A rank with no records left still samples, since the others need its weights.
                own = self._answer(batch or records[:1], first)[: len(batch)]
                answers += [answer for part in world.gather(own) for answer in part]
                report(len(answers), len(records))
        return answers

    def _answer(self, records: Sequence[Record], first: int) -> list[Answer]:
        examples = [self.encode(record.prompt, record.response) for record in records]
        decode = self._tokenizer.decode
        prompts = [example.prompt for example in examples]
        generations = self._sampler(prompts, self._settings.training.seed, first)
        return [
            score(record, decode(example.response), decode(generation.ids), generation)
            for record, example, generation in zip(records, examples, generations, strict=True)
        ]

    def _on_any_rank(self, flag: bool) -> bool:
        return bool(self._world.sum(torch.tensor(int(flag))))


def evaluate(run: SavedRun[TextDiffusionSettings], world: World) -> dict[str, Any]:
    settings, splits = run.settings, _splits(run)
    base, trained = networks.saved_base(run), run.weights(networks.LEARNER)
    network = networks.frozen_network(base, settings, trained, *_layout(settings.parallel, world))
    examiner = Examiner(network, base.tokenizer, settings, world)
    scores = {"step": run.checkpoint.step, "sampler": dataclasses.asdict(settings.sampler)}
    for name, (source, records) in splits.items():
        truncations = Truncations()
        for record in records:
            example = examiner.encode(record.prompt, record.response)
            truncations.add(source.locate(record), example.cuts)
        answers = examiner.answers(records)
        path = run.folder.samples / f"eval-{name}{tag_of(run.changes)}.jsonl"
        world.on_leader(functools.partial(write_answers, path, answers))
        scores[name] = figures = summary(answers) | truncations.counts
        log.info(
            "{name}: accuracy {accuracy:.1%} and BLEU {bleu:.1f} on {examples:,} records, with "
            "{canvases:.2f} canvases of {steps_per_canvas:.1f} steps".format(name=name, **figures)
        )
        if unfinished := figures["unfinished"]:
            log.warning(f"{name}: {unfinished:,} of the responses ran out of canvases.")
    return scores


def _splits(run: SavedRun[TextDiffusionSettings]) -> dict[str, tuple[Records, list[Record]]]:
    settings = run.settings
    objective, options = settings.text_diffusion, settings.evaluation
    limit, splits = options.batches and options.batches * options.batch_size, {}
    if options.data:
        test = Records(options.data, settings)
        splits["test"] = test, test.first(limit)
    if options.holdout:
        training = Records(objective.data, settings, options.holdout)
        if not training.holds_out_as_in(run.checkpoint.within("stream").values):
            raise UserError(
                f"text_diffusion.data no longer begins with the {options.holdout:,} prompts that "
                "the run held out. Put the data back."
            )
        splits["holdout"] = training, training.held_out[:limit]
    if not splits:
        raise UserError("There is nothing to evaluate on. Give evaluation.data=FILE.")
    return splits


def _layout(parallel: ParallelSettings, world: World) -> tuple[World, ParallelSettings]:
    """As in training, so that it fits; but whole networks need no FSDP, which would copy them."""
    if dist.is_initialized() and (parallel.sharding != "replicated" or parallel.cpu_offload):
        return world, parallel
    return World(device=world.device), ParallelSettings()
