"""`beam-tok diff` on the outputs that the releases stored. tests/slow/test_diff_runs.py makes outputs of every kind."""

import json
import shutil

import pytest

from tests.support import ROOT, Output, cli

RELEASED = ROOT / "tests/released"


def diff(a, b, *flags):
    result = cli("diff", a, b, "--json", *flags)
    assert result.status == 0, result.err
    return json.loads(result.out)


def documents_of(path):
    output = Output(path)
    return {(d.source, d.id): d.ids for split in ("train", "validation") for d in output.documents(split)}


@pytest.mark.parametrize(
    ("a", "b"),
    [("ead7a89/mixed", "5b952bf/mixed"), ("ead7a89/plain", "5b952bf/plain"), ("5b952bf-features/masked",) * 2],
)
def test_it_agrees_with_a_plain_comparison_of_the_documents(a, b):
    old, new = documents_of(RELEASED / a), documents_of(RELEASED / b)
    found = diff(RELEASED / a, RELEASED / b)
    changed = sum(old[key] != new[key] for key in old.keys() & new.keys())
    expected = [len(new.keys() - old), len(old.keys() - new), changed, len(old.keys() & new.keys()) - changed]
    assert [found[kind] for kind in ("added", "removed", "changed", "unchanged")] == expected
    assert not [each for each in found["settings"] if each["key"].startswith(("sources", "curate", "output"))]


def test_a_damaged_shard_and_a_folder_that_is_no_output_are_errors(tmp_path):
    copy = shutil.copytree(RELEASED / "5b952bf/plain", tmp_path / "copy")
    shard = Output(copy).shards()[-1]
    shard.write_bytes(shard.read_bytes()[::-1])
    for other, message in ((copy, f"{shard} is damaged"), (tmp_path, "has no manifest.json")):
        result = cli("diff", RELEASED / "5b952bf/plain", other)
        assert (result.status, result.out) == (1, "") and message in result.err
    assert cli("diff", copy, copy, "--examples", 101).status == 2
