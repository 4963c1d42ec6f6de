"""The rules by which `datasets` picks a repository's files. Every use of its undocumented API is in this file.

Its public `load_dataset_builder` would list a dataset's first subset whichever one is wanted (all of FineWeb, to read
one small sample), and would contact two hosts besides the Hub.
"""

from collections.abc import Callable
from typing import Any


def patterns_by_split(data_files: Any) -> dict[str, list[str]]:
    """Convert any form of `data_files` to each split's globs. Raise TypeError or ValueError if it is malformed."""
    from datasets.data_files import sanitize_patterns

    return {str(split): list(patterns) for split, patterns in sanitize_patterns(data_files).items()}


def guess_patterns(matching: Callable[[str], list[str]]) -> dict[str, list[str]]:
    """Infer each split's globs from the names of files and folders. The result is empty if no known layout fits."""
    from datasets.data_files import _get_data_files_patterns

    try:
        return {str(split): patterns for split, patterns in _get_data_files_patterns(matching).items()}
    except (FileNotFoundError, ValueError):
        return {}


def ignored_names() -> set[str]:
    from datasets.data_files import FILES_TO_IGNORE

    return set(FILES_TO_IGNORE)


def builder_of(paths: list[str]) -> str | None:
    """Return the name of the `datasets` builder for the most common kind of file, such as text, csv or parquet."""
    from datasets.load import infer_module_for_data_files_list

    builder: str | None = infer_module_for_data_files_list(_without_archives(paths))[0]
    return builder


def of_main_format(paths: list[str]) -> list[str]:
    """Return the paths that the builder for the most common kind of file reads."""
    from datasets.packaged_modules import _MODULE_TO_EXTENSIONS

    builder = builder_of(paths)
    return list(_without_archives(paths).filter(extensions=_MODULE_TO_EXTENSIONS[builder])) if builder else []


def _without_archives(paths: list[str]) -> Any:
    """Return the paths without zip archives, which `datasets` would open to look inside."""
    from datasets.data_files import DataFilesList

    return DataFilesList([path for path in paths if ".zip" not in path.lower()], origin_metadata=[])
