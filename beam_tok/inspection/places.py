"""Where a path really leads, so that a tool writes nothing among a run's files."""

import contextlib

from beam_tok.errors import BeamTokError
from beam_tok.plan.workspace import Workspace, read_plan
from beam_tok.shards.folder import DATA_FOLDERS, TOKENIZER, WORK, Folder
from beam_tok.storage import join
from beam_tok.storage.urls import real_places


def place_of(url: str) -> str:
    """One spelling for each file or folder, past all links, with a closing slash."""
    return join(real_places([url])[0], "")


def own_places(output: Folder) -> tuple[str, ...]:
    """The folders of an output that only its run writes to."""
    return tuple(place_of(output.url_of(name)) for name in (*DATA_FOLDERS, TOKENIZER, WORK))


def input_places(output: Folder) -> set[str]:
    """The files that an output's run reads. Only its plan tells, and an output is whole without that."""
    paths: set[str] = set()
    with contextlib.suppress(BeamTokError):
        if plan := read_plan(output):
            paths = {span.file.path for unit in Workspace(output, plan.run).units(plan) for span in unit.spans}
    return {join(place, "") for place in real_places(paths)}
