"""Running on a cluster, whose workers share neither our disk nor our environment."""

import contextlib
import logging
import os
from collections.abc import Iterator

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.runners.runner import PipelineResult, PipelineState
from apache_beam.transforms.resources import resource_hints_from_options

from beam_tok.config import Config
from beam_tok.config.credentials import secret_variables, separate_access
from beam_tok.errors import BeamTokError, ConfigError, RunError, listed
from beam_tok.pipeline.tool_job import ToolJob
from beam_tok.runners import dataflow, job_server
from beam_tok.runners.dataflow import has_own_image
from beam_tok.runners.failures import RETRY_ADVICE, error_from, tidied
from beam_tok.runners.flink import FLINK
from beam_tok.runners.options import runner_kind
from beam_tok.runners.spark import SPARK
from beam_tok.storage import absolute, is_local
from beam_tok.storage.secrets import STASH_PREFIX

logger = logging.getLogger(__name__)


def check_reach(config: Config, options: PipelineOptions) -> None:
    """Raise an error for paths and secrets that the workers could not reach. This check reads no file."""
    _check_secrets(secret_variables(*separate_access(config)), options)
    _check_paths(_local_paths(config), options)


def check_tool_reach(job: ToolJob, options: PipelineOptions) -> None:
    _check_secrets(secret_variables(None, job.access), options)
    _check_paths(list(dict.fromkeys(filter(is_local, job.places()))), options)


def _check_paths(local: list[str], options: PipelineOptions) -> None:
    paths = listed(local, 3)
    is_dataflow = runner_kind(options) == "dataflow"
    if not local or (not is_dataflow and job_server.workers_share_our_disk(_engine(options), options)):
        return
    if is_dataflow and not dataflow.is_on_this_machine(options):
        raise ConfigError(
            f"{paths}: Dataflow's workers can't see local paths, and what they wrote would stay on them. "
            "Use gs:// URLs for the input and the output."
        )
    if not is_dataflow and options.view_as(PortableOptions).environment_type in (None, "DOCKER"):
        raise ConfigError(
            f"{paths}: workers in Beam's containers can't see local paths, and what they wrote would "
            "stay on them. Use an object store such as s3://, or a shared mount with --environment_type=EXTERNAL."
        )
    logger.warning(f"{paths}: a local path must be a mount that every worker has at the same place.")


def _engine(options: PipelineOptions) -> job_server.Engine:
    """Return the engine whose options say where the workers are. Flink's defaults fit any other portable runner."""
    return SPARK if runner_kind(options) == "spark" else FLINK


def _local_paths(config: Config) -> list[str]:
    """Return the local paths that workers would use. An existing tokenizer is none, as it is copied to the output."""
    paths = [
        str(config.output),
        *filter(None, [config.cache]),
        *(path for source in config.all_sources for path in source.path),
    ]
    if config.tokenizer.train and (model := config.tokenizer.path) and not os.path.exists(absolute(model)):
        paths.append(model)
    return list(dict.fromkeys(filter(is_local, paths)))


def _check_secrets(variables: list[str], options: PipelineOptions) -> None:
    is_dataflow = runner_kind(options) == "dataflow"
    if not is_dataflow and job_server.workers_are_our_threads(_engine(options), options):
        return
    if any(name.startswith(STASH_PREFIX) for name in variables):
        raise ConfigError(
            "The config spells out a secret, which a job graph must not hold. Write env:NAME in its place and set "
            "NAME on the workers, or write secret:projects/PROJECT/secrets/NAME for Google's Secret Manager."
        )
    if variables and is_dataflow and not has_own_image(options):
        raise ConfigError(
            f"The config refers to env:{variables[0]}, but Dataflow's workers have only the variables of their image. "
            "Write secret:projects/PROJECT/secrets/NAME in its place, for Google's Secret Manager."
        )


@contextlib.contextmanager
def new_pipeline(options: PipelineOptions) -> Iterator[beam.Pipeline]:
    """Yield an empty pipeline, whose options Beam has accepted."""
    with contextlib.ExitStack() as cleanup:
        try:
            resource_hints_from_options(options)
            has_job_server = runner_kind(options) in ("flink", "spark")
            runner = job_server.tidy_runner(_engine(options), options, cleanup) if has_job_server else None
            pipeline = beam.Pipeline(runner, options)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        yield pipeline


def submit(pipeline: beam.Pipeline) -> PipelineResult:
    try:
        return pipeline.run()
    except BeamTokError:
        raise
    except Exception as error:
        raise RunError(
            *f"The job could not be submitted: {tidied(str(error))}".splitlines(),
            "Correct that, then run the same command again.",
        ) from error


def wait_for(result: PipelineResult) -> None:
    cancelled = RunError(f"The job was cancelled. {RETRY_ADVICE}")
    try:
        state = result.wait_until_finish()
    except Exception as error:
        raise (cancelled if _is_cancelled(result) else error_from(f"{type(error).__name__}: {error}")) from error
    if state != PipelineState.DONE:
        raise cancelled


def _is_cancelled(result: PipelineResult) -> bool:
    try:
        return bool(result.state == PipelineState.CANCELLED)
    except Exception:  # the job server may be what failed, and its first error says more
        return False
