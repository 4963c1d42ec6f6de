"""The folder of one submission, on the shared file system: its script and logs, and what its jobs hand to each other.

task.sh, jobs     the script of all jobs; the record of their ids
logs/             a log for each task
warnings/         the tasks' warnings, for a command that follows the run
finished          written by the last job
work/             orders, notes and the stages' results. It is private, since it holds pickles, and removed at the end
"""

import os
import pickle
import re
import secrets
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Self

import xxhash
from pydantic import BaseModel

from beam_tok.output.folder import SLURM, Folder
from beam_tok.pipeline.passes import AnyJob
from beam_tok.runners.slurm.phases import Work
from beam_tok.runners.stages import Stage
from beam_tok.storage import Storage, absolute, is_local, join
from beam_tok.storage.store import Store, lost

_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
_PLACE = struct.Struct("<QQQ")  # where a share starts and ends in its file, and its checksum


class Submitted(BaseModel):
    """One phase's job or array."""

    name: str
    tasks: int
    id: str
    log: str  # the pattern that sbatch was given

    def log_of(self, task: int) -> str:
        """Return the path of a task's log, as far as it is known before the task starts."""
        known = {"%": "%", "A": self.id, "a": str(task), **({"j": self.id} if self.tasks == 1 else {})}
        return os.path.abspath(re.sub("%(.)", lambda symbol: known.get(symbol[1], symbol[0]), self.log))


class Record(BaseModel):
    launch: str
    undecided: tuple[str, ...]
    options: str  # a digest, since an option may hold a secret
    cluster: str
    phases: int  # how many there are once all are submitted
    job_name: str = ""  # of all jobs, unless the user has chosen names, which other jobs may have too
    jobs: list[Submitted] = []

    @property
    def ids(self) -> list[str]:
        return [job.id for job in self.jobs]


class Orders(NamedTuple):
    """What every task is told."""

    job: AnyJob
    phases: list[tuple[tuple[Work, ...], int]]  # each one's stages and number of tasks
    workers: int | None  # in each task, if the user gave a number
    mode: str  # Beam's --direct_running_mode
    variables: list[str]  # those that hold the config's secrets


class Note(BaseModel):
    """What a task says about itself."""

    log: str = ""
    is_done: bool = False
    error: list[str] = []  # its lines
    error_kind: str = ""
    idle_attempts: int = 0  # how often in a row it has reached its time limit without finishing an element


def folder_for(output: str) -> str:
    """Return the folder of an output's submissions. For an object store, it lies in the working folder."""
    if is_local(output):
        return join(output, SLURM)
    return absolute(f".beam_tok/slurm-{xxhash.xxh3_64_hexdigest(output.encode())}")


@dataclass(frozen=True)
class Submission:
    url: str

    @classmethod
    def new(cls, output: str) -> Self:
        return cls(join(folder_for(output), f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"))

    @classmethod
    def unfinished(cls, output: str) -> list[Self]:
        """Return the output's submissions that have neither finished nor been replaced, the oldest first."""
        folder = folder_for(output)
        names = sorted(filter(_NAME.fullmatch, os.listdir(folder))) if os.path.isdir(folder) else []
        return [each for each in (cls(join(folder, name)) for name in names) if each.has_orders]

    @property
    def has_orders(self) -> bool:
        """Whether its work folder is still in use. A task that is being cancelled may write there afterwards."""
        return self.work.exists("orders")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def script(self) -> str:
        return join(self.url, "task.sh")

    @property
    def logs(self) -> str:
        return join(self.url, "logs")

    @property
    def folder(self) -> Folder:
        return Folder(self.url, Storage())

    @property
    def work(self) -> Folder:
        return Folder(join(self.url, "work"), Storage(), private_root=join(self.url, "work"))

    def create(self, script: str, orders: Orders) -> None:
        with self.folder.explaining("write", "logs"):
            os.makedirs(self.logs)
        self.folder.write("task.sh", os.fsencode(script))
        self._dump("orders", orders)

    def _dump(self, name: str, value: Any) -> None:
        Store(self.work).write(name, [pickle.dumps(value)])

    def orders(self) -> Orders:
        orders: Orders = pickle.loads(Store(self.work).require("orders").pieces[0])
        return orders

    def record(self) -> Record | None:
        return Store(self.folder).read_model("jobs", Record)

    def write_record(self, record: Record) -> None:
        Store(self.folder).write_model("jobs", record)

    def note(self, phase: int, task: int) -> Note:
        return Store(self.work).read_model(f"notes/{phase}/{task}", Note) or Note()

    def write_note(self, phase: int, task: int, note: Note) -> None:
        Store(self.work).write_model(f"notes/{phase}/{task}", note)

    def add_warning(self, text: str) -> None:
        name = f"warnings/{xxhash.xxh3_64_hexdigest(ascii(text).encode())}"
        if not self.folder.exists(name):  # many tasks may give the same one
            self.folder.write(name, os.fsencode(text))

    def warnings(self) -> list[str]:
        return sorted(os.fsdecode(self.folder.read(name)) for name in self.folder.sizes("warnings"))

    @property
    def is_finished(self) -> bool:
        return self.folder.exists("finished")

    def finish(self) -> None:
        self.folder.write("finished", b"")
        self.remove_work()

    def remove_work(self) -> None:
        self.folder.remove_folder("work")

    def checkpoint(self, stage: Stage, task: int) -> tuple[set[int], list[Any]]:
        """Return the numbers of the elements that an earlier attempt of the task finished, and their results."""
        entry = Store(self.work).read(f"{_results(stage, task)}.part")
        return pickle.loads(entry.pieces[0]) if entry else (set(), [])

    def write_checkpoint(self, stage: Stage, task: int, finished: set[int], results: list[Any]) -> None:
        self._dump(f"{_results(stage, task)}.part", (finished, results))

    def has_results(self, stage: Stage, task: int) -> bool:
        return self.work.exists(_results(stage, task))

    def write_results(self, stage: Stage, task: int, shares: Sequence[list[Any]]) -> None:
        """Store a task's results in one file, with a share for each task of the next stage, which reads only that."""
        pieces = [pickle.dumps(share) for share in shares]
        starts = accumulate(map(len, pieces), initial=_PLACE.size * len(pieces))
        places = [
            _PLACE.pack(start, start + len(piece), xxhash.xxh3_64_intdigest(piece))
            for start, piece in zip(starts, pieces, strict=False)
        ]
        self.work.write(_results(stage, task), b"".join([*places, *pieces]))
        self.work.remove(f"{_results(stage, task)}.part")

    def read_results(self, stage: Stage, senders: int, receiver: int) -> Iterator[Any]:
        """Yield a task's share of the results of the stage before its own, always in the same order."""
        work = self.work
        for path in (_results(stage, sender) for sender in range(senders)):
            place = work.read(path, _PLACE.size * receiver, _PLACE.size * (receiver + 1))
            start, end, checksum = _PLACE.unpack(place.ljust(_PLACE.size, b"\0"))
            with work.explaining("read", path):
                fits = start < end <= os.path.getsize(work.url_of(path))
            if not fits or xxhash.xxh3_64_intdigest(piece := work.read(path, start, end)) != checksum:
                raise lost(work, path)
            yield from pickle.loads(piece)


def _results(stage: Stage, task: int) -> str:
    return f"results/{stage.pass_number}-{stage.start}/{task}"
