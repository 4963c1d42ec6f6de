"""`beam-tok diff` on pairs of real runs, whose differences are known from how their input and settings were made."""

import json
import shutil

import fsspec
import pytest

from tests.support import Output, cli, make_texts, run_job, tokenizer_folder, write_jsonl
from tests.tools.test_diff import diff

TEXTS = make_texts(120)
RECORDS = [{"id": f"d{n}", "text": text} for n, text in enumerate(TEXTS)]
# Three documents go, two come and four change.
EDITED = [
    *({**record, "text": record["text"].replace("Note", "Letter")} for record in RECORDS[3:7]),
    *RECORDS[7:],
    *({"id": f"new{n}", "text": text} for n, text in enumerate(make_texts(2, seed=1))),
]
TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
CHATS = [{"id": f"c{n}", "messages": [*TURNS * (1 + n % 2), *TURNS][2:]} for n in range(6)]


def counts(found):
    return found["added"], found["removed"], found["changed"], found["unknown"]


def noted(found, words):
    return any(words in note for note in found["notes"])


@pytest.fixture
def make(tmp_path):
    """`make(records, **settings)` runs a job on one source, which lies in a new place each time."""

    def run_on(records, source=None, **settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        path = write_jsonl(folder / "in.jsonl", records)
        return run_job({"name": "web", "path": path, **(source or {})}, folder / "out", **settings).path

    return run_on


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return run_job({"name": "web", "path": write_jsonl(folder / "in.jsonl", RECORDS)}, folder / "out").path


@pytest.mark.parametrize(
    "settings",
    [
        {"pack": {"seq_len": 16}, "block_size": 5000, "shuffle": True},
        {"pack": {"strategy": "tight", "seq_len": 80, "tail": "keep"}, "save_documents": True},
        {"pack": {"strategy": "none"}, "tokenizer": {"bos": 50256, "eos": "none"}},
        {"save_documents": "only"},
        {"validation": {"fraction": 0.3}},
        {"mix": {"tokens": 25_000, "max_epochs": 4}, "block_size": 20_000},
        {"tokenizer": {"path": "smollm2"}},
        {"tokenizer": {"path": "bert"}},
        {"tokenizer": {"path": "t5"}},
    ],
    ids=str,
)
def test_the_counts_do_not_depend_on_how_the_documents_are_stored(plain, make, settings):
    if name := settings.get("tokenizer", {}).get("path"):
        settings = {"tokenizer": tokenizer_folder(name)}
    other = make(EDITED, **settings)
    found = diff(plain, other)
    assert counts(found) == (2, 3, 4, 0) and found["unchanged"] == found["sources"]["web"]["unchanged"] == 113
    assert counts(diff(other, plain)) == (3, 2, 4, 0)
    assert found["repeated_differently"] == (113 if "mix" in settings else 0)
    held_out = [each for each in Output(other).documents("validation") if not each.id.startswith("new")]
    assert found["moved"] == len(held_out) and bool(held_out) == ("validation" in settings)
    assert {each["id"] for each in found["examples"]["removed"]} == {"d0", "d1", "d2"}
    for example in found["examples"]["changed"]:
        edits = [
            (part["kind"], part["text"].lower()) for part in example["parts"] if part["kind"] in ("removed", "added")
        ]
        assert edits == [("removed", "note"), ("added", "letter")]


def test_it_shows_the_settings_the_drops_and_why_a_document_went(plain, make):
    short = sum(len(text) < 200 for text in TEXTS)
    other = make(RECORDS, filter={"min_chars": 200}, curate=["pii"], save_dropped=True)
    found = diff(plain, other, "--examples", 1)
    settings = {each["key"]: (each["a"], each["b"]) for each in found["settings"]}
    assert settings.pop("sources.web.path")
    assert settings == {"filter.min_chars": (None, 200), "curate.pii": (None, {}), "save_dropped": (False, True)}
    assert counts(found) == (0, short, 0, 0) and found["notes"] == []
    assert found["dropped"] == found["sources"]["web"]["dropped"] == {"too_short": {"a": 0, "b": short}}
    assert [each["note"] for each in found["examples"]["removed"]] == ["B dropped it as too_short"]
    text = cli("diff", plain, other).out
    assert "filter.min_chars: not set → 200" in text and f"0 added, {short} removed, 0 changed" in text


@pytest.mark.parametrize("overflow", ["truncate", "split"])
def test_a_long_document_is_one_change_however_it_is_cut(plain, make, overflow):
    long = sum(len(each.ids) > 64 for each in Output(plain).documents())
    tokenizer = {"max_tokens": 64, "overflow": overflow}
    cut = make(RECORDS, tokenizer=tokenizer, save_documents=True)
    assert counts(found := diff(plain, cut)) == (0, 0, long, 0) and noted(found, "max_tokens")
    found = diff(cut, make(EDITED, tokenizer=tokenizer, shuffle=True, block_size=5000))
    assert counts(found) == (2, 3, 4, 0) and not noted(found, "can't be told")
    assert all({"kind": "added", "text": "Letter"} in each["parts"] for each in found["examples"]["changed"])


def test_a_repeat_that_the_tail_cuts_is_no_new_document(plain, make):
    other = make(RECORDS, mix={"tokens": 40_000, "max_epochs": 9}, pack={"tail": "drop", "seq_len": 64}, shuffle=True)
    assert Output(other).documents()[-1].ids[-1] != 50256
    assert counts(diff(plain, other)) == (0, 0, 0, 0)


def test_a_document_that_the_tail_cuts_is_compared_as_far_as_it_goes(plain, make, monkeypatch):
    layout = {"pack": {"tail": "drop", "seq_len": 8}, "block_size": 5000}
    cut = make(RECORDS, **layout)
    short = [each.id for each in Output(cut).documents() if each.ids[-1] != 50256]
    assert len(short) > 2
    assert counts(found := diff(plain, cut)) == (0, 0, 0, 0) and noted(found, "cut the end off")
    assert counts(diff(cut, make(RECORDS, pack={"tail": "drop", "seq_len": 7}, block_size=5000))) == (0, 0, 0, 0)
    assert counts(diff(make(RECORDS, tokenizer=tokenizer_folder("smollm2")), cut)) == (0, 0, 0, 0)
    edited = make([{**each, "text": "X" * (each["id"] == short[0]) + each["text"]} for each in RECORDS])
    monkeypatch.setattr("beam_tok.tools.inspect.output._BYTES_FOR_A_PROCESS", 1)
    assert counts(diff(cut, edited, "--workers", 2)) == (0, 0, 1, 0)


def test_a_document_that_the_tail_drops_whole_is_removed(plain, make):
    found = diff(plain, make(RECORDS, pack={"tail": "drop", "seq_len": 4096}))
    assert counts(found) == (0, found["dropped"]["tail"]["b"], 0, 0) and noted(found, "whole documents from B")


def test_records_without_ids_are_counted_copy_by_copy(make):
    records = [{"text": text} for text in [*TEXTS[:20], *TEXTS[:3], TEXTS[0], " padded "]]
    before = make(records)
    assert counts(diff(before, make(records, dedup="exact", normalize={"strip": True}))) == (0, 4, 1, 0)
    assert counts(diff(before, make(records, dedup="exact", mix={"tokens": 9000, "max_epochs": 9}))) == (0, 4, 0, 0)
    assert counts(diff(before, repeated := make(records, mix={"tokens": 9000, "max_epochs": 9}))) == (0, 0, 0, 0)
    assert noted(diff(repeated, repeated), "25 documents count as 21")
    found = diff(before, make([*records[:-1], {"text": "edited"}]))
    assert counts(found) == (1, 1, 0, 0) and noted(found, "edited in the input")


def test_documents_with_the_same_id_are_told_apart_by_their_content(make):
    before, fewer, edited = (make([{**each, "id": "x"} for each in own]) for own in (RECORDS, RECORDS[:9:-1], EDITED))
    assert counts(found := diff(before, fewer)) == (0, 10, 0, 0) and not noted(found, "the same id")
    assert counts(found := diff(before, edited)) == (0, 1, 6, 0) and noted(found, "the same id")


def test_a_renamed_source_and_other_ids_are_recognized(plain, make):
    found = diff(plain, make(EDITED, {"name": "pages"}))
    assert counts(found) == counts(found["sources"]["pages"]) == (2, 3, 4, 0) and list(found["sources"]) == ["pages"]
    assert {"key": "sources.pages.name", "a": "web", "b": "pages"} in found["settings"]
    found = diff(plain, make([{"text": each["text"]} for each in EDITED]))
    assert counts(found) == (6, 7, 0, 0) and noted(found, "no id in common")
    unrelated = [{"id": f"d{n}", "text": text} for n, text in enumerate(make_texts(9, seed=2))]
    found = diff(plain, make(unrelated, {"name": "books"}))
    assert counts(found["sources"]["books"]) == (9, 0, 0, 0) and counts(found["sources"]["web"]) == (0, 120, 0, 0)


def test_a_loss_mask_is_part_of_a_document(plain, make, tmp_path):
    smollm2 = tokenizer_folder("smollm2")
    before = make(CHATS, {"chat": True}, tokenizer=smollm2)
    found = diff(before, make(CHATS, {"chat": {"loss": "last"}}, tokenizer=smollm2, pack={"strategy": "none"}))
    assert (
        counts(found) == (0, 0, 3, 0) and {"kind": "removed", "text": "⟪"} in found["examples"]["changed"][0]["parts"]
    )
    saved = make(CHATS[1:], {"chat": True}, save_documents="only")
    assert counts(found := diff(before, saved)) == (0, 1, 0, 5) and noted(found, "can't be told")
    with_system = [{**CHATS[1], "messages": [{**TURNS[0], "role": "system"}, *CHATS[1]["messages"][1:]]}, *CHATS[2:]]
    assert counts(diff(saved, make(with_system, {"chat": True}, save_documents="only"))) == (0, 0, 1, 0)

    pairs = {
        "name": "pairs",
        "path": write_jsonl(tmp_path / "pairs.jsonl", ["a", "b"]),
        "prompt": "Q",
        "completion": "{text}",
    }
    masked = run_job([{"name": "web", "path": plain.parent / "in.jsonl"}, pairs], tmp_path / "masked").path
    assert counts(diff(plain, masked)) == (2, 0, 0, 0)


def test_two_lossy_tokenizers_give_no_false_change(make):
    bert, t5 = (make(RECORDS, tokenizer=tokenizer_folder(name)) for name in ("bert", "t5"))
    found = diff(bert, t5)
    assert counts(found)[:3] == (0, 0, 0) and found["unknown"] and noted(found, "lose different parts")


def test_a_remote_copy_and_worker_processes_give_the_same_result(plain, make, monkeypatch, tmp_path):
    other = make(EDITED, block_size=5000)
    expected = {**diff(plain, other), "b": None}
    shutil.rmtree(other / ".beam_tok")
    memory = fsspec.filesystem("memory")
    memory.put(str(other), "/diffed", recursive=True)
    try:
        assert {**diff(plain, "memory://diffed"), "b": None} == expected
    finally:
        memory.rm("/diffed", recursive=True)
    monkeypatch.setattr("beam_tok.tools.inspect.output._BYTES_FOR_A_PROCESS", 1)
    assert {**diff(plain, other, "--workers", 2), "b": None} == expected


def test_a_secret_is_neither_shown_nor_a_difference(make, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_jsonl(tmp_path / "code/empty", []).parent)
    (tmp_path / "code/keyed_step.py").write_text("def keep(document, api_key):\n    return True\n")
    a, b = (make(RECORDS[:2], curate=[{"keyed_step.keep": {"api_key": "hunter2hunter2"}}]) for _ in "ab")
    found = diff(a, b)
    assert [each["key"] for each in found["settings"]] == ["sources.web.path"] and "hunter2" not in json.dumps(found)
