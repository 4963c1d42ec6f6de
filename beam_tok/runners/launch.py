"""Launching a job: `run` and `train_tokenizer` take a config to a finished output, on the runner that is chosen."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, PortableOptions
from apache_beam.runners.runner import PipelineResult

import beam_tok
from beam_tok.config import Config, ConfigSource, load_config
from beam_tok.corpus.shares import mix_warnings
from beam_tok.corpus.training import TrainTokenizer
from beam_tok.errors import ConfigError
from beam_tok.output.by_language import language_warnings
from beam_tok.output.manifest import Manifest, TokenizerInfo
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.passes import passes
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.plan.model import Draft
from beam_tok.pipeline.plan.older_releases import finished_by_older_release
from beam_tok.pipeline.prepare import claim_output
from beam_tok.pipeline.sizing import check_workers
from beam_tok.pipeline.tool_job import ToolJob
from beam_tok.runners import cluster, dataflow, spark
from beam_tok.runners.dataflow import choose_hints, pinning_libraries
from beam_tok.runners.graph import run_passes
from beam_tok.runners.local import run_locally
from beam_tok.runners.options import local_workers, parse_options, pipeline_options, runner_kind
from beam_tok.runners.pool import Processes
from beam_tok.runners.progress import Progress, reporting_progress
from beam_tok.runners.slurm.options import Sbatch, split_flags
from beam_tok.runners.slurm.submitting import Request, run_on_slurm, run_tool_on_slurm
from beam_tok.storage import absolute
from beam_tok.tokens.lost_text import loss_warnings
from beam_tok.tokens.packing import cut_warnings
from beam_tok.tokens.training import check_replaceable, save_model

logger = logging.getLogger(__name__)

Report = Callable[[Progress], None]
Announce = Callable[[str], None]


@dataclass(frozen=True)
class Launched:
    job: Job
    result: PipelineResult | None  # Beam's, which holds the counters. None if no pipeline ran here
    manifest: Manifest | None  # None if the job was only submitted
    skipped: dict[str, list[tuple[str, str]]]  # each source's files that were skipped, and why
    notes: Sequence[str] = ()  # what the runner has to say about a job that was not waited for

    @property
    def last_words(self) -> Sequence[str]:
        """The lines that end a command which did not wait for the job."""
        return self.notes or [f"The command does not wait for the job. {self.when_finished}"]

    @property
    def when_finished(self) -> str:
        """Say how to tell that a job which was only submitted is finished."""
        if self.manifest:
            return f"{self.job.output} is finished."
        return (
            f"The run is finished when {self.job.output}/manifest.json {'changes' if self.job.appends else 'appears'}."
        )


def run(
    config: ConfigSource = None,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    append: bool = False,
    beam_args: Sequence[str] = (),
    on_progress: Report | None = None,
    wait: bool = True,
    **flags: Any,
) -> Manifest | None:
    """Run a job, or resume one that was stopped, and return its manifest.

    `config` and `flags` (`input`, `output`, `tokenizer`, `seq_len`, `overrides`) are those of `load_config`.
    `beam_args` are Beam's own options. The result is None only where those merely submit or save the job, or
    where a job was submitted to Dataflow or Slurm with `wait=False`.
    """
    checked = load_config(config, **flags)
    return launch(
        checked, beam_args, workers=workers, overwrite=overwrite, append=append, report=on_progress, wait=wait
    ).manifest


def launch(
    config: Config,
    beam_args: Sequence[str] = (),
    *,
    workers: int | None = None,
    overwrite: bool = False,
    append: bool = False,
    report: Report | None = None,
    announce: Announce | None = None,
    wait: bool = True,
    forked: Processes | None = None,
) -> Launched:
    """Plan a job, claim its output and run it. Every check comes before the first write.

    On Dataflow, `announce` is given the address of the job's page. There and on Slurm, a call without `wait` returns
    once the job is submitted.
    `forked` is a pool of processes that the command has started early, for a local run.
    """
    check_workers(workers)
    config.check_output()
    options = parse_options(beam_args)
    if runner_kind(options) == "local":
        if not overwrite and (older := _older_output(config)):
            return older
        draft = draft_plan(config)
        job = claim_output(draft, overwrite=overwrite, append=append)
        with job.noting_failure(runs_here=True), reporting_progress(job, report):
            result = run_locally(job, options, workers, forked)
        return _launched(draft, job, result, is_finished=True)

    if runner_kind(options) == "slurm":
        if not overwrite and (older := _older_output(config)):
            return older
        request = _slurm_request(beam_args, options, workers)
        draft = draft_plan(config, has_gpus=request.sbatch.has_gpus)  # a login node's own GPUs say nothing
        job, notes = run_on_slurm(draft, request, overwrite=overwrite, append=append, wait=wait, report=report)
        return replace(_launched(draft, job, None, is_finished=not notes), notes=notes)

    if dataflow.is_dry_run(options) and (overwrite or append):
        raise ConfigError("--dry_run stores the plan, so it would change the output. Use `beam-tok plan` instead.")
    options = pipeline_options(beam_args, workers=workers)
    cluster.check_reach(config, options)
    with cluster.new_pipeline(options) as graph:
        # This is the first read of the output, so it comes after all checks of the options.
        if not overwrite and (older := _older_output(config)):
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


def _older_output(config: Config) -> Launched | None:
    """Return the result of a launch that has nothing to do, if an older release has finished this very job."""
    if (older := finished_by_older_release(config)) is None:
        return None
    return Launched(Job(older.url, older.run, "", older.access, {}, beam_tok.__version__), None, older.manifest, {})


def _slurm_request(beam_args: Sequence[str], options: PipelineOptions, workers: int | None) -> Request:
    sbatch, is_dry_run, _ = split_flags(beam_args)
    mode = options.view_as(DirectOptions).direct_running_mode
    return Request(Sbatch.parse(sbatch), local_workers(options, workers), mode, is_dry_run)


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
    return _launched(draft, job, result, is_finished=is_running and wait)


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
    return _launched(draft, job, result, is_finished=is_running)


def _launched(draft: Draft, job: Job, result: PipelineResult | None, *, is_finished: bool) -> Launched:
    manifest = job.read_manifest() if is_finished else None
    if TrainTokenizer.name in job.undecided and manifest and manifest.tokenizer:
        _warn(manifest.tokenizer.warnings)
    if manifest:
        _warn(loss_warnings(manifest))
        _warn(cut_warnings(manifest))
        _warn(mix_warnings(manifest))
        _warn(language_warnings(manifest.languages))
    held_out = draft.plan.config.validation.fraction
    if manifest and manifest.tokenizer and held_out and "validation" not in manifest.splits:
        logger.warning(f"No document fell into the validation split. Raise validation.fraction above {held_out:g}.")
    return Launched(job, result, manifest, {name: found.skipped for name, found in draft.found.items()})


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logger.warning(warning)


def train_tokenizer(
    config: ConfigSource = None,
    *,
    to: str | None = None,
    vocab_size: int | str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    on_progress: Report | None = None,
    **flags: Any,
) -> TokenizerInfo:
    """Train a SentencePiece model on this machine, as a run would, and save it at `to`.

    `to` defaults to the config's `tokenizer.path`. A model that is already there is kept unless `overwrite`.
    """
    check_workers(workers)
    given = load_config(config, **flags)
    own_path = given.tokenizer.path if (given.tokenizer.path or "").endswith(".model") else None
    path = absolute(str(to or own_path or "tokenizer.model"))
    recipe = given.tokenizer.train.model_dump() if given.tokenizer.train else {}
    recipe |= {} if vocab_size is None else {"vocab_size": vocab_size}
    with tempfile.TemporaryDirectory(prefix="beam-tok-") as folder:
        changes = {"output": folder, "save_documents": False, "tokenizer": {"path": path, "train": recipe}}
        checked = load_config(given, overrides=changes)
        draft = draft_plan(load_config(checked, overrides={"tokenizer.path": None}) if overwrite else checked)
        if overwrite:
            check_replaceable(path, draft.access.storage)
        if draft.plan.tokenizer:
            logger.warning(f"{path} exists, so nothing was trained. To train it anew, add --overwrite.")
            return draft.plan.tokenizer
        job = replace(claim_output(draft, overwrite=False, append=False), has_last_pass=False)
        job = replace(job, undecided=job.undecided[: job.undecided.index(TrainTokenizer.name) + 1])
        with reporting_progress(job, on_progress):
            run_locally(job, parse_options([]), workers)
        info = job.workspace.trained_tokenizer()
        assert info is not None
        if overwrite:
            save_model(job.workspace.folder.read(f"tokenizer/{info.file}"), path, job.access.storage, replaces=True)
    _warn(info.warnings)
    return info.model_copy(update={"name": path})
