"""Streams that are given no rank, and loaders that would split their batches again."""

import json

import pytest

from tokenstream import CodeStream, SettingsError, Stream

from .support import FIXTURES, clips, command, output_of, row_ids, start_python, write


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "a.csv", clips(12))


def launch(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": 1, "WORLD_SIZE": 3, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2},
        {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 3},
        {"PMI_RANK": 1, "PMI_SIZE": 3},
        {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 3},
    ],
)
def test_the_launcher_gives_what_the_arguments_do_not(source, monkeypatch, variables):
    def rows(**ranks):
        return row_ids(Stream(source, batch_size=2, shuffle=False, **ranks))

    launch(monkeypatch, **variables)
    assert rows() == rows(world_size=3) == [2, 3, 8, 9]
    assert rows(rank=2) == [4, 5, 10, 11]
    assert rows(rank=0, world_size=2) == [0, 1, 4, 5, 8, 9]
    assert rows(world_size=1) == list(range(12))
    with pytest.raises(SettingsError, match="the job has 3 processes; set rank"):
        rows(world_size=2)
    assert len(command("cat", source).out.splitlines()) == 12
    root = FIXTURES.parent / "codebook-tts"
    assert next(CodeStream(root / "data/data.lst", root=root, batch_size=1)).positions[0] == 1


def test_a_batch_script_is_one_process(source, monkeypatch):
    launch(monkeypatch, SLURM_PROCID=0, SLURM_NTASKS=8)
    assert len(row_ids(Stream(source, batch_size=2))) == 12


def test_impossible_variables_are_named(source, monkeypatch):
    launch(monkeypatch, RANK=2, WORLD_SIZE=2)
    with pytest.raises(SettingsError, match="RANK='2' and WORLD_SIZE='2'"):
        Stream(source, batch_size=2)


TWO_RANKS = """
    import json, os, sys, accelerate, tokenstream, torch
    from torch.utils.data import DataLoader

    source, meeting = sys.argv[1:]
    early = tokenstream.Stream(source, batch_size=2)
    rank = int(os.fork() == 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    late = tokenstream.Stream(source, batch_size=2)
    loops = [early, DataLoader(late, batch_size=None, num_workers=2)]
    found = [[row for batch in loop for row in batch.row_ids.tolist()] for loop in loops]

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    accelerator = accelerate.Accelerator(cpu=True)
    for dispatch, workers in [(True, 0), (False, 0), (False, 1)]:
        accelerator.dataloader_config.dispatch_batches = dispatch
        loader = DataLoader(late, batch_size=None if dispatch else 1, num_workers=workers)
        try:
            found.append(len(list(accelerator.prepare(loader))))
        except tokenstream.SettingsError as error:
            found.append("accelerator.prepare would split" in str(error))
    skipping = accelerate.skip_first_batches(DataLoader(late, batch_size=None), 1)
    found.append(len(list(skipping)))
    os.write(1, f"{json.dumps(found)}\\n".encode())
    if not rank:
        os.wait()
    os._exit(0)
"""


def test_two_ranks_share_the_rows_and_refuse_a_prepared_loader(source, tmp_path):
    lines = output_of(start_python(TWO_RANKS, source, tmp_path / "meeting")).splitlines()
    left, right = map(json.loads, lines)
    assert sorted(left[0] + right[0]) == sorted(left[1] + right[1]) == list(range(12))
    assert left[2:] == right[2:] == [True, True, True, 2]
