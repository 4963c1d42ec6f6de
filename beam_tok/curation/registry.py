"""Which steps a config gives each source."""

from beam_tok.config import Config, SourceConfig
from beam_tok.curation.custom import Custom
from beam_tok.curation.language import Language
from beam_tok.curation.length import Length
from beam_tok.curation.normalize import Normalize
from beam_tok.curation.sample import Sample
from beam_tok.curation.step import Step
from beam_tok.curation.where import Where


def steps_for(config: Config, source: SourceConfig) -> dict[str, Step]:
    """A source's steps in order, by their labels: a name, with a number if an earlier step has it too."""
    labelled: dict[str, Step] = {}
    for step in _standard_steps(config, source):
        earlier = sum(other.title == step.title for other in labelled.values())
        labelled[f"{step.title} {earlier + 1}" if earlier else step.title] = step
    return labelled


def _standard_steps(config: Config, source: SourceConfig) -> list[Step]:
    """The filters go from the cheapest to the dearest."""
    filters = config.filter_for(source)
    steps: list[Step] = [Sample(share=source.sample, seed=config.seed)] if source.sample else []
    steps.append(Normalize(settings=config.normalize))
    steps += [Where(condition=condition) for condition in filters.conditions]
    if filters.min_chars or filters.max_chars:
        steps.append(Length(min_chars=filters.min_chars or 0, max_chars=filters.max_chars))
    if filters.languages:
        steps.append(Language(languages=filters.languages, threshold=filters.language_threshold))
    return steps + [Custom(filter=custom, index=index) for index, custom in enumerate(filters.custom)]
