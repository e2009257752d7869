"""A pool that has lost rows, and a teacher or prompts that change while it is drawn."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from tests.training.support import PROMPTS, TEACHER, run
from tests.training.test_pretrained import spoil
from tests.training.test_target import STAGED, pool, sampled, staged  # noqa: F401
from trainer.engine.stop import StopVote
from trainer.errors import UserError
from trainer.recipes.ursa.distill import pool as pools

# ruff: noqa: F811


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])


def shorten(path):
    pq.write_table(pq.read_table(path)[:7], path)


def flip_a_code(path, group=0):
    column = pq.read_metadata(path).row_group(group).column(1)
    content = bytearray(path.read_bytes())
    content[column.dictionary_page_offset + column.total_compressed_size - 3] ^= 1
    path.write_bytes(content)


def begun(staged, folder):
    folder.mkdir()
    for name in ("target.json", "config.yaml", "pool.parquet"):
        shutil.copy(staged / name, folder)
    return folder


def stop_early(folder, changes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StopVote, "reason", lambda *_, **__: "a test")
        assert run(folder, changes) is None


def drawn(sampled):
    return [row for draws in sampled for row in draws.samples]


def test_only_the_gaps_between_parts_are_drawn(staged, tmp_path, sampled):
    folder = begun(staged, tmp_path / "run")
    rows = pq.read_table(folder / "pool.parquet")
    (folder / "pool.parquet").unlink()
    (parts := folder / "pool.parts").mkdir()
    for first, last in [(0, 2), (4, 6), (6, 8), (8, 11)]:
        pq.write_table(rows[first:last], parts / f"from-{first:09d}.parquet")
    truncate(parts / "from-000000006.parquet")
    run(folder, STAGED)
    assert (drawn(sampled), pool(folder)) == ([2, 3, 6, 7], pool(staged))


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize(("damage", "kept"), [(shorten, 7), (truncate, 0), (flip_a_code, 0)])
def test_a_damaged_pool_is_drawn_again(damage, kept, is_reused, staged, tmp_path, sampled):
    damaged = begun(staged, tmp_path / "damaged")
    damage(damaged / "pool.parquet")
    folder = tmp_path / "run" if is_reused else damaged
    run(folder, STAGED | ({"distill.reuse": damaged} if is_reused else {}))
    assert (drawn(sampled), pool(folder)) == (list(range(kept, 11)), pool(staged))


def test_image_to_video_resumes_on_a_whole_pool(tmp_path, sampled, monkeypatch):
    monkeypatch.setattr(pools, "_CODES_PER_ROW_GROUP", 4 * 12)
    given = STAGED | {"distill.image_to_video": True}
    run(tmp_path, given | {"training.max_train_steps": 1})
    wanted = pool(tmp_path)
    flip_a_code(tmp_path / "pool.parquet", group=1)
    sampled.clear()
    run(tmp_path, given)
    assert (drawn(sampled), pool(tmp_path)) == ([4, 5, 6, 7], wanted)


def test_a_pool_is_not_finished_by_a_teacher_with_one_other_weight(tmp_path, monkeypatch):
    teacher = shutil.copytree(TEACHER, tmp_path / "teacher")
    changes, folder = STAGED | {"distill.teacher_ckpt": teacher}, tmp_path / "run"
    stop_early(folder, changes, monkeypatch)
    spoil(teacher / "transformer", value=0.5)
    with pytest.raises(UserError, match="teacher_ckpt held other weights"):
        run(folder, changes)

    origin = json.loads((folder / "target.json").read_text())
    del origin["pool"]["teacher_content"]  # As an earlier release wrote it.
    (folder / "target.json").write_text(json.dumps(origin))
    assert run(folder, changes)


def test_a_pool_continues_on_mended_prompts_when_allowed(tmp_path, monkeypatch):
    prompts, folder = tmp_path / "prompts.txt", tmp_path / "run"
    prompts.write_text(PROMPTS.read_text())
    changes = STAGED | {"distill.prompt_source": prompts}
    stop_early(folder, changes, monkeypatch)
    first = pq.read_table(folder / "pool.parts").to_pylist()
    prompts.write_text(PROMPTS.read_text().replace("fox", "boat"))
    with pytest.raises(UserError, match=r"experiment\.allow_changed_data=true"):
        run(folder, changes)
    run(folder, changes | {"experiment.allow_changed_data": True})
    assert pool(folder)[:4] == first
    assert not any("fox" in row["caption"] for row in pool(folder)[4:])
