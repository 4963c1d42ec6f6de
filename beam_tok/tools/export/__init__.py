"""Exporting a finished output to another trainer's format. Each format has a module with a `Writer`."""

import os
from collections.abc import Callable
from typing import Any, Protocol

from pydantic import TypeAdapter, ValidationError

import beam_tok
from beam_tok.config.source import StorageOptions
from beam_tok.config.values import Size
from beam_tok.cores import usable_cores
from beam_tok.errors import ConfigError, RunError, listed, suggest
from beam_tok.output.folder import MANIFEST, Folder
from beam_tok.output.ownership import Contents, Export
from beam_tok.tools.export.destination import Destination, FolderCounts
from beam_tok.tools.export.levanter import Levanter
from beam_tok.tools.export.megatron import Megatron
from beam_tok.tools.export.npy import Npy
from beam_tok.tools.export.origin import Origin


class Writer(Protocol):
    """Writes the files of one format."""

    settings: dict[str, Any]  # everything but the shards that the files depend on

    def paths(self) -> list[str]:
        """Return the path of every file that `write` may write."""

    def write(self) -> FolderCounts:
        """Write the files, and return what each folder holds."""


_WRITERS: dict[str, Callable[..., Writer]] = {"megatron": Megatron, "npy": Npy, "levanter": Levanter}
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
) -> Export:
    """Write a finished output into `to` as "megatron", "npy" or "levanter", and return what export.json holds.

    `overwrite` replaces a different export. `flat` puts the npy files of an output with one source and one split
    straight into `to`. `on_progress` gets the share of the shards that has been read. `part_size` is about the
    most that a .bin of Megatron's holds, in bytes or as in "4GB".
    """
    options = {"sequences_per_shard": sequences_per_shard, "write_batch_size": write_batch_size, "flat": flat or None}
    options["part_size"] = None if part_size is None else _in_bytes(part_size)
    given = {name: value for name, value in options.items() if value is not None}
    workers = usable_cores() if workers is None else workers
    _check(format, os.fspath(to), given | {"workers": workers})
    origin = Origin(Folder.at(output, storage_options), workers, on_progress)
    destination = Destination(Folder.at(to, storage_options), origin, overwrite=overwrite)
    destination.check_place()
    writer = _WRITERS[format](origin, destination, **given)
    planned = _planned(origin, format, writer)
    destination.claim(planned)
    folders = {folder: Contents(**counts) for folder, counts in sorted(writer.write().items())}
    found = sum(contents.tokens + contents.tokens_dropped for contents in folders.values())
    if found != origin.manifest.totals.tokens:
        raise _damaged(origin, f"it counts {origin.manifest.totals.tokens:,} tokens, and its shards hold {found:,}")
    return destination.finish(planned.model_copy(update={"folders": folders}))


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
            made_from=origin.digest,
            folders={},
            files=writer.paths(),
        )
    except ValidationError:
        raise _damaged(origin, "a split or source has a name that leads out of the folder") from None


def _damaged(origin: Origin, problem: str) -> RunError:
    return RunError(f"{origin.folder.url_of(MANIFEST)} is damaged: {problem}. Run the job again to write it anew.")
