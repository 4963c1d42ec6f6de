"""`mix.after`: finding the documents that earlier outputs trained on, or held out for validation.

Only those outputs' shards are read, so any finished output will do. A document is the same as an earlier one if:

1. it gives the same tokens under the earlier output's tokenizer, whatever its id and its source; or
2. it has the id of an earlier document that no present one matches in both id and tokens. That finds a document which
   has since been cleaned or cut differently. Ids such as 1, 2, 3 recur in unrelated data, so they are compared only
   between sources that are *related*: see `_are_related`.

The first pass joins the two sides by id and tokens together, and stores the hashes to look for. The second looks them
up. Every sender and receiver drops repeated rows or takes them a batch at a time, so equal ids or texts cost no memory.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from beam_tok.arrays import grouped
from beam_tok.block import EARLIER, ROW, Block, Tokens
from beam_tok.config import Config, SourceConfig
from beam_tok.corpus.exchange import in_batches
from beam_tok.corpus.operations import Reduce, Shuffle
from beam_tok.corpus.step import Corpus, CorpusStep, EachSketch, Operations, Scratch, Volume, joined
from beam_tok.corpus.survey import HELD_OUT, TRAINED
from beam_tok.curation.columns import as_mask
from beam_tok.curation.step import Outcome
from beam_tok.errors import ConfigError, RunError
from beam_tok.output.folder import Folder
from beam_tok.output.manifest import Shard, Stored, TokenizerInfo
from beam_tok.output.parquet import ROW_COLUMNS
from beam_tok.output.reader import Output, digest_of_files
from beam_tok.seeded import Ranks, draw, string_hashes
from beam_tok.storage import Storage, absolute
from beam_tok.storage.urls import real_places

_DOCUMENTS_FOR_RECEIVER = 500_000  # of the earlier outputs
_FEWEST_READERS = 16  # if there are that many shards
_BATCH_BYTES = 32 << 20
_ANY = -1  # in place of an earlier source's number, for a hash that counts in every present source
# An id that holds a hash, a UUID or a URL means the same in any source. A record without an id gets its text's hash.
_UNIVERSAL_ID = "(?i)[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|://"
_ROW_BYTES = 32


class _Related(Stored):
    pairs: list[tuple[int, int]]  # the numbers of an earlier source and of a present one


class _Origin(NamedTuple):
    """A source of an earlier output."""

    output: Output
    settings: Mapping[str, Any]


class After(CorpusStep):
    """Sets the column `EARLIER`. The split and the mix then leave those documents out."""

    name = "after"
    activity = "Comparing with the earlier outputs"
    needs_text = False
    curates = False

    @property
    def title(self) -> str:
        return "mix.after"

    def sketch(self, block: Block, corpus: Corpus) -> pa.Table:
        """Return a hash of each document's id, and for each earlier output a hash of its tokens there, or else 0."""
        assert corpus.tokenizing is not None
        columns = {"row": block.values(ROW).astype(np.uint32), "id": string_hashes(block.array("id"))}
        encoded: dict[tuple[str, str], tuple[Tokens, TokenizerInfo]] = {}
        for number, output in enumerate(corpus.tokenizing.earlier_outputs):
            hashes, encoding = np.zeros(len(block), np.uint64), output.tokenizer.encoding
            if len(block) and _can_encode(corpus, block.key.source, output):
                if encoding not in encoded:
                    encoded[encoding] = corpus.tokenizing.encode_like(output, block)
                hashes = _token_hashes(*encoded[encoding], output, number)
            columns[f"tokens {number}"] = hashes
        return pa.table(columns)

    def decide(self, corpus: Corpus) -> Operations:
        names = list(corpus.plan.sources)

        def outputs() -> list[Output]:
            assert corpus.tokenizing is not None
            return corpus.tokenizing.earlier_outputs

        @functools.cache
        def shards() -> list[tuple[int, Shard]]:
            return [(number, shard) for number, output in enumerate(outputs()) for shard in output.manifest.shards]

        @functools.cache
        def receivers() -> int:
            documents = sum(shard.documents for _, shard in shards())
            return max(corpus.blocks + documents // _DOCUMENTS_FOR_RECEIVER, min(len(shards()), _FEWEST_READERS))

        def share_out(blocks: Iterable[int]) -> Iterator[pa.Table]:
            """Deal the present blocks and the earlier shards to the readers. A shard has a negative number."""
            items = np.array([*sorted(blocks), *(~number for number in range(len(shards())))], np.int64)
            yield pa.table({"item": items, "reader": np.arange(len(items)) % receivers()})

        def read(reader: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
            def rows_of(item: int) -> pa.Table:
                if item < 0:
                    return _earlier_rows(outputs(), *shards()[~item])
                return _present_rows(corpus.sketch(item), names.index(corpus.plan.key_of(item).source))

            items = (item for table in tables for item in table["item"].to_pylist())
            return map(_distinct, in_batches(map(rows_of, items), _BATCH_BYTES))

        def store_wanted(receiver: int, tables: Iterable[pa.Table]) -> None:
            corpus.scratch.write_table(f"wanted-{receiver}", _all_distinct(tables))

        def relate(matches: Iterable[list[tuple[int, int]]]) -> None:
            pairs = itertools.product(enumerate(_origins(outputs())), enumerate(names))
            related = {(old, new) for (old, origin), (new, name) in pairs if _are_related(corpus, origin, name)}
            corpus.save("related", _Related(pairs=sorted(related.union(_all_pairs(matches)))))

        def send_hashes(block: int, sketch: pa.Table) -> Iterator[pa.Table]:
            hashes = np.concatenate([column.to_numpy() for column in sketch.columns[1:]])
            labels = {"source": np.int32(names.index(corpus.plan.key_of(block).source)), "block": np.int64(block)}
            rows = {"hash": hashes, "row": np.tile(sketch["row"].to_numpy(), len(outputs()) + 1)}
            yield pa.table(rows | {name: np.full(len(hashes), n) for name, n in labels.items()}).filter(hashes != 0)

        def look_up(receiver: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
            if len(wanted := corpus.scratch.require(f"wanted-{receiver}").table):
                for rows in in_batches(tables, _BATCH_BYTES):
                    yield _found(rows, wanted, corpus.load("related", _Related))

        return [
            EachSketch("ListBlocks", lambda block, sketch: [block]),
            Reduce("ShareOutShards", share_out),
            Shuffle("ReadBothSides", "reader", receivers, read, by_number=True),
            Shuffle("MatchWhole", "both", receivers, _match_whole),
            Shuffle("StoreWanted", "hash", receivers, store_wanted),
            Reduce("RelateSources", relate, _all_pairs),
            EachSketch("SendHashes", send_hashes),
            Shuffle("LookUp", "hash", receivers, look_up),
            corpus.store_verdicts(),
        ]

    def apply(self, block: Block, corpus: Corpus) -> Outcome:
        earlier = np.zeros(len(block), np.uint8)
        if (verdict := corpus.verdict(block.key)) is not None:
            for split, rows in grouped(verdict["split"].to_numpy()):
                earlier[np.isin(block.values(ROW), verdict["row"].to_numpy()[rows])] |= split
        return Outcome(columns={EARLIER: pa.array(earlier)})

    def scratch(self, volume: Volume) -> Scratch:
        return Scratch(sketches=_ROW_BYTES * volume.documents, shuffled=3 * _ROW_BYTES * volume.documents)


def earlier_digests(config: Config, storage: Storage) -> dict[str, str]:
    """Check the outputs that `mix.after` names, at launch. Return a digest of each one's shards, by its URL."""
    digests = {}
    for url in config.mixes_after:
        if config.output and real_places([url]) == real_places([config.output]):
            raise ConfigError(f"mix.after names {url}, which is this run's output. Give each phase its own output.")
        output = Output(Folder(url, storage))
        try:
            if output.manifest.tokenizer is None:
                raise ConfigError(
                    f"mix.after names {url}, which was made with save_documents: only, so nothing was trained on it. "
                    "Name the output that holds the earlier phase's shards."
                )
            output.check_sizes(output.manifest.shards)
            output.read_tokenizer()
        except RunError as error:
            raise ConfigError(f"mix.after needs a finished output. {error}") from None
        digests[url] = _digest(output)
    return digests


def open_earlier(digests: Mapping[str, str], storage: Storage) -> list[Output]:
    """Open those outputs on a worker. Raise an error if one is no longer what the launcher saw."""
    outputs = [Output(Folder(url, storage)) for url in digests]
    for output, digest in zip(outputs, digests.values(), strict=True):
        if _digest(output) != digest:
            raise RunError(f"{output.url}, which mix.after names, changed during the run. Start over with --overwrite.")
    return outputs


def _digest(output: Output) -> str:
    """Return a digest that changes if an output's train or validation split does."""
    return "-".join(digest_of_files(output.shards_of(split))[:16] for split in ("train", "validation"))


def _origins(outputs: list[Output]) -> list[_Origin]:
    return [_Origin(output, settings) for output in outputs for settings in output.manifest.config["sources"]]


def _can_encode(corpus: Corpus, source: str, output: Output) -> bool:
    """Whether a source's tokens under an output's tokenizer can be known. Only plain text can be encoded again."""
    assert corpus.tokenizing is not None
    is_plain_text = not (corpus.config.source(source).has_parts or corpus.plan.sources[source].bytes_per_token)
    return is_plain_text or corpus.tokenizing.tokenizer.encoding == output.tokenizer.encoding


def _are_related(corpus: Corpus, origin: _Origin, source: str) -> bool:
    """Whether ids are compared between two sources, even if no document has the same id and tokens in both.

    They are if the two read the same input, or if they are of one kind and their tokens can't be compared.
    """
    if _share_input(origin.settings, corpus.config.source(source)):
        return True
    is_alike = origin.output.manifest.sources[origin.settings["name"]].masks_loss == corpus.plan.masks_loss(source)
    return is_alike and (bool(origin.settings.get("fim")) or not _can_encode(corpus, source, origin.output))


def _share_input(old: Mapping[str, Any], new: SourceConfig) -> bool:
    if old.get("subset") and new.subset and old["subset"] != new.subset:
        return False
    paths = itertools.product(*([f"{absolute(path)}/" for path in own] for own in (old.get("path") or (), new.path)))
    return bool(new.dataset and new.dataset == old.get("dataset")) or any(
        one.startswith(other) or other.startswith(one) for one, other in paths
    )


def _token_hashes(tokens: Tokens, info: TokenizerInfo, output: Output, number: int) -> Ranks:
    """Hash each document's ids, without the BOS and EOS of `info`, as far as the output's `max_tokens` kept them."""
    starts, ends = tokens.offsets[:-1].copy(), tokens.offsets[1:].copy()
    ids = np.ascontiguousarray(tokens.ids, np.int32)
    starts[ends > starts] += ids[starts[ends > starts]] == info.bos_id
    ends[ends > starts] -= ids[ends[ends > starts] - 1] == info.eos_id
    if most := output.settings.tokenizer.max_tokens:
        ends = np.minimum(ends, starts + max(most - 2, 1))
    bounds, content = zip(starts.tolist(), ends.tolist(), strict=True), ids.data
    return np.array([xxhash.xxh3_64_intdigest(content[start:end], number) for start, end in bounds], np.uint64)


def _rows(tokens: Ranks, ids: Ranks, **labels: Any) -> pa.Table:
    """Return rows for the first pass. `split` is 0 for a present document, and `is_universal` describes its id."""
    types = {"source": np.int32, "split": np.uint8, "is_universal": bool}
    columns = {name: np.broadcast_to(labels.get(name, 0), len(ids)).astype(type) for name, type in types.items()}
    return pa.table({"both": tokens ^ draw(ids, 0, "id"), "tokens": tokens, "id": ids, **columns})


def _present_rows(sketch: pa.Table, source: int) -> pa.Table:
    ids = sketch["id"].to_numpy()
    return joined(_rows(tokens.to_numpy(), ids, source=source) for tokens in sketch.columns[2:])


def _earlier_rows(outputs: list[Output], number: int, shard: Shard) -> pa.Table:
    output = outputs[number]
    tokens, labels = output.read_documents(shard, list(ROW_COLUMNS))
    names = [origin.settings["name"] if origin.output is output else "" for origin in _origins(outputs)]
    return _rows(
        _token_hashes(tokens, output.tokenizer, output, number),
        string_hashes(labels["id"].combine_chunks()),
        source=pc.index_in(labels["source"], pa.array(names)).fill_null(_ANY).to_numpy(),
        split=TRAINED if shard.split == "train" else HELD_OUT,
        is_universal=as_mask(pc.match_substring_regex(labels["id"].combine_chunks(), _UNIVERSAL_ID)),
    )


def _distinct(rows: pa.Table) -> pa.Table:
    return rows.group_by(rows.column_names, use_threads=False).aggregate([]) if len(rows) else rows


def _all_distinct(tables: Iterable[pa.Table]) -> pa.Table:
    batches = map(_distinct, in_batches(tables, _BATCH_BYTES))
    return functools.reduce(lambda a, b: _distinct(joined([a, b])), batches, next(batches, pa.table({})))


def _match_whole(receiver: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table | list[tuple[int, int]]]:
    """Yield the pairs of sources that have a document with the same id and tokens, and the hashes to look for.

    Those are the tokens of every earlier document, and the id of each that has no such match.
    """
    if not len(rows := _all_distinct(tables)):
        return
    old, new = (rows.filter(test(rows["split"], 0)) for test in (pc.not_equal, pc.equal))
    sources, is_matched = old["source"].to_numpy(), np.zeros(len(old), bool)
    for source, own in grouped(new["source"].to_numpy()):
        matches = np.isin(old["both"].to_numpy(), new["both"].to_numpy()[own])
        yield [(origin, source) for origin in np.unique(sources[matches]).tolist()]
        is_matched |= matches
    origins = np.where(as_mask(old["is_universal"]), _ANY, sources).astype(np.int32)
    by_tokens = pa.table({"hash": old["tokens"], "origin": np.full(len(old), _ANY, np.int32), "split": old["split"]})
    by_id = pa.table({"hash": old["id"], "origin": origins, "split": old["split"]})
    yield _distinct(joined([by_tokens, by_id.filter(~is_matched)]))


def _all_pairs(lists: Iterable[list[tuple[int, int]]]) -> list[tuple[int, int]]:
    return sorted({pair for pairs in lists for pair in pairs})


def _found(rows: pa.Table, wanted: pa.Table, related: _Related) -> pa.Table:
    """Return the block and row of each present hash that is wanted, with the earlier document's split."""
    hashes, origins, splits = (wanted[name].to_numpy() for name in ("hash", "origin", "split"))
    found = np.zeros(len(rows), np.uint8)
    for source, own in grouped(rows["source"].to_numpy()):
        counts = np.isin(origins, [_ANY, *(old for old, new in related.pairs if new == source)])
        for split in (TRAINED, HELD_OUT):
            found[own[np.isin(rows["hash"].to_numpy()[own], hashes[counts & (splits == split)])]] |= split
    return rows.select(["block", "row"]).append_column("split", pa.array(found)).filter(found > 0)
