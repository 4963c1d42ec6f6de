"""A real Flink cluster on loopback, with Beam's Python workers in processes of their own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from tests.services.clusters import (
    JVM_FLAGS,
    LOOPBACK,
    free_ports,
    install_engine,
    is_listening,
    kill,
    pip_install,
    service,
    wait_until,
)

FLINK_RELEASE = "1.20.5"
FLINK_VERSION = FLINK_RELEASE.rpartition(".")[0]
SLOTS = 2

# A job names one address for all pools. Each TaskManager finds its own under this name, as it would under localhost.
_POOL_HOST = "worker-pool.test"
_TEMPLATE = Path(__file__).resolve().parents[2] / "templates" / "flink" / "kubernetes.yaml"
_JOB_MANAGER = "org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint"
_TASK_MANAGER = "org.apache.flink.runtime.taskexecutor.TaskManagerRunner"
# Beam's own worker pool, on loopback: `worker_pool_main` would listen on every interface.
_WORKER_POOL = """
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from apache_beam.portability.api import beam_fn_api_pb2_grpc
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

server = grpc.server(ThreadPoolExecutor())
pool = BeamFnExternalWorkerPoolServicer(use_process=True, data_buffer_time_limit_ms=-1)
beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(pool, server)
server.add_insecure_port(sys.argv[1])
server.start()
server.wait_for_termination()
"""
# Flink's start scripts launch two more JVMs only to work these out, so they are given and the scripts are skipped.
_TASK_MANAGER_RESOURCES = {
    "taskmanager.cpu.cores": SLOTS,
    "taskmanager.memory.framework.heap.size": "128m",
    "taskmanager.memory.framework.off-heap.size": "128m",
    "taskmanager.memory.task.heap.size": "1408m",
    "taskmanager.memory.task.off-heap.size": "768m",
    "taskmanager.memory.managed.size": "512m",
    "taskmanager.memory.network.min": "256m",
    "taskmanager.memory.network.max": "256m",
    "taskmanager.memory.jvm-metaspace.size": "512m",
    "taskmanager.memory.jvm-overhead.min": "256m",
    "taskmanager.memory.jvm-overhead.max": "256m",
}


@dataclass(frozen=True)
class Machine:
    """A TaskManager and its worker pool. They work in `folder`, which also holds their temporary files and logs."""

    folder: Path
    task_manager: subprocess.Popen[bytes]
    pool: subprocess.Popen[bytes]

    def kill(self) -> None:
        """End all its processes without warning, and lose its temporary files."""
        kill(self.task_manager)
        kill(self.pool)
        shutil.rmtree(self.folder / "tmp")

    def worker_pids(self) -> list[int]:
        """Return the live Python workers, oldest first. There are none until a job asks for them."""
        workers = []
        for child in psutil.Process(self.pool.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.status() != psutil.STATUS_ZOMBIE:
                    workers.append((child.create_time(), child.pid))
        return [pid for _, pid in sorted(workers)]


@dataclass(frozen=True)
class FlinkCluster:
    """A running cluster. `options` are the Beam flags that a user would give to submit to it."""

    options: list[str]
    rest_url: str
    machines: list[Machine]

    def get(self, path: str) -> Any:
        with urllib.request.urlopen(f"{self.rest_url}/{path}", timeout=60) as reply:
            return json.load(reply)

    def job_server_pids(self) -> list[int]:
        """Return the job servers that submit to this cluster. None should outlive its launch."""
        return [each.pid for each in psutil.process_iter(["cmdline"]) if self.rest_url in (each.info["cmdline"] or ())]


@contextlib.contextmanager
def flink_cluster(
    work_dir: Path, *, machines: int = 1, slots: int = SLOTS, settings: Mapping[str, Any] | None = None
) -> Iterator[FlinkCluster]:
    """Run a JobManager and machines with `slots` each. They meet failures as the templates say, but for `settings`."""
    flink_lib, job_server_jar = install()
    rpc_port, rest_port, pool_port = free_ports(3)
    config = {**_config(rpc_port, rest_port), "taskmanager.numberOfTaskSlots": slots, **(settings or {})}
    folders = [work_dir.resolve() / name for name in ("master", *(f"machine{n}" for n in range(1, machines + 1)))]
    hosts = [f"127.0.0.{number + 1}" for number in range(len(folders))]
    services: dict[Path, subprocess.Popen[bytes]] = {}
    with contextlib.ExitStack() as stack:

        def start(log: Path, command: Sequence[str]) -> subprocess.Popen[bytes]:
            services[log] = stack.enter_context(service(command, log))
            return services[log]

        for folder, host in zip(folders, hosts, strict=True):
            _furnish(folder, host, config)
        start(folders[0] / "jobmanager.log", _flink_command(_JOB_MANAGER, "768m", flink_lib, folders[0]))
        started = [
            Machine(
                folder,
                start(folder / "taskmanager.log", _flink_command(_TASK_MANAGER, "1536m", flink_lib, folder)),
                start(folder / "worker-pool.log", [sys.executable, "-P", "-c", _WORKER_POOL, f"{host}:{pool_port}"]),
            )
            for folder, host in zip(folders[1:], hosts[1:], strict=True)
        ]
        options = _beam_flags(rest_port, pool_port, job_server_jar)
        cluster = FlinkCluster(options, f"http://{LOOPBACK}:{rest_port}", started)
        wait_until(lambda: _slots(cluster) == machines * slots, services)
        wait_until(lambda: all(is_listening(host, pool_port) for host in hosts[1:]), services)
        yield cluster


def install() -> tuple[Path, Path]:
    """Return Flink's `lib` folder and the job server's jar, fetching and building what the cache lacks."""
    return install_engine(f"flink-{FLINK_RELEASE}", _fetch_flink, f"-Dflink={FLINK_VERSION}")


def _fetch_flink(scratch: Path) -> Path:
    pip_install(scratch, f"apache-flink-libraries=={FLINK_RELEASE}")
    return scratch / "pyflink" / "lib"


def _config(rpc_port: int, rest_port: int) -> dict[str, Any]:
    _, deployment = yaml.safe_load_all(_TEMPLATE.read_text())
    template = deployment["spec"]["flinkConfiguration"]
    return {
        **{key: value for key, value in template.items() if key.startswith("restart-strategy.")},
        **dict.fromkeys(("jobmanager.rpc.address", "rest.address", "taskmanager.host"), LOOPBACK),
        **dict.fromkeys(("jobmanager.bind-host", "rest.bind-address", "taskmanager.bind-host"), LOOPBACK),
        **_TASK_MANAGER_RESOURCES,
        "jobmanager.rpc.port": rpc_port,
        "rest.port": rest_port,
        # A TaskManager starts beside the JobManager and may call before it listens; the default wait is 10 s.
        "cluster.registration.error-delay": "200 ms",
    }


def _furnish(folder: Path, pool_host: str, config: Mapping[str, Any]) -> None:
    (folder / "tmp").mkdir(parents=True)
    temporary = dict.fromkeys(("io.tmp.dirs", "web.tmpdir"), str(folder / "tmp"))
    (folder / "config.yaml").write_text(json.dumps({**config, **temporary}, indent=2))
    (folder / "hosts").write_text(f"{LOOPBACK} localhost {socket.gethostname()}\n{pool_host} {_POOL_HOST}\n")


def _flink_command(main_class: str, heap: str, flink_lib: Path, folder: Path) -> list[str]:
    jars = [*flink_lib.glob("flink-dist-*.jar"), *flink_lib.glob("log4j-*.jar")]
    own = [f"-Xmx{heap}", f"-Djdk.net.hosts.file={folder / 'hosts'}", f"-Djava.io.tmpdir={folder / 'tmp'}"]
    return ["java", *JVM_FLAGS, *own, "-cp", os.pathsep.join(map(str, jars)), main_class, "--configDir", str(folder)]


def _beam_flags(rest_port: int, pool_port: int, job_server_jar: Path) -> list[str]:
    return [
        "--runner=FlinkRunner",
        f"--flink_master={LOOPBACK}:{rest_port}",
        f"--flink_version={FLINK_VERSION}",
        f"--flink_job_server_jar={job_server_jar}",
        "--environment_type=EXTERNAL",
        f"--environment_config={_POOL_HOST}:{pool_port}",
    ]


def _slots(cluster: FlinkCluster) -> int:
    try:
        return int(cluster.get("overview")["slots-total"])
    except OSError:
        return 0
