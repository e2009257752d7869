"""The training loop."""

import copy
import dataclasses
import gc
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from fusedloss import NoiseKey, guided_sample
from trainer.compute.placement import attention_of, ranks_per_shard_group
from trainer.compute.torch_private import check_skipping
from trainer.compute.world import World
from trainer.config.deepspeed import resolve_parallel
from trainer.config.load import to_yaml
from trainer.config.settings import Backend, Settings
from trainer.engine import rehearsal, resume
from trainer.engine.budget import budgeted_engine
from trainer.engine.global_batch import GlobalBatch
from trainer.engine.metrics import Sink, check_sinks, metrics_log
from trainer.engine.recipe import Recipe, Stages, Stopped, score_run
from trainer.engine.resume import with_settled_splitting
from trainer.engine.stop import StopVote, warn_of_short_grace
from trainer.engine.validation import Report
from trainer.errors import GotWorse, UserError
from trainer.io.files import new_folder, write_text
from trainer.io.terminal import WorkLeft, log, progress_bar
from trainer.models.card import write_export
from trainer.runs.checkpoint_format import Checkpoint
from trainer.runs.checkpoints import CheckpointWriter, SaveClock, find_checkpoint
from trainer.runs.folder import RunFolder, kept_steps, saved_steps
from trainer.runs.results import HELD_OUT
from trainer.runs.saved import BestSteps, SavedRun, Standing

_STAGE_DONE = "This stage is done."

T = TypeVar("T")


def train(recipe_type: type[Recipe[Any]], settings: Settings) -> SavedRun[Any] | None:
    """Train, or continue training. Returns the run if it finished, and None if it was stopped."""
    world = World.for_run(settings.training)
    stop = StopVote(world, settings.experiment.time_limit_minutes)
    settings = dataclasses.replace(settings, parallel=resolve_parallel(settings))
    settings = with_settled_splitting(settings)
    ranks_per_shard_group(settings.parallel, world.size, world.ranks_per_node)
    check_sinks(settings)
    warn_of_short_grace(world)
    torch.backends.cuda.matmul.allow_tf32 = settings.training.allow_tf32
    _check_loss_backend(settings.training.loss_backend, world.device)
    if settings.training.fused_optimizer:
        check_skipping()
    with attention_of(settings.training, world.device), ExitStack() as opened:

        def connect() -> None:
            alone = bool(settings.parallel.cpu_offload)
            opened.enter_context(world.connected(settings.parallel.timeout, even_alone=alone))
            opened.enter_context(stop.listening())

        try:
            return _train(recipe_type, settings, world=world, stop=stop, connect=connect)
        except Stopped as stopped:
            proviso = "" if settings.experiment.resume else ", with experiment.resume=true"
            log.info(f"Stopped by {stopped}. The same command continues{proviso}.")
            return None


def _train(
    recipe_type: type[Recipe[Any]],
    settings: Settings,
    work_left: WorkLeft | None = None,
    *,
    world: World,
    stop: StopVote,
    connect: Callable[[], None] | None = None,
) -> SavedRun[Any]:
    """Run the stages and the steps. A run that is a stage of another needs no `connect`."""
    folder, batch = RunFolder(settings.experiment.folder), GlobalBatch.of(settings, world.size)
    # config.yaml gets the user's own accumulation, so that a resume from it changes nothing.
    prepare_folder = partial(_prepare_folder, folder, settings)
    settings = batch.applied_to(settings)
    # Before connecting, because an index can take longer to build than a collective may wait.
    recipe = recipe_type(settings, world)

    @cache
    def keep_batch() -> None:
        """Record the batch with the first work that is kept. A false start must not bind it."""
        world.on_leader(partial(batch.write, folder))

    def stop_if_asked() -> None:
        keep_batch()
        if reason := stop.reason(save_failed=False):
            raise Stopped(reason)

    with ExitStack() as opened:
        opened.enter_context(recipe.stream)
        if connect:
            connect()
        opened.enter_context(folder.claimed(world))
        saved = _starting_point(settings, world, recipe, folder)
        train_stage = partial(_train, world=world, stop=stop)
        is_begun = settings.experiment.resume and world.on_leader(folder.config.exists)
        stages = Stages(
            world=world,
            folder=folder,
            is_resumed=bool(saved),
            is_begun=is_begun or bool(saved),
            prepare_folder=lambda: None if saved else prepare_folder(0),
            stop_if_asked=stop_if_asked,
            train=train_stage,
            rehearse=partial(
                rehearsal.rehearse,
                world=world,
                folder=folder,
                train=partial(train_stage, recipe_type),
            ),
        )
        recipe.run_stages(stages)
        gc.collect()  # A stage's compiled networks are held in cycles.
        steps = _Run(settings, world, recipe, folder, saved, prepare_folder, keep_batch)
        steps.train(stop, work_left or recipe.work_left)
        # What follows needs the networks' memory, and FSDP's hooks hold them in cycles.
        is_scored = recipe.evaluates_at_end
        del recipe, steps
        gc.collect()
        run = _write_final(recipe_type, settings, world, "Finished." if connect else _STAGE_DONE)
        if is_scored:
            score_run(recipe_type, run, world)
        world.on_leader(lambda: write_text(folder.finished_marker, f"{run.checkpoint.step}\n"))
        return run


def _starting_point(
    settings: Settings, world: World, recipe: Recipe[Any], folder: RunFolder
) -> Checkpoint | None:
    world.on_leader(lambda: folder.keep_checkpoints_in(settings.experiment.checkpoint_dir))
    world.on_leader(lambda: rehearsal.remove_leftovers(folder))
    saved = None
    if settings.experiment.resume:
        step = world.on_leader(lambda: resume.step_to_resume(settings, folder.checkpoints))
        saved = find_checkpoint(folder.checkpoints, step or None, world)
    if saved:
        resume.check_and_seek(SavedRun(folder, settings, saved), recipe)
    else:
        world.on_leader(folder.refuse_foreign_files)
    world.on_leader(lambda: folder.refuse_to_go_back_under_a_reader(saved.step if saved else 0))
    return saved


class _Run:
    def __init__(
        self,
        settings: Settings,
        world: World,
        recipe: Recipe[Any],
        folder: RunFolder,
        saved: Checkpoint | None,
        prepare_folder: Callable[[int], None],
        keep_batch: Callable[[], None],
    ) -> None:
        self._settings, self._world, self._recipe, self._folder = settings, world, recipe, folder
        self._engine = budgeted_engine(settings, world, recipe.workload)
        recipe.build(self._engine)
        self._step = self._saved_step = saved.step if saved else 0
        self._best, self._keep_batch = BestSteps(), keep_batch
        # The stream's as of `_step`. A read that fails may leave the stream itself further on.
        self._position: dict[str, Any] = {}
        if saved:
            resume.restore(saved, self._engine, recipe)
            self._best = BestSteps.as_of(
                saved, world.on_leader(lambda: kept_steps(folder.checkpoints))
            )
        world.on_leader(lambda: prepare_folder(self._step))
        if saved:  # A kill may have come between a save and its export.
            world.on_leader(lambda: self._export(saved.folder))
        channel = world.side_channel(settings.parallel.timeout)
        keep_last = settings.experiment.keep_last
        self._writer = CheckpointWriter(folder.checkpoints, keep_last, channel, self._export)
        self._clock = SaveClock(settings.experiment.seconds_between_saves)

    def train(self, stop: StopVote, work_left: WorkLeft | None) -> None:
        """Step until the end or a reason to stop, and save there."""
        experiment, total = self._settings.experiment, self._settings.training.max_train_steps
        sample_every = experiment.steps_between_previews(total)
        batches, reason = iter(self._recipe.stream), None
        with ExitStack() as opened:
            sink = self._open_log(opened)
            if self._step < total:
                self._validate_first(sink)
            advance = opened.enter_context(
                progress_bar(experiment.name, total, self._step, work_left)
            )
            self._engine.meter.start_window()
            while self._step < total and not (reason or self._has_got_worse):
                self._update(batches)
                is_validated = self._recipe.validation_schedule.is_due_after(self._step, total)
                is_logged = is_validated or self._is_due(experiment.log_every)
                advance(self._log(sink, is_validated) if is_logged else "")
                if self._is_due(experiment.save_every) or self._step in self._best.steps:
                    self._save()
                elif self._world.any(self._clock.is_running_out()):
                    self._save(is_interim=True)
                if self._is_due(sample_every):
                    with self._saving_on_error():
                        self._recipe.preview(self._folder.samples / f"step-{self._step:06d}")
                reason = stop.reason(save_failed=self._writer.has_failed)
            self._save()
            self._writer.wait()
        if self._step < total and self._has_got_worse:
            self._world.on_leader(self._give_up)
        if self._step < total:
            raise Stopped(f"{reason} at step {self._step}")
        self._refuse_untrained()

    def _update(self, batches: Iterator[Any]) -> None:
        meter = self._engine.meter
        meter.start_step()
        asked = time.perf_counter()
        with self._saving_on_error():
            batch = self._world.each(lambda: self._recipe.next_batch(batches))
        meter.count(data_wait=time.perf_counter() - asked)
        self._recipe.update(self._step, batch)
        self._step += 1
        self._position = copy.deepcopy(self._recipe.stream.state_dict())

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Save before an error between updates ends the run, if all ranks know of the error."""
        try:
            yield
        except Exception as error:
            if self._step and self._world.all_raised(error):
                self._save()
                self._writer.wait()
                log.warning(f"The run cannot go on, but is saved up to step {self._step}.")
            raise

    def _validate_first(self, sink: Sink) -> None:
        schedule = self._recipe.validation_schedule
        # A run of an earlier release has nothing yet to compare its next scores with.
        is_unranked = schedule.ranks_start and schedule.at_start and not self._best.has_errors
        if not (schedule.is_due_before(self._step) or is_unranked):
            return
        report = self._recipe.validate(self._step)
        if not self._step:
            sink(0, _held_out(report.metrics), _held_out(report.pictures))
        if report.standing and is_unranked:
            self._best.add(report.standing)
            if not self._step:
                parts = resume.capture(self._settings, self._engine, self._recipe, {}, self._best)
                self._writer.save(0, parts, self._best.steps, is_interim=True)

    @property
    def _has_got_worse(self) -> bool:
        return 0 < self._recipe.validation_schedule.patience <= self._best.worse_in_a_row

    def _give_up(self) -> None:
        changes = self._recipe.retry(self._best.best.step, self._step)
        message = resume.way_back(self._folder, self._step, self._best, changes, self._world)
        write_text(self._folder.stopped_marker, f"{message}\n")
        raise GotWorse(message)

    def _refuse_untrained(self) -> None:
        for name, learner in self._engine.learners.items():
            if learner.has_only_skipped:
                raise UserError(
                    f"Nothing was learnt: the {name}'s gradient was not finite in any update up to "
                    f"step {self._step}, so there is no result. In fp16, the first updates only "
                    "find the loss scale: raise training.max_train_steps, or use bf16. Otherwise "
                    "check the data and the weights of the loss."
                )

    def _is_due(self, every: int) -> bool:
        is_last = self._step == self._settings.training.max_train_steps
        return every > 0 and (self._step % every == 0 or is_last)

    def _open_log(self, opened: ExitStack) -> Sink:
        if not self._world.is_leader:
            return lambda step, metrics, pictures: None
        return opened.enter_context(metrics_log(self._settings, self._folder, self._step))

    def _log(self, sink: Sink, validate: bool) -> str:
        metrics, report = self._engine.meter.read(), Report(metrics={})
        if validate:
            with self._saving_on_error():
                report = self._recipe.validate(self._step)
            if report.standing:
                self._best.add(report.standing)
            self._engine.meter.start_window()  # The speeds are those of training alone.
        logged = {"loss": metrics["loss"], **metrics, **_held_out(report.metrics)}
        sink(self._step, logged, _held_out(report.pictures))
        note = self._recipe.progress_note(metrics)
        return f"{note}  {metrics['tokens_per_second']:,.0f} tokens/s"

    def _save(self, is_interim: bool = False) -> None:
        if self._step > self._saved_step:
            self._engine.meter.settle()
            self._keep_batch()
            parts = resume.capture(
                self._settings, self._engine, self._recipe, self._position, self._best
            )
            self._writer.save(self._step, parts, self._best.steps, is_interim)
            self._saved_step = self._step
            self._clock.restart()

    def _export(self, checkpoint: Path) -> None:
        destination = checkpoint / "export"
        if not self._settings.experiment.export_checkpoints or destination.exists():
            return
        run = SavedRun(self._folder, self._settings, Checkpoint.open(checkpoint))
        try:
            with new_folder(destination) as draft:
                write_export(self._recipe.model(run), draft, run)
        except UserError as error:  # The checkpoint is whole, so `export` can make up for it.
            log.warning(f"Step {run.checkpoint.step} was saved but not exported: {error}")


def _prepare_folder(folder: RunFolder, settings: Settings, step: int) -> None:
    is_done = step == settings.training.max_train_steps
    if is_done:
        log.warning(
            "This run has no steps left, so its weights and settings stay as they are. To "
            "train, raise training.max_train_steps or choose another experiment.output_dir."
        )
    if not (is_done and folder.config.exists()):
        folder.write_config(to_yaml(settings))
    if not settings.experiment.resume:
        folder.global_batch.unlink(missing_ok=True)
    folder.rewind(step)


def _check_loss_backend(backend: Backend, device: torch.device) -> None:
    one = torch.ones(1, 1, device=device)
    try:
        guided_sample(one, one, key=NoiseKey(0), backend=backend)
    except RuntimeError as error:
        raise UserError(f"training.loss_backend: {error}.") from None


def _held_out(values: Mapping[str, T]) -> dict[str, T]:
    return {f"{HELD_OUT}{name}": value for name, value in values.items()}


def _write_final(
    recipe_type: type[Recipe[Any]], settings: Settings, world: World, announcement: str
) -> SavedRun[Any]:
    folder = RunFolder(settings.experiment.folder)
    last = world.on_leader(lambda: saved_steps(folder.checkpoints))
    run = SavedRun(folder, settings, Checkpoint.open(last[settings.training.max_train_steps]))

    def write_final() -> None:
        with new_folder(folder.final) as draft:
            recipe_type.write_final(run, draft)

    world.on_leader(write_final)
    log.info(f"{announcement} The weights are in {folder.final}")
    if (best := Standing.best_as_of(run.checkpoint)) and best.step != run.checkpoint.step:
        log.info(
            f"Step {best.step} scored best, so `sample` and `export` take it, unless given --last. "
            + (best.headline or "")
        )
    return run
