"""Running on Spark: defaults and launch checks.

Beam's job server is Spark's driver, so Spark's settings are given to it as Java properties.

Executors start their own Python workers, in Beam's PROCESS environment. The worker pool that serves Flink can't be
shared by executors: they give their workers the same ids, and stop each other's.
"""

import re
import shutil
import socket
import sysconfig
import urllib.parse

from apache_beam.options.pipeline_options import JobServerOptions, PipelineOptions, PortableOptions, SparkRunnerOptions

from beam_tok.cores import usable_cores
from beam_tok.errors import ConfigError
from beam_tok.runners.job_server import (
    Defaults,
    Engine,
    as_flags,
    build_command,
    check_job_server,
    is_loopback,
    runs_elsewhere,
)

TESTED_RELEASE = "3.5.10"
WORKER_PROGRAM = "beam-tok-worker"
# The driver tracks each pair of tasks in a shuffle, so past this number a task takes several blocks.
MOST_TASKS = 20_000
_TASKS_WITHOUT_A_PLAN = 200
_TASKS = "spark.default.parallelism"
_LOCAL = re.compile(r"local(?:\[(\d+|\*)(?:, *\d+)?\])?")
_CONNECT_TIMEOUT_SECONDS = 15
# An executor keeps its Python worker from task to task for this long, even if the worker has died.
_WORKER_MILLIS = 120_000
_NEVER = 2**31 - 1
# spark-submit opens these to the driver, and Beam only some. Without the rest, a failed task may never be reported.
_OPENED_PACKAGES = (
    *("java.io", "java.lang", "java.lang.reflect", "java.net", "java.util.concurrent", "java.util.concurrent.atomic"),
    *("jdk.internal.ref", "sun.nio.cs", "sun.security.action", "sun.util.calendar"),
)


class _Spark(Engine):
    name = "Spark"

    def master_host(self, options: PipelineOptions) -> str | None:
        return next((host for host, _ in _masters(options)), None)

    def uploads_jar(self, options: PipelineOptions) -> bool:
        return bool(options.view_as(SparkRunnerOptions).spark_submit_uber_jar)

    def how_to_build(self, options: PipelineOptions) -> str:
        return f"{build_command(f'-Dspark={TESTED_RELEASE}')}  # with your cluster's release of Spark 3"

    def warning_for(self, line: str) -> str | None:
        if "Initial job has not accepted any resources" in line:
            return (
                "Spark has started no executor for the job yet. If this lasts, see on the master's page whether a "
                "worker has a free core and enough memory, and check that the workers can connect to this machine."
            )
        if lost := re.search(r"Lost executor (\S+) on (\S+):", line):
            return f"Spark lost executor {lost[1]} on {lost[2]}, and does its work again."
        return None


SPARK = _Spark()


def spark_flags(options: PipelineOptions, workers: int | None) -> list[str]:
    """Return our defaults as Beam flags. They must come before the user's, since Java takes a property's last value.

    `workers` is the number of cores to use; None takes them all. Raises ConfigError if the launch can't work.
    """
    given = options.get_all_options(drop_default=True, retain_unknown_options=True)
    check_job_server(SPARK, options)
    if "parallelism" in given:
        raise ConfigError("--parallelism is Flink's option. Use --workers for the number of Spark's cores.")
    defaults: Defaults = {
        "environment_type": "PROCESS",
        "environment_cache_millis": _WORKER_MILLIS,
        "environment_expiration_millis": _WORKER_MILLIS,
    }
    if runs_elsewhere(options) or SPARK.uploads_jar(options):
        if workers:
            raise ConfigError("--workers can't reach a driver that runs elsewhere. Set spark.cores.max for it there.")
        return [*_worker_flags(options), *as_flags(defaults, given)]
    settings: dict[str, str | int] = {_TASKS: _TASKS_WITHOUT_A_PLAN}
    if masters := _masters(options):
        _check_masters(masters)
        # With one core, an executor's default heap fits a machine of any size.
        slots = _number(options, "spark.executor.cores", 1)
        settings |= {
            "spark.executor.cores": slots,
            **_retries(options),
            **({"spark.cores.max": workers} if workers else {}),
        }
    else:
        slots = _local_threads(given.get("spark_master_url"), workers)
        defaults["spark_master_url"] = f"local[{slots}]"
    if all(is_loopback(host) for host, _ in masters):
        settings["spark.driver.host"] = "127.0.0.1"
    if not masters:
        settings["spark.ui.enabled"] = "false"
    # Flink's load_balance_bundles is left off: here, the retry after a worker's death would wait for ever.
    defaults |= {"sdk_worker_parallelism": slots, "expansion_port": -1}
    for_java = [f"-D{name}={value}" for name, value in settings.items()]
    for_java += [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED_PACKAGES]
    properties = [f"--job_server_jvm_properties={each}" for each in for_java]
    return [*properties, *_worker_flags(options), *as_flags(defaults, given)]


def set_tasks(options: PipelineOptions, blocks: int) -> None:
    """Give each stage a task for each block, unless the user has chosen a number.

    An executor holds all that a task yields in memory. Spark's own number is that of the cores which it has at the
    start, and that is often none.
    """
    server = options.view_as(JobServerOptions)
    ours, wanted = (f"-D{_TASKS}={tasks}" for tasks in (_TASKS_WITHOUT_A_PLAN, min(max(blocks, 1), MOST_TASKS)))
    if server.job_server_jvm_properties[:1] == [ours]:
        server.job_server_jvm_properties = [wanted, *server.job_server_jvm_properties[1:]]


def _worker_flags(options: PipelineOptions) -> list[str]:
    """Return the flag that names the program which executors start, unless the user has chosen other workers."""
    portable = options.view_as(PortableOptions)
    has_command = portable.environment_config or portable.lookup_environment_option("process_command")
    if has_command or portable.environment_type not in (None, "PROCESS"):
        return []
    beside_python = shutil.which(WORKER_PROGRAM, path=sysconfig.get_path("scripts"))
    return [f"--environment_options=process_command={beside_python or WORKER_PROGRAM}"]


def _masters(options: PipelineOptions) -> list[tuple[str, int]]:
    """Return the addresses of a standalone cluster's masters. There are none if Spark runs inside the job server."""
    url = options.view_as(SparkRunnerOptions).spark_master_url
    if _LOCAL.fullmatch(url):
        return []
    if url == "yarn" or url.startswith("k8s://"):
        raise ConfigError(
            f'--spark_master_url is "{url}", but Beam\'s job server can submit only to a standalone cluster. Replace '
            "it with --output_executable_path=job.jar, and give that jar and your master to spark-submit."
        )
    try:
        parts = [urllib.parse.urlsplit(f"//{each}") for each in url.removeprefix("spark://").split(",")]
        masters = [(each.hostname, each.port) for each in parts if each.hostname and each.port and not each.path]
        if url.startswith("spark://") and len(masters) == len(parts):
            return masters
    except ValueError:
        pass
    raise ConfigError(
        f'--spark_master_url is "{url}", which is not a master\'s address. '
        "Use spark://HOST:PORT as the master's page shows it, such as spark://localhost:7077."
    )


def _check_masters(masters: list[tuple[str, int]]) -> None:
    """Raise an error unless one of the masters listens. Spark itself would try for a minute."""
    problems = []
    for host, port in masters:
        try:
            socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS).close()
            return
        except OSError as error:
            problems.append(f"{host}:{port} ({error})")
    raise ConfigError(
        f"No Spark master answers at {' or '.join(problems)}. "
        "Start it, or set --spark_master_url to the address at the top of its web page."
    )


def _retries(options: PipelineOptions) -> dict[str, str | int]:
    """Return the settings that move a failed task to another executor, away from a Python worker that may be dead.

    No executor is excluded from other tasks, since it gets a new worker in time.
    """
    if (tries := _number(options, "spark.task.maxFailures", 8)) == 1:
        return {}
    return {
        "spark.task.maxFailures": tries,
        "spark.excludeOnFailure.enabled": "true",
        "spark.excludeOnFailure.task.maxTaskAttemptsPerExecutor": 2,
        "spark.excludeOnFailure.task.maxTaskAttemptsPerNode": tries - 1,  # the most that Spark allows
        "spark.excludeOnFailure.stage.maxFailedTasksPerExecutor": _NEVER,
        "spark.excludeOnFailure.application.maxFailedTasksPerExecutor": _NEVER,
        "spark.scheduler.excludeOnFailure.unschedulableTaskSetTimeout": 0,  # report a task that has failed everywhere
    }


def _number(options: PipelineOptions, name: str, default: int) -> int:
    """Return the number that the user has given for one of Spark's settings, or else the default."""
    given = dict(each.partition("=")[::2] for each in options.view_as(JobServerOptions).job_server_jvm_properties)
    value = given.get(f"-D{name}", str(default))
    if not value.isdecimal() or int(value) < 1:
        raise ConfigError(f'{name} is "{value}". Set it to 1 or more.')
    return int(value)


def _local_threads(url: str | None, workers: int | None) -> int:
    if not (url and (match := _LOCAL.fullmatch(url))):
        return workers or usable_cores()
    if workers:
        raise ConfigError(f"--spark_master_url={url} already says how many workers to use. Leave it or --workers out.")
    return usable_cores() if match[1] == "*" else int(match[1] or 1)
