"""Running on a cluster, whose workers share neither our disk nor our environment."""

from collections.abc import Callable

import apache_beam as beam
import orjson
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.runner import PipelineResult

from beam_tok.errors import BeamTokError, ConfigError
from beam_tok.plan.model import Draft
from beam_tok.runners.failures import error_from
from beam_tok.storage import is_local
from beam_tok.storage.secrets import STASH_PREFIX


def local_paths(draft: Draft) -> list[str]:
    """The paths on this machine that workers would have to reach."""
    config = draft.plan.config
    paths = [str(config.output), *(found.files[0].path for found in draft.found.values())]
    paths += [file.path for found in draft.found.values() for file in found.files[1:] if file.path[0] == "/"][:1]
    paths += [config.tokenizer.path] if config.tokenizer.path and draft.plan.tokenizer is None else []
    return list(dict.fromkeys(filter(is_local, paths)))


def check_no_spelled_out_secret(draft: Draft) -> None:
    if STASH_PREFIX in repr(draft.access) or STASH_PREFIX.encode() in orjson.dumps(draft.plan.settings):
        raise ConfigError(
            "The config spells out a secret, which a job graph must not hold. Write env:NAME in its place and set "
            "NAME on the workers, or write secret:projects/PROJECT/secrets/NAME for Google's Secret Manager."
        )


def submit(build: Callable[[beam.Pipeline], None], options: PipelineOptions, *, wait: bool) -> PipelineResult:
    try:
        pipeline = beam.Pipeline(options=options)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    build(pipeline)
    try:
        result = pipeline.run()
        if wait:
            result.wait_until_finish()
    except BeamTokError:
        raise
    except Exception as error:
        raise error_from(f"{type(error).__name__}: {error}") from error
    return result
