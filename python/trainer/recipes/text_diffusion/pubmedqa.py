"""PubMedQA: its conversion to JSON Lines, and how its answers are asked for and read."""

import json
import re
from pathlib import Path
from typing import Any

import tokenstream
from trainer.errors import UserError
from trainer.io.files import atomically, read_json
from trainer.io.terminal import log

DECISIONS = ("yes", "no", "maybe")
MARKER = "The answer is: "

_ROLE = "You are a medical research assistant. Answer the question from the given context."
_ENDING = f'"{MARKER}" followed by yes, no or maybe'
INSTRUCTIONS = {
    "long": (
        f"{_ROLE} Explain your reasoning briefly, and end with exactly {_ENDING}.\n\n"
        f"Example: Treated patients recovered sooner than the controls did. {MARKER}yes"
    ),
    "short": f"{_ROLE} Reply with only {_ENDING}.\n\nExample: {MARKER}yes",
}

_STATED_DECISION = re.compile(rf"the answer is[:\s]+({'|'.join(DECISIONS)})\b")
_LONGEST_CONTEXT = 4000


def stated_decision(text: str) -> str | None:
    """Return the first yes, no or maybe that a text gives as its answer, or None."""
    match = _STATED_DECISION.search(text.lower())
    return match[1] if match else None


def convert(ori_pqal: str | Path, test_ground_truth: str | Path, output: Path) -> None:
    """Write pubmedqa_train.jsonl and pubmedqa_test.jsonl, each in the order of `ori_pqal`."""
    source, test_ids = tokenstream.fetch(ori_pqal), tokenstream.fetch(test_ground_truth)
    records, chosen = _read_by_id(source), _read_by_id(test_ids)
    lines = {key: _line(key, record, source) for key, record in records.items()}
    if absent := [key for key in chosen if key not in records]:
        raise UserError(
            f"{test_ids}: {len(absent):,} of its ids are not in {source}, such as {absent[0]!r}."
        )
    if len(chosen) == len(records):
        raise UserError(f"{test_ids} names every record of {source}, leaving none to train on.")
    splits = {
        output / "pubmedqa_train.jsonl": [line for key, line in lines.items() if key not in chosen],
        output / "pubmedqa_test.jsonl": [line for key, line in lines.items() if key in chosen],
    }
    for path, split in splits.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == b"".join(split)):
            raise UserError(f"{path} exists with other content. Choose another --output.")
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file. --output names a folder.")
    for path, split in splits.items():
        with atomically(path) as temporary:
            temporary.write_bytes(b"".join(split))
        log.info(f"Wrote {len(split):,} records to {path}")


def _read_by_id(path: Path) -> dict[str, Any]:
    if not (by_id := read_json(path)):
        raise UserError(f"{path} must hold a JSON object whose keys are PubMed ids.")
    return by_id


def _line(pubmed_id: str, record: Any, source: Path) -> bytes:
    place = f"{source}, record {pubmed_id}"
    if problem := _problem(record):
        raise UserError(f"{place}: {problem}")
    context = "\n".join(record["CONTEXTS"])
    if len(context) > _LONGEST_CONTEXT:
        log.warning(f"{place}: the context is cut to {_LONGEST_CONTEXT:,} characters.")
        context = f"{context[:_LONGEST_CONTEXT]}..."
    converted = {
        "pubmed_id": pubmed_id,
        "prompt": f"Context:\n{context}\n\nQuestion: {record['QUESTION']}",
        "response": record["final_decision"],
        "long_response": record["LONG_ANSWER"],
        "short_answer": record["final_decision"],
    }
    try:
        return f"{json.dumps(converted, ensure_ascii=False)}\n".encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: its text is not valid Unicode.") from None


def _problem(record: Any) -> str | None:
    if not isinstance(record, dict):
        return "it has no fields. Give ori_pqal.json first, and the test ids second."
    for name in ("QUESTION", "LONG_ANSWER"):
        if not isinstance(record.get(name), str):
            return f"{name} is missing, or is not text."
    contexts, decision = record.get("CONTEXTS"), record.get("final_decision")
    if not isinstance(contexts, list) or not all(isinstance(part, str) for part in contexts):
        return "CONTEXTS is missing, or is not a list of texts."
    if decision not in DECISIONS:
        return f"final_decision must be yes, no or maybe, not {decision!r}."
    return None
