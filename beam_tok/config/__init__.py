"""Frozen, checked settings."""

from beam_tok.config.loading import ConfigSource, load_config
from beam_tok.config.settings import (
    Config,
    CustomFilter,
    FilterConfig,
    NormalizeConfig,
    PackConfig,
    SourceConfig,
    TokenizerConfig,
    TrainConfig,
)

__all__ = [
    "Config",
    "ConfigSource",
    "CustomFilter",
    "FilterConfig",
    "NormalizeConfig",
    "PackConfig",
    "SourceConfig",
    "TokenizerConfig",
    "TrainConfig",
    "load_config",
]
