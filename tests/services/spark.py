"""A real standalone Spark cluster on loopback: a master, and two workers with one core each."""

import contextlib
import json
import subprocess
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from beam_tok.runners.spark import TESTED_RELEASE
from tests.services.clusters import JVM_FLAGS, LOOPBACK, free_ports, install_engine, pip_install, service, wait_until
from tests.support import tokenizer_folder

_MASTER = "org.apache.spark.deploy.master.Master"
_WORKER = "org.apache.spark.deploy.worker.Worker"
_QUICK_JAVA = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true")


@dataclass(frozen=True)
class SparkCluster:
    """A running cluster. `options` are the Beam flags that a user would give to submit to it."""

    options: list[str]
    home: Path
    master_url: str
    page_url: str
    folders: list[Path]  # one for each worker, which its Python workers have on their path
    workers: list[subprocess.Popen[bytes]]

    def state(self) -> Any:
        with urllib.request.urlopen(f"{self.page_url}/json/", timeout=60) as reply:
            return json.load(reply)

    def processes(self) -> list[psutil.Process]:
        """Return the executors and their Python workers."""
        return [child for worker in self.workers for child in psutil.Process(worker.pid).children(recursive=True)]

    def job_server_pids(self) -> list[int]:
        """Return the job servers that submit to this cluster. None should outlive its launch."""
        wanted = {"--spark-master-url", self.master_url}
        return [each.pid for each in psutil.process_iter(["cmdline"]) if wanted <= set(each.info["cmdline"] or ())]


def setting(name: str, value: object) -> str:
    return f"--job_server_jvm_properties=-D{name}={value}"


@contextlib.contextmanager
def spark_cluster(work_dir: Path) -> Iterator[SparkCluster]:
    home, job_server_jar = install()
    port, page_port = free_ports(2)
    master_url = f"spark://{LOOPBACK}:{port}"
    services: dict[Path, subprocess.Popen[bytes]] = {}
    with contextlib.ExitStack() as stack:

        def start(name: str, main_class: str, *arguments: str) -> subprocess.Popen[bytes]:
            folder = work_dir.resolve() / name
            (folder / "tmp").mkdir(parents=True)
            # Spark's start script launches one more JVM only to work this command out.
            java = ["java", *JVM_FLAGS, "-Xmx256m", f"-Djava.io.tmpdir={folder / 'tmp'}", "-cp", f"{home}/jars/*"]
            variables = {"SPARK_HOME": str(home), "SPARK_SCALA_VERSION": "2.12", "SPARK_LOCAL_IP": LOOPBACK}
            command = [*java, main_class, "--host", LOOPBACK, *arguments]
            log = folder / f"{name}.log"
            services[log] = stack.enter_context(
                service(command, log, SPARK_WORKER_DIR=str(folder / "work"), **variables)
            )
            return services[log]

        start("master", _MASTER, "--port", str(port), "--webui-port", str(page_port))
        names = ("worker1", "worker2")
        workers = [
            start(name, _WORKER, "--cores", "1", "--memory", "1g", "--webui-port", "0", master_url) for name in names
        ]
        options = [
            "--runner=SparkRunner",
            f"--spark_master_url={master_url}",
            f"--spark_job_server_jar={job_server_jar}",
            setting("spark.ui.enabled", "false"),
            setting("spark.executor.extraJavaOptions", " ".join(_QUICK_JAVA)),
            *(f"--job_server_jvm_properties={flag}" for flag in _QUICK_JAVA),
        ]
        folders = [work_dir.resolve() / name for name in names]
        cluster = SparkCluster(options, home, master_url, f"http://{LOOPBACK}:{page_port}", folders, workers)
        wait_until(lambda: _cores(cluster) == len(workers), services)
        yield cluster


def install() -> tuple[Path, Path]:
    """Return Spark's home folder and the job server's jar, fetching and building what the cache lacks."""
    return install_engine(f"spark-{TESTED_RELEASE}", _fetch_spark, f"-Dspark={TESTED_RELEASE}")


def _fetch_spark(scratch: Path) -> Path:
    pip_install(scratch, f"pyspark=={TESTED_RELEASE}")
    return scratch / "pyspark"


def _cores(cluster: SparkCluster) -> int:
    try:
        return int(cluster.state()["cores"])
    except (OSError, ValueError):
        return 0


if __name__ == "__main__":  # downloads what the tests need, since they run without a network
    install()
    tokenizer_folder("gpt2")
