"""Write an export that is fit to publish: with a model card, and without local paths."""

import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.config import schema
from trainer.errors import UserError
from trainer.io.files import read_json, read_text, write_json
from trainer.io.locations import is_url
from trainer.io.terminal import log
from trainer.models.family import Description, Model, family_of
from trainer.runs.folder import tag_of
from trainer.runs.results import Scores, logged_lines

if TYPE_CHECKING:
    from trainer.runs.saved import SavedRun

_CARD, _PROJECT = "README.md", "tokenstream-trainer"
_TEMPLATE = Path(__file__).with_name("card.md")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_IN_THE_HUBS_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?$")
# The keys under which libraries and trainers note where a file was.
_KEY_OF_A_PATH = re.compile(r"(_path|_dir|_file|_config|_checkpoint)$")
_LICENCE_FILE = re.compile(r"licen[cs]e|notice|copying|use_policy", re.IGNORECASE)
_LICENCE_KEYS = ("license", "license_name", "license_link")
# From a heading that names a licence to the next heading that is not below it.
_LICENCE_SECTION = re.compile(r"^(#+) [^\n]*licen[cs].*?(?=^(?!\1#)#+ |\Z)", re.I | re.M | re.S)


def write_export(model: Model, folder: Path, run: "SavedRun[Any] | None" = None) -> None:
    """Export a model to an empty folder, with its card. `run` is the one that trained it."""
    if run and not run.step_checkpoint and family_of(run.folder.final):
        shutil.copytree(run.folder.final, folder, dirs_exist_ok=True)  # It is an export already.
    else:
        model.export(folder)
    for path in (*folder.rglob("*config.json"), *folder.glob("model_index.json")):
        _remove_paths(path)
    _write_card(model.describe(), folder, run)


def public_name(location: str | Path) -> str:
    """Return a hub id as it is, and of a path or a URL only the last part."""
    name = str(location)
    if cached := _IN_THE_HUBS_CACHE.search(name):
        return "/".join(cached.groups())
    if is_url(name):
        return name.partition("://")[2].partition("?")[0].partition("/")[2].rpartition("/")[2]
    if _HUB_ID.fullmatch(name) and not Path(name).parent.is_dir():
        return name
    return Path(name).expanduser().absolute().name


def _remove_paths(config: Path) -> None:
    """Shorten the paths that a config notes. One that has none stays the same, byte for byte."""
    try:
        stored = read_json(config)
    except UserError:  # A stray file of the base model's, which no library could load either.
        return
    if (public := _without_paths(stored)) != stored:
        write_json(config, public)


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    is_path = isinstance(value, str) and "/" in value and _KEY_OF_A_PATH.search(key)
    return public_name(value) if is_path else value


def _write_card(about: Description, folder: Path, run: "SavedRun[Any] | None") -> None:
    from huggingface_hub import ModelCard, ModelCardData

    inherited, text = _inherit(about.base_folder, folder) if about.base_folder else ({}, "")
    if not about.method and _PROJECT in (inherited.get("tags") or ()):
        assert about.base_folder  # A copy of an export, whose own card says more than a new one.
        shutil.copyfile(about.base_folder / _CARD, folder / _CARD)
        return
    base = public_name(about.base) if about.base else None
    is_on_the_hub = bool(base and "/" in base)
    data = ModelCardData(
        base_model=base if is_on_the_hub else None,
        library_name=about.library,
        pipeline_tag=about.task,
        tags=[_PROJECT, *([run.settings.recipe] if run else [])],
        **{key: inherited[key] for key in _LICENCE_KEYS if key in inherited},
    )
    card = ModelCard.from_template(
        data,
        template_str=_TEMPLATE.read_text(encoding="utf-8"),
        about=about,
        base=base,
        is_on_the_hub=is_on_the_hub,
        run=run,
        step=run and _step_of(run),
        scores=run and _scores_of(run),
        licence=inherited.get("license_name") or inherited.get("license"),
        licence_sections=[found[0].strip() for found in _LICENCE_SECTION.finditer(text)],
    )
    card.save(folder / _CARD)


def _inherit(base: Path, folder: Path) -> tuple[dict[str, Any], str]:
    """Copy the base model's licence files, and return the metadata and the text of its card."""
    from huggingface_hub import ModelCard

    for path in base.iterdir():
        if path.is_file() and _LICENCE_FILE.match(path.name):
            shutil.copyfile(path, folder / path.name)
    if not (path := base / _CARD).is_file():
        return {}, ""
    try:
        text = read_text(path)
        if not text.lstrip().startswith("---"):  # The library would warn of that.
            return {}, text
        card = ModelCard(text, ignore_metadata_errors=True)
    except Exception:  # The library passes on whatever its YAML parser and its classes raise.
        kept = shutil.copyfile(path, folder / "README-of-base-model.md")
        log.warning(f"{path} is no valid model card. For its licence, it is kept as {kept.name}.")
        return {}, ""
    return card.data.to_dict(), card.text


def _step_of(run: "SavedRun[Any]") -> int:
    """Return the step of a run's weights. Those in `final` are the last step's."""
    saved = run.step_checkpoint
    return saved.step if saved else int(run.settings.training.max_train_steps)


def _scores_of(run: "SavedRun[Any]") -> tuple[Scores, bool] | None:
    """Return the scores of exactly these weights and settings, and whether on training data."""
    folder, step, tag = run.folder, _step_of(run), tag_of(run.changes)
    labels = (run.label, folder.evaluation_of(step, run.ema).stem)
    for stored in _readable([folder.evaluations / f"{label}{tag}.json" for label in labels]):
        return Scores.of(stored), stored.get("held_out") is False
    if run.changes:
        return None
    for stored in _readable([folder.evaluation]):  # All that the first release kept.
        is_same = (stored.get("step"), stored.get("ema", False)) == (step, run.ema)
        if is_same and "changed_settings" not in stored:
            return Scores.of(stored), stored.get("held_out") is False
    if run.ema:  # Validation scores the weights in training, and not their moving average.
        return None
    logged = (Scores.logged_in(line) for line in logged_lines(folder) if line["step"] == step)
    if not (scores := next(filter(None, logged), None)):
        return None
    best = run.step_checkpoint and run.checkpoint.within("run").values.get("best")
    scores.headline = best.get("headline") if best and best["step"] == step else None
    values = schema.flatten(run.settings)
    return scores, values.get("evaluation.holdout") == 0 and not values.get("evaluation.data")


def _readable(paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    for path in filter(Path.exists, paths):
        try:
            yield read_json(path)
        except UserError as error:  # No reason to lose an export.
            log.warning(f"{error} Its scores are left out of the model card.")
