"""The model against upstream's outputs."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from fusedloss import NoiseKey
from tests.training.support import GOLDEN, TEACHER, assert_identical
from trainer.compute.draws import Draws
from trainer.config.settings import ScheduleParameters
from trainer.engine.optimizers import cosine_rate
from trainer.errors import UserError
from trainer.models.ursa import URSA
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.decoders import DecoderFolder
from trainer.models.ursa.decoders.cosmos import fsq_vectors
from trainer.models.ursa.prompts import PromptTokenizer
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.transformer import positions

CPU = torch.device("cpu")
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def assert_matches(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4, check_dtype=False)


def assert_drawn_from(codes, probabilities):
    counts = torch.bincount(codes.flatten(), minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0
    wanted = probabilities.double() / probabilities.double().sum() * counts.sum()
    rare = wanted < 5
    pooled = [torch.cat([x[~rare], x[rare].sum()[None] + 1e-9]) for x in (counts, wanted)]
    assert chisquare(*pooled).pvalue > 1e-4


@pytest.fixture(scope="module")
def checkpoint():
    return URSACheckpoint(TEACHER, CPU)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(TEACHER, tmp_path / "teacher")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_logits(expected):
    network = URSA.from_pretrained(TEACHER)
    for ids, name in (("prompt_ids", "visual_logits"), ("negative_ids", "visual_logits_uncond")):
        assert_matches(network.visual_logits(expected[ids], expected["x0"]), expected[name])


def test_positions(expected):
    assert positions(12, (2, 3, 4), CPU).tolist() == expected["position_ids"].tolist()


def test_prompts_are_cut_on_the_right_and_padded_on_the_left(checkpoint, expected):
    with safe_open(GOLDEN / "expected.safetensors", "pt") as file:
        prompts = json.loads(file.metadata()["prompts"])
    assert checkpoint.tokenizer.encode(prompts, 12).tolist() == expected["prompt_ids"].tolist()
    assert checkpoint.tokenizer.encode(["", ""], 12).tolist() == expected["negative_ids"].tolist()


def test_a_tokenizer_from_vocab_and_merges_equals_qwens(tmp_path):
    from transformers import Qwen2Tokenizer

    texts = ["motion=9.0, A café's 12 cats\n\nrun <|vision_start|>!", "cafe\u0301 猫 I'LL  go"]
    learned = Tokenizer(models.BPE())
    learned.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learned.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet))
    learned.model.save(str(tmp_path))
    size = learned.get_vocab_size()
    added = {
        str(size + offset): {"content": token, "special": True, "normalized": False}
        for offset, token in enumerate(["<|endoftext|>", "<|vision_start|>"])
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    qwen = Qwen2Tokenizer.from_pretrained(tmp_path, padding_side="left")
    for splits in (False, True):
        options = {"max_length": 48, "padding": "max_length", "truncation": True}
        wanted = qwen(texts, split_special_tokens=splits, **options).input_ids
        assert PromptTokenizer(tmp_path, size + 2, splits).encode(texts, 48).tolist() == wanted
        assert (size + 1 in wanted[0]) != splits


def test_path_distances_and_times(checkpoint, expected):
    path = checkpoint.path
    assert_matches(torch.cdist(path.vectors, path.vectors).square(), expected["distance"])
    times = path.training_time(expected["train_u"].double().numpy())
    assert_matches(torch.from_numpy(times), expected["train_t"])


@pytest.mark.parametrize("row", range(5))
def test_corruption_follows_the_path(checkpoint, expected, row):
    clean = expected["path_x1"][row].view(1, 1, 6, 1).expand(1, 1, 6, 4000)
    noisy = checkpoint.path.corrupt(clean, expected["path_t"][[row]].double().numpy(), NoiseKey(1))
    for codes, probabilities in zip(noisy[0, 0], expected["path_probs"][row], strict=True):
        assert_drawn_from(codes, probabilities)


def test_each_frame_can_have_its_own_time(checkpoint):
    clean = torch.full((1, 2, 20, 20), 17)
    noisy = checkpoint.path.corrupt(clean, np.array([[0.0, 0.999]]), NoiseKey(0))
    assert (noisy[0, 0] == 17).float().mean() < 0.1
    assert (noisy[0, 1] == 17).all()


def test_nothing_jumps_at_time_zero(checkpoint, expected):
    current, clean = expected["euler_xt"], expected["euler_x1"]
    assert not expected["euler_rates_first"].any()
    moved = checkpoint.path.jump(current, clean, (0.0, 0.1), torch.zeros(*current.shape, 2))
    assert_identical(moved, current.long())


def test_jumps_follow_the_rates(checkpoint, expected):
    index, repeats = expected["euler_index"], 4000
    current, clean = (expected[k].view(-1, 1).repeat(1, repeats) for k in ("euler_xt", "euler_x1"))
    uniform = torch.rand(*current.shape, 2, generator=torch.Generator().manual_seed(0))
    t, t_next = expected["schedule_t"][index : index + 2].tolist()
    moved = checkpoint.path.jump(current, clean, (t, t_next), uniform)
    rates, chances = expected["euler_rates"].flatten(0, 1), expected["euler_jump_prob"].flatten()
    for codes, start, rate, chance in zip(moved, current[:, 0], rates, chances, strict=True):
        probabilities = chance * rate / rate.sum().clamp_min(1e-30)
        probabilities[start] = 1 - chance
        assert_drawn_from(codes, probabilities)


def sampler_for(checkpoint, expected, steps):
    return Sampler(
        network=checkpoint.load(),
        path=checkpoint.path,
        grid=(2, 3, 4),
        steps=steps,
        guidance=7.0,
        negative_ids=expected["negative_ids"][:1],
    )


def test_one_step_samples_the_guided_logits(checkpoint, expected, monkeypatch):
    repeats = 1500
    start = expected["x0"][:1].expand(repeats, -1, -1, -1)
    monkeypatch.setattr(Draws, "integers", lambda *_: start)
    prompts = expected["prompt_ids"][:1].expand(repeats, -1)
    codes = sampler_for(checkpoint, expected, 1).sample(prompts, Draws(0, 0, range(repeats)))
    for drawn, logits in zip(codes.flatten(1).T, expected["guided_logits"][0], strict=True):
        assert_drawn_from(drawn, logits.softmax(-1))


def test_many_steps_follow_the_schedule_and_stop_guiding_late(checkpoint, expected):
    assert_matches(
        torch.tensor(sampler_for(checkpoint, expected, 10).times()), expected["schedule_t"]
    )
    sampler, batch_sizes = sampler_for(checkpoint, expected, 40), []
    sampler.network.model.register_forward_pre_hook(lambda _, x: batch_sizes.append(len(x[0])))
    sampler.sample(expected["prompt_ids"][:1], Draws(0, 0, range(1)))
    assert batch_sizes == [2] * 38 + [1]  # Only 39/40, shifted by 3, reaches 0.9.


def test_a_sample_does_not_depend_on_its_batch(checkpoint, expected):
    sampler, prompts = sampler_for(checkpoint, expected, 6), expected["prompt_ids"]
    together = sampler.sample(prompts, Draws(3, 0, range(2)))
    assert_identical(sampler.sample(prompts[1:], Draws(3, 0, range(1, 2))), together[1:])


def test_cosine_schedule(expected):
    lr_max, lr_min, warmup, total = expected["lr_params"].tolist()
    schedule = ScheduleParameters(lr_max=lr_max, lr_min=lr_min, warmup_steps=int(warmup))
    rates = [cosine_rate(schedule, step, int(total)) for step in expected["lr_steps"].tolist()]
    assert rates == pytest.approx(expected["lr_values"].tolist(), rel=1e-9, abs=0)
    assert cosine_rate(schedule, 15000, int(total)) == lr_min


def test_image_decoder(checkpoint, expected):
    assert_matches(checkpoint.decoder.load(CPU)(expected["x0"][:1]), expected["vq_pixels"])


def test_video_decoder(expected):
    assert_matches(fsq_vectors(expected["cosmos_ids"]), expected["cosmos_codes"])
    decoder = DecoderFolder(GOLDEN / "cosmos_vae").load(CPU)
    assert_matches(decoder(expected["cosmos_ids"]), expected["cosmos_pixels"])


def test_all_49_frames_are_decoded_whatever_the_tile_size(tmp_path):
    folder = shutil.copytree(GOLDEN / "cosmos_vae", tmp_path / "vae")
    edit_json(folder / "config.json", sample_frames=17)
    clip = DecoderFolder(folder).load(CPU).clip(torch.arange(13 * 2 * 3).view(13, 2, 3) * 800)
    assert clip.shape == (49, 16, 24, 3)


def test_sharded_weights_load_and_are_exported_alike(copy, expected, tmp_path):
    weights = load_file(copy / WEIGHTS)
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        shard = {name: weights[name] for name in weights if files[name] == file}
        save_file(shard, copy / "transformer" / file)
    (copy / WEIGHTS).unlink()
    (copy / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": files}))
    URSACheckpoint(copy, CPU).copy_with(weights, tmp_path / "export")
    for folder in (copy, tmp_path / "export"):
        assert not (folder / WEIGHTS).exists()
        logits = URSA.from_pretrained(folder).visual_logits(expected["prompt_ids"], expected["x0"])
        assert_matches(logits, expected["visual_logits"])


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("scheduler/scheduler_config.json", {"alpha": None}, "alpha is null"),
        ("transformer/config.json", {"intermediate_size": 48}, r"down_proj.weight is \[32, 64\]"),
        ("transformer/config.json", {"num_hidden_layers": 3}, "layers.2.* is absent"),
        ("transformer/config.json", {"hidden_size": "wide"}, "config.json: hidden_size must be"),
        ("transformer/config.json", {"lm_head_size": 60}, "codebook has 64 codes"),
        ("transformer/config.json", {"lm_vocab_size": 20}, "token ids up to 27"),
        ("tokenizer/tokenizer_config.json", {"pad_token": "<pad>"}, "'<pad>' is not in"),
        ("vae/config.json", {"_class_name": "AutoencoderKL"}, "_class_name is AutoencoderKL"),
    ],
)
def test_an_inconsistent_checkpoint_is_explained(copy, file, changes, message):
    edit_json(copy / file, **changes)
    with pytest.raises(UserError, match=message):
        URSACheckpoint(copy, CPU).weights.fingerprint()


def test_cut_weights_are_named(copy):
    (copy / WEIGHTS).write_bytes((copy / WEIGHTS).read_bytes()[:-100])
    with pytest.raises(UserError, match=r"diffusion_pytorch_model\.safetensors is not readable"):
        URSA.from_pretrained(copy)


def test_code_in_the_scheduler_file_is_not_run(copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    payload = pickle.dumps({"path.emb": Payload()}, protocol=2)
    (copy / "scheduler/scheduler_model.pth").write_bytes(payload)
    with pytest.raises(UserError, match="never run"):
        URSACheckpoint(copy, CPU)
    assert not (tmp_path / "ran").exists()
