"""Settling, once, everything about a tokenizer that the ids depend on."""

from importlib.metadata import version
from typing import Any

from beam_tok.config import PackConfig, TokenizerConfig
from beam_tok.errors import ConfigError
from beam_tok.shards.folder import digest_of
from beam_tok.shards.manifest import TokenizerInfo
from beam_tok.tokenization import fast
from beam_tok.tokenization.engines import Reference, SentencePiece, load_reference
from beam_tok.tokenization.files import JSON_FILE, SETTINGS_FILE, TokenizerFiles

_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|END_OF_TURN_TOKEN|>", "<|return|>")
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_USUAL_PADS = ("<pad>", "[PAD]")


def resolve_tokenizer(files: TokenizerFiles, config: TokenizerConfig, pack: PackConfig) -> TokenizerInfo:
    try:
        reference = load_reference(files.main, files.content, config.special_tokens)
        before, after = reference.template()
    except Exception as error:  # `tokenizers` raises plain Exception
        raise ConfigError(
            f"Can't load the tokenizer {files.name}: {str(error)[:300]}. "
            "Give a whole tokenizer.json, or a SentencePiece .model file."
        ) from None
    if isinstance(reference, SentencePiece):
        if config.special_tokens == "parse":
            raise ConfigError(
                "SentencePiece can't parse special tokens. Use a tokenizer.json, or special_tokens: text."
            )
        if files.settings(SETTINGS_FILE).get("add_bos_token") and reference.processor.bos_id() >= 0:
            before = [reference.processor.bos_id()]
    own_end = _only(after, "eos", files) if config.eos == "auto" and after else _named(files, reference, "eos")
    bos = _chosen(config.bos, "bos", reference, _only(before, "bos", files) if config.bos == "auto" else None)
    eos = _chosen(config.eos, "eos", reference, own_end)
    pad = _chosen(config.pad, "pad", reference, _first(_named(files, reference, "pad"), eos, own_end))
    _check(files, reference, config, pack, (bos, eos, pad))
    marks = [reference.token(token) for token in (bos, eos, pad) if token is not None]
    engine, advice = _engine(files, reference, config, marks)
    return TokenizerInfo(
        name=files.name,
        file=files.main,
        sha256=digest_of(files.content),
        vocab_size=reference.vocab_size,
        bos_id=bos,
        eos_id=eos,
        pad_id=pad,
        special_tokens=config.special_tokens,
        engine=engine,
        versions={library: version(library) for library in (reference.name, engine)},
        warnings=advice + (_chat_warning(reference, eos) if config.eos == "auto" and eos is not None else []),
    )


def _first(*ids: int | None) -> int | None:
    return next((token for token in ids if token is not None), None)


def _only(ids: list[int], role: str, files: TokenizerFiles) -> int | None:
    if len(ids) > 1:
        raise ConfigError(
            f"The template of {files.name} adds the ids {ids}. Set tokenizer.{role} to one token, or none."
        )
    return _first(*ids)


def _named(files: TokenizerFiles, reference: Reference, role: str) -> int | None:
    """The token that the tokenizer's files name for this role."""
    if isinstance(reference, SentencePiece):
        token_id = int(getattr(reference.processor, f"{role}_id")())
        return token_id if token_id >= 0 else None
    for file in (SETTINGS_FILE, "special_tokens_map.json"):
        named: Any = files.settings(file).get(f"{role}_token")
        named = named.get("content") if isinstance(named, dict) else named
        if isinstance(named, str) and (found := reference.token_id(named)) is not None:
            return found
    named = files.settings("config.json").get(f"{role}_token_id")
    named = named[0] if isinstance(named, list) and named else named
    if isinstance(named, int) and 0 <= named < reference.vocab_size:
        return named
    # A bare tokenizer.json has no place to name its pad token, but may list it as special.
    pads = [reference.token_id(token) for token in _USUAL_PADS if role == "pad"]
    return _first(*pads)


def _chosen(setting: str | int, role: str, reference: Reference, automatic: int | None) -> int | None:
    if setting in ("auto", "none"):
        return automatic if setting == "auto" else None
    found = reference.token_id(setting) if isinstance(setting, str) else setting
    if found is None or found >= reference.vocab_size:
        raise ConfigError(
            f'tokenizer.{role} is "{setting}", which the tokenizer doesn\'t have. '
            f"Give one of its tokens or ids, or none.{_candidate(reference)}"
        )
    return found


def _candidate(reference: Reference) -> str:
    return next((f' It has "{token}".' for token in _USUAL_ENDS if reference.token_id(token) is not None), "")


def _check(
    files: TokenizerFiles, reference: Reference, config: TokenizerConfig, pack: PackConfig, ids: tuple[int | None, ...]
) -> None:
    bos, eos, pad = ids
    if eos is None and config.eos == "auto":
        raise ConfigError(
            f"The files of {files.name} name no end-of-document token. "
            f"Set tokenizer.eos to a token, or to none.{_candidate(reference)}"
        )
    if pad is None and pack.pads:
        raise ConfigError("Rows are padded, but there is no pad token. Set tokenizer.pad, or pack.tail: keep.")
    added = (bos is not None) + (eos is not None)
    if config.max_tokens is not None and config.max_tokens <= added:
        raise ConfigError(f"tokenizer.max_tokens leaves no room beside BOS and EOS. Set it to {added + 1} or more.")


def _chat_warning(reference: Reference, eos: int) -> list[str]:
    if (token := reference.token(eos)) not in _TURN_ENDS:
        return []
    return [
        f"Documents will end with {token}, which ends a chat turn. "
        f"For pretraining, set tokenizer.eos to the end-of-text token.{_candidate(reference)}"
    ]


def _engine(
    files: TokenizerFiles, reference: Reference, config: TokenizerConfig, marks: list[str]
) -> tuple[str, list[str]]:
    """The engine's name, and advice on speed."""
    if config.engine == "reference" or files.main != JSON_FILE:
        return reference.name, []
    engine = fast.faster_engine_for(files.content)
    if engine and fast.is_installed(engine):
        if fast.passes_probe(engine, files.content, config.special_tokens, reference, marks):
            return engine, []
        return reference.name, [f"{engine} can't match the reference on this tokenizer, so the reference is used."]
    if fast.has_compiled_tokenizers():
        return reference.name, []
    extra = ', or beside transformers add the "fast" extra (pip install ".[fast]")' if engine else ""
    return reference.name, [f"tokenizers {version('tokenizers')} is many times slower than 1.x. Upgrade it{extra}."]
