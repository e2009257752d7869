"""Prompts and responses as tokens, in Gemma's turns."""

from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer

from trainer.errors import UserError
from trainer.io.files import read_text
from trainer.models.pretrained import refusing, tokenizer_digest

BOS, EOS, TURN, END_OF_TURN = MARKERS = ("<bos>", "<eos>", "<|turn>", "<turn|>")
# The model hands over to a tool with this, which ends its turn too.
_TOOL_RESPONSE = "<|tool_response>"


class ChatTokenizer:
    """Markers come only from the format: a `<turn|>` in a prompt or response is plain text."""

    def __init__(self, path: Path, vocabulary: int, stop_ids: Iterable[int] = ()) -> None:
        with refusing(f"{path} is not a usable tokenizer"):
            self._tokenizer = tokenizer = Tokenizer.from_str(read_text(path))
        self.vocabulary = known = tokenizer.get_vocab()
        if absent := [marker for marker in MARKERS if marker not in known]:
            raise UserError(f"{path} is not DiffusionGemma's tokenizer: it has no {absent[0]}.")
        if (needed := max(known.values()) + 1) > vocabulary:
            raise UserError(f"{path} has {needed:,} ids, but its model only {vocabulary:,}.")
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.add_special_tokens(list(MARKERS))
        tokenizer.encode_special_tokens = True
        self.eos_id = known[EOS]
        endings = (EOS, END_OF_TURN, _TOOL_RESPONSE)
        self.stop_ids = {*stop_ids, *(known[ending] for ending in endings if ending in known)}

    def fingerprint(self) -> str:
        return tokenizer_digest(self._tokenizer)

    def prompt(self, text: str, instructions: str | None) -> list[int]:
        """Without instructions there is no system turn."""
        start, end = self.vocabulary[TURN], self.vocabulary[END_OF_TURN]
        ids = [self.vocabulary[BOS]]
        for turn in (*([f"system\n{instructions}"] if instructions else []), f"user\n{text}"):
            ids += [start, *self._encode(turn), end, *self._encode("\n")]
        return [*ids, start, *self._encode("model\n")]

    def response(self, text: str) -> list[int]:
        return [*self._encode(text), self.vocabulary[END_OF_TURN]]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def _encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(f"{text!a} is not valid Unicode.") from None
        return self._tokenizer.encode(text, add_special_tokens=False).ids
