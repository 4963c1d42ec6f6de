"""Running on Dataflow: defaults, launch checks, machine sizes, and shipping packages. Nothing here calls Google."""

import contextlib
import logging
import re
import tempfile
import urllib.parse
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.runners.runner import PipelineResult
from apache_beam.transforms.resources import CpuCountHint, MinRamHint, resource_hints_from_options

import beam_tok
from beam_tok.config.values import format_size
from beam_tok.cores import worker_memory
from beam_tok.corpus.training import TrainTokenizer
from beam_tok.errors import ConfigError
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.plan.model import Draft, Plan
from beam_tok.runners import beam_internals
from beam_tok.runners.graph import Hints, Machine
from beam_tok.storage import protocol_of

logger = logging.getLogger(__name__)


_OUR_SETUP_FILE = Path(beam_tok.__file__).parents[1] / "setup.py"
_STORE_LIBRARIES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "abfs": "adlfs"}
# These can change a shard's bytes too. The job lists the libraries of the tokenizer and the steps.
_SHAPING_LIBRARIES = ("numpy", "pyarrow")


def has_own_image(options: PipelineOptions) -> bool:
    worker = options.view_as(WorkerOptions)
    return bool(worker.sdk_container_image or worker.worker_harness_container_image)


def choose_shipping(options: PipelineOptions) -> None:
    """Have Beam build the package from this checkout, unless an option says how the workers get it."""
    setup = options.view_as(SetupOptions)
    if not (has_own_image(options) or setup.setup_file or setup.extra_packages):
        if not _OUR_SETUP_FILE.is_file():
            raise ConfigError(
                "Dataflow's workers need beam-tok. Add --setup_file=CHECKOUT/setup.py, or --sdk_container_image=IMAGE "
                "for an image that is built from templates/dataflow/Dockerfile."
            )
        setup.setup_file = str(_OUR_SETUP_FILE)
    named = [("setup_file", setup.setup_file), ("requirements_file", setup.requirements_file)]
    for flag, path in [*named, *(("extra_package", package) for package in setup.extra_packages or ())]:
        if path and "://" not in path and not Path(path).is_file():
            raise ConfigError(f"--{flag} is {path}, but there is no such file. Check the path.")
    if setup.setup_file:
        setup.setup_file = str(Path(setup.setup_file).resolve())  # Beam fails on a bare name


@contextlib.contextmanager
def pinning_libraries(paths: Iterable[str], versions: dict[str, str], options: PipelineOptions) -> Iterator[None]:
    """Give the workers a requirements file with these versions, and the launcher's for the stores of these paths.

    Without it, a worker would install no extra, and would install the newest tokenizer library, which fails our check.
    """
    setup = options.view_as(SetupOptions)
    if has_own_image(options):
        yield
        return
    own = Path(setup.requirements_file).read_text(encoding="utf-8") if setup.requirements_file else ""
    with tempfile.TemporaryDirectory(prefix="beam-tok-") as folder:
        pinned = Path(folder, "requirements.txt")
        pinned.write_text("\n".join([*_pins(paths, versions), own]), encoding="utf-8")
        setup.requirements_file = str(pinned)
        # The workers fetch their other dependencies anyway, and wheels for this machine may not suit them.
        setup.requirements_cache = setup.requirements_cache or "skip"
        yield


def paths_of_run(draft: Draft, job: Job) -> list[str]:
    config = draft.plan.config
    paths = [job.output, config.cache or "", *(file.path for found in draft.found.values() for file in found.files)]
    if TrainTokenizer.name in job.undecided and config.tokenizer.path:
        paths.append(config.tokenizer.path)
    return paths


def _pins(paths: Iterable[str], own: dict[str, str]) -> list[str]:
    names = {_STORE_LIBRARIES[each] for each in set(map(protocol_of, paths)) & _STORE_LIBRARIES.keys()}
    versions = {name: version(name) for name in (*names, *_SHAPING_LIBRARIES)} | own
    return [f"{name}=={number}" for name, number in sorted(versions.items())]


_REQUIRED = {"project": "my-project", "region": "us-central1", "temp_location": "gs://my-bucket/tmp"}


def complete_options(options: PipelineOptions, workers: int | None) -> None:
    """Check `options`, and add our defaults. `workers` is the number of machines."""
    _check_cloud_options(options)
    choose_shipping(options)
    _keep_machine_type(options)
    _keep_workers(options, workers)
    # Not every environment has pip. Our workers compare the versions that matter.
    options.view_as(DebugOptions).add_experiment(beam_internals.NO_PIP_FREEZE)


def has_service_option(options: PipelineOptions, name: str) -> bool:
    """Say whether a service option is set. The launch of a template passes these as experiments."""
    own = options.view_as(GoogleCloudOptions).dataflow_service_options or ()
    return name in (each.partition("=")[0] for each in (*own, *(options.view_as(DebugOptions).experiments or ())))


def _keep_machine_type(options: PipelineOptions) -> None:
    machine_type, standard = options.view_as(WorkerOptions).machine_type, options.view_as(StandardOptions)
    if machine_type and has_service_option(options, "enable_prime"):
        raise ConfigError("Dataflow Prime chooses its own machines. Leave out either enable_prime or --machine_type.")
    if machine_type and standard.resource_hints:
        logger.warning(
            f"--resource_hints would override --machine_type={machine_type}, so no hint is sent. "
            "To have Dataflow choose by the hints, leave out the machine type."
        )
        standard.resource_hints = []


def _keep_workers(options: PipelineOptions, workers: int | None) -> None:
    """Set the number of machines, and keep Dataflow from going below it.

    Dataflow removes machines while a step is serial. It is slow to add them again, since a unit looks like little work.
    """
    pool, cloud = options.view_as(WorkerOptions), options.view_as(GoogleCloudOptions)
    if workers:
        pool.max_num_workers = pool.max_num_workers or max(workers, pool.num_workers or 0)
        pool.num_workers = pool.num_workers or min(workers, pool.max_num_workers)
    if pool.num_workers and pool.autoscaling_algorithm != "NONE" and not has_service_option(options, "min_num_workers"):
        cloud.dataflow_service_options = [
            *(cloud.dataflow_service_options or ()),
            f"min_num_workers={pool.num_workers}",
        ]


def _check_cloud_options(options: PipelineOptions) -> None:
    """Check the cloud options. Beam does so only after it has called gcloud for a region, or has made a bucket."""
    cloud = options.view_as(GoogleCloudOptions)
    cloud.temp_location = cloud.temp_location or cloud.staging_location
    if missing := [f"--{name}={example}" for name, example in _REQUIRED.items() if not getattr(cloud, name)]:
        raise ConfigError(f"Dataflow needs more options. Add {' '.join(missing)}, with your own values.")
    if is_on_this_machine(options):
        return
    problems = beam_internals.cloud_name_problems(cloud)
    for name in ("temp_location", "staging_location"):
        if getattr(cloud, name) and not beam_internals.is_bucket_folder(cloud, name):
            problems.append(f"--{name} is {getattr(cloud, name)}; write gs://BUCKET/FOLDER.")
    if problems:
        raise ConfigError(*problems)


def is_on_this_machine(options: PipelineOptions) -> bool:
    """Say whether --dataflow_endpoint names a local fake of the service, with which Beam allows local paths."""
    return urllib.parse.urlsplit(options.view_as(GoogleCloudOptions).dataflow_endpoint or "").hostname == "localhost"


def is_dry_run(options: PipelineOptions) -> bool:
    return bool(options.view_as(TestOptions).dry_run)


def starts_a_job(options: PipelineOptions) -> bool:
    return not (is_dry_run(options) or options.view_as(GoogleCloudOptions).template_location)


def job_page(result: PipelineResult, options: PipelineOptions) -> str:
    cloud = options.view_as(GoogleCloudOptions)
    return f"https://console.cloud.google.com/dataflow/jobs/{cloud.region}/{result.job_id()}?project={cloud.project}"


_MACHINE_BYTES = 10**9  # for the system and Dataflow's own processes
_FEWEST_CORES = 2  # of the machines with which Dataflow meets a hint
# No common family has more than this for a core.
_GIB_A_CORE = {"highcpu": 2, "standard": 4, "highmem": 8}
_LISTED_TYPE = re.compile(rf"-({'|'.join(_GIB_A_CORE)})-(\d+)(?:-|$)")  # as in n2-standard-8
_CUSTOM_TYPE = re.compile(r"custom-(\d+)-(\d+)")  # cores and MiB, as in n2-custom-8-32768


def can_have_gpus(options: PipelineOptions) -> bool:
    """Say whether the workers have GPUs, or a hint may ask for them."""
    return has_service_option(options, "worker_accelerator") or not _what_rules_out_hints(options)


def choose_hints(plan: Plan, options: PipelineOptions) -> Hints:
    """Set the whole pipeline's hints in `options`, unless given, and return those for parts of it."""
    needs_gpus = any(step.device == "cuda" for step in plan.device_steps.values())
    if obstacle := _what_rules_out_hints(options):
        _warn_of_memory(plan, obstacle, options.view_as(WorkerOptions).machine_type or "")
        if needs_gpus and not can_have_gpus(options):
            logger.warning(
                f"With {obstacle} no hint is sent, so the workers get no GPU. Leave it out, or add "
                '--dataflow_service_options="worker_accelerator=type:nvidia-l4;count:1;install-nvidia-driver".'
            )
        return Hints(asks_for_gpus=False)
    hints = resource_hints_from_options(options)
    given_memory, given_cores = (int(hints.get(hint.urn, 0)) for hint in (MinRamHint, CpuCountHint))
    by_block = {name: _needed(each.block_size, given_cores or _FEWEST_CORES) for name, each in plan.sources.items()}
    wanted = {source.name: source.memory or given_memory or by_block[source.name] for source in plan.config.all_sources}
    # After regrouping, a block belongs to no source, and may be as large as any.
    common = given_memory or (max(by_block.values()) if plan.regroups else min(wanted.values()))

    def machine(memory: int) -> Machine:
        # Each core works on a block, so with memory alone we might get more cores than it is enough for.
        # But the machines with GPUs inherit the pipeline's hints, and they come with few numbers of cores.
        return Machine(memory, 0 if given_memory or given_cores or needs_gpus else _cores_for(memory))

    if not given_memory:
        standard = options.view_as(StandardOptions)
        own = (f"{name}={value}" for name, value in machine(common).hints.items())
        standard.resource_hints = [*standard.resource_hints, *own]
    return Hints({name: machine(memory) for name, memory in wanted.items() if memory > common})


def _what_rules_out_hints(options: PipelineOptions) -> str | None:
    """Return an option that needs a fixed type of machine, if one is set. With a hint, Dataflow chooses it."""
    pool = options.view_as(WorkerOptions)
    obstacles = {
        "--machine_type": pool.machine_type,
        "--flexrs_goal": options.view_as(GoogleCloudOptions).flexrs_goal,
        "worker_accelerator": has_service_option(options, "worker_accelerator"),
        "Hyperdisk Balanced": "hyperdisk-balanced" in (pool.disk_type or ""),
        "--disk_provisioned_iops": pool.disk_provisioned_iops,
        "--disk_provisioned_throughput_mibps": pool.disk_provisioned_throughput_mibps,
    }
    return next((name for name, is_given in obstacles.items() if is_given), None)


def _warn_of_memory(plan: Plan, obstacle: str, machine_type: str) -> None:
    for source in plan.config.all_sources:
        if source.memory:
            logger.warning(
                f'With {obstacle} no hint is sent, so the memory of source "{source.name}" has no effect. '
                f"See that the --machine_type has {format_size(source.memory)}."
            )
    if size := _size_of(machine_type):
        needed = _needed(max(source.block_size for source in plan.sources.values()), size.cores)
        if needed > size.memory:
            logger.warning(
                f"The {size.cores} cores of {machine_type} may need {format_size(needed)}, which is more than it has. "
                "Choose a --machine_type with more memory for each core, or a smaller block_size."
            )


def _size_of(machine_type: str) -> Machine | None:
    """Return a machine type's cores and the most memory that it can have, if its name tells."""
    if found := _CUSTOM_TYPE.search(machine_type):
        return Machine(int(found[2]) * 2**20, int(found[1]))
    if found := _LISTED_TYPE.search(machine_type):
        return Machine(int(found[2]) * _GIB_A_CORE[found[1]] * 2**30, int(found[2]))
    return None


def _needed(block_size: int, cores: int) -> int:
    return _MACHINE_BYTES + cores * worker_memory(block_size)


def _cores_for(memory: int) -> int:
    """Return the cores of the smallest machine that has this much memory. Dataflow takes `cpu_count` as exact."""
    cores = _FEWEST_CORES
    while cores * _GIB_A_CORE["highmem"] * 10**9 < memory:
        cores *= 2
    return cores
