"""One DiMO update: generate, fit the aux to that, then correct the student."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusedloss import NoiseKey, cross_entropy, dimo_bridge, guided_kl, guided_sample
from trainer.compute.draws import Draws
from trainer.compute.placement import Weights
from trainer.compute.tensors import send
from trainer.engine.engine import Engine, MicroBatch
from trainer.engine.learner import Learner
from trainer.models.ursa.config import Grid, TransformerConfig
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.sampler import Sampler, starting_with
from trainer.models.ursa.transformer import Branches
from trainer.recipes.ursa.distill.flow import Flow
from trainer.recipes.ursa.distill.networks import Role, place_roles
from trainer.recipes.ursa.distill.noise_levels import NoiseLevels, Passes, draw_times, trained_step
from trainer.recipes.ursa.distill.pairing import Pairing, rate_multiple
from trainer.recipes.ursa.distill.pool import PoolRows
from trainer.recipes.ursa.distill.settings import DistillSettings


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """What an update needs of the teacher's checkpoint."""

    config: TransformerConfig
    weights: Weights
    path: MetricPath
    grid: Grid
    # [1, P]
    negative_ids: Tensor


@dataclass
class _Generation:
    """A micro-batch on its way through an update."""

    batch: MicroBatch
    prompt_ids: Tensor
    negative_ids: Tensor
    # The first frames, for image-to-video. All three networks always see them clean.
    given: Tensor | None
    # What the differentiated pass is given, and at which guidance it runs.
    start: Tensor
    scale: float
    # The generator's output with its graph, if that was worth keeping, and the codes drawn from it.
    hidden: Branches | None
    codes: Tensor


@dataclass(frozen=True)
class _Comparison:
    """The generated codes made noisy, and what the teacher makes of them."""

    noisy: Tensor
    scales: Tensor
    teacher: Branches
    teacher_weight: Tensor


class Distiller:
    def __init__(
        self,
        settings: DistillSettings,
        engine: Engine,
        teacher: Teacher,
        pool: PoolRows | None = None,
    ) -> None:
        self._settings, self._dimo, self._engine = settings, settings.distill.of_updates(), engine
        self._path, self._grid = teacher.path, teacher.grid
        self._device, self._backend = engine.world.device, settings.training.loss_backend
        self._negative_ids = teacher.negative_ids.to(self._device)
        roles = place_roles(
            engine, teacher.config, teacher.weights, self._dimo, settings.training.seed
        )
        self._teacher, self.student, self._aux = roles["teacher"], roles["student"], roles["aux"]
        self._student_learner = self._add_learner("student", self.student)
        self._aux_learner = self._add_learner("aux", self._aux)
        self.sampler = Sampler(
            network=self.student.network,
            adapter=self.student.adapter,
            path=teacher.path,
            grid=teacher.grid,
            steps=self._dimo.student_steps,
            student_times=tuple(teacher.path.times(self._dimo.student_steps)),
            guidance=self._dimo.student_scale,
            guidance_until=self._dimo.teacher_cfg_trunc,
            negative_ids=self._negative_ids,
            temperature=self._dimo.student_temperature,
            backend=self._backend,
        )
        self._pool = pool
        if self._dimo.pairing_steps:
            self._pairing = Pairing(
                target=self._teacher,
                student=self.student,
                learner=self._student_learner,
                flow=Flow(teacher.path),
                grid=teacher.grid,
                student_steps=self._dimo.student_steps,
                backend=self._backend,
            )
        # The last update's samples, [global batch, *grid], on every rank.
        self.previous: Tensor | None = None

    def update(self, step: int, prompt_ids: Tensor) -> None:
        """Run one update. `prompt_ids` are this rank's for the whole step."""
        batches = self._engine.micro_batches(step, self._dimo.batch_size_per_gpu)
        run = self._pair if step < self._dimo.pairing_steps else self._distil
        codes = run(step, batches, send(prompt_ids, self._device))
        self._student_learner.step(step)
        self.previous = self._engine.world.concatenate(codes)
        self._engine.meter.count(tokens=codes.numel())

    def _pair(self, step: int, batches: list[MicroBatch], prompt_ids: Tensor) -> Tensor:
        return torch.cat([self._pairing.learn(b, *self._task(b, prompt_ids)) for b in batches])

    def _distil(self, step: int, batches: list[MicroBatch], prompt_ids: Tensor) -> Tensor:
        engine, dimo, size = self._engine, self._dimo, self._dimo.batch_size_per_gpu
        # With accumulation, holding every micro-batch's graph would defeat its purpose.
        keep_graph = len(batches) == 1 and dimo.bridge_weight > 0
        generations = [self._generate(b, *self._task(b, prompt_ids), keep_graph) for b in batches]

        # Only the bridge reads the aux.
        for round_number in range(dimo.fake_rounds if dimo.bridge_weight else 0):
            for generation in generations:
                self._fit_aux(generation, round_number)
            self._aux_learner.step(step)

        levels = NoiseLevels.draw(dimo, self._path, engine.global_draws(step, size))
        for generation in generations:
            self._correct_student(generation, levels)
        engine.meter.set("guided_share", float((levels.scales != 1).mean()))
        return torch.cat([generation.codes for generation in generations])

    def _task(self, batch: MicroBatch, prompt_ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return a micro-batch's prompt ids, and its first frames if it is given any."""
        if self._dimo.image_to_video:
            return self.beginnings(batch.draws)
        return prompt_ids[batch.rows], None

    def _generate(
        self, batch: MicroBatch, prompt_ids: Tensor, given: Tensor | None, keep_graph: bool
    ) -> _Generation:
        start, scale = self._earlier_steps(batch, prompt_ids, given)
        negative_ids = self._negative_ids.expand_as(prompt_ids)
        with torch.set_grad_enabled(keep_graph):
            hidden = self._run_generator(start, prompt_ids, scale)
        with torch.no_grad():
            codes = self.student.head(
                hidden.cond,
                guided_sample,
                key=batch.draws.key("generation"),
                uncond=hidden.uncond,
                scale=scale,
                temperature=self._dimo.tau,
                backend=self._backend,
            )
        kept = hidden if keep_graph else None
        return _Generation(
            batch, prompt_ids, negative_ids, given, start, scale, kept, codes.view_as(start)
        )

    def beginnings(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """Draw prompt ids and first frames from the pool, since a frame belongs to its prompt."""
        assert self._pool
        prompt_ids, codes = self._pool.draw(draws)
        first_frames = codes.view(-1, *self._grid)[:, :1].contiguous()
        return send(prompt_ids, self._device), send(first_frames, self._device)

    @torch.no_grad()
    def _earlier_steps(
        self, batch: MicroBatch, prompt_ids: Tensor, given: Tensor | None
    ) -> tuple[Tensor, float]:
        """Run the student up to the step that trains, and return that step's input and guidance."""
        sampler, codes = self.sampler, starting_with(given, self._starting_codes(batch))
        trained = trained_step(batch.draws, sampler.steps)
        draws = replace(batch.draws, scope="student ")
        for step in range(trained):
            codes = sampler.advance(prompt_ids, codes, step, draws, given)
            self.student.count(codes, prompt_ids, branches=1 + (sampler.guidance_at(step) > 1))
            self.student.count_head(codes.numel())
        return codes, sampler.guidance_at(trained)

    def _run_generator(self, start: Tensor, prompt_ids: Tensor, scale: float) -> Branches:
        negative_ids = self._negative_ids.expand_as(prompt_ids) if scale != 1 else None
        return self.student(start, prompt_ids, negative_ids)

    def _starting_codes(self, batch: MicroBatch) -> Tensor:
        """Draw uniform codes, or for some slots their last sample with a share replaced."""
        dimo, draws = self._dimo, batch.draws
        start = send(draws.integers("start", len(self._path.vectors), *self._grid), self._device)
        if self.previous is None or not dimo.p_init_mix_ratio:
            return start
        # After a resume with a larger global batch, the new slots have no previous sample.
        previous = self.previous[batch.slots]
        mixed = draws.chance("mixing", dimo.p_init_mix_ratio).reshape(-1, 1, 1, 1)
        kept = mixed & ~draws.chance("replacement", dimo.p_mix_corrupt_frac, *self._grid)
        count = len(previous)
        start[:count] = previous.where(
            send(torch.from_numpy(kept[:count]), start.device), start[:count]
        )
        return start

    def _corrupt(
        self, generation: _Generation, times: NDArray[np.float64], key: NoiseKey
    ) -> Tensor:
        noisy = self._path.corrupt(generation.codes, times, key, self._backend)
        return starting_with(generation.given, noisy)

    def _fit_aux(self, generation: _Generation, round_number: int) -> None:
        """Train the aux to denoise the student's samples, as the teacher denoises real data."""
        draws, codes = generation.batch.draws, generation.codes
        times = draw_times(self._dimo, self._path, draws, f"aux time {round_number}")
        key = draws.key(f"aux noise {round_number}")
        noisy = self._corrupt(generation, times, key)
        hidden = self._aux(noisy, generation.prompt_ids, None).cond
        loss = self._aux.head(
            hidden, cross_entropy, codes.flatten(1), ignore_index=None, backend=self._backend
        )
        self._aux_learner.backward(loss, is_last=generation.batch.is_last)
        self._engine.meter.record("loss_aux", loss)

    def _correct_student(self, generation: _Generation, levels: NoiseLevels) -> None:
        """Backpropagate the bridge and then the KL terms, so that their graphs never coexist."""
        dimo, batch = self._dimo, generation.batch
        passes = levels.passes(dimo, batch.round_slots)
        # Without a bridge, the later rounds may have no backward pass at all.
        is_last = batch.is_last or not dimo.bridge_weight
        bridge = kd = kd_uncond = torch.zeros((), device=self._device)
        if passes.teacher_cond or passes.teacher_uncond:
            comparison = self._ask_teacher(generation, levels, passes)
            if dimo.bridge_weight:
                bridge = self._bridge(generation, comparison)
                self._student_learner.backward(dimo.bridge_weight * bridge, is_last=is_last)
            if passes.kd or passes.kd_uncond:
                anchored = torch.tensor(levels.anchored[batch.slots, None], dtype=torch.float32)
                kd, kd_uncond = self._anchors(
                    generation, comparison, passes, send(anchored, kd.device)
                )
                self._student_learner.backward(
                    dimo.lambda_kd * kd + dimo.uncond_weight * kd_uncond, is_last=is_last
                )
        total = dimo.bridge_weight * bridge + dimo.lambda_kd * kd + dimo.uncond_weight * kd_uncond
        terms = {"loss": total, "loss_bridge": bridge, "loss_kd": kd, "loss_kd_uncond": kd_uncond}
        for name, value in terms.items():
            self._engine.meter.record(name, value)

    @torch.no_grad()
    def _ask_teacher(
        self, generation: _Generation, levels: NoiseLevels, passes: Passes
    ) -> _Comparison:
        batch = generation.batch
        key = batch.draws.key("student noise")
        noisy = self._corrupt(generation, levels.times[batch.slots], key)
        hidden = self._teacher(
            noisy,
            generation.prompt_ids if passes.teacher_cond else None,
            generation.negative_ids if passes.teacher_uncond else None,
        )
        scales = send(torch.tensor(levels.scales[batch.slots], dtype=torch.float32), self._device)
        return _Comparison(noisy, scales, hidden, self._teacher.network.lm_head.snapshot())

    def _bridge(self, generation: _Generation, comparison: _Comparison) -> Tensor:
        """Push the generator's logits by how the aux and the teacher differ on the noisy codes."""
        dimo = self._dimo
        with torch.no_grad():
            aux = self._aux(comparison.noisy, generation.prompt_ids, None).cond
        generator = generation.hidden or self._run_generator(
            generation.start, generation.prompt_ids, generation.scale
        )
        generation.hidden = None
        return self.student.head(
            generator.cond,
            dimo_bridge,
            comparison.teacher.cond,
            comparison.teacher_weight,
            aux,
            self._aux.network.lm_head.snapshot(),
            student_uncond=generator.uncond,
            student_scale=generation.scale,
            teacher_uncond=comparison.teacher.uncond,
            teacher_scale=comparison.scales,
            temperature=dimo.tau_kd,
            forward_weight=dimo.lambda_pg / dimo.bridge_weight,
            reverse_weight=dimo.reverse_weight / dimo.bridge_weight,
            backend=self._backend,
        )

    def _anchors(
        self, generation: _Generation, comparison: _Comparison, passes: Passes, anchored: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the two KL terms, which keep the student near the teacher on noisy codes."""
        teacher, weight = comparison.teacher, comparison.teacher_weight
        student = self.student(
            comparison.noisy,
            generation.prompt_ids if passes.kd else None,
            generation.negative_ids if passes.student_uncond else None,
        )
        shared = {
            "temperature": self._dimo.tau_kd,
            "token_weight": anchored,
            "backend": self._backend,
        }
        kd = kd_uncond = torch.zeros((), device=self._device)
        if passes.kd:
            kd = self.student.head(
                student.cond,
                guided_kl,
                teacher.cond,
                weight,
                teacher_uncond=teacher.uncond,
                student_uncond=student.uncond if self._dimo.student_mode == "guided" else None,
                scale=comparison.scales,
                **shared,
            )
        if passes.kd_uncond:
            kd_uncond = self.student.head(
                student.uncond, guided_kl, teacher.uncond, weight, **shared
            )
        return kd, kd_uncond

    def _add_learner(self, name: str, role: Role) -> Learner:
        settings, is_student = self._settings, name == "student"
        optimizer = settings.optimizer_student if is_student else settings.optimizer_aux
        return self._engine.add_learner(
            name,
            role.network,
            optimizer,
            partial(rate_multiple, settings),
            self._dimo.grad_clip,
            parameters=role.trained(),
            averaged=is_student,
        )
