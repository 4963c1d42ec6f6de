"""Fill-in-the-middle (FIM): finding a tokenizer's markers, and encoding documents with their middle moved last."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from beam_tok.arrays import Ints, Mask
from beam_tok.block import Tokens
from beam_tok.config import SourceConfig
from beam_tok.config.tokenizer import FimConfig
from beam_tok.errors import ConfigError
from beam_tok.seeded import below, cutoff_for, draw
from beam_tok.tokens.engines import Reference
from beam_tok.tokens.segments import Masked, Segment, SegmentEncoder, with_ends


class Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str


_USUAL = (
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
)


def find_markers(config: FimConfig, tokens: Collection[str]) -> Markers:
    """Return the markers to use, or raise an error if `tokens` lacks them.

    `tokens` are the tokenizer's added tokens, or `tokenizer.add_tokens` if the tokenizer is not trained yet.
    """
    choices = (
        [Markers(config.prefix, config.suffix, config.middle)]
        if config.prefix and config.suffix and config.middle
        else _USUAL
    )
    for markers in choices:
        if all(marker in tokens for marker in markers):
            return markers
    others = "" if config.prefix else " If it has others, set fim.prefix, fim.suffix and fim.middle."
    wanted = ", ".join(f'"{marker}"' for marker in choices[0])
    raise ConfigError(f"The tokenizer lacks the markers for fim. Set tokenizer.add_tokens: [{wanted}].{others}")


def marker_ids(reference: Reference, sources: Sequence[SourceConfig]) -> list[tuple[int, int, int]]:
    """Return the ids of each set of markers that the tokenizer has: the usual sets, and those that sources name."""
    named = [(source.fim.prefix, source.fim.suffix, source.fim.middle) for source in sources if source.fim]
    found = []
    for markers in dict.fromkeys([*_USUAL, *named]):
        prefix, suffix, middle = (reference.token_id(marker) if marker else None for marker in markers)
        if prefix is not None and suffix is not None and middle is not None:
            found.append((prefix, suffix, middle))
    return found


def encode_fim(
    encoder: SegmentEncoder,
    texts: Sequence[str],
    places: Ints,
    config: FimConfig,
    markers: Markers,
    seed: int,
    for_parts: SegmentEncoder | None = None,
) -> Masked:
    """Encode all texts with BOS and EOS, and rearrange a seeded share of them. Every token has loss.

    `encoder` must know the markers. If it would put a space before each part, `for_parts` is given, and encodes the
    rearranged documents.
    """
    prefix, suffix, middle = ((encoder.controls.ids[marker], True) for marker in markers)
    chosen = below(draw(places, seed, "fim"), cutoff_for(config.rate))
    suffix_first = below(draw(places, seed, "fim order"), cutoff_for(config.spm_rate))
    choices = np.array([len(text) + 1 for text in texts], np.uint64)
    cuts = np.sort([draw(places, seed, f"fim cut {n}") % choices for n in (1, 2)], axis=0).T.tolist()

    def segments(row: int, text: str) -> list[Segment]:
        if not (chosen[row] and text):
            return encoder.text(text, True)
        start, end = cuts[row]
        before, inside, after = (encoder.text(part, True) for part in (text[:start], text[start:end], text[end:]))
        if suffix_first[row]:
            return [prefix, suffix, *after, middle, *before, *inside]
        return [prefix, *before, suffix, *after, middle, *inside]

    documents = [segments(row, text) for row, text in enumerate(texts)]
    masked = _encode_apart(documents, chosen, for_parts, encoder) if for_parts else encoder.encode(documents)
    return with_ends(masked, encoder.info, bos_has_loss=True)


def _encode_apart(documents: list[list[Segment]], chosen: Mask, own: SegmentEncoder, other: SegmentEncoder) -> Masked:
    """Encode the chosen documents with `own` and the rest with `other`, and return them in their original order."""
    groups = [(np.flatnonzero(chosen), own), (np.flatnonzero(~chosen), other)]
    made = [(rows, encoder.encode([documents[row] for row in rows])) for rows, encoder in groups]
    order = np.argsort(np.concatenate([rows for rows, _ in made]))
    tokens = Tokens.concatenate([each.tokens for _, each in made]).take(order)
    failures = {int(rows[row]): failure for rows, each in made for row, failure in each.failures.items()}
    return Masked(tokens, np.ones(len(tokens.ids), bool), failures)
