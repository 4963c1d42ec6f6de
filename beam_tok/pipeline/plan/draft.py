"""Making a plan from a config. Nothing is written here."""

import functools
import logging
from collections.abc import Iterable, Mapping

from beam_tok.block import File, Unit
from beam_tok.config import Config, SourceConfig
from beam_tok.config.credentials import Access, separate_access
from beam_tok.corpus.after import earlier_digests
from beam_tok.curation.dependencies import Watch
from beam_tok.errors import ConfigError
from beam_tok.output.folder import CACHE, Folder, digest_of
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.output.ownership import RunRecord
from beam_tok.pipeline.plan import stored_tokens
from beam_tok.pipeline.plan.changes import step_settings
from beam_tok.pipeline.plan.columns import (
    check_conditions,
    check_masks,
    check_parts,
    named_fields,
    optional_fields,
    plan_columns,
    step_fields,
    with_max_tokens,
    with_order_advice,
)
from beam_tok.pipeline.plan.crawl_urls import keeping_urls
from beam_tok.pipeline.plan.model import (
    Draft,
    Found,
    Plan,
    SourcePlan,
    cut_units,
    default_block_size,
    fitted_block_size,
    text_size,
)
from beam_tok.pipeline.plan.references import settle_references
from beam_tok.pipeline.plan.step_files import (
    StepFiles,
    block_size_for,
    filter_code,
    reading_versions,
    text_share,
    with_extractor,
)
from beam_tok.pipeline.steps import check_order, curation_steps, deciding_steps, has_repeat, list_steps, named_steps
from beam_tok.sources.conversations import reader_class, with_chat_field
from beam_tok.sources.fields import ABSENT, Column, lookup
from beam_tok.sources.hub.resolve import one_commit_each, partial_warning
from beam_tok.sources.hub.source import as_card_says
from beam_tok.sources.listing import list_files
from beam_tok.sources.reader import restart_warnings
from beam_tok.sources.sampling import sample_files
from beam_tok.sources.stored_tokens import stored_types
from beam_tok.storage import absolute
from beam_tok.tokens.added_tokens import with_tokens
from beam_tok.tokens.chat.files import Chat, find_chat
from beam_tok.tokens.documents import Encoders, check_before_training
from beam_tok.tokens.files import TokenizerFiles, fetch_tokenizer
from beam_tok.tokens.resolve import resolve_tokenizer

logger = logging.getLogger(__name__)

_SHORT_RECORD = 1000  # bytes
_SAMPLE_SIZE = 1_500_000
_MARGIN = 1.1  # sizes are overestimated, since a unit just over its block size would give a tiny second shard


@one_commit_each()
def draft_plan(
    config: Config, *, record_groups: int | None = None, needs_tokenizer: bool = True, has_gpus: bool | None = None
) -> Draft:
    """List and sample the input, load the tokenizer, prepare the steps, and return the plan that follows from them.

    `record_groups` is given for a user's own pipeline, which then feeds each source without a path, in that many units.
    `has_gpus` says whether the workers can get GPUs, if that is not up to this machine.
    """
    config, access, stored = settle_config(config, record_groups)
    check_order(config)
    code, earlier = filter_code(config), earlier_digests(config, access.storage)
    if named_steps(config.curate) and all(source.curate is not None for source in config.sources):
        logger.warning("Every source has a curate of its own, so the shared one has no effect.")
    all_outputs = [output for source in config.sources for output in stored.get(source.name, ())]
    if needs_tokenizer and config.tokenizes and not (all_outputs or config.tokenizer.path or config.tokenizer.train):
        raise ConfigError("No tokenizer is given. Add --tokenizer openai-community/gpt2, or set tokenizer.train.")
    found, seen, settled = {}, {}, {}
    for source in config.all_sources:
        name = source.name
        settled[name], found[name], seen[name] = _sample_source(source, config, access, stored.get(name))
    written = tuple(settled.pop(source.name) for source in config.sources)
    config = config.model_copy(update={"sources": written}).with_references(settled)
    tokenizer_files, tokenizer = _tokenizer(config, access, all_outputs) if config.tokenizes else (None, None)
    chat = None
    has_tokenizer = bool(tokenizer_files or config.tokenizer.train)  # a preview may have none
    if config.tokenizes and has_tokenizer and _renders_chat(config):
        chat = find_chat(config.tokenizer, tokenizer_files, tokenizer, access.storage)
        tokenizer_files = tokenizer_files and chat.saved_with(tokenizer_files)
    if has_tokenizer:
        _check_encoding(config, tokenizer_files, tokenizer, chat)

    sizes = {name: sum(text_size(file, each.expansion) for file in each.files) for name, each in found.items()}
    input_size = sum(sizes[source.name] for source in config.sources)
    columns = plan_columns(keeping_urls(config, found), seen)
    watch = watch_beside(config, access, (each.files for each in found.values()))
    step_files = StepFiles(config, access, watch, has_gpus=has_gpus)
    config = step_files.config
    units: list[Unit] = []
    sources = {}
    for source in config.all_sources:
        whole = max(input_size, sizes[source.name])  # a reference is no part of the input
        usual = block_size_for(source, default_block_size(whole))
        files = found[source.name].files  # without any, a user's pipeline feeds the source, and its size is unknown
        default_size = fitted_block_size(usual, sizes[source.name], whole, config) if files else usual
        block_size = source.block_size or config.block_size or default_size
        if files:
            own = cut_units(files, source, found[source.name].expansion, block_size)
        else:
            own = [Unit(source.name, number, (), 0) for number in range(record_groups or 0)]
        units += own
        parts = stored_tokens.parts_read(source, stored.get(source.name, []))
        facts, versions = step_files.dependencies_of(source), reading_versions(files, source)
        sources[source.name] = SourcePlan(
            units=len(own),
            size=sum(unit.size for unit in own),
            largest_unit=max((unit.size for unit in own), default=0),
            text_share=found[source.name].text_share,
            block_size=block_size,
            columns=columns[source.name],
            bytes_per_token=stored_tokens.bytes_per_token(source, stored[source.name])
            if source.name in stored
            else None,
            holds_mask=any(part.masks_loss for part in parts),
            holds_windows=any(part.has_windows for part in parts),
            depends_on={fact: value for own in facts.values() for fact, value in own.items()} | versions,
            step_keys={
                label: digest_of(repr([step_settings(step), code.get(step.title), facts[label]]).encode())[:32]
                for label, step in curation_steps(config, source).items()
            },
            reading_versions=versions,
            step_files=step_files.files_of(source),
        )
    plan = Plan(
        settings=config.model_dump(mode="json", exclude_unset=True),
        sources=sources,
        tokenizer=tokenizer,
        chat=chat,
        filter_code=code,
        earlier=earlier,
        is_users_pipeline=record_groups is not None,
        inherits_cut_documents=any(output.manifest.may_hold_cut_documents for output in all_outputs),
        has_short_records=any(each.record_size < _SHORT_RECORD for each in found.values()),
    )
    check_masks(plan)
    check_parts(plan)
    return Draft(plan, units, found, tokenizer_files, access, tuple(watch.seen), step_files.contents)


def settle_config(
    config: Config, record_groups: int | None = None
) -> tuple[Config, Access, dict[str, stored_tokens.Outputs]]:
    """Return the config with its paths and sources spelled out, its secrets, and the outputs whose tokens it reads."""
    config = _with_sources(with_max_tokens(config), record_groups)
    list_steps(config)  # checks the steps' settings, which the rest relies on
    config = config.with_references({source.name: source for source in config.references})  # gives each its name
    config, access = separate_access(_with_absolute_paths(config))
    config, stored = stored_tokens.find_outputs(config, access)
    config, references = settle_references(config, access)
    stored |= references
    return _as_cards_say(config, access, stored), access, stored


def _with_sources(config: Config, record_groups: int | None) -> Config:
    if record_groups and not config.sources:
        config = config.model_copy(update={"sources": (SourceConfig(name="data"),)})
    if not config.sources:
        raise ConfigError("No input is given. Add --input PATH, or sources in the config.")
    for source in config.sources:
        if source.path or source.dataset:
            continue
        if not record_groups:
            raise ConfigError(f'Source "{source.name}" has no path or dataset. Give it one.')
        titles = [step.title for step in deciding_steps(list_steps(config)).values()]
        if whole := [*titles, *(["limit"] if source.limit else [])]:
            raise ConfigError(
                f"{whole[0]} needs to read the corpus ahead, which records from a pipeline don't allow. "
                "Write them with save_documents: only, and run again on that output."
            )
    if not config.tokenizes and (config.mix or config.shuffle or config.validation.tokens):
        logger.warning("save_documents: only makes no tokens, so mix, shuffle and validation.tokens have no effect.")
    if not config.tokenizes and config.validation.fraction:
        logger.warning(
            "With save_documents: only, validation.fraction only fills the column split. "
            "Set it again in the run that tokenizes these documents."
        )
    if not config.tokenizes and has_repeat(config):
        logger.warning("save_documents: only saves each document once, so repeat makes no copies. Its drops apply.")
    return config


def _with_absolute_paths(config: Config) -> Config:
    """Make the paths of outputs and of the cache absolute, since workers may run in another folder."""
    tokenizer = config.tokenizer
    if tokenizer.train and tokenizer.path:
        tokenizer = tokenizer.model_copy(update={"path": absolute(tokenizer.path)})
    paths = {name: absolute(path) for name in ("output", "cache") if (path := getattr(config, name))}
    if config.mix and config.mix.after:
        mix = config.mix.model_copy(update={"after": tuple(dict.fromkeys(map(absolute, config.mix.after)))})
        config = config.model_copy(update={"mix": mix})
    return config.model_copy(update={**paths, "tokenizer": tokenizer})


def _as_cards_say(config: Config, access: Access, stored: Mapping[str, stored_tokens.Outputs]) -> Config:
    def as_said(source: SourceConfig) -> SourceConfig:
        return source if source.name in stored else as_card_says(source, access.source(source.name))

    config = config.with_references({source.name: as_said(source) for source in config.references})
    return config.model_copy(update={"sources": tuple(map(as_said, config.sources))})


def watch_beside(config: Config, access: Access, files: Iterable[list[File]]) -> Watch:
    """Return a `Watch` for the files that steps name.

    In a folder, it skips the input, which is compared separately, and our own files, which change during the run.
    """
    inputs = {file.path for each in files for file in each}
    output = Folder(str(config.output), access.storage)
    ours = functools.cache(lambda: set(map(output.url_of, RunRecord.read(output).paths())))

    def passes_over(path: str) -> bool:
        return path in inputs or f"/{CACHE}/" in path or (path.startswith(f"{output.url}/") and path in ours())

    return Watch(access.storage, passes_over)


def _sample_source(
    source: SourceConfig, config: Config, access: Access, stored: stored_tokens.Outputs | None
) -> tuple[SourceConfig, Found, Mapping[str, set[str]]]:
    """List and sample a source's files. Return it with its defaults set, the files, and the types of its fields."""
    storage = access.source(source.name)
    if stored:
        with_documents = bool(config.save_documents) and not config.is_reference(source.name)
        found = stored_tokens.stored_files(source, stored, with_documents=with_documents)
        return source, found, stored_types(stored, source, step_fields(config, source))
    if not (source.path or source.dataset):
        return source, Found([], [], 1), {}
    files, skipped, passed_over = list_files(source, storage, config.output)
    if warning := partial_warning(file.path for file in files):
        logger.warning(warning)
    source = with_chat_field(source, files, storage, config.max_record_size)
    named, optional = named_fields(config, source), optional_fields(config, source)
    columns = tuple(Column(field, field, "string") for field in dict.fromkeys([*named, *optional]))
    skips, removes_nuls = config.on_bad_record == "skip", config.normalize_for(source).control_characters
    reader = reader_class(source)(source, storage, columns, 0, config.max_record_size, skips, removes_nuls=removes_nuls)
    try:
        seen = sample_files(files, reader, named, _SAMPLE_SIZE)
    except ConfigError as error:
        raise with_order_advice(error, config, source) from None
    records = [record for _, _, record in seen.records if isinstance(record, Mapping)]
    check_conditions(config, source, records)
    for field in (field for field in optional if any(lookup(record, field) is not ABSENT for record in records)):
        seen.types.setdefault(field, set())
    restart_warnings(source, seen.warnings)
    expansion = round(seen.expansion * _MARGIN, 2)
    record_size = seen.text_size / max(len(seen.records), 1)
    source = with_extractor(source, files, seen)
    share = text_share(source, reader, seen)
    return source, Found(files, skipped, expansion, record_size, passed_over, share), seen.types


def _renders_chat(config: Config) -> bool:
    return config.tokenizer.chat_template is not None or any(source.chat for source in config.sources)


def _check_encoding(
    config: Config, files: TokenizerFiles | None, info: TokenizerInfo | None, chat: Chat | None
) -> None:
    if files and info:
        for warning in Encoders(config, info, files.content, chat).check():
            logger.warning(warning)
    elif config.tokenizes:
        check_before_training(config, chat)


def _tokenizer(
    config: Config, access: Access, stored: stored_tokens.Outputs
) -> tuple[TokenizerFiles | None, TokenizerInfo | None]:
    """Load the given tokenizer, or else that of the stored tokens. Both results are None if there is none yet."""
    settings = config.tokenizer
    inherits = bool(stored) and not settings.path
    if inherits:
        settings = stored_tokens.inherited_tokenizer(settings, stored)
    files = fetch_tokenizer(settings, access.storage)
    if files is None:
        if settings.special_tokens == "parse":
            raise ConfigError("A trained tokenizer can't parse special tokens. Set tokenizer.special_tokens: text.")
        return None, None
    before = [output.tokenizer for output in stored]
    # Stored tokens need exactly the file that made them, even if it lacks tokens that its settings declare.
    if settings.add_tokens or _renders_chat(config) or digest_of(files.content) not in [t.sha256 for t in before]:
        is_plain = not (_renders_chat(config) or any(source.has_segments for source in config.sources))
        files = with_tokens(files, settings.add_tokens, for_plain_text=is_plain)
    info = resolve_tokenizer(files, settings, config.pack, config.sources)
    markers = dict.fromkeys(each for own in (*before, info) for each in own.fim_markers)
    info = info.model_copy(update={"name": before[0].name if inherits else info.name, "fim_markers": list(markers)})
    stored_tokens.check_same_tokenizer(info, stored)
    for warning in info.warnings:
        logger.warning(warning)
    if settings.train and info.vocab_size - settings.train.vocab_size not in range(len(settings.add_tokens) + 1):
        logger.warning(
            f"{settings.path} exists and is used, with its {info.vocab_size:,} pieces. "
            f"To train one of {settings.train.vocab_size:,}, remove it or give another path."
        )
    return files, info
