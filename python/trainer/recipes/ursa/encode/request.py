"""The options of `data encode`. Nothing here imports torch, so that help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer.config.settings import Device
from trainer.errors import UserError
from trainer.io.limits import MAX_FPS, MAX_FRAMES, MAX_SIDE


@dataclass(frozen=True, kw_only=True)
class EncodeRequest:
    """Encode captioned videos and pictures as parquet for denoise, or pairs for preference.

    With --gpus N, the GPUs share the work. The same command again continues a stopped one,
    and encodes the files that were mended or added since.
    """

    source: Annotated[str, Argument(help="A table of clips or pairs, or a folder of media.")]
    model: Annotated[str, Option(help="An URSA model's folder or hub id.")]
    output: Annotated[Path, Option(help="The folder to write, or to continue.")]
    frames: Annotated[
        int | None, Option(min=1, max=MAX_FRAMES, help="Frames per video. Default: the model's.")
    ] = None
    height: Annotated[
        int | None, Option(min=1, max=MAX_SIDE, help="In pixels. Default: the model's.")
    ] = None
    width: Annotated[
        int | None, Option(min=1, max=MAX_SIDE, help="In pixels. Default: the model's.")
    ] = None
    fps: Annotated[
        float | None, Option(help="Frames to take per second of video. Default: URSA's 12.")
    ] = None
    frame_stride: Annotated[
        int | None, Option(min=1, max=MAX_FRAMES, help="Take every Nth frame, in place of --fps.")
    ] = None
    media: Annotated[
        Path | None, Option(help="The folder that a table's paths start from. Default: its own.")
    ] = None
    column: Annotated[
        str | None, Option(help="The column of captions. Default: caption, text or prompt.")
    ] = None
    file_column: Annotated[
        str | None, Option(help="The column of files. Default: path, video or the like.")
    ] = None
    filter: Annotated[str | None, Option(help="Keep the rows that meet this SQL condition.")] = None
    encoding: Annotated[str | None, Option(help="The text encoding, if not Unicode.")] = None
    ignore_timestamps: Annotated[
        bool, Option("--ignore-timestamps", help="The files are already cut into clips.")
    ] = False
    label: Annotated[
        str | None, Option(help="The column of a pair's winner. Default: Overall or label_0.")
    ] = None
    score: Annotated[
        str | None, Option(help="Pair each caption's best and worst clips by this column.")
    ] = None
    threads: Annotated[
        int | None, Option(min=1, max=256, help="Files that each rank decodes at once.")
    ] = None
    device: Annotated[Device, Option(help="Where to run.")] = "auto"

    def __post_init__(self) -> None:
        if self.fps is not None and not 0 < self.fps <= MAX_FPS:
            raise UserError(f"--fps must be above 0 and at most {MAX_FPS}, not {self.fps:g}.")
        if self.fps and self.frame_stride:
            raise UserError("Give --fps or --frame-stride, not both.")
