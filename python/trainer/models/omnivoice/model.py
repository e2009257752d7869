"""The network. Its methods are operations for a LibraryNetwork, inside which weights are whole."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from fusedloss import codebook_cross_entropy
from trainer.config.settings import Backend
from trainer.errors import UserError
from trainer.models.document_attention import Kernel, attention_within
from trainer.models.head import Head
from trainer.models.omnivoice.inputs import NO_LABEL, Inputs
from trainer.models.omnivoice.settings import AudioConfig


class OmniVoice(nn.Module):
    codebook_layer_offsets: Tensor

    def __init__(self, llm: PreTrainedModel, audio: AudioConfig) -> None:
        super().__init__()
        self.llm, self.audio = llm, audio
        rows, width = audio.num_audio_codebook * audio.audio_vocab_size, llm.config.hidden_size
        with torch.device("meta"):
            self.audio_embeddings = nn.Embedding(rows, width)
            self.audio_heads = Head(width, rows)
        offsets = torch.arange(audio.num_audio_codebook) * audio.audio_vocab_size
        self.register_buffer("codebook_layer_offsets", offsets)

    @property
    def head_width(self) -> int:
        config = self.llm.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def hidden(self, inputs: Inputs, kernel: Kernel) -> Tensor:
        """Return hidden states [B, L, H], after the final norm."""
        self._check_length(inputs)
        device = self.codebook_layer_offsets.device
        ids, is_audio = inputs.input_ids.to(device), inputs.audio_mask.to(device)
        text = self.llm.get_input_embeddings()(ids[:, 0].masked_fill(is_audio, 0))
        rows = (ids * is_audio[:, None]).mT + self.codebook_layer_offsets
        # FSDP gathers weights in the compute type, too narrow to sum a mask row's many gradients.
        audio = F.embedding(rows, self.audio_embeddings.weight.float()).sum(2)
        return self.llm(
            inputs_embeds=torch.where(is_audio[..., None], audio, text).to(self._stream_type(text)),
            position_ids=inputs.position_ids.to(device),
            use_cache=False,
            attend=attention_within(inputs.document_ids, kernel, device),
        ).last_hidden_state

    def logits(self, inputs: Inputs, kernel: Kernel, wanted: Tensor) -> Tensor:
        """Return fp32 logits [positions, C, V] where the boolean `wanted` [B, L] is true."""
        hidden = self.hidden(inputs, kernel)
        logits = self.audio_heads(hidden[wanted.to(hidden.device)])
        return logits.float().unflatten(1, (self.audio.num_audio_codebook, -1))

    def loss(
        self, inputs: Inputs, kernel: Kernel, counts: Tensor | None, backend: Backend
    ) -> Tensor:
        """Return the loss. Each codebook's sum is divided by `counts`, or else by its labels."""
        hidden = self.hidden(inputs, kernel)
        return codebook_cross_entropy(
            hidden,
            self.audio_heads.weight,
            inputs.labels.to(hidden.device),
            self.audio.audio_codebook_weights,
            counts=None if counts is None else counts.to(hidden.device),
            backend=backend,
        )

    def scores(self, inputs: Inputs, kernel: Kernel) -> Tensor:
        """Return each codebook's summed loss, correct predictions and labels, [3, C] in fp64."""
        hidden = self.hidden(inputs, kernel)
        heads = self.audio_heads.weight.chunk(self.audio.num_audio_codebook)
        columns = []
        for head, labels in zip(heads, inputs.labels.to(hidden.device).unbind(1), strict=True):
            labelled = labels != NO_LABEL
            logits, labels = F.linear(hidden[labelled], head).float(), labels[labelled]
            loss = F.cross_entropy(logits, labels, reduction="sum")
            columns.append(torch.stack([loss, (logits.argmax(1) == labels).sum(), labelled.sum()]))
        return torch.stack(columns, dim=1).cpu().double()

    def _stream_type(self, text: Tensor) -> torch.dtype:
        """Return fp32, as in OmniVoice, unless a LayerNorm off CUDA needs its weights' type."""
        is_bound = not text.is_cuda and any(isinstance(m, nn.LayerNorm) for m in self.llm.modules())
        return text.dtype if is_bound else torch.float32

    def _check_length(self, inputs: Inputs) -> None:
        """Refuse a sample longer than a learnt position table. Rotary positions have no limit."""
        config, longest = self.llm.config, int(inputs.position_ids.max()) + 1
        limit = getattr(config, "max_position_embeddings", None) or longest
        if longest > limit and not getattr(config, "rope_parameters", None):
            raise UserError(
                f"A sample has {longest:,} tokens, but a {config.model_type} backbone has only "
                f"{limit:,} positions. To drop longer ones from training, set "
                f"batching.mode=grouped batching.max_sample_tokens={limit}."
            )
