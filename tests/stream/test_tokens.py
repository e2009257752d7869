"""Token ids, against the `tokenizers` package."""

import json
import os
import random
import string
import sys
import unicodedata
from functools import cache

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from tokenstream import SettingsError, TokenizerError, encode

from .support import WORDS, clips, command, in_order, save, word_tokenizer, write

FUZZ_FACTOR = int(os.environ.get("FUZZ_FACTOR", "1"))
PIECES = [
    *"  \t\n\r\0\x1c\x85\xa0\u2028\u3000\ufeff\u200d\u0301\u0345",
    *string.punctuation,
    *"07½٣éİßΣſ\u212aﬁ¨猫한\u1112\u1161😀▁ĠaI",
    *["42", "2024", "e\u0301", "the", "The", "cat", "cats", "ing", "tion", "aaaa"],
    *["'s", "'S", "'t", "'RE", "'ve", "'m", "'Ll", "'d"],
    *[" the", " cat", " dog", " a", " ", " ", " ", "\r\n", "incomprehensibilities", "x" * 70],
    *["一只猫在雪地里跑" * 3, "кошка", "。", "猫" * 400],
    *["<|im_start|>", "<|endoftext|>", "<think>", "<s>", "</s>", "[mask]", "[MASK]", "<|im"],
]
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def awkward_texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 30))) + "." for _ in range(count)]


def trained(model, trainer, normalizer, pre_tokenizer, **options):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    specials = ["<unk>", "<s>", "</s>", "<|im_start|>"]
    settings = trainer(vocab_size=900, special_tokens=specials, show_progress=False, **options)
    tokenizer.train_from_iterator(awkward_texts("training", 500), settings)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


def byte_level(normalizer, *steps, **options):
    alphabet = pre.ByteLevel.alphabet()
    model, steps = models.BPE(**options), pre.Sequence(list(steps))
    return trained(model, trainers.BpeTrainer, normalizer, steps, initial_alphabet=alphabet)


def qwen(split=QWEN_SPLIT, **options):
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return byte_level(normalizers.NFC(), pre.Split(Regex(split), "isolated"), to_bytes, **options)


def sentencepiece(normalizer, pre_tokenizer):
    model = models.BPE(unk_token="<unk>", fuse_unk=True)
    return trained(model, trainers.BpeTrainer, normalizer, pre_tokenizer)


def published(name):
    try:
        return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


MAIN_KINDS = {
    "qwen": qwen,
    "gpt-2": lambda: published("openai-community/gpt2"),
    "smollm2": lambda: published("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "sentencepiece": lambda: sentencepiece(
        normalizers.NFKC(), pre.Metaspace(prepend_scheme="first")
    ),
    "word-level": lambda: trained(
        models.WordLevel(unk_token="<unk>"),
        trainers.WordLevelTrainer,
        normalizers.Lowercase(),
        pre.Whitespace(),
    ),
}
KINDS = MAIN_KINDS | {
    "llama-3": lambda: qwen(QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), ignore_merges=True),
    "roberta": lambda: byte_level(None, pre.ByteLevel(add_prefix_space=True)),
    "llama-2": lambda: sentencepiece(
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None
    ),
    "unigram": lambda: trained(
        models.Unigram(), trainers.UnigramTrainer, None, pre.Metaspace(), unk_token="<unk>"
    ),
    "bert": lambda: trained(
        models.WordPiece(unk_token="<unk>"),
        trainers.WordPieceTrainer,
        normalizers.BertNormalizer(),
        pre.BertPreTokenizer(),
    ),
}


@cache
def spec_of(kind):
    return KINDS[kind]().to_str()


def assert_same_ids(reference, texts, folder, specials=False, max_length=None):
    reference.save(str(folder / "tokenizer.json"), pretty=False)
    if max_length:
        reference.enable_truncation(max_length)
    expected = reference.encode_batch_fast(texts, add_special_tokens=specials)
    source = write(folder / "texts.jsonl", [{"caption": text} for text in texts])
    options = {"max_length": max_length, "add_special_tokens": specials, "pad_id": -1}
    ours = [
        ids[mask == 1].tolist()
        for batch in in_order(source, tokenizer=folder, threads=1, **options)
        for ids, mask in zip(batch.input_ids, batch.attention_mask, strict=True)
    ]
    for text, ids, encoding in zip(texts, ours, expected, strict=True):
        assert ids == encoding.ids, ascii(text)


@cache
def all_of_unicode():
    """Every assigned character, and some of the rest; `FUZZ_FACTOR=100` takes them all."""
    rng, characters = random.Random(0), []
    for code in range(sys.maxunicode + 1):
        category = unicodedata.category(chr(code))
        if category != "Cs" and (category not in ("Cn", "Co") or code % 100 < FUZZ_FACTOR):
            # Letters without case are most of Unicode, and go in longer words.
            is_plain = category == "Lo" and rng.random() * 8 > FUZZ_FACTOR
            characters.append(chr(code) + ("" if is_plain else rng.choice([" ", " a", "  ", " 1"])))
    return ["a" + "".join(characters[at : at + 64]) for at in range(0, len(characters), 64)]


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_ids_match_on_all_of_unicode(tmp_path, kind):
    assert_same_ids(Tokenizer.from_str(spec_of(kind)), all_of_unicode(), tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_fuzz_ids_match_with_special_tokens_and_truncation(tmp_path, kind):
    reference, texts = Tokenizer.from_str(spec_of(kind)), awkward_texts(kind, 1500 * FUZZ_FACTOR)
    texts.append(" ".join(texts[:100]))
    assert_same_ids(reference, texts, tmp_path)
    assert_same_ids(reference, texts[:500], tmp_path, specials=True, max_length=12)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("gpt-2", "smollm2")])
def test_fuzz_ids_match_with_any_added_token(tmp_path, kind):
    rng = random.Random(kind)
    for _ in range(12 * FUZZ_FACTOR):
        content = rng.choice(["[MASK]", "cat", "the cat", " dog", "é", "K", "\n", "¨", "'s", "▁a"])
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        token = AddedToken(content, **{flag: rng.random() < 0.4 for flag in flags})
        reference = Tokenizer.from_str(spec_of(kind))
        reference.add_tokens([token])
        texts = [text.replace("a", content) for text in awkward_texts(rng.random(), 100)]
        assert_same_ids(reference, texts, tmp_path)


def test_padding_and_prefix_in_a_stream_and_outside_one(tmp_path):
    options = {"tokenizer": word_tokenizer(tmp_path / "t.json"), "max_length": 4}
    options["padding_side"] = "left"
    source = save(tmp_path / "a.txt", "1\n1 2 3 4\n")
    (batch,) = in_order(source, prefix="clip ", **options)
    assert batch.text == ["1", "1 2 3 4"]
    for ids, mask in [
        (batch.input_ids, batch.attention_mask),
        encode(["clip 1", "clip 1 2 3 4"], **options),
    ]:
        assert ids.tolist() == [[0, 0, 2, 4], [2, 4, 5, 6]]
        assert mask.tolist() == [[0, 0, 1, 1], [1, 1, 1, 1]]


def test_the_pad_id_comes_from_the_argument_the_file_or_its_neighbour(tmp_path):
    path = word_tokenizer(tmp_path / "tokenizer.json", ["<unk>", "a", "b", "c"])

    def pad(**options):
        return encode([""], tokenizer=path, max_length=1, **options)[0].item()

    with pytest.raises(TokenizerError, match="set pad_id"):
        pad()
    save(tmp_path / "tokenizer_config.json", '{"pad_token": {"content": "a"}}')
    assert pad() == 1
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.enable_padding(pad_id=2, pad_token="b", length=9)
    tokenizer.save(str(path))
    assert (pad(), pad(pad_id=3)) == (2, 3)


def test_an_unusable_tokenizer_is_explained(tmp_path):
    source, spec = write(tmp_path / "a.csv", clips(2)), json.loads(spec_of("qwen"))
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        in_order(source, tokenizer=tmp_path)
    with pytest.raises(TokenizerError, match=r"a\.csv is not a usable"):
        in_order(source, tokenizer=source)
    path = save(tmp_path / "t.json", json.dumps(spec))
    with pytest.raises(SettingsError, match="cannot hold 2 special tokens"):
        in_order(source, tokenizer=path, max_length=1, add_special_tokens=True)
    spec["model"]["dropout"] = 0.1
    with pytest.raises(TokenizerError, match="dropout"):
        in_order(source, tokenizer=save(path, json.dumps(spec)))


def test_a_text_that_cannot_be_tokenised_is_named_and_never_passed_over(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json", [word for word in WORDS if word != "<unk>"])
    stream = in_order(save(tmp_path / "a.txt", "1\n2\ncat\n3\n"), tokenizer=tokenizer, batch_size=1)
    assert [next(stream).text for _ in range(2)] == [["1"], ["2"]]
    for _ in range(2):
        with pytest.raises(TokenizerError, match=r"a\.txt, line 3: cannot tokenise"):
            next(stream)


def test_special_tokens_typed_in_a_text_can_stay_text(tmp_path):
    reference = Tokenizer(models.BPE())
    reference.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    reference.train_from_iterator(["a fox <|end|>"], trainers.BpeTrainer(show_progress=False))
    reference.add_special_tokens(["<|end|>"])
    reference.save(str(tmp_path / "t.json"))
    text = "a <|end|> fox<|end|>"
    (tmp_path / "a.txt").write_text(text)
    options = {"tokenizer": tmp_path / "t.json", "pad_id": 0, "max_length": None}
    command(
        "prepare",
        tmp_path / "a.txt",
        "-o",
        tmp_path / "shards",
        "--tokenizer",
        options["tokenizer"],
    )
    for splits in (False, True):
        reference.encode_special_tokens = options["split_special_tokens"] = splits
        expected = [reference.encode(text).ids]
        assert expected[0].count(reference.token_to_id("<|end|>")) == (0 if splits else 2)
        assert encode([text], **options)[0].tolist() == expected
        for source in ("a.txt", "shards"):
            assert next(in_order(tmp_path / source, **options)).input_ids.tolist() == expected


def test_one_huge_row_is_named_before_its_batch_is_padded(tmp_path):
    (tmp_path / "a.txt").write_text("fox\n" * 999 + "fox " * 70_000)
    options = {"tokenizer": word_tokenizer(tmp_path / "t.json"), "batch_size": 1000}
    with pytest.raises(
        TokenizerError, match=r"a\.txt, line 1000: it has 70000 ids.*set max_length"
    ):
        next(in_order(tmp_path / "a.txt", **options))
    assert next(in_order(tmp_path / "a.txt", max_length=3, **options)).input_ids.shape == (1000, 3)
