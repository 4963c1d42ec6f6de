"""Comparing `verify` and `export` on a cluster with the same commands on this machine."""

import shutil
from unittest import mock

import beam_tok
from beam_tok.pipeline import tool_job
from tests.support import cli
from tests.tools.export.readers import files_in
from tests.tools.verify.forging import copy_of, flip_a_byte


@mock.patch.object(tool_job, "TASK_BYTES", 20_000)
def assert_tools_agree(output, options, folder, against_source="all"):
    """Submit two jobs. `options()` gives the runner's options for each."""
    to = folder / "export"
    command = ["export", output.path, "--format", "megatron", "--to", to, "--part-size", "8kB"]
    assert cli(*command).status == 0
    alone = files_in(to)
    shutil.rmtree(to)
    result = cli(*command, *options())
    assert (result.status, files_in(to)) == (0, alone), result.err

    damaged = copy_of(output, folder)
    flip_a_byte(damaged.path / (path := damaged.manifest["shards"][1]["path"]))
    before, found = files_in(damaged.path), beam_tok.verify_output(damaged.path, against_source=against_source)
    assert [problem.path for problem in found.problems] == [path]
    assert beam_tok.verify_output(damaged.path, against_source=against_source, beam_args=options()) == found
    assert files_in(damaged.path) == before
