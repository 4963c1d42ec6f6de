"""Where a path really leads, so that a tool writes nothing among a run's files."""

import contextlib
import os
from pathlib import Path

from beam_tok.errors import BeamTokError
from beam_tok.plan.workspace import Workspace, read_plan
from beam_tok.shards.folder import DATA_FOLDERS, TOKENIZER, WORK, Folder
from beam_tok.storage import is_local, join, protocol_of


def place_of(url: str) -> str:
    """One spelling for each file or folder, past all links, with a closing slash."""
    if is_local(url):
        return join(Path(os.path.normcase(os.path.realpath(url))).as_posix(), "")
    return join(f"{protocol_of(url)}://{url.partition('://')[2].lstrip('/')}", "")


def own_places(output: Folder) -> tuple[str, ...]:
    """The folders of an output that only its run writes to."""
    return tuple(place_of(output.url_of(name)) for name in (*DATA_FOLDERS, TOKENIZER, WORK))


def input_places(output: Folder) -> set[str]:
    """The files that an output's run reads. Only its plan tells, and an output is whole without that."""
    paths: set[str] = set()
    with contextlib.suppress(BeamTokError):
        if plan := read_plan(output):
            paths = {span.file.path for unit in Workspace(output, plan.run).units(plan.pages) for span in unit.spans}
    return set(map(place_of, paths))
