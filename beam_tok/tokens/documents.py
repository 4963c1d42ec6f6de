"""Turning a source's documents into tokens, with fill-in-the-middle, and fitting them into `max_tokens`."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from beam_tok.arrays import Ints, Mask, runs_of, starts_of
from beam_tok.block import PARTS, PLACE, Block, Tokens
from beam_tok.config import Config, SourceConfig
from beam_tok.config.source import parse_template
from beam_tok.config.tokenizer import FimConfig
from beam_tok.errors import ConfigError
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.seeded import below, cutoff_for, draw
from beam_tok.tokens.chat.encoder import ChatEncoder, Conversations, load_templates
from beam_tok.tokens.chat.files import Chat
from beam_tok.tokens.chat.loss_mask import Controls, Piece
from beam_tok.tokens.chat.messages import Conversation
from beam_tok.tokens.chat.texts import Pair, parts_in
from beam_tok.tokens.encoder import Encoder
from beam_tok.tokens.engines import Reference
from beam_tok.tokens.segments import Failure, Masked, Segment, SegmentEncoder, added_tokens, encode_pairs, with_ends
from beam_tok.tokens.special_ids import without_prefix_space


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
    """`tokens` are the tokenizer's added ones; or `tokenizer.add_tokens`, if it has still to be trained."""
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
    """The ids of each set of markers that the tokenizer has: the usual ones, and those that the sources name."""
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
    """All documents with BOS and EOS, rearranged or not. Every token has loss. The encoder must know the markers.

    `for_parts` encodes the rearranged documents, where `encoder` would put a space before each part.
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
    """Encode the chosen documents with their own encoder, and the rest with the other."""
    groups = [(np.flatnonzero(chosen), own), (np.flatnonzero(~chosen), other)]
    made = [(rows, encoder.encode([documents[row] for row in rows])) for rows, encoder in groups]
    order = np.argsort(np.concatenate([rows for rows, _ in made]))
    tokens = Tokens.concatenate([each.tokens for _, each in made]).take(order)
    failures = {int(rows[row]): failure for rows, each in made for row, failure in each.failures.items()}
    return Masked(tokens, np.ones(len(tokens.ids), bool), failures)


T = TypeVar("T")

_BATCH_BYTES = 1 << 20  # of text, for which Python objects exist at one time


class Encoded(NamedTuple):
    tokens: Tokens  # with their `loss` if the source masks it
    failures: dict[int, Failure]  # by row; those documents have no ids
    trimmed: int = 0  # answers whose reasoning the chat template trimmed


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A batch is many small objects that end with it. Looking for cycles among them would add a tenth to its time."""
    if not gc.isenabled():  # by the user, or by another thread, which will turn it on again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Encoders:
    """Each is loaded when a source first needs it. Safe to share between threads."""

    def __init__(self, config: Config, info: TokenizerInfo, content: bytes, chat: Chat | None) -> None:
        self.info = info
        self._config, self._content, self._chat = config, content, chat
        self._loaded: dict[Any, Any] = {}
        self._lock = threading.RLock()

    def _once(self, key: Any, load: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._loaded:
                self._loaded[key] = load()
            loaded: T = self._loaded[key]
            return loaded

    @property
    def plain(self) -> Encoder:
        return self._once("plain", lambda: Encoder(self.info, self._content))

    def _segments(self, markers: tuple[str, ...] = ()) -> SegmentEncoder:
        return self._once(markers, lambda: SegmentEncoder(self.info, self._content, markers))

    def _fim_parts(self, markers: tuple[str, ...]) -> SegmentEncoder | None:
        """None if the tokenizer leaves the spaces at a part's ends as they are."""

        def load() -> SegmentEncoder | None:
            content = without_prefix_space(self.info, self._content)
            return None if content == self._content else SegmentEncoder(self.info, content, markers)

        return self._once(("fim", markers), load)

    def _conversations(self, source: SourceConfig) -> ChatEncoder:
        chat, settings = self._chat, source.chat
        assert chat and settings
        return self._once(settings.model_dump_json(), lambda: ChatEncoder(self.info, self._content, chat, settings))

    @functools.cached_property
    def _added_tokens(self) -> list[str]:
        return list(added_tokens(self.info, self._content))

    def load(self) -> None:
        """Ahead of the first block, where plain text is to come."""
        if not all(source.has_segments for source in self._config.sources):
            _ = self.plain

    def check(self) -> list[str]:
        """Refuse a tokenizer or template that doesn't fit a source, and return the warnings."""
        warnings: list[str] = []
        for source in self._config.sources:
            if source.fim:
                find_markers(source.fim, self._added_tokens)
            if source.chat:
                warnings += self._conversations(source).warnings
        return list(dict.fromkeys(warnings))

    def encode(self, block: Block) -> Encoded:
        source = self._config.source(block.key.source)
        if not source.has_segments:
            return Encoded(self.plain.encode(block.array("text"), block.array("id")), {})
        batches = runs_of(block.text_sizes, _BATCH_BYTES) or [slice(0, 0)]
        results = [self._encode_segments(source, block.with_table(block.table[rows])) for rows in batches]
        tokens = Tokens.concatenate([each.tokens._replace(loss=each.mask) for each in results])
        pairs = zip(batches, results, strict=True)
        failures = {rows.start + row: failure for rows, each in pairs for row, failure in each.failures.items()}
        trimmed = sum(sum(each.trimmed.values()) for each in results if isinstance(each, Conversations))
        return Encoded(tokens if source.has_parts else tokens._replace(loss=None), failures, trimmed)

    @_without_collections()
    def _encode_segments(self, source: SourceConfig, block: Block) -> Masked | Conversations:
        if source.fim:
            markers, texts = find_markers(source.fim, self._added_tokens), block.array("text").to_pylist()
            encoder, for_parts = self._segments(markers), self._fim_parts(markers)
            return encode_fim(encoder, texts, block.values(PLACE), source.fim, markers, self._config.seed, for_parts)
        documents = parts_in(block.table[PARTS])
        if source.chat:
            return self._conversations(source).encode([each for each in documents if isinstance(each, Conversation)])
        encoder, pairs = self._segments(), [each for each in documents if isinstance(each, Pair)]
        prompts, completions = (list(_filled(t, pairs, encoder.controls)) for t in (source.prompt, source.completion))
        return encode_pairs(encoder, prompts, completions)

    def count_skipped(self, block: Block) -> int:
        return self.plain.count_skipped(block.array("text")) if self.info.skips_characters else 0


def _filled(text: str | None, pairs: list[Pair], controls: Controls) -> Iterator[list[Piece]]:
    """Only the template's own words may hold a control token."""
    template = parse_template(text or "")
    first, *literals = (controls.split(literal) for literal in template.literals)
    for pair in pairs:
        pieces = list(first)
        for field, literal in zip(template.fields, literals, strict=True):
            pieces += pair.values[field], *literal
        yield pieces


def check_before_training(config: Config, chat: Chat | None) -> None:
    """What `Encoders.check` would refuse whichever tokenizer comes of the training."""
    for source in config.sources:
        if source.fim:
            find_markers(source.fim, config.tokenizer.add_tokens)
        if source.chat and chat:
            load_templates(chat, Controls({}), source.chat)


_MARKERS = 3


class Windows(NamedTuple):
    """Each stands as a document of its own. A document that fits is its own one window."""

    tokens: Tokens
    document: Ints
    number: Ints  # within its document
    end: Ints  # how much of the document this and the earlier windows hold, of `whole`
    whole: Ints

    def shares(self, amounts: Ints) -> Ints:
        """Divide an amount for each document among its windows, with nothing left over."""
        so_far = amounts[self.document] * self.end // self.whole
        return np.where(self.number > 0, np.diff(so_far, prepend=0), so_far)


def _is_unmasked(tokens: Tokens) -> Mask:
    return np.asarray(tokens.with_loss() == tokens.lengths)


def truncate(tokens: Tokens, max_tokens: int | Ints, eos_id: int | None) -> Tokens:
    """Cut each document to `max_tokens` ids, the last of which is still EOS."""
    too_long = tokens.lengths > max_tokens
    cut = _writable(tokens.stretches(tokens.offsets[:-1], np.minimum(tokens.lengths, max_tokens)))
    if eos_id is not None:
        lasts = cut.offsets[1:][too_long] - 1
        if cut.loss is not None:
            cut.loss[lasts] &= (cut.ids[lasts] == eos_id) | _is_unmasked(tokens)[too_long]
        cut.ids[lasts] = eos_id
    return cut


def _writable(tokens: Tokens) -> Tokens:
    return Tokens(tokens.ids.copy(), tokens.offsets, None if tokens.loss is None else tokens.loss.copy())


def split(tokens: Tokens, max_tokens: int | Ints, bos_id: int | None, eos_id: int | None) -> Windows:
    """Cut what lies between BOS and EOS into windows that don't overlap. All but a document's last are full."""
    is_long = tokens.lengths > max_tokens
    # A conversation has only the ends that its template gives it, and `tail: drop` may have taken an EOS.
    own_start, own_end = np.zeros((2, len(is_long)), bool)
    own_start[is_long] = tokens.ids[tokens.offsets[:-1][is_long]] == bos_id
    own_end[is_long] = tokens.ids[tokens.offsets[1:][is_long] - 1] == eos_id
    bodies = tokens.lengths - own_start - own_end
    room = np.where(is_long, max_tokens - (bos_id is not None) - (eos_id is not None), max_tokens)
    counts = np.maximum(-(-bodies // room), 1)

    document = np.repeat(np.arange(len(counts)), counts)
    number = np.arange(len(document)) - starts_of(counts)[document]
    start = number * room[document]
    end = np.minimum(start + room[document], bodies[document])
    gets_bos, gets_eos = (is_long[document] & (mark is not None) for mark in (bos_id, eos_id))
    # Each window is a stand-in for BOS, its text, and a stand-in for EOS: the document's own first and last ids.
    first, last = tokens.offsets[document], np.maximum(tokens.offsets[document + 1] - 1, 0)
    origins = np.column_stack([first, first + own_start[document] + start, last])
    lengths = np.column_stack([gets_bos, end - start, gets_eos])
    windows = _writable(tokens.stretches(origins.ravel(), lengths.ravel()))
    windows = windows._replace(offsets=starts_of(lengths.sum(axis=1)))

    for mark, gets, places, is_own in (
        (bos_id, gets_bos, windows.offsets[:-1], own_start[document] & (number == 0)),
        (eos_id, gets_eos, windows.offsets[1:] - 1, own_end[document] & (end == bodies[document])),
    ):
        windows.ids[places[gets]] = mark or 0
        if windows.loss is not None:
            windows.loss[places[gets]] &= (is_own | _is_unmasked(tokens)[document])[gets]
    return Windows(windows, document, number, end, np.maximum(bodies[document], 1))


class _Infilling(NamedTuple):
    """How a document was rearranged."""

    markers: tuple[int, int, int]
    prefix: int  # the lengths of its parts
    suffix: int
    middle: int


def fit(tokens: Tokens, max_tokens: int, info: TokenizerInfo, *, splits: bool) -> Windows:
    """Split or truncate the long documents. A truncated document is its own one window."""
    head, tail = int(info.bos_id is not None), int(info.eos_id is not None)
    infilled = _infilled(tokens, tokens.lengths > max_tokens, info) if info.fim_markers else {}
    limits = np.full(len(tokens.lengths), max_tokens)
    if infilled:
        tokens = _in_order(tokens, infilled, head)
        if max_tokens <= head + _MARKERS + tail:  # the markers would leave no room for text
            infilled = {}
        limits[list(infilled)] -= _MARKERS
    if splits:
        windows = split(tokens, limits, info.bos_id, info.eos_id)
    else:
        rows, ones = np.arange(len(limits)), np.ones_like(limits)
        windows = Windows(truncate(tokens, limits, info.eos_id), rows, np.zeros_like(rows), ones, ones)
    return windows._replace(tokens=_rearranged(windows, infilled, head, tail)) if infilled else windows


def _infilled(tokens: Tokens, is_long: Mask, info: TokenizerInfo) -> dict[int, _Infilling]:
    """The long documents that have the three markers in their order, by row. Stored tokens may be such too."""
    found, head = {}, int(info.bos_id is not None)
    for row in np.flatnonzero(is_long & _is_unmasked(tokens)).tolist():
        ids = tokens.ids[tokens.offsets[row] + head : tokens.offsets[row + 1]]
        for markers in info.fim_markers:
            if ids[0] == markers[0]:
                suffix = int(np.argmax(ids == markers[1]))
                middle = suffix + int(np.argmax(ids[suffix:] == markers[2]))
                if 0 < suffix < middle:
                    end = len(ids) - int(ids[-1] == info.eos_id)
                    found[row] = _Infilling(markers, suffix - 1, middle - suffix - 1, end - middle - 1)
    return found


def _in_order(tokens: Tokens, infilled: dict[int, _Infilling], head: int) -> Tokens:
    """Take the markers out, and put the middle back between prefix and suffix."""
    spans = {}
    for row, (_, prefix, suffix, middle) in infilled.items():
        at_suffix = head + prefix + 2
        at_middle = at_suffix + suffix + 1
        end, length = at_middle + middle, int(tokens.offsets[row + 1] - tokens.offsets[row])
        spans[row] = [(0, head), (head + 1, prefix), (at_middle, middle), (at_suffix, suffix), (end, length - end)]
    return _reordered(tokens, spans)


def _rearranged(windows: Windows, infilled: dict[int, _Infilling], head: int, tail: int) -> Tokens:
    spans, places, marks = {}, list[int](), list[int]()
    for row in np.flatnonzero(np.isin(windows.document, list(infilled))).tolist():
        markers, *parts = infilled[int(windows.document[row])]
        start, end = windows.tokens.offsets[row : row + 2].tolist()
        length, whole = end - start - head - tail, max(sum(parts), 1)
        prefix, suffix = parts[0] * length // whole, parts[1] * length // whole
        middle = length - prefix - suffix
        at_middle = head + prefix
        spans[row] = [(0, at_middle), (at_middle + middle, suffix), (at_middle, middle), (head + length, tail)]
        places += start + head, start + at_middle, start + at_middle + suffix
        marks += markers
    ids, offsets, loss = _reordered(windows.tokens, spans)
    gained = np.zeros(len(offsets) - 1, np.int64)
    gained[list(spans)] = _MARKERS
    loss = None if loss is None else np.insert(loss, places, True)
    return Tokens(np.insert(ids, places, marks), offsets + starts_of(gained), loss)


def _reordered(tokens: Tokens, spans: dict[int, list[tuple[int, int]]]) -> Tokens:
    """Make some documents anew of their own spans, each a start and a length. All have equally many."""
    given = np.array(list(spans.values()), np.int64)
    starts, lengths = np.zeros((2, len(tokens.offsets) - 1, given.shape[1]), np.int64)
    lengths[:, 0] = tokens.lengths
    starts[list(spans)], lengths[list(spans)] = given[..., 0], given[..., 1]
    made = tokens.stretches((starts + tokens.offsets[:-1, None]).ravel(), lengths.ravel())
    return made._replace(offsets=starts_of(lengths.sum(axis=1)))
