"""Building Beam's graph from passes, for a cluster or a user's own pipeline.

The graph knows the four kinds of lowered operation, and no step. `local_graph.py` builds that of a local run.

Beam's element is a block, so its overhead for each element is negligible. No step uses a side input, which would make
the local runner hold the corpus in memory. Workers read stored verdicts instead.
"""

import contextlib
import functools
import itertools
import pickle
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.multi_process_shared import MultiProcessShared
from apache_beam.utils.shared import Shared

from beam_tok.arrays import from_ipc, to_ipc
from beam_tok.block import Block
from beam_tok.corpus.operations import Device, Gather, Group, Lowered, Map, Operation, Spread, lower
from beam_tok.pipeline.passes import AnyJob, AnyWorker, Pass, load_worker

NAMESPACE = "beam_tok"

# Beam keeps one shared object alive for each process, so all steps of a job use one handle.
_HANDLES: weakref.WeakKeyDictionary[AnyJob, Shared] = weakref.WeakKeyDictionary()

# A recipe gives a worker its operations. The graph holds the recipe, so that their functions need not be pickled.
Recipe = Callable[[Any], Sequence[Operation]]


class Machine(NamedTuple):
    memory: int  # bytes
    cores: int  # 0 lets the runner choose

    @property
    def hints(self) -> dict[str, str]:
        return {"min_ram": f"{self.memory}B", **({"cpu_count": str(self.cores)} if self.cores else {})}


class Hints(NamedTuple):
    """The resource hints that parts of the graph get, besides those of the whole pipeline."""

    machines: Mapping[str, Machine] = {}  # for the sources that need more memory
    asks_for_gpus: bool = True  # False if the runner's options already choose the machines


_USUAL_HINTS = Hints()


def run_passes(
    pipeline: beam.Pipeline, job: AnyJob, passes: Callable[[Any], list[Pass]], hints: Hints = _USUAL_HINTS
) -> beam.PCollection:
    """Add passes to a pipeline, each after the one before it, and return what the last one yields."""
    elements = pipeline | "Start" >> beam.Create([None])
    for number, each in enumerate(passes(load_worker(job))):
        elements = elements | each.name >> Operations(job, functools.partial(_one_pass, passes, number), hints)
    return elements


def _one_pass(passes: Callable[[Any], list[Pass]], number: int, worker: AnyWorker) -> list[Operation]:
    return passes(worker)[number].operations


class Operations(beam.PTransform):
    """Apply the operations that a recipe gives."""

    def __init__(self, job: AnyJob, recipe: Recipe, hints: Hints = _USUAL_HINTS) -> None:
        self._job, self._recipe, self._hints = job, recipe, hints

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        operations, spread = _lowered(load_worker(self._job), self._recipe), None
        for is_map, run in itertools.groupby(enumerate(operations), lambda pair: isinstance(pair[1], Map)):
            numbers = [number for number, _ in run]
            if not is_map:
                (operation,) = (operations[number] for number in numbers)
                spread = operation if isinstance(operation, Spread) else None
                elements = elements | operation.name >> self._grouping(operation, numbers[0])
            elif spread and spread.device:
                elements = self._on_device(elements, operations, numbers, spread.device)
            else:
                machines = dict(self._hints.machines) if spread and spread.reads_text else {}
                elements = self._mapped(elements, operations, numbers, machines)
        return elements

    def _on_device(
        self, elements: beam.PCollection, operations: list[Lowered], numbers: list[int], device: Device
    ) -> beam.PCollection:
        """Apply maps that hold a model. Only they ask for a GPU, so the rest of the pass runs on cheaper machines."""
        for number in numbers:
            do = beam.ParDo(_OncePerMachine(self._job, self._recipe, number))
            if device.kind == "cuda" and self._hints.asks_for_gpus:
                do = do.with_resource_hints(accelerator=f"type:{device.gpu_type};count:1;install-nvidia-driver")
            elements = elements | operations[number].name >> do
        return elements

    def _mapped(
        self, elements: beam.PCollection, operations: list[Lowered], numbers: list[int], hints: Mapping[str, Machine]
    ) -> beam.PCollection:
        """Apply consecutive maps. Each hint gets a copy of them, which is hinted as a whole so that it stays fused."""
        if not hints:
            return self._fused(elements, operations, numbers)
        results, first = [], operations[numbers[0]].name  # a pass may have two such chains
        for machine in (None, *sorted(set(hints.values()))):
            own = beam.Filter(lambda task, wanted: hints.get(task and task.unit.source) == wanted, machine)
            name = machine.memory if machine else "default"
            chain = _Hinted(lambda tasks: self._fused(tasks, operations, numbers), spreads=machine is not None)
            chain = chain.with_resource_hints(**machine.hints) if machine else chain
            results.append(elements | f"{first} Tasks {name}" >> own | f"{first} Steps {name}" >> chain)
        return results | f"{first} Flatten" >> beam.Flatten()

    def _fused(self, elements: beam.PCollection, operations: list[Lowered], numbers: list[int]) -> beam.PCollection:
        for number in numbers:
            following = next(iter(operations[number + 1 :]), None)
            kind = tuple[int, bytes] if isinstance(following, Group) else Block
            do = beam.ParDo(_Map(self._job, self._recipe, number))
            is_typed = not isinstance(following, Spread | Gather)
            elements = elements | operations[number].name >> (do.with_output_types(kind) if is_typed else do)
        return elements

    def _grouping(self, operation: Lowered, number: int) -> beam.PTransform:
        if isinstance(operation, Gather):
            return GatherAll(_Combine(self._job, self._recipe, number) if operation.combine else None)
        return beam.GroupByKey() if isinstance(operation, Group) else beam.Reshuffle()


class _Hinted(beam.PTransform):
    def __init__(self, apply: Callable[[beam.PCollection], beam.PCollection], *, spreads: bool) -> None:
        self._apply, self._spreads = apply, spreads

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        # Hinted steps run on machines of their own, over which the tasks must be spread again.
        return self._apply(tasks | beam.Reshuffle() if self._spreads else tasks)


def _lowered(worker: AnyWorker, recipe: Recipe) -> list[Lowered]:
    return lower(recipe(worker), worker.exchange)


class _OnWorker:
    """Finds one of a recipe's operations, on the worker that the process has for the job."""

    def __init__(self, job: AnyJob, recipe: Recipe, number: int) -> None:
        self._job, self._recipe, self._number = job, recipe, number
        self._handle = _HANDLES.setdefault(job, Shared())

    def _load(self) -> Any:
        self._worker = self._handle.acquire(lambda: load_worker(self._job, add_to_counters, add_to_distribution))
        return _lowered(self._worker, self._recipe)[self._number]


class _Map(_OnWorker, beam.DoFn):
    def start_bundle(self) -> None:
        """Make a new operation, to drop the elements that a failed bundle held back. The runner sends them again."""
        self._operation: Map = self._load()

    def process(self, element: Any) -> Iterator[Any]:
        yield from self._operation.function(element)

    def finish_bundle(self) -> Iterator[Any]:
        yield from map(GlobalWindows.windowed_value, self._operation.flush())

    def infer_output_type(self, input_type: Any) -> Any:
        return Any


_PROCESS_IS_GONE = (EOFError, ConnectionError)
_TAKEOVERS = 8  # during one element


class _OncePerMachine(beam.DoFn):
    """Has one process on each machine run a map for all of them, so that the machine loads the map's model once."""

    def __init__(self, job: AnyJob, recipe: Recipe, number: int) -> None:
        self._arguments, self._tag = (job, recipe, number), f"beam-tok-{uuid.uuid4().hex}"

    def setup(self) -> None:
        self._shared = MultiProcessShared(functools.partial(_SharedMap, *self._arguments), self._tag)
        self._map = self._shared.acquire()

    def process(self, element: Any) -> Iterator[Any]:
        """A runner may end the process that has the map once its own work is done. Another one then takes over."""
        for _ in range(_TAKEOVERS):
            with contextlib.suppress(*_PROCESS_IS_GONE):
                return iter(self._map.apply(element))
            self.setup()
        return iter(self._map.apply(element))

    def teardown(self) -> None:
        with contextlib.suppress(*_PROCESS_IS_GONE):
            self._shared.release(self._map)

    def infer_output_type(self, input_type: Any) -> Any:
        return Any


class _SharedMap:
    def __init__(self, job: AnyJob, recipe: Recipe, number: int) -> None:
        self._operation = cast(Map, _lowered(load_worker(job), recipe)[number])

    def apply(self, element: Any) -> list[Any]:
        return list(self._operation.function(element))


class _Combine(_OnWorker, beam.CombineFn):
    """Applies a reduction's `combine`. The accumulator and the result are lists of at most one element."""

    def setup(self) -> None:
        self._combine = self._load().combine

    def create_accumulator(self) -> list[Any]:
        return []

    def add_input(self, accumulator: list[Any], element: Any) -> list[Any]:
        return accumulator if element is None else self.merge_accumulators([accumulator, [element]])

    def merge_accumulators(self, accumulators: Iterable[list[Any]]) -> list[Any]:
        elements = itertools.chain.from_iterable(accumulators)  # there may be one for each block, too many to hold
        first = next(elements, None)
        combined = None if first is None else self._combine(itertools.chain([first], elements))
        return [] if combined is None else [combined]

    def extract_output(self, accumulator: list[Any]) -> list[Any]:
        return accumulator


class GatherAll(beam.PTransform):
    """Make one element, an iterable, of all elements."""

    def __init__(self, combine: _Combine | None = None) -> None:
        self._combine = combine

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        keyed = elements | "Key" >> beam.Map(lambda element: (0, element)).with_output_types(tuple[int, Any])
        gather = beam.CombinePerKey(self._combine) if self._combine else beam.GroupByKey()
        return keyed | "Gather" >> gather | beam.Values()


def add_to_counters(prefix: str, numbers: Mapping[str, int]) -> None:
    """Add to the counters in the runner's own UI. Totals never come from them, since they drift under retries."""
    for name, number in numbers.items():
        Metrics.counter(NAMESPACE, f"{prefix}.{name}" if prefix else name).inc(int(number))


def add_to_distribution(name: str, values: Iterable[int]) -> None:
    distribution = Metrics.distribution(NAMESPACE, name)
    for value in values:
        distribution.update(value)


class BlockCoder(beam.coders.Coder):
    """Encodes blocks, and gives their size without encoding them. Beam samples sizes even between fused steps.

    Other elements, such as the receipt of a finished block, may travel in a block's place.
    """

    def encode(self, value: Any) -> bytes:
        return pickle.dumps(replace(value, table=to_ipc(value.table)) if isinstance(value, Block) else value)

    def decode(self, encoded: bytes) -> Any:
        value = pickle.loads(encoded)
        return replace(value, table=from_ipc(value.table)) if isinstance(value, Block) else value

    def estimate_size(self, value: Any) -> int:
        return int(value.table.nbytes) if hasattr(value, "table") else len(self.encode(value))

    def to_type_hint(self) -> type:
        return Block


beam.coders.registry.register_coder(Block, BlockCoder)
