"""Submitting a job, or a tool's job, to Slurm, Dataflow or a Beam job server, and waiting for it."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions

from beam_tok.config import Config
from beam_tok.errors import ConfigError
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.passes import passes
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.plan.model import Draft
from beam_tok.pipeline.prepare import claim_output
from beam_tok.pipeline.tool_job import ToolJob
from beam_tok.runners import cluster, dataflow, spark
from beam_tok.runners.dataflow import choose_hints, pinning_libraries
from beam_tok.runners.graph import run_passes
from beam_tok.runners.launched import Announce, Launched, Report, conclude, older_output
from beam_tok.runners.options import local_workers, parse_options, pipeline_options, runner_kind, running_mode
from beam_tok.runners.progress import reporting_progress
from beam_tok.runners.slurm.options import Sbatch, split_flags
from beam_tok.runners.slurm.submitting import Request, run_on_slurm, run_tool_on_slurm

logger = logging.getLogger(__name__)


def submit(
    config: Config,
    beam_args: Sequence[str],
    workers: int | None,
    report: Report | None,
    announce: Announce | None,
    *,
    overwrite: bool,
    append: bool,
    wait: bool,
) -> Launched:
    """Do what `launch` does, on the cluster that Beam's options name."""
    options = parse_options(beam_args)
    if runner_kind(options) == "slurm":
        if not overwrite and (older := older_output(config)):
            return older
        request = _slurm_request(beam_args, options, workers)
        draft = draft_plan(config, has_gpus=request.sbatch.has_gpus)  # a login node's own GPUs say nothing
        job, notes, ids = run_on_slurm(draft, request, overwrite=overwrite, append=append, wait=wait, report=report)
        return replace(conclude(draft, job, None, is_finished=not notes), notes=notes, job_ids=ids)

    if dataflow.is_dry_run(options) and (overwrite or append):
        raise ConfigError("--dry_run stores the plan, so it would change the output. Use `beam-tok plan` instead.")
    options = pipeline_options(beam_args, workers=workers)
    cluster.check_reach(config, options)
    with cluster.new_pipeline(options) as graph:
        # This is the first read of the output, so it comes after all checks of the options.
        if not overwrite and (older := older_output(config)):
            return older
        is_dataflow = runner_kind(options) == "dataflow"  # no other runner starts machines for a hint
        draft = draft_plan(config, has_gpus=dataflow.can_have_gpus(options) if is_dataflow else None)
        job = claim_output(draft, overwrite=overwrite, append=append)
        with job.noting_failure(runs_here=False):
            if is_dataflow:
                return _on_dataflow(graph, draft, job, report, announce, wait=wait)
            return _through_job_server(graph, draft, job, report)


def launch_tool(job: ToolJob, beam_args: Sequence[str], workers: int | None, announce: Announce | None) -> None:
    """Run a tool's job on a cluster, and wait for it. Nobody could use its result after Ctrl-C, so that cancels it."""
    options = parse_options(beam_args)
    if runner_kind(options) == "slurm":
        return run_tool_on_slurm(job, _slurm_request(beam_args, options, workers))
    if not dataflow.starts_a_job(options) or options.view_as(PortableOptions).output_executable_path:
        raise ConfigError(
            f"{job.command} waits for its job. Leave out --dry_run, --template_location and --output_executable_path."
        )
    options, is_dataflow = pipeline_options(beam_args, workers=workers), runner_kind(options) == "dataflow"
    cluster.check_tool_reach(job, options)
    with cluster.new_pipeline(options) as graph, job.on_a_cluster():
        spark.set_tasks(graph.options, job.tasks)
        run_passes(graph, job, passes)
        with pinning_libraries(job.places(), job.versions, graph.options) if is_dataflow else contextlib.nullcontext():
            result = cluster.submit(graph)
        try:
            if is_dataflow and announce:
                announce(dataflow.job_page(result, graph.options))
            cluster.wait_for(result)
        except KeyboardInterrupt:
            with contextlib.suppress(Exception):  # the job server may have got Ctrl-C too
                result.cancel()
            raise


def _slurm_request(beam_args: Sequence[str], options: PipelineOptions, workers: int | None) -> Request:
    sbatch, is_dry_run, _ = split_flags(beam_args)
    return Request(Sbatch.parse(sbatch), local_workers(options, workers), running_mode(options), is_dry_run)


def _on_dataflow(
    graph: beam.Pipeline, draft: Draft, job: Job, report: Report | None, announce: Announce | None, *, wait: bool
) -> Launched:
    options = graph.options  # Beam's own copy of ours
    if dataflow.is_dry_run(options):
        logger.warning("--dry_run: the plan is stored, but no job is submitted.")
    run_passes(graph, job, passes, choose_hints(job.read_plan(), options))
    with pinning_libraries(dataflow.paths_of_run(draft, job), job.versions, options):
        result = cluster.submit(graph)
    is_running = dataflow.starts_a_job(options)
    if dataflow.is_dry_run(options):
        job.note_end()
    if is_running and announce:
        announce(dataflow.job_page(result, options))
    if is_running and wait:
        with reporting_progress(job, report):
            cluster.wait_for(result)
    launched = conclude(draft, job, result, is_finished=is_running and wait)
    return replace(launched, job_ids=[result.job_id()] if is_running else [])


def _through_job_server(graph: beam.Pipeline, draft: Draft, job: Job, report: Report | None) -> Launched:
    # With this option, what we wait for is a jar that holds the job.
    is_running = not graph.options.view_as(PortableOptions).output_executable_path
    spark.set_tasks(graph.options, draft.plan.blocks)
    run_passes(graph, job, passes)
    result = cluster.submit(graph)
    with reporting_progress(job, report if is_running else None):
        cluster.wait_for(result)
    if is_running:
        result.metrics()  # Beam caches the counters, which can't be fetched once the job server has stopped
    return conclude(draft, job, result, is_finished=is_running)
