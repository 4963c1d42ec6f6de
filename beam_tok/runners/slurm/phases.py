"""Cutting a list of passes into phases, each of which is one job or job array. Nothing here knows a particular step."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from beam_tok.corpus.operations import Device, Gather, Group, Lowered, Map, Spread, lower
from beam_tok.errors import ConfigError
from beam_tok.pipeline.passes import AnyWorker, Pass
from beam_tok.pipeline.tool_job import ToolJob
from beam_tok.runners.slurm.options import Option, Options, Sbatch, asks_for_gpus, value_of
from beam_tok.runners.stages import Stage

# Without --array, a task gets this many elements for each of its cores, unless that would take more than so many tasks.
_ELEMENTS_FOR_A_CORE, _MOST_DEFAULT_TASKS = 4, 64


class Work(NamedTuple):
    """A stage, with what its jobs need to know about it."""

    stage: Stage
    name: str  # such as dedup.FindLeaders
    pass_names: tuple[str, ...]  # the other names under which the user can give it options
    takes: Literal["start", "spread", "group", "gather"]  # how its elements are made from the last stage's results
    elements: int  # an estimate
    reads_text: bool
    device: Device | None

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.pass_names, self.name)

    @property
    def is_serial(self) -> bool:
        return self.takes in ("start", "gather")


@dataclass(frozen=True)
class Phase:
    works: tuple[Work, ...]  # several only if it has one task
    tasks: int
    at_once: int  # 0 if any number of tasks may run together
    options: Options

    @property
    def name(self) -> str:
        return self.works[0].name


def list_work(worker: AnyWorker, passes: Sequence[Pass]) -> list[Work]:
    return [work for number, each in enumerate(passes) for work in _work_of(worker, number, each)]


def _work_of(worker: AnyWorker, number: int, own: Pass) -> Iterator[Work]:
    operations, label = lower(own.operations, worker.exchange), own.step or own.name
    names = tuple(dict.fromkeys([re.sub(r"-\d+$", "", label), label]))  # "dedup" also names dedup-2
    has_model = any(isinstance(each, Spread) and each.device for each in operations)
    units, blocks = (worker.tasks,) * 2 if isinstance(worker, ToolJob) else (worker.plan.units, worker.plan.blocks)
    before: Lowered | None = None
    for is_stage, run in itertools.groupby(enumerate(operations), lambda pair: isinstance(pair[1], Map)):
        places = [place for place, _ in run]
        if not is_stage:
            before = operations[places[-1]]
            continue
        stage, name = Stage(number, places[0], places[-1] + 1), f"{label}.{operations[places[0]].name}"
        # A pass with a model is given options for the sake of its GPUs, which would be idle in its other stages.
        work = Work(stage, name, () if has_model else names, "start", 1, False, None)
        match before:
            case Spread(reads_text=reads_text, device=device):
                # The first stage that reads text takes the units. It may hand their blocks to a second one.
                elements, units = (units, blocks) if reads_text else (blocks, units)
                work = Work(stage, name, names if device else work.pass_names, "spread", elements, reads_text, device)
            case Group():
                work = work._replace(takes="group", elements=blocks)
            case Gather():
                work = work._replace(takes="gather")
        yield work


def cut_into_phases(works: Sequence[Work], sbatch: Sbatch, most_tasks: int) -> list[Phase]:
    """Give each stage an array. Neighbours that have one task and the same options share a job, to queue only once."""
    phases: list[Phase] = []
    for work in works:
        options, array = sbatch.options(work.names), sbatch.array(work.names)
        if work.device and work.device.kind == "cuda" and not asks_for_gpus(options):
            others = value_of(options, "gres")
            options["gres"] = Option.of("gres", f"{others},gpu:1" if others else "gpu:1")
        tasks = max(min(array.tasks or _default_tasks(work, options), work.elements, most_tasks), 1)
        phase = Phase((work,), tasks, array.at_once, options)
        if phases and _can_share_a_job(phases[-1], phase):
            phases[-1] = replace(phases[-1], works=(*phases[-1].works, work))
        else:
            _check_dependency(phase, phases)
            phases.append(phase)
    return phases


def _check_dependency(phase: Phase, earlier: Sequence[Phase]) -> None:
    """Slurm can't join "any of" with "all of", so such a job might start before the one whose results it needs."""
    own = value_of(phase.options, "dependency")
    if "?" in own and earlier and all(own != value_of(each.options, "dependency") for each in earlier):
        raise ConfigError(
            f'--dependency={own} has a "?", so the job of {phase.name} could not also wait for the job before it. '
            "Give that option for all passes."
        )


def _default_tasks(work: Work, options: Options) -> int:
    cpus = value_of(options, "cpus-per-task")
    cores = max(int(cpus), 1) if cpus.isdecimal() and not work.device else 1
    return min(math.ceil(work.elements / (_ELEMENTS_FOR_A_CORE * cores)), _MOST_DEFAULT_TASKS)


def _can_share_a_job(first: Phase, second: Phase) -> bool:
    if first.tasks > 1 or second.tasks > 1 or first.works[0].device or second.works[0].device:
        return False
    return first.options == second.options or second.works[0].takes == "start"  # which only lists the elements


def most_tasks_within(jobs: int, works: Sequence[Work], sbatch: Sbatch, most_tasks: int) -> int:
    """Return the highest limit on an array's tasks at which all phases together have so many jobs, or else 1."""
    low, high = 1, most_tasks
    while low < high:
        middle = (low + high + 1) // 2
        fits = sum(phase.tasks for phase in cut_into_phases(works, sbatch, middle)) <= jobs
        low, high = (middle, high) if fits else (low, middle - 1)
    return low
