"""Checking a finished output against its manifest, and against its source, as passes that any runner carries out."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from importlib import metadata
from typing import Any, Literal, NamedTuple

import numpy as np

from beam_tok.arrays import Ints, runs_of
from beam_tok.block import Counts, Unit
from beam_tok.config.source import StorageOptions
from beam_tok.corpus.operations import Operation
from beam_tok.errors import ConfigError
from beam_tok.output.folder import DOCUMENTS, MANIFEST
from beam_tok.output.manifest import Shard, StoredFile
from beam_tok.pipeline.tool_job import ToolJob, in_parallel, tasks_on_a_cluster
from beam_tok.runners.tools import ToolRunner
from beam_tok.tools.inspect.output import InspectedOutput
from beam_tok.tools.verify.manifest import (
    check_companions,
    check_file,
    check_listing,
    check_tokenizer,
    content_faults,
    manifest_faults,
)
from beam_tok.tools.verify.shard import IF_IT_STAYS, MAY_READ_DIFFERENTLY, RUN_AGAIN, START_OVER, Problem, Verification
from beam_tok.tools.verify.source import (
    Checklist,
    Compared,
    Comparison,
    Hashed,
    Matches,
    Pick,
    hashes_of,
    pick_documents,
)

_TASKS_FOR_A_THREAD = 16  # so that no thread is left with much to do at the end


def verify_output(
    path: str | os.PathLike[str],
    *,
    against_source: int | Literal["all"] | None = None,
    workers: int | None = None,
    storage_options: StorageOptions | None = None,
    beam_args: Sequence[str] = (),
    scratch: str | os.PathLike[str] | None = None,
    on_submit: Callable[[str], None] | None = None,
) -> Verification:
    """Check every file and count of an output. What is wrong is returned in `problems`, not raised.

    `against_source` also encodes that many documents again, with the reference library. `storage_options` serve for
    both the output and the source. An output that has no readable manifest raises `RunError`.

    `beam_args` choose a runner, as for `run`. On a cluster, the workers hand their findings on through a hidden folder
    in the output, or else in `scratch`. `on_submit` is given the address of a Dataflow job's page.
    """
    count = sys.maxsize if against_source == "all" else against_source
    for name, number in (("against_source", count), ("workers", workers)):
        if number is not None and (type(number) is not int or number < 1):
            raise ConfigError(f"{name} is {number!r}; give a whole number of 1 or more.")
    runner = ToolRunner.choose(beam_args, workers, on_submit)
    output = InspectedOutput(runner.folder(os.fspath(path), storage_options))
    manifest, _ = output.manifest, output.settings  # a damaged manifest raises its error here, not in each check
    if count:
        Comparison(output, count).close()  # it raises an error if the source can't be compared with
    plan = output.plan if count else None
    searches = bool(plan and plan.regroups and manifest.shards)
    tasks = runner.threads * _TASKS_FOR_A_THREAD if runner.threads else tasks_on_a_cluster(manifest)
    job = Verify(
        folder=output.folder,
        beside=runner.folder(os.fspath(scratch or path), storage_options),
        threads=runner.threads,
        tasks=max(tasks, plan.units) if plan and searches else tasks,
        versions={} if runner.threads else _versions(output, compares=bool(count)),
        count=count or 0,
        searches=searches,
        compares_units=bool(count) and not (searches and not output.files_in(DOCUMENTS)),
    )
    with contextlib.closing(job):
        problems, compared = runner.run(job.knowing(manifest))
    return Verification(
        problems=[_with_true_fix(problem, output) for problem in dict.fromkeys(_problems(problems))],
        shards=len(manifest.shards),
        other_files=len(manifest.files),
        documents=manifest.totals.documents_written,
        tokens=manifest.totals.tokens,
        documents_compared=compared,
    )


def _versions(output: InspectedOutput, *, compares: bool) -> dict[str, str]:
    """Return this machine's versions of the libraries that made the output, and that the checks use too."""
    names = set(output.manifest.tokenizer.versions if output.manifest.tokenizer else ())
    if compares and output.plan:
        facts = (fact for source in output.plan.sources.values() for fact in source.depends_on)
        names |= {fact.removeprefix("the version of ") for fact in facts if fact.startswith("the version of ")}
    versions = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):  # not every fact is about a library
            versions[name] = metadata.version(name).partition("+")[0]
    return versions


class _Files(NamedTuple):
    """A run of the manifest's files. The run without any stands for the tokenizer."""

    first: int
    files: list[StoredFile]


class _Checked(NamedTuple):
    first: int
    problems: list[Problem]
    counts: Counts
    documents: list[int]  # of each file, that can be compared with the source


_TOKENIZER = _Files(-1, [])


@dataclass(frozen=True, eq=False, kw_only=True)
class Verify(ToolJob):
    """Each pass saves its findings, and the last one joins them."""

    command = "verify"
    if_read_only = ("For an output that is read-only, give --scratch a folder that all workers can write to.",)

    count: int  # of the documents to compare with the source
    searches: bool  # whether the shards were regrouped, so that their documents may come from any unit
    compares_units: bool  # whether any file to compare was made from one unit

    def operations(self) -> dict[str, list[Operation]]:
        passes = {"CheckFiles": in_parallel("CheckFiles", self._list_files, self._check, self._sum_up)}
        if self.searches:
            passes["PickDocuments"] = in_parallel("HashDocuments", self._regrouped, self._hash, self._save_checklist)
            passes["SearchSource"] = in_parallel("SearchUnit", self._list_units, self._search, self._conclude)
        if self.compares_units:
            passes["CompareWithSource"] = in_parallel("CompareUnit", self._by_unit, self._compare, self._add_up)
        return passes

    def places(self) -> list[str]:
        sources = self._output.plan.config.sources if self.count and self._output.plan else ()
        return [*super().places(), *(path for source in sources for path in source.path)]

    def close(self) -> None:
        if "_comparison" in vars(self):
            self._comparison.close()

    @cached_property
    def _output(self) -> InspectedOutput:
        output = InspectedOutput(self.folder)
        output.manifest = self.summary
        return output

    @cached_property
    def _comparison(self) -> Comparison:
        return Comparison(self._output, self.count, self.stopped.is_set)

    @cached_property
    def _files(self) -> list[StoredFile]:
        return [*self.manifest.shards, *self.manifest.files]

    def _list_files(self) -> Iterator[_Files]:
        yield _TOKENIZER
        sizes = np.array([min(max(stored.bytes, 1), 1 << 36) for stored in self._files], np.int64)  # it may be damaged
        for run in runs_of(sizes, int(sizes.sum()) // self.tasks):
            yield _Files(run.start, self._files[run])

    def _check(self, task: _Files) -> _Checked:
        checked = _Checked(task.first, [] if task.files else check_tokenizer(self._output), Counter(), [])
        for stored in task.files:
            if self.stopped.is_set():
                break
            contents = check_file(self._output, stored)
            checked.counts.update(contents.counts)
            checked.problems.extend(Problem(stored.path, fault) for fault in contents.faults)
            saved = contents.counts.total() if stored.path.startswith(f"{DOCUMENTS}/") else 0
            documents = stored.documents if isinstance(stored, Shard) else saved
            checked.documents.append(0 if contents.faults else documents)
        return checked

    def _sum_up(self, results: Iterable[_Checked]) -> None:
        """Compare the files' counts with the manifest, and pick the documents to compare with the source."""
        tokenizer, *runs = sorted(results, key=lambda each: each.first)
        output, counts = InspectedOutput(self.folder), Counter[tuple[str, str]]()
        output.manifest = self.manifest
        for run in runs:
            counts.update(run.counts)
        problems, faults = [problem for run in runs for problem in run.problems], list(manifest_faults(self.manifest))
        if not problems:  # a damaged file would make every sum look wrong
            faults += content_faults(output, counts)
        problems += [*(Problem(MANIFEST, fault) for fault in faults), *check_listing(output)]
        self.save("problems", [_rows(problems), _rows([*tokenizer.problems, *check_companions(output)])])
        if not self.count:
            return self._finish(Compared(0, []))
        documents = [] if tokenizer.problems else [number for run in runs for number in run.documents]
        whole = [Pick(stored, n, n) for stored, n in zip(self._files, documents, strict=False) if n]
        are_carried = any(source.carried for source in self.manifest.sources.values())  # then the source has no text
        shards = [each for each in whole if isinstance(each.file, Shard)]
        saved = [each for each in whole if not (isinstance(each.file, Shard) or are_carried)]
        places = {id(stored): place for place, stored in enumerate(self._files)}
        for name, own in (("shards", shards), ("saved", saved)):
            self.save(name, [(places[id(pick.file)], *pick[1:]) for pick in pick_documents(own, self.count)])

    def _picks(self, name: str) -> list[Pick]:
        return [Pick(self._files[place], documents, taken) for place, documents, taken in self.load(name)]

    def _regrouped(self) -> Iterator[tuple[int, Pick]]:
        return enumerate(self._picks("shards"))

    def _hash(self, task: tuple[int, Pick]) -> tuple[int, Hashed]:
        return task[0], hashes_of(self._output, task[1])

    def _save_checklist(self, results: Iterable[tuple[int, Hashed]]) -> None:
        if hashed := _in_order(results):
            Checklist.of(hashed).write(self.store, "checklist")
        self.store.write("fingerprints", [each.fingerprints.tobytes() for each in hashed])

    @cached_property
    def _checklist(self) -> Checklist:
        return Checklist.read(self.store, "checklist")

    def _list_units(self) -> Iterator[tuple[int, Unit]]:
        return enumerate(self._comparison.units() if self.load("shards") else ())

    def _search(self, task: tuple[int, Unit]) -> tuple[int, Matches]:
        return task[0], self._comparison.search(task[1], self._checklist, as_ids=True)

    def _conclude(self, results: Iterable[tuple[int, Matches]]) -> None:
        stored: list[Ints] = [np.frombuffer(own, np.uint64) for own in self.store.require("fingerprints").pieces]
        picks = self._picks("shards")
        compared = self._comparison.conclude(picks, stored, _in_order(results)) if picks else Compared(0, [])
        self.save("searched", [compared.documents, _rows(compared.problems)])
        if not self.compares_units:
            self._finish(compared)

    def _by_unit(self) -> Iterator[tuple[int, Unit | None, list[Pick]]]:
        names = ["saved"] if self.searches else ["shards", "saved"]
        groups = [group for name in names for group in self._comparison.by_unit(self._picks(name))]
        return ((number, *group) for number, group in enumerate(groups))

    def _compare(self, task: tuple[int, Unit | None, list[Pick]]) -> tuple[int, Compared]:
        number, unit, picks = task
        compared = self._comparison.compare_unit(unit, picks)
        is_counted = isinstance(picks[0].file, Shard) or self.summary.tokenizer is None
        return number, compared if is_counted else compared._replace(documents=0)

    def _add_up(self, results: Iterable[tuple[int, Compared]]) -> None:
        documents, rows = self.load("searched") if self.searches else (0, [])
        parts = [Compared(documents, _problems(rows)), *_in_order(results)]
        self._finish(Compared(sum(part.documents for part in parts), [one for part in parts for one in part.problems]))

    def _finish(self, compared: Compared) -> None:
        before, after = self.load("problems")
        self.save("result", [[*before, *_rows(compared.problems), *after], compared.documents])


def _in_order(numbered: Iterable[tuple[int, Any]]) -> list[Any]:
    return [result for _, result in sorted(numbered, key=lambda each: each[0])]


def _rows(problems: Iterable[Problem]) -> list[tuple[str, ...]]:
    return list(map(astuple, problems))


def _problems(rows: Iterable[Sequence[str]]) -> list[Problem]:
    return [Problem(*row) for row in rows]


def _with_true_fix(problem: Problem, output: InspectedOutput) -> Problem:
    """Replace a fix that can't work: only a plan of this release, without a user's pipeline, allows a repair."""
    plan = output.plan
    if plan and plan.is_from_older_release and problem.fix == IF_IT_STAYS:
        return replace(problem, fix=MAY_READ_DIFFERENTLY)
    can_be_repaired = plan and not (plan.is_users_pipeline or plan.is_from_older_release)
    return problem if can_be_repaired or not problem.fix.startswith(RUN_AGAIN) else replace(problem, fix=START_OVER)
