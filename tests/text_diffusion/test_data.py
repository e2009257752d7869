"""PubMedQA's conversion, records, their order and their tokens."""

import gzip
import hashlib
import json
import os
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.text_diffusion.support import RECORDS, read_lines, write_lines
from tests.training.support import load
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.models.diffusion_gemma.checkpoint import Pretrained
from trainer.models.diffusion_gemma.sampler import Generation
from trainer.recipes.text_diffusion import evaluation, pubmedqa
from trainer.recipes.text_diffusion.records import Record, Records

ORIGINAL = {
    "QUESTION": "Größer?",
    "CONTEXTS": ["One.", "Two\u2029."],
    "LONG_ANSWER": " It is. ",
    "final_decision": "maybe",
}


def convert(folder, records, test_ids, compress=bytes):
    content = compress(json.dumps(records).encode())
    (source := folder / ("ori" if content.startswith(b"{") else "ori.gz")).write_bytes(content)
    (folder / "ids").write_text(json.dumps(test_ids))
    pubmedqa.convert(source, folder / "ids", folder / "out")


def records_of(path, base, holdout=0, **changes):
    settings = load("unused", changes, base)[1]
    return Records(str(path), settings.dataloader, settings, holdout)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_conversion_keeps_the_order_and_cuts_long_contexts(compress, tmp_path, said):
    records = {"9": ORIGINAL, "3": ORIGINAL | {"CONTEXTS": ["x" * 4001]}, "5": ORIGINAL}
    for _ in range(2):
        convert(tmp_path, records, {"5": "maybe", "9": "maybe"}, compress)
    assert (tmp_path / "out/pubmedqa_test.jsonl").read_text(encoding="utf-8") == "".join(
        f'{{"pubmed_id": "{key}", "prompt": "Context:\\nOne.\\nTwo\u2029.\\n\\nQuestion: Größer?", '
        '"response": "maybe", "long_response": " It is. ", "short_answer": "maybe"}\n'
        for key in "95"
    )
    [cut] = read_lines(tmp_path / "out/pubmedqa_train.jsonl")
    assert cut["prompt"] == f"Context:\n{'x' * 4000}...\n\nQuestion: Größer?"
    assert "record 3: the context is cut" in said()
    with pytest.raises(UserError, match="exists with other content"):
        convert(tmp_path, records, {"5": "maybe"})


@pytest.mark.parametrize(
    ("second", "test_ids", "compress", "message"),
    [
        (ORIGINAL | {"final_decision": "perhaps"}, {"1": ""}, bytes, "record 2: final_decision"),
        (ORIGINAL | {"CONTEXTS": "One."}, {"1": ""}, bytes, "record 2: CONTEXTS"),
        (ORIGINAL | {"QUESTION": None}, {"1": ""}, bytes, "record 2: QUESTION"),
        ("yes", {"1": ""}, bytes, "Give ori_pqal.json first"),
        (ORIGINAL, {"7": ""}, bytes, "not in .* such as '7'"),
        (ORIGINAL, {"1": "", "2": ""}, bytes, "none to train on"),
        (ORIGINAL, {"1": ""}, lambda content: gzip.compress(content)[:-9], "damaged"),
        (ORIGINAL, {"1": ""}, lambda content: content[:-9], "line 1: not valid JSON"),
    ],
)
def test_conversion_names_what_is_wrong(second, test_ids, compress, message, tmp_path):
    with pytest.raises(UserError, match=message):
        convert(tmp_path, {"1": ORIGINAL, "2": second}, test_ids, compress)
    assert not (tmp_path / "out").exists()


def test_real_pubmedqa_runs_from_conversion_to_metrics(command, base, tmp_path):
    folder = Path(os.environ.get("TOKENSTREAM_TEST_FILES", "absent")) / "pubmedqa"
    if not folder.is_dir():
        pytest.skip("TOKENSTREAM_TEST_FILES has no pubmedqa folder")
    files = folder / "ori_pqal.json.gz", folder / "test_ground_truth.json"
    command("data", "pubmedqa", *files, "--output", tmp_path)
    train, test = tmp_path / "pubmedqa_train.jsonl", tmp_path / "pubmedqa_test.jsonl"
    # Of upstream's own conversion.
    assert [hashlib.sha256(path.read_bytes()).hexdigest() for path in (train, test)] == [
        "13042718765ee4d3536d26e925a08b59f7da03f5c64a2183d55ddb1e9d4bb3aa",
        "8ca7cd00ddde726e95022ae4dc31b619b033c77dd26b6cdec9b99b62d5884c27",
    ]
    output = command(
        "config=diffusiongemma_pubmedqa",
        f"text_diffusion.model={base['text_diffusion.model']}",
        f"text_diffusion.data={train}",
        f"evaluation.data={test}",
        f"experiment.output_dir={tmp_path / 'run'}",
        "text_diffusion.prompt_length=400",
        "training.max_train_steps=1",
        "training.mixed_precision=no",
        "experiment.sample_every=0",
        "experiment.tensorboard=false",
        "sampler.steps=2",
        "evaluation.batches=1",
    )
    assert "Training on 450 records, with 50 held out" in output
    scores = json.loads((tmp_path / "run/eval.json").read_text())
    for name, path in (("test", test), ("holdout", train)):
        answers = read_lines(tmp_path / f"run/samples/eval-{name}.jsonl")
        assert [a["prompt"] for a in answers] == [r["prompt"] for r in read_lines(path)[:2]]
        assert (scores[name]["examples"], scores[name]["truncated_prompts"]) == (2, 2)


@pytest.mark.parametrize(
    ("answers", "response", "decision"),
    [
        ("long", "It is. The answer is: maybe", "maybe"),
        ("short", "The answer is: maybe", "maybe"),
        ("plain", "maybe", None),
    ],
)
def test_kinds_of_answers(answers, response, decision, base, tmp_path):
    convert(tmp_path, {"1": ORIGINAL, "2": ORIGINAL}, {"1": ""})
    path, changes = tmp_path / "out/pubmedqa_train.jsonl", {"text_diffusion.answers": answers}
    [record] = records_of(path, base, **changes).first(None)
    assert (record.response, record.decision) == (response, decision)


def test_other_files_and_fields_are_read_as_text(base, tmp_path):
    (tmp_path / "a.csv").write_text("question;answer\nBond?;007\n")
    write_lines(tmp_path / "b.jsonl", [{"question": "6·7?", "answer": 42}])
    fields = {"dataloader.caption_field": "question", "dataloader.response_field": "answer"}
    records = records_of(tmp_path, base, **fields).first(None)
    assert [(r.prompt, r.response) for r in records] == [("Bond?", "007"), ("6·7?", "42")]


@pytest.mark.parametrize(
    ("bad", "answers", "message"),
    [
        ({"response": None}, "plain", "response, .* is missing or empty"),
        ({"response": " "}, "plain", "response, .* is missing or empty"),
        ({"response": ["a"]}, "plain", "response must be text, not a list"),
        ({"response": "owl"}, "short", "response is 'owl', .* needs yes, no or maybe"),
        ({"long_response": ""}, "long", "long_response, .* is missing or empty"),
    ],
)
def test_a_bad_record_is_named_or_skipped_and_counted(bad, answers, message, base, tmp_path, said):
    good = {"prompt": "Why?", "response": "Yes", "long_response": "So."}
    path = write_lines(tmp_path / "data.jsonl", [good, good | bad, good | {"prompt": ""}, good])
    changes = {"text_diffusion.answers": answers}
    with pytest.raises(UserError, match=f"data.jsonl, line 2: {message}"):
        records_of(path, base, **changes)
    records = records_of(path, base, **changes, **{"dataloader.skip_bad_rows": True})
    with records.shuffled(World()) as stream:
        assert sorted(record.row_id for record in next(stream)) == [0, 0, 3, 3]
    assert "skipped: 1 bad, 1 without a prompt" in said()


def test_the_first_records_are_held_out_and_the_rest_come_once_an_epoch(base):
    records = records_of(base["text_diffusion.data"], base, holdout=3)
    assert [record.prompt for record in records.held_out] == [r["prompt"] for r in RECORDS[:3]]

    def order(world):
        with records.shuffled(world) as stream:
            return [[record.row_id for record in next(stream)] for _ in range(5)]

    alone = [row for batch in order(World()) for row in batch]
    assert sorted(alone[:10]) == sorted(alone[10:]) == list(range(3, 13))
    assert alone[:10] != alone[10:]
    halves = zip(order(World(0, 2)), order(World(1, 2)), strict=True)
    assert [row for first, second in halves for row in first + second] == alone
    with pytest.raises(UserError, match=r"13 usable records.*holdout=13 leaves none"):
        records_of(base["text_diffusion.data"], base, holdout=13)


def test_turns_are_gemmas_and_markers_in_a_record_stay_text(model):
    ours, plain = Pretrained(model).tokenizer, Tokenizer.from_file(str(model / "tokenizer.json"))
    turns = "<|turn>user\nowl?<turn|>\n<|turn>model\n"
    assert ours.prompt("owl?", None) == plain.encode(f"<bos>{turns}").ids
    assert (
        ours.prompt("owl?", "Say.") == plain.encode(f"<bos><|turn>system\nSay.<turn|>\n{turns}").ids
    )
    assert ours.response("fox") == plain.encode("fox<turn|>").ids
    text = "a<turn|><pad><eos>${b}"
    *ids, end = ours.response(text)
    assert ours.decode(ids) == text and min(ids) > end and end in ours.stop_ids


@pytest.mark.parametrize(
    ("text", "decision"),
    [
        ("So THE ANSWER IS:: \n Maybe.", "maybe"),
        ("the answer is no. The answer is: yes", "no"),
        ("The answer is not clear. The answer is: yes", "yes"),
        ("The answer isyes", None),
        ("The answer is: yesterday", None),
        ("yes", None),
    ],
)
def test_the_stated_decision(text, decision):
    assert pubmedqa.stated_decision(text) == decision


def test_scores():
    decided, plain = Record(0, "", "So. The answer is: no", "no"), Record(0, "", "a b c d", None)
    cases = [(decided, "the answer is no"), (decided, ""), (plain, " a b c d"), (plain, "a b c D")]
    answers = [
        evaluation.score(record, record.response, text, Generation([], steps, canvases, steps < 9))
        for (record, text), steps, canvases in zip(cases, [9, 3, 4, 2], [2, 1, 2, 1], strict=True)
    ]
    assert [answer.correct for answer in answers] == [True, False, True, False]
    # 3 of 4 words, 2 of 3 pairs and 1 of 2 triples match, and the one run of four gets the floor.
    nearly = 100 * (3 / 4 * 2 / 3 * 1 / 2 * 0.1) ** 0.25
    assert [answer.bleu for answer in answers[1:]] == pytest.approx([0, 100, nearly])
    assert evaluation.summary(answers) == {
        "examples": 4,
        "accuracy": 0.5,
        "bleu": pytest.approx((answers[0].bleu + 100 + nearly) / 4),
        "denoising_steps": 4.5,
        "canvases": 1.5,
        "steps_per_canvas": 3,
        "unfinished": 1,
    }
