"""The model of manifest.json, which says what a finished output holds. Readers ignore keys that they don't know."""

import re
from collections import Counter
from functools import cached_property
from typing import Annotated, Any

import orjson
from pydantic import AfterValidator, AliasPath, BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from beam_tok.block import DUPLICATE, LEFT_OUT, NEAR_DUPLICATE, means_no_document
from beam_tok.errors import RunError, counted
from beam_tok.output.folder import MANIFEST, PLAN, Folder

FORMAT_VERSION = 2  # the newest version that this release can read


def format_version(has_loss_mask: bool) -> int:
    """Return the version to write. It is 2 only with a loss mask, which a reader of version 1 would ignore."""
    return 2 if has_loss_mask else 1


def _inside_the_output(path: str) -> str:
    if any(part in ("", ".", "..") for part in re.split(r"[/\\]", path)) or ":" in path:
        raise ValueError("the path leads out of the folder")
    return path


InnerPath = Annotated[str, AfterValidator(_inside_the_output)]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)


class StoredFile(Stored):
    path: InnerPath
    bytes: int
    digest: str  # SHA-256 of the file, in hex

    @property
    def unit(self) -> tuple[str, str]:
        """The source and the unit's number in the file's name. For regrouped documents, the group and the bucket."""
        source, _, number = self.path.partition("/")[2].rpartition("-")[0].rpartition("-")
        return source, number


class Shard(StoredFile):
    split: str
    rows: int
    tokens: int
    padding: int
    documents: int
    sources: list[str]
    tokens_with_loss: int | None = None  # None, here and in the totals, if the output has no mask


class Fit(Stored):
    """How well a trained tokenizer fits a source's text that it did not train on."""

    trained_bytes: int
    held_out_bytes: int
    bytes_per_token: float | None
    unknown_rate: float | None
    byte_fallback_rate: float | None


class TokenizerInfo(Stored):
    name: str
    file: InnerPath  # in the output's tokenizer folder
    sha256: str
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    bos_token: str | None = None  # the first release stored only the ids
    eos_token: str | None = None
    pad_token: str | None = None
    added_tokens: dict[int, str] = Field(default_factory=dict)  # tokens that only the file's settings declare
    listed_tokens: list[dict[str, Any]] = Field(default_factory=list)  # what a .model's settings add to it
    space_after_tokens: bool = True  # whether a .model's prefix space also goes before text that follows a token
    fim_markers: list[tuple[int, int, int]] = Field(default_factory=list)  # each: prefix, suffix and middle
    # False in outputs of the first release, which didn't count unknown tokens and skipped characters.
    counts_losses: bool = False
    unk_id: int | None = None
    skips_characters: bool = False
    special_tokens: str
    engine: str
    versions: dict[str, str]  # of the reference library and the engine
    training: dict[str, Fit] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)

    @property
    def encoding(self) -> tuple[str, str]:
        """What decides a plain text's ids, apart from BOS and EOS."""
        return self.sha256, self.special_tokens

    @property
    def roles(self) -> str:
        """The BOS, EOS and pad tokens, as one line to print."""
        roles = {
            "BOS": (self.bos_id, self.bos_token),
            "EOS": (self.eos_id, self.eos_token),
            "pad": (self.pad_id, self.pad_token),
        }
        return ", ".join(
            f"{role} {'none' if number is None else number}" + (f" {orjson.dumps(text).decode()}" if text else "")
            for role, (number, text) in roles.items()
        )


class SplitTotals(Stored):
    documents_written: int = 0
    tokens: int = 0
    padding: int = 0
    sequences: int = 0  # rows
    tokens_with_loss: int | None = None


class SourceTotals(Stored):
    files: int = 0
    bytes_read: int = 0  # of text
    documents_read: int = 0  # read + repeated = written + the sum of `dropped`
    documents_repeated: int = 0
    documents_written: int = 0
    dropped: dict[str, int] = Field(default_factory=dict)  # documents, by reason
    omitted: dict[str, int] = Field(default_factory=dict)  # by chat.omit, from the records read
    reasoning_trimmed: int = 0  # earlier answers that the chat template printed without their reasoning
    documents_changed: int = 0  # by any step
    documents_truncated: int = 0  # by max_tokens
    documents_split: int = 0  # into windows; each window past the first is in `documents_repeated`
    documents_cut: int = 0  # into more than one piece, by packing
    masked_documents_cut: int = 0  # by packing or its tail, of those with an id that has no loss
    bytes_written: int = 0  # of text
    tokens: int = 0  # written, with BOS and EOS, without padding
    tokens_with_loss: int | None = None
    tokens_dropped: int = 0  # by max_tokens, by `tail: drop`, and with documents that had no loss
    tokens_unknown: int = 0
    characters_skipped: int = 0  # by a tokenizer with no unknown token
    lengths: dict[int, int] = Field(default_factory=dict)  # n: documents of n to 2n - 1 tokens, for powers of two

    @property
    def losses(self) -> str:
        """What the tokenizer lost, as one line to print. It is empty if nothing was lost."""
        lost = {"unknown token": self.tokens_unknown, "skipped character": self.characters_skipped}
        return ", ".join(counted(number, noun) for noun, number in lost.items() if number)


class StepReport(Stored):
    name: str  # a step's second use in a source is "NAME 2"
    documents_in: int
    documents_out: int
    dropped: dict[str, int]
    documents_changed: int = 0
    counts: dict[str, int] = Field(default_factory=dict)  # the step's own, such as the addresses that it masked


class Carried(Stored):
    """The saved documents that a run on stored tokens took over from their output."""

    documents: int
    settings: dict[str, Any]  # the `chat`, `prompt` and `completion` of the source that first saved them


class SourceReport(SourceTotals):
    steps: list[StepReport] = Field(default_factory=list)  # in order; empty in outputs of the first release
    unknown_rate: float | None = None  # a skipped character counts as an unknown token; None if nothing was counted
    masks_loss: bool = False
    has_windows: bool = False  # whether this run, or one that made its input, split documents into windows
    carried: Carried | None = None
    tokens_wanted: int | None = None  # these three describe the source's part in a mix
    tokens_reached: int | None = None
    epochs: float | None = None

    @property
    def all_steps(self) -> list[StepReport]:
        """`steps`, completed for outputs of earlier releases, whose dedup counted its drops but was not listed."""
        uncounted = Counter(self.dropped) - self._dropped_by_steps
        copies = {reason: uncounted[reason] for reason in (DUPLICATE, NEAR_DUPLICATE) if reason in uncounted}
        if not copies:
            return self.steps
        came = self.steps[-1].documents_out if self.steps else self.documents_read
        went = came - sum(copies.values())
        dedup = StepReport(name="dedup", documents_in=came, documents_out=went, dropped=copies)
        return [*self.steps, dedup]

    @property
    def _dropped_by_steps(self) -> Counter[str]:
        return sum((Counter(step.dropped) for step in self.steps), Counter[str]())

    @property
    def without_document(self) -> Counter[str]:
        """The records that count as read and as dropped but held no document, by reason."""
        alike = Counter({reason: n for reason, n in self.dropped.items() if means_no_document(reason)})
        return alike - self._dropped_by_steps  # a user's step may give a reason that looks like the reader's


class Totals(SourceTotals, SplitTotals):
    unknown_rate: float | None = None


class LanguageTotals(Stored):
    """The figures for one language, over all sources. What is written includes repeats."""

    documents_read: int = 0  # without those that were dropped before they had a language
    documents_written: int = 0
    dropped: dict[str, int] = Field(default_factory=dict)
    bytes_written: int = 0
    tokens: int = 0
    tokens_unknown: int = 0
    bytes_per_token: float | None = None

    @property
    def documents_dropped(self) -> int:
        """The documents that were dropped for a fault, and not merely left out by sampling or the mix."""
        return sum(number for reason, number in self.dropped.items() if reason not in LEFT_OUT)

    @property
    def faults(self) -> list[str]:
        """Each reason for those drops with its number, the most frequent first."""
        return [f"{n:,} {reason}" for reason, n in Counter(self.dropped).most_common() if reason not in LEFT_OUT]


class Copies(Stored):
    """What dedup found. A group is a kept document and those that were dropped for it."""

    by_source: dict[str, dict[str, int]]  # dropped copies, by their source and then by that of the kept document
    groups: dict[int, int]  # n: groups of n to 2n - 1 documents, for powers of two
    largest_group: int


class MixedValue(Stored):
    """The train tokens that have one value of the column `mix.by`, over all sources."""

    tokens_available: int  # in one epoch
    tokens_wanted: int
    tokens_reached: int  # before `tail: drop`
    epochs: float


class MixByColumn(Stored):
    by: str
    values: dict[str, MixedValue]


class Reference(Stored):
    """A source that dedup compared with. None of its documents is in the output, or in any other count."""

    documents_read: int
    documents_compared: int
    bad_records: int


class Packing(Stored):
    strategy: str
    seq_len: PositiveInt
    tail: str

    def __str__(self) -> str:
        if self.strategy == "none":
            return "none, one document per row"
        short_rows = {"pad": "padded", "keep": "not padded", "drop": "dropped"}.get(self.tail, self.tail)
        return f"{self.strategy}, {self.seq_len:,} tokens per row, short rows {short_rows}"


class Manifest(Stored):
    """The record of a finished run."""

    format_version: int
    beam_tok_version: str
    config: dict[str, Any]  # every setting, without storage options or secrets
    tokenizer: TokenizerInfo | None  # None with `save_documents: only`
    totals: Totals
    sources: dict[str, SourceReport]
    splits: dict[str, SplitTotals]
    languages: dict[str, LanguageTotals] = Field(default_factory=dict)  # of the documents that have one
    copies: Copies | None = None  # None without dedup
    against: dict[str, Reference] = Field(default_factory=dict)
    mix: MixByColumn | None = None  # None without `mix.by`
    inherits_cut_documents: bool = False  # it was made from an output whose tails were dropped
    has_labels: bool = False  # beside the loss mask; earlier releases stored only the mask
    shards: list[Shard]
    files: list[StoredFile] = Field(default_factory=list)  # saved documents, dropped ones and bad records
    tokenizer_files: list[StoredFile] = Field(default_factory=list)  # the first release listed none

    @cached_property
    def pack(self) -> Packing:
        return Packing.model_validate(self.config.get("pack"))

    @property
    def saved_by(self) -> list[dict[str, Any]]:
        """Each source's settings, with those that say what its saved documents hold."""
        carried = {name: source.carried.settings for name, source in self.sources.items() if source.carried}
        return [each | carried.get(each["name"], {}) for each in self.config.get("sources", ())]

    @property
    def has_loss_mask(self) -> bool:
        return self.format_version >= format_version(has_loss_mask=True)

    @property
    def references_note(self) -> str:
        """A sentence on the sources that dedup only compared with. It is empty if there are none."""
        sizes = {name: counted(own.documents_compared, "document") for name, own in self.against.items()}
        names = ", ".join(f"{name} ({size})" for name, size in sizes.items())
        return names and f"Dedup also compared with sources that are not in this output: {names}."

    @property
    def may_hold_cut_documents(self) -> bool:
        """Whether `tail: drop` may have taken a document's end, and so its EOS."""
        return self.inherits_cut_documents or self.pack.tail == "drop"


class _Settings(Stored):
    """The part of the stored config that every reader needs."""

    pack: Packing = Field(validation_alias=AliasPath("config", "pack"))


def read_manifest(folder: Folder) -> Manifest:
    """Read and check an output's manifest. A missing, damaged or too new one raises a `RunError`."""
    content = folder.read_if_present(MANIFEST)
    if content is None:
        if folder.exists(PLAN):
            raise RunError(f"{folder.url} has no {MANIFEST}: its run is not finished. Run the same command to resume.")
        raise RunError(f"{folder.url} has no {MANIFEST}. Give the folder that `beam-tok run` wrote.")
    try:
        stored = orjson.loads(content)
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise RunError(
                f"{folder.url} has format_version {version}, and this beam-tok reads up to {FORMAT_VERSION}. "
                "Upgrade beam-tok."
            )
        manifest = Manifest.model_validate(stored)
        _Settings.model_validate(stored)
        return manifest
    except (orjson.JSONDecodeError, ValidationError) as error:
        first = error.errors()[0] if isinstance(error, ValidationError) else None
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first else error
        raise damaged_manifest(folder, problem) from None


def damaged_manifest(folder: Folder, problem: object) -> RunError:
    return RunError(f"{folder.url_of(MANIFEST)} is damaged ({problem}). Run the job again to repair it.")
