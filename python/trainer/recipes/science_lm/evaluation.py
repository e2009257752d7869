"""The loss terms on the held-out documents."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainer.compute.world import World
from trainer.data.held_out import dealt
from trainer.recipes.science_lm.data import ScienceData
from trainer.recipes.science_lm.documents import Document, Piece
from trainer.recipes.science_lm.networks import ScienceNetwork
from trainer.recipes.science_lm.objective import COUNT_NAMES, TERMS, Objective
from trainer.recipes.science_lm.settings import ScienceSettings


@dataclasses.dataclass(frozen=True)
class Evaluator:
    settings: ScienceSettings
    data: ScienceData
    network: ScienceNetwork
    objective: Objective
    world: World
    packs: bool

    @torch.no_grad()
    def scores(self) -> dict[str, Any]:
        """Score all the documents. Batching and ranks do not change the result."""
        by_source: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(()))
        records = Counter(documents=0, bad_records=0)
        windows = self.data.held_out()
        while found := self.world.each(lambda: next(windows, None)):
            name, window = found
            documents = [document for document in window if document]
            records.update(documents=len(documents), bad_records=len(window) - len(documents))
            by_source[name] = by_source[name] + self._totals(documents)
        whole = torch.stack(list(by_source.values())).sum(0)
        scores: dict[str, Any] = {**records, **self._means(whole)}
        if len(by_source) > 1:
            scores["sources"] = {name: self._means(totals) for name, totals in by_source.items()}
        return scores

    def _totals(self, documents: Sequence[Document]) -> torch.Tensor:
        """Return each term's sum and count, [2, terms]."""

        def score(sequences: list[list[Piece]]) -> torch.Tensor:
            inputs = self.data.inputs(sequences, self.packs)
            sums = self.network(self.objective, inputs.to(self.world.device)).cpu().double()
            return torch.stack([sums, sums.new_tensor([inputs.counts[term] for term in TERMS])])

        sequences = self.data.sequences(documents, self.packs)
        batches = dealt(sequences, self.settings.science_lm.batch_size_per_gpu, self.world, score)
        return sum(batches, torch.zeros(2, len(TERMS), dtype=torch.float64))

    def _means(self, totals: torch.Tensor) -> dict[str, float]:
        means = dict(zip(TERMS, (totals[0] / totals[1].clamp(min=1)).tolist(), strict=True))
        counts = dict(zip(TERMS, totals[1].long().tolist(), strict=True))
        weights = dataclasses.asdict(self.settings.loss_weights)
        return {
            "loss": sum(weights[term] * means[term] for term in TERMS),
            **means,
            "perplexity": math.exp(min(means["lm_loss"], 700)),
            **{name: counts[term] for term, name in COUNT_NAMES.items()},
        }


def as_metrics(scores: dict[str, Any]) -> dict[str, float]:
    metrics = {name: scores[name] for name in ("loss", *TERMS, "perplexity")}
    sources = scores.get("sources", {})
    return metrics | {f"lm_loss/{name}": own["lm_loss"] for name, own in sources.items()}


def digit_coverage(documents: Sequence[Document], digits: Sequence[int]) -> float | None:
    """Return the share of the texts' digits that are tokens of their own."""
    written = sum(len(re.findall("[0-9]", document.text)) for document in documents)
    alone = sum(int(np.isin(document.tokens.ids, digits).sum()) for document in documents)
    return alone / written if written else None
