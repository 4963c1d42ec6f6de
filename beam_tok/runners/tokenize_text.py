"""The one transform that needs no `Job`: strings in, ids out.

Tokenizers travel compressed in the graph. Past `GRAPH_BYTES`, they go to a `beam_tok-*` folder below --temp_location if
that is a URL, and the folder is left there. The counters are `documents`, `bytes`, `tokens`, `tokens_unknown`,
`characters_skipped`, `documents_truncated` and `tokens_dropped`.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import GoogleCloudOptions
from apache_beam.utils.windowed_value import WindowedValue

from beam_tok.config.source import StorageOptions
from beam_tok.runners.graph import NAMESPACE
from beam_tok.storage import is_local
from beam_tok.tokens.standalone import PortableTokenizer, TokenizerSource, encode_texts, fetch_portable, not_text

BATCH_CHARACTERS, BATCH_TEXTS = 1 << 20, 4096
GRAPH_BYTES = 4_000_000  # of all its tokenizers. Dataflow takes a graph of 10 MB, and they grow when they are encoded

_CARRIED: weakref.WeakKeyDictionary[beam.Pipeline, int] = weakref.WeakKeyDictionary()


class TokenizeText(beam.PTransform):
    """Turn each string into a NumPy array of int32 ids, with the BOS and EOS that a run would add.

    `tokenizer` is whatever a config's `tokenizer` takes. It is fetched at once, and sent to the workers.
    """

    def __init__(self, tokenizer: TokenizerSource, *, storage_options: StorageOptions | None = None) -> None:
        super().__init__()
        self._tokenizer, self._storage = fetch_portable(tokenizer, storage_options)

    def expand(self, texts: beam.PCollection) -> beam.PCollection:
        return texts | "Encode" >> beam.ParDo(_Encode(self._sent_with(texts.pipeline))).with_output_types(np.ndarray)

    def _sent_with(self, pipeline: beam.Pipeline) -> PortableTokenizer:
        """Return the tokenizer to send: in the graph while that has room, and otherwise through --temp_location."""
        carried = _CARRIED.get(pipeline, 0) + len(self._tokenizer.compressed)
        cloud = pipeline.options.view_as(GoogleCloudOptions)
        shared = cloud.temp_location or cloud.staging_location
        if carried > GRAPH_BYTES and shared and not is_local(shared):
            return self._tokenizer.stored_under(shared, self._storage)
        _CARRIED[pipeline] = carried
        return self._tokenizer


class _Encode(beam.DoFn):
    """Encodes strings in batches. It batches them itself, since `BatchElements` would lose their timestamps."""

    def __init__(self, tokenizer: PortableTokenizer) -> None:
        self._tokenizer = tokenizer

    def setup(self) -> None:
        self._encoder = self._tokenizer.encoder()

    def start_bundle(self) -> None:
        self._waiting: list[WindowedValue] = []
        self._characters = 0

    def process(
        self,
        text: Any,
        timestamp: Any = beam.DoFn.TimestampParam,
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
    ) -> Iterator[Any]:
        if not isinstance(text, str):
            raise not_text(text)
        self._waiting.append(WindowedValue(text, timestamp, (window,), pane))
        self._characters += len(text)
        if self._characters >= BATCH_CHARACTERS or len(self._waiting) >= BATCH_TEXTS:
            yield from self._flush()

    def finish_bundle(self) -> Iterator[Any]:
        if self._waiting:
            yield from self._flush()

    def _flush(self) -> Iterator[WindowedValue]:
        batch, self._waiting, self._characters = self._waiting, [], 0
        tokens, counts = encode_texts(self._encoder, [each.value for each in batch], self._tokenizer.max_tokens)
        for name, number in counts.items():
            Metrics.counter(NAMESPACE, name).inc(number)
        for each, ids in zip(batch, tokens.split(), strict=True):
            yield each.with_value(ids.copy())  # a view would keep its whole batch alive
