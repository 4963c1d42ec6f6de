"""`ToolJob`, the base class of work on a finished output that any runner can carry out: `verify` and `export`."""

import contextlib
import json
import logging
import math
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import beam_tok
from beam_tok.config.credentials import Access
from beam_tok.corpus.exchange import Exchange
from beam_tok.corpus.operations import Function, Map, Operation, Reduce, Spread, Start, run_in_memory
from beam_tok.errors import ConfigError, RunError
from beam_tok.output.folder import MANIFEST, SLURM, WORK, Folder, digest_of
from beam_tok.output.manifest import Manifest, read_manifest
from beam_tok.output.reader import digest_of_files
from beam_tok.storage.store import Store

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

TASK_BYTES = 256 << 20  # of the output's files, for one task on a cluster
_GRACE_SECONDS = 3  # for the other threads to clean up, after an error or Ctrl-C


@dataclass(frozen=True, eq=False, kw_only=True)
class ToolJob:
    """A small handle that travels to the workers, and gives them its passes. Only its fields are pickled.

    The passes hand their results on through a store. On a cluster, that is a hidden folder in `beside`. A worker loads
    only a summary of the manifest, since the list of shards grows with the corpus, and a task names its own shards.
    """

    command: ClassVar[str]
    if_read_only: ClassVar[tuple[str, ...]] = ()  # advice for when the store can't be written

    folder: Folder  # the output
    beside: Folder
    threads: int | None  # on this machine; None on a cluster
    tasks: int  # the number of shares into which the work is cut
    versions: dict[str, str] = field(default_factory=dict)  # of the libraries that the workers need, on the launcher
    beam_tok_version: str = beam_tok.__version__
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def operations(self) -> dict[str, list[Operation]]:
        """Return the operations of each pass, by its name. A pass must end with a `Reduce` that yields nothing."""
        raise NotImplementedError

    def places(self) -> list[str]:
        """Return the paths and URLs that the workers use."""
        return [self.folder.url, self.beside.url]

    def exchange(self, receivers: int) -> Exchange:
        return Exchange(self.tasks, receivers, None)

    @property
    def scratch(self) -> Folder:
        return Folder(self.beside.url_of(f"{WORK}/{self.command}-{self.name}"), self.beside.storage)

    @property
    def output(self) -> str:
        """The folder below which a runner keeps its own files for the job, as it does below a run's output."""
        return self.scratch.url

    @property
    def access(self) -> Access:
        return Access(self.folder.storage, {"beside": self.beside.storage})

    @cached_property
    def store(self) -> Store:
        return Store(_InMemory() if self.threads else self.scratch)

    @cached_property
    def stopped(self) -> threading.Event:
        """It is set when a job on this machine has failed or was interrupted. A long task looks at it now and then."""
        return threading.Event()

    def save(self, name: str, value: Any) -> None:
        """Store a JSON value, for a later pass or for the launcher."""
        self.store.write(name, [json.dumps(value).encode()])

    def load(self, name: str) -> Any:
        return json.loads(bytes(self.store.require(name).pieces[0]))

    def warn(self, message: str) -> None:
        """Give the user a warning. On a cluster, the launcher logs it when the job has ended."""
        if self.threads:
            logger.warning(message)
        else:
            self.save(f"warnings/{digest_of(ascii(message).encode())}", message)

    @cached_property
    def summary(self) -> Manifest:
        """The manifest. On a cluster's workers, it lacks the lists of files and languages."""
        return Manifest.model_validate(self.load("summary") | {"shards": []})

    @cached_property
    def manifest(self) -> Manifest:
        """The whole manifest, for the operations that list or sum up all tasks."""
        manifest = read_manifest(self.folder)
        if _digest(manifest) != self.load("digest"):
            raise RunError(f"{self.folder.url_of(MANIFEST)} has changed meanwhile. Run the same command again.")
        return manifest

    @cached_property
    def result(self) -> Any:
        """What the last pass has saved under this name."""
        return self.load("result")

    def knowing(self, manifest: Manifest) -> Self:
        """In the launcher, give the job the manifest that has been read there."""
        vars(self).update(manifest=manifest, summary=manifest)
        return self

    @contextlib.contextmanager
    def on_a_cluster(self) -> Iterator[None]:
        """Store what the workers start from. When the block ends, fetch the result and the warnings, and clean up."""
        try:
            self.save("summary", self.manifest.model_dump(mode="json", exclude={"shards", "files", "languages"}))
            self.save("digest", _digest(self.manifest))
        except RunError as error:  # no work has begun, so this is a mistake in the command
            raise ConfigError(str(error), *self.if_read_only) from error
        keeps_logs = False
        try:
            yield
            vars(self)["result"] = self.load("result")
        except Exception:
            keeps_logs = True  # the error names one
            raise
        finally:
            with contextlib.suppress(RunError):  # it must not hide the job's own error
                for message in sorted(self.load(f"warnings/{name}") for name in self.store.below("warnings").names()):
                    logger.warning(message)
                if keeps_logs and self.scratch.sizes(SLURM):
                    self.scratch.remove_all(path for path in self.scratch.sizes("") if "/logs/" not in path)
                else:
                    self.scratch.remove_folder("")
                self.beside.remove_if_empty(WORK)

    def run_here(self) -> None:
        """Run the passes in this process, with threads and without Beam."""
        pool, futures = ThreadPoolExecutor(self.threads), list[Future[list[Any]]]()

        def in_threads(function: Function, elements: Iterable[Any]) -> list[list[Any]]:
            futures[:] = [pool.submit(lambda element: list(function(element)), element) for element in elements]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]

        try:
            for operations in self.operations().values():
                run_in_memory(operations, [], each=in_threads)
        finally:
            self.stopped.set()
            pool.shutdown(wait=False, cancel_futures=True)
            wait([future for future in futures if not future.cancelled()], _GRACE_SECONDS)


def in_parallel(
    name: str,
    tasks: Callable[[], Iterable[T]],
    function: Callable[[T], R],
    finish: Callable[[Iterable[R]], None],
) -> list[Operation]:
    """Return a pass that calls `function` with each of `tasks()`, and then `finish` with all results, in any order."""
    return [
        Start("ListTasks", tasks),
        Spread("SpreadTasks", reads_text=False),
        Map(name, lambda task: [function(task)]),
        Reduce("SumUp", finish),
    ]


def tasks_on_a_cluster(manifest: Manifest) -> int:
    return max(math.ceil(sum(stored.bytes for stored in (*manifest.shards, *manifest.files)) / TASK_BYTES), 1)


def _digest(manifest: Manifest) -> str:
    return digest_of_files([*manifest.shards, *manifest.files])


class _InMemory(dict[str, bytes]):
    """The files of a store that only this process uses."""

    def guard(self) -> None:
        pass

    def url_of(self, path: str) -> str:
        return path

    def write(self, path: str, content: bytes | memoryview) -> None:
        self[path] = bytes(content)

    def read_if_present(self, path: str) -> bytes | None:
        return self.get(path)

    def sizes(self, path: str) -> dict[str, int]:
        return {name: len(content) for name, content in self.items() if name.startswith(f"{path}/")}
