"""A real Flink cluster on loopback, with Beam's Python workers in processes of their own."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

CACHE = Path.home() / ".cache" / "beam-tok-tests"
FLINK_RELEASE = "1.20.5"
FLINK_VERSION = FLINK_RELEASE.rpartition(".")[0]
SLOTS = 2

_LOOPBACK = "127.0.0.1"
_POM = Path(__file__).parent / "job_server" / "pom.xml"
_START_TIMEOUT_SECONDS = 180
_JOB_MANAGER = "org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint"
_TASK_MANAGER = "org.apache.flink.runtime.taskexecutor.TaskManagerRunner"
_OPENED_PACKAGES = (
    *("java.io", "java.lang", "java.lang.reflect", "java.net", "java.nio", "java.text", "java.time", "java.util"),
    *("java.util.concurrent", "java.util.concurrent.atomic", "java.util.concurrent.locks"),
    *("sun.net.util", "sun.nio.ch"),
)
_JVM_FLAGS = (
    # These JVMs are short-lived and share few cores with the workers: the optimizing compiler costs more than it gains.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.apache.logging.log4j.level=INFO",
    *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED_PACKAGES),
)
# Flink's start scripts launch two more JVMs only to work these out, so they are given and the scripts are skipped.
_TASK_MANAGER_RESOURCES = {
    "taskmanager.numberOfTaskSlots": SLOTS,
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
class FlinkCluster:
    """A running cluster. `options` are the Beam flags that a user would give to submit to it."""

    options: list[str]
    rest_url: str
    pool_pid: int
    work_dir: Path  # the workers' working folder

    def worker_pids(self) -> list[int]:
        """Return the live Python workers, oldest first. There are none until a job asks for them."""
        workers = []
        for child in psutil.Process(self.pool_pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.status() != psutil.STATUS_ZOMBIE:
                    workers.append((child.create_time(), child.pid))
        return [pid for _, pid in sorted(workers)]

    def job_server_pids(self) -> list[int]:
        """Return the job servers that submit to this cluster. None should outlive its launch."""
        return [each.pid for each in psutil.process_iter(["cmdline"]) if self.rest_url in (each.info["cmdline"] or ())]


@contextlib.contextmanager
def flink_cluster(work_dir: Path) -> Iterator[FlinkCluster]:
    """Run a JobManager, a TaskManager with two slots and a worker pool. Each writes `NAME.log` in `work_dir`."""
    flink_lib, job_server_jar = install()
    work_dir = work_dir.resolve()
    rpc_port, rest_port, pool_port = _free_ports(3)
    _write_config(work_dir, rpc_port, rest_port)
    commands = {
        "jobmanager": _flink_command(_JOB_MANAGER, "768m", flink_lib, work_dir),
        "taskmanager": _flink_command(_TASK_MANAGER, "1536m", flink_lib, work_dir),
        "worker-pool": [sys.executable, "-P", __file__, str(pool_port)],
    }
    rest_url = f"http://{_LOOPBACK}:{rest_port}"
    with contextlib.ExitStack() as stack:
        services = {name: stack.enter_context(_service(name, command, work_dir)) for name, command in commands.items()}
        _wait_until(lambda: _has_all_slots(rest_url) and _is_listening(pool_port), services, work_dir)
        options = _beam_flags(rest_port, pool_port, job_server_jar)
        yield FlinkCluster(options, rest_url, services["worker-pool"].pid, work_dir)


def install() -> tuple[Path, Path]:
    """Return Flink's `lib` folder and the job server's jar, fetching and building what the cache lacks."""
    require("java", "Java 17 (Debian: openjdk-17-jdk-headless)")
    recipe = hashlib.sha256(_POM.read_bytes()).hexdigest()[:12]
    with ThreadPoolExecutor() as threads:
        flink = threads.submit(cached, f"flink-{FLINK_RELEASE}", _fetch_flink)
        job_server = threads.submit(cached, f"job-server-{recipe}", _build_job_server)
    return flink.result(), job_server.result() / "job-server.jar"


def cached(name: str, build: Callable[[Path], Path]) -> Path:
    """Return the cache's folder `name`. If it is missing, `build` makes it inside a scratch folder and returns it."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            built = build(Path(scratch))
            try:
                built.rename(folder)
            except OSError:
                # Another test process may have finished the same build first.
                if not folder.exists():
                    raise
    return folder


def run_tool(*command: str | Path) -> str:
    """Run a command and return what it printed. A failure shows the end of its output."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def pip_install(target: Path, requirement: str) -> None:
    """Install a Python package into a folder of its own, leaving this environment as it is."""
    uv = ["uv", "pip", "install", "--system-certs", "--python", sys.executable]
    installer = uv if shutil.which("uv") else [sys.executable, "-m", "pip", "install"]
    run_tool(*installer, "--target", target, requirement)


def require(program: str, package: str) -> None:
    """Stop with advice if `program` is not on PATH."""
    if shutil.which(program) is None:
        raise RuntimeError(f"The Flink tests need {program}, which is not on PATH. Install {package}.")


def _fetch_flink(scratch: Path) -> Path:
    pip_install(scratch, f"apache-flink-libraries=={FLINK_RELEASE}")
    return scratch / "pyflink" / "lib"


def _build_job_server(scratch: Path) -> Path:
    require("mvn", "Maven (Debian: maven)")
    shutil.copy(_POM, scratch)
    run_tool("mvn", "--batch-mode", "--quiet", "-Dmaven.artifact.threads=16", "--file", scratch / "pom.xml", "package")
    return scratch / "target"


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _write_config(work_dir: Path, rpc_port: int, rest_port: int) -> None:
    temp = work_dir / "tmp"
    temp.mkdir(parents=True, exist_ok=True)
    settings = {
        **dict.fromkeys(("jobmanager.rpc.address", "rest.address", "taskmanager.host"), _LOOPBACK),
        **dict.fromkeys(("jobmanager.bind-host", "rest.bind-address", "taskmanager.bind-host"), _LOOPBACK),
        **_TASK_MANAGER_RESOURCES,
        "jobmanager.rpc.port": rpc_port,
        "rest.port": rest_port,
        "io.tmp.dirs": str(temp),
        "web.tmpdir": str(temp),
        # The TaskManager starts beside the JobManager and may call before it listens; the default wait is 10 s.
        "cluster.registration.error-delay": "200 ms",
        # A Beam batch job can't ask Flink 1.20 for retries: only the cluster's own setting counts.
        "restart-strategy.type": "fixed-delay",
        "restart-strategy.fixed-delay.attempts": 3,
        "restart-strategy.fixed-delay.delay": "5 s",
    }
    (work_dir / "config.yaml").write_text(json.dumps(settings, indent=2))


def _flink_command(main_class: str, heap: str, flink_lib: Path, work_dir: Path) -> list[str]:
    jars = [*flink_lib.glob("flink-dist-*.jar"), *flink_lib.glob("log4j-*.jar")]
    class_path = os.pathsep.join(map(str, jars))
    return ["java", *_JVM_FLAGS, f"-Xmx{heap}", "-cp", class_path, main_class, "--configDir", str(work_dir)]


def _beam_flags(rest_port: int, pool_port: int, job_server_jar: Path) -> list[str]:
    return [
        "--runner=FlinkRunner",
        f"--flink_master={_LOOPBACK}:{rest_port}",
        f"--flink_version={FLINK_VERSION}",
        f"--flink_job_server_jar={job_server_jar}",
        "--environment_type=EXTERNAL",
        f"--environment_config={_LOOPBACK}:{pool_port}",
    ]


@contextlib.contextmanager
def _service(name: str, command: Sequence[str], work_dir: Path) -> Iterator[subprocess.Popen[bytes]]:
    # The pool starts each worker as plain `python`, which must be this interpreter.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with (work_dir / f"{name}.log").open("wb") as log:
        process = subprocess.Popen(
            command, cwd=work_dir, env={**os.environ, "PATH": path}, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        # The service leads a process group of its own, so this also ends the pool's workers, and nothing else.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until(ready: Callable[[], bool], services: Mapping[str, subprocess.Popen[bytes]], work_dir: Path) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while not ready():
        for name, process in services.items():
            if process.poll() is not None:
                log = (work_dir / f"{name}.log").read_text(errors="replace")
                raise RuntimeError(f"The {name} exited with status {process.returncode}:\n{log[-4000:]}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"Flink was not ready after {_START_TIMEOUT_SECONDS} s. See the logs in {work_dir}.")
        time.sleep(0.1)


def _has_all_slots(rest_url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{rest_url}/overview", timeout=5) as reply:
            return bool(json.load(reply)["slots-total"] == SLOTS)
    except OSError:
        return False


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((_LOOPBACK, port)) == 0


def _serve_worker_pool(port: int) -> None:
    """Serve Beam's own worker pool on loopback; `worker_pool_main` would listen on every interface."""
    import grpc
    from apache_beam.portability.api import beam_fn_api_pb2_grpc
    from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

    server = grpc.server(ThreadPoolExecutor())
    pool = BeamFnExternalWorkerPoolServicer(use_process=True, data_buffer_time_limit_ms=-1)
    beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(pool, server)
    server.add_insecure_port(f"{_LOOPBACK}:{port}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    _serve_worker_pool(int(sys.argv[1]))
