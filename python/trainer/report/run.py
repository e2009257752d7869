"""Gather what a report shows of one run, in whatever state the run is."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream import redact
from trainer.config import schema
from trainer.config.load import read_request
from trainer.config.settings import Settings
from trainer.errors import UserError
from trainer.io.files import read_json, read_text
from trainer.io.terminal import log
from trainer.recipes import load_settings
from trainer.recipes.gallery import Gallery, Row
from trainer.runs import migrations
from trainer.runs.checkpoint_format import Checkpoint
from trainer.runs.folder import RunFolder, saved_steps
from trainer.runs.results import Scores, is_qualifier, logged_lines
from trainer.runs.saved import Standing

Numbers = NDArray[np.float64]


class Curve(NamedTuple):
    """A metric's values, and the ends of their error bars. NaN stands for what is not known."""

    steps: Numbers
    values: Numbers
    low: Numbers
    high: Numbers


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    folder: RunFolder
    # None if they cannot be loaded, as when the recipe is not installed.
    settings: Settings | None
    # Each setting as text, by dotted key.
    values: dict[str, str]
    curves: dict[str, Curve]
    last_step: int
    best_step: int | None
    stop_reason: str | None
    scores: Scores
    # Which weights the scores are of.
    scored: str

    @classmethod
    def read(cls, name: str, folder: RunFolder) -> "Run":
        settings, values = _settings(folder)
        curves, last_step, last_scored = _history(folder)
        scores, scored = _latest_scores(folder, last_scored)
        stopped = folder.stopped_marker
        return cls(
            name=name,
            folder=folder,
            settings=settings,
            values={key: redact(_as_text(value)) for key, value in values.items()},
            curves=curves,
            last_step=last_step,
            best_step=_best_step(folder),
            stop_reason=read_text(stopped).strip() if stopped.is_file() else None,
            scores=scores,
            scored=scored,
        )

    @property
    def status(self) -> str:
        if self.stop_reason is not None:
            return "Stopped itself"
        return "Finished" if self.folder.finished_marker.exists() else "Not finished"

    def previews(self) -> Gallery:
        """Return the samples that any recipe writes during training, as `samples/step-N.*`."""
        files = defaultdict(list)
        for path in sorted(self.folder.samples.glob("step-*.*")):
            if step := re.fullmatch(r"step-(\d+)", path.stem):
                files[int(step[1])].append(path)
        by_step = {step: [Row("", [paths])] for step, paths in files.items()}
        return Gallery(title="Previews", by_step=by_step)


def _settings(folder: RunFolder) -> tuple[Settings | None, dict[str, Any]]:
    request = read_request(folder.config)
    try:
        settings = load_settings(request, is_saved=True)
    except UserError as error:
        log.warning(f"{error} Its settings are shown as they are stored.")
        return None, dict(_leaves(migrations.upgrade_config(request.data)))
    return settings, schema.flatten(settings)


def _leaves(group: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in group.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _history(folder: RunFolder) -> tuple[dict[str, Curve], int, dict[str, Any]]:
    """Return the curves, the last logged step, and the last line that has held-out scores."""
    # Lines with the same names form a table, which numpy converts far quicker than Python would.
    tables: dict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
    last_step, last_scored = 0, {"step": 0}
    for line in logged_lines(folder):
        tables[tuple(line)].append(tuple(line.values()))
        last_step = line["step"]
    pieces = defaultdict(list)
    for names, rows in tables.items():
        last = dict(zip(names, rows[-1], strict=True))
        if last["step"] >= last_scored["step"] and Scores.logged_in(last):
            last_scored = last
        columns = dict(zip(names, map(_numbers, zip(*rows, strict=True)), strict=True))
        for name in columns:
            if name != "step" and not is_qualifier(name, columns):
                pieces[name].append(_curve(name, columns))
    curves = {}
    for name, parts in pieces.items():
        joined = np.concatenate(parts, axis=1)
        if np.isfinite(joined[1]).any():
            curves[name] = Curve(*joined[:, joined[0].argsort(kind="stable")])
    return curves, last_step, last_scored


def _numbers(column: tuple[Any, ...]) -> Numbers:
    try:
        return np.fromiter(column, float)
    except (TypeError, ValueError):
        return np.array([cell if isinstance(cell, int | float) else np.nan for cell in column])


def _curve(name: str, columns: Mapping[str, Numbers]) -> Curve:
    values, error = columns[name], columns.get(f"{name}_error", np.nan)
    low = columns.get(f"{name}_low", values - error)
    high = columns.get(f"{name}_high", values + error)
    return Curve(columns["step"], values, low, high)


def _latest_scores(folder: RunFolder, line: Mapping[str, Any]) -> tuple[Scores, str]:
    """Return the scores of `eval.json`, or those of a validation that came after it."""
    stored: dict[str, Any] = {}
    try:
        stored = read_json(folder.evaluation) if folder.evaluation.exists() else {}
    except UserError as error:
        log.warning(f"{error} Its scores are left out.")
    step = stored.get("step")
    # `eval --best` scores an earlier step on purpose, and only once the run has ended.
    has_ended = folder.finished_marker.exists() or (folder.stopped_marker).exists()
    if not stored or (isinstance(step, int) and step < line["step"] and not has_ended):
        return Scores.logged_in(line), f"step {line['step']:,}"
    remarks = [f"step {step:,}" if isinstance(step, int) else "final weights"]
    remarks += ["moving average"] * bool(stored.get("ema"))
    remarks += ["changed settings"] * ("changed_settings" in stored)
    remarks += ["on training prompts"] * (stored.get("held_out") is False)
    return Scores.of(stored), ", ".join(remarks)


def _best_step(folder: RunFolder) -> int | None:
    for path in reversed(saved_steps(folder.checkpoints).values()):
        with suppress(UserError):  # It is damaged, or the run has just removed it.
            best = Standing.best_as_of(Checkpoint.open(path))
            return best.step if best else None
    return None
