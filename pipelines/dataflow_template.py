"""The entry point of the Dataflow flex template. templates/dataflow/metadata.json describes its parameters.

Google's launcher gives each parameter as --name=value and adds Beam's options. It waits for this program to exit, so
the program only submits: the job writes its own manifest.
"""

import argparse
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence

from beam_tok import BeamTokError, Config, ConfigError, load_config
from beam_tok.cli.terminal import print_error, print_line
from beam_tok.errors import suggest
from beam_tok.runners.launch import launch
from beam_tok.runners.options import beam_flags

logger = logging.getLogger(__name__)


def one_or_many(value: str) -> list[str]:
    """A parameter can't be repeated, and a path or a setting may hold any separator."""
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


def _in_beams_spelling(arguments: Sequence[str]) -> Iterator[str]:
    """Google's pages spell an option as workerMachineType or worker-machine-type too.

    A newer launcher may add options that this Beam lacks, and that must not make the template useless.
    """
    known = beam_flags()
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        name = flag.lstrip("-")
        respelled = "--" + re.sub(r"-|(?<=[a-z])(?=[A-Z])", "_", name).lower()
        if not equals or flag in known:
            yield argument
        elif respelled in known and respelled[2:] not in PARAMETERS:
            yield f"{respelled}={value}"
        elif meant := suggest(name, PARAMETERS):
            raise ConfigError(f"Unknown parameter {name}.{meant}")
        else:
            logger.warning(f"{flag} is neither a parameter of the template nor an option of Beam's, so it is left out.")


def config_of(given: argparse.Namespace) -> Config:
    flags = {name: getattr(given, name) for name in ("input", "output", "tokenizer", "seq_len")}
    token = [f"storage_options.hf.token=secret:{given.hf_token_secret}"] if given.hf_token_secret else []
    return load_config(given.config, overrides=[*(given.set or ()), *token], **flags)


def main(arguments: Sequence[str]) -> int:
    try:
        given, beam_args = parse(arguments)
        choices = {"workers": given.workers, "overwrite": bool(given.overwrite), "append": bool(given.append)}
        launched = launch(config_of(given), beam_args, wait=False, **choices)
    except BeamTokError as error:
        print_error(str(error))
        return error.exit_status
    print_line(launched.when_finished)
    return 0


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    sys.exit(main(sys.argv[1:]))
