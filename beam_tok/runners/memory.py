"""How much memory to ask of Dataflow, the one runner that heeds a hint."""

import logging
import re

from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, StandardOptions, WorkerOptions
from apache_beam.transforms.resources import CpuCountHint, MinRamHint, resource_hints_from_options

from beam_tok.plan.model import Plan
from beam_tok.transforms.wiring import MemoryHints

logger = logging.getLogger(__name__)

_MACHINE_BYTES = 10**9  # for the system and Dataflow's own processes
_BUNDLE_BYTES = 600 * 10**6
_BUNDLE_BLOCKS = 12
# Dataflow's smallest machines have one core, but it may meet a hint with a machine that has two.
_ASSUMED_CORES = 2
_CORES_IN_MACHINE_TYPE = re.compile(r"-(\d+)")  # as in n2-standard-8 and n2-custom-8-32768


def hint_memory(plan: Plan, options: PipelineOptions) -> MemoryHints:
    """Set the whole pipeline's hint in `options`, unless it is given, and return those of sources that need more."""
    if options.view_as(GoogleCloudOptions).flexrs_goal:
        if any(source.memory for source in plan.config.sources):
            logger.warning("FlexRS takes no hints, so memory has no effect. Choose a --machine_type.")
        return {}
    bundles = _bundles_at_once(options)
    by_block = {
        name: _MACHINE_BYTES + bundles * (_BUNDLE_BYTES + _BUNDLE_BLOCKS * source.block_size)
        for name, source in plan.sources.items()
    }
    given = int(resource_hints_from_options(options).get(MinRamHint.urn, 0))
    wanted = {source.name: source.memory or given or by_block[source.name] for source in plan.config.sources}
    # After regrouping, a block belongs to no source, and may be as large as any.
    common = given or (max(by_block.values()) if plan.config.regroups else min(wanted.values()))
    if not given:
        standard = options.view_as(StandardOptions)
        standard.resource_hints = [*standard.resource_hints, f"min_ram={common}B"]
    return {name: memory for name, memory in wanted.items() if memory > common}


def _bundles_at_once(options: PipelineOptions) -> int:
    """A hint is for a whole machine, and in a batch job each of its cores works on one bundle."""
    named = _CORES_IN_MACHINE_TYPE.search(options.view_as(WorkerOptions).machine_type or "")
    hinted = int(resource_hints_from_options(options).get(CpuCountHint.urn, 0))
    return max(int(named[1]) if named else 0, hinted) or _ASSUMED_CORES
