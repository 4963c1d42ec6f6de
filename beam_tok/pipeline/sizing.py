"""How many workers a run on this machine gets, and whether they are threads or processes. Neither changes the bytes."""

from typing import Literal, NamedTuple

from beam_tok.config.values import format_size
from beam_tok.cores import usable_cores, usable_memory, worker_memory
from beam_tok.errors import ConfigError, counted
from beam_tok.pipeline.plan.model import Plan
from beam_tok.tokens.engines import has_compiled_tokenizers

# The share of a worker's time that holds the GIL, rounded up from the benchmarks' case `gil`.
_GIL_SHARE = 0.2
_GIL_SHARE_OF_PYTHON_WORK = 0.5
_BYTES_A_SECOND = 40e6  # of one worker
_CHAT_BYTES_FOR_PROCESSES = 30_000_000  # the work on conversations and prompts holds the GIL throughout
_SPAWN_SECONDS = 2
_FORK_SECONDS = 0.3

Limit = Literal["cores", "memory", "units", "--workers"]


class Workers(NamedTuple):
    """How many workers a run on this machine gets, and why."""

    number: int
    limit: Limit  # what keeps the number from being higher
    reason: str  # the same in words, with its figures
    threads: int  # for each call to the tokenizer, which uses the cores that no worker has
    warnings: list[str]


def check_workers(asked: int | None) -> None:
    if asked is not None and asked < 1:
        raise ConfigError(f"--workers is {asked}; set it to 1 or more.")


def choose_workers(plan: Plan, asked: int | None = None) -> Workers:
    """Give each core a worker, as far as there are blocks and memory.

    A number that the user asks for overrides both the cores and the memory, since the rule for memory is generous.
    """
    check_workers(asked)
    cores, free = asked or usable_cores(), usable_memory()
    each = worker_memory(max(source.block_size for source in plan.sources.values()))
    fitting = max(free // each, 1)
    memory = f"{format_size(free)} of memory is free, and each worker may need {format_size(each)}"

    limit: Limit = "--workers" if asked else "cores"
    number, reason = cores, f"--workers is {asked}" if asked else f"this process may use {counted(cores, 'core')}"
    if plan.blocks < number and not plan.regroups:  # a mix or a shuffle also has buckets to hand out
        limit, number = "units", max(plan.blocks, 1)
        reason = f"the input makes only about {counted(plan.blocks, 'block')}, and each worker takes a whole block"
    if fitting < number and not asked:
        limit, number, reason = "memory", fitting, f"{memory}. For more, lower block_size or set --workers"
    warnings = [f"{number:,} workers may run out of memory: {memory}. That is enough for {fitting:,}."]
    threads = max(1, cores // max(min(number, plan.blocks), 1))
    return Workers(number, limit, reason, threads, warnings if number > fitting else [])


def prefers_processes(plan: Plan, workers: int, *, forks: bool = False) -> bool:
    """Say whether threads would lose more time waiting for the GIL than processes take to start."""
    chat_bytes = sum(plan.sources[source.name].size for source in plan.config.sources if source.has_parts)
    if chat_bytes > _CHAT_BYTES_FOR_PROCESSES:
        return workers > 1
    is_slow_library = (
        plan.tokenizer is not None and plan.tokenizer.engine == "tokenizers" and not has_compiled_tokenizers()
    )
    is_python_work = is_slow_library or plan.has_short_records or any(step.holds_gil for step in plan.all_steps)
    is_python_work = is_python_work or any(source.has_segments for source in plan.config.sources)
    share, rate = (_GIL_SHARE_OF_PYTHON_WORK, _BYTES_A_SECOND / 3) if is_python_work else (_GIL_SHARE, _BYTES_A_SECOND)
    # A thread waits while another holds the GIL, and they start to queue well before it is held all the time.
    waiting = plan.size / rate * max(share * (workers - 1) / workers**2, min(1.5 * share, 1) - 1 / workers)
    return waiting > (_FORK_SECONDS if forks else _SPAWN_SECONDS)
