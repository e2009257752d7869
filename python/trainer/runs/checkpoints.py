"""Save a run's checkpoints in the background, prune old ones, and find one to open."""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainer.compute.world import World
from trainer.errors import UserError
from trainer.io.files import discard, draft_of, publish, remove, write_json
from trainer.io.terminal import log
from trainer.runs.checkpoint_format import Checkpoint, DamagedCheckpoint, Snapshot, State, manifest
from trainer.runs.folder import MANIFEST, START, claim, hold, kept_steps, saved_steps

# This empty file marks a checkpoint that the clock triggered, and that the next save removes.
_INTERIM = "interim"


def newest_record(folder: Path) -> dict[str, Any] | None:
    """Return what the newest readable manifest says of its run, without verifying any tensors."""
    for path in reversed(saved_steps(folder).values()):
        with suppress(DamagedCheckpoint):
            return Checkpoint.open(path).within("run").values
    return None


def find_checkpoint(
    folder: Path, step: int | None, world: World, held: ExitStack | None = None
) -> Checkpoint | None:
    """Open the checkpoint of `step`, or else the newest undamaged one. Return None if none exist.

    No run removes or moves it until `held` closes.
    """
    steps = world.on_leader(lambda: (saved_steps if step is None else kept_steps)(folder))
    if step is not None:
        if step not in steps:
            saved = ", ".join(map(str, steps)) or "none"
            raise UserError(f"{folder} has no checkpoint of step {step}. It has: {saved}.")
        return _open_verified(steps[step], world, held)
    for path in reversed(steps.values()):
        try:
            return _open_verified(path, world, held)
        except DamagedCheckpoint as damage:
            log.warning(f"Passing over a damaged checkpoint: {damage}")
    if steps:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Restore one from a copy, "
            "or start afresh in another experiment.output_dir."
        )
    return None


def _open_verified(path: Path, world: World, held: ExitStack | None) -> Checkpoint:
    def verify() -> None:
        if held is not None:
            hold(path, held)
        Checkpoint.open(path).verify(world.rank, world.size)

    world.together(verify)
    return Checkpoint.open(path)


class SaveClock:
    """Tells when one more step would put over `seconds` between two saves. 0 turns it off."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.restart()

    def restart(self) -> None:
        self._saved = self._asked = time.monotonic()

    def is_running_out(self) -> bool:
        """Return whether to save now. Call it once per step, since it times the steps."""
        now = time.monotonic()
        step, self._asked = now - self._asked, now
        return 0 < self._seconds < now + step - self._saved


class CheckpointWriter:
    """Writes one checkpoint at a time, on a thread and a process group of its own."""

    def __init__(
        self,
        folder: Path,
        keep_last: int,
        side_channel: World,
        when_saved: Callable[[Path], None] = lambda checkpoint: None,
    ) -> None:
        self._folder, self._keep_last, self._world = folder, keep_last, side_channel
        self._when_saved = when_saved
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(
        self,
        step: int,
        parts: Mapping[str, State],
        spared: Collection[int] = (),
        is_interim: bool = False,
    ) -> None:
        """Copy the state to host memory and start writing it. Pruning keeps the `spared` steps."""
        self.wait()
        self._pending = self._thread.submit(
            self._write, step, Snapshot.take(parts, self._world.rank), spared, is_interim
        )

    @property
    def has_failed(self) -> bool:
        pending = self._pending
        return pending is not None and pending.done() and pending.exception() is not None

    def wait(self) -> None:
        """Finish the save in progress, and raise its error, which all ranks share."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(
        self, step: int, snapshot: Snapshot, spared: Collection[int], is_interim: bool
    ) -> None:
        path = self._folder / (f"step-{step:06d}" if step else START)
        try:
            files = self._world.together(partial(snapshot.write, draft_of(path)))
            content = manifest(step, snapshot.values, files)
            self._world.on_leader(partial(self._commit, path, content, spared, is_interim))
        except UserError as error:
            if self._world.is_leader:
                remove(draft_of(path))
            raise UserError(
                f"Step {step} was not saved: {error} Earlier checkpoints are intact. "
                "Once that is put right, the same command continues from the newest."
            ) from None
        if not is_interim:
            self._world.on_leader(partial(self._when_saved, path))

    def _commit(
        self, path: Path, content: dict[str, Any], spared: Collection[int], is_interim: bool
    ) -> None:
        draft = draft_of(path)
        if not all((draft / file["name"]).exists() for file in content["files"]):
            raise UserError(f"{self._folder} must be on a file system that all nodes share.")
        write_json(draft / MANIFEST, content)
        try:
            if is_interim:
                (draft / _INTERIM).touch()
            publish(draft, path)
            self._prune(content["step"], spared)
        except OSError as error:
            raise UserError(f"{error}.") from None
        log.info(f"Saved {path}")

    def _prune(self, newest: int, spared: Collection[int]) -> None:
        saved = kept_steps(self._folder)
        lasting = [step for step, path in saved.items() if not (path / _INTERIM).exists()]
        for step in saved.keys() - {newest, *spared, *lasting[-self._keep_last :]}:
            with ExitStack() as held:
                if claim(saved[step], held):  # If it is being read, a later save removes it.
                    discard(saved[step])
