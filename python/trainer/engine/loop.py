"""The training loop."""

import dataclasses
import gc
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from fusedloss import NoiseKey, guided_sample
from trainer.config.deepspeed import resolve_parallel
from trainer.config.load import to_yaml
from trainer.config.settings import Backend, Settings
from trainer.engine import resume
from trainer.engine.checkpoint_format import Checkpoint
from trainer.engine.checkpoints import CheckpointWriter, find_checkpoint, saved_steps
from trainer.engine.engine import Engine
from trainer.engine.metrics import Sink, check_sinks, metrics_log
from trainer.engine.placement import ranks_per_shard_group
from trainer.engine.recipe import Recipe, SavedRun
from trainer.engine.run_folder import RunFolder
from trainer.engine.stop import StopVote, warn_of_short_grace
from trainer.engine.world import World
from trainer.errors import UserError
from trainer.files import new_folder, write_json, write_text
from trainer.terminal import log, progress_bar


def train(recipe_type: type[Recipe[Any]], settings: Settings) -> SavedRun[Any] | None:
    """Train, or continue training. Returns the run if it finished, and None if it was stopped."""
    world = World.from_environment(settings.training.device)
    stop = StopVote(world, settings.experiment.time_limit_minutes)
    settings = dataclasses.replace(settings, parallel=resolve_parallel(settings))
    ranks_per_shard_group(settings.parallel, world.size, world.ranks_per_node)
    check_sinks(settings)
    warn_of_short_grace(world)
    torch.backends.cuda.matmul.allow_tf32 = settings.training.allow_tf32
    _check_loss_backend(settings.training.loss_backend, world.device)
    # Before connecting, because an index can take longer to build than a collective may wait.
    recipe = recipe_type(settings, world)
    folder = RunFolder(settings.experiment.folder)
    timeout = timedelta(minutes=settings.parallel.timeout_minutes)

    with (
        recipe.stream,
        world.connected(timeout, even_alone=bool(settings.parallel.cpu_offload)),
        folder.claimed(world),
        stop.listening(),
    ):
        world.on_leader(lambda: folder.keep_checkpoints_in(settings.experiment.checkpoint_dir))
        saved = None
        if settings.experiment.resume:
            saved = find_checkpoint(folder.checkpoints, settings.experiment.resume_iter, world)
        if saved:
            resume.check_and_seek(SavedRun(folder, settings, saved), recipe, world.size)
        else:
            world.on_leader(folder.refuse_foreign_files)
        run = _Run(settings, world, recipe, folder, saved, timeout)
        finished = run.train(stop)
        # The evaluation needs the networks' memory, and FSDP's hooks hold them in cycles.
        del run, recipe
        gc.collect()
        return _finish(recipe_type, settings, world, folder) if finished else None


class _Run:
    def __init__(
        self,
        settings: Settings,
        world: World,
        recipe: Recipe[Any],
        folder: RunFolder,
        saved: Checkpoint | None,
        timeout: timedelta,
    ) -> None:
        self._settings, self._world, self._recipe, self._folder = settings, world, recipe, folder
        self._engine = Engine(settings, world)
        recipe.build(self._engine)
        if saved:
            resume.restore(saved, self._engine, recipe)
        self._step = self._saved_step = saved.step if saved else 0
        world.on_leader(self._prepare_folder)
        if saved:  # A kill may have come between a save and its export.
            world.on_leader(lambda: self._export(saved.folder))
        channel, keep_last = world.side_channel(timeout), settings.experiment.keep_last
        self._writer = CheckpointWriter(folder.checkpoints, keep_last, channel, self._export)

    def train(self, stop: StopVote) -> bool:
        """Step until the end or a reason to stop, and save there. True if it is the end."""
        experiment, total = self._settings.experiment, self._settings.training.max_train_steps
        sample_every = experiment.sample_every
        if sample_every is None:
            sample_every = experiment.save_every or total
        batches, reason = iter(self._recipe.stream), None
        with ExitStack() as opened:
            sink = self._open_log(opened)
            advance = opened.enter_context(progress_bar(experiment.name, total, self._step))
            self._engine.meter.start_window()
            while self._step < total and not reason:
                self._update(batches)
                is_logged = self._is_due(experiment.log_every) or self._engine.meter.must_log
                advance(self._log(sink) if is_logged else "")
                if self._is_due(experiment.save_every):
                    self._save()
                if self._is_due(sample_every):
                    self._recipe.preview(self._folder.samples / f"step-{self._step:06d}")
                reason = stop.reason(save_failed=self._writer.has_failed)
            self._save()
            self._writer.wait()
        if self._step < total:
            goes_back = experiment.resume_iter or not experiment.resume
            proviso = ", with experiment.resume=true experiment.resume_iter=0" if goes_back else ""
            log.info(
                f"Stopped by {reason} at step {self._step}. The same command continues{proviso}."
            )
        return self._step == total

    def _update(self, batches: Iterator[Any]) -> None:
        meter = self._engine.meter
        meter.start_step()
        asked = time.perf_counter()
        batch = next(batches)
        meter.count(data_wait=time.perf_counter() - asked)
        self._recipe.update(self._step, batch)
        self._step += 1

    def _is_due(self, every: int) -> bool:
        is_last = self._step == self._settings.training.max_train_steps
        return every > 0 and (self._step % every == 0 or is_last)

    def _open_log(self, opened: ExitStack) -> Sink:
        if not self._world.is_leader:
            return lambda step, metrics: None
        return opened.enter_context(metrics_log(self._settings, self._folder, self._step))

    def _log(self, sink: Sink) -> str:
        metrics = self._engine.meter.read()
        sink(self._step, {"loss": metrics["loss"], **metrics})
        return f"loss {metrics['loss']:.4g}  {metrics['tokens_per_second']:,.0f} tokens/s"

    def _save(self) -> None:
        if self._step > self._saved_step:
            self._writer.save(
                self._step, resume.capture(self._settings, self._engine, self._recipe)
            )
            self._saved_step = self._step

    def _export(self, checkpoint: Path) -> None:
        destination = checkpoint / "export"
        if not self._settings.experiment.export_checkpoints or destination.exists():
            return
        run = SavedRun(self._folder, self._settings, Checkpoint.open(checkpoint))
        try:
            with new_folder(destination) as draft:
                self._recipe.export(run, draft)
        except UserError as error:  # The checkpoint is whole, so `export` can make up for it.
            log.warning(f"Step {run.checkpoint.step} was saved but not exported: {error}")

    def _prepare_folder(self) -> None:
        is_done = self._step == self._settings.training.max_train_steps
        if is_done:
            log.warning(
                "This run has no steps left, so its weights and settings stay as they are. To "
                "train, raise training.max_train_steps or choose another experiment.output_dir."
            )
        if not (is_done and self._folder.config.exists()):
            self._folder.write_config(to_yaml(self._settings))
        self._folder.rewind(self._step)


def _check_loss_backend(backend: Backend, device: torch.device) -> None:
    one = torch.ones(1, 1, device=device)
    try:
        guided_sample(one, one, key=NoiseKey(0), backend=backend)
    except RuntimeError as error:
        raise UserError(f"training.loss_backend: {error}.") from None


def _finish(
    recipe_type: type[Recipe[Any]], settings: Settings, world: World, folder: RunFolder
) -> SavedRun[Any]:
    last = world.on_leader(lambda: saved_steps(folder.checkpoints))
    run = SavedRun(folder, settings, Checkpoint.open(last[settings.training.max_train_steps]))

    def write_final() -> None:
        with new_folder(folder.final) as draft:
            recipe_type.write_final(run, draft)

    world.on_leader(write_final)
    log.info(f"Finished. The weights are in {folder.final}")
    if recipe_type.evaluates_when_finished(settings):
        scores = recipe_type.evaluate(run, world)
        world.on_leader(lambda: write_json(folder.evaluation, scores))
    world.on_leader(lambda: write_text(folder.finished_marker, f"{run.checkpoint.step}\n"))
    return run
