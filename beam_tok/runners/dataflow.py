"""Defaults and launch checks for Dataflow. None of them calls Google."""

import urllib.parse

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
from apache_beam.runners.runner import PipelineResult

from beam_tok.errors import ConfigError
from beam_tok.runners.shipping import choose_shipping

_REQUIRED = {"project": "my-project", "region": "us-central1", "temp_location": "gs://my-bucket/tmp"}


def complete_options(options: PipelineOptions, workers: int | None) -> None:
    """Check `options`, and add our defaults. `workers` is the most machines to use."""
    _check_cloud_options(options)
    choose_shipping(options)
    pool = options.view_as(WorkerOptions)
    if workers:
        pool.max_num_workers = pool.max_num_workers or workers
        # A unit stands for much work but is tiny, so the autoscaler would be slow to grow from one machine.
        pool.num_workers = pool.num_workers or min(workers, pool.max_num_workers)
    # Beam would run pip for this, which not every environment has. Our workers compare the versions that matter.
    options.view_as(DebugOptions).add_experiment("disable_logging_submission_environment")


def _check_cloud_options(options: PipelineOptions) -> None:
    """Beam checks these only after it has called gcloud for a region, or made a bucket for temporary files."""
    cloud = options.view_as(GoogleCloudOptions)
    cloud.temp_location = cloud.temp_location or cloud.staging_location
    if missing := [f"--{name}={example}" for name, example in _REQUIRED.items() if not getattr(cloud, name)]:
        raise ConfigError(f"Dataflow needs more options. Add {' '.join(missing)}, with your own values.")
    if is_on_this_machine(options):
        return
    validator = PipelineOptionsValidator(options, None)
    problems = validator.validate_cloud_options(cloud)
    for name in ("temp_location", "staging_location"):
        if getattr(cloud, name) and validator.validate_gcs_path(cloud, name):
            problems.append(f"--{name} is {getattr(cloud, name)}; write gs://BUCKET/FOLDER.")
    if problems:
        raise ConfigError(*problems)


def is_on_this_machine(options: PipelineOptions) -> bool:
    """Whether --dataflow_endpoint names a local stand-in for the service, which Beam lets use local paths."""
    return urllib.parse.urlsplit(options.view_as(GoogleCloudOptions).dataflow_endpoint or "").hostname == "localhost"


def is_dry_run(options: PipelineOptions) -> bool:
    return bool(options.view_as(TestOptions).dry_run)


def starts_a_job(options: PipelineOptions) -> bool:
    return not (is_dry_run(options) or options.view_as(GoogleCloudOptions).template_location)


def job_page(result: PipelineResult, options: PipelineOptions) -> str:
    cloud = options.view_as(GoogleCloudOptions)
    return f"https://console.cloud.google.com/dataflow/jobs/{cloud.region}/{result.job_id()}?project={cloud.project}"
