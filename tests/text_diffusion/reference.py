"""Upstream's procedure on transformers' own model: padded prompts, whole logits, one example."""

import torch
from torch.nn import functional as F
from transformers import DynamicCache

PAD, EOS = 0, 1


def logits_of(model, hidden):
    return 30 * torch.tanh(model.lm_head(hidden) / 30)


def masks(model, visible, queries, keys):
    near = (queries[:, None] - keys).abs() < model.config.text_config.sliding_window
    return {
        "full_attention": visible[None, None],
        "sliding_attention": (visible & near)[None, None],
    }


class Encoded:
    def __init__(self, model, prompt, response, lengths):
        self.model, self.start, self.size = model, lengths.prompt_length, lengths.canvas_length
        filled = response + [EOS] * (-len(response) % self.size)
        gaps = self.start - len(prompt), lengths.canvases * self.size - len(filled)
        self.ids = torch.tensor(prompt + [PAD] * gaps[0] + filled + [PAD] * gaps[1])
        valid = [True] * len(prompt) + [False] * gaps[0] + [True] * len(filled) + [False] * gaps[1]
        self.valid = torch.tensor(valid)
        self.positions = (self.valid.cumsum(0) - 1).clamp(min=0)
        causal = torch.ones(len(valid), len(valid), dtype=torch.bool).tril() & self.valid
        output = model.model.encoder(
            input_ids=self.ids[None],
            position_ids=self.positions[None],
            attention_mask=masks(model, causal, self.positions, self.positions),
            cache=DynamicCache(),
        )
        self.logits, self.cache = logits_of(model, output.last_hidden_state[0]), output.cache

    def loss(self):
        counted = self.valid[:-1] & self.valid[1:]
        return F.cross_entropy(self.logits[:-1][counted], self.ids[1:][counted])

    def slots(self, canvas):
        return torch.arange(self.size) + self.start + canvas * self.size

    def decode(self, canvas, noisy, fed_back=None):
        first = self.slots(canvas)[0]
        earlier = self.valid & (torch.arange(len(self.ids)) < first)
        positions = earlier.sum() + torch.arange(self.size)
        visible = torch.cat([earlier, torch.ones(self.size, dtype=torch.bool)]).expand(
            self.size, -1
        )
        keys = torch.cat([self.positions, positions])
        if fed_back is None:
            fed_back = torch.zeros(self.size, self.logits.shape[-1])
        output = self.model.model.decoder(
            decoder_input_ids=noisy[None],
            cache=self.cache,
            decoder_position_ids=positions[None],
            decoder_attention_mask=masks(self.model, visible, positions, keys),
            self_conditioning_logits=fed_back[None],
        )
        return logits_of(self.model, output.last_hidden_state[0])


def losses(model, examples, inputs, objective):
    """Only the random choices are taken from `inputs`."""
    terms = []
    for row, example in enumerate(examples):
        encoded = Encoded(model, example.prompt, example.response, objective)
        if objective.stop_gradient_from_denoiser_to_encoder:
            for layer in encoded.cache.layers:
                layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
        canvas = (int(inputs.starts[row]) - len(example.prompt)) // objective.canvas_length
        with torch.no_grad():
            first = encoded.decode(canvas, inputs.noisy[row])
        second = encoded.decode(canvas, inputs.noisy[row], first * inputs.is_self_conditioned[row])
        decoder = F.cross_entropy(second, encoded.ids[encoded.slots(canvas)])
        terms.append(torch.stack([decoder, encoded.loss()]))
    return torch.stack(terms).mean(0)


def action_chances(now, then, agrees, vocabulary):
    """Of keeping the token, drawing a fresh one, and taking the candidate."""
    a = 1 - then
    r = (1 - now) / a
    keep = r * (1 - a) + ((1 - r) * a + vocabulary * r * a if agrees else 0)
    weights = torch.tensor([keep, (1 - r) * (1 - a), 0 if agrees else (1 - r) * a])
    return weights / weights.sum()
