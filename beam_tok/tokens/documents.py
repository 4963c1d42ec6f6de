"""`Encoders`, which tokenizes a block in the way that its source needs: as plain text, FIM, chat or prompt pairs."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from beam_tok.arrays import runs_of
from beam_tok.block import PARTS, PLACE, Block, Tokens
from beam_tok.config import Config, SourceConfig
from beam_tok.config.source import parse_template
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.tokens.chat.files import Chat
from beam_tok.tokens.chat.loss_mask import Controls, Piece
from beam_tok.tokens.chat.messages import Conversation
from beam_tok.tokens.chat.texts import Pair, parts_in
from beam_tok.tokens.encoder import Encoder
from beam_tok.tokens.files import parse_spec
from beam_tok.tokens.fim import encode_fim, find_markers
from beam_tok.tokens.lost_text import SkipCounter
from beam_tok.tokens.segments import Failure, Masked, SegmentEncoder, added_tokens, encode_pairs
from beam_tok.tokens.special_ids import without_prefix_space

if TYPE_CHECKING:  # it imports Jinja, which a job without conversations need not wait for
    from beam_tok.tokens.chat.encoder import ChatEncoder, Conversations

T = TypeVar("T")

_BATCH_BYTES = 1 << 20  # how many bytes of text are held as Python objects at one time


class Encoded(NamedTuple):
    tokens: Tokens  # `loss` is set if the source has a loss mask
    failures: dict[int, Failure]  # by row; those documents have no ids
    trimmed: int = 0  # the number of answers whose reasoning the chat template trimmed


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector.

    A batch makes many small objects that are freed with it. Searching them for cycles would add a tenth to its time.
    """
    if not gc.isenabled():  # disabled by the user, or by another thread that will enable it again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Encoders:
    """Holds a run's encoders, and loads each when a source first needs it. Safe to share between threads."""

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
        """Return an encoder for FIM parts that keeps the spaces at their ends, or None if the usual encoder does."""

        def load() -> SegmentEncoder | None:
            content = without_prefix_space(self.info, self._content)
            return None if content == self._content else SegmentEncoder(self.info, content, markers)

        return self._once(("fim", markers), load)

    def _conversations(self, source: SourceConfig) -> "ChatEncoder":
        from beam_tok.tokens.chat.encoder import ChatEncoder

        chat, settings = self._chat, source.chat
        assert chat and settings
        return self._once(settings.model_dump_json(), lambda: ChatEncoder(self.info, self._content, chat, settings))

    @functools.cached_property
    def _added_tokens(self) -> list[str]:
        return list(added_tokens(self.info, self._content))

    def load(self) -> None:
        """Load the plain-text encoder before the first block arrives, if any source needs it."""
        if not all(source.has_segments for source in self._config.sources):
            _ = self.plain

    def check(self) -> list[str]:
        """Raise an error if the tokenizer or chat template doesn't suit a source. Return the warnings."""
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
        trimmed = sum(sum(each.trimmed.values()) for each in results if not isinstance(each, Masked))
        return Encoded(tokens if source.has_parts else tokens._replace(loss=None), failures, trimmed)

    @_gc_paused()
    def _encode_segments(self, source: SourceConfig, block: Block) -> "Masked | Conversations":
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
        if not (self.info.skips_characters and len(block)):
            return 0
        counter = self._once("skips", lambda: SkipCounter(parse_spec(self._content), self.info.special_tokens))
        return counter.count(block.array("text"))


def _filled(text: str | None, pairs: list[Pair], controls: Controls) -> Iterator[list[Piece]]:
    """Fill a template with each pair's fields. Control tokens are parsed only in the template's own text."""
    template = parse_template(text or "")
    first, *literals = (controls.split(literal) for literal in template.literals)
    for pair in pairs:
        pieces = list(first)
        for field, literal in zip(template.fields, literals, strict=True):
            pieces += pair.values[field], *literal
        yield pieces


def check_before_training(config: Config, chat: Chat | None) -> None:
    """Run the checks of `Encoders.check` that don't depend on the tokenizer, before time is spent on training one."""
    for source in config.sources:
        if source.fim:
            find_markers(source.fim, config.tokenizer.add_tokens)
        if source.chat and chat:
            from beam_tok.tokens.chat.encoder import load_templates

            load_templates(chat, Controls({}), source.chat)
