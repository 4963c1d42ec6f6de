"""`open_dataset`, which gives a trainer an output's rows by number, its documents, shuffled streams and a collator."""

import functools
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa

from beam_tok.arrays import starts_of
from beam_tok.config.source import StorageOptions
from beam_tok.errors import ConfigError
from beam_tok.output.collator import Collator
from beam_tok.output.parquet import LOSS_MASK, ROW_COLUMNS
from beam_tok.output.reader import Output
from beam_tok.output.rows import DERIVED, Fields, Row, RowReader, Spans, checked_index
from beam_tok.output.stream import Stream
from beam_tok.storage.remote import at_once

_SPANS_KEPT = 16


class Dataset:
    """The rows of one split, in the manifest's order. Each is a dict of NumPy arrays."""

    def __init__(self, spans: Spans, fields: Fields) -> None:
        self.manifest = spans.output.manifest
        self._spans, self._fields = spans, fields
        self._starts = starts_of(spans.sizes)
        self._reader = RowReader(spans, fields, _SPANS_KEPT)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: SupportsIndex) -> Row:
        number = checked_index(index, len(self))
        span = int(self._starts.searchsorted(number, side="right")) - 1
        return self._reader.row(span, number - self._starts.item(span))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} rows at {self._spans.output.url!r}>"

    def stream(
        self,
        *,
        seed: int | None = 0,
        epoch: int = 0,
        epochs: int = 1,
        rank: int = 0,
        world_size: int = 1,
        window: int = 32,
    ) -> Stream:
        """Return one rank's rows for `epochs` epochs, from `epoch` on. Each is shuffled again, unless `seed` is None.

        Rows are mixed among `window` row groups at a time. Where the rows don't divide by `world_size`, the epoch's
        first rows come a second time at its end, so that all ranks get equally many rows and no row is lost.
        """
        return Stream(
            self._spans,
            self._fields,
            seed=seed,
            epoch=epoch,
            epochs=epochs,
            rank=rank,
            world_size=world_size,
            window=window,
        )

    def collator(self, model: Any) -> Collator:
        """Return the function that makes a batch of these rows for a causal language model of transformers.

        A batch has no loss on prompts or padding, and no attention across documents. The rows need the field
        `position_ids` or `seq_lengths`.
        """
        if self._fields.shift:
            raise ConfigError("A transformers model shifts the labels itself. Open the dataset without shift.")
        return Collator(model, self._fields.is_masked)

    def documents(self) -> Iterator[dict[str, Any]]:
        """Yield each whole document: its `id`, `source`, kept columns and `input_ids`, and any `loss_mask`."""
        for tokens, labels in at_once(self._spans.output.read_documents, self._spans.shards, room=2):
            for number, label in enumerate(labels.to_pylist()):
                if self._spans.source in (None, label["source"]):
                    yield label | {
                        name: own for name, own in self._fields.document(tokens, number).items() if name not in label
                    }


def open_dataset(
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    source: str | None = None,
    fields: str | Sequence[str] = (),
    shift: bool = False,
    storage_options: StorageOptions | None = None,
) -> Dataset:
    """Open a finished output, in a folder or at a URL.

    A row holds `input_ids` and the `fields`: `labels`, `attention_mask`, `position_ids`, `segment_ids`, or any stored
    column. In an output with a loss mask, it always holds `labels`.
    With `shift`, a row is one id shorter and `labels[n]` is the id that follows `input_ids[n]`.
    With `source`, a row holds that source's pieces only, and rows without any are left out.
    """
    output = Output.at(path, storage_options)
    manifest, pad_id = output.manifest, output.tokenizer.pad_id or 0
    output.check_choice("split", split, ["train", *manifest.splits])
    if source is not None:
        output.check_choice("source", source, manifest.sources)
    has_even_rows = manifest.pack.strategy != "none" and manifest.pack.tail != "keep"
    spans = Spans(output, output.shards_of(split, source), source, pad_id if has_even_rows else None)
    return Dataset(spans, _choose_fields(spans, [fields] if isinstance(fields, str) else fields, shift))


def trainer_inputs(
    path: str | os.PathLike[str],
    model: Any,
    *,
    source: str | None = None,
    storage_options: StorageOptions | None = None,
) -> dict[str, Any]:
    """Return `train_dataset`, `eval_dataset` and `data_collator`, for transformers' `Trainer` or TRL's `SFTTrainer`.

    `eval_dataset` is None if the output has no validation rows.
    """
    opened = functools.partial(open_dataset, path, source=source, fields="seq_lengths", storage_options=storage_options)
    train = opened("train")
    validation = opened("validation") if "validation" in train.manifest.splits else None
    return {
        "train_dataset": _for_trainers(train),
        "eval_dataset": _for_trainers(validation) if validation else None,
        "data_collator": train.collator(model),
    }


def _for_trainers(dataset: Dataset) -> Any:
    """Return the rows as a `datasets.Dataset`, which TRL insists on. Nothing is copied to a cache.

    Its table holds only the rows' numbers, under a name that every trainer keeps, and a transform reads the rows.
    Trainers remove the columns that they don't know from a table, but not from what a transform returns.
    """
    import datasets

    # Given no fingerprint, `datasets` would hash the table.
    table = datasets.Dataset(pa.table({"input_ids": np.arange(len(dataset))}), fingerprint=secrets.token_hex(8))
    table.set_transform(functools.partial(_columns_of, dataset))
    return table


def _columns_of(dataset: Dataset, numbers: Mapping[str, list[int]]) -> dict[str, list[Any]]:
    rows = [dataset[number] for number in numbers["input_ids"]]
    return {name: [row[name] for row in rows] for name in (rows[0] if rows else numbers)}


def _choose_fields(spans: Spans, wanted: Sequence[str], shift: bool) -> Fields:
    is_masked = spans.output.manifest.has_loss_mask
    # Without labels, a trainer makes its own from the ids, and learns the prompts.
    names = [name for name in dict.fromkeys([*wanted, *["labels"] * (shift or is_masked)]) if name != "input_ids"]
    for name in names:
        if name not in (*DERIVED, *ROW_COLUMNS) and spans.shards:
            spans.output.check_choice("field", name, [*DERIVED, *spans.output.schema_of(spans.shards[0]).names])
    gives_mask = is_masked and LOSS_MASK in names
    stored = tuple(name for name in names if name not in (*DERIVED, *[LOSS_MASK] * gives_mask))
    return Fields(tuple(name for name in names if name in DERIVED), stored, shift, is_masked, gives_mask)
