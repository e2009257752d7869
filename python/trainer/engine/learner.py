"""Parameters that train together, with their optimiser, loss scale and moving average."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer.compute.placement import reduce_in_backward, release_gathered
from trainer.compute.tensors import is_first_copy, local
from trainer.compute.torch_private import multiply_all_, skip_step_if
from trainer.compute.world import World
from trainer.config.settings import OptimizerSettings, TrainingSettings
from trainer.engine.metrics import Meter
from trainer.engine.optimizers import make_optimizers
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.runs.checkpoint_format import Checkpoint, State

_FIRST_FP16_SCALE = 2.0**16
_UPDATES_BEFORE_SCALE_GROWS = 2000


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearnerSpec:
    name: str
    network: nn.Module
    parameters: dict[str, nn.Parameter]
    optimizer: OptimizerSettings
    # The multiple of the optimiser's own rate to use after so many steps.
    schedule: Callable[[int], float]
    # Zero turns these two off.
    max_grad_norm: float
    ema_decay: float = 0.0


@dataclasses.dataclass
class _Health:
    loss_scale: float
    finite_in_a_row: int = 0
    skipped_in_a_row: int = 0
    skipped: int = 0
    applied: int = 0


class Learner:
    def __init__(
        self,
        spec: LearnerSpec,
        training: TrainingSettings,
        world: World,
        meter: Meter,
        holds_gradients: bool = False,
    ) -> None:
        self._spec, self._training, self._world, self._meter = spec, training, world, meter
        self._holds_gradients = holds_gradients
        self._parameters = list(spec.parameters.values())
        self._optimizers = make_optimizers(
            spec.optimizer, spec.network, self._parameters, training.fused_optimizer
        )
        self._scales_loss = training.mixed_precision == "fp16"
        # A fused optimiser can drop an update by itself. fp16's next scale cannot wait.
        self._decides_on_host = (
            self._scales_loss
            or world.device.type == "mps"
            or not all(optimizer.defaults.get("fused") for optimizer in self._optimizers)
        )
        self._health = _Health(_FIRST_FP16_SCALE if self._scales_loss else 1.0)
        # Above zero after a resume from a checkpoint that was saved without its schedule.
        self._schedule_start = 0
        self._average = (
            {name: weight.detach().clone() for name, weight in spec.parameters.items()}
            if spec.ema_decay
            else {}
        )

    @property
    def has_only_skipped(self) -> bool:
        """Whether every update so far was skipped, as of the meter's last `settle`."""
        return self._health.skipped > 0 and not self._health.applied

    def backward(self, loss: torch.Tensor, *, is_last: bool = True) -> None:
        """Add the gradient of one micro-batch's mean loss. Ranks and micro-batches average.

        `is_last=False` promises another call before `step`, and may leave the reduction to it.
        """
        if self._holds_gradients:
            reduce_in_backward(self._spec.network, is_last)
        (loss * (self._health.loss_scale / self._training.gradient_accumulation_steps)).backward()

    def step(self, completed: int) -> None:
        """Clip and apply the gradient. One that is not finite is dropped, on every rank alike."""
        spec = self._spec
        release_gathered(spec.network)
        gradients = [weight.grad for weight in self._parameters if weight.grad is not None]
        norm = self._global_norm(gradients) / self._health.loss_scale
        rate = spec.optimizer.params.lr * spec.schedule(completed - self._schedule_start)
        if not self._decides_on_host or norm.isfinite():
            self._apply(gradients, norm, rate)
        for weight in self._parameters:
            weight.grad = None
        self._meter.record(f"{spec.name}_grad_norm", norm)
        self._meter.set(f"{spec.name}_lr", rate)
        if self._decides_on_host:
            self._note(completed + 1, float(norm))
        else:
            self._meter.later(norm, partial(self._note, completed + 1))

    def state(self, *, optimizer: bool = True, schedule: bool = True) -> State:
        tensors: dict[str, torch.Tensor] = {}
        slots = {weight: own for o in self._optimizers for weight, own in o.state.items()}
        for name, weight in self._spec.parameters.items():
            tensors[f"weights/{name}"] = weight
            for slot, value in slots.get(weight, {}).items() if optimizer else ():
                tensors[f"optimizer/{name}/{slot}"] = value
        tensors |= {f"ema/{name}": average for name, average in self._average.items()}
        values = dataclasses.asdict(self._health)
        if self._schedule_start or not schedule:
            values["schedule_start"] = self._schedule_start if schedule else None
        return State(tensors, values)

    def restore(self, saved: Checkpoint) -> None:
        """Load weights and optimiser state. Rates and other options follow today's settings."""
        slots: dict[nn.Parameter, dict[str, Any]] = {}
        for name, weight in self._spec.parameters.items():
            saved.read_into(f"weights/{name}", weight)
            stored = saved.within(f"optimizer/{name}")
            for slot in stored.names():
                blank = torch.zeros(()) if slot == "step" else torch.empty_like(weight)
                slots.setdefault(weight, {})[slot] = stored.read_into(slot, blank)
        for optimizer in self._optimizers:
            weights = enumerate(optimizer.param_groups[0]["params"])
            state = {index: slots[weight] for index, weight in weights if weight in slots}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        for name, average in self._average.items():
            saved.read_into(f"ema/{name}", average)
        values = dict(saved.values)
        start = values.pop("schedule_start", 0)
        self._schedule_start = saved.step if start is None else start
        self._health = _Health(**values)
        if not self._scales_loss:  # The run may have been in fp16 until now.
            self._health.loss_scale = 1.0

    def _global_norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        parts = [local(part) for part in gradients if is_first_copy(part, self._world.rank)]
        norm = torch.nn.utils.get_total_norm(parts or [local(self._parameters[0]).new_zeros(1)])
        norm = norm.cpu() if self._decides_on_host else norm
        return self._world.sum(norm.double().square()).sqrt()

    def _apply(self, gradients: list[torch.Tensor], norm: torch.Tensor, rate: float) -> None:
        limit, is_finite = self._spec.max_grad_norm, norm.isfinite()
        device = self._parameters[0].device
        if gradients and (limit or self._scales_loss):
            clipping = (limit / (norm + 1e-6)).clamp(max=1) if limit else torch.ones_like(norm)
            factor = (clipping / self._health.loss_scale).float()
            multiply_all_([local(gradient) for gradient in gradients], factor.to(device))
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate
            if not self._decides_on_host:
                skip_step_if(optimizer, ~is_finite)
            optimizer.step()
        share = (is_finite * (1 - self._spec.ema_decay)).to(device)
        for name, average in self._average.items():
            local(average).lerp_(local(self._spec.parameters[name]), share)

    def _note(self, step: int, norm: float) -> None:
        if math.isfinite(norm):
            self._note_finite()
        else:
            self._note_skipped(step)
        self._meter.set(f"{self._spec.name}_skipped", self._health.skipped)
        if self._scales_loss:
            self._meter.set(f"{self._spec.name}_loss_scale", self._health.loss_scale)

    def _note_finite(self) -> None:
        health = self._health
        health.skipped_in_a_row = 0
        health.finite_in_a_row += 1
        health.applied += 1
        if self._scales_loss and health.finite_in_a_row % _UPDATES_BEFORE_SCALE_GROWS == 0:
            health.loss_scale *= 2

    def _note_skipped(self, step: int) -> None:
        health, name = self._health, self._spec.name
        health.finite_in_a_row = 0
        health.skipped += 1
        if health.loss_scale > 1:  # An overflow is how fp16 finds its scale, not a failure.
            health.loss_scale /= 2
            return
        health.skipped_in_a_row += 1
        log.warning(f"Step {step}: the {name}'s gradient is not finite; this update is skipped.")
        if health.skipped_in_a_row >= self._training.max_skipped_updates:
            raise UserError(
                f"The {name}'s gradient was not finite in {health.skipped_in_a_row} updates in a "
                f"row (training.max_skipped_updates), up to step {step}. Lower the learning rate "
                "or use bf16, and resume from an earlier checkpoint with experiment.resume_iter."
            )
