"""A real Slurm cluster of two nodes on loopback, from Debian's packages. It needs root, but no systemd or cgroups."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import filelock

from tests.support import CACHE

NODES = ("node1", "node2")
LARGEST_ARRAY = 4
_PACKAGES = {"slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client", "munged": "munge"}

# Each node claims four cores and a GPU that the machine need not have. Jobs start as soon as they can.
_CONFIG = """
ClusterName=tests
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory,CR_LLN
DefMemPerCPU=2000
GresTypes=gpu
MaxArraySize={largest_array}
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 RealMemory=16000
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 RealMemory=16000 Gres=gpu:1
PartitionName=main Nodes=ALL Default=YES MaxTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@dataclass(frozen=True)
class Cluster:
    folder: Path

    @property
    def environment(self):
        return {**os.environ, "SLURM_CONF": str(self.folder / "slurm.conf")}

    def call(self, *command):
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def queue(self, format="%i"):
        return self.call("squeue", "--noheader", "--array", f"--format={format}").splitlines()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return result


def _install():
    if missing := [package for program, package in _PACKAGES.items() if not shutil.which(program)]:
        environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        install = ["apt-get", "install", "-qq", "--yes", "--no-install-recommends", *missing]
        subprocess.run(install, env=environment, check=True, stdout=subprocess.DEVNULL)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def _daemon(cluster, name, *command):
    with open(cluster.folder / f"{name}.log", "wb") as log:
        process = subprocess.Popen(command, env=cluster.environment, stdout=log, stderr=log, start_new_session=True)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()


@contextlib.contextmanager
def slurm_cluster():
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(CACHE / "slurm.lock"):  # each process of pytest has a cluster of its own
        _install()
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, contextlib.ExitStack() as daemons:
        cluster, folder = Cluster(Path(name)), Path(name)
        folder.chmod(0o755)  # munged refuses a socket that others can't reach
        config = _CONFIG.format(folder=folder, ports=_free_ports(3), largest_array=LARGEST_ARRAY)
        (folder / "slurm.conf").write_text(config)
        (folder / "gres.conf").write_text("NodeName=node2 Name=gpu File=/dev/null\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        # They stop in the opposite order, and Slurm's daemons need munged until then.
        daemons.enter_context(
            _daemon(cluster, "munged", "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        )
        wait_until((folder / "munge.socket").exists)
        daemons.enter_context(_daemon(cluster, "slurmctld", "slurmctld", "-D"))
        for node in NODES:
            daemons.enter_context(_daemon(cluster, node, "slurmd", "-D", "-N", node))
        wait_until(lambda: cluster.call("sinfo", "-h", "-p", "main", "-o", "%D %t").strip() == "2 idle", 30)
        try:
            yield cluster
        finally:
            cancel_all(cluster)


def cancel_all(cluster):
    if jobs := cluster.queue():
        cluster.call("scancel", *jobs)
    wait_until(lambda: not cluster.queue())
