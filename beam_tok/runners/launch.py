"""From a config to a finished output, in one call."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.runners.runner import PipelineResult

from beam_tok import pipeline
from beam_tok.config import Config, ConfigSource, load_config
from beam_tok.errors import ConfigError, listed
from beam_tok.plan.drafting import draft_plan
from beam_tok.plan.model import Draft
from beam_tok.runners import cluster, flink
from beam_tok.runners.local import run_locally
from beam_tok.runners.options import parse_options, runner_kind
from beam_tok.runners.progress import Progress, reporting_progress
from beam_tok.shards.manifest import Manifest, TokenizerInfo
from beam_tok.steps.job import Job
from beam_tok.steps.prepare import claim_output
from beam_tok.steps.training import save_model
from beam_tok.storage import absolute

logger = logging.getLogger(__name__)

Report = Callable[[Progress], None]


@dataclass(frozen=True)
class Launched:
    job: Job
    result: PipelineResult  # Beam's, which holds the counters
    manifest: Manifest | None  # None if the job was only submitted
    skipped: dict[str, list[tuple[str, str]]]  # each source's files that were passed over, and why


def run(
    config: ConfigSource = None,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    append: bool = False,
    beam_args: Sequence[str] = (),
    on_progress: Report | None = None,
    **flags: Any,
) -> Manifest | None:
    """Run a job, or go on with one that was stopped, and return its manifest.

    `config` and `flags` (`input`, `output`, `tokenizer`, `seq_len`, `overrides`) are those of `load_config`.
    `beam_args` are Beam's own options. The result is None only where those merely submit or save the job.
    """
    checked = load_config(config, **flags)
    return launch(checked, beam_args, workers=workers, overwrite=overwrite, append=append, report=on_progress).manifest


def launch(
    config: Config,
    beam_args: Sequence[str] = (),
    *,
    workers: int | None = None,
    overwrite: bool = False,
    append: bool = False,
    report: Report | None = None,
    wait: bool = True,
) -> Launched:
    """Every check comes before the first write."""
    _check_workers(workers)
    config.check_output()
    options = parse_options(beam_args)
    kind = runner_kind(options)
    if kind == "flink":
        options = PipelineOptions([*beam_args, *flink.flink_flags(options, workers)])
    draft = draft_plan(config)
    if kind != "local":
        _check_reach(draft, options)
    job = claim_output(draft, overwrite=overwrite, append=append)
    skipped = {name: found.skipped for name, found in draft.found.items()}
    if kind == "local":
        with reporting_progress(job, report):
            result = run_locally(lambda graph, job: pipeline.build(graph, job, {}), job, options, workers)
    else:
        wait = wait and not options.view_as(PortableOptions).output_executable_path
        with reporting_progress(job, report if wait else None):
            result = cluster.submit(lambda graph: pipeline.build(graph, job, {}), options, wait=wait)
        if not wait:
            return Launched(job, result, None, skipped)
    manifest = job.read_manifest()
    if job.trains and manifest.tokenizer:
        _warn(manifest.tokenizer.warnings)
    return Launched(job, result, manifest, skipped)


def _check_workers(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise ConfigError(f"--workers is {workers}; set it to 1 or more.")


def _check_reach(draft: Draft, options: PipelineOptions) -> None:
    if options.view_as(PortableOptions).environment_type != "LOOPBACK":
        cluster.check_no_spelled_out_secret(draft)
    if (paths := cluster.local_paths(draft)) and not flink.workers_share_our_disk(options):
        if options.view_as(PortableOptions).environment_type in (None, "DOCKER"):
            raise ConfigError(
                f"{listed(paths, 3)}: workers in Beam's containers can't see local paths, and what they wrote would "
                "stay on them. Use an object store such as s3://, or a shared mount with --environment_type=EXTERNAL."
            )
        logger.warning(f"{listed(paths, 3)}: a local path must be a mount that every worker has at the same place.")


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
    _check_workers(workers)
    given = load_config(config, **flags)
    own_path = given.tokenizer.path if (given.tokenizer.path or "").endswith(".model") else None
    path = absolute(str(to or own_path or "tokenizer.model"))
    recipe = given.tokenizer.train.model_dump() if given.tokenizer.train else {}
    recipe |= {} if vocab_size is None else {"vocab_size": vocab_size}
    with tempfile.TemporaryDirectory(prefix="beam-tok-") as folder:
        changes = {"output": folder, "save_documents": False, "tokenizer": {"path": path, "train": recipe}}
        checked = load_config(given, overrides=changes)
        draft = draft_plan(load_config(checked, overrides={"tokenizer.path": None}) if overwrite else checked)
        if draft.plan.tokenizer:
            logger.warning(f"{path} exists, so nothing was trained. To train it anew, add --overwrite.")
            return draft.plan.tokenizer
        job = claim_output(draft, overwrite=False, append=False)
        with reporting_progress(job, on_progress):
            run_locally(lambda graph, job: pipeline.build_training(graph, job, {}), job, PipelineOptions([]), workers)
        info = job.workspace.trained_tokenizer()
        assert info is not None
        if overwrite:
            job.access.storage.remove(path)
            save_model(job.workspace.folder.read(f"tokenizer/{info.file}"), path, job.access.storage)
    _warn(info.warnings)
    return info.model_copy(update={"name": path})
