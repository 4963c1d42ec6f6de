"""Build the Dataflow flex template, and launch it. Both commands run gcloud; with --print they only show how."""

import datetime
import json
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import beam_tok

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PARAMETERS = {each["name"]: each for each in json.loads((HERE / "metadata.json").read_bytes())["parameters"]}


def matching(pattern: str, example: str) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    def check(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(pattern, value):
            raise click.BadParameter(f"write it like {example}")
        return value

    return check


PROJECT = click.option("--project", required=True, metavar="ID", help="The Google Cloud project.")
TEMPLATE = click.option(
    "--template",
    required=True,
    metavar="URL",
    callback=matching(r"gs://[^/\s]+/.+\.json", "gs://my-bucket/beam-tok.json"),
    help="The template's file in Cloud Storage.",
)
PRINT = click.option("--print", "only_print", is_flag=True, help="Print the commands for a POSIX shell; run nothing.")


@click.group(help=__doc__, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
def commands() -> None:
    pass


@commands.command()
@PROJECT
@click.option(
    "--image",
    required=True,
    metavar="NAME",
    callback=matching(r"[a-z0-9][\w.:-]*(/[\w.-]+)+(:[\w.-]+)?", "us-docker.pkg.dev/my-project/images/beam-tok:1"),
    help="The name to push the image under.",
)
@TEMPLATE
@click.option("--docker", is_flag=True, help="Build with Docker on this machine, not with Cloud Build.")
@PRINT
def build(project: str, image: str, template: str, docker: bool, only_print: bool) -> None:
    """Build and push the image, and store the template's file."""
    if docker:
        options = ["--platform=linux/amd64", f"--file={HERE / 'Dockerfile'}", f"--build-arg=IMAGE={image}"]
        steps = [["docker", "build", *options, f"--tag={image}", str(ROOT)], ["docker", "push", image]]
    else:
        options = [f"--project={project}", f"--config={HERE / 'cloudbuild.yaml'}", f"--substitutions=_IMAGE={image}"]
        steps = [["gcloud", "builds", "submit", str(ROOT), *options]]
    options = [f"--project={project}", f"--image={image}", f"--metadata-file={HERE / 'metadata.json'}"]
    steps.append(["gcloud", "dataflow", "flex-template", "build", template, *options, "--sdk-language=PYTHON"])
    run_commands(steps, only_print)


def parameter(name: str, **settings: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    own_help = {"help": PARAMETERS[name]["helpText"]}
    return click.option(f"--{name.replace('_', '-')}", **own_help | settings)


@commands.command()
@PROJECT
@click.option("--region", required=True, metavar="NAME", help="Where the job runs, such as us-central1.")
@TEMPLATE
@click.option(
    "--job-name",
    metavar="NAME",
    callback=matching(r"[a-z]([-a-z0-9]*[a-z0-9])?", "tokenize-web-2"),
    help="Default: beam-tok and the time.",
)
@parameter("config", metavar="URL")
@parameter("input", metavar="URL", multiple=True, help="A file, folder or glob. Repeatable.")
@parameter("output", metavar="URL")
@parameter("tokenizer", metavar="NAME")
@parameter("seq_len", metavar="N")
@parameter("set", metavar="KEY=VALUE", multiple=True, help="Any setting, such as pack.strategy=tight. Repeatable.")
@parameter("overwrite", is_flag=True)
@parameter("append", is_flag=True)
@parameter("workers", metavar="N")
@parameter("hf_token_secret", metavar="NAME")
@parameter("sdk_container_image", metavar="NAME")
@PRINT
@click.argument("gcloud_flags", nargs=-1, metavar="[-- GCLOUD FLAGS]")
def launch(
    project: str,
    region: str,
    template: str,
    job_name: str | None,
    only_print: bool,
    gcloud_flags: Sequence[str],
    **given: Any,
) -> None:
    """Start a job from the template. Flags after -- go to `gcloud dataflow flex-template run`."""
    check(given)
    name = job_name or f"beam-tok-{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S}"
    options = [f"--project={project}", f"--region={region}", f"--template-file-gcs-location={template}"]
    options.append(f"--parameters={gcloud_dict({key: as_text(value) for key, value in given.items() if value})}")
    run_commands([["gcloud", "dataflow", "flex-template", "run", name, *options, *gcloud_flags]], only_print)


def check(given: Mapping[str, Any]) -> None:
    """Check the parameters now, since the launcher would report a mistake only minutes later, in its log."""
    if not (given["config"] or (given["output"] and (given["input"] or given["set"]))):
        raise click.UsageError("Give --config, or --input, --output and --tokenizer.")
    if given["overwrite"] and given["append"]:
        raise click.UsageError("--overwrite and --append contradict each other. Give one.")
    for name, value in given.items():
        flag = f"--{name.replace('_', '-')}"
        for text in map(as_text, filter(None, value if isinstance(value, tuple) else [value])):
            if not re.fullmatch(PARAMETERS[name]["regexes"][0], text):
                raise click.UsageError(f"{flag} has a value that the template refuses. {PARAMETERS[name]['helpText']}")
            if holds_secret(name, text):
                raise click.UsageError(
                    f"{flag} holds a secret, and Dataflow shows a job's parameters to whoever can see the job. "
                    "Write secret:projects/PROJECT/secrets/NAME in its place."
                )


def holds_secret(name: str, text: str) -> bool:
    try:
        return beam_tok.redact_urls(text) != text or (name == "set" and beam_tok.holds_secret(text))
    except beam_tok.ConfigError as error:
        raise click.UsageError(str(error)) from None


def as_text(value: bool | str | tuple[str, ...]) -> str:
    if isinstance(value, tuple) and len(value) == 1:
        return value[0]
    return value if isinstance(value, str) else json.dumps(value)


def gcloud_dict(values: Mapping[str, str]) -> str:
    """Join the values for a gcloud flag. It splits at commas, unless another separator comes first, between carets."""
    pairs = [f"{key}={value}" for key, value in values.items()]
    text = "".join(pairs)
    if "," not in text:
        return ",".join(pairs)
    separator = next(f"~{number};" for number in range(len(text)) if f"~{number};" not in text)
    return f"^{separator}^{separator.join(pairs)}"


def run_commands(steps: Sequence[Sequence[str]], only_print: bool) -> None:
    words = [word for step in steps for word in step]
    if unprintable := [word for word in words if not word.isprintable()]:
        raise click.UsageError(f"{unprintable[0]!r} holds a control character. Remove it.")
    programs = {step[0]: shutil.which(step[0]) for step in steps}
    if not only_print and (missing := [name for name, path in programs.items() if path is None]):
        raise click.UsageError(
            f"{missing[0]} is not on PATH. Install it, or add --print and run the commands elsewhere."
        )
    for name, *arguments in steps:
        beam_tok.print_line(shlex.join([name, *arguments]), err=not only_print)
        if not only_print and subprocess.run([str(programs[name]), *arguments], check=False).returncode:
            raise click.ClickException(f"{name} failed; its own message is above.")


if __name__ == "__main__":
    commands()
