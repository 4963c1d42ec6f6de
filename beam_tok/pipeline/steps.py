"""The one ordered list of steps that a config compiles to. `passes.py` cuts it into passes."""

import itertools
import pkgutil
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from beam_tok.config import Config, SourceConfig
from beam_tok.config.dedup import DedupConfig
from beam_tok.config.loading import explained
from beam_tok.config.values import Section, Steps, is_dotted
from beam_tok.corpus.after import After
from beam_tok.corpus.mix import Mix
from beam_tok.corpus.shuffle import Regroup
from beam_tok.corpus.split import Split
from beam_tok.corpus.step import CorpusStep
from beam_tok.corpus.training import TrainTokenizer
from beam_tok.curation.step import Step
from beam_tok.curation.steps.extract import Extract, extraction_for
from beam_tok.curation.steps.filters import Length, Sample
from beam_tok.curation.steps.language import FilterLanguages
from beam_tok.curation.steps.normalize import Normalize
from beam_tok.curation.steps.repeat import Repeat
from beam_tok.curation.steps.where import FilterWhere
from beam_tok.curation.user_code import Custom, UserStep
from beam_tok.errors import ConfigError, listed, suggest

S = TypeVar("S", bound=Section)

# What `curate` may name: a step, or a preset whose fields are steps. Each module is imported when a config uses it.
STEPS = {
    "blocklist": "beam_tok.curation.steps.blocklist.Blocklist",
    "c4": "beam_tok.curation.steps.fineweb.C4",
    "code": "beam_tok.curation.steps.code.Code",
    "decontaminate": "beam_tok.curation.steps.decontaminate.Decontaminate",
    "dedup": "beam_tok.corpus.dedup.step.Dedup",
    "fasttext": "beam_tok.curation.steps.fasttext.FastText",
    "fineweb": "beam_tok.curation.steps.fineweb.FineWeb",
    "fineweb2": "beam_tok.curation.steps.fineweb2.FineWeb2",
    "fineweb_quality": "beam_tok.curation.steps.fineweb.FineWebQuality",
    "gopher_quality": "beam_tok.curation.steps.fineweb.GopherQuality",
    "gopher_repetition": "beam_tok.curation.steps.fineweb.GopherRepetition",
    "language": "beam_tok.curation.steps.language.Language",
    "percentile": "beam_tok.corpus.percentile.Percentile",
    "pii": "beam_tok.curation.steps.pii.Pii",
    "repeat": "beam_tok.curation.steps.repeat.Repeat",
    "repeated_lines": "beam_tok.corpus.repeated_lines.RepeatedLines",
    "repeated_passages": "beam_tok.corpus.repeated_passages.RepeatedPassages",
    "score": "beam_tok.curation.steps.score.Score",
    "secrets": "beam_tok.curation.steps.secrets.Secrets",
    "where": "beam_tok.curation.steps.where.Where",
}


class Listed(NamedTuple):
    """A step in the list.

    A step is known by three words. `step.title` is what the user wrote, such as `dedup`. Its *label* is the title with
    a number if the same source has it twice, and appears in that source's counts. `name` is unique in the whole run,
    and names a corpus step's stored files.
    """

    step: Step
    sources: tuple[str, ...]  # whose documents pass it; a corpus step judges them together
    name: str


_Scoped = list[tuple[Step, tuple[str, ...]]]  # steps, each with the sources whose documents pass it


def list_steps(config: Config) -> list[Listed]:
    """Return all steps of a run, in order. Tokenizing, packing and writing follow the last one."""
    scoped = _scoped(config)
    if config.sources:  # without any, there is nothing to compare a reference with
        _check_references(config, scoped)
        for reference in config.references:
            scoped = _with_reference(reference, config, scoped)
    names = _numbered(step.name for step, _ in scoped)
    return [Listed(*pair, name.replace(" ", "-")) for pair, name in zip(scoped, names, strict=True)]


def _scoped(config: Config) -> _Scoped:
    everyone = tuple(source.name for source in config.sources)
    sharing = tuple(source.name for source in config.sources if source.curate is None)
    steps = [(step, (source.name,)) for source in config.sources for step in _first_steps(config, source)]
    scoped = [*steps, *((step, sharing) for step in _seeded(config.curate, config.seed) if sharing)]
    scoped += [
        (step, (source.name,)) for source in config.sources for step in _seeded(source.curate or (), config.seed)
    ]
    scoped += [(step, everyone) for step in _last_steps(config, repeats=any(isinstance(s, Repeat) for s, _ in scoped))]
    return scoped


def _first_steps(config: Config, source: SourceConfig) -> list[Step]:
    """Return the steps that come before `curate`. The filters go from the cheapest to the most expensive."""
    filters = config.filter_for(source)
    steps: list[Step] = [Sample(share=source.sample, seed=config.seed)] if source.sample else []
    steps += extraction_for(source)
    steps.append(Normalize(settings=config.normalize_for(source)))
    steps += [FilterWhere(conditions=(condition,)) for condition in filters.where]
    if filters.min_chars or filters.max_chars:
        steps.append(Length(min_chars=filters.min_chars or 0, max_chars=filters.max_chars))
    if filters.languages:
        steps.append(FilterLanguages(keep=filters.languages, threshold=filters.language_threshold))
    return steps + [Custom(filter=custom, index=index) for index, custom in enumerate(filters.custom)]


def _seeded(curate: Steps, seed: int) -> list[Step]:
    """Return the steps of a `curate`. Each `repeat` gets a seed of its own, so that their draws are independent."""
    seeds = itertools.count(seed)
    return [
        step.model_copy(update={"seed": next(seeds)}) if isinstance(step, Repeat) and step.seed is None else step
        for step in named_steps(curate)
    ]


def _last_steps(config: Config, *, repeats: bool) -> list[Step]:
    """Return the steps that come after `curate`, and span all sources. `repeats` says whether an earlier one does."""
    steps: list[Step] = [TrainTokenizer()] if config.tokenizes and config.tokenizer.train else []
    if dedup := config.deduplication:
        steps += steps_named("dedup", dedup.model_dump(exclude_unset=True))
    if config.mixes_after:
        steps.append(After())
    steps.append(Split(tokens=config.validation.tokens if config.tokenizes else None))
    if config.mixes:
        steps.append(Mix(by=config.mixes_by))
    if config.mixes or (config.tokenizes and (config.shuffle or repeats)):
        steps.append(Regroup(for_repeat=repeats))
    return steps


def has_repeat(config: Config) -> bool:
    return any(isinstance(each.step, Repeat) for each in list_steps(config))


def _compares_with(step: Step, name: str) -> bool:
    return isinstance(step, DedupConfig) and step.compares_with(name)


def _check_references(config: Config, scoped: _Scoped) -> None:
    """Raise an error unless each name in an `against` stands for one reference, in one list of steps."""
    known: dict[str, Any] = {source.name.casefold(): None for source in config.sources}
    for reference in (each for step, _ in scoped if isinstance(step, DedupConfig) for each in step.against):
        spans = [set(sources) for step, sources in scoped if _compares_with(step, reference.name)]
        settings = reference.model_dump()
        if known.setdefault(reference.name.casefold(), settings) != settings or not set.intersection(*spans):
            raise ConfigError(
                f'The name "{reference.name}" in against is taken by a source, or by another entry of against. Give '
                "each a name of its own. Only the steps of one list may share one, with the same settings."
            )
        if corpus_steps := [step for step in named_steps(reference.curate or ()) if isinstance(step, CorpusStep)]:
            raise ConfigError(
                f'The curate of "{reference.name}" in against has {corpus_steps[0].title}, but only steps that judge '
                "each document alone can run there. Remove it."
            )


def model_for(reference: SourceConfig, config: Config) -> SourceConfig:
    """Return the source whose steps a reference passes too: the first like it, of those that it is compared with."""
    spans = [set(sources) for step, sources in _scoped(config) if _compares_with(step, reference.name)]
    return min(
        (source for source in config.sources if all(source.name in span for span in spans)),
        key=lambda each: (each.has_parts != reference.has_parts, each.curate is not None or bool(each.normalize)),
    )


def _with_reference(reference: SourceConfig, config: Config, scoped: _Scoped) -> _Scoped:
    """Return the list with a reference in each dedup that names it, and in the earlier steps that those need.

    A step is needed if it changes the text that is compared, or adds a column that a later needed step reads. So both
    sides are compared in the same form.
    """
    name, model = reference.name, model_for(reference, config)
    normalize = Normalize(settings=reference.normalize or config.normalize_for(model))
    own = [*extraction_for(reference), normalize, *named_steps(reference.curate or ())]
    needs_text, columns, result = False, set[str](), _Scoped()
    for step, sources in reversed([*((step, ()) for step in own), *scoped]):
        is_shared = reference.curate is None and model.name in sources and not isinstance(step, Normalize | Extract)
        may_run = not isinstance(step, CorpusStep) and (is_shared or not sources)
        changes_text = needs_text and step.rewrites and (step.fits_parts or not reference.has_parts)
        if isinstance(step, DedupConfig) and step.compares_with(name):
            sources, needs_text = (*sources, name), needs_text or not step.by
            columns.update(filter(None, [step.by, step.per]))
        elif may_run and (changes_text or columns & step.adds.keys()):
            sources, needs_text = (*sources, name), needs_text or step.needs_text
            columns.update(dict(step.fields))
        result += [(step, sources)] if sources else []
    return result[::-1]


def of_source(steps: Iterable[Listed], source: str) -> dict[str, Listed]:
    """Return a source's steps in order, by their labels: a title, with a number if an earlier step has it too."""
    own = [each for each in steps if source in each.sources]
    return dict(zip(_numbered(each.step.title for each in own), own, strict=True))


def _numbered(names: Iterable[str]) -> Iterable[str]:
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield f"{name} {seen[name]}" if seen[name] > 1 else name


def curation_steps(config: Config, source: SourceConfig) -> dict[str, Step]:
    """Return those of a source's steps that decide which documents there are, and what they hold, by their labels."""
    if any(reference.name == source.name for reference in config.references):
        # A reference is neither ranked nor counted, so it needs no column for those.
        unranked = {"keep": "first", "count_into": None}
        return {
            label: each.step.model_copy(update=unranked) if isinstance(each.step, DedupConfig) else each.step
            for label, each in of_source(list_steps(config), source.name).items()
        }
    steps = of_source(list_steps(config.model_copy(update={"sources": (source,)})), source.name)
    return {label: each.step for label, each in steps.items() if each.step.curates}


def check_order(config: Config) -> None:
    """Raise an error if a step doesn't suit the documents that a source's earlier steps hand to it."""
    for source in config.sources:
        steps = list(curation_steps(config, source).values())
        for number, step in enumerate(steps):
            step.check_after(steps[:number])


def deciding_steps(steps: Iterable[Listed]) -> dict[str, CorpusStep]:
    """Return the steps that need a pass over the corpus before any shard is written, by their names in the list."""
    return {each.name: each.step for each in steps if isinstance(each.step, CorpusStep) and each.step.needs_pass}


def named_steps(curate: Steps) -> list[Step]:
    return [step for entry in curate for pair in entry.items() for step in steps_named(*pair)]


def step_class(name: str) -> type[Section]:
    kind: type[Section] = pkgutil.resolve_name(":".join(STEPS[name].rsplit(".", 1)))
    return kind


def steps_named(name: str, settings: Mapping[str, Any]) -> list[Step]:
    """Return the step that an entry of `curate` names, or the steps of a preset."""
    own = {key: value for key, value in settings.items() if key != "when"}
    when = _checked(Step, {"when": settings.get("when")}, name).when
    if is_dotted(name):
        return [UserStep(path=name, arguments=own, when=when)]
    if (known := name.lower().replace("-", "_")) not in STEPS:
        hint = suggest(name, STEPS) or f" The steps are {listed(STEPS)}; name one of your own as module.name."
        raise ConfigError(f'curate has "{name}", which is no step.{hint}')
    checked = _checked(step_class(known), own, known)
    if when and isinstance(checked, CorpusStep):
        raise ConfigError(
            f"The step {known} compares all documents, so it takes no when. Remove that, or give the documents that "
            "it is meant for a source with a curate of its own."
        )
    steps = [checked] if isinstance(checked, Step) else [step for _, step in checked]
    return [step.model_copy(update={"when": (*when, *step.when)}) for step in steps] if when else steps


def _checked(kind: type[S], settings: Mapping[str, Any], name: str) -> S:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise explained(error, kind, f"The step {name}: ") from None
