"""The entry point of the Dataflow flex template. templates/dataflow/metadata.json describes its parameters.

Google's launcher gives each parameter as --name=value and adds Beam's options. It waits for this program to exit, so
the program only submits: the job writes its own manifest.
"""

import argparse
import difflib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence

from apache_beam.options.pipeline_options import PipelineOptions

import beam_tok
from beam_tok import BeamTokError, Config, ConfigError

logger = logging.getLogger(__name__)


def one_or_many(value: str) -> list[str]:
    """Parse one value, or a JSON list. A parameter can't be repeated, and a path may hold any separator."""
    if not value.startswith("["):
        return [value]
    try:
        items = json.loads(value)
        if all(isinstance(item, str) for item in items):
            return list(items)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError('write one value, or a JSON list of strings such as ["a", "b"]')


def switch(value: str) -> bool:
    if value.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("write true or false")
    return value.lower() == "true"


def secret_name(value: str) -> str:
    # The value is not echoed: it may be the token.
    if not re.fullmatch(r"projects/[\w.:-]+/secrets/[\w-]+(/versions/[\w-]+)?", value):
        raise argparse.ArgumentTypeError("write the secret's name, as in projects/PROJECT/secrets/NAME")
    return value


PARAMETERS = {
    "config": str,
    "input": one_or_many,
    "output": str,
    "tokenizer": str,
    "seq_len": str,
    "set": one_or_many,
    "overwrite": switch,
    "append": switch,
    "workers": int,
    "hf_token_secret": secret_name,
    "sdk_container_image": str,
}


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the template's parameters, and Beam's options."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False, exit_on_error=False)
    for name, kind in PARAMETERS.items():
        parser.add_argument(f"--{name}", type=kind)  # type: ignore[arg-type]
    try:
        # A field that was left empty in the console may still arrive.
        given, others = parser.parse_known_args([each for each in arguments if not re.fullmatch(r"--\w+=", each)])
    except argparse.ArgumentError as error:
        raise ConfigError(f"{error}.") from None
    if given.overwrite and given.append:
        raise ConfigError("overwrite and append contradict each other. Give one.")
    image = given.sdk_container_image or os.environ.get("BEAM_TOK_IMAGE")
    return given, [*_in_beams_spelling(others), *([f"--sdk_container_image={image}"] if image else [])]


def _beam_parser() -> argparse.ArgumentParser:
    parsers: list[argparse.ArgumentParser] = []
    PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)  # Beam passes its parser to this function
    parsers[0].allow_abbrev = parsers[0].exit_on_error = False
    return parsers[0]


def _knows(parser: argparse.ArgumentParser, argument: str) -> bool:
    try:
        return not parser.parse_known_args([argument])[1]
    except argparse.ArgumentError:  # it knows the option; the run will say what is wrong with the value
        return True


def _in_beams_spelling(arguments: Sequence[str]) -> Iterator[str]:
    """Respell options such as workerMachineType or worker-machine-type, which Google's pages use too.

    Unknown options are left out, since a newer launcher may add some that this Beam lacks.
    """
    parser = _beam_parser()
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        name = flag.lstrip("-")
        respelled = "--" + re.sub(r"-|(?<=[a-z])(?=[A-Z])", "_", name).lower()
        if not equals or _knows(parser, argument):
            yield argument
        elif respelled[2:] not in PARAMETERS and _knows(parser, f"{respelled}={value}"):
            yield f"{respelled}={value}"
        elif meant := difflib.get_close_matches(name.lower(), PARAMETERS, n=1):
            raise ConfigError(f'Unknown parameter {name}. Did you mean "{meant[0]}"?')
        else:
            logger.warning(f"{flag} is neither a parameter of the template nor an option of Beam's, so it is left out.")


def config_of(given: argparse.Namespace) -> Config:
    flags = {name: getattr(given, name) for name in ("input", "output", "tokenizer", "seq_len")}
    token = [f"storage_options.hf.token=secret:{given.hf_token_secret}"] if given.hf_token_secret else []
    return beam_tok.load_config(given.config, overrides=[*(given.set or ()), *token], **flags)


def main(arguments: Sequence[str]) -> int:
    try:
        given, beam_args = parse(arguments)
        choices = {"workers": given.workers, "overwrite": bool(given.overwrite), "append": bool(given.append)}
        config = config_of(given)
        manifest = beam_tok.run(config, beam_args=beam_args, wait=False, **choices)
    except BeamTokError as error:
        for line in beam_tok.redact_urls(f"Error: {error}").split("\n"):
            beam_tok.print_line(line, err=True)
        return error.exit_status
    if manifest:
        beam_tok.print_line(f"{config.output} is finished.")
    else:
        sign = "changes" if given.append else "appears"
        beam_tok.print_line(f"The run is finished when {config.output}/manifest.json {sign}.")
    return 0


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    sys.exit(main(sys.argv[1:]))
