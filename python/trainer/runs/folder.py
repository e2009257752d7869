"""A run's folder, which one run at a time may write to. This module imports no torch."""

import itertools
import json
import os
import re
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.errors import UserError, explaining_os_errors
from trainer.io.files import digest, discard, read_json, read_text, remove, write_json, write_text
from trainer.io.locks import lock
from trainer.io.terminal import log
from trainer.runs import migrations

if TYPE_CHECKING:
    from trainer.compute.world import World

MANIFEST = "manifest.json"
# The checkpoint of step 0, while that is the best. It is no `step-N`, since no run resumes from it.
START = "start"
_CONFIG_HEADING = "# The resolved settings of this run, written by the trainer.\n"
_CHANGES = "changed_settings"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def is_run(self) -> bool:
        # Some pipelines have a config.yaml of their own.
        return self.config.is_file() and not (self.path / "transformer").is_dir()

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def final(self) -> Path:
        return self.checkpoints / "final"

    @property
    def samples(self) -> Path:
        return self.path / "samples"

    @property
    def evaluation(self) -> Path:
        return self.path / "eval.json"

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations"

    @property
    def global_batch(self) -> Path:
        return self.path / "batch.json"

    def evaluation_of(self, step: int, ema: bool = False) -> Path:
        return self.evaluations / f"step-{step:06d}{'-ema' * ema}.json"

    def write_scores(self, label: str, scores: dict[str, Any], changes: Mapping[str, Any]) -> Path:
        """Write scores to `evaluations/LABEL.json`, which is returned, and a copy to `eval.json`.

        Scores under `changes` to the run's settings get a name of their own, and replace only
        other such scores in `eval.json`.
        """
        migrations.file_lone_evaluation(self.evaluation, self.evaluation_of)
        own = self.evaluations / f"{label}{tag_of(changes)}.json"
        if changes:
            scores = scores | {_CHANGES: changes}
        write_json(own, scores)
        if not (changes and self.evaluation.exists()) or _CHANGES in read_json(self.evaluation):
            write_json(self.evaluation, scores)
        return own

    @property
    def finished_marker(self) -> Path:
        """The file that tells a job script not to requeue."""
        return self.path / "finished"

    @property
    def stopped_marker(self) -> Path:
        """The file that says why a run has stopped itself."""
        return self.path / "stopped"

    def within(self, place: str) -> Path:
        """Resolve a path from the settings, which is absolute or relative to this folder."""
        return self.path / Path(place).expanduser()

    @contextmanager
    def claimed(self, world: "World") -> Iterator[None]:
        """Hold the folder's lock, which the system releases however the process ends."""
        with ExitStack() as held:
            world.on_leader(lambda: self._lock(held))
            yield

    def keep_checkpoints_in(self, place: str) -> None:
        """Make `checkpoints` a link to another folder, so that every reader still finds them."""
        link, target = self.checkpoints, self.within(place)
        try:
            if link.is_symlink() and not link.exists():
                raise UserError(
                    f"{link} links to {link.readlink()}, which is gone. If the checkpoints have "
                    "moved, link to their new place. To start afresh, remove the link."
                )
            if target.resolve() != link.resolve():
                self._link_checkpoints(place)
            elif link.is_symlink():
                self._own(link.resolve())
        except OSError as error:
            raise UserError(
                f"experiment.checkpoint_dir: {target} cannot be used: {error.strerror}."
            ) from None

    def _link_checkpoints(self, place: str) -> None:
        """Link `checkpoints` to `place`. Refuse if either already holds checkpoints."""
        link, target = self.checkpoints, self.within(place).resolve()
        setting = f"experiment.checkpoint_dir: {target}"
        if link.resolve() in target.parents:
            raise UserError(f"{setting} lies within {link}, which is to link to it.")
        if any(link.glob("[!.]*")):
            raise UserError(
                f"{setting} is not where the checkpoints of {self.path} are ({link.resolve()}). "
                "For a new run, choose another experiment.output_dir too. "
                "To continue this one, put the setting back."
            )
        if saved_steps(target) or (target / self.final.name).exists():
            raise UserError(
                f"{setting} holds checkpoints already. Each run needs a folder of its own. "
                f"If they are this run's, make {link} a link to them."
            )
        self._own(target)
        if link.is_symlink():
            link.unlink()
        remove(link)
        link.symlink_to(Path(place).expanduser())

    def _own(self, checkpoints: Path) -> None:
        """Mark a checkpoint folder as this run's. Two runs would prune each other's checkpoints."""
        mark = checkpoints / ".run"
        if mark.is_file():
            owner = RunFolder(Path(read_text(mark)))
            if owner.checkpoints.resolve() == checkpoints and not owner.path.samefile(self.path):
                raise UserError(
                    f"experiment.checkpoint_dir: {checkpoints} belongs to the run {owner.path}. "
                    "Each run needs a folder of its own."
                )
        write_text(mark, str(self.path.resolve()))

    def refuse_foreign_files(self) -> None:
        """Refuse to start in a folder where another program's files would be overwritten."""
        if is_run_config(self.config):
            return
        for path in (self.config, self.metrics, self.evaluation, self.final):
            if path.exists():
                raise UserError(
                    f"{path} is not from a run of this trainer, and would be overwritten. "
                    "Move it, or choose another experiment.output_dir."
                )

    def refuse_to_go_back_under_a_reader(self, step: int) -> None:
        for saved, path in saved_steps(self.checkpoints).items():
            with ExitStack() as tried:
                if saved > step and not claim(path, tried):
                    raise UserError(
                        f"Going back to step {step} would move {path}, which another command is "
                        "reading. Let that finish first."
                    )

    def write_config(self, resolved: str) -> None:
        write_text(self.config, _CONFIG_HEADING + resolved)

    def rewind(self, step: int) -> None:
        """Take the folder back to `step`. Whatever was saved after it is moved, not deleted."""
        for draft in self.checkpoints.glob(".*.partial"):
            remove(draft)
        self.finished_marker.unlink(missing_ok=True)
        self.stopped_marker.unlink(missing_ok=True)
        lines = self.metrics.read_text(errors="replace") if self.metrics.exists() else ""
        later = [path for saved, path in saved_steps(self.checkpoints).items() if saved > step]
        start = [] if step else [self.checkpoints / START]
        if later or (step == 0 and self.final.exists()):
            scores = [path for path in self.evaluations.glob("step-*") if _step_of(path) > step]
            scores += [] if step else self.evaluations.glob(f"{START}*.json")
            aside = self.set_aside(*reversed(later), *start, self.final, self.evaluation, *scores)
            write_text(aside / self.metrics.name, lines)
            log.warning(f"What was saved after step {step} has been moved to {aside}.")
        for path in start:
            discard(path)
        kept = (line for line in lines.splitlines(keepends=True) if _is_logged_by(line, step))
        write_text(self.metrics, migrations.upgrade_metrics("".join(kept)))

    def set_aside(self, *paths: Path) -> Path:
        """Move those of `paths` that exist to a new folder, and return that."""
        places = (self.path / f"set-aside-{number}" for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.mkdir()
        for path in filter(Path.exists, paths):
            shutil.move(path, aside / path.name)  # Checkpoints may be on another disk.
        return aside

    def _lock(self, held: ExitStack) -> None:
        path = self.path / ".lock"
        with explaining_os_errors(f"experiment.output_dir: {self.path} cannot be written"):
            self.path.mkdir(parents=True, exist_ok=True)
            path.touch()
            if not lock(path, held):
                raise UserError(
                    f"{self.path} is in use by another run ({read_text(path)}). "
                    "Stop that run, or choose another experiment.output_dir."
                )
            path.write_text(f"process {os.getpid()} on {socket.gethostname()}")


def saved_steps(folder: Path) -> dict[int, Path]:
    """Return the checkpoints in `folder`, oldest first. One gets its name only once whole."""
    matches = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def kept_steps(folder: Path) -> dict[int, Path]:
    """Return `saved_steps`, after step 0 if its checkpoint is there."""
    return ({0: folder / START} if (folder / START).is_dir() else {}) | saved_steps(folder)


def hold(checkpoint: Path, held: ExitStack) -> None:
    """Keep a run from removing or moving a checkpoint until `held` closes."""
    with suppress(OSError):  # Reading it gives the better message.
        lock(checkpoint / MANIFEST, held, shared=True, wait=True)


def claim(checkpoint: Path, held: ExitStack) -> bool:
    """Keep readers out of a checkpoint until `held` closes. Return False if one is reading it."""
    try:
        return lock(checkpoint / MANIFEST, held)
    except OSError:  # Without a manifest, it has no reader.
        return True


def is_run_config(path: Path) -> bool:
    """Return whether a settings file is one that a run has stored."""
    return path.is_file() and path.read_bytes().startswith(_CONFIG_HEADING.encode())


def tag_of(changes: Mapping[str, Any]) -> str:
    """Return what a file's name gets to tell it from those made with other settings."""
    return f"-{digest(changes)[:8]}" if changes else ""


def _step_of(path: Path) -> int:
    number = re.match(r"step-(\d+)", path.name)
    return int(number[1]) if number else 0


def _is_logged_by(line: str, step: int) -> bool:
    try:
        return line.endswith("\n") and json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):  # A kill cut the line short.
        return False
