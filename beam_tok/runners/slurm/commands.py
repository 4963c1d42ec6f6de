"""Calling Slurm's commands: sbatch, squeue, sinfo, scancel and scontrol. None of this needs Slurm's accounting."""

import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from beam_tok.errors import ConfigError, RunError
from beam_tok.storage.secrets import without_secrets_of

# These would change what a command does for us, or pass the limits of the job that we run in on to the new ones.
_WITHHELD = re.compile(r"S(QUEUE|CANCEL|INFO)_|SBATCH_(WAIT|ARRAY_INX)$|SLURM_(MEM_PER_|CPUS_|ARRAY_|RESTART_COUNT)")
_UNSUCCESSFUL = ("FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "DEADLINE")

# A job that is pending for one of these reasons asks for more than it may ever have.
_NEVER_STARTS = re.compile(r"Partition(TimeLimit|NodeLimit)|(QOS|Assoc)Max\w+Per(Job|Node)|QOSMin|MaxMemPerLimit")


class SlurmError(RunError):
    """One of Slurm's commands has failed. The arguments are the lines that it printed."""

    @property
    def is_submit_limit(self) -> bool:
        """Whether the user would have too many jobs in the queue, by MaxSubmitJobs or one of its relatives."""
        return "SubmitJob" in str(self)


class Queued(NamedTuple):
    """A line of squeue: a job, an array's task, or all tasks of an array that have not started."""

    job: str
    task: str  # an index or a range; "0" for a job that is no array
    state: str
    reason: str

    @property
    def is_unsuccessful(self) -> bool:
        return self.state in _UNSUCCESSFUL

    @property
    def has_ended(self) -> bool:
        return self.state == "COMPLETED" or self.is_unsuccessful

    @property
    def never_starts(self) -> bool:
        return self.state == "PENDING" and _NEVER_STARTS.match(self.reason) is not None


@dataclass(frozen=True)
class Slurm:
    cluster: str = ""  # if the user names one

    def _call(self, command: Sequence[str], given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        environment = {name: value for name, value in os.environ.items() if not _WITHHELD.match(name)}
        environment |= {"SLURM_CLUSTERS": self.cluster} if self.cluster else {}
        try:
            done = subprocess.run(command, input=given, capture_output=True, env=environment)
        except OSError as error:
            raise ConfigError(
                f"Can't run {command[0]}: {error.strerror}. Give the command on a login node of the Slurm cluster, "
                "with Slurm's programs on the PATH."
            ) from None
        if done.returncode:
            text = without_secrets_of(command, os.fsdecode(done.stderr or done.stdout))
            raise SlurmError(*(text.strip().splitlines() or [f"{command[0]} ended with status {done.returncode}."]))
        return done

    def largest_array(self) -> int:
        config = os.fsdecode(self._call(["scontrol", "show", "config"]).stdout)
        limits = re.findall(r"(?:^MaxArraySize\s*=\s*|\bmax_array_tasks=)(\d+)", config, re.M)
        return max(min(map(int, limits), default=1001), 1)

    def try_out(self, options: Sequence[str]) -> str:
        """Return what Slurm says about when and where such a job would start, or raise an error with its objection."""
        said = self._call(["sbatch", "--test-only", *options], b"#!/bin/sh\n").stderr
        return " ".join(re.findall(r"to start at (.*)", os.fsdecode(said)))

    def time_limits(self, partitions: str) -> list[str]:
        command = ["sinfo", "--noheader", f"--partition={partitions}", "--format=|%l"]
        return re.findall(r"^\|(\S+)", os.fsdecode(self._call(command).stdout), re.M)

    def submit(self, arguments: Sequence[str]) -> str:
        printed = os.fsdecode(self._call(["sbatch", "--parsable", *arguments]).stdout)
        if not (ids := re.findall(r"^(\d+)(?:;\S+)?$", printed, re.M)):  # a site's wrapper may print more
            raise SlurmError("sbatch printed no job id.", *printed.splitlines())
        return str(ids[-1])

    def queue(self, jobs: Sequence[str], marker: str) -> list[Queued]:
        """List those of the jobs that Slurm still knows. Their script's path has the marker, since ids are reused."""
        command = ["squeue", "--noheader", "--all", "--states=all", "--format=%F|%K|%T|%r|%o"]
        try:
            lines = os.fsdecode(self._call([*command, f"--jobs={','.join(jobs)}"]).stdout).splitlines() if jobs else []
        except SlurmError as error:
            if "Invalid job id" not in str(error):  # which squeue says of a single job that it has forgotten
                raise
            lines = []
        rows = (line.split("|", 4) for line in lines if marker in line)
        return [Queued(job, task.replace("N/A", "0"), state, reason) for job, task, state, reason, _ in rows]

    def cancel(self, jobs: Iterable[str]) -> None:
        if ids := list(jobs):
            self._call(["scancel", "--quiet", *ids])

    def requeue(self, job: str) -> None:
        self._call(["scontrol", "requeue", job])
