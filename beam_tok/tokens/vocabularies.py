"""Making a tokenizer.json from vocab.json with merges.txt, or from vocab.txt.

Those files don't say how text is split before it is looked up. In `transformers`, the tokenizer's class decides that,
so this module reproduces the common classes.
"""

import re
from typing import Any, NamedTuple

import orjson

from beam_tok.errors import listed

Json = dict[str, Any]

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END = "<|endoftext|>"
_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>"} | {
    "mask": {"__type": "AddedToken", "content": "<mask>", "lstrip": True}
}


class _Layout(NamedTuple):
    name: str  # the name of its class in `transformers`, without "Tokenizer"
    has_merges: bool
    families: str  # a pattern for the classes and model types that share it
    tokens: Json  # the default special tokens, by role


_GPT2 = _Layout(
    "GPT2", True, "gpt2|gptneo|gptj|gptbigcode|starcoder2|codegen|opt|phi", dict.fromkeys(("bos", "eos", "unk"), _END)
)
_QWEN2 = _Layout("Qwen2", True, "qwen[23](moe)?", dict.fromkeys(("eos", "unk", "pad"), _END))
_ROBERTA = _Layout("Roberta", True, "roberta|bart|longformer|led|mvp", _ROBERTA_TOKENS)
_BERT = _Layout("Bert", False, "(distil|mobile|squeeze|conv|megatron)?bert|electra|ernie|layoutlm", _BERT_TOKENS)
_MPNET = _Layout("MPNet", False, "mpnet", _ROBERTA_TOKENS | {"unk": "[UNK]"})
_LAYOUTS = (_GPT2, _QWEN2, _ROBERTA, _BERT, _MPNET)


class BadVocabulary(Exception):
    """The files can't be converted. The argument says what is wrong with them."""


def from_vocabulary(vocabulary: bytes, merges: bytes | None, family: str | None, stated: Json) -> tuple[Json, Json]:
    """Return a tokenizer.json without added tokens, and the default settings for the keys that `stated` lacks."""
    vocab = _word_pieces(vocabulary) if merges is None else _byte_pieces(vocabulary)
    layout = _layout(vocab, merges is not None, family)
    defaults = {f"{role}_token": token for role, token in layout.tokens.items()}
    defaults["tokenizer_class"] = f"{layout.name}Tokenizer"
    if merges is None:
        # `transformers` lower-cases by default, but that would ruin a cased vocabulary that comes without settings.
        is_cased = not stated and any(re.fullmatch("(##)?[A-Z][a-z]*", piece) for piece in vocab)
        defaults["do_lower_case"] = not is_cased
    settings = defaults | stated

    def token(role: str) -> str:
        named = settings.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        if not isinstance(text, str) or text not in vocab:
            raise BadVocabulary(f'its vocabulary lacks "{text}", the {role}_token of a {layout.name} tokenizer')
        return text

    spec = _word_piece(vocab, token("unk"), settings) if merges is None else _bpe(vocab, merges, layout, settings)
    if "cls" in layout.tokens:
        spec["post_processor"] = _template([token("cls")], [token("sep")], vocab)
    elif settings.get("add_bos_token"):
        spec["post_processor"] = _template([token("bos")], [], vocab)
    return {"version": "1.0", "added_tokens": [], **spec}, {k: v for k, v in defaults.items() if k not in stated}


def _layout(vocab: dict[str, int], has_merges: bool, family: str | None) -> _Layout:
    if family in (None, "pretrained"):
        is_like_roberta = [vocab.get(token) for token in ("<s>", "<pad>", "</s>")] == [0, 1, 2]
        if not has_merges:
            return _MPNET if is_like_roberta else _BERT
        if "Ġ" not in vocab or any(piece.endswith("</w>") for piece in vocab):
            raise BadVocabulary("vocab.json is not of a byte-level BPE like GPT-2's")
        return _ROBERTA if is_like_roberta else _GPT2
    fitting = [layout for layout in _LAYOUTS if layout.has_merges == has_merges]
    for layout in fitting:
        if re.fullmatch(layout.families, str(family)):
            return layout
    known = listed(layout.name for layout in fitting)
    raise BadVocabulary(f'how its class "{family}" splits text is not known (the known ones are {known})')


def _lines(content: bytes, file: str) -> list[str]:
    """Split a file at line feeds only, because a vocabulary may have U+2028 and similar characters as pieces."""
    try:
        return [line.removesuffix("\r") for line in content.decode("utf-8-sig").removesuffix("\n").split("\n")]
    except UnicodeDecodeError:
        raise BadVocabulary(f"{file} is not UTF-8") from None


def _word_pieces(content: bytes) -> dict[str, int]:
    return {piece: number for number, piece in enumerate(_lines(content, "vocab.txt"))}


def _byte_pieces(content: bytes) -> dict[str, int]:
    try:
        vocab = orjson.loads(content.decode("utf-8-sig"))
    except ValueError as error:
        raise BadVocabulary(f"vocab.json is not valid JSON ({error})") from None
    if not (isinstance(vocab, dict) and all(type(number) is int for number in vocab.values())):
        raise BadVocabulary("vocab.json doesn't map each piece to its id")
    return vocab


def _word_piece(vocab: dict[str, int], unknown: str, settings: Json) -> Json:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings["do_lower_case"],
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
    }


def _bpe(vocab: dict[str, int], merges: bytes, layout: _Layout, settings: Json) -> Json:
    pairs = []
    for number, line in enumerate(_lines(merges, "merges.txt"), 1):
        if line and not line.startswith("#version"):
            pair = line.split(" ")
            if len(pair) != 2 or not all(piece in vocab for piece in (*pair, "".join(pair))):
                raise BadVocabulary(f'merges.txt line {number}, "{line:.60}", is no merge of two pieces of vocab.json')
            pairs.append(pair)
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(settings.get("add_prefix_space")), "trim_offsets": True}
    spec = {
        "normalizer": None,
        "pre_tokenizer": byte_level | {"use_regex": True},
        "decoder": byte_level | {"use_regex": True},
        "model": {"type": "BPE", "vocab": vocab, "merges": pairs},
    }
    if layout is not _QWEN2:
        return spec
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    splitter = {"type": "Sequence", "pretokenizers": [words, byte_level | {"use_regex": False}]}
    return spec | {"normalizer": {"type": "NFC"}, "pre_tokenizer": splitter}


def _template(before: list[str], after: list[str], vocab: dict[str, int]) -> Json:
    start, end = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in side] for side in (before, after))
    first, second = ({"Sequence": {"id": name, "type_id": number}} for number, name in enumerate("AB"))
    return {
        "type": "TemplateProcessing",
        "single": [*start, first, *end],
        "pair": [*start, first, *end, second, *end],
        "special_tokens": {token: {"id": token, "ids": [vocab[token]], "tokens": [token]} for token in before + after},
    }
