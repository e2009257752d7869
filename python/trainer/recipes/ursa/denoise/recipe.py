"""URSA's own objective: corrupt a grid along the metric path, and predict every clean code."""

import zlib
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import tokenstream
from fusedloss import cross_entropy
from trainer.compute.draws import Draws
from trainer.compute.tensors import send
from trainer.data.held_out import HeldOutRows
from trainer.errors import UserError
from trainer.io.files import digest
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.recipes.ursa.denoise.captions import draw_prompts, read_caption
from trainer.recipes.ursa.denoise.settings import DenoiseSettings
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
        noisy = self.base.path.corrupt_for_training(codes, draws, self._own.time_per_frame, backend)
        hidden = network.model(prompt_ids, noisy, networks.adapter)
        options = {"ignore_index": None, "backend": backend}
        return {"loss": network.lm_head(hidden, cross_entropy, codes.flatten(1), **options)}

    def validate(self, networks: Networks, rows: HeldOutRows[Rows]) -> tuple[dict[str, float], str]:
        def score(row: Rows, place: range) -> dict[str, Tensor]:
            draws = Draws(self.settings.training.seed, 0, place, "validation ")
            checksum = zlib.crc32(row.prompt_ids.numpy().tobytes() + row.codes[0].numpy().tobytes())
            loss = self.scores(networks, row, draws)["loss"]
            return {"loss": loss.view(1), "checksum": torch.tensor([checksum])}

        scores = rows.scores(score)
        basis = digest([scores["checksum"], self._own.time_per_frame])
        return {"loss": fmean(scores["loss"])}, basis

    def _encode(self, prompts: list[str]) -> Tensor:
        return self.base.tokenizer.encode(prompts, self._own.max_prompt_length)


class Denoise(Tuning[DenoiseSettings]):
    task_type = Denoising
