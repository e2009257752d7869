"""A tiny random SigLIP, and the match that transformers' own logits imply."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoImageProcessor,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    SiglipConfig,
    SiglipModel,
)

from tests.training.support import ROOT

DEMO = ROOT / "python/trainer/demo"
VIDEO_TEACHER = DEMO / "video_teacher"
CAPTIONS = (DEMO / "shapes_held_out.txt").read_text().splitlines()
TOKENS = 8


def write_tiny_siglip(folder, seed=0):
    words = ["<pad>", "<unk>", *sorted({word for text in CAPTIONS for word in text.split()})]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>"
    ).save_pretrained(folder)
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = SiglipConfig(
        text_config=tower | {"vocab_size": len(words), "max_position_embeddings": TOKENS},
        vision_config=tower | {"image_size": 16, "patch_size": 4},
    )
    torch.manual_seed(seed)
    SiglipModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "SiglipImageProcessor", "size": {"height": 16, "width": 16}}'
    )
    return folder


@torch.no_grad()
def match_by_logits(folder, frames, prompt, tokens=TOKENS):
    """Undo the scale and bias of SigLIP's logits, and average over the frames."""
    model = SiglipModel.from_pretrained(folder)
    pixels = AutoImageProcessor.from_pretrained(folder, backend="pil")(
        images=list(frames), input_data_format="channels_last", return_tensors="pt"
    )
    text = AutoTokenizer.from_pretrained(folder)(
        prompt, padding="max_length", max_length=tokens, return_tensors="pt"
    )
    logits = model(**pixels, **text).logits_per_image
    return float(((logits - model.logit_bias) / model.logit_scale.exp()).mean())
