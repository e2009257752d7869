"""A command's log holds what its user needs from the libraries, and nothing else."""

import io
import os
import subprocess
import sys

from PIL import Image
from safetensors.torch import load_file, save_file

from trainer.io import terminal
from trainer.recipes.dpo.dummy import write_tiny_pipeline


def test_bars_and_repeats_go_and_a_report_on_the_weights_stays(tmp_path):
    write_tiny_pipeline(tmp_path / "model")
    weights = tmp_path / "model/text_encoder/model.safetensors"
    stored = load_file(weights)
    save_file(stored | {"stray.weight": next(iter(stored.values())).clone()}, weights)
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    rows = [f"{word * 50},a.png,a.png\n" for word in ("one ", "two ")]
    (tmp_path / "pairs.csv").write_text("".join(["prompt,img_win,img_lose\n", *rows]))

    line = "-m trainer data dpo pairs.csv --model model --output out.parquet --height 16 --width 16"
    # An earlier test may have run a command in this process.
    environment = {name: text for name, text in os.environ.items() if name != "TQDM_DISABLE"}
    said = subprocess.run(
        [sys.executable, *line.split()],
        cwd=tmp_path,
        env=environment | {"TOKENSTREAM_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
        check=True,
    ).stderr
    assert "%|" not in said and "indexing errors" not in said
    assert said.count("truncated because CLIP") == 1 and "stray.weight" in said


def test_a_download_shows_its_bytes_only_once_it_is_slow(monkeypatch):
    monkeypatch.setattr(terminal, "_is_quiet", True)
    screen = io.StringIO()
    with terminal.download_bar() as kind:
        bar = kind(total=9, unit="B", file=screen)
        bar.update(1)
        bar.set_description("Complete")
        assert not screen.getvalue()
        bar.start_t = bar.last_print_t = bar.start_t - 60
        bar.update(2)
    assert "3/9" in screen.getvalue() and screen.getvalue().endswith("\n")


def test_downloads_leave_no_escape_code_or_open_line_in_a_log(monkeypatch):
    monkeypatch.setattr(terminal, "_is_quiet", True)
    log, idle_log = io.StringIO(), io.StringIO()
    with terminal.download_bar() as kind:
        bars = [kind(total=9, unit="B", file=file) for file in (log, log, idle_log)]
        for bar in bars:
            bar.start_t = bar.last_print_t = bar.start_t - 60
        bars[1].update(2)
        bars[2].set_description("Complete")
    assert "2/9" in log.getvalue() and "\x1b" not in log.getvalue()
    assert not idle_log.getvalue()
