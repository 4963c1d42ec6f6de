"""What the Flink and Spark test clusters share: cached installs, the job server's jar, and servers on loopback."""

import contextlib
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from beam_tok.runners.job_server import BUILD_FILE, BUILT_JAR, build_command
from tests.support import CACHE

LOOPBACK = "127.0.0.1"
_START_TIMEOUT_SECONDS = 180
_OPENED_PACKAGES = (
    *("java.io", "java.lang", "java.lang.reflect", "java.net", "java.nio", "java.text", "java.time", "java.util"),
    *("java.util.concurrent", "java.util.concurrent.atomic", "java.util.concurrent.locks"),
    *("sun.net.util", "sun.nio.ch"),
)
JVM_FLAGS = (
    # These JVMs are short-lived and share few cores with the workers: the optimizing compiler costs more than it gains.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.apache.logging.log4j.level=INFO",
    *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED_PACKAGES),
)
_HOLD = """
import contextlib, glob, os, sys, threading

def hold(event, arguments):
    if event == "os.rename" and os.path.dirname(arguments[1]) == {shards!r} and glob.glob({shards!r} + "/*.parquet"):
        with contextlib.suppress(FileExistsError):
            os.symlink(str(os.getpid()), {marker!r})
            threading.Event().wait()

sys.addaudithook(hold)
"""


def hold_at_a_shard(folders: Sequence[Path], output: Path, marker: Path) -> None:
    """Once a shard is there, hold one worker that is about to publish another. `marker` then links to its process id.

    That is in the last pass, so a machine that is lost then takes its share of every earlier pass's results with it.
    """
    for folder in folders:
        (folder / "sitecustomize.py").write_text(_HOLD.format(shards=str(output / "train"), marker=str(marker)))


def install_engine(name: str, fetch: Callable[[Path], Path], version_property: str) -> tuple[Path, Path]:
    """Return the engine's folder and its job server's jar. The jar is built by the command that users are told."""
    require("java", "Java 17 (Debian: openjdk-17-jdk-headless)")

    def build(scratch: Path) -> Path:
        require("mvn", "Maven (Debian: maven)")
        quickly = "MAVEN_OPTS='-XX:TieredStopAtLevel=1 -Dmaven.artifact.threads=16'"
        run_tool("sh", "-c", f"{quickly} {build_command(version_property)}", folder=scratch)
        return (scratch / BUILT_JAR).parent

    recipe = hashlib.sha256(BUILD_FILE.read_bytes() + version_property.encode()).hexdigest()[:12]
    with ThreadPoolExecutor() as threads:
        engine = threads.submit(cached, name, fetch)
        job_server = threads.submit(cached, f"job-server-{recipe}", build)
    return engine.result(), job_server.result() / Path(BUILT_JAR).name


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


def run_tool(*command: str | Path, folder: Path | None = None) -> str:
    """Run a command and return what it printed. A failure shows the end of its output."""
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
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
        raise RuntimeError(f"These tests need {program}, which is not on PATH. Install {package}.")


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


@contextlib.contextmanager
def service(command: Sequence[str], log: Path, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run a server in its log's folder, which also holds its temporary files and is on its workers' Python path."""
    folder = log.parent
    env = (
        os.environ
        | variables
        | {
            # A pool starts each worker as plain `python`, which must be this interpreter.
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
            "TMPDIR": str(folder / "tmp"),
        }
    )
    with log.open("wb") as stream:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=stream, stderr=stream, start_new_session=True)
    try:
        yield process
    finally:
        kill(process)


def kill(leader: subprocess.Popen[bytes]) -> None:
    if leader.returncode is None:
        # The service leads a process group of its own, so this also ends its workers, and nothing else.
        os.killpg(leader.pid, signal.SIGKILL)
        leader.wait()


def wait_until(ready: Callable[[], bool], services: Mapping[Path, subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while not ready():
        for log, process in services.items():
            if process.poll() is not None:
                said = log.read_text(errors="replace")[-4000:]
                raise RuntimeError(f"The {log.stem} exited with status {process.returncode}:\n{said}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not ready after {_START_TIMEOUT_SECONDS} s. See {list(map(str, services))}.")
        time.sleep(0.1)


def is_listening(host: str, port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((host, port)) == 0
