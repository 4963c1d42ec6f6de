"""Getting the document steps ready at launch: their checks, and all that a resume must compare."""

from typing import Any

from beam_tok.config import Config, SourceConfig
from beam_tok.curation.custom import Custom
from beam_tok.curation.dependencies import Watch, library_versions
from beam_tok.curation.registry import steps_for
from beam_tok.curation.users_code import code_digest


def filter_code(config: Config) -> dict[str, str]:
    steps = (step for source in config.sources for step in steps_for(config, source).values())
    return {step.title: code_digest(step.target) for step in steps if isinstance(step, Custom)}


def step_dependencies(config: Config, source: SourceConfig, watch: Watch, launch: Any = None) -> dict[str, str]:
    facts: dict[str, str] = {}
    for step in steps_for(config, source).values():
        step.pack_files(launch)
        facts |= {f"the rules of {step.name}": str(step.version)} | library_versions(*step.libraries)
        facts |= step.depends_on(watch)
    return facts
