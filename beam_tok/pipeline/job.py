"""`Job`, the small handle to a stored plan that the launcher sends to every worker.

The plan itself stays out of Beam's graph, because a Dataflow graph may have only 10 MB.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace

from beam_tok.config.credentials import Access
from beam_tok.errors import RunError
from beam_tok.output.folder import PLAN, Folder
from beam_tok.output.manifest import Manifest, read_manifest
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.plan.owner import OWNER, while_owned
from beam_tok.pipeline.plan.resume import HOW_TO_ABANDON
from beam_tok.pipeline.plan.workspace import Workspace, read_plan
from beam_tok.storage import Storage, absolute, is_local
from beam_tok.storage.permissions import own_name

logger = logging.getLogger(__name__)

HANDED_OVER = "handed_over"  # the folder of a cluster's scratch space in which blocks wait for a worker


@dataclass(frozen=True)
class Local:
    """How the local runner carries out a run, or a Slurm task's share of one. None of it changes the bytes."""

    threads: int  # for each call to the tokenizer, or in a process that runs a model, to that
    exchange: str = ""  # the folder for a shuffle's files, if other machines must see them too


@dataclass(frozen=True, eq=False)
class Job:
    """A stored plan. It is small and holds no secret; `beam_tok.prepare` makes one."""

    output: str
    run: str
    launch: str
    access: Access
    versions: dict[str, str]  # of the tokenizer's and the steps' libraries, on the launcher
    beam_tok_version: str
    resumes: bool = False
    appends: bool = False  # the manifest from before the append stays until the run is finished
    undecided: tuple[str, ...] = ()  # the steps that still need passes of their own, by their names in the list
    has_last_pass: bool = True  # otherwise it only trains a tokenizer
    local: Local | None = None

    @property
    def workspace(self) -> Workspace:
        return Workspace(while_owned(Folder(self.output, self.access.storage), self.launch), self.run)

    def read_plan(self) -> Plan:
        folder = self.workspace.folder
        plan = read_plan(folder)
        if plan is None and not folder.exists(OWNER):
            raise RunError(
                f"There is no plan under {self.output}. Every worker must see the output that the launcher wrote to: "
                "use an object store or a shared mount."
            )
        folder.guard()
        if plan is None:
            raise self.workspace.lost(PLAN)
        return plan

    def read_manifest(self) -> Manifest:
        """Return the manifest, once the pipeline has finished."""
        return read_manifest(self.workspace.folder)

    @property
    def spill_folder(self) -> Folder:
        return spill_folder(self.workspace.folder, self.run)

    @property
    def exchange_folder(self) -> Folder:
        if self.local and self.local.exchange:
            return Folder(self.local.exchange, Storage(), self.workspace.folder.guard)
        return replace(self.spill_folder, url=self.spill_folder.url_of("exchange"))

    @property
    def has_one_pool(self) -> bool:
        """Whether one pool on this machine does all the work."""
        return self.local is not None and not self.local.exchange

    def clear_exchanges(self) -> None:
        if self.local:
            self.exchange_folder.remove_folder("")
        else:
            self.workspace.folder.remove_folder(self.workspace.path(f"scratch/{HANDED_OVER}"))

    @property
    def passes_path(self) -> str:
        """The folder that holds an empty file for each pass that this launch has begun."""
        return self.workspace.path(f"scratch/passes/{self.launch}")

    def note_end(self) -> None:
        """Record that this launch has no workers left, so that a different run may take an output that is empty."""
        with contextlib.suppress(RunError):
            self.workspace.note_end(self.launch)

    @contextlib.contextmanager
    def noting_failure(self, *, runs_here: bool) -> Iterator[None]:
        """Record the end of a launch that fails.

        Ctrl-C is no such end on a cluster, whose job keeps running. Nor is it one while a step's own pass is left,
        because a different run must not discard that step's work.
        """
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception) or (runs_here and not self.undecided):
                self.note_end()
            if self.appends:
                logger.warning(
                    f"The append is not finished, and {self.output} reads as it did before. "
                    f"The same command resumes it. {HOW_TO_ABANDON}"
                )
            raise


def spill_folder(output: Folder, run: str) -> Folder:
    """Return a run's folder on this machine's disk: in a local output, or else in the temporary folder."""
    if is_local(output.url):
        return Folder(output.url_of(Workspace(output, run).path("scratch")), Storage(), output.guard)
    url = absolute(os.path.join(tempfile.gettempdir(), own_name(f"beam-tok-{run}")))
    return Folder(url, Storage(), output.guard, private_root=url)
