"""A student's first updates, which teach it to take its choices from its input noise.

A denoiser has learnt to ignore pure noise. A student that starts as one draws each code for
itself, so the parts of its video disagree, and the bridge is slow to mend that. Here the target
turns each noise into a sample without any further chance, and the student learns that map.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedloss import cross_entropy, guided_sample
from trainer.compute.tensors import send
from trainer.config.settings import Backend, ScheduleParameters
from trainer.engine.engine import MicroBatch
from trainer.engine.learner import Learner
from trainer.engine.optimizers import cosine_rate, share_of_peak
from trainer.models.ursa.config import Grid
from trainer.recipes.ursa.distill.flow import FLOW_STEPS, Flow
from trainer.recipes.ursa.distill.networks import Role
from trainer.recipes.ursa.distill.settings import WARMUP_SHARE, DistillSettings


@dataclass(frozen=True, kw_only=True)
class Pairing:
    target: Role
    student: Role
    learner: Learner
    flow: Flow
    grid: Grid
    student_steps: int
    backend: Backend

    def learn(self, batch: MicroBatch, prompt_ids: Tensor, given: Tensor | None) -> Tensor:
        """Backpropagate a micro-batch's loss at each of the student's steps. Return its samples."""
        noise = batch.draws.integers("start", len(self.flow.noises), *self.grid)
        *way, end = self.flow.run(self.target, prompt_ids, send(noise, prompt_ids.device), given)
        starts = way[:: FLOW_STEPS // self.student_steps]
        for start in starts:
            hidden = self.student(start, prompt_ids, None).cond
            loss = self.student.head(
                hidden, cross_entropy, end.flatten(1), ignore_index=None, backend=self.backend
            )
            self.learner.backward(loss / len(starts), is_last=batch.is_last and start is starts[-1])
            self.student.meter.record("loss", loss)
        key = batch.draws.key("generation")
        with torch.no_grad():
            codes = self.student.head(hidden, guided_sample, key=key, backend=self.backend)
        return codes.view_as(end)


def rate_multiple(settings: DistillSettings, completed: int) -> float:
    """Return the rate's multiplier. Pairing has its own cosine, and `lr_scheduler` follows it."""
    steps = settings.distill.pairing_steps
    if completed < steps:
        peak = settings.distill.pairing_lr / settings.optimizer_student.params.lr
        own = ScheduleParameters(lr_max=peak, warmup_steps=round(WARMUP_SHARE * steps))
        return cosine_rate(own, completed, steps)
    remaining = settings.training.max_train_steps - steps
    return share_of_peak(settings.lr_scheduler, completed - steps, remaining)
