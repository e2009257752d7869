"""Tokenise prompts and responses in Gemma's turns, cut them to length, and count the cuts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from trainer.errors import UserError
from trainer.io.files import read_text
from trainer.io.terminal import log
from trainer.models.diffusion_gemma.settings import Lengths
from trainer.models.pretrained import refusing, tokenizer_digest

BOS, EOS, TURN, END_OF_TURN = MARKERS = ("<bos>", "<eos>", "<|turn>", "<turn|>")
# The model hands over to a tool with this, which ends its turn too.
_TOOL_RESPONSE = "<|tool_response>"
_PROMPTS, _RESPONSES = "truncated_prompts", "truncated_responses"
_REMEDIES = {
    _PROMPTS: "the prompt loses its end. Raise text_diffusion.prompt_length",
    _RESPONSES: "the response loses its end. Raise text_diffusion.canvases",
}


class ChatTokenizer:
    """Encodes Gemma's turns. A marker such as `<turn|>` inside a prompt or response is text."""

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
        """Encode the user's turn, after a system turn if there are instructions."""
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


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    response: list[int]
    # The counters of `Truncations` that it adds to.
    cuts: Sequence[str] = ()


class Encoder:
    def __init__(self, tokenizer: ChatTokenizer, lengths: Lengths, instructions: str | None):
        self._tokenizer, self._lengths, self._instructions = tokenizer, lengths, instructions
        if (fixed := len(tokenizer.prompt("", instructions))) >= lengths.prompt_length:
            raise UserError(
                f"The instructions and turn markers take {fixed} tokens, so text_diffusion."
                f"prompt_length={lengths.prompt_length} leaves no room for a prompt. Raise it."
            )

    def __call__(self, prompt: str, response: str = "") -> Example:
        lengths = self._lengths
        asked = self._tokenizer.prompt(prompt, self._instructions)
        answered = self._tokenizer.response(response)
        cuts = [_PROMPTS] * (len(asked) > lengths.prompt_length)
        cuts += [_RESPONSES] * (len(answered) > lengths.response_length)
        return Example(asked[: lengths.prompt_length], answered[: lengths.response_length], cuts)


class Truncations:
    """Counts truncated prompts and responses, and warns of the first of each."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(_REMEDIES, 0)
        self._named: set[str] = set()

    def add(self, place: str, cuts: Iterable[str]) -> None:
        for cut in cuts:
            self.counts[cut] += 1
            if cut not in self._named:
                log.warning(f"{place}: {_REMEDIES[cut]}. Others are counted as {cut}.")
                self._named.add(cut)
