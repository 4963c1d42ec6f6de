"""Checking Beam's own options, and completing them with our defaults."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions

from beam_tok.cores import usable_cores
from beam_tok.errors import ConfigError, suggest
from beam_tok.runners.beam_internals import flags_of, in_memory_threads
from beam_tok.runners.dataflow import complete_options
from beam_tok.runners.flink import flink_flags
from beam_tok.runners.slurm.options import DRY_RUN, SBATCH, Sbatch, split_flags
from beam_tok.runners.spark import spark_flags
from beam_tok.storage.secrets import hide_secret, without_secrets_of

Kind = Literal["local", "flink", "spark", "dataflow", "slurm", "other"]

_KINDS: dict[str, Kind] = {
    "DirectRunner": "local",
    "FnApiRunner": "local",
    "FlinkRunner": "flink",
    "SparkRunner": "spark",
    "DataflowRunner": "dataflow",
    "SlurmRunner": "slurm",
    "PortableRunner": "other",
    "PrismRunner": "other",
}
# Only Beam's Java side knows these. Python hands them on to the job server.
_FLINK_FLAGS = [
    "parallelism",
    "execution_mode_for_batch",
    "load_balance_bundles",
    "environment_expiration_millis",
    "max_bundle_size",
    "max_bundle_time_mills",
    "number_of_execution_retries",
    "execution_retry_delay",
    "checkpointing_interval",
    "object_reuse",
    "use_data_stream_for_batch",
    "attached_mode",
    "flink_conf_dir",
    "faster_copy",
    "disable_metrics",
    "operator_chaining",
    "state_backend",
    "state_backend_storage_path",
    "savepoint_path",
    "job_check_interval_in_secs",
]
_JAVA_FLAGS = {"flink": _FLINK_FLAGS, "other": _FLINK_FLAGS, "spark": ["app_name", "environment_expiration_millis"]}


class CachedViews(PipelineOptions):
    """Options that cache their views. Beam asks for several at each transform, and would build a parser for each."""

    def view_as(self, cls: Any) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]


def runner_kind(options: PipelineOptions) -> Kind:
    name = options.view_as(StandardOptions).runner or "DirectRunner"
    for known, kind in _KINDS.items():
        if name.lower() in (known.lower(), known.lower().removesuffix("runner")):
            return kind
    raise ConfigError(f'--runner is "{hide_secret(name)}". Use one of {", ".join(_KINDS)}.{suggest(name, _KINDS)}')


def _beam_parser() -> argparse.ArgumentParser:
    """Return Beam's argument parser, which Beam only passes to a callback for extra arguments."""
    parsers: list[argparse.ArgumentParser] = []
    PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    parsers[0].exit_on_error = False
    return parsers[0]


def beam_flags() -> list[str]:
    return [flag for flag in flags_of(_beam_parser()) if flag not in ("-h", "--help")]


def parse_options(arguments: Sequence[str], own_flags: Iterable[str] = ()) -> PipelineOptions:
    """Parse Beam's options. Beam ignores an unknown flag, but here it is an error that names the nearest known one."""
    if not arguments:
        return CachedViews([])
    parser = _beam_parser()
    sbatch, is_dry_run, arguments = split_flags(arguments)
    try:
        _, unknown = parser.parse_known_args(list(arguments))
    except argparse.ArgumentError as error:
        error.message = hide_secret(without_secrets_of(arguments, error.message))
        raise ConfigError(f"{error}. See Beam's pipeline options.") from None
    options = CachedViews(list(arguments))
    java_flags = [f"--{name}" for name in _JAVA_FLAGS.get(runner_kind(options), ())]
    for before, argument in zip(["", *unknown], unknown, strict=False):
        flag = argument.partition("=")[0]
        if flag in java_flags or (before in java_flags and not flag.startswith("--")):
            continue
        if not flag.startswith("-"):
            shown = without_secrets_of(arguments, argument)
            raise ConfigError(f'Unexpected argument "{shown}". Write each of Beam\'s options as --NAME=VALUE.')
        known = [*own_flags, *beam_flags(), *java_flags]
        otherwise = " Settings without a flag take --set KEY=VALUE." if "--set" in known else ""
        if runner_kind(options) == "slurm":
            otherwise += f' Give sbatch\'s options as in {SBATCH}="--partition=cpu".'
        shown = without_secrets_of(arguments, hide_secret(flag))
        raise ConfigError(f"Unknown option {shown}.{suggest(flag, known)}{otherwise}")
    if runner_kind(options) == "slurm":
        _check_for_slurm(options, sbatch)
    elif sbatch:
        raise ConfigError(f"{SBATCH} is for Slurm. Add --runner=SlurmRunner.")
    elif is_dry_run:
        dataflows = " Dataflow's own option is --dry_run=true." if runner_kind(options) == "dataflow" else ""
        raise ConfigError(f"{DRY_RUN} is for --runner=SlurmRunner. Here, use `beam-tok plan`.{dataflows}")
    return options


def _check_for_slurm(options: PipelineOptions, sbatch: Sequence[str]) -> None:
    Sbatch.parse(sbatch)
    given = options.get_all_options(drop_default=True).keys() - {"runner", "direct_running_mode", "direct_num_workers"}
    if name := min(given, default=""):
        fix = f"Write {DRY_RUN}." if name == "dry_run" else f'Give sbatch\'s options as in {SBATCH}="--array=0-99".'
        raise ConfigError(f"--{name} is an option of Beam's that has no effect on Slurm. {fix}")


def local_workers(options: PipelineOptions, workers: int | None) -> int | None:
    """Return the number of local workers that the user asks for, with our option or with Beam's, if any."""
    beams: int = options.view_as(DirectOptions).direct_num_workers
    return workers or (beams if beams > 1 else None)  # Beam's default is 1


def running_mode(options: PipelineOptions) -> str:
    return str(options.view_as(DirectOptions).direct_running_mode)


def pipeline_options(arguments: Sequence[str] = (), *, workers: int | None = None) -> PipelineOptions:
    """Return Beam options for a pipeline of your own, with the defaults of `beam-tok run`.

    Locally that is a thread for each core, and a runner that downloads nothing and opens no port. Only with
    --direct_running_mode=multi_processing does Beam start processes of its own, and servers for them.
    """
    options = parse_options(arguments)
    kind = runner_kind(options)
    if kind == "slurm":
        raise ConfigError("Slurm runs only beam-tok's own passes. Start a pipeline of your own in a job, with sbatch.")
    if kind == "flink":
        return PipelineOptions([*arguments, *flink_flags(options, workers)])
    if kind == "spark":
        return PipelineOptions([*spark_flags(options, workers), *arguments])
    if kind == "dataflow":
        complete_options(options, workers)
    if kind == "other" and workers:
        raise ConfigError(
            "--workers has no meaning for this runner. Use the runner's own option, such as --parallelism."
        )
    if kind == "local":
        options.view_as(StandardOptions).runner = "FnApiRunner"
        direct, given = options.view_as(DirectOptions), options.get_all_options(drop_default=True)
        direct.direct_num_workers = workers or given.get("direct_num_workers") or usable_cores()
        if direct.direct_running_mode != "multi_processing":  # Beam's multi_threading would start servers too
            in_memory_threads(direct, direct.direct_num_workers)
    return options
