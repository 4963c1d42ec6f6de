"""Getting this package, and the libraries that a plan needs, onto Dataflow's workers."""

import contextlib
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from apache_beam.options.pipeline_options import PipelineOptions, SetupOptions, WorkerOptions

import beam_tok
from beam_tok.corpus.training import TrainTokenizer
from beam_tok.errors import ConfigError
from beam_tok.job.job import Job
from beam_tok.plan.model import Draft
from beam_tok.storage import protocol_of

_OUR_SETUP_FILE = Path(beam_tok.__file__).parents[1] / "setup.py"
_STORE_LIBRARIES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "abfs": "adlfs"}
# Whatever else could change a shard's bytes; the tokenizer's libraries come from the job.
_SHAPING_LIBRARIES = ("numpy", "pyarrow")


def has_own_image(options: PipelineOptions) -> bool:
    worker = options.view_as(WorkerOptions)
    return bool(worker.sdk_container_image or worker.worker_harness_container_image)


def choose_shipping(options: PipelineOptions) -> None:
    """Where no option says how workers get the package, Beam is to build it from this checkout."""
    setup = options.view_as(SetupOptions)
    if not (has_own_image(options) or setup.setup_file or setup.extra_packages):
        if not _OUR_SETUP_FILE.is_file():
            raise ConfigError(
                "Dataflow's workers need beam-tok. Add --setup_file=CHECKOUT/setup.py, or --sdk_container_image=IMAGE "
                "for an image that is built from templates/dataflow/Dockerfile."
            )
        setup.setup_file = str(_OUR_SETUP_FILE)
    named = [("setup_file", setup.setup_file), ("requirements_file", setup.requirements_file)]
    for flag, path in [*named, *(("extra_package", package) for package in setup.extra_packages or ())]:
        if path and "://" not in path and not Path(path).is_file():
            raise ConfigError(f"--{flag} is {path}, but there is no such file. Check the path.")
    if setup.setup_file:
        setup.setup_file = str(Path(setup.setup_file).resolve())  # Beam fails on a bare name


@contextlib.contextmanager
def pinning_libraries(draft: Draft, job: Job, options: PipelineOptions) -> Iterator[None]:
    """Left to itself, a worker would install no extra, and the newest tokenizer library, which it must then refuse."""
    setup = options.view_as(SetupOptions)
    if has_own_image(options):
        yield
        return
    own = Path(setup.requirements_file).read_text(encoding="utf-8") if setup.requirements_file else ""
    with tempfile.TemporaryDirectory(prefix="beam-tok-") as folder:
        pinned = Path(folder, "requirements.txt")
        pinned.write_text("\n".join([*_pins(draft, job), own]), encoding="utf-8")
        setup.requirements_file = str(pinned)
        # The workers fetch their other dependencies anyway, and wheels for this machine may not suit them.
        setup.requirements_cache = setup.requirements_cache or "skip"
        yield


def _pins(draft: Draft, job: Job) -> list[str]:
    config = draft.plan.config
    paths = [job.output, config.cache or "", *(file.path for found in draft.found.values() for file in found.files)]
    if TrainTokenizer.name in job.undecided and config.tokenizer.path:
        paths.append(config.tokenizer.path)
    names = {_STORE_LIBRARIES[each] for each in set(map(protocol_of, paths)) & _STORE_LIBRARIES.keys()}
    versions = {name: version(name) for name in (*names, *_SHAPING_LIBRARIES)} | job.versions
    return [f"{name}=={number}" for name, number in sorted(versions.items())]
