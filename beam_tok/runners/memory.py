"""Which machines to ask of Dataflow, the one runner that heeds a hint."""

import logging
import re

from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, StandardOptions, WorkerOptions
from apache_beam.transforms.resources import CpuCountHint, MinRamHint, resource_hints_from_options

from beam_tok.config.values import format_size
from beam_tok.plan.model import Plan
from beam_tok.runners.dataflow import has_service_option
from beam_tok.runners.graph import Machine, MemoryHints

logger = logging.getLogger(__name__)

_MACHINE_BYTES = 10**9  # for the system and Dataflow's own processes
_BUNDLE_BYTES = 600 * 10**6
_BUNDLE_BLOCKS = 16  # four of them for what is fetched and uploaded beside the work
_FEWEST_CORES = 2  # of the machines with which Dataflow meets a hint
# No common family has more than this for a core.
_GIB_A_CORE = {"highcpu": 2, "standard": 4, "highmem": 8}
_LISTED_TYPE = re.compile(rf"-({'|'.join(_GIB_A_CORE)})-(\d+)(?:-|$)")  # as in n2-standard-8
_CUSTOM_TYPE = re.compile(r"custom-(\d+)-(\d+)")  # cores and MiB, as in n2-custom-8-32768


def hint_memory(plan: Plan, options: PipelineOptions) -> MemoryHints:
    """Set the whole pipeline's hints in `options`, unless given, and return those of sources that need more."""
    if obstacle := _what_rules_out_hints(options):
        _warn_of_memory(plan, obstacle, options.view_as(WorkerOptions).machine_type or "")
        return {}
    hints = resource_hints_from_options(options)
    given_memory, given_cores = (int(hints.get(hint.urn, 0)) for hint in (MinRamHint, CpuCountHint))
    by_block = {name: _needed(each.block_size, given_cores or _FEWEST_CORES) for name, each in plan.sources.items()}
    wanted = {source.name: source.memory or given_memory or by_block[source.name] for source in plan.config.sources}
    # After regrouping, a block belongs to no source, and may be as large as any.
    common = given_memory or (max(by_block.values()) if plan.regroups else min(wanted.values()))

    def machine(memory: int) -> Machine:
        # Each core works on a block, so with memory alone we might get more cores than it is enough for.
        return Machine(memory, 0 if given_memory or given_cores else _cores_for(memory))

    if not given_memory:
        standard = options.view_as(StandardOptions)
        own = (f"{name}={value}" for name, value in machine(common).hints.items())
        standard.resource_hints = [*standard.resource_hints, *own]
    return {name: machine(memory) for name, memory in wanted.items() if memory > common}


def _what_rules_out_hints(options: PipelineOptions) -> str | None:
    """A hint overrides a machine type, and has Dataflow choose among machines, which these others don't allow."""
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
    for source in plan.config.sources:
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
    """Its cores and the most memory that it can have, if its name tells."""
    if found := _CUSTOM_TYPE.search(machine_type):
        return Machine(int(found[2]) * 2**20, int(found[1]))
    if found := _LISTED_TYPE.search(machine_type):
        return Machine(int(found[2]) * _GIB_A_CORE[found[1]] * 2**30, int(found[2]))
    return None


def _needed(block_size: int, cores: int) -> int:
    return _MACHINE_BYTES + cores * (_BUNDLE_BYTES + _BUNDLE_BLOCKS * block_size)


def _cores_for(memory: int) -> int:
    """Dataflow takes `cpu_count` as exact, so it must be that of a machine which has this much memory."""
    cores = _FEWEST_CORES
    while cores * _GIB_A_CORE["highmem"] * 10**9 < memory:
        cores *= 2
    return cores
