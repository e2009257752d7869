"""Translate DeepSpeed's ZeRO stage and offload, from a file or `accelerate`, to our settings."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from trainer.config.files import read_mapping
from trainer.config.settings import ParallelSettings, Settings, Sharding
from trainer.errors import UserError
from trainer.io.terminal import log

# Stage 1 shards only the optimiser; FSDP2's nearest mode shards the gradients too.
_STAGES: dict[str, Sharding] = {"0": "replicated", "1": "zero2", "2": "zero2", "3": "zero3"}
_OFFLOADS = ("offload_optimizer", "offload_param")


@dataclasses.dataclass(frozen=True)
class _Zero:
    origin: str
    stage: object
    offload_devices: list[object]
    unused: list[str]


def resolve_parallel(settings: Settings) -> ParallelSettings:
    """Return the parallel settings with `sharding` and `cpu_offload` filled in."""
    parallel = settings.parallel
    _check_launcher_precision(settings.training.mixed_precision)
    path = parallel.deepspeed_config
    zero = _from_file(Path(path)) if path else _from_launcher()
    if zero is None:
        sharding, offload = parallel.sharding or "zero3", bool(parallel.cpu_offload)
    else:
        sharding, offload = _translate(zero)
        for name, value in (("sharding", sharding), ("cpu_offload", offload)):
            if (given := getattr(parallel, name)) not in (None, value):
                raise UserError(
                    f"parallel.{name} is {given}, but {zero.origin} asks for {value}. "
                    f"Set parallel.{name}=null, or drop the DeepSpeed settings."
                )
    return dataclasses.replace(parallel, sharding=sharding, cpu_offload=offload)


def _translate(zero: _Zero) -> tuple[Sharding, bool]:
    sharding = _STAGES.get(str(zero.stage))
    if sharding is None:
        raise UserError(f"{zero.origin}: the ZeRO stage must be 0, 1, 2 or 3, not {zero.stage!r}.")
    for device in zero.offload_devices:
        if device not in (None, "none", "cpu"):
            raise UserError(f"{zero.origin}: offload to {device!r} is not supported; use cpu.")
    offload = "cpu" in zero.offload_devices
    log.info(
        f"{zero.origin}: DeepSpeed ZeRO stage {zero.stage} translates to FSDP2 with "
        f"parallel.sharding={sharding}, parallel.cpu_offload={str(offload).lower()}."
    )
    if zero.unused:
        log.warning(
            f"{zero.origin}: these have no effect, since the trainer's own settings decide them: "
            f"{', '.join(zero.unused)}."
        )
    return sharding, offload


def _from_file(path: Path) -> _Zero:
    content = read_mapping(path)
    if "deepspeed_config" in content:
        return _from_accelerate(_group(content, "deepspeed_config", path), str(path), path.parent)
    if "zero_optimization" not in content:
        raise UserError(f"{path} has neither `zero_optimization` nor `deepspeed_config`.")
    zero = _group(content, "zero_optimization", path)
    devices = [_group(zero, name, path).get("device") for name in _OFFLOADS]
    if zero.get("cpu_offload"):  # DeepSpeed's older spelling.
        devices.append("cpu")
    unused = [name for name in content if name != "zero_optimization"]
    unused += [name for name in zero if name not in ("stage", "cpu_offload", *_OFFLOADS)]
    return _Zero(str(path), zero.get("stage", 0), devices, unused)


def _from_accelerate(group: dict[str, Any], origin: str, folder: Path) -> _Zero:
    if (name := group.get("deepspeed_config_file")) not in (None, "none"):
        return _from_file(Path(name) if Path(name).exists() else folder / name)
    offloads = [f"{name}_device" for name in _OFFLOADS]
    unused = [name for name in group if name not in ("zero_stage", *offloads)]
    return _Zero(origin, group.get("zero_stage", 2), [group.get(key) for key in offloads], unused)


def _from_launcher() -> _Zero | None:
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() != "true":
        return None
    prefix = "ACCELERATE_DEEPSPEED_"
    group = {
        name.removeprefix(prefix).lower(): value
        for name, value in os.environ.items()
        if name.startswith(prefix)
    }
    group["deepspeed_config_file"] = group.pop("config_file", "none")
    return _from_accelerate(group, "accelerate launch", Path())


def _check_launcher_precision(precision: str) -> None:
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if asked not in ("no", precision):
        log.warning(
            f"accelerate's mixed_precision={asked} has no effect: "
            f"training.mixed_precision={precision} decides."
        )


def _group(content: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    group = content.get(name) or {}
    if not isinstance(group, dict):
        raise UserError(f"{path}: `{name}` must be a mapping, not {group!r}.")
    return group
