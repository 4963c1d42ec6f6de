"""All that we use of Beam beyond its public API. tests/runners/test_beam_internals.py fails when one of them changes.

Each function imports its own part, so a part that is gone breaks only the feature that needs it.
"""

import argparse
import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any

# Beam imports these for connectors that a local run never uses, and does without them if they are absent.
OPTIONAL_IMPORTS = (
    "pandas",
    "pymongo",
    "bson",
    "google.cloud.storage",
    "google.cloud.bigquery",
    "apitools",
    "google.auth",
    "boto3",
    "apache_beam.io.gcp.bigquery",
    "apache_beam.io.gcp.gcsfilesystem",
)
# What Beam appends to the message of a step's error.
STEP_NOTE = " [while running "
# With this experiment, a launch doesn't run pip to list what is installed.
NO_PIP_FREEZE = "disable_logging_submission_environment"

JobServerStart = Callable[[Any, logging.Logger], Any]


def flags_of(parser: argparse.ArgumentParser) -> list[str]:
    return list(parser._option_string_actions)


def in_memory_threads(options: Any, workers: int) -> None:
    """Set the in-memory mode, which runs several workers as threads and opens no port. Beam warns that it can't."""
    options.direct_num_workers, options.direct_running_mode = workers, "in_memory"
    logging.getLogger("apache_beam.runners.portability.fn_api_runner.fn_runner").addFilter(_is_not_about_workers)


def _is_not_about_workers(record: logging.LogRecord) -> bool:
    return "direct_num_workers" not in str(record.msg)


def end_stages_promptly() -> None:
    """Have Beam's timer wake every 10 ms. The end of each stage waits for it, by default for up to 200 ms."""
    from apache_beam.runners.worker.statesampler import StateSampler

    StateSampler.__init__.__defaults__ = (10,)


def cloud_name_problems(cloud: Any) -> list[str]:
    """Return Beam's complaints about the names of the job and the project."""
    from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator

    return list(PipelineOptionsValidator(cloud, None).validate_cloud_options(cloud))


def is_bucket_folder(cloud: Any, option: str) -> bool:
    """Say whether Beam accepts this option's value. If not, it would make a bucket of its own."""
    from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator

    return not PipelineOptionsValidator(cloud, None).validate_gcs_path(cloud, option)


def _runner_and_job_server(engine: str) -> tuple[Any, Any]:
    module = importlib.import_module(f"apache_beam.runners.portability.{engine.lower()}_runner")
    return getattr(module, f"{engine}Runner"), getattr(module, f"{engine}JarJobServer")


def fetch_jar(engine: str, options: Any) -> None:
    """Have Beam download the job server of "Flink" or "Spark" into its cache, unless it is there or is a local file."""
    server = _runner_and_job_server(engine)[1](options)
    server.local_jar(server.path_to_jar(), server._jar_cache_dir)


def runner_with_job_server(engine: str, start: JobServerStart) -> Any:
    """Return the runner of "Flink" or "Spark", whose job server is started by `start(server, logger)`.

    The logger gets what Java prints. Beam's own runner stops the server only at an orderly exit, and can start it only
    from the main thread.
    """
    from apache_beam.runners.portability.job_server import JobServer, StopOnExitJobServer

    runner_class, server_class = _runner_and_job_server(engine)

    class Handed(JobServer):
        def __init__(self, options: Any) -> None:
            self._server = server_class(options)

        def start(self) -> Any:
            return start(self._server, logging.getLogger(server_class.__name__))

    class TidyRunner(runner_class):  # type: ignore[valid-type,misc]
        def default_job_server(self, options: Any) -> Any:
            server = super().default_job_server(options)
            return Handed(options) if isinstance(server, StopOnExitJobServer) else server

    return TidyRunner()


def serve_runner(worker_id: str, provision_endpoint: str) -> None:
    """Be a Python worker of the runner at this address, until it has no more work. Beam's own launcher is in Go."""
    import grpc
    from apache_beam.portability.api import beam_provision_api_pb2, beam_provision_api_pb2_grpc
    from apache_beam.runners.worker import sdk_worker_main
    from google.protobuf import json_format, text_format

    with grpc.insecure_channel(provision_endpoint) as channel:
        service = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel)
        request = beam_provision_api_pb2.GetProvisionInfoRequest()
        info = service.GetProvisionInfo(request, metadata=[("worker_id", worker_id)]).info
    _, harness, _ = sdk_worker_main.create_harness(
        {
            "WORKER_ID": worker_id,
            "PIPELINE_OPTIONS": json_format.MessageToJson(info.pipeline_options),
            "CONTROL_API_SERVICE_DESCRIPTOR": text_format.MessageToString(info.control_endpoint),
            "LOGGING_API_SERVICE_DESCRIPTOR": text_format.MessageToString(info.logging_endpoint),
        }
    )
    harness.run()


def is_closed_channel(error: BaseException | None) -> bool:
    """Recognize the error that a thread of gRPC raises when Beam closes its channel to a job server that failed."""
    return "Channel closed" in str(error)


Summary = tuple[int, int, int, int]  # the sum of some values, their number, the least and the greatest


@functools.cache
def summary_adder(namespace: str, name: str) -> Callable[[Summary], None]:
    """Return a function that adds many values to a distribution at once. Beam's own takes a call for each value."""
    from apache_beam.metrics.cells import DistributionData, MetricCell
    from apache_beam.metrics.execution import MetricUpdater
    from apache_beam.metrics.metricbase import MetricName
    from apache_beam.metrics.monitoring_infos import int64_user_distribution

    class SummaryCell(MetricCell):
        def __init__(self) -> None:
            super().__init__()
            self.reset()

        def reset(self) -> None:
            self._data = DistributionData.identity_element()

        def update(self, summary: Summary) -> None:
            self._data = self._data.combine(DistributionData(*summary))

        def to_runner_api_monitoring_info_impl(self, _: Any, transform_id: str) -> Any:
            return int64_user_distribution(namespace, name, self._data, ptransform=transform_id)

    add: Callable[[Summary], None] = MetricUpdater(SummaryCell, MetricName(namespace, name))
    return add
