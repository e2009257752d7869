"""Students that continue a given first frame."""

import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from tests.training.reference import Reference
from tests.training.support import DATA, TEACHER, metrics, run, student
from tests.training.test_pairing import plain_flow
from trainer.compute.draws import Draws
from trainer.config import schema
from trainer.config.load import read_request
from trainer.errors import UserError
from trainer.models.ursa import URSA
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.settings import SamplingRecord
from trainer.recipes import load_recipe
from trainer.recipes.ursa.distill.prompts import evaluation_prompts

CPU = torch.device("cpu")
GIVEN = {
    "distill.image_to_video": True,
    "distill.target_samples": 5,
    "distill.target_steps": 2,
    "distill.target_lr": 0.01,
    "distill.teacher_steps": 3,
}


def pool(folder):
    table = pq.read_table(folder / "pool.parquet")
    return table["caption"].to_pylist(), torch.tensor(table["codes"].to_pylist()).view(-1, 2, 2, 3)


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    changes = {"evaluation": "{holdout: 2, batch_size: 3}", "experiment.sample_every": 3}
    run(folder, GIVEN | changes)
    return folder


@pytest.mark.parametrize(("steps", "rounds"), [(1, 2), (4, 1)])
def test_every_network_sees_the_pools_first_frame_clean(steps, rounds, tmp_path):
    changes = {"distill.student_steps": steps, "distill.batch_size_per_gpu": 4 // rounds}
    changes |= {"training.gradient_accumulation_steps": rounds}
    settings = run(tmp_path, GIVEN | changes).settings
    unguided = {
        "distill.teacher_ckpt": str(tmp_path / "target/checkpoints/final"),
        "distill.enable_teacher_cfg": False,
        "distill.lambda_kd": 0,
    }
    reference, (captions, grids) = Reference(schema.changed(settings, unguided)), pool(tmp_path)
    for step, logged in enumerate(metrics(tmp_path)):
        rows = Draws(42, step, range(4)).integers("pool row", 5)
        wanted = reference._update(step, [captions[row] for row in rows], grids[rows, 0])
        assert logged["loss_aux"] == pytest.approx(wanted["loss_aux"], rel=1e-4)
    wanted = {name: weight.float() for name, weight in reference.student.weights().items()}
    torch.testing.assert_close(student(tmp_path), wanted, rtol=0, atol=2e-5)


def test_pairing_keeps_the_given_frame_from_start_to_end(tmp_path):
    run(tmp_path, GIVEN | {"distill.pairing_steps": 1, "training.max_train_steps": 1})
    network = URSA.from_pretrained(tmp_path / "target/checkpoints/final")
    draws, teacher = Draws(42, 0, range(4)), URSACheckpoint(TEACHER, CPU)
    rows, (captions, grids) = draws.integers("pool row", 5), pool(tmp_path)
    ids = teacher.tokenizer.encode([captions[row] for row in rows], 8)
    noise = draws.integers("start", 64, 2, 2, 3)
    way, end = plain_flow(network, teacher.path, ids, noise, given=grids[rows, 0])
    wanted = F.cross_entropy(network.visual_logits(ids, way[0]).flatten(0, 1), end.flatten())
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(wanted.item(), rel=1e-5)


def test_eval_continues_the_references_frames_and_does_not_reimpose_them(evaluated):
    (kept,) = evaluated.glob("evaluations/teacher-*")
    reference, many = (
        load_file(kept / f"{name}.safetensors")["codes"] for name in ("reference", "many_steps")
    )
    shares = json.loads((evaluated / "eval.json").read_text())["frame_kept"]
    wanted = (many[:, 0] == reference[:, 0]).double().mean().item()
    assert shares["teacher_many_steps"] == wanted
    assert shares["student_1_step"] < 0.5  # The golden teacher's weights are random.

    model = URSACheckpoint(TEACHER, CPU)
    settings = load_recipe(read_request(evaluated / "config.yaml"))[1]
    ids = evaluation_prompts(settings, model, 2).ids.repeat_interleave(2, dim=0)
    record = replace(settings.distill.teacher_record(3), num_inference_steps=3)
    teacher = Sampler.of(model, model.load(), record)
    assert teacher.sample(ids, Draws(42, 0, range(4)), reference[:, :1]).tolist() == many.tolist()


def test_its_record_has_the_given_frame(evaluated):
    record = SamplingRecord.read(evaluated / "checkpoints/final/sampling.json")
    assert record == SamplingRecord.read(DATA / "training/sampling-v3.json")
    assert (evaluated / "samples/step-000003.png").exists()


def test_a_text_to_video_run_lends_its_pool_but_not_its_target(tmp_path, said):
    run(tmp_path / "text", GIVEN | {"distill.image_to_video": False})
    origin = json.loads((tmp_path / "text/target.json").read_text())
    del origin["fit"]["image_to_video"]  # As in a run that is older than the setting.
    (tmp_path / "text/target.json").write_text(json.dumps(origin))
    run(tmp_path / "image", GIVEN | {"distill.reuse": tmp_path / "text"})
    assert "Took 5 samples" in said() and "image_to_video was False and is now True" in said()
    assert "time_per_frame: true" in (tmp_path / "image/target/config.yaml").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"distill.target_samples": 0}, "image_to_video applies only with distill.target_samples"),
        ({"distill.num_frames": 1}, "image_to_video needs distill.num_frames above 1"),
    ],
)
def test_it_needs_a_pool_of_videos(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run(tmp_path, GIVEN | changes)
