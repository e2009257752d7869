"""Assemble a report's page from its runs, and from the galleries that their recipes declare."""

import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.recipes import declaration_of, declarations
from trainer.recipes.gallery import Gallery, GalleryRequest, spread
from trainer.report import charts
from trainer.report.folder import SIGNATURE, ReportFolder
from trainer.report.run import Run
from trainer.runs.results import HELD_OUT, Score

_MOST_STEPS_ON_A_SLIDER = 24
_MOST_CHARACTERS = 4000
_ELEMENTS = {".mp4": "video", ".png": "img", ".gif": "img", ".webp": "img", ".wav": "audio"}
_TEXTS = (".txt", ".json", ".jsonl")
_OF_THE_MACHINE = ("mfu", "_per_second", "_seconds", "_gib", "_retries", "_passes")


class Chart(NamedTuple):
    title: str
    address: str


class Exhibit(NamedTuple):
    """A gallery's file on the page: an element with its address, or `pre` with its text."""

    element: str
    content: str


def render(
    runs: Sequence[Run], data: Mapping[str, Path], request: GalleryRequest, folder: ReportFolder
) -> str:
    """Return the page of some runs and named folders of data. Its files go into `folder`."""
    of_data = [(name, _data_gallery(path, request)) for name, path in data.items()]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    return environment.get_template("index.html").render(
        signature=SIGNATURE,
        names=[*(run.name for run in runs), *data],
        written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        runs=runs,
        colour=charts.colour,
        exhibit=lambda file: _exhibit(file, folder),
        score_charts=list(_score_charts(runs, folder)),
        score_rows=_compared([run.scores.plain for run in runs]),
        galleries=_galleries(runs, request),
        data_galleries=of_data,
        curves=_curve_charts(runs, folder),
        settings=_compared([run.values for run in runs]),
    )


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list({name: None for group in groups for name in group})


def _compared(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return each key's value in each column, or None where a column lacks it."""
    return {key: [column.get(key) for column in columns] for key in _union(columns)}


def _score_charts(runs: Sequence[Run], folder: ReportFolder) -> Iterator[Chart]:
    """Chart the teachers' ladders, and each score that has an error bar."""
    rungs: dict[int, list[tuple[float, Score]]] = {}
    students: dict[int, Score] = {}
    for number, run in enumerate(runs):
        usable = [rung for rung in run.scores.ladder if rung.keys() >= {"steps", "distance"}]
        if usable:
            rungs[number] = [(rung["steps"].value, rung["distance"]) for rung in usable]
            for name, score in run.scores.by_set.get("distance", {}).items():
                if name.startswith("student"):
                    students[number] = score
    if rungs:
        svg = charts.ladder(rungs, students)
        yield Chart("distance by the teacher's steps", folder.store(svg, ".svg"))

    columns = [
        run.scores.by_set | {name: {"": score} for name, score in run.scores.plain.items()}
        for run in runs
    ]
    for name, row in _compared(columns).items():
        scores = {number: sets for number, sets in enumerate(row) if sets}
        bounds = (score.bounds for sets in scores.values() for score in sets.values())
        if any(low < high for low, high in bounds):
            yield Chart(name, folder.store(charts.error_bars(scores), ".svg"))


def _curve_charts(runs: Sequence[Run], folder: ReportFolder) -> dict[str, list[Chart]]:
    """Chart every metric, under one of three headings."""
    metrics = {
        name: {number: curve for number, curve in enumerate(row) if curve}
        for name, row in _compared([run.curves for run in runs]).items()
    }
    teachers = {
        name: metrics.pop(name.replace(HELD_OUT, f"{HELD_OUT}teacher_", 1), {})
        for name in list(metrics)
        if name.startswith(HELD_OUT)
    }
    groups: dict[str, list[Chart]] = {"Held out": [], "Training": [], "Speed and memory": []}
    held_out, training, machine = groups.values()
    for name, curves in metrics.items():
        group = machine if name.endswith(_OF_THE_MACHINE) else training
        chart = Chart(name, folder.store(charts.curves(curves, teachers.get(name, {})), ".svg"))
        (held_out if name in teachers else group).append(chart)
    return {heading: group for heading, group in groups.items() if group}


def _galleries(runs: Sequence[Run], request: GalleryRequest) -> list[tuple[int, Gallery]]:
    """Return every gallery after its run's number. Those of one kind stand side by side."""
    found = [(n, each) for n, run in enumerate(runs) for each in _run_galleries(run, request)]
    titles = [each.title for _, each in found]
    return sorted(found, key=lambda entry: titles.index(entry[1].title))


def _run_galleries(run: Run, request: GalleryRequest) -> Iterator[Gallery]:
    galleries = []
    if run.settings and (declared := declaration_of(run.settings.recipe).galleries):
        galleries += pkgutil.resolve_name(declared)(run.folder, run.settings, request)
    for gallery in (*galleries, run.previews()):
        # Later ones are left over from before the run went back to an earlier step.
        steps = sorted(step for step in gallery.by_step if step <= run.last_step)
        kept = {steps[index] for index in spread(len(steps), _MOST_STEPS_ON_A_SLIDER)}
        by_step = {step: gallery.by_step[step] for step in steps if step in (*kept, run.best_step)}
        if by_step or gallery.rows or gallery.note:
            yield replace(gallery, by_step=by_step)


def _data_gallery(path: Path, request: GalleryRequest) -> Gallery:
    for declared in declarations().values():
        show = declared.data_gallery and pkgutil.resolve_name(declared.data_gallery)
        gallery: Gallery | None = show(path, request) if show else None
        if gallery:
            return gallery
    raise UserError(
        f"{path} is not a run's folder, which has a config.yaml, nor one that `data encode` wrote."
    )


def _exhibit(file: Path, folder: ReportFolder) -> Exhibit | None:
    """Put a file on the page, or return None if a browser cannot show it."""
    try:
        if file.suffix in _ELEMENTS:
            return Exhibit(_ELEMENTS[file.suffix], folder.include(file))
        if file.suffix in _TEXTS:
            with file.open(encoding="utf-8", errors="replace") as text:
                return Exhibit("pre", text.read(_MOST_CHARACTERS) + "…" * len(text.read(1)))
    except OSError as error:
        log.warning(f"{file} is left out: {error.strerror}.")
    return None
