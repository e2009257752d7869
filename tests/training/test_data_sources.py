"""Recipes' data on a server, and what the log says of a source."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from tests.training.support import PROMPTS, assert_identical, run, student
from tests.tts.support import GOLDEN
from tests.tts.test_packing import batches_of, stream_with
from trainer.data.rows import read_table
from trainer.io.locations import url_within


@pytest.fixture
def served(tmp_path):
    """A folder, and its URL."""
    folder = tmp_path / "served"
    folder.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_run_moves_from_remote_prompts_to_a_local_copy(served, tmp_path, baseline):
    folder, url = served
    shutil.copy(PROMPTS, folder)
    remote = {"distill.prompt_source": f"{url}/{PROMPTS.name}", "training.max_train_steps": 2}
    run(tmp_path / "run", remote)
    run(tmp_path / "run")
    assert_identical(student(tmp_path / "run"), student(baseline))


def test_a_remote_data_config_gives_the_same_packs_and_state(served):
    folder, url = served
    shutil.copytree(GOLDEN / "data", folder / "speech/data")
    shutil.copy(GOLDEN / "data_config.json", folder / "speech")
    changes = {"data_config": f"{url}/speech/data_config.json"}
    with stream_with(changes) as remote, stream_with() as local:
        torch.testing.assert_close(batches_of(remote, 3), batches_of(local, 3))
        assert remote.state_dict() == local.state_dict()


def test_files_are_found_beside_a_remote_table(served):
    folder, url = served
    (folder / "clips").mkdir()
    (folder / "clips/a.wav").write_text("sound")
    rows = [{"text": "a", "audio": name} for name in ("clips\\a.wav", "b.wav")]
    (folder / "table.jsonl").write_text("\n".join(map(json.dumps, rows)))
    present, absent = read_table(f"{url}/table.jsonl", "text", ["audio"], None)
    assert present.file(["audio"], "clip").read_text() == "sound"
    with pytest.raises(ValueError, match=f"there is no clip {url}/b.wav"):
        absent.file(["audio"], "clip")
    assert url_within(f"{url}/a", "../../../b.wav") == f"{url}/b.wav"


def test_a_file_that_is_left_out_is_logged_once(tmp_path, said, recwarn):
    (tmp_path / "prompts").mkdir()
    for name in ("part-0.txt", "part-1.tex"):
        shutil.copy(PROMPTS, tmp_path / "prompts" / name)
    changes = {"distill.prompt_source": tmp_path / "prompts", "training.max_train_steps": 1}
    run(tmp_path / "run", changes)
    assert said().count("part-1.tex") == 1
    assert not any("part-1.tex" in str(warning.message) for warning in recwarn)
