"""Records as tokens, cut to the run's lengths, with a count of what was cut."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models.diffusion_gemma.settings import Lengths
from trainer.models.diffusion_gemma.text import ChatTokenizer

_PROMPTS, _RESPONSES = "truncated_prompts", "truncated_responses"
_REMEDIES = {
    _PROMPTS: "the prompt loses its end. Raise text_diffusion.prompt_length",
    _RESPONSES: "the response loses its end. Raise text_diffusion.canvases",
}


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
    """Counts every cut, and names the first of each kind."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(_REMEDIES, 0)
        self._named: set[str] = set()

    def add(self, place: str, cuts: Iterable[str]) -> None:
        for cut in cuts:
            self.counts[cut] += 1
            if cut not in self._named:
                log.warning(f"{place}: {_REMEDIES[cut]}. Others are counted as {cut}.")
                self._named.add(cut)
