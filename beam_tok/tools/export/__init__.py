"""Exporting a finished output to another trainer's format, as passes that any runner carries out.

Each format has a module with a `Writer`.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any, Protocol, Self

from pydantic import TypeAdapter, ValidationError

import beam_tok
from beam_tok.config.source import StorageOptions
from beam_tok.config.values import Size
from beam_tok.cores import usable_memory
from beam_tok.corpus.operations import Operation
from beam_tok.errors import ConfigError, RunError, listed, suggest
from beam_tok.output.folder import MANIFEST, WORK
from beam_tok.output.manifest import Shard
from beam_tok.output.ownership import Contents, Export
from beam_tok.output.reader import Output, digest_of_files
from beam_tok.pipeline.tool_job import ToolJob, in_parallel, tasks_on_a_cluster
from beam_tok.runners.tools import ToolRunner
from beam_tok.tools.export.destination import Destination, Files, stored_checksum
from beam_tok.tools.export.levanter import Levanter
from beam_tok.tools.export.megatron import Megatron
from beam_tok.tools.export.npy import Npy
from beam_tok.tools.export.origin import Origin, PartCounts, Piece


class Writer(Protocol):
    """Writes the files of one format. Making one is cheap, and `write` needs nothing but its task."""

    settings: dict[str, Any]  # everything but the shards that the files depend on
    memory: int  # the bytes that a task needs for its files, if the user's options decide that
    separates: bool  # whether it takes the pieces of mixed shards that were separated by source

    def check(self, url: str) -> None:
        """Raise an error if the output can't be exported, and warn of what the user has to know."""

    def tasks(self, pieces: Sequence[Piece]) -> Iterable[Any]:
        """Divide the work. The files don't depend on how it is divided."""

    def paths_of(self, task: Any) -> list[str]:
        """Return the path of every file that `write` may write for a task."""

    def last_paths(self) -> list[str]:
        """Return the path of every file that `finish` may write."""

    def write(self, task: Any, files: Files) -> PartCounts:
        """Write a task's files, and return what they hold."""

    def finish(self, parts: PartCounts, files: Files) -> None:
        """Write the files that list all parts."""


_WRITERS: dict[str, Callable[..., Writer]] = {"megatron": Megatron, "npy": Npy, "levanter": Levanter}
_CHECKS_FOR_A_TASK = 4  # files differ in size, so smaller shares end more evenly
_STORE = re.compile(rf"{re.escape(WORK)}/export-[0-9a-f]{{32}}(?=/)")
_FORMAT_OF_OPTION = {
    "sequences_per_shard": "npy",
    "flat": "npy",
    "write_batch_size": "levanter",
    "part_size": "megatron",
}


def export(
    output: str | os.PathLike[str],
    *,
    format: str,
    to: str | os.PathLike[str],
    sequences_per_shard: int | None = None,
    write_batch_size: int | None = None,
    flat: bool = False,
    workers: int | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
    on_progress: Callable[[float], None] | None = None,
    part_size: int | str | None = None,
    beam_args: Sequence[str] = (),
    on_submit: Callable[[str], None] | None = None,
) -> Export:
    """Write a finished output into `to` as "megatron", "npy" or "levanter", and return what export.json holds.

    `overwrite` replaces a different export. `flat` puts the npy files of an output with one source and one split
    straight into `to`. `on_progress` gets the share of the shards that has been read. `part_size` is about the
    most that a .bin of Megatron's holds, in bytes or as in "4GB".

    `beam_args` choose a runner, as for `run`. A cluster reports no progress, but `on_submit` is given the address of a
    Dataflow job's page.
    """
    options = {"sequences_per_shard": sequences_per_shard, "write_batch_size": write_batch_size, "flat": flat or None}
    options["part_size"] = None if part_size is None else _in_bytes(part_size)
    given = {name: value for name, value in options.items() if value is not None}
    _check(format, os.fspath(to), given | ({} if workers is None else {"workers": workers}))
    runner = ToolRunner.choose(beam_args, workers, on_submit)
    source = Output(runner.folder(os.fspath(output), storage_options))
    manifest, _ = source.manifest, source.tokenizer  # an output without tokens is refused before anything is written
    job = Exporting(
        folder=source.folder,
        beside=runner.folder(os.fspath(to), storage_options),
        threads=runner.threads,
        tasks=runner.threads or tasks_on_a_cluster(manifest),
        format=format,
        options=given,
        overwrite=overwrite,
    )
    job = job.knowing(manifest).checked().knowing(manifest)
    job.origin.on_progress = on_progress
    return Export.model_validate(runner.run(job))


@dataclass(frozen=True, eq=False, kw_only=True)
class Exporting(ToolJob):
    """An export to the folder `beside`."""

    command = "export"

    format: str
    options: dict[str, Any]
    overwrite: bool
    follows_another: bool = False  # whether the folder may hold files of an earlier export
    separates: bool = False  # whether mixed shards are first separated by source

    def checked(self) -> Self:
        """In the launcher, check all that needs no file's content. Return the job with the passes that it needs."""
        destination = Destination(self.beside, self.origin, overwrite=self.overwrite)
        destination.check_place()
        self._writer.check(self.beside.url)
        destination.check(_planned(self.origin, self.format, self._writer))
        return replace(
            self,
            threads=self.threads and min(self.threads, max(usable_memory() // max(self._writer.memory, 1), 1)),
            versions={"tensorstore": version("tensorstore")} if self.format == "levanter" else {},
            follows_another=bool(destination.recorded()),
            separates=self._writer.separates and bool(self.origin.runs_to_separate()),
        )

    def operations(self) -> dict[str, list[Operation]]:
        passes = {}
        if self.follows_another:
            passes["CheckEarlierExport"] = in_parallel("Checksum", self._list_earlier, self._checksums, self._claim)
        if self.separates:
            passes["SeparateSources"] = in_parallel("Separate", self._list_runs, self._separate, self._save_pieces)
        return passes | {"Export": in_parallel("WriteFiles", self._list_tasks, self._write, self._finish)}

    @cached_property
    def origin(self) -> Origin:
        return Origin(self)

    @cached_property
    def _writer(self) -> Writer:
        return _WRITERS[self.format](self.origin, **self.options)

    def _destination(self) -> Destination:
        return Destination(self.beside, self.origin, overwrite=self.overwrite, warn=self.warn)

    def _list_earlier(self) -> Iterator[list[str]]:
        paths, tasks = self._destination().recorded(), self.tasks * _CHECKS_FOR_A_TASK
        return (paths[first::tasks] for first in range(min(tasks, len(paths))))

    def _checksums(self, paths: list[str]) -> dict[str, str]:
        found = ((path, stored_checksum(self.beside, path)) for path in paths if not self.stopped.is_set())
        return {path: checksum for path, checksum in found if checksum}

    def _claim(self, results: Iterable[dict[str, str]]) -> None:
        """Make room for the export, but only once: a runner may repeat this when new files have been written."""
        if self.store.read("claimed"):
            return
        checksums = {path: checksum for own in results for path, checksum in own.items()}
        files = self._destination().claim(_planned(self.origin, self.format, self._writer), checksums)
        stores = {match[0] for path in self.beside.sizes(WORK) if (match := _STORE.match(path))}
        for path in stores - {f"{WORK}/{self.command}-{self.name}"}:  # their launchers were killed
            self.beside.remove_folder(path)
        self.save("claimed", [files.found, sorted(files.kept), sorted(files.intact)])

    def _claimed(self) -> Files:
        self._claim([])
        found, kept, intact = self.load("claimed")
        return Files(self.beside, found, set(kept), set(intact))

    def _list_runs(self) -> Iterator[tuple[int, list[Shard]]]:
        self._claim([])
        return enumerate(self.origin.runs_to_separate())

    def _separate(self, task: tuple[int, list[Shard]]) -> list[Piece]:
        return self.origin.separate(*task)

    def _save_pieces(self, results: Iterable[list[Piece]]) -> None:
        self.save("separated", [piece for pieces in results for piece in pieces])

    def _list_tasks(self) -> Iterator[tuple[int, Any, Files]]:
        files, pieces = self._claimed(), [Piece(*row) for row in self.load("separated")] if self.separates else []
        for number, task in enumerate(self._writer.tasks(pieces)):
            yield number, task, files.only(self._writer.paths_of(task))

    def _write(self, numbered: tuple[int, Any, Files]) -> tuple[int, PartCounts, dict[str, str]]:
        number, task, files = numbered
        return number, self._writer.write(task, files), files.written

    def _finish(self, results: Iterable[tuple[int, PartCounts, dict[str, str]]]) -> None:
        files, parts, by_folder = self._claimed(), PartCounts(), defaultdict[str, Counter[str]](Counter)
        for _, own, written in sorted(results, key=lambda each: each[0]):
            parts |= own
            files.written.update(written)
        for part, counts in parts.items():
            by_folder[part.folder].update(counts)
        folders = {folder: Contents(**counts) for folder, counts in sorted(by_folder.items())}
        found, stated = sum(own.tokens + own.tokens_dropped for own in folders.values()), self.summary.totals.tokens
        if found != stated:
            raise _damaged(self.origin, f"it counts {stated:,} tokens, and its shards hold {found:,}")
        self._writer.finish(parts, files)
        export = _planned(self.origin, self.format, self._writer).model_copy(update={"folders": folders})
        self.save("result", self._destination().finish(export, files).model_dump(mode="json"))


def _in_bytes(part_size: int | str) -> int:
    try:
        return TypeAdapter(Size).validate_python(part_size)
    except ValidationError:
        raise ConfigError(
            f"--part-size is {part_size!r:.80}; give a size from 1 byte to 1,000,000 TB, such as 4GB or 500MiB."
        ) from None


def _check(format: str, to: str, numbers: dict[str, int]) -> None:
    if format not in _WRITERS:
        raise ConfigError(f'There is no format "{format}". Give one of {listed(_WRITERS)}.{suggest(format, _WRITERS)}')
    if not to:
        raise ConfigError("--to is empty. Give it a folder.")
    for name, number in numbers.items():
        flag = "--" + name.replace("_", "-")
        if number < 1:
            raise ConfigError(f"{flag} is {number}; set it to 1 or more.")
        if _FORMAT_OF_OPTION.get(name, format) != format:
            raise ConfigError(f"{flag} belongs to the {_FORMAT_OF_OPTION[name]} format. Leave it out for {format}.")


def _planned(origin: Origin, format: str, writer: Writer) -> Export:
    """Return what export.json will hold, except for the counts and the checksums."""
    try:
        return Export(
            beam_tok_version=beam_tok.__version__,
            format=format,
            settings=writer.settings,
            made_from=digest_of_files(origin.shards),
            folders={},
            files=[*writer.last_paths(), *(path for task in writer.tasks([]) for path in writer.paths_of(task))],
        )
    except ValidationError:
        raise _damaged(origin, "a split or source has a name that leads out of the folder") from None


def _damaged(origin: Origin, problem: str) -> RunError:
    return RunError(f"{origin.folder.url_of(MANIFEST)} is damaged: {problem}. Run the job again to repair it.")
