"""What decides how a local run scales, measured with two workers, and the efficiency that follows for many.

The case reads 5 GB. To try it on less: python -m benchmarks.scaling FOLDER GIGABYTES
"""

import json
import math
import shutil
import statistics
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from beam_tok.cores import worker_memory
from beam_tok.output.folder import Folder
from beam_tok.pipeline.plan.workspace import read_plan
from beam_tok.runners.local_graph import BAGS_FOR_A_WORKER
from beam_tok.storage.remote import REQUESTS_AT_ONCE
from benchmarks import agreement, probe
from benchmarks.bench import Bench, Result
from benchmarks.scale import FILE_SIZE, simulated_launch
from benchmarks.timing import Command, compare, measure
from tests.support import tokenizer_folder

SIZE = 5 * 10**9
CORES, LARGE_SIZE = 128, 10**12
_FEW, _MANY = 2, 10  # workers in the runs that show what one costs to start
# Those runs need enough blocks for each worker to get some, and for their shuffles to have relays as a large run's do.
_SMALL_SIZE, _SMALL_BLOCKS = 8_000_000, "block_size=200kB"
_PADDING = 20_000  # parts for each block, in the run that shows what a part costs
_WARM = Command([sys.executable, "-m", "beam_tok.warm"])


class Run(NamedTuple):
    """One probed run, in seconds. The time when no stage with several tasks is running is serial."""

    blocks: int
    size: int  # of the input's files
    tasks: int
    groupings: int
    parts: int  # that the workers sent to shuffles
    seconds: float
    start_up: float  # serial: before the first task
    single_tasks: float  # serial: in the stages that have one task, such as the manifest's, apart from removing files
    removing: float  # serial: the scratch files, in many threads
    removing_cpu: float
    between_tasks: float  # serial: the rest, while only the launcher works
    work_cpu: float  # in the stages that have several tasks
    workers_cpu: float  # in all
    launcher_cpu_before: float  # the first task
    launcher_cpu_after: float

    @property
    def serial(self) -> float:
        return self.start_up + self.single_tasks + self.removing + self.between_tasks


def covered(tasks: list[dict[str, Any]]) -> float:
    """Return for how long at least one of the tasks was running."""
    total = reached = 0.0
    for start, end in sorted((task["start"], task["end"]) for task in tasks):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def _probed(bench: Bench, source: Path, workers: int, *settings: str, padding: int = 0) -> Run:
    """Return the median of each figure. In a single run, one stall of the disk would count as a cost of every block."""
    runs = [_probed_once(bench, source, workers, settings, padding) for _ in range(bench.rounds)]
    return Run._make(map(statistics.median_low, zip(*runs, strict=True)))


def _probed_once(bench: Bench, source: Path, workers: int, settings: tuple[str, ...], padding: int) -> Run:
    flags = (f"--workers={workers}", "--direct_running_mode=multi_processing")
    command, log = bench.ours("scaling", source, *settings, flags=flags), bench.folder / "tasks.jsonl"
    words = [sys.executable, "-m", "benchmarks.probe", log, padding, *command.words[1:]]
    timing = measure(replace(command, words=words))
    lines = list(map(json.loads, log.read_text().splitlines()))
    first, last = (next(line for line in lines if line["kind"] == kind) for kind in ("first_task", "exit"))
    tasks = [line for line in lines if line["kind"] in probe.TASKS]
    elements = Counter(task["subject"] for task in tasks if task["kind"].startswith("process"))
    parallel = [task for task in tasks if elements[task["subject"]] > 1]
    removals = [line for line in lines if line["kind"] == "remove_folder" and line["start"] > first["end"]]
    plan, running = read_plan(Folder.at(bench.out("scaling"))), last["end"] - first["end"]
    assert plan
    return Run(
        blocks=plan.blocks,
        size=sum(path.stat().st_size for path in source.iterdir()),
        tasks=len(tasks),
        groupings=len({task["subject"] for task in tasks if task["kind"] == "process_groups"}),
        parts=sum(task["parts"] for task in tasks),
        seconds=timing.seconds,
        start_up=timing.seconds - running,
        single_tasks=covered(tasks) - covered(parallel) - covered(removals),
        removing=covered(removals),
        removing_cpu=sum(line["cpu"] for line in removals),
        between_tasks=running - covered(tasks),
        work_cpu=sum(task["cpu"] for task in parallel),
        workers_cpu=last["children"],
        launcher_cpu_before=first["cpu"],
        launcher_cpu_after=last["cpu"] - first["cpu"],
    )


class LargeLaunch(NamedTuple):
    seconds: float
    blocks: int
    block_size: int


def _large_launch(bench: Bench) -> LargeLaunch:
    """Plan a job on a simulated listing of the large input."""
    tokenizer, sample = str(tokenizer_folder("gpt2")), str(bench.web.jsonl() / "part-00.jsonl")
    started = time.perf_counter()
    draft, _ = simulated_launch(str(bench.out("large")), tokenizer, sample, LARGE_SIZE // FILE_SIZE, {})
    return LargeLaunch(time.perf_counter() - started, draft.plan.blocks, draft.plan.sources["data"].block_size)


def figures(few: Run, many: Run, padded: Run, whole: Run, large: LargeLaunch) -> Result:
    """Return what was measured, and what follows for the large input. All but `whole` are small runs."""

    def for_a_block(name: str) -> float:
        return float(max(getattr(whole, name) - getattr(few, name), 0) / (whole.blocks - few.blocks))

    fork = max(many.launcher_cpu_before - few.launcher_cpu_before, 0) / (_MANY - _FEW)
    start = max(many.workers_cpu - few.workers_cpu, 0) / (_MANY - _FEW)
    work, launcher = whole.work_cpu * LARGE_SIZE / whole.size, for_a_block("launcher_cpu_after") * large.blocks
    # A shuffle of n blocks has about n√n parts. We take every worker to wait while the launcher handles them.
    growth = large.blocks * (math.sqrt(large.blocks / whole.blocks) if whole.parts else 1)
    parts = whole.parts / whole.blocks * growth
    part = (padded.launcher_cpu_after - few.launcher_cpu_after) / (padded.parts - few.parts) if parts else 0
    serial = whole.serial + large.seconds + CORES * fork + start + part * parts
    serial += for_a_block("single_tasks") * large.blocks + for_a_block("between_tasks") * growth
    serial += whole.removing_cpu * LARGE_SIZE / whole.size / REQUESTS_AT_ONCE
    # After a grouping, each worker gets a few tasks and a last one. Short ones wait for the launcher.
    task = max(many.launcher_cpu_after - few.launcher_cpu_after, 0) / (many.tasks - few.tasks)
    serial += task * whole.groupings * (BAGS_FOR_A_WORKER + 1) * CORES
    waiting = work / large.blocks / 2  # at the end of each stage, a worker waits for half a task
    seconds = serial + max((work + launcher) / CORES + waiting, launcher)
    return {
        "measured: seconds": round(whole.seconds, 1),
        "measured: blocks": whole.blocks,
        "measured: CPU s of parallel work": round(whole.work_cpu, 1),
        "measured: serial s": round(whole.serial, 2),
        "measured: of those, start-up": round(whole.start_up, 2),
        "measured: CPU s to remove scratch": round(whole.removing_cpu, 2),
        "measured: single tasks, ms a block": round(for_a_block("single_tasks") * 1000, 2),
        "measured: between tasks, ms a block": round(for_a_block("between_tasks") * 1000, 2),
        "measured: CPU s to start a worker": round(fork + start, 2),
        "measured: launcher CPU ms a block": round(for_a_block("launcher_cpu_after") * 1000, 2),
        "measured: launcher CPU ms a task": round(task * 1000, 2),
        "measured: parts": whole.parts,
        "measured: launcher CPU µs a part": round(part * 1e6, 2),
        "derived: parts": round(parts),
        "derived: seconds": round(seconds),
        "derived: serial s": round(serial, 1),
        "derived: launcher CPU s": round(launcher, 1),
        "derived: efficiency %": round(100 * work / CORES / seconds, 1),
        "derived: core-hours for 100 TB": round(work * 100e12 / LARGE_SIZE / 3600),
    }


def _recipe(bench: Bench) -> tuple[str, ...]:
    against = {"name": "questions", "path": str(bench.web.questions()), "text_field": "question"}
    steps = ["fineweb", {"decontaminate": {"against": [against]}}, "pii"]
    return f"curate={json.dumps(steps)}", "dedup=near", "shuffle=true"


def scaling(bench: Bench, size: int = SIZE) -> Result:
    """Serial seconds, a worker's start and the launcher's CPU on 5 GB, and from them the efficiency at 128 cores."""
    measure(_WARM)
    large, small, source = _large_launch(bench), bench.web.slice(_SMALL_SIZE), bench.web.varied(size)
    result: Result = {
        "1 TB: seconds to plan": round(large.seconds, 1),
        "1 TB: blocks": large.blocks,
        f"1 TB: GB of memory for {CORES} workers": round(CORES * worker_memory(large.block_size) / 1e9),
    }
    # A smaller input is cut into as many blocks as the usual one, since the launcher's work follows their number.
    cut = () if size == SIZE else (f"block_size={32_000_000 * size // SIZE}",)
    for name, settings in {"plain": (), "recipe": _recipe(bench)}.items():
        few, many = (_probed(bench, small, workers, *settings, _SMALL_BLOCKS) for workers in (_FEW, _MANY))
        padded = _probed(bench, small, _FEW, *settings, _SMALL_BLOCKS, padding=_PADDING)
        own = figures(few, many, padded, _probed(bench, source, _FEW, *settings, *cut), large)
        result |= {f"{name}, {label}": value for label, value in own.items()}
    totals = bench.manifest("scaling")["totals"]
    return result | {"recipe: kept %": round(100 * totals["documents_written"] / totals["documents_read"], 1)}


def one_compressed_file(bench: Bench) -> Result:
    """The web pages as one gzipped file, on two workers and on one, beside the same pages in plain files."""
    measure(_WARM)
    result: Result = {}
    for name, settings in {"plain": (), "recipe": _recipe(bench)}.items():
        commands = {
            f"{name}, 16 files": bench.ours("files", bench.web.jsonl(), *settings),
            f"{name}, one gzipped file": bench.ours("two", bench.web.gzipped(), *settings),
            f"{name}, the same on one worker": bench.ours(
                "one", bench.web.gzipped(), *settings, flags=("--workers=1",)
            ),
        }
        result |= compare(commands, bench.rounds)
        assert bench.manifest("one")["shards"] == bench.manifest("two")["shards"]
        assert agreement.our_ids(bench.out("files")) == agreement.our_ids(bench.out("two"))
    return result


if __name__ == "__main__":
    trial = Bench(Path(sys.argv[1]).absolute(), 1)
    print(json.dumps(scaling(trial, round(float(sys.argv[2]) * 1e9)), indent=1))
    shutil.rmtree(trial.out(""))
