"""Running one step as the chain would, without a job."""

import tempfile
from pathlib import Path

import pyarrow as pa


class LocalLaunch:
    def read(self, path):
        return Path(path).read_bytes()


def loaded(step, folder):
    """The step's judge, with its files packed into a new folder in this one."""
    folder, paths = Path(tempfile.mkdtemp(dir=folder)), {}
    for name, content in step.pack_files(LocalLaunch()).items():
        (folder / name).write_bytes(content)
        paths[name] = str(folder / name)
    return step.load(paths)


def table_of(columns):
    """Columns of strings, as a slice: a step that ignores a column's offset gets the wrong rows."""
    padded = {name: pa.array(["before", *values, "after"], pa.large_string()) for name, values in columns.items()}
    table = pa.table(padded)
    return table.slice(1, len(table) - 2)


def reasons_of(outcome):
    """For each document, the first reason that marks it, or None."""
    rows = zip(*outcome.drops.values(), strict=True)
    return [next((reason for reason, mark in zip(outcome.drops, row, strict=True) if mark), None) for row in rows]
