"""The arguments of `data encode`. Help must be quick, so nothing here imports torch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer.declaration import Device


def encode(
    source: Annotated[str, Argument(help="A table of clips or of pairs, or a folder.")],
    model: Annotated[str, Option(help="An URSA model's folder or hub id.")],
    output: Annotated[Path, Option(help="A new folder.")],
    frames: Annotated[int | None, Option(min=1, help="Per video. Default: the model's.")] = None,
    height: Annotated[int | None, Option(min=1, help="In pixels. Default: the model's.")] = None,
    width: Annotated[int | None, Option(min=1, help="In pixels. Default: the model's.")] = None,
    frame_stride: Annotated[int, Option(min=1, help="2 takes every other frame.")] = 2,
    media: Annotated[
        Path | None, Option(help="Where a table's paths start. Default: its folder.")
    ] = None,
    column: Annotated[
        str | None, Option(help="Of the captions. Default: caption, text or prompt.")
    ] = None,
    filter: Annotated[str | None, Option(help="An SQL condition on a table's rows.")] = None,
    encoding: Annotated[str | None, Option(help="Of the table, if not UTF-8 or UTF-16.")] = None,
    ignore_timestamps: Annotated[
        bool, Option("--ignore-timestamps", help="The files are cut into clips already.")
    ] = False,
    label: Annotated[
        str | None, Option(help="Of pairs, the verdict's column. Default: Overall or label_0.")
    ] = None,
    score: Annotated[
        str | None, Option(help="Pair each caption's best and worst clips by this column.")
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, max=256, help="Files that each rank decodes at once.")
    ] = None,
    device: Annotated[Device, Option(help="Where to run.")] = Device.auto,
) -> None:
    """Encode captioned videos and pictures as parquet for denoise, or pairs for preference.

    Under torchrun, the ranks share the work. The same command again continues a stopped one.
    """
    from trainer.data.clips import TableOptions
    from trainer.recipes.denoise.encoding import EncodeRequest, encode_clips

    table = TableOptions(
        column=column,
        media=media,
        filter=filter,
        encoding=encoding,
        ignore_timestamps=ignore_timestamps,
        label=label,
        score=score,
    )
    request = EncodeRequest(
        source=source,
        model=model,
        output=output,
        frames=frames,
        height=height,
        width=width,
        frame_stride=frame_stride,
        table=table,
        threads=threads,
        device=device,
    )
    encode_clips(request)
