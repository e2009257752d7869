"""URSA's own objective: corrupt a grid along the metric path, and predict every clean code."""

import zlib
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import tokenstream
from fusedloss import cross_entropy, guided_kl
from trainer.compute.draws import Draws
from trainer.compute.tensors import send
from trainer.data.held_out import HeldOutRows
from trainer.errors import UserError
from trainer.io.files import digest
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.recipes.ursa.denoise.captions import draw_prompts, read_caption
from trainer.recipes.ursa.denoise.settings import DenoiseSettings, ObjectiveSettings
from trainer.recipes.ursa.settings import TuningRunSettings
from trainer.recipes.ursa.survey import Grids, check_motion_scores
from trainer.recipes.ursa.tuning import Networks, Rows, Task, Tuning
from trainer.recipes.ursa.ursa_cache import with_caches_as_parquet


class Denoising(Task[DenoiseSettings]):
    learner, code_columns = "model", ["codes"]

    def __init__(self, settings: DenoiseSettings, base: URSACheckpoint) -> None:
        super().__init__(settings, base)
        self._own = own = settings.denoise
        self.options["columns"] += filter(None, [own.short_caption_column, own.motion_column])
        self.held_out_batch = 1  # So that held-out rows may have any shapes.
        self._negative_ids = self._encode([own.guide.negative_prompt])

    @staticmethod
    def readable(source: Any, settings: TuningRunSettings) -> Any:
        return with_caches_as_parquet(source, settings.dataloader.cache_dir)

    def survey(self) -> Grids:
        grids = super().survey()
        if column := self._own.motion_column:
            check_motion_scores(self.source, self.settings.dataloader, column)
            if self.settings.evaluation.data:
                check_motion_scores(self.scored.source, self.scored.loader, column)
        return grids

    def read(self, stream: tokenstream.Stream, batch: tokenstream.Batch, rows: slice) -> Rows:
        plain, own = super().read(stream, batch, rows), self._own
        if not own.varies_captions:
            return plain
        if not batch.text:
            raise UserError(
                f"The column {self.settings.dataloader.caption_field} holds token ids, but "
                "denoise.short_caption_probability, motion_column and motion_probability need text."
            )
        captions = [read_caption(own, stream, batch, row) for row in range(rows.start, rows.stop)]
        return Rows(self._encode([caption.prompt() for caption in captions]), plain.codes, captions)

    def drawn_prompts(self, rows: Rows, draws: Draws) -> Tensor:
        if rows.captions is None:
            return super().drawn_prompts(rows, draws)
        own = self._own
        chances = {"short": own.short_caption_probability, "motion": own.motion_share}
        return self._encode(
            draw_prompts(rows.captions, draws, dropout=own.prompt_dropout, **chances)
        )

    def scores(self, networks: Networks, rows: Rows, draws: Draws) -> dict[str, Tensor]:
        backend, network = self.settings.training.loss_backend, networks.policy
        prompt_ids, codes = (
            send(part, self.base.device) for part in (rows.prompt_ids, *rows.codes)
        )
        times = self.base.path.draw_times(draws, codes.shape[1] if self._own.time_per_frame else 1)
        noisy = self.base.path.corrupt(codes, times, draws.key("noise"), backend)
        # First, while the policy has no graph.
        guided_loss = self._own.guide.share and self._guide(networks, prompt_ids, noisy, times)
        hidden = network.model(prompt_ids, noisy, networks.adapter)
        options = {"ignore_index": None, "backend": backend}
        loss = network.lm_head(hidden, cross_entropy, codes.flatten(1), **options)
        if guided_loss:
            loss = loss.lerp(network.lm_head(hidden, guided_loss), self._own.guide.share)
        return {"loss": loss}

    @staticmethod
    def heads(tuning: ObjectiveSettings) -> int:
        return 2 if tuning.guide.share else 1

    def validate(self, networks: Networks, rows: HeldOutRows[Rows]) -> tuple[dict[str, float], str]:
        def score(row: Rows, place: range) -> dict[str, Tensor]:
            draws = Draws(self.settings.training.seed, 0, place, "validation ")
            checksum = zlib.crc32(row.prompt_ids.numpy().tobytes() + row.codes[0].numpy().tobytes())
            loss = self.scores(networks, row, draws)["loss"]
            return {"loss": loss.view(1), "checksum": torch.tensor([checksum])}

        scores = rows.scores(score)
        basis = digest([scores["checksum"], self._own.time_per_frame])
        return {"loss": fmean(scores["loss"])}, basis

    @torch.no_grad()
    def _guide(
        self, networks: Networks, prompt_ids: Tensor, noisy: Tensor, times: NDArray[np.float64]
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the KL divergence from the reference's guided prediction, as a head's loss."""
        guide, reference = self._own.guide, networks.reference
        assert reference
        negative_ids = send(self._negative_ids, noisy.device).expand_as(prompt_ids)
        cond, uncond = reference.branches(
            noisy, prompt_ids, negative_ids if guide.scale > 1 else None
        )
        assert cond is not None
        # In sampling, the time is that of the noisiest frames.
        scales = torch.tensor(np.where(times.min(1) < guide.trunc, guide.scale, 1.0)).float()
        return partial(
            guided_kl,
            teacher_hidden=cond,
            teacher_weight=reference.lm_head.snapshot(),
            teacher_uncond=uncond,
            scale=1.0 if uncond is None else send(scales, noisy.device),
            backend=self.settings.training.loss_backend,
        )

    def _encode(self, prompts: list[str]) -> Tensor:
        return self.base.tokenizer.encode(prompts, self._own.max_prompt_length)


class Denoise(Tuning[DenoiseSettings]):
    task_type = Denoising
