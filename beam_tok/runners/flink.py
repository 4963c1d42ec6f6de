"""Running on Flink: defaults and launch checks."""

import http.client
import json
import logging
import os
import shutil
import urllib.parse
import urllib.request
from dataclasses import dataclass
from typing import Any

from apache_beam.options.pipeline_options import FlinkRunnerOptions, PipelineOptions, PortableOptions

from beam_tok.errors import ConfigError, counted
from beam_tok.runners.job_server import Defaults, Engine, as_flags, build_command, check_job_server

_LOGGER = logging.getLogger(__name__)

_EMBEDDED_MASTERS = ("[auto]", "[local]")
_DEFAULT_REST_PORT = 8081
_REST_TIMEOUT_SECONDS = 15
_NO_RESTARTS = (None, "none", "off", "disable")
_FIXED_DELAYS = ("fixed-delay", "fixeddelay")
# A stage that writes its result to disk holds 16 MB of network memory in each slot, and several stages may run at once.
_STAGED_NETWORK_MB_PER_SLOT = 128
# A dead worker is handed to every retry until it expires. Expiry never interrupts a bundle that is running.
_WORKER_EXPIRY_MILLIS = 5000


class _Flink(Engine):
    name = "Flink"

    def master_host(self, options: PipelineOptions) -> str | None:
        master = _master_url(options)
        return master and urllib.parse.urlsplit(master).hostname

    def uploads_jar(self, options: PipelineOptions) -> bool:
        return bool(options.view_as(FlinkRunnerOptions).flink_submit_uber_jar and _master_url(options))

    def how_to_build(self, options: PipelineOptions) -> str:
        return build_command(f"-Dflink={options.view_as(FlinkRunnerOptions).flink_version}")


FLINK = _Flink()


@dataclass(frozen=True, kw_only=True)
class _Cluster:
    version: str
    total_slots: int
    slots_per_task_manager: int
    network_mb_per_slot: int
    restarts_failed_tasks: bool
    most_failed_tasks: int | None  # the limit on restarts, if the strategy counts each failed task as one


def flink_flags(options: PipelineOptions, workers: int | None) -> list[str]:
    """Return the Beam flags to add to `options`: our defaults for whatever the user has not set.

    `workers` is the number of slots to use; None takes them all. Raises ConfigError if the launch can't work.
    """
    given = options.get_all_options(drop_default=True, retain_unknown_options=True)
    check_job_server(FLINK, options)
    master = _master_url(options)
    if master is None:
        defaults = _embedded_defaults(options, given.get("parallelism", workers))
    else:
        _check_environment(options)
        defaults = _cluster_defaults(_describe_cluster(master), given, workers)
    return as_flags(defaults, given)


def _embedded_defaults(options: PipelineOptions, parallelism: int | None) -> Defaults:
    portable = options.view_as(PortableOptions)
    if portable.job_endpoint or portable.output_executable_path:
        # The job runs on a cluster that we know nothing about.
        return {"parallelism": parallelism} if parallelism else {}
    slots = parallelism or os.cpu_count() or 1
    return {"parallelism": slots, "sdk_worker_parallelism": slots}


def _cluster_defaults(cluster: _Cluster, given: dict[str, Any], workers: int | None) -> Defaults:
    _check_version(cluster.version, given.get("flink_version"))
    parallelism = given.get("parallelism") or workers or cluster.total_slots
    if not parallelism:
        raise ConfigError(
            "The Flink cluster has no slots. Start a TaskManager or, if the cluster starts them on demand, "
            "say how many slots to use with --workers."
        )
    _warn_of_restarts(cluster, parallelism)
    return {
        "flink_version": cluster.version,
        "parallelism": parallelism,
        "sdk_worker_parallelism": min(parallelism, cluster.slots_per_task_manager),
        "environment_expiration_millis": _WORKER_EXPIRY_MILLIS,
        **_one_bundle_per_worker(cluster, given),
        # The job server only submits the job: it starts sooner with the quick compiler and no expansion service.
        "job_server_jvm_properties": "-XX:TieredStopAtLevel=1",
        "expansion_port": -1,
    }


def _warn_of_restarts(cluster: _Cluster, parallelism: int) -> None:
    advice = "Set restart-strategy.type to exponential-delay in the cluster's configuration, as templates/flink does."
    has_several_machines = parallelism > cluster.slots_per_task_manager
    if not cluster.restarts_failed_tasks:
        _LOGGER.warning(f"The Flink cluster has no restart strategy, so one lost worker fails the job. {advice}")
    # A slot's task may fail twice: when its machine is lost, and again because the results on that machine are gone.
    elif has_several_machines and cluster.most_failed_tasks is not None and cluster.most_failed_tasks < 2 * parallelism:
        _LOGGER.warning(
            f"The Flink cluster gives up after {counted(cluster.most_failed_tasks, 'failed task')}, "
            f"and one lost TaskManager can fail more. {advice}"
        )


def _one_bundle_per_worker(cluster: _Cluster, given: dict[str, Any]) -> Defaults:
    """Return the options that stop two busy slots from sharing a Python worker while another idles.

    Beam assigns workers to tasks in the order that they happen to start. Load balancing gives each bundle a worker of
    its own instead, but is safe only if no stage waits on another, which Flink 1 ensures with BATCH_FORCED.
    """
    chosen_mode = given.get("execution_mode_for_batch", "BATCH_FORCED")
    uses_data_set_api = cluster.version.startswith("1.") and not given.get("use_data_stream_for_batch")
    if chosen_mode != "BATCH_FORCED" or not uses_data_set_api:
        return {}
    if "execution_mode_for_batch" not in given and cluster.network_mb_per_slot < _STAGED_NETWORK_MB_PER_SLOT:
        _warn_of_shared_workers(cluster)
        return {}
    return {"execution_mode_for_batch": "BATCH_FORCED", "load_balance_bundles": True}


def _warn_of_shared_workers(cluster: _Cluster) -> None:
    if cluster.slots_per_task_manager > 1:
        _LOGGER.warning(
            "Slots may share a Python worker, which is slower. To give each its own, start the TaskManagers "
            "before the job, with taskmanager.memory.network.min set to %dm or more.",
            _STAGED_NETWORK_MB_PER_SLOT * cluster.slots_per_task_manager,
        )


def _check_environment(options: PipelineOptions) -> None:
    if not options.view_as(PortableOptions).environment_type and shutil.which("docker") is None:
        raise ConfigError(
            "Without --environment_type, Beam runs its Python workers in Docker, which is not installed here. "
            "Run a worker pool beside each TaskManager and add --environment_type=EXTERNAL "
            "--environment_config=localhost:50000, or add --environment_type=DOCKER if the TaskManagers have Docker."
        )


def _check_version(running: str, asked: str | None) -> None:
    supported = FlinkRunnerOptions.PUBLISHED_FLINK_VERSIONS
    if running not in supported:
        raise ConfigError(
            f"The cluster runs Flink {running}, which this Beam doesn't support. Use one of {', '.join(supported)}."
        )
    if asked not in (None, running):
        raise ConfigError(
            f"--flink_version is {asked}, but the cluster runs Flink {running}. "
            f"Use --flink_version={running}, with a job server built for that version."
        )


def _master_url(options: PipelineOptions) -> str | None:
    """Return the address of Flink's REST API, or None if Beam is to start a cluster of its own."""
    master: str = options.view_as(FlinkRunnerOptions).flink_master.strip()
    if master in _EMBEDDED_MASTERS:
        return None
    try:
        url = urllib.parse.urlsplit(master if "://" in master else f"http://{master}")
        if url.scheme in ("http", "https") and url.hostname:
            return f"{url.scheme}://{url.netloc}" + ("" if url.port else f":{_DEFAULT_REST_PORT}")
    except ValueError:
        pass
    raise ConfigError(f'--flink_master is "{master}", which is not an address. Use HOST:PORT, such as localhost:8081.')


def _describe_cluster(master: str) -> _Cluster:
    try:
        return _parse_cluster(*(_get(master, path) for path in ("overview", "taskmanagers", "jobmanager/config")))
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
        raise ConfigError(
            f"No Flink cluster answers at {master} ({error}). "
            "Start it, or set --flink_master to the JobManager's REST address, which is that of its web page."
        ) from error


def _get(master: str, path: str) -> Any:
    # The job server will connect without a proxy, so this does too.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{master}/{path}", timeout=_REST_TIMEOUT_SECONDS) as reply:
        return json.load(reply)


def _parse_cluster(overview: Any, listing: Any, config: Any) -> _Cluster:
    settings = {entry["key"]: entry["value"] for entry in config}
    task_managers = listing["taskmanagers"]
    configured_slots = int(settings.get("taskmanager.numberOfTaskSlots", 1))
    restart_strategy = settings.get("restart-strategy.type", settings.get("restart-strategy"))
    attempts = int(settings.get("restart-strategy.fixed-delay.attempts", 1))
    return _Cluster(
        version=".".join(overview["flink-version"].split("-")[0].split(".")[:2]),
        total_slots=overview["slots-total"],
        slots_per_task_manager=max((each["slotsNumber"] for each in task_managers), default=configured_slots),
        network_mb_per_slot=min(map(_network_mb_per_slot, task_managers), default=0),
        restarts_failed_tasks=restart_strategy not in _NO_RESTARTS,
        most_failed_tasks=attempts if restart_strategy in _FIXED_DELAYS else None,
    )


def _network_mb_per_slot(task_manager: Any) -> int:
    return task_manager["totalResource"]["networkMemory"] // max(task_manager["slotsNumber"], 1)
