"""The transforms that compose in a user's own pipeline. Each takes the `Job` that `beam_tok.prepare` returns."""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam

from beam_tok.block import USER_STEP, Block
from beam_tok.corpus.operations import Map, Operation
from beam_tok.errors import ConfigError, listed
from beam_tok.pipeline import curating, own_steps, passes, tokenizing
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.worker import Worker
from beam_tok.runners.graph import Operations, run_passes


class _OfJob(beam.PTransform):
    def __init__(self, job: Job) -> None:
        if not isinstance(job, Job):
            raise ConfigError(f"{type(self).__name__} takes a Job. Make one with beam_tok.prepare(config).")
        self._job = job

    def _each(self, name: str, function: Callable[..., Iterable[Any]], *arguments: Any) -> beam.PTransform:
        """Return a transform that calls `function(worker, element, *arguments)`."""

        def recipe(worker: Worker) -> list[Operation]:
            return [Map(name, lambda element: function(worker, element, *arguments))]

        return name >> Operations(self._job, recipe)


def _without_none(elements: beam.PCollection, kind: Any = Block) -> beam.PCollection:
    """Remove the None that travels through a pass, before a step of the user's sees it."""
    return elements | "DropNone" >> beam.Filter(lambda element: element is not None).with_output_types(kind)


def _with_none(elements: beam.PCollection) -> beam.PCollection:
    nothing = elements.pipeline | "None" >> beam.Create([None])
    return (elements, nothing) | beam.Flatten()


def _reading(worker: Worker) -> list[passes.Pass]:
    return [*passes.deciding_passes(worker), passes.Pass("Read", passes.read_documents(worker))]


class ReadDocuments(_OfJob):
    """Read the config's sources as blocks of `id`, `text`, `source` and the kept columns.

    The passes that the config needs (training, dedup, mixing) run first, on the documents as the sources hold them.
    """

    def expand(self, pipeline: beam.pvalue.PBegin) -> beam.PCollection:
        return _without_none(run_passes(pipeline, self._job, _reading))


class ToBlocks(_OfJob):
    """Turn strings, dicts or rows into blocks of a source that has no path. It costs a shuffle."""

    def __init__(self, job: Job, source: str | None = None) -> None:
        super().__init__(job)
        plan = job.read_plan()
        fed = [each.name for each in plan.config.sources if not (each.path or each.dataset)]
        if source not in fed and (source or len(fed) != 1):
            raise ConfigError(f"ToBlocks feeds a source that has no path or dataset. Name one of: {listed(fed)}.")
        self._source = source or fed[0]
        self._groups = plan.sources[self._source].units

    def default_label(self) -> str:
        return f"ToBlocks({self._source})"

    def expand(self, loose: beam.PCollection) -> beam.PCollection:
        boxed = loose | "Box" >> beam.Map(lambda record: [record])  # a record may be None, which a pass lets through
        keyed = boxed | self._each("KeyRecord", own_steps.key_record, self._source)
        keyed = keyed | "AsPairs" >> beam.Map(tuple).with_output_types(tuple[int, bytes])
        # A group that gets no record must still leave a receipt.
        every_group = loose.pipeline | beam.Create([(group, b"") for group in range(self._groups)], reshuffle=False)
        groups = (keyed, every_group) | beam.Flatten() | beam.GroupByKey()
        return groups | self._each("GroupBlocks", own_steps.group_blocks, self._source)


class Normalize(_OfJob):
    """Sample, normalize and filter documents, drop copies, and choose each one's split."""

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return blocks | self._each("Curate", curating.curate)


class MapDocuments(_OfJob):
    """Call a function with each document as a dict. It returns the document, a new text, or None to drop it."""

    def __init__(self, job: Job, function: Callable[[dict[str, Any]], Any], reason: str = USER_STEP) -> None:
        super().__init__(job)
        self._function, self._reason = function, reason

    def default_label(self) -> str:
        return f"MapDocuments({getattr(self._function, '__name__', self._reason)})"

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return blocks | self._each("MapDocuments", own_steps.map_documents, self._function, self._reason)


class Tokenize(_OfJob):
    """Put `input_ids`, with BOS and EOS, in the place of `text`. Each worker process loads the tokenizer once."""

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return blocks | self._each("Tokenize", tokenizing.tokenize)


class Pack(_OfJob):
    """Pack tokenized documents into rows, after regrouping them if the config mixes or shuffles.

    `loss_mask` names a column that a step of yours adds after Tokenize: for each id, whether it is to be learned.
    """

    def __init__(self, job: Job, *, loss_mask: str | None = None) -> None:
        super().__init__(job)
        if not isinstance(loss_mask, str | None):
            raise ConfigError(f"Pack's loss_mask is {loss_mask!r:.100}. Give the name of a column.")
        self._loss_mask = loss_mask

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        blocks = blocks | self._each("Tokenize", tokenizing.tokenize)  # it skips blocks that already have ids
        blocks = blocks | self._each("TakeMask", own_steps.take_mask, self._loss_mask)
        if self._job.read_plan().regroups:
            regrouped = _with_none(blocks) | "Regroup" >> Operations(self._job, passes.regroup)
            blocks = _without_none(regrouped)
        return blocks | "Pack" >> Operations(
            self._job, lambda worker: [passes.each_block("Pack", worker, tokenizing.pack)]
        )


class WriteShards(_OfJob):
    """Write each block as a shard, and then the dataset card and the manifest, which is the one element it emits."""

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        # The None makes sure that the last step runs, and reports the gap, even if a user's step let no block through.
        written = blocks | "Write" >> Operations(self._job, lambda worker: passes.write_shards(worker)[:-1])
        finish = Operations(self._job, lambda worker: passes.write_shards(worker)[-1:])
        return _without_none(_with_none(written) | "Finish" >> finish, Any)
