"""`repeated_passages` in whole runs, and in the tools."""

import random

import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import ConfigError, RunError
from beam_tok.corpus import repeated_passages
from beam_tok.pipeline.job import Job
from tests.corpus.test_repeated_passages import pages, plainly, run_of
from tests.slow.test_step_order import saved
from tests.support import cli, tokenizer_folder, write_jsonl

STEP = [{"repeated_passages": {"words": 5, "threshold": 0.6}}]
TEXTS = [text for text in pages(150) if text.strip()]
LEFT = [text for text in plainly(TEXTS, 5, 0.6) if text is not None]


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "in/a.jsonl", TEXTS)


def test_a_run_gives_the_plain_rules_texts_and_accounts_for_each_byte(run, data):
    output = run(data, curate=STEP, save_documents=True, save_dropped=True)
    assert output.texts() == [row["text"] for row in saved(output)] == LEFT
    step = output.manifest["sources"]["data"]["steps"][1]
    assert step["dropped"] == {"repeated_passages": len(TEXTS) - len(LEFT)}
    gone = step["counts"]["bytes_removed"] + step["counts"]["bytes_dropped"]
    assert gone == len("".join(TEXTS).encode()) - len("".join(LEFT).encode())
    assert cli("verify", output.path, "--against-source", "all").status == 0
    beam_tok.write_report(output.path, output.path.parent / "report.html")
    page = (output.path.parent / "report.html").read_text(encoding="utf-8")
    assert f"{step['counts']['lines_removed']} lines_removed" in page and "of its 5-grams are in earlier lines" in page


@pytest.mark.parametrize("step", ["repeated_passages", {"repeated_lines": {"max_documents": 1}}])
def test_removed_lines_are_saved_masked_and_shown_in_the_report(run, tmp_path, step):
    footer = "Write to ann@firm.com if you would like to hear more of what we do in the harbour each week."
    bodies = [" ".join(f"{word}{n}" for n in range(40)) for word in "abc"]
    data = write_jsonl(tmp_path / "a.jsonl", [f"{body}\n{footer}\n{body[0]} ends\n{footer}" for body in bodies])
    output = run(data, curate=[step, "pii"], save_dropped=True)
    removed = pq.read_table(output.path / "removed").to_pylist()
    masked = footer.replace("ann@firm.com", "email@example.com")
    name = step if isinstance(step, str) else "repeated_lines"
    assert removed[-1] == {"id": "a-2", "source": "data", "text": f"{masked}\n{masked}", "step": name}
    assert sum(text.count(masked) for text in (*output.texts(), *(row["text"] for row in removed))) == 6
    assert cli("verify", output.path).status == 0

    for rows, is_shown in ((0, False), (1, True)):
        beam_tok.write_report(output.path, tmp_path / "report.html", rows=rows)
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert (f'<span class="removed">{masked}' in page) == is_shown and "ann@" not in page


def test_blocks_relays_and_worker_processes_change_nothing(run, data):
    one = run(data, curate=STEP, block_size="1kB")
    two = run(data, curate=STEP, block_size="1kB", workers=2, beam_args=["--direct_running_mode=multi_processing"])
    assert len(one.shards()) > 16 and one.texts() == LEFT and one.digests() == two.digests()


def test_a_run_that_stops_while_comparing_resumes(run, data, tmp_path, monkeypatch):
    def stop(*arguments):
        raise RunError("Stopped.")

    settings = {"curate": ["pii", *STEP], "block_size": "8kB", "output": tmp_path / "out"}
    with monkeypatch.context() as patch, pytest.raises(RunError, match="Stopped"):
        patch.setattr(repeated_passages, "_verdict", stop)
        run(data, **settings)
    assert run(data, **settings).texts() == LEFT


def test_an_append_is_compared_with_the_old_files_even_if_its_name_comes_first(run, tmp_path):
    write_jsonl(tmp_path / "in/b.jsonl", TEXTS[:60])
    settings = {"curate": [*STEP, "dedup"], "block_size": "4kB"}
    output = run(tmp_path / "in", **settings)
    old = output.digests()
    write_jsonl(tmp_path / "in/a.jsonl", TEXTS[60:])
    run(tmp_path / "in", output=output.path, append=True, **settings)
    assert output.texts() == list(dict.fromkeys(LEFT)) and old.items() < output.digests().items()
    assert cli("verify", output.path, "--against-source", "all").status == 0


def test_a_cached_block_is_not_used_once_an_earlier_file_holds_its_passage(run, tmp_path):
    passage, rest = run_of(0, 20), run_of(100, 600)
    sources = [{"name": name, "path": tmp_path / f"{name}.jsonl"} for name in "ab"]
    write_jsonl(tmp_path / "b.jsonl", [f"{rest}\n{passage}"])
    for first, left in (("Other words.", f"{rest}\n{passage}"), (passage, rest)):
        write_jsonl(tmp_path / "a.jsonl", [first])
        assert run(sources, curate=["repeated_passages", "pii"], cache=tmp_path / "cache").texts() == [first, left]


def test_a_preview_shows_the_removed_lines_and_why_a_document_goes(tmp_path):
    passage = run_of(0, 20)
    data = write_jsonl(tmp_path / "a.jsonl", [passage, f"{run_of(100, 40)}\n{passage}", f"{passage} too"])
    dropped, changed = beam_tok.preview_run({"curate": ["repeated_passages"]}, input=data).sources[0].examples
    assert dropped.examples[0].note == "88.9% of its 13-grams are in earlier lines"
    assert [part.text for part in changed.examples[0].parts if part.kind == "removed"] == [f"\n{passage}"]


@pytest.mark.parametrize("words", [[f"word{n} " for n in range(99)], [chr(0x4E00 + n) for n in range(99)]])
def test_plan_foretells_the_scratch_space_in_any_script(run, tmp_path, monkeypatch, words):
    rng = random.Random(0)
    texts = ["".join(rng.choices(words, k=200)) for _ in range(200)]
    data, sizes, clear = write_jsonl(tmp_path / "a.jsonl", texts), [], Job.clear_exchanges

    def measure(job):
        sizes.append(sum(path.stat().st_size for path in (tmp_path / "out/.beam_tok").rglob("*") if path.is_file()))
        clear(job)

    monkeypatch.setattr(Job, "clear_exchanges", measure)
    run(data, curate=["repeated_passages"], output=tmp_path / "out")
    estimate = beam_tok.plan_run({"curate": ["repeated_passages"]}, input=data, tokenizer=tokenizer_folder("gpt2"))
    assert 1 <= estimate.scratch_size / (max(sizes) - sizes[0]) < 1.5


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ({}, {"words": 101}, "words"),
        ({}, {"threshold": 80}, "threshold"),
        ({}, {"when": "id == 1"}, "takes no when"),
        ({"prompt": "{id}", "completion": "{text}"}, {}, "repeated_passages rewrites whole pages"),
    ],
)
def test_wrong_settings_and_conversations_stop_the_launch(run, data, source, settings, message):
    with pytest.raises(ConfigError, match=message):
        run({"path": data, **source}, curate=[{"repeated_passages": settings}])
