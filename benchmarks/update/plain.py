"""A DiMO update in plain PyTorch: the same networks and passes, with whole logits and autograd."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.compute.draws import Draws
from trainer.io.weights import materialize
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.distill.noise_levels import NoiseLevels, draw_times
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.recipes.ursa.distill.update import Teacher

# Draws one code from each row of logits, given the step's draws and what the codes are for.
Draw = Callable[[Tensor, Draws, str], Tensor]


def multinomial(logits: Tensor, draws: Draws, purpose: str) -> Tensor:
    return torch.multinomial(logits.softmax(-1).flatten(0, 1), 1)


class PlainDistiller:
    def __init__(self, settings: DistillSettings, teacher: Teacher, draw: Draw = multinomial):
        self._settings, self._dimo, self._draw = settings, settings.distill, draw
        self._path, self._grid = teacher.path, teacher.grid
        self._device = device = teacher.path.vectors.device
        self._negative_ids = teacher.negative_ids.to(device)
        self._teacher, self.student, self._aux = (
            materialize(
                URSA(teacher.config),
                lambda name: teacher.weights(name, slice(None)).clone(),
                device,
                torch.float32,
            ).requires_grad_(trains)
            for trains in (False, True, True)
        )
        options = settings.optimizer_student.params
        self._optimizers = {
            network: torch.optim.AdamW(
                network.parameters(), options.lr, eps=options.eps, fused=True
            )
            for network in (self.student, self._aux)
        }

    def update(self, step: int, prompt_ids: Tensor) -> None:
        dimo, prompt_ids = self._dimo, prompt_ids.to(self._device)
        draws = Draws(self._settings.training.seed, step, range(len(prompt_ids)))
        start = draws.integers("start", len(self._path.vectors), *self._grid).to(self._device)
        generated, _ = self._guided(self.student, prompt_ids, start, dimo.student_scale)
        codes = self._draw(generated.detach(), draws, "generation").view_as(start)

        for number in range(dimo.fake_rounds):
            time = draw_times(dimo, self._path, draws, f"aux time {number}").item()
            noisy = self._corrupt(codes, time, draws, f"aux noise {number}")
            loss = F.cross_entropy(self._aux.visual_logits(prompt_ids, noisy)[0], codes.flatten())
            self._step(self._aux, loss)

        levels = NoiseLevels.draw(dimo, self._path, draws)
        noisy = self._corrupt(codes, levels.times.item(), draws, "student noise")
        scale = levels.scales.item()
        with torch.no_grad():
            teacher, teacher_uncond = self._guided(self._teacher, prompt_ids, noisy, scale)
            push = self._aux.visual_logits(prompt_ids, noisy).softmax(-1) - teacher.softmax(-1)
        student, student_uncond = self._guided(self.student, prompt_ids, noisy, scale)
        self._step(
            self.student,
            dimo.lambda_pg * (generated * push).sum(-1).mean()
            + dimo.lambda_kd * _kl(teacher, student)
            + dimo.lambda_kd_uncond * _kl(teacher_uncond, student_uncond),
        )

    def _guided(
        self, network: URSA, prompt_ids: Tensor, codes: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        uncond = network.visual_logits(self._negative_ids, codes)
        return torch.lerp(uncond, network.visual_logits(prompt_ids, codes), scale), uncond

    def _corrupt(self, codes: Tensor, time: float, draws: Draws, purpose: str) -> Tensor:
        logits = -self._path.beta(time) * self._path.distances(codes.flatten(1))
        return self._draw(logits, draws, purpose).view_as(codes)

    def _step(self, network: URSA, loss: Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), self._dimo.grad_clip)
        self._optimizers[network].step()
        self._optimizers[network].zero_grad()


def _kl(teacher: Tensor, student: Tensor) -> Tensor:
    teacher, student = (logits.flatten(0, 1).log_softmax(-1) for logits in (teacher, student))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)
