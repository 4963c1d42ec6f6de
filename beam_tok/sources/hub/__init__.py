"""Sources on the Hugging Face Hub: which files a dataset stands for, and how they are read."""

from beam_tok.sources.hub.resolve import HubFiles, pin_hub_path, resolve_dataset

__all__ = ["HubFiles", "pin_hub_path", "resolve_dataset"]
