"""The engine's services to a recipe: placing networks, learners, schedules and micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from trainer.compute.draws import Draws
from trainer.compute.placement import COMPUTE_DTYPES, Placement
from trainer.compute.recomputation import Recomputation
from trainer.compute.world import World
from trainer.config.settings import OptimizerSettings, ScheduleSettings, Settings
from trainer.engine.learner import Learner, LearnerSpec
from trainer.engine.metrics import Meter
from trainer.engine.optimizers import share_of_peak
from trainer.io.terminal import log


@dataclass(frozen=True)
class MicroBatch:
    """One rank's share of one accumulation round.

    Ranks take contiguous slices of the global batch, as the stream deals them out, and split
    their slice into rounds. A sample's place is thus the same however the batch is divided.
    """

    # Its rows in this rank's batch, and in the global batch.
    rows: slice
    slots: slice
    # The slots that all ranks work on in this round. They must all run the same passes,
    # so a pass may be skipped only if none of these slots needs it.
    round_slots: list[int]
    draws: Draws
    is_last: bool = True


class Engine:
    """Places a recipe's networks, trains its learners, and counts its work on `meter`."""

    def __init__(
        self,
        settings: Settings,
        world: World,
        recomputation: Recomputation | None = None,
        holds_gradients: bool = False,
    ) -> None:
        self.world = world
        self.meter = Meter(world, COMPUTE_DTYPES[settings.training.mixed_precision])
        recomputation = recomputation or Recomputation.plain(settings.training)
        self.place = Placement(world, settings.parallel, settings.training, recomputation).place
        self.learners: dict[str, Learner] = {}
        self._training, self._holds_gradients = settings.training, holds_gradients
        experiment = settings.experiment
        if not experiment.save_optimizer_state:
            log.warning(
                "save_optimizer_state is off, so a resume will be inexact: "
                "the optimiser will start afresh."
            )
        if not experiment.save_scheduler_state:
            log.warning(
                "save_scheduler_state is off, so a resume will be inexact: "
                "the learning rate's schedule will start again, with its warm-up."
            )

    def add_learner(
        self,
        name: str,
        network: nn.Module,
        optimizer: OptimizerSettings,
        schedule: Callable[[int], float],
        max_grad_norm: float,
        *,
        parameters: dict[str, nn.Parameter] | None = None,
        averaged: bool = True,
    ) -> Learner:
        """Train a placed network's `parameters`: by default, all that require a gradient.

        The engine saves and restores the learner under its `name`. If `averaged`, it also keeps
        the moving average that `training.ema_decay` asks for.
        """
        trainable = {key: p for key, p in network.named_parameters() if p.requires_grad}
        spec = LearnerSpec(
            name=name,
            network=network,
            parameters=parameters or trainable,
            optimizer=optimizer,
            schedule=schedule,
            max_grad_norm=max_grad_norm,
            ema_decay=self._training.ema_decay * averaged,
        )
        learner = Learner(spec, self._training, self.world, self.meter, self._holds_gradients)
        self.learners[name] = learner
        return learner

    def schedule(
        self, settings: ScheduleSettings, *, from_zero: bool = False
    ) -> Callable[[int], float]:
        """Return the schedule as a multiple of its peak, for any optimiser's own rate."""
        steps = self._training.max_train_steps
        return lambda completed: share_of_peak(settings, completed, steps, from_zero=from_zero)

    def micro_batches(self, step: int, size: int) -> list[MicroBatch]:
        per_rank = size * self._training.gradient_accumulation_steps
        batches = []
        for offset in range(0, per_rank, size):
            starts = [rank * per_rank + offset for rank in range(self.world.size)]
            start = starts[self.world.rank]
            batches.append(
                MicroBatch(
                    rows=slice(offset, offset + size),
                    slots=slice(start, start + size),
                    round_slots=[first + index for first in starts for index in range(size)],
                    draws=Draws(self._training.seed, step, range(start, start + size)),
                    is_last=offset + size == per_rank,
                )
            )
        return batches

    def global_draws(self, step: int, size: int) -> Draws:
        """Return the whole global batch's draws, from which a rank can tell what others need."""
        total = size * self._training.gradient_accumulation_steps * self.world.size
        return Draws(self._training.seed, step, range(total))
