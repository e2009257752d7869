"""verl-omni's command line for offline DPO, as settings of the dpo recipe."""

import dataclasses
import difflib
import importlib.util
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar

from tokenstream import FileError
from trainer.config.load import Request
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.recipes.dpo.settings import DPOSettings
from trainer.recipes.dpo.verl_keys import ACTOR, FIXED, MODEL, RENAMED, WITHOUT_EFFECT

_OUR_GROUPS = {field.name for field in dataclasses.fields(DPOSettings)} - {"recipe"}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_LOGGERS = ("console", "file", "tensorboard", "wandb")
_EPOCHS = 30
_QUOTED = re.compile(r"""[^=]*=(["'])(.*)""", re.DOTALL)
_DEFAULTS: dict[str, Any] = {
    "recipe": "dpo",
    "dpo": {"lora_rank": 0},
    # verl-omni logs every step, and keeps every checkpoint.
    "experiment": {"log_every": 1, "keep_last": 0},
    "optimizer": {"params": {"lr": 1e-4}},
    "lr_scheduler": {"params": dict.fromkeys(("lr_max", "lr_min"), "${optimizer.params.lr}")},
}


@dataclasses.dataclass(frozen=True)
class _TranslatedRequest(Request):
    # By our key, the argument that the user wrote.
    origins: dict[str, str]

    def _origin(self, key: str) -> str:
        written = self.origins.get(key)
        return f"argument {written}" if written else super()._origin(key)


class VerlCommand:
    """Translates verl-omni's arguments. Each is honoured, warned of as ineffective, or refused."""

    usage: ClassVar[tuple[str, str]] = (
        "VERL_OMNI_ARGUMENTS",
        "offline DPO, from verl-omni's command line",
    )

    def __init__(
        self, arguments: Sequence[str], launched_ranks: int | None = None, planning: bool = False
    ) -> None:
        self._given, self._is_planning = _parse(arguments), planning
        self._read: set[str] = set()
        self._settings: dict[str, str] = {}
        self._origins: dict[str, str] = {}
        self._warnings: list[str] = []
        self._refuse_other_methods()
        self.ranks = self._count_ranks(launched_ranks, planning)
        self._read.update(RENAMED)
        for key in self._given:  # In their order, since two keys may name one setting.
            if key in RENAMED and (text := self._text(key)) is not None:
                self._set(RENAMED[key], text, key)
        self._split_batches()
        self._translate_sharding()
        self._translate_intervals()
        self._translate_logging()
        self._translate_resuming()
        self._steps = self._number("trainer.total_training_steps")
        self._epochs = self._number("trainer.total_epochs") or _EPOCHS
        self._account_for_the_rest()

    @staticmethod
    def recognises(arguments: Sequence[str]) -> bool:
        signs = ("actor_rollout_ref.", "algorithm.", "--config-name")
        return any(argument.lstrip("+").startswith(signs) for argument in arguments)

    def request(self) -> Request:
        steps = self._count_steps(self._request(steps=1).settings(DPOSettings))
        for warning in self._warnings:
            log.warning(warning)
        return self._request(steps)

    def _count_steps(self, settings: DPOSettings) -> int:
        """As verl-omni does, train for the steps or for the epochs' whole batches, if fewer."""
        try:
            pairs = _count_pairs(settings)
        except FileError:
            if self._is_planning:  # A plan may be made before the data is.
                return self._steps or self._epochs
            raise
        if pairs < self._batch:
            raise UserError(
                f"data.train_batch_size is {self._batch}, but the data has only {pairs} pairs."
            )
        most = self._epochs * (pairs // self._batch)
        if self._steps and most < self._steps:
            self._warnings.append(
                f"trainer.total_epochs={self._epochs} ends the run after {most} steps."
            )
        return min(most, self._steps or most)

    def _request(self, steps: int) -> Request:
        data = {**_DEFAULTS, "training": {"max_train_steps": steps}}
        return _TranslatedRequest(Path("the command line"), data, self._settings, self._origins)

    def _refuse_other_methods(self) -> None:
        for key, only in FIXED.items():
            if (self._text(key) or only).lower().removesuffix(".yaml") != only.lower():
                raise self._refusal(
                    key,
                    f"only {only} is supported. This trains SD3 by offline DPO on stored pairs, "
                    "without online rollouts or a reward model",
                )
        for key in ("data.train_files", MODEL + "path"):
            if self._text(key) is None and RENAMED[key] not in self._given:
                raise UserError(f"The argument {key}=... is required.")

    def _count_ranks(self, launched: int | None, planning: bool) -> int:
        nodes = self._number("trainer.nnodes") or 1
        per_node = self._number("trainer.n_gpus_per_node")
        if launched is None and nodes > 1 and not planning:
            raise self._refusal(
                "trainer.nnodes", "start this on each node with torchrun --nnodes N ... -m trainer"
            )
        if launched and per_node and nodes * per_node != launched:
            source = "of --gpus" if planning else "that were launched"
            raise self._refusal(
                "trainer.n_gpus_per_node",
                f"with trainer.nnodes={nodes} that is not the {launched} ranks {source}",
            )
        return launched or nodes * (per_node or 1)

    def _split_batches(self) -> None:
        """Derive our batch sizes. Two keys count pairs on all ranks; the third, pictures on one."""
        step_key, update_key = "data.train_batch_size", ACTOR + "ppo_mini_batch_size"
        micro_key = ACTOR + "ppo_micro_batch_size_per_gpu"
        self._batch = self._number(step_key) or self._number(update_key) or self.ranks
        update, pictures = self._number(update_key) or self._batch, self._number(micro_key) or 2
        if self._batch % update:
            raise self._refusal(update_key, f"it must divide {step_key}, {self._batch}")
        if update % self.ranks:
            key = update_key if self._text(update_key) else step_key
            raise self._refusal(
                key, f"pairs are never split, so it must be a multiple of the {self.ranks} ranks"
            )
        if pictures % 2:
            raise self._refusal(micro_key, "it counts pictures, two per pair, so it must be even")
        share = update // self.ranks
        micro = min(pictures // 2, share)
        if share % micro:
            raise self._refusal(
                micro_key, f"it must divide a rank's {2 * share} pictures per update"
            )
        self._set("dpo.updates_per_step", self._batch // update, update_key)
        self._set("training.gradient_accumulation_steps", share // micro, micro_key)
        self._set("dpo.batch_size_per_gpu", micro, micro_key)

    def _translate_sharding(self) -> None:
        fsdp = ACTOR + "fsdp_config."
        if dtype := self._text(key := fsdp + "model_dtype"):
            self._set("training.mixed_precision", _PRECISIONS.get(dtype, dtype), key)
        for key in (fsdp + "param_offload", fsdp + "optimizer_offload", fsdp + "offload_policy"):
            if (flag := self._text(key) or "false").lower() != "false":
                self._set("parallel.cpu_offload", flag, key)
        if (size := self._interval(key := fsdp + "fsdp_size")) and size < self.ranks:
            self._set("parallel.sharding", "hybrid", key)
            self._set("parallel.shard_size", size, key)

    def _translate_intervals(self) -> None:
        warmup = self._interval(key := ACTOR + "optim.lr_warmup_steps")
        self._set("lr_scheduler.params.warmup_steps", warmup, key)
        self._set("experiment.save_every", self._interval(key := "trainer.save_freq"), key)
        every = self._interval(key := "trainer.test_freq")
        self._set("evaluation.every", every, key)
        self._set("evaluation.at_end", bool(every), key)
        shows = self._interval(key := "trainer.log_val_generations")
        self._set("experiment.sample_every", every if shows else 0, key)

    def _translate_logging(self) -> None:
        loggers = re.findall(r"\w+", self._text(key := "trainer.logger") or "")
        if set(loggers) - set(_LOGGERS):
            raise self._refusal(key, f"the loggers are {', '.join(_LOGGERS)}")
        project = self._text("trainer.project_name") or "verl"
        self._set("experiment.tensorboard", "tensorboard" in loggers, key)
        if "wandb" in loggers and importlib.util.find_spec("wandb"):
            self._set("experiment.wandb_project", project, key)
        elif "wandb" in loggers:
            self._warnings.append(
                "Nothing is logged to wandb, which is not installed: pip install wandb"
            )
        name = self._text("trainer.experiment_name") or "offline_dpo"
        self._settings.setdefault("experiment.name", name)
        self._settings.setdefault("experiment.output_dir", f"checkpoints/{project}/{name}")

    def _translate_resuming(self) -> None:
        mode = self._text(key := "trainer.resume_mode") or "auto"
        output = self._text("experiment.output_dir") or self._settings["experiment.output_dir"]
        folder = Path(output).expanduser()
        if mode == "disable":
            self._set("experiment.resume", False, key)
        elif mode == "resume_path":
            self._resume_from(folder)
        elif mode != "auto":
            raise self._refusal(key, "it must be auto, disable or resume_path")
        elif (folder / "latest_checkpointed_iteration.txt").exists():
            self._warnings.append(f"{folder} holds verl's own checkpoints, which are not resumed.")

    def _resume_from(self, folder: Path) -> None:
        if not (text := self._text(key := "trainer.resume_from_path")):
            raise self._refusal("trainer.resume_mode", f"it needs {key}")
        path = Path(text).expanduser()
        step = re.fullmatch(r"(?:step-|global_step_)0*([1-9]\d*)", path.name)
        places = (folder.resolve(), (folder / "checkpoints").resolve())
        if not step or path.parent.resolve() not in places or (path / "actor").exists():
            raise self._refusal(
                key,
                f"it must be a checkpoint of this trainer, {folder}/checkpoints/step-N. "
                "trainer.default_local_dir names the run's folder",
            )
        self._set("experiment.resume_iter", step[1], key)

    def _account_for_the_rest(self) -> None:
        idle = []
        for key, text in self._given.items():
            if key.partition(".")[0] in _OUR_GROUPS:
                self._set(key, text, key)
            elif key in FIXED:
                idle.append(key)
            elif key in self._read:
                continue
            elif any(
                fnmatchcase(key, known) for known in (*WITHOUT_EFFECT, "trainer.resume_from_path")
            ):
                idle.append(key)
            else:
                nearest = difflib.get_close_matches(key, [*self._read, *WITHOUT_EFFECT], 1, 0.85)
                advice = (
                    f"Did you mean {nearest[0]}?"
                    if nearest
                    else "Remove it, or give one of our own settings in its place: "
                    "`python -m trainer train --help recipe=dpo` lists them."
                )
                raise UserError(f"argument {key}={text}: this key is not supported. {advice}")
        if idle:
            self._warnings.append(f"These have no effect here: {', '.join(idle)}.")

    def _text(self, key: str) -> str | None:
        self._read.add(key)
        # References to our own settings, and to the environment, are filled in later.
        text = re.sub(
            r"\$\{([\w.]+)\}",
            lambda reference: _unquoted(self._given.get(reference[1], reference[0])),
            _unquoted(self._given.get(key, "null")),
        )
        return None if text in ("null", "None") else text

    def _number(self, key: str) -> int | None:
        if (text := self._text(key)) is not None and not (text.isdecimal() and int(text)):
            raise self._refusal(key, "it must be a whole number, at least 1")
        return None if text is None else int(text)

    def _interval(self, key: str) -> int:
        """Read an interval, in which verl-omni's -1 and 0 both mean never."""
        return 0 if self._text(key) in ("-1", "0") else self._number(key) or 0

    def _set(self, ours: str, value: object, key: str) -> None:
        self._settings[ours] = str(value)
        if key in self._given:
            self._origins[ours] = f"{key}={self._given[key]}"

    def _refusal(self, key: str, cause: str) -> UserError:
        return UserError(f"argument {key}={self._given.get(key)}: {cause}.")


def _count_pairs(settings: DPOSettings) -> int:
    from trainer.data.streams import open_stream

    data, holdout = settings.dpo.data, settings.evaluation.holdout
    with open_stream(data, settings.dataloader, batch_size=1, holdout=holdout) as stream:
        return stream.num_rows


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(r"""'[^']*'|"[^"]*\"""", text) else text


def _parse(arguments: Sequence[str]) -> dict[str, str]:
    """Parse Hydra's grammar: `+` adds a key, `~` removes one, and the last of two wins."""
    given: dict[str, str] = {}
    for argument in _whole_arguments(arguments):
        key, equals, text = argument.partition("=")
        given.pop(key.lstrip("+~"), None)
        if key.startswith("~"):
            continue
        if not equals:
            raise UserError(f"{argument!r} is not a setting, a.b=value.")
        given[key.lstrip("+")] = text
    return given


def _whole_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """Rejoin `--option value`, and a quoted value that `$(cat FILE)` split at its spaces."""
    rest = iter(arguments)
    for argument in rest:
        if argument in ("--config-name", "--config-path"):
            argument += f"={next(rest, '')}"
        while (opened := _QUOTED.fullmatch(argument)) and opened[1] not in opened[2]:
            if (more := next(rest, None)) is None:
                raise UserError(f"argument {argument[:80]}: its quote is never closed.")
            argument += f" {more}"
        yield argument
