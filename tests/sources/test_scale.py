"""Planning a large listing. Calls are counted, since time would vary."""

import cProfile
import pstats

from beam_tok.storage import Entry, Storage
from tests.sources.reading import jsonl, plan, put


def test_planning_is_linear_in_the_files_and_opens_only_a_few(tmp_path, monkeypatch):
    real, opened, calls = put(tmp_path / "a.jsonl", jsonl(["a"])), [], []
    monkeypatch.setattr(Storage, "open", lambda _, url, *sizes: opened.append(url) or real.open("rb"))
    for count in (10, 1000, 5000):  # the first loads the libraries
        listing = [Entry(f"memory://corpus/{n % 50}/{n}.jsonl", 10**7, "") for n in range(count)]
        monkeypatch.setattr(Storage, "find", lambda *_, listing=listing: listing)
        opened.clear()
        with cProfile.Profile() as profile:
            draft = plan("memory://corpus", exclude="**/drafts/**")
        assert (sum(len(unit.spans) for unit in draft.units), len(opened)) == (count, 3)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] < 5.1 * calls[1]
