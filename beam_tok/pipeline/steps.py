"""The one ordered list of steps that a config compiles to. `passes.py` cuts it into passes."""

import itertools
import pkgutil
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from beam_tok.config import Config, SourceConfig
from beam_tok.config.loading import explained
from beam_tok.config.values import Section, Steps, is_dotted
from beam_tok.corpus.after import After
from beam_tok.corpus.mix import Mix
from beam_tok.corpus.shuffle import Regroup
from beam_tok.corpus.split import Split
from beam_tok.corpus.step import CorpusStep
from beam_tok.corpus.training import TrainTokenizer
from beam_tok.curation.step import Step
from beam_tok.curation.steps.extract import extraction_for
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


def list_steps(config: Config) -> list[Listed]:
    """Return all steps of a run, in order. Tokenizing, packing and writing follow the last one."""
    everyone = tuple(source.name for source in config.sources)
    sharing = tuple(source.name for source in config.sources if source.curate is None)
    steps = [(step, (source.name,)) for source in config.sources for step in _first_steps(config, source)]
    scoped = [*steps, *((step, sharing) for step in _seeded(config.curate, config.seed) if sharing)]
    scoped += [
        (step, (source.name,)) for source in config.sources for step in _seeded(source.curate or (), config.seed)
    ]
    scoped += [(step, everyone) for step in _last_steps(config, repeats=any(isinstance(s, Repeat) for s, _ in scoped))]
    names = _numbered(step.name for step, _ in scoped)
    return [Listed(*pair, name.replace(" ", "-")) for pair, name in zip(scoped, names, strict=True)]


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
        steps += steps_named("dedup", dedup.model_dump())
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
