"""The forms that a preference table may take, and what is wrong with a bad one."""

import io
import json
import math
import zipfile

import pytest
import torch

from tests.dpo.support import cell, golden_rows, lora, small, tensor, write_rows
from tests.training.ranks import Ranks
from tests.training.support import arguments, assert_identical, run
from trainer.errors import UserError
from trainer.recipes.dpo.data import decode_tensor

NEGATIVES = [name for name in golden_rows()[0] if name.startswith("negative_")]


def converted(convert):
    return [
        {
            key: convert(tensor(value)) if isinstance(value, bytes) else value
            for key, value in row.items()
        }
        for row in golden_rows()
    ]


def without(rows, names):
    return [{key: value for key, value in row.items() if key not in names} for row in rows]


def as_strided_view(values):
    return cell(torch.stack([values * 0, values], -1)[..., 1])


VARIANTS = {
    "fp32.parquet": lambda: converted(lambda values: cell(values.float())),
    "views.parquet": lambda: converted(as_strided_view),
    "lists.parquet": lambda: converted(torch.Tensor.tolist),
    "lists.jsonl": lambda: converted(torch.Tensor.tolist),
    "lists.json": lambda: converted(torch.Tensor.tolist),
    "unscored.parquet": lambda: without(golden_rows(), ["win_score", "lose_score", "extra_info"]),
    "uid.parquet": lambda: [{**row, "uid": "same", "prompt": "text"} for row in golden_rows()],
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_form_of_the_same_pairs_trains_alike(model, baseline, tmp_path, name):
    path, rows = tmp_path / name, VARIANTS[name]()
    if path.suffix == ".parquet":
        write_rows(path, rows)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        path.write_text(json.dumps(rows, indent=1))
    run(tmp_path / "run", {"dpo.data": path}, small(model))
    assert_identical(lora(tmp_path / "run"), lora(baseline))


def test_fp16_cells_mixed_sizes_and_null_negatives_train_unguided(model, tmp_path):
    rows = converted(lambda values: cell(values.half()))
    rows = [row | dict.fromkeys(NEGATIVES) for row in rows]
    rows[1] |= dict.fromkeys(["img_win_latents", "img_lose_latents"], cell(torch.ones(16, 4, 6)))
    changes = {"dpo.data": write_rows(tmp_path / "a.parquet", rows), "dpo.guidance_scale": 1}
    run(tmp_path / "run", changes | {"dpo.batch_size_per_gpu": 1}, small(model))
    assert all(weight.any() for name, weight in lora(tmp_path / "run").items() if "to_k" in name)


OTHER_SIZE = cell(torch.ones(16, 4, 4))
FAULTS = [
    ({"win_score": -5.0}, "win_score -5 is below lose_score"),
    ({"img_lose_latents": None}, "column img_lose_latents is missing or null"),
    ({"img_win_latents": None}, "`python -m trainer data dpo` encodes"),
    ({"negative_prompt_embeds": None}, "Guidance above 1 needs the negatives"),
    ({"img_lose_latents": OTHER_SIZE}, "[16, 4, 4], but img_win_latents has [16, 8, 8]"),
    ({"img_win_latents": OTHER_SIZE, "img_lose_latents": OTHER_SIZE}, "Mixed shapes need"),
    ({"img_win_latents": cell(torch.ones(4, 8, 8))}, "the model needs [16, h, w]"),
    ({"img_win_latents": cell(torch.ones(16, 7, 8))}, "multiples of 2"),
    ({"prompt_embeds": cell(torch.ones(6, 9))}, "the model needs [L, 8]"),
    ({"prompt_embeds_mask": cell(torch.ones(5))}, "prompt_embeds needs [6]"),
    ({"negative_prompt_embeds": cell(torch.ones(5, 8))}, "prompt_embeds has [6, 8]"),
    ({"pooled_prompt_embeds": cell(torch.full([16], math.nan))}, "holds NaN"),
    ({"prompt_embeds": b"\x89PNG"}, "prompt_embeds is not a tensor"),
    ({"prompt_embeds": cell(torch.ones(6, 8))[:-100]}, "not a tensor: it is damaged"),
    ({"prompt_embeds": cell({"a": torch.ones(1)})}, "not a tensor: it holds a dict"),
    ({"prompt_embeds": cell(torch.ones(6, 8, device="meta"))}, "not a dense array"),
]


def refusal(model, tmp_path, rows):
    changes = {"dpo.data": write_rows(tmp_path / "bad.parquet", rows), "dpo.shuffle": False}
    with pytest.raises(UserError) as caught:
        run(tmp_path / "run", changes, small(model))
    return str(caught.value)


@pytest.mark.parametrize(("fault", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_bad_row_is_named(model, tmp_path, fault, cause):
    rows = golden_rows()
    rows[3] |= fault
    message = refusal(model, tmp_path, rows)
    assert message.startswith(f"{tmp_path / 'bad.parquet'}, row 4: ") and cause in message


def test_a_missing_column_is_named_before_anything_is_written(model, tmp_path):
    message = refusal(model, tmp_path, without(golden_rows(), ["pooled_prompt_embeds"]))
    assert "bad.parquet, row 1: column pooled_prompt_embeds is missing" in message
    assert not (tmp_path / "run").exists()


def test_pairs_without_a_path_are_reported_and_can_be_kept(model, baseline, tmp_path, said):
    rows = golden_rows()
    rows[1]["img_win"] = ""
    path = write_rows(tmp_path / "held.parquet", rows)
    run(tmp_path / "fewer", {"evaluation.data": path}, small(model))
    assert "held.parquet: pairs whose img_win is empty are left out, 1 in all" in said()
    kept = {"dpo.data": path, "dataloader.caption_field": "data_source"}
    run(tmp_path / "all", kept, small(model))
    assert_identical(lora(tmp_path / "all"), lora(baseline))


def test_a_cell_holds_any_view_and_a_short_one_is_refused():
    generator = torch.Generator().manual_seed(0)
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.int32):
        values = (100 * torch.randn(5, 6, generator=generator)).to(dtype)
        for view in (values, values.T, values[2:, ::2], values[1].expand(3, 6), values[:0]):
            assert_identical(decode_tensor(cell(view)), view)
    with (
        zipfile.ZipFile(io.BytesIO(cell(values))) as whole,
        zipfile.ZipFile(cut := io.BytesIO(), "w") as short,
    ):
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: 8 if name.endswith("data/0") else None])
    with pytest.raises(ValueError, match="damaged"):
        decode_tensor(cut.getvalue())


def test_a_cell_is_never_executed(model, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    rows = golden_rows()
    rows[0]["prompt_embeds"] = cell(MakesAFile())
    assert "row 1: prompt_embeds is not a tensor" in refusal(model, tmp_path, rows)
    assert not (tmp_path / "executed").exists()


def test_a_bad_row_on_one_rank_stops_both(model, tmp_path):
    rows = golden_rows()
    rows[3]["prompt_embeds"] = b"text"
    changes = {"dpo.data": write_rows(tmp_path / "bad.parquet", rows)}
    output = Ranks(arguments(tmp_path / "run", changes, small(model)), 2).refuse()
    assert output.count("row 4: prompt_embeds is not a tensor") == 2
