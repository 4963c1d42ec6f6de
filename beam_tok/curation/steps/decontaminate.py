"""The `decontaminate` step, which drops documents that quote a benchmark."""

import bisect
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from beam_tok.arrays import Mask
from beam_tok.block import CONTAMINATED
from beam_tok.config import SourceConfig
from beam_tok.config.values import OneOrMany, Whole, format_size
from beam_tok.curation.columns import as_mask, texts_of
from beam_tok.curation.step import Finding, Judge, Launch, Outcome, Step
from beam_tok.errors import ConfigError, InputError, counted, listed, printable

if TYPE_CHECKING:
    from beam_tok.curation.kernels.ngram_index import IndexBuilder

logger = logging.getLogger(__name__)


# Scripts from Thai upward in Unicode may have no spaces, so each of their letters counts as a word.
_WORD = re.compile(r"[^\W\u0e00-\U0010ffff]{1,20}|\w")
_REACH = 1500  # characters on each side of the first match


def quoted_spans(text: str, quote: Callable[[Sequence[str]], Mask]) -> list[tuple[int, int]]:
    """Return the ranges of a text that quote a benchmark item, in order, near the first match.

    The index says only whether a text quotes the item, so this bisects over substrings. `quote` marks the texts that
    do.
    """
    first = bisect.bisect_left(range(len(text)), True, key=lambda end: bool(quote([text[:end]])[0]))
    words = [word.span() for word in _WORD.finditer(text, max(first - _REACH, 0), first + _REACH)]
    # For each word, bisect for the nearest later word such that the text between them quotes the item.
    low, high = np.arange(len(words)), np.full(len(words), len(words))
    while len(unsettled := np.flatnonzero(low < high)):
        middle = (low[unsettled] + high[unsettled]) // 2
        quotes = quote([text[words[a][0] : words[b][1]] for a, b in zip(unsettled, middle, strict=True)])
        high[unsettled[quotes]], low[unsettled[~quotes]] = middle[quotes], middle[~quotes] + 1
    spans: list[tuple[int, int]] = []
    for word in np.flatnonzero(high < np.append(high[1:], len(words))):  # the quote needs its first word
        start, end = words[word][0], words[high[word]][1]
        if spans and start <= spans[-1][1]:
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


MAX_NGRAMS = 100_000_000
MAX_ITEM_SIZE = 16_000_000

WordCount = Annotated[Whole, Field(ge=1, le=50)]  # a key of the index can hold the length of 50 words at most


class Decontaminate(Step):
    """Drops documents that quote a benchmark."""

    name: ClassVar[str] = "decontaminate"
    libraries: ClassVar[tuple[str, ...]] = ("numba",)
    trial_settings: ClassVar[Mapping[str, object]] = {"against": [{"name": "trial"}]}

    against: Annotated[tuple[SourceConfig, ...], OneOrMany]
    """The benchmarks. Each is a source with a `name`, and each of its documents is a test item."""
    words: WordCount = 13
    """How many consecutive words a document must share with an item.

    Words are counted in the item. A Chinese or Japanese character is half a word, and a letter of Thai, Lao, Khmer or
    Burmese is a quarter. A run that mostly counts or repeats, such as `1 2 3 4`, is not looked for.
    """
    min_words: WordCount = 8
    """An item shorter than `words` must match in full, and is ignored if it has fewer words than this.

    An item with eight times as many letters is not ignored.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [benchmark.name.casefold() for benchmark in self.against]
        if not names:
            raise ValueError("against is empty; list a benchmark, such as {name: gsm8k, path: gsm8k.jsonl}")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'two benchmarks are named "{repeated[0]}"; give each a name of its own')
        return self

    @property
    def meanings(self) -> dict[str, str]:
        return {CONTAMINATED + benchmark.name: "overlaps with that benchmark" for benchmark in self.against}

    def pack_files(self, launch: Launch) -> dict[str, bytes]:
        from beam_tok.curation.kernels.ngram_index import IndexBuilder

        with closing(IndexBuilder(self.words, self.min_words)) as builder:
            for benchmark in self.against:
                self._add(builder, benchmark, launch)
            return builder.finish()

    def _add(self, builder: "IndexBuilder", benchmark: SourceConfig, launch: Launch) -> None:
        items, unmatchable = 0, []
        for item, text in _items(launch, benchmark):
            items += 1
            if not builder.add(item, text):
                unmatchable.append(item)
            if builder.ngrams > MAX_NGRAMS:
                raise ConfigError(
                    f'With benchmark "{benchmark.name}", decontaminate has over {MAX_NGRAMS:,} runs of words to '
                    "look for. Name only the test split and its questions, or fewer benchmarks."
                )
        builder.end_benchmark()
        self._report(benchmark, items, unmatchable)

    def _report(self, benchmark: SourceConfig, items: int, unmatchable: list[str]) -> None:
        if not items:
            raise InputError(
                f'Benchmark "{benchmark.name}" has no text in {listed(benchmark.path or [benchmark.dataset])}. '
                "Check its path, split and text_field, or remove it from decontaminate."
            )
        if unmatchable:
            logger.warning(
                f'Benchmark "{benchmark.name}": decontaminate can\'t match {len(unmatchable):,} of its '
                f"{counted(items, 'item')} ({printable(listed(unmatchable, most=3))}). They have under "
                f"{counted(min(self.min_words, self.words), 'word')}, or only count or repeat. "
                "To match short items, lower min_words or add a field to text_field."
            )

    def load(self, files: Mapping[str, str]) -> Judge:
        from beam_tok.curation.kernels.ngram_index import Index

        index = Index(files)
        reasons = [CONTAMINATED + benchmark.name for benchmark in self.against]

        def judge(documents: pa.Table) -> Outcome:
            benchmarks, items = index.search(texts_of(documents))

            def explain(reason: str, row: int) -> Finding:
                def quote(texts: Sequence[str]) -> Mask:
                    own_benchmarks, own_items = index.search(pa.array(texts, pa.large_string()))
                    return as_mask(pc.equal(own_items, items[row])) & (own_benchmarks == benchmarks[row])

                spans = quoted_spans(texts_of(documents)[row].as_py(), quote)
                return Finding(f"overlaps with benchmark item {items[row]}", spans)

            drops = {reason: benchmarks == n for n, reason in enumerate(reasons)}
            return Outcome(drops, details=items, explain=explain)

        return judge


def _items(launch: Launch, benchmark: SourceConfig) -> Iterator[tuple[str, bytes]]:
    """Yield the id and the UTF-8 text of each of a benchmark's items that isn't blank."""
    for table in launch.documents(benchmark):
        ids, texts = table["id"].cast(pa.large_string()), table["text"].cast(pa.large_binary())
        for item, text in zip(ids.to_pylist(), texts.to_pylist(), strict=True):
            if len(text) > MAX_ITEM_SIZE:
                raise InputError(
                    f'Item {item} of benchmark "{benchmark.name}" is over the limit of {format_size(MAX_ITEM_SIZE)}. '
                    "If it is a file of many items, set document: line or document: paragraph."
                )
            if text.strip():
                yield item, text
