"""The whole config, and the settings for the corpus as a whole."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from beam_tok.config.cleaning import FilterConfig, NormalizeConfig
from beam_tok.config.declarations import IS_PATH, Affects, Compared
from beam_tok.config.dedup import Dedup, DedupConfig
from beam_tok.config.source import BlockSize, Epochs, SourceConfig, StorageOptions, with_names
from beam_tok.config.tokenizer import TokenizerConfig
from beam_tok.config.values import (
    AnyCase,
    Count,
    Length,
    NotNegative,
    Section,
    Share,
    Size,
    Steps,
    Text,
    Texts,
    Whole,
    check_keys,
)
from beam_tok.errors import ConfigError
from beam_tok.storage import protocol_of

_SWITCH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


class MixConfig(Section):
    tokens: Count | None = None
    """The number of tokens in the train split. Unset, it is the largest mix that repeats nothing."""
    max_epochs: Epochs = 1.0
    """How many times a source may be read to fill its share.

    It also applies to each value of `by`. It may be a fraction, such as 2.5. If it is too low, the run stops.
    """
    by: Text | None = None
    """A column to balance the mix by, such as `language`.

    It may be a field of the records or a column that a step adds. If the sources have weights, `by` divides each
    source's share. Without `weights`, there may be up to 10,000 values.
    """
    alpha: Annotated[NotNegative, Field(le=10)] | None = None
    """Gives each value of `by` a share in proportion to its token count raised to this power.

    1 keeps the proportions, and 0 makes all shares equal.
    """
    weights: Annotated[dict[Text, NotNegative], Field(max_length=2500)] = Field(default_factory=dict)
    """A weight for each value of `by`, up to 2,500. Use it instead of `alpha`.

    Other values are left out, unless the key "*" gives them one weight together.
    """
    after: Annotated[Texts, Field(max_length=100), IS_PATH] = ()
    """Up to 100 finished outputs whose training documents this mix leaves out."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.alpha is not None and self.weights:
            raise ValueError("it has both alpha and weights; keep one")
        if (self.alpha is not None or self.weights) and not self.by:
            raise ValueError("alpha and weights need by, the column to mix by, such as by: language or by: source")
        if self.weights and not any(self.weights.values()):
            raise ValueError("all its weights are 0; raise one")
        check_keys(self.weights, self.by or "")
        return self


class ValidationConfig(Section):
    fraction: Annotated[Share, Field(lt=1)] | None = None
    """The share of the documents to hold out."""
    tokens: Count | None = None
    """The number of tokens to hold out. Use it instead of `fraction`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fraction and self.tokens:
            raise ValueError("it has both fraction and tokens; keep one")
        return self


class PackConfig(Section):
    strategy: Annotated[Literal["concat", "best_fit", "tight", "none"], AnyCase] = "concat"
    """How documents fill rows: `concat`, `best_fit`, `tight` or `none`. Conversations and pairs default to `best_fit`.
    """
    seq_len: Annotated[Length, Field(le=2**24)] = 2048
    """The number of tokens in a row, up to 16,777,216."""
    tail: Annotated[Literal["pad", "keep", "drop"], AnyCase] = "pad"
    """What happens to a row that isn't full: `pad`, `keep` or `drop`.

    `drop` works only with the strategy `concat`.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tail == "drop" and self.strategy != "concat":
            raise ValueError(f"tail: drop works with strategy: concat only; with {self.strategy}, use pad or keep")
        return self

    @property
    def pads(self) -> bool:
        return self.tail == "pad" and self.strategy != "none"


class Config(Section):
    output: Annotated[Text | None, Affects.NOTHING, IS_PATH] = None
    """The folder or URL to write to.

    `plan` and `preview` don't need it.
    """
    cache: Annotated[Text | None, Affects.NOTHING, IS_PATH] = None
    """A folder or URL that keeps curated text and token ids for later runs."""
    seed: Annotated[
        Whole,
        Field(ge=0, le=2**63 - 1),
        Affects.CURATION | Affects.TOKENS | Affects.LAYOUT,
        Compared.BY_RESULT_IN_CACHE,
    ] = 0
    """The seed for sampling, `repeat`, the validation split, the mix and the shuffle."""
    block_size: Annotated[BlockSize | None, Affects.READING | Affects.LAYOUT, Compared.BY_RESULT_IN_CACHE] = None
    """The amount of text in a shard, up to 16 GB. Unset, it is 4 to 256 MB, depending on the input's size."""
    sources: Annotated[tuple[SourceConfig, ...], Affects.READING, Compared.BY_RESULT] = ()
    """The inputs. Each is a path or a source's settings."""
    on_bad_record: Annotated[Literal["fail", "skip"], AnyCase, Affects.READING] = "fail"
    """With `fail`, an unreadable record stops the run. With `skip`, it is counted and listed."""
    max_bad_share: Annotated[Share | None, Affects.NOTHING] = None
    """The share of a source's records that may be skipped. Unset, it is 10% or five records, whichever is more.

    Records that hold no document, such as a crawl's requests, don't count.
    """
    max_record_size: Annotated[Size, Field(le=2 * 10**9), Affects.READING] = 256 * 10**6
    """The largest record to read, up to 2 GB. A larger one counts as a bad record."""
    normalize: Annotated[NormalizeConfig, Affects.CURATION, Compared.BY_RESULT] = Field(default_factory=NormalizeConfig)
    """Changes to the characters and whitespace of each text. Nothing is changed by default."""
    filter: Annotated[FilterConfig, Affects.CURATION, Compared.BY_RESULT] = Field(default_factory=FilterConfig)
    """Filters that drop documents by their length, language or fields."""
    curate: Annotated[Steps, Affects.CURATION, Compared.BY_RESULT] = ()
    """The steps to run, in order, after `normalize` and `filter`.

    Each is a name, or a name with settings. A dotted path, such as `my_steps.Clean`, names a step of your own.
    """
    dedup: Annotated[Dedup, Affects.CURATION, Compared.BY_RESULT] = "none"
    """Drops duplicates across all sources, after `curate`: `none`, `exact`, `near`, or the settings of the `dedup`
    step.
    """
    save_documents: Annotated[Literal[False, True, "only"], AnyCase, Affects.LAYOUT] = False
    """`true` also writes the curated documents to `documents/` in the output. `only` does so without tokenizing."""
    save_dropped: Annotated[bool, Affects.CURATION] = False
    """Writes the dropped documents, with their reasons, to `dropped/` in the output."""
    tokenizer: Annotated[TokenizerConfig, Affects.TOKENS | Affects.LAYOUT] = Field(default_factory=TokenizerConfig)
    """The tokenizer: its name or path, or its settings."""
    mix: Annotated[MixConfig | None, Affects.LAYOUT] = None
    """How many tokens to train on, and how to divide them."""
    validation: Annotated[ValidationConfig, Affects.LAYOUT] = Field(default_factory=ValidationConfig)
    """How much of the corpus to hold out for validation."""
    shuffle: Annotated[bool, Affects.LAYOUT] = False
    """Shuffles the documents across all shards."""
    pack: Annotated[PackConfig, Affects.LAYOUT] = Field(default_factory=PackConfig)
    """How the tokenized documents are packed into rows."""
    storage_options: Annotated[StorageOptions, Affects.NOTHING] = Field(default_factory=dict, repr=False)
    """Options for fsspec, by protocol, such as `{s3: {anon: true}}`."""

    @field_validator("sources", mode="before")
    @classmethod
    def _with_names(cls, given: Any) -> Any:
        return with_names(given)

    @field_validator("save_documents", mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return _SWITCH.get(given.lower(), given) if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [source.name.casefold() for source in self.sources]
        if len(set(names)) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise ValueError(f'two sources are named "{repeated}"; give each a name of its own')
        unweighted = [source.name for source in self.sources if not source.weight and source.to_split != "validation"]
        if unweighted and any(source.weight for source in self.sources):
            raise ValueError(f'source "{unweighted[0]}" has no weight, though others do; give it one')
        return self

    def check_output(self) -> None:
        """Raise an error unless there is an output that a run can write to. `plan` and `preview` need none."""
        if not self.output:
            raise ConfigError("No output is given. Add --output DIR, or output in the config.")
        for name, url in (("output", self.output), ("cache", self.cache or "")):
            if protocol_of(url) in ("https", "hf"):
                raise ConfigError(f"The {name} must be a folder or an object store, such as s3:// or gs://.")

    def source(self, name: str) -> SourceConfig:
        """Return the source or the reference that has this name."""
        found = next((source for source in self.sources if source.name == name), None)
        return found or next(source for source in self.references if source.name == name)

    @property
    def references(self) -> tuple[SourceConfig, ...]:
        """The sources that a dedup names in `against`. They are read and compared with, and never written."""
        entries = (entry for steps in self._step_lists() for entry in steps)
        in_steps = [DedupConfig(against=given) for entry in entries if (given := _against(entry))]
        sections = [*in_steps, *filter(None, [self.deduplication])]
        return tuple({source.name: source for section in sections for source in section.against}.values())

    def _step_lists(self) -> list[Steps]:
        """Return the shared `curate`, if a source uses it, and the sources' own."""
        own = [source.curate for source in self.sources if source.curate is not None]
        return [self.curate, *own] if len(own) < len(self.sources) else own

    @property
    def all_sources(self) -> tuple[SourceConfig, ...]:
        return (*self.sources, *self.references)

    def is_reference(self, name: str) -> bool:
        return all(source.name != name for source in self.sources)

    def with_references(self, references: Mapping[str, SourceConfig]) -> Self:
        """Return the config with each reference replaced by the one of its name, wherever that is given."""

        def replaced(given: Any) -> tuple[SourceConfig, ...]:
            return tuple(references.get(source.name, source) for source in DedupConfig(against=given).against)

        def in_entry(entry: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
            dumps = [each.model_dump(mode="json", exclude_unset=True) for each in replaced(_against(entry) or ())]
            return {name: {**settings, "against": dumps} for name, settings in entry.items()} if dumps else entry

        def in_steps(holder: Any) -> Any:
            return holder.model_copy(update={"curate": tuple(map(in_entry, holder.curate))} if holder.curate else {})

        if not references:
            return self
        update: dict[str, Any] = {"sources": tuple(map(in_steps, self.sources))}
        if isinstance(self.dedup, DedupConfig):
            update["dedup"] = self.dedup.model_copy(update={"against": replaced(self.dedup.against)})
        changed: Self = in_steps(self).model_copy(update=update)
        return changed

    def filter_for(self, source: SourceConfig) -> FilterConfig:
        """Return the top-level filter, overridden by the keys that this source's own filter sets."""
        own = source.filter or FilterConfig()
        return self.filter.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})

    def normalize_for(self, source: SourceConfig) -> NormalizeConfig:
        return self.normalize if source.normalize is None else source.normalize

    def curate_for(self, source: SourceConfig) -> Steps:
        return self.curate if source.curate is None else source.curate

    @property
    def curates(self) -> bool:
        return any(map(self.curate_for, self.sources))

    @property
    def tokenizes(self) -> bool:
        return self.save_documents != "only"

    @property
    def mixes(self) -> bool:
        return self.tokenizes and (self.mix is not None or any(source.weight for source in self.sources))

    @property
    def mixes_by(self) -> str | None:
        return self.mix.by if self.mix and self.tokenizes else None

    @property
    def mixes_after(self) -> tuple[str, ...]:
        return self.mix.after if self.mix and self.tokenizes else ()

    @property
    def deduplication(self) -> DedupConfig | None:
        """`dedup` as a section with its threshold filled in, or None if it is off."""
        settings = DedupConfig(method=self.dedup) if isinstance(self.dedup, str) else self.dedup
        if settings.method == "near":
            return settings.model_copy(update={"threshold": settings.similarity})
        return None if settings.method == "none" else settings


def _against(entry: Mapping[str, Mapping[str, Any]]) -> Any:
    """Return what an entry of `curate` has under `against`, if it is a dedup."""
    return next((settings.get("against") for name, settings in entry.items() if name.lower() == "dedup"), None)
