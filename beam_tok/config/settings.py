"""The whole config, and the settings for the corpus as a whole. docs/config.md says what each one does."""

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
    max_epochs: Epochs = 1.0
    by: Text | None = None
    alpha: Annotated[NotNegative, Field(le=10)] | None = None
    weights: Annotated[dict[Text, NotNegative], Field(max_length=2500)] = Field(default_factory=dict)
    after: Annotated[Texts, Field(max_length=100), IS_PATH] = ()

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
    tokens: Count | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fraction and self.tokens:
            raise ValueError("it has both fraction and tokens; keep one")
        return self


class PackConfig(Section):
    strategy: Annotated[Literal["concat", "best_fit", "tight", "none"], AnyCase] = "concat"
    seq_len: Annotated[Length, Field(le=2**24)] = 2048
    tail: Annotated[Literal["pad", "keep", "drop"], AnyCase] = "pad"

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
    cache: Annotated[Text | None, Affects.NOTHING, IS_PATH] = None
    seed: Annotated[
        Whole,
        Field(ge=0, le=2**63 - 1),
        Affects.CURATION | Affects.TOKENS | Affects.LAYOUT,
        Compared.BY_RESULT_IN_CACHE,
    ] = 0
    block_size: Annotated[BlockSize | None, Affects.READING | Affects.LAYOUT, Compared.BY_RESULT_IN_CACHE] = None
    sources: Annotated[tuple[SourceConfig, ...], Affects.READING, Compared.BY_RESULT] = ()
    on_bad_record: Annotated[Literal["fail", "skip"], AnyCase, Affects.READING] = "fail"
    max_bad_share: Annotated[Share | None, Affects.NOTHING] = None
    max_record_size: Annotated[Size, Field(le=2 * 10**9), Affects.READING] = 256 * 10**6
    normalize: Annotated[NormalizeConfig, Affects.CURATION, Compared.BY_RESULT] = Field(default_factory=NormalizeConfig)
    filter: Annotated[FilterConfig, Affects.CURATION, Compared.BY_RESULT] = Field(default_factory=FilterConfig)
    curate: Annotated[Steps, Affects.CURATION, Compared.BY_RESULT] = ()
    dedup: Annotated[Dedup, Affects.CURATION, Compared.BY_RESULT] = "none"
    save_documents: Annotated[Literal[False, True, "only"], AnyCase, Affects.LAYOUT] = False
    save_dropped: Annotated[bool, Affects.CURATION] = False
    tokenizer: Annotated[TokenizerConfig, Affects.TOKENS | Affects.LAYOUT] = Field(default_factory=TokenizerConfig)
    mix: Annotated[MixConfig | None, Affects.LAYOUT] = None
    validation: Annotated[ValidationConfig, Affects.LAYOUT] = Field(default_factory=ValidationConfig)
    shuffle: Annotated[bool, Affects.LAYOUT] = False
    pack: Annotated[PackConfig, Affects.LAYOUT] = Field(default_factory=PackConfig)
    storage_options: Annotated[StorageOptions, Affects.NOTHING] = Field(default_factory=dict, repr=False)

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
