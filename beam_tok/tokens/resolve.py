"""Deciding once, in the launcher, everything about a tokenizer that the ids depend on."""

from collections.abc import Sequence
from importlib.metadata import version

from beam_tok.config import PackConfig, SourceConfig, TokenizerConfig
from beam_tok.errors import ConfigError
from beam_tok.output.folder import digest_of
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.tokens import fast_engines
from beam_tok.tokens.engines import Reference, SentencePiece, load_error, load_reference
from beam_tok.tokens.files import JSON_FILE, TokenizerFiles
from beam_tok.tokens.fim import marker_ids
from beam_tok.tokens.lost_text import skips_characters, unknown_id
from beam_tok.tokens.special_ids import Ends, Settings, choose_ends, doubts_about_spaces


def resolve_tokenizer(
    files: TokenizerFiles, config: TokenizerConfig, pack: PackConfig, sources: Sequence[SourceConfig] = ()
) -> TokenizerInfo:
    """Choose the special ids and the engine, and return the description that workers and the manifest get.

    If `sources` are given, the warnings are those that apply to their kinds of document.
    """
    try:
        reference = load_reference(files.main, files.content, config.special_tokens)
        before, after = reference.template()
    except Exception as error:  # `tokenizers` raises plain Exception
        raise load_error(files, error) from None
    if isinstance(reference, SentencePiece) and config.special_tokens == "parse":
        raise ConfigError("SentencePiece can't parse special tokens. Use a tokenizer.json, or special_tokens: text.")
    spec = files.spec
    settings = Settings(files, reference, spec)
    has_plain_text = not (sources and all(source.has_parts for source in sources))
    ends, doubts = choose_ends(settings, config, before, after, has_plain_text=has_plain_text)
    if any(source.chat for source in sources):
        doubts += doubts_about_spaces(settings, spec)
    _check(config, pack, ends)
    bos, eos, pad = (None if token is None else settings.vocabulary.token(token) for token in ends)
    engine, advice = _engine(files, reference, config, [token for token in (bos, eos, pad) if token is not None])
    return TokenizerInfo(
        name=files.name,
        file=files.main,
        sha256=digest_of(files.content),
        vocab_size=reference.vocab_size + len(settings.added_tokens),
        bos_id=ends.bos,
        eos_id=ends.eos,
        pad_id=ends.pad,
        bos_token=bos,
        eos_token=eos,
        pad_token=pad,
        added_tokens=settings.added_tokens,
        listed_tokens=[] if spec else settings.listed_tokens,
        space_after_tokens=bool(spec) or settings.space_after_tokens,
        fim_markers=marker_ids(reference, sources),
        counts_losses=True,
        unk_id=unknown_id(spec, reference),
        skips_characters=skips_characters(spec),
        special_tokens=config.special_tokens,
        engine=engine,
        versions={library: version(library) for library in (reference.name, engine)},
        warnings=advice + doubts,
    )


def _check(config: TokenizerConfig, pack: PackConfig, ends: Ends) -> None:
    if ends.pad is None and pack.pads:
        raise ConfigError("Rows are padded, but there is no pad token. Set tokenizer.pad, or pack.tail: keep.")
    added = (ends.bos is not None) + (ends.eos is not None)
    if config.max_tokens is not None and config.max_tokens <= added:
        raise ConfigError(f"tokenizer.max_tokens leaves no room beside BOS and EOS. Set it to {added + 1} or more.")


def _engine(
    files: TokenizerFiles, reference: Reference, config: TokenizerConfig, marks: list[str]
) -> tuple[str, list[str]]:
    """Choose the engine. Return its name, and any advice on speed."""
    if config.engine == "reference" or files.main != JSON_FILE:
        return reference.name, []
    engine = fast_engines.faster_engine_for(files.content)
    if engine is None:
        cause = "No other engine takes this tokenizer"
    elif not fast_engines.is_installed(engine):
        cause = f'{engine} is not installed (the "fast" extra builds it, which needs Rust)'
    elif fast_engines.passes_probe(engine, files.content, config.special_tokens, reference, marks):
        return engine, []
    else:
        cause = f"{engine} can't match the reference on this tokenizer"
    if fast_engines.has_compiled_tokenizers():
        return reference.name, []
    return reference.name, [
        f"{cause}, so tokenizers {version('tokenizers')} is used, which is several times slower than 1.x. "
        "For speed, run beam-tok in an environment without transformers, and upgrade tokenizers there."
    ]
