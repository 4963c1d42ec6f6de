"""The cache and scratch folders are no more readable than the output."""

import os
import tempfile
from pathlib import Path

import pytest

from beam_tok.corpus.exchange import Exchange
from beam_tok.errors import InputError
from tests.slow.test_harmless import go
from tests.support import write_jsonl


@pytest.fixture
def public():
    """A folder that all can enter, unlike pytest's own, with a corpus in it."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        write_jsonl(Path(folder, "in/a.jsonl"), ["a private note"])
        yield Path(folder)
    os.umask(umask)


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize(
    ("above", "output", "before", "after"),
    [
        (0o755, 0o700, None, 0o700),
        (0o755, 0o755, None, 0o700),
        (0o755, 0o775, None, 0o770),
        (0o700, 0o777, None, 0o700),
        (0o755, 0o755, 0o775, 0o775),
        (0o755, 0o750, 0o775, 0o770),
        (0o700, 0o755, 0o755, 0o700),
    ],
)
def test_the_cache_is_open_only_to_users_of_the_output(public, above, output, before, after):
    cache = public / "cache/beam_tok_stages"
    for folder, own in ((public / "home", above), (public / "home/out", output), (cache, before)):
        if own:
            folder.mkdir(parents=True)
            folder.chmod(own)
    go(public / "in", public / "home/out", cache=cache.parent)
    assert oct(mode(cache)) == oct(after)


@pytest.mark.skipif(os.geteuid() != 0, reason="gives a folder to a group that the user may not be in")
def test_a_new_cache_gets_the_group_that_writes_the_output(public):
    (public / "out").mkdir()
    os.chown(public / "out", -1, 4711)
    (public / "out").chmod(0o2770)
    go(public / "in", public / "out", cache=public / "cache")
    assert {path.stat().st_gid for path in public.glob("cache/**/*")} == {4711}
    assert mode(public / "cache/beam_tok_stages") == 0o770


def test_scratch_is_as_private_as_a_private_data_folder(public):
    (public / "out/train").mkdir(0o700, parents=True)
    write_jsonl(public / "in/b.jsonl", [{"text": 5}] * 9)
    with pytest.raises(InputError, match="are bad"):
        go(public / "in", public / "out", shuffle=True, on_bad_record="skip")
    (scratch,) = public.glob("out/.beam_tok/*/scratch")
    assert list(scratch.rglob("*.entry"))
    assert (mode(scratch), mode(public / "out/.beam_tok/tmp")) == (0o700, 0o700)


def test_a_remote_outputs_local_files_are_private(public, monkeypatch):
    temporary, modes, receive = public / "tmp", set(), Exchange.receive
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def looking(*arguments):
        modes.update(mode(folder.parent) for folder in temporary.glob("*/exchange"))
        return receive(*arguments)

    monkeypatch.setattr(Exchange, "receive", looking)
    go(public / "in", f"memory://{public.name}", shuffle=True, cache=public / "cache")
    assert modes == {mode(public / "cache/beam_tok_stages")} == {0o700}
    assert not list(temporary.iterdir())
