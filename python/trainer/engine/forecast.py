"""A whole run's work and disk space, stage by stage: for `plan`, and for the time left."""

import math
from dataclasses import dataclass
from functools import cached_property

from trainer.compute.gpus import ASSUMED_UTILISATION
from trainer.compute.hardware import peak_flops
from trainer.compute.placement import COMPUTE_DTYPES
from trainer.compute.world import World
from trainer.config.settings import Settings
from trainer.engine.budget import WorkloadOf, budgeted_plan, cluster_of
from trainer.engine.plan import Plan, Stage
from trainer.io.terminal import WorkLeft


@dataclass(frozen=True)
class Forecast:
    settings: Settings
    plan: Plan
    gpus: int
    # The peak FLOP/s of each.
    peak_flops: float

    @cached_property
    def stages(self) -> list[Stage]:
        """Every stage in order, the ordinary steps among them."""
        workload = self.plan.workload
        steps = self.settings.training.max_train_steps - sum(s.steps for s in workload.stages)
        ordinary = Stage(
            name=workload.name,
            flops=steps * self.gpus * workload.flops,
            memory=self.plan.total,
            disk=self.plan.checkpoint * self._most_checkpoints() + workload.export_bytes,
            steps=steps,
        )
        return sorted([*workload.stages, ordinary], key=lambda s: (not s.items, not s.steps))

    @property
    def flops(self) -> float:
        return sum(stage.flops for stage in self.stages)

    @property
    def flops_before_first_step(self) -> float:
        return sum(stage.flops for stage in self.stages if stage.items)

    @property
    def disk(self) -> int:
        return sum(stage.disk for stage in self.stages)

    def seconds(self, flops: float) -> float:
        """Estimate how long all the GPUs together take for so much work."""
        return flops / (self.gpus * ASSUMED_UTILISATION * self.peak_flops)

    def work_left_in(self, name: str) -> WorkLeft:
        """Return the run's remaining FLOPs, given the items left in a stage before the steps."""
        place = [stage.name for stage in self.stages].index(name)
        stage, *later = self.stages[place:]
        return lambda items: stage.flops * items / stage.items + sum(s.flops for s in later)

    def work_left_in_steps(self, steps: int) -> float:
        """Return the run's remaining FLOPs, given the steps left."""
        flops, share = 0.0, steps / self.settings.training.max_train_steps
        for stage in reversed(self.stages):
            if stage.steps:
                flops += stage.flops * min(steps / stage.steps, 1)
                steps = max(steps - stage.steps, 0)
            elif not stage.items:
                flops += stage.flops * share
        return flops

    def _most_checkpoints(self) -> int:
        experiment, steps = self.settings.experiment, self.settings.training.max_train_steps
        workload, interval = self.plan.workload, min(experiment.save_every or steps, steps)
        gap = self.seconds(interval * self.gpus * workload.flops)
        has_interim = 0 < experiment.seconds_between_saves < gap
        # The oldest goes only once the newest is whole.
        kept = experiment.keep_last + 1 if experiment.keep_last else steps
        regular = min(kept, math.ceil(steps / interval))
        return min(regular + workload.keeps_best + has_interim, steps)


def forecast_on(world: World, settings: Settings, workload_of: WorkloadOf) -> Forecast:
    """Forecast a run on the devices that it has been given."""
    plan, _ = budgeted_plan(settings, cluster_of(world), workload_of)
    dtype = COMPUTE_DTYPES[settings.training.mixed_precision]
    return Forecast(settings, plan, world.size, peak_flops(world.device, dtype))
