"""Planning the sources that are finished outputs, whose stored tokens or saved documents are read again."""

import contextlib
import fnmatch
import logging
import os
import shlex
from collections.abc import Iterable

from beam_tok.block import File
from beam_tok.config import Config, NormalizeConfig, SourceConfig, TokenizerConfig
from beam_tok.config.credentials import Access
from beam_tok.config.dedup import DedupConfig
from beam_tok.config.source import default_name
from beam_tok.curation.step import Step
from beam_tok.curation.steps.normalize import Normalize
from beam_tok.errors import BeamTokError, ConfigError, listed
from beam_tok.output.folder import DOCUMENTS, MANIFEST, PLAN, TOKENIZER, Folder
from beam_tok.output.manifest import SourceReport, TokenizerInfo
from beam_tok.output.ownership import manifest_if_sound
from beam_tok.output.reader import Output
from beam_tok.pipeline.plan.columns import kept_name, reading_saved_parts, saved_columns, with_strategy
from beam_tok.pipeline.plan.model import Found
from beam_tok.pipeline.plan.workspace import Workspace, read_plan
from beam_tok.pipeline.steps import curation_steps, list_steps, of_source
from beam_tok.sources.fields import common_type
from beam_tok.sources.formats.registry import describe_name
from beam_tok.sources.stored_tokens import SAVED_FORMAT, STORED_FORMAT, Outputs, stored_columns
from beam_tok.storage import Storage, absolute, is_local, protocol_of
from beam_tok.storage.urls import real_places

logger = logging.getLogger(__name__)

_MOST_OUTPUTS = 100  # in one source; a longer list of paths is a list of files, and asking about each is slow


def _output_at(path: str, storage: Storage) -> Output | None:
    folder = Folder(absolute(path), storage)
    if protocol_of(path) == "https" or "*" in path or (is_local(path) and not os.path.isdir(folder.url)):
        return None
    try:
        listing = storage.read_if_present(folder.url_of(MANIFEST))
        is_ours = b'"beam_tok_version"' in listing if listing else storage.stat(folder.url_of(PLAN))
    except OSError:  # listing the source will say what is wrong
        return None
    return Output(folder) if is_ours else None


def find_outputs(config: Config, access: Access) -> tuple[Config, dict[str, Outputs]]:
    """Return the config with each such source expanded, and the outputs that hold those sources' tokens.

    The default for packing is chosen here too, since it depends on whether those tokens are masked.
    """
    sources: list[SourceConfig] = []
    stored: dict[str, Outputs] = {}
    for index, source in enumerate(config.sources):
        outputs = outputs_of(source, config, access)
        if not outputs:
            sources.append(source)
            continue
        wants_text = not config.tokenizes or any(map(is_documents_folder, source.path))
        has_tokens = not wants_text and all(output.manifest.tokenizer for output in outputs)
        keeps_names = source.name == default_name(index, len(config.sources)) and source.name not in access.by_source
        first = len(sources)
        source = (
            _keeping(source, stored_columns(outputs)) if has_tokens else _with_saved_columns(source, outputs, config)
        )
        for each in _expanded(source, outputs, keeps_names and not (source.weight or source.limit)):
            if has_tokens:
                stored[each.name] = outputs
            sources += [each] if has_tokens else saved_documents(each, outputs)
        if not has_tokens:
            _warn_of_unread_files(sources[first:], outputs)
        if not sources:
            raise ConfigError(f"{source.path[0]} holds no saved documents. Make it with save_documents, or give text.")
    names = [source.name for source in sources]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(f'Two sources would be named "{repeated}". Give each source a name of its own.')
    config = config.model_copy(update={"sources": tuple(sources)})
    _check_settings(config, stored)
    parts = [part for name, outputs in stored.items() for part in parts_read(config.source(name), outputs)]
    config = with_strategy(config, reads_masks=any(part.masks_loss for part in parts))
    _warn_of_dropped_settings(config, stored)
    return config, stored


def _with_saved_columns(source: SourceConfig, outputs: Outputs, config: Config) -> SourceConfig:
    """Keep the columns of the outputs' saved documents with their types, except those that a step adds again."""
    added = {name.lower() for step in curation_steps(config, source).values() for name in step.adds}
    found: dict[str, set[str]] = {}
    for output in outputs:
        for name, type in saved_columns(output).items():
            if name.lower() not in added:
                found.setdefault(name, set()).add(type)
    source = _keeping(source, found)
    types = {name: common_type(found[name]) for name in source.keep_columns if name in found}
    return source.model_copy(update={"column_types": types | dict(source.column_types)}) if types else source


def _keeping(source: SourceConfig, columns: Iterable[str]) -> SourceConfig:
    """Keep all these columns of the outputs, unless `keep_columns` chooses among them."""
    names = tuple(columns)
    if "keep_columns" not in source.model_fields_set:
        return source.model_copy(update={"keep_columns": names}) if names else source
    if left_out := [name for name in names if name not in map(kept_name, source.keep_columns)]:
        logger.warning(
            f'keep_columns of source "{source.name}" leaves out the stored columns {listed(left_out, 40)}. '
            "To keep all, remove that setting."
        )
    return source


def is_documents_folder(path: str) -> bool:
    return absolute(path).endswith(f"/{DOCUMENTS}")


def _holds_its_input(folder: Folder) -> bool:
    """Tell whether the run that wrote to this folder also read files from it."""
    with contextlib.suppress(BeamTokError):
        if plan := read_plan(folder):
            units = Workspace(folder, plan.run).units(plan)
            return any(span.file.path.startswith(f"{folder.url}/") for unit in units for span in unit.spans)
    manifest = manifest_if_sound(folder)
    return not manifest or any(folder.url in map(absolute, each.get("path", ())) for each in manifest.saved_by)


def outputs_of(source: SourceConfig, config: Config, access: Access) -> Outputs:
    folders = [absolute(path).removesuffix(f"/{DOCUMENTS}") for path in source.path[:_MOST_OUTPUTS]]
    storage = access.source(source.name)
    own_place = real_places([config.output] if config.output else [])
    is_in_place = {folder: place in own_place for folder, place in zip(folders, real_places(folders), strict=True)}
    found = [
        None if in_place and _holds_its_input(Folder(folder, storage)) else _output_at(folder, storage)
        for folder, in_place in is_in_place.items()
    ]
    outputs = [output for output in found if output]
    if any(is_in_place[output.url] for output in outputs):
        raise ConfigError(f"{config.output} is both a source and the output. Give another output.")
    for folder in (output.folder for output in outputs):
        if _holds_its_input(folder):
            logger.warning(
                f"{folder.url} holds an output beside the files that it was made from, and the output is read. "
                f"To read those files, give the path '{folder.url_of('**')}'."
            )
    if outputs and (len(outputs) < len(found) or len(source.path) > _MOST_OUTPUTS):
        raise ConfigError(
            f'Source "{source.name}" has both outputs and other input, or over {_MOST_OUTPUTS} outputs. Split it up.'
        )
    if source.subset and not (outputs or source.dataset):
        raise ConfigError(f'Source "{source.name}": subset needs a Hub dataset, or a finished output as its path.')
    return outputs


def check_subset(source: SourceConfig, outputs: Outputs) -> list[str]:
    """Return the names of the outputs' sources. Raise an error if `subset` is none of them."""
    names = list(dict.fromkeys(name for name, part in _sources_in(outputs) if part.documents_written))
    if source.subset and source.subset not in names:
        raise ConfigError(f'{source.path[0]} has no source "{source.subset}". Set subset to one of: {listed(names)}.')
    return names


def _expanded(source: SourceConfig, outputs: Outputs, keeps_names: bool) -> list[SourceConfig]:
    """With `keeps_names`, return one source for each source in the outputs. Otherwise return the source itself."""
    names = check_subset(source, outputs)
    if not source.subset and len(names) > 1 and source.name in names:
        logger.warning(f'Source "{source.name}" reads all of {listed(names)}. For one, set subset: {source.name}.')
    if not keeps_names:
        return [source]
    return [source.model_copy(update={"name": n, "subset": n}) for n in ([source.subset] if source.subset else names)]


def saved_documents(source: SourceConfig, outputs: Outputs) -> list[SourceConfig]:
    """Return the source, changed to read the outputs' saved documents. The list is empty if they have none."""
    prefix = f"{source.subset}-" if source.subset else ""
    paths = tuple(
        output.folder.url_of(f"{DOCUMENTS}/{prefix}[0-9]*.parquet" if prefix else DOCUMENTS)
        for output in outputs
        if any(file.path.startswith(f"{DOCUMENTS}/{prefix}") for file in output.manifest.files)
    )
    # The pattern for a source "web" also fits the files of a source "web-2".
    alike = [
        f"{name}-[0-9][0-9][0-9][0-9][0-9]*" for name, _ in _sources_in(outputs) if prefix and name.startswith(prefix)
    ]
    if not paths:
        return []
    origins = [each for output in outputs for each in output.manifest.saved_by if source.subset in (None, each["name"])]
    source = reading_saved_parts(source, origins)
    return [source.model_copy(update={"path": paths, "subset": None, "exclude": (*source.exclude, *alike)})]


def _warn_of_unread_files(sources: list[SourceConfig], outputs: Outputs) -> None:
    """Warn of a user's own files among the saved documents, since their names don't fit the patterns that are read."""
    paths = [path for source in sources for path in source.path]
    for output in outputs:
        folder = output.folder
        url = folder.url_of(DOCUMENTS)
        if url in paths:
            continue
        patterns = [path.removeprefix(f"{folder.url}/") for path in paths if path.startswith(f"{url}/")]
        others = sorted(folder.sizes(DOCUMENTS).keys() - {file.path for file in output.files_in(DOCUMENTS)})
        unread = [
            path
            for path in others
            if describe_name(path)[1] and not any(fnmatch.fnmatchcase(path, p) for p in patterns)
        ]
        if unread:
            logger.warning(
                f"{folder.url} holds files that are not its saved documents, and are not read: {listed(unread, 3)}. "
                "To read them, give them as a source of their own."
            )


def _warn_of_dropped_settings(config: Config, stored: dict[str, Outputs]) -> None:
    """Warn where a default replaces an output's setting: a run inherits only its tokens, columns and tokenizer."""
    for url, manifest in {output.url: output.manifest for each in stored.values() for output in each}.items():
        dropped = {}
        if manifest.config.get("shuffle") and "shuffle" not in config.model_fields_set:
            dropped["shuffle (so each source's documents come together again)"] = "shuffle=true"
        for key in ("strategy", "seq_len", "tail"):
            old = getattr(manifest.pack, key)
            if key not in config.pack.model_fields_set and old not in (getattr(config.pack, key), "drop"):
                dropped[f"{key} {old} (now {getattr(config.pack, key)})"] = f"pack.{key}={old}"
        if dropped:
            flags = " ".join(f"--set {shlex.quote(setting)}" for setting in dropped.values())
            logger.warning(f"This run drops settings of {url}: {'; '.join(dropped)}. To keep them, add: {flags}")


def _compares_contents(step: Step) -> bool:
    """Tell whether a step is a dedup that compares texts or their lengths, which those of ids don't match."""
    return isinstance(step, DedupConfig) and (not step.by or step.keep == "longest")


def _check_settings(config: Config, stored: dict[str, Outputs]) -> None:
    """Raise a `ConfigError` if a step or setting needs the text of a source that holds only tokens."""
    is_mixed = len(stored) < len(config.sources)
    for name in stored:
        source = config.source(name)
        # Beside sources of text, the shared normalize is meant for those.
        normalizes = config.normalize_for(source).model_dump() != NormalizeConfig().model_dump()
        needing_text = {
            step.variant: step.needs_text
            for step in curation_steps(config, source).values()
            if not isinstance(step, Normalize)
        } | {
            "normalize": normalizes and (source.normalize is not None or not is_mixed),
            "chat": source.chat,
            "prompt": source.prompt is not None,
            "fim": source.fim,
            "save_documents": config.save_documents and not _can_carry_documents(config, source, stored),
            "tokenizer.train": config.tokenizer.train,
            "dedup beside sources of text, or with against,": any(
                _compares_contents(each.step) and not stored.keys() >= set(each.sources)
                for each in of_source(list_steps(config), name).values()
            ),
            "validation beside sources of text": is_mixed and (config.validation.fraction or config.validation.tokens),
        }
        if setting := next((setting for setting, is_used in needing_text.items() if is_used), None):
            raise ConfigError(
                f'Source "{name}" holds tokens, but {setting} needs text. '
                f"Remove that setting, or read the original text or the output's {DOCUMENTS} folder."
            )


def _can_carry_documents(config: Config, source: SourceConfig, stored: dict[str, Outputs]) -> bool:
    """Whether a run on stored tokens can take over their saved documents.

    Those lie in other files than the tokens, so the run may drop a document only by its id or its columns. All files of
    saved documents must have the same columns, so the run may read only one output.
    """
    output, *others = (output for each in stored.values() for output in each)
    steps = (step for step in curation_steps(config, source).values() if not isinstance(step, Normalize))
    return (
        len(stored) == len(config.sources)
        and all(other.url == output.url for other in others)
        and bool(output.settings.save_documents and source.subset and not (source.split or source.limit))
        and set(source.keep_columns) == stored_columns([output]).keys()
        and all(step.name == "blocklist" for step in steps)
    )


def stored_files(source: SourceConfig, outputs: Outputs, *, with_documents: bool = False) -> Found:
    """Return the shards that a source reads, and if asked, the files of its saved documents after them."""
    files, text = [], 0.0
    for output in outputs:
        for shard in output.shards_of(source.split, source.subset):
            url = output.folder.url_of(shard.path)
            files.append(File(url, shard.path, shard.bytes, shard.digest, STORED_FORMAT, "none"))
            text += shard.tokens * bytes_per_token(source, outputs) / (len(shard.sources) if source.subset else 1)
    if not files:
        raise ConfigError(f'{source.path[0]} holds no shard for source "{source.name}". Check subset and split.')
    expansion = text / sum(file.size for file in files)
    for saved in outputs[0].files_in(DOCUMENTS) if with_documents else ():
        if saved.unit[0] == source.subset:
            files.append(
                File(outputs[0].folder.url_of(saved.path), saved.path, saved.bytes, saved.digest, SAVED_FORMAT, "none")
            )
    return Found(files, [], expansion)


def _sources_in(outputs: Outputs) -> list[tuple[str, SourceReport]]:
    return [pair for output in outputs for pair in output.manifest.sources.items()]


def parts_read(source: SourceConfig, outputs: Outputs) -> list[SourceReport]:
    """Return the manifests' reports on the stored sources that this source reads."""
    return [part for name, part in _sources_in(outputs) if source.subset in (None, name)]


def bytes_per_token(source: SourceConfig, outputs: Outputs) -> float:
    totals = parts_read(source, outputs)
    return max(sum(part.bytes_written for part in totals), 1) / max(sum(part.tokens for part in totals), 1)


def inherited_tokenizer(config: TokenizerConfig, outputs: Outputs) -> TokenizerConfig:
    """Return the settings for the first output's tokenizer, with its BOS, EOS and pad, for a config that names none."""
    folder, info = outputs[0].folder, outputs[0].tokenizer
    ids = {"bos": info.bos_id, "eos": info.eos_id, "pad": info.pad_id}
    roles = {role: "none" if id is None else id for role, id in ids.items() if getattr(config, role) == "auto"}
    return config.model_copy(update={"path": folder.url_of(f"{TOKENIZER}/{info.file}"), **roles})


def check_same_tokenizer(ours: TokenizerInfo, outputs: Outputs) -> None:
    for output in outputs:
        for key in ("sha256", "bos_id", "eos_id"):
            if (theirs := getattr(output.tokenizer, key)) != getattr(ours, key):
                raise ConfigError(
                    f"{output.url} was made with a different tokenizer: its {key} is {theirs}, and that of {ours.name} "
                    f"is {getattr(ours, key)}. Use one tokenizer, or read the text, such as its {DOCUMENTS} folder."
                )
