"""The base class of corpus steps, which judge each document by the others, and what such a step sees of its run."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from pydantic import BaseModel

from beam_tok.arrays import Ints, to_ipc
from beam_tok.block import ROW, Block, BlockKey, Counts, Tokens
from beam_tok.config import Config
from beam_tok.corpus.exchange import spread
from beam_tok.corpus.operations import Map, Reduce, Shuffle, run_in_memory
from beam_tok.curation.step import Outcome, Step
from beam_tok.errors import RunError
from beam_tok.output.manifest import Fit, Manifest, TokenizerInfo
from beam_tok.output.reader import Output
from beam_tok.storage.store import Store

M = TypeVar("M", bound=BaseModel)

_SAVED, _VERDICTS, _COMPLETE = "saved/", "verdicts/", "complete"


class EachSketch(NamedTuple):
    """Calls `function(block, sketch)` for every block, with the block's number. It starts a pass over the corpus.

    It comes first among a step's operations, and may come again after a `Reduce`.
    """

    name: str
    function: Callable[[int, pa.Table], Iterable[Any]]


Operations = Sequence[EachSketch | Map | Shuffle | Reduce]


class Volume(NamedTuple):
    """An estimate of what reaches a step."""

    documents: int
    text_size: int
    ids_size: int  # bytes of stored ids, with the repeats of a mix
    items: int = 0  # by the step's `count_items`


class Scratch(NamedTuple):
    """An estimate of the bytes that a step needs beside the output."""

    sketches: int = 0
    shuffled: int = 0  # by its largest shuffle


class CorpusStep(Step):
    """A step in three parts: `sketch` each block, `decide` from all sketches, and `apply` the decision to each block.

    Its fields are its settings, and it declares `reads`, `adds`, `rewrites` and `libraries` as a document step does.
    Every part must give the same result whatever the order of the elements, and however the work is shared.
    """

    activity: ClassVar[str]  # what the progress line says while the step decides
    pass_name: ClassVar[str] = "sketch"  # starts the names of the runner's counters while it sketches
    shared_sketch: ClassVar[str | None] = None  # steps that give the same name here have the same sketch, made once
    stores_sketches: ClassVar[bool] = True  # so that a stopped run resumes, and a second pass reads no text
    allows_append: ClassVar[bool] = False  # whether later documents never change the verdict on earlier ones
    drops_copies: ClassVar[bool] = False  # whether `Outcome.details` holds the id of the document that was kept
    # What `preview` says after the step's title, since a sample can't show all that the step does in a run.
    sample_caveat: ClassVar[str] = "sees only the sample here. A run judges all documents, so its result may differ."

    @property
    def needs_pass(self) -> bool:
        """Whether it has anything to decide. Otherwise only `apply` is called."""
        return True

    @property
    def counts_tokens(self) -> bool:
        """Whether its decision needs each document's number of tokens."""
        return False

    @property
    def repeats(self) -> bool:
        """Whether it may have a document written more than once."""
        return False

    def sketch(self, block: Block, corpus: "Corpus") -> pa.Table:
        """Return the small values that the decision needs from a block, which may be empty."""
        raise NotImplementedError

    def decide(self, corpus: "Corpus") -> Operations:
        """Return the operations that lead from the sketches to stored verdicts, or to a decision for the whole."""
        raise NotImplementedError

    def apply(self, block: Block, corpus: "Corpus") -> Outcome:
        """Return the drops, new texts and new columns for a block with one or more documents."""
        return Outcome()

    def compile_kernels(self) -> None:
        """Compile the step's kernels, if `libraries` names numba, so that the workers don't each have to."""

    def is_decided(self, corpus: "Corpus") -> bool:
        return corpus.is_complete()

    def count_items(self, block: Block) -> int:
        """If its scratch space follows something other than documents or bytes, such as lines, count a block's."""
        return 0

    def scratch(self, volume: Volume) -> Scratch:
        """Estimate the step's scratch space, for `beam-tok plan`."""
        return Scratch()

    def report(self, manifest: Manifest, counts: Counts, corpus: "Corpus") -> Manifest:
        """Return the manifest with what the step has to add to it."""
        return manifest


class SourceFacts(Protocol):
    @property
    def size(self) -> int: ...
    @property
    def text_share(self) -> float: ...
    @property
    def block_size(self) -> int: ...
    @property
    def holds_windows(self) -> bool: ...
    @property
    def bytes_per_token(self) -> float | None: ...


class PlanFacts(Protocol):
    """What corpus steps use of the plan. `pipeline/plan/model.py` describes each."""

    @property
    def config(self) -> Config: ...
    @property
    def sources(self) -> Mapping[str, SourceFacts]: ...
    @property
    def is_users_pipeline(self) -> bool: ...
    @property
    def has_short_records(self) -> bool: ...
    def full_block_size(self, name: str) -> int: ...
    def masks_loss(self, name: str) -> bool: ...
    def number_of(self, key: BlockKey) -> int: ...
    def key_of(self, number: int) -> BlockKey: ...
    def origin_of(self, key: BlockKey) -> int: ...


class Tokenizing(Protocol):
    """What the steps that need the tokenizer ask of the worker."""

    def measure(self, block: Block) -> tuple[Ints, Ints, Ints]:
        """Return each document's bytes of text, its tokens if any step counts them, and the bytes of its columns."""

    @property
    def tokenizer(self) -> TokenizerInfo: ...

    @property
    def earlier_outputs(self) -> list[Output]:
        """The outputs that `mix.after` names."""

    def encode_like(self, output: Output, block: Block) -> tuple[Tokens, TokenizerInfo]:
        """Return each document's whole ids under an earlier output's tokenizer, and which BOS and EOS they have."""

    def has_trained_tokenizer(self) -> bool: ...

    def store_trained_tokenizer(self, model: bytes, fits: dict[str, Fit], warnings: list[str]) -> None: ...


@dataclass(frozen=True, eq=False)
class Corpus:
    """One step's view of the run. Blocks have numbers, which rise in the order of the corpus, with gaps."""

    plan: PlanFacts
    blocks: int  # an estimate; so many receivers each get about the rows of one block of the full size
    sketches: Store
    scratch: Store  # for tables that one operation leaves to a later one; it is removed when the run is done
    results: Store  # verdicts and decisions; they stay, since repairing and verifying the output need them
    of: Callable[[str], "Corpus"]  # gives an earlier step's view, by its name, to load its decision
    tokenizing: Tokenizing | None = None
    _loaded: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def config(self) -> Config:
        return self.plan.config

    def sketch(self, block: int) -> pa.Table:
        return self.sketches.require(self.plan.key_of(block).name).table

    def save(self, name: str, value: BaseModel) -> None:
        """Store a small decision, for later passes and for `apply`."""
        self.results.write(f"{_SAVED}{name}", facts=value.model_dump(mode="json"))

    def load(self, name: str, kind: type[M]) -> M:
        """Return a decision that an earlier pass saved. Each worker reads it once."""
        if name not in self._loaded:
            self._loaded[name] = kind.model_validate(self.results.require(f"{_SAVED}{name}").facts)
        loaded: M = self._loaded[name]
        return loaded

    def store_verdicts(self, then: Callable[[pa.Table], Iterable[Any]] | None = None) -> Shuffle:
        """Return the operation that takes tables with a column `block`, and stores their rows for `verdict`.

        Rows are sorted by their columns from left to right. `then` may yield more from each receiver's rows.
        """

        def store(receiver: int, tables: Iterable[pa.Table]) -> Iterable[Any]:
            rows = joined(tables)
            rows = rows.sort_by([(name, "ascending") for name in rows.column_names]) if len(rows) else rows
            self.results.write_table(f"{_VERDICTS}{receiver}", rows)
            return then(rows) if then and len(rows) else ()

        return Shuffle("StoreVerdicts", "block", self.blocks, store)

    @functools.cached_property
    def _verdicts_of(self) -> Callable[[int], pa.Table]:
        return functools.lru_cache(4)(lambda receiver: self.results.require(f"{_VERDICTS}{receiver}").table)

    def verdict(self, key: BlockKey) -> pa.Table | None:
        """Return the rows that were stored for a block, or None if there are none. A lost file is an error."""
        number = self.plan.number_of(key)
        rows = self._verdicts_of(int(spread(np.array([number]), self.blocks)[0]))
        own = rows.filter(pc.equal(rows["block"], number)) if len(rows) else rows
        return own.drop_columns(["block"]).combine_chunks() if len(own) else None

    def mark_complete(self) -> None:
        """Record that the step has decided, with what `is_complete` and `digest` need."""
        names = sorted(set(self.results.names()) - {_COMPLETE})
        saved = [self.results.require(name).facts for name in names if name.startswith(_SAVED)]
        digest = xxhash.xxh3_128_hexdigest(orjson.dumps(saved, option=orjson.OPT_SORT_KEYS))
        self.results.write(_COMPLETE, facts={"entries": len(names), "saved": len(saved), "digest": digest})

    def is_complete(self) -> bool:
        """Tell whether the step has decided, and nothing that it stored is known to be damaged."""
        mark = self.results.read(_COMPLETE)
        return mark is not None and self.results.count_sound() == mark.facts["entries"] + 1

    @functools.cached_property
    def _mark(self) -> Any:
        return self.results.require(_COMPLETE).facts

    def digest(self, key: BlockKey) -> str:
        """Return a digest of all that `apply` can use for a block. The cache keys of later steps include it."""
        verdict = self.verdict(key) if self._mark["entries"] > self._mark["saved"] else None
        return xxhash.xxh3_64_hexdigest(self._mark["digest"].encode() + (b"" if verdict is None else to_ipc(verdict)))


def joined(tables: Iterable[pa.Table]) -> pa.Table:
    """Join a receiver's tables. If it got none, the result has no rows and no columns."""
    return pa.concat_tables(list(tables) or [pa.table({})])


def by_document(block: Block, verdict: pa.Table) -> pa.Table:
    """Return one row for each of the block's documents, from a verdict with a column `row`. Others get nulls.

    `row` holds the documents' values in the block's column `ROW`.
    """
    at = pc.index_in(block.array(ROW), verdict["row"].cast(block.array(ROW).type))
    if len(at) - at.null_count != len(verdict):
        raise RunError(
            f"Block {block.key.name} lacks documents that an earlier pass saw in it. A step must give the same result "
            "each time; correct yours, and start over with --overwrite."
        )
    return verdict.take(at).combine_chunks()


def decide_in_memory(step: CorpusStep, corpus: Corpus, blocks: Iterable[Block]) -> None:
    """Sketch and decide in this process, without Beam, so that `apply` can be called. It is for small samples."""
    sketches = {corpus.plan.number_of(block.key): step.sketch(block, corpus) for block in blocks}
    for number, sketch in sketches.items():
        corpus.sketches.write_table(corpus.plan.key_of(number).name, sketch)
    for first, rest in split_into_passes(step.decide(corpus)):
        elements = (element for number, sketch in sketches.items() for element in first.function(number, sketch))
        run_in_memory([Map("Start", lambda element: [element]), *rest], elements, corpus.blocks)


def split_into_passes(operations: Operations) -> list[tuple[EachSketch, list[Map | Shuffle | Reduce]]]:
    passes: list[tuple[EachSketch, list[Map | Shuffle | Reduce]]] = []
    for operation in operations:
        if isinstance(operation, EachSketch):
            passes.append((operation, []))
        else:
            passes[-1][1].append(operation)
    return passes
