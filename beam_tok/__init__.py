"""Turn raw text corpora into training-ready token shards with Apache Beam."""

import importlib
from typing import Any

__version__ = "0.2.0"

# The module of each name, and after a colon its name there, if that differs. Each is imported on first use, so that
# reading an output never loads Beam.
_PUBLIC = {
    "run": "runners.launch",
    "train_tokenizer": "runners.launch",
    "pipeline_options": "runners.options",
    "plan_run": "tools.estimate",
    "preview_run": "tools.preview.findings",
    "prepare": "pipeline.prepare",
    "Job": "pipeline.job",
    "Config": "config",
    "load_config": "config",
    "Block": "block",
    "ReadDocuments": "runners.transforms",
    "ToBlocks": "runners.transforms",
    "Normalize": "runners.transforms",
    "MapDocuments": "runners.transforms",
    "Tokenize": "runners.transforms",
    "TokenizeText": "runners.tokenize_text",
    "Pack": "runners.transforms",
    "WriteShards": "runners.transforms",
    "open_dataset": "output.dataset",
    "trainer_inputs": "output.dataset",
    "verify_output": "tools.verify.output",
    "export": "tools.export",
    "write_report": "tools.report.page",
    "remove_output": "pipeline.prepare",
    "resolve_dataset": "sources.hub",
    "read_yaml": "config.loading",
    "holds_secret": "config.credentials",
    "redact_urls": "storage.secrets",
    "run_command": "cli:main",
    "print_line": "cli.terminal",
    "showing_progress": "cli.progress",
    "Manifest": "output.manifest",
    "BeamTokError": "errors",
    "ConfigError": "errors",
    "InputError": "errors",
    "RunError": "errors",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, own_name = _PUBLIC[name].partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), own_name or name)


def __dir__() -> list[str]:
    return __all__
