"""`python -m trainer`. Commands import what they need when they run, so that help is quick."""

import enum
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tokenstream
from trainer.config.load import shipped_configs
from trainer.errors import UserError
from trainer.recipes.dpo.verl import is_verl_command
from trainer.sampling_request import SampleRequest
from trainer.terminal import start_logging

_HELP = """Post-train generative models.

\b
python -m trainer [a.b=value ...]               run the built-in demo
python -m trainer config=FILE [a.b=value ...]   train; on N GPUs, torchrun --nproc-per-node N -m ...
python -m trainer VERL_OMNI_ARGUMENTS           offline DPO, from verl-omni's command line

FILE may be the name of a shipped config; `configs` lists those of every recipe. The same command
again continues a stopped run.
"""

app = typer.Typer(
    help=_HELP,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "terminal_width": 100},
)
data = typer.Typer(help="Prepare a recipe's data.", no_args_is_help=True)
app.add_typer(data, name="data")

Run = Annotated[Path, Argument(help="A run's folder.")]
Overrides = Annotated[list[str] | None, Argument(help="Settings to change, as a.b=value.")]
Step = Annotated[int | None, Option(min=1, help="Use this step's checkpoint, not the newest.")]
Best = Annotated[bool, Option("--best", help="Use the step that scored best in training.")]
Ema = Annotated[bool, Option("--ema", help="Use the moving average of the weights.")]


class Format(enum.StrEnum):
    mp4 = "mp4"
    gif = "gif"
    png = "png"


class Device(enum.StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"
    mps = "mps"


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(version("tokenstream-trainer"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings={"ignore_unknown_options": True})
def train(overrides: Overrides = None) -> None:
    """Train with config=FILE, or else run the demo. The word `train` is optional."""
    from trainer.commands.train import train_or_demo

    train_or_demo(overrides or [])


@app.command()
def sample(
    model: Annotated[str, Argument(help="A run, or a model's folder or hub id.")],
    overrides: Overrides = None,
    prompt: Annotated[list[str] | None, Option(help="A prompt. May be repeated.")] = None,
    prompts: Annotated[str | None, Option(help="A text, CSV or parquet file of prompts.")] = None,
    column: Annotated[str, Option(help="The column of --prompts to read.")] = "caption",
    limit: Annotated[int | None, Option(min=1, help="Take only so many from --prompts.")] = None,
    output: Annotated[Path, Option(help="The folder to add the files to.")] = Path("samples"),
    format: Annotated[Format | None, Option(help="Default: mp4 for video, else png.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Sampler steps.")] = None,
    guidance: Annotated[float | None, Option(min=1, help="Guidance scale; 1 is none.")] = None,
    negative_prompt: Annotated[str | None, Option(help="What to guide away from.")] = None,
    motion: Annotated[float | None, Option(min=0, help="A motion score to prefix.")] = None,
    frames: Annotated[int | None, Option(min=1, help="Frames of video or speech.")] = None,
    height: Annotated[int | None, Option(min=1, help="In pixels.")] = None,
    width: Annotated[int | None, Option(min=1, help="In pixels.")] = None,
    prompt_length: Annotated[int | None, Option(min=1, help="Tokens to pad prompts to.")] = None,
    fps: Annotated[int, Option(min=1, help="Frames a second.")] = 12,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="The noise.")] = 0,
    batch_size: Annotated[int, Option(min=1, help="Prompts to sample at once.")] = 1,
    device: Annotated[Device, Option(help="Where to run.")] = Device.auto,
    step: Step = None,
    best: Best = False,
    ema: Ema = False,
) -> None:
    """Turn prompts into videos, pictures, speech or text.

    Steps, guidance, prompt options and size default to what was recorded with the weights.
    Speech takes settings too: speech.language, speech.seconds, speech.reference_audio and others.
    """
    from trainer.commands.runs import Choice
    from trainer.commands.sample import read_prompts, sample_from

    request = SampleRequest(
        prompts=read_prompts(prompt or [], prompts, column, limit),
        output=output,
        format=format,
        steps=steps,
        guidance=guidance,
        negative_prompt=negative_prompt,
        motion=motion,
        frames=frames,
        height=height,
        width=width,
        prompt_length=prompt_length,
        fps=fps,
        seed=seed,
        batch_size=batch_size,
        device=device,
    )
    sample_from(model, overrides or [], Choice(step, best, ema), request)


@app.command("eval")
def evaluate(
    run: Run, overrides: Overrides = None, step: Step = None, best: Best = False, ema: Ema = False
) -> None:
    """Score a run. Under torchrun, the ranks share the work.

    The scores go to evaluations/step-N.json, and a copy of the latest to eval.json.
    """
    from trainer.commands.runs import Choice, evaluate_run

    evaluate_run(run, overrides or [], Choice(step, best, ema))


@app.command()
def export(
    run: Run,
    overrides: Overrides = None,
    output: Annotated[Path | None, Option(help="A new folder. Default: RUN/export/STEP.")] = None,
    step: Step = None,
    best: Best = False,
    ema: Ema = False,
) -> None:
    """Write a run's weights in the layout that the model's own library loads."""
    from trainer.commands.runs import Choice, export_run

    export_run(run, overrides or [], Choice(step, best, ema), output)


@app.command()
def plan(
    arguments: Annotated[list[str], Argument(help="config=FILE and settings, or verl-omni's.")],
    gpus: Annotated[int | None, Option(min=1, help="In all. Default: 8, or verl-omni's.")] = None,
    gpu_memory: Annotated[float, Option(min=0.001, help="GiB on each GPU.")] = 80,
    gpus_per_node: Annotated[int, Option(min=1, help="For hybrid sharding.")] = 8,
    json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
    config_name: Annotated[str | None, Option(hidden=True)] = None,
    config_path: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Work out a run's memory, compute and disk, without allocating any."""
    from trainer.commands.plan import print_plan

    hydra = {"--config-name": config_name, "--config-path": config_path}
    arguments += [f"{option}={value}" for option, value in hydra.items() if value]
    print_plan(arguments, gpus, gpu_memory, gpus_per_node, json)


@app.command()
def configs(name: Annotated[str | None, Argument(help="The config to print.")] = None) -> None:
    """List the shipped configs, or print one."""
    from trainer.commands.configs import show_configs

    show_configs(name)


@data.command()
def digits(output: Annotated[Path, Option(help="A new folder.")] = Path("data/digits")) -> None:
    """Write the demo's digits and an untrained model, for config=demo_teacher."""
    from trainer.demo.digits import write_training_files

    write_training_files(output)


@data.command()
def shapes(output: Annotated[Path, Option(help="A new folder.")] = Path("data/shapes")) -> None:
    """Draw the video demo's clips and an untrained model, for config=video_demo_teacher."""
    from trainer.demo.shapes import write_training_files

    write_training_files(output)


@data.command("dpo")
def dpo_pairs(
    table: Annotated[Path, Argument(help="CSV or JSON Lines of prompt, img_win and img_lose.")],
    model: Annotated[str, Option(help="An SD3 pipeline's folder or hub id.")],
    output: Annotated[Path, Option(help="A new parquet file.")],
    height: Annotated[int, Option(min=1, help="Pictures are resized to this.")] = 512,
    width: Annotated[int, Option(min=1, help="Pictures are resized to this.")] = 512,
    negative_prompt: Annotated[str, Option(help="For rows without their own.")] = " ",
    prompt_length: Annotated[int, Option(min=1, max=512, help="T5's positions.")] = 256,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Of the VAE's samples.")] = 0,
    encoding: Annotated[str | None, Option(help="Of the table, if not UTF-8 or UTF-16.")] = None,
    device: Annotated[Device, Option(help="Where to run.")] = Device.auto,
) -> None:
    """Encode prompts with their winning and losing pictures as a preference parquet."""
    from trainer.recipes.dpo.prepare import Encoding, prepare

    options = Encoding(
        model=model,
        height=height,
        width=width,
        negative_prompt=negative_prompt,
        t5_positions=prompt_length,
        seed=seed,
        device=device,
    )
    prepare(table, output, options, encoding)


@data.command()
def dpo_dummy(
    model: Annotated[Path, Option(help="Made if absent.")] = Path("models/sd3-tiny"),
    output: Annotated[Path, Option(help="A parquet file.")] = Path("data/smoke.parquet"),
    pairs: Annotated[int, Option(min=1, help="How many.")] = 4,
    size: Annotated[int, Option(min=1, help="The pictures' side, in pixels.")] = 256,
) -> None:
    """Write a tiny random SD3 pipeline, and pairs in which red beats blue. Works offline."""
    from trainer.recipes.dpo.dummy import write_dummy

    write_dummy(model, output, pairs, size)


@data.command("tts")
def tts_shards(
    table: Annotated[Path, Argument(help="JSON Lines or CSV of audio_path and text.")],
    output: Annotated[Path, Option(help="A new folder.")],
    codec: Annotated[
        str, Option(help="The codec's folder or hub id, or a checkpoint that holds it.")
    ] = "eustlb/higgs-audio-v2-tokenizer",
    dev: Annotated[int, Option(min=0, help="Samples to set aside for evaluation.")] = 0,
    shard_size: Annotated[int, Option(min=1, help="Samples a shard.")] = 1000,
    encoding: Annotated[str | None, Option(help="Of the table, if not UTF-8 or UTF-16.")] = None,
    device: Annotated[Device, Option(help="Where to run.")] = Device.auto,
) -> None:
    """Encode audio files and their transcripts as OmniVoice's shards, with a data config."""
    from trainer.recipes.tts.prepare import prepare

    prepare(
        table, output, codec=codec, dev=dev, shard_size=shard_size, encoding=encoding, device=device
    )


@data.command()
def tts_tiny(
    output: Annotated[Path, Option(help="A new folder.")] = Path("data/tts-tiny"),
) -> None:
    """Write a toy text-to-codes task and a tiny backbone, for config=tts_tiny."""
    from trainer.recipes.tts.tiny import write_task

    write_task(output)


@data.command()
def pubmedqa(
    ori_pqal: Annotated[Path, Argument(help="PubMedQA's ori_pqal.json, gzipped or not.")],
    test_ids: Annotated[Path, Argument(help="Its test_ground_truth.json.")],
    output: Annotated[Path, Option(help="The folder for the two files.")],
) -> None:
    """Convert PubMedQA to pubmedqa_train.jsonl and pubmedqa_test.jsonl."""
    from trainer.recipes.text_diffusion.pubmedqa import convert

    convert(ori_pqal, test_ids, output)


@data.command()
def qa_tiny(output: Annotated[Path, Option(help="A new folder.")] = Path("data/qa-tiny")) -> None:
    """Write a toy question-answer task and a tiny model, for config=text_diffusion_tiny."""
    from trainer.recipes.text_diffusion.tiny import write_task

    write_task(output)


def _with_command(arguments: list[str]) -> list[str]:
    """Training needs no command. Its parser also has the best advice for near misses."""
    first = arguments[0] if arguments else "="
    if first == "help":
        return [*arguments[1:], "--help"]
    is_option = first.startswith("-") and first not in ("-h", "--help", "--version")
    is_config = first.endswith((".yaml", ".yml", ".json")) or first in shipped_configs()
    is_training = "=" in first or is_option or is_config or first == "config"
    return ["train", *arguments] if is_training else arguments


def main() -> None:
    arguments = _with_command(sys.argv[1:])
    start_logging()
    try:
        if arguments[0] == "train" and is_verl_command(arguments):
            from trainer.commands.verl import train_as_verl

            train_as_verl(arguments[1:])
        else:
            app(arguments, prog_name="python -m trainer")
    except (UserError, tokenstream.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
