import gzip
import json
import math
import os
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests.science_lm.support import SMALL, write_records
from tests.training.support import run
from trainer.errors import UserError
from trainer.io.locations import locate_model

pytestmark = pytest.mark.learning

# Not ours to ship: ori_pqal.json of https://github.com/pubmedqa/pubmedqa, gzipped.
PUBMEDQA = Path(os.environ.get("TOKENSTREAM_TEST_FILES", "absent")) / "pubmedqa/ori_pqal.json.gz"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL = {"optimizer.params.eps": None, "eval_interval": 1000, "log_interval": 100}


def test_a_model_from_random_weights_learns_all_five_terms(small, tmp_path):
    changes = {"model.from_scratch": True, "max_steps": 250, "warmup_steps": 10}
    changes |= {"micro_batch_size": 4, "gradient_accumulation_steps": 1, "evaluation.holdout": 20}
    run(tmp_path, USUAL | changes, small)
    after = json.loads((tmp_path / "eval.json").read_text())
    before = after["before_training"]
    assert before["lm_loss"] > math.log(256) and after["lm_loss"] < 0.7
    for term in ("equation_loss", "domain_loss", "citation_loss"):
        assert after[term] < 0.1 * before[term]
    # Most digits are those of a document's number, which nothing gives away.
    assert after["numerical_loss"] < 0.75 * before["numerical_loss"]


@pytest.mark.skipif(not PUBMEDQA.is_file(), reason="needs TOKENSTREAM_TEST_FILES")
@pytest.mark.parametrize(("quantization", "rate"), [(None, 1e-4), ("int8", 2e-3)])
def test_smollm2_lowers_its_held_out_loss_on_pubmedqa(tmp_path, quantization, rate):
    if quantization:
        pytest.importorskip("bitsandbytes")
    try:
        locate_model(SMOLLM, only=["config.json"])
    except UserError as error:
        pytest.skip(str(error))
    papers = json.loads(gzip.decompress(PUBMEDQA.read_bytes())).values()
    conclusions = ({"text": paper["LONG_ANSWER"], "domain": "medicine"} for paper in papers)
    changes = {
        "model_name_or_path": SMOLLM,
        "train_files": write_records(tmp_path / "conclusions.jsonl", conclusions),
        "quantization": quantization,
        "learning_rate": rate,
        "sequence_length": 192,
        "max_steps": 5,
        "micro_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "save_optimizer_state": False,
        "evaluation.holdout": 10,
    }
    run(tmp_path / "run", USUAL | changes, SMALL)
    after = json.loads((tmp_path / "run/eval.json").read_text())
    assert after["lm_loss"] < after["before_training"]["lm_loss"] - 0.05
    final = tmp_path / "run/checkpoints/final"
    _, report = AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())
