"""Carrying out a `ToolJob` on the runner that the user chose. Beam is imported only if there are options for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from beam_tok.config.source import StorageOptions
from beam_tok.cores import usable_cores
from beam_tok.errors import ConfigError
from beam_tok.output.folder import Folder
from beam_tok.pipeline.tool_job import ToolJob
from beam_tok.storage.secrets import SECRET_OPTION, redact_urls, stash_secrets


@dataclass(frozen=True)
class ToolRunner:
    beam_args: Sequence[str]
    workers: int | None
    threads: int | None  # on this machine; None on a cluster
    announce: Callable[[str], None] | None  # is given the address of a Dataflow job's page

    @classmethod
    def choose(cls, beam_args: Sequence[str], workers: int | None, announce: Callable[[str], None] | None) -> Self:
        """Check Beam's options, and find out whether they name a cluster."""
        if not beam_args:
            return cls((), workers, workers or usable_cores(), announce)
        from beam_tok.runners.options import local_workers, parse_options, runner_kind

        options = parse_options(beam_args)
        threads = local_workers(options, workers) or usable_cores()
        return cls(beam_args, workers, threads if runner_kind(options) == "local" else None, announce)

    def folder(self, path: str, options: StorageOptions | None) -> Folder:
        """Return a folder that a job may hold. On a cluster, it only refers to the secrets among the options."""
        if not self.threads and redact_urls(path) != path:
            raise ConfigError(
                "A URL holds a password or signature, which a job must not. Give it through the environment."
            )
        if options and not self.threads:
            options = {name: stash_secrets(own, f"{path} {name}", SECRET_OPTION) for name, own in options.items()}
        return Folder.at(path, options)

    def run(self, job: ToolJob) -> Any:
        """Run a job to its end, and return what it saved as "result"."""
        if self.threads:
            job.run_here()
        else:
            from beam_tok.runners.cluster_launch import launch_tool

            launch_tool(job, self.beam_args, self.workers, self.announce)
        return job.result
