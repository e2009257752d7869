"""Each setting of the update, against the plain reference."""

import pytest
import torch

from tests.training.reference import Reference
from tests.training.support import assert_same_training, metrics, run, student

SURROGATE = {"distill.use_surrogate_grad": True}
LORA = {"distill.lora_rank": 4, "training.activation_checkpointing": True}
CHANGES = [
    {"training.seed": 7},
    {"training.gradient_accumulation_steps": 2},
    {"distill.batch_size_per_gpu": 3},
    {"distill.num_frames": 3},
    {"distill.height": 6},
    {"distill.width": 4},
    {"distill.max_prompt_length": 5},
    {"distill.negative_prompt": "blurry, static"},
    {"distill.motion_score": 9},
    {"distill.student_mode": "baked"},
    {"distill.student_steps": 4},
    {"distill.student_steps": 4, "distill.teacher_cfg_trunc": 0.2},
    {"distill.student_steps": 4, "distill.student_mode": "baked"} | LORA,
    {"distill.lambda_kd": 0.3},
    {"distill.lambda_kd": 0},
    {"distill.lambda_kd_uncond": 2},
    {"distill.lambda_kd_uncond": 0},
    {"distill.lambda_pg": 0.4},
    {"distill.kd_min_t": 0},
    {"distill.kd_min_t": 0.8},
    {"distill.tau": 0.6},
    {"distill.tau_kd": 1.7},
    {"distill.enable_teacher_cfg": False},
    {"distill.teacher_cfg_scale": 1},
    {"distill.teacher_cfg_prob": 0.5},
    {"distill.teacher_cfg_warmup_steps": 3},
    {"distill.teacher_cfg_trunc": 0.3},
    {"distill.fake_rounds": 1},
    SURROGATE,
    SURROGATE | {"distill.lambda_surr": 0.2},
    SURROGATE | {"distill.lambda_pg": 0},
    {"distill.t_curriculum_steps": 0},
    {"distill.p_init_mix_ratio": 0},
    {"distill.p_mix_corrupt_frac": 0.7},
    {"distill.aux_noise_std": 0.02},
    {"distill.grad_clip": 0},
    {"distill.grad_clip": 0.05},
    LORA,
    LORA | {"distill.lora_alpha": 12, "distill.aux_noise_std": 0.02},
    {"optimizer_student.target": "torch.optim.Adam"},
    {"optimizer_student.params.lr": 0.003},
    {"optimizer_student.params.betas": [0.5, 0.8]},
    {"optimizer_student.params.weight_decay": 0.5},
    {"optimizer_aux.params.lr": 0.003},
    {"optimizer_aux.params.betas": [0.5, 0.8]},
    {"optimizer_aux.params.weight_decay": 2},
    {
        "optimizer_aux.target": "torch.optim.SGD",
        "optimizer_aux.params": "{betas: null, eps: null, momentum: 0.5}",
    },
    {"lr_scheduler.params.lr_min": 0.009, "lr_scheduler.params.max_steps": 3},
    {"lr_scheduler.params.lr_min": 0.005, "lr_scheduler.params.lr_max": 0.005},
    {"lr_scheduler.params.max_steps": 3},
    {"lr_scheduler.params.warmup_steps": 500},
    {"prompt_dataloader.shuffle_files": False, "prompt_dataloader.shuffle_buffer": 0},
]


def assert_follows_reference(folder, changes):
    reference = Reference(run(folder, changes).settings)
    for logged, wanted in zip(metrics(folder), reference.train(), strict=True):
        assert {name: logged[name] for name in wanted} == pytest.approx(wanted, rel=2e-3)
    wanted = {name: weight.float() for name, weight in reference.student.weights().items()}
    torch.testing.assert_close(student(folder), wanted, rtol=0, atol=2e-5)


def test_the_update_follows_the_reference(tmp_path):
    assert_follows_reference(tmp_path, {})


@pytest.mark.parametrize("changes", CHANGES, ids=lambda c: " ".join(f"{k}={c[k]}" for k in c))
def test_a_setting_changes_the_student_as_in_the_reference(changes, tmp_path, baseline):
    assert_follows_reference(tmp_path, changes)
    changed, usual = student(tmp_path), student(baseline)
    assert max((changed[name] - usual[name]).abs().max() for name in usual) > 5e-5


@pytest.mark.parametrize(
    "changes",
    [
        {"training.activation_checkpointing": True},
        {"distill.batch_size_per_gpu": 2, "training.gradient_accumulation_steps": 2},
        {"distill.batch_size_per_gpu": 1, "training.gradient_accumulation_steps": 4},
        {"prompt_dataloader.shuffle_files": False, "prompt_dataloader.num_workers": 0},
        {"prompt_dataloader.shuffle_buffer": 0},
    ],
    ids=str,
)
def test_what_must_not_change_the_student(changes, tmp_path, baseline):
    run(tmp_path, changes)
    assert_same_training(tmp_path, baseline)


@pytest.mark.parametrize(
    ("changes", "passes_a_sample"),
    [
        # Generator 2, aux 2 + 1, teacher 2, student 2.
        ({}, 9),
        ({"distill.kd_min_t": 1}, 7),
        ({"distill.kd_min_t": 1, "distill.teacher_cfg_prob": 0}, 6),
        ({"distill.enable_teacher_cfg": False}, 6),
        ({"distill.student_mode": "baked", "distill.lambda_kd_uncond": 0}, 7),
        ({"distill.lambda_kd": 0}, 8),
        ({"distill.lambda_kd": 0, "distill.lambda_kd_uncond": 0}, 7),
        ({"distill.lambda_pg": 0}, 6),
        ({"distill.lambda_pg": 0, "distill.kd_min_t": 1}, 2),
    ],
    ids=str,
)
def test_passes_that_nothing_needs_are_skipped(changes, passes_a_sample, tmp_path, monkeypatch):
    from trainer.models.ursa.transformer import _Backbone

    sequences, forward = [], _Backbone.forward

    def counting(self, prompt_ids, *rest):
        sequences.append(len(prompt_ids))
        return forward(self, prompt_ids, *rest)

    monkeypatch.setattr(_Backbone, "forward", counting)
    run(tmp_path, {"training.max_train_steps": 1, "distill.kd_min_t": 0} | changes)
    assert sum(sequences) == metrics(tmp_path)[0]["backbone_passes"] == 4 * passes_a_sample
