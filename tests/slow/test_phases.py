"""`mix.after`, in whole runs."""

import shutil

import pytest

import beam_tok
from beam_tok.errors import ConfigError, OutputMismatchError, RunError
from tests.slow.test_decisions import assert_accounted_for
from tests.slow.test_mixing import TOKENIZER
from tests.storage.servers import serving
from tests.support import ROOT, Output, cli, make_texts, run_job, write_jsonl

TEXTS = make_texts(300, words=(5, 40))
HELD_OUT = {"validation": {"fraction": 0.1}}


def numbered(path, texts, first=0):
    return write_jsonl(path, [{"id": n, "text": text} for n, text in enumerate(texts, first)])


def ids(output, split="train"):
    return {int(document.id) for document in output.documents(split)}


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return {"name": "web", "path": numbered(tmp_path_factory.mktemp("web") / "web.jsonl", TEXTS)}


@pytest.fixture(scope="module")
def main(web, tmp_path_factory):
    settings = {"mix": {"tokens": 15_000}, "shuffle": True, "block_size": "8kB", "pack": {"seq_len": 64}, **HELD_OUT}
    return run_job(web, tmp_path_factory.mktemp("main"), tokenizer=TOKENIZER, **settings)


def test_a_phase_takes_just_what_is_left_and_keeps_the_validation_split(run, web, main, tmp_path, monkeypatch):
    settings = {"tokenizer": TOKENIZER, "block_size": "8kB", "save_documents": True, **HELD_OUT}
    second = run(web, mix={"tokens": 5000, "after": main.path}, **settings)
    assert not ids(second) & (ids(main) | ids(main, "validation"))
    assert ids(second, "validation") == ids(main, "validation")
    assert second.manifest["splits"]["train"]["tokens"] == pytest.approx(5000, abs=150)
    assert second.totals["dropped"]["trained_earlier"] == len(ids(main))
    assert_accounted_for(second)
    assert cli("verify", second.path, "--against-source", 1000).status == 0
    assert cli("report", second.path, "--to", tmp_path / "report.html").status == 0
    assert run(web, mix={"tokens": 5000, "after": main.path}, workers=2, **settings).digests() == second.digests()

    third = run(web, mix={"after": [main.path, second.path]}, seed=7, **settings | {"validation": {"tokens": 1500}})
    unseen = set(range(300)) - ids(main) - ids(second)
    assert ids(third) == unseen - ids(main, "validation") - ids(third, "validation")
    assert ids(third, "validation") <= unseen
    assert third.totals["dropped"]["held_out_earlier"] == len(ids(main, "validation") - ids(third, "validation"))
    assert third.manifest["splits"]["validation"]["tokens"] == pytest.approx(1500, abs=150)


def test_too_few_documents_stop_the_run_unless_they_may_repeat(run, web, main):
    left = set(range(300)) - ids(main) - ids(main, "validation")
    with pytest.raises(RunError, match=r"share is 40,000 tokens, and it has [\d,]+ left, since mix.after rules out"):
        run(web, tokenizer=TOKENIZER, mix={"tokens": 40_000, "after": main.path})
    assert ids(run(web, tokenizer=TOKENIZER, mix={"tokens": 40_000, "after": main.path, "max_epochs": 9})) == left
    with pytest.raises(RunError, match=r"No tokens are left for the mix: mix\.after rules out all"):
        run(main.path, tokenizer=TOKENIZER, mix={"after": main.path, "max_epochs": 9})


def test_texts_are_found_under_other_ids_names_and_tokenizers_and_equal_ids_of_other_data_are_not(run, main, tmp_path):
    sources = [
        {"name": "renamed", "path": numbered(tmp_path / "a.jsonl", TEXTS, 1000)},
        {"name": "web", "path": numbered(tmp_path / "b.jsonl", make_texts(300, seed=1, words=(5, 9)))},
    ]
    output = run(sources, mix={"after": main.path}, seed=3, pack={"strategy": "none"})
    seen = {1000 + n for n in ids(main) | ids(main, "validation")}
    assert ids(output) == {*range(300), *range(1000, 1300)} - seen


@pytest.mark.parametrize("change", ["all", "some", "hashes"])
def test_a_document_that_is_now_cleaned_differently_is_found_by_its_id(run, web, main, tmp_path, change):
    if change == "all":  # of the same input
        source = web | {"name": "other", "template": "Title\n{text}"}
    elif change == "some":  # of a copy elsewhere
        source = numbered(tmp_path / "a.jsonl", [text + "!" * (n % 2) for n, text in enumerate(TEXTS)])
    else:  # all, of a copy without ids
        first, source = (
            write_jsonl(tmp_path / name, [{"text": f" {t}"} for t in TEXTS]) for name in ("a.jsonl", "b.jsonl")
        )
        main = run(first, tokenizer=TOKENIZER, mix={"tokens": 9000}, normalize={"strip": True})
    output = run(source, tokenizer=TOKENIZER, mix={"after": main.path})
    earlier = {document.id for split in ("train", "validation") for document in main.documents(split)}
    assert (len(output.documents()), earlier & {each.id for each in output.documents()}) == (300 - len(earlier), set())


@pytest.mark.parametrize("tokenizer", [{}, {"max_tokens": 24}])
def test_ids_that_repeat_rule_out_nothing_more(run, tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": "same", "text": text} for text in TEXTS])
    first = run(path, tokenizer={"path": TOKENIZER, **tokenizer}, mix={"tokens": 3000})
    second = run(path, tokenizer=TOKENIZER, mix={"after": first.path}, block_size="8kB")
    assert second.totals["documents_written"] == 300 - first.totals["documents_written"]


def test_stored_tokens_and_conversations_have_phases_too(run, web, main, tmp_path):
    whole = run(web, tokenizer=TOKENIZER)
    left = set(range(300)) - ids(main) - ids(main, "validation")
    assert ids(run(whole.path, tokenizer=TOKENIZER, mix={"after": main.path})) == left
    pairs = {"prompt": "Q: {text}", "completion": " A"}
    first = run(web | pairs, tokenizer=TOKENIZER, mix={"tokens": 9000})
    moved = {"path": shutil.copy(web["path"], tmp_path / "moved.jsonl"), **pairs}
    for tokenizer in (TOKENIZER, {}):
        assert ids(run(moved, tokenizer=tokenizer, mix={"after": first.path})) == set(range(300)) - ids(first)


@pytest.mark.parametrize("release", ["ead7a89/mixed", "5b952bf/mixed"])
def test_a_released_output_can_be_the_earlier_phase(run, release):
    earlier = Output(ROOT / "tests/released" / release)
    seen = {document.id for split in ("train", "validation") for document in earlier.documents(split)}
    source = earlier.path.parent / "input/web"
    output = run(source, tokenizer=TOKENIZER, mix={"after": earlier.path}, on_bad_record="skip")
    assert output.totals["dropped"]["trained_earlier"]
    assert output.documents()
    assert not seen & {document.id for document in output.documents()}


def test_the_earlier_output_may_be_remote_and_the_rows_may_pass_through_relays(run, web, main):
    def answer(request, _):
        path = main.path / request.path.lstrip("/")
        return (200, {}, path.read_bytes()) if path.is_file() else (404, {}, b"")

    with serving(answer) as url:
        output = run(web, tokenizer=TOKENIZER, mix={"after": url}, block_size="1kB")
    assert ids(output) == set(range(300)) - ids(main) - ids(main, "validation")


def test_a_changed_earlier_output_stops_a_resume_and_the_cache_does_not_hide_it(run, web, tmp_path):
    first = run(web, tokenizer=TOKENIZER, mix={"tokens": 9000})
    settings = {"tokenizer": TOKENIZER, "mix": {"after": first.path}, "cache": tmp_path / "cache", "dedup": "exact"}
    second = run(web, **settings)
    digests = second.digests()
    second.shards()[0].unlink()
    assert run(web, output=second.path, **settings).digests() == digests
    run(web, tokenizer=TOKENIZER, mix={"tokens": 9000}, seed=1, output=first.path, overwrite=True)
    with pytest.raises(OutputMismatchError, match=r"in mix\.after"):
        run(web, output=second.path, **settings)
    assert ids(run(web, **settings)) == set(range(300)) - ids(first)


def test_an_earlier_output_that_cant_serve_stops_the_launch(run, web, main, tmp_path):
    texts, damaged = run(web, save_documents="only"), shutil.copytree(main.path, tmp_path / "damaged")
    next(damaged.glob("train/*")).unlink()
    errors = {tmp_path / "none": "has no manifest", texts.path: "nothing was trained", damaged: "is missing"}
    for path, error in (errors | {tmp_path / "own": "this run's output"}).items():
        with pytest.raises(ConfigError, match=error):
            run(web, tokenizer=TOKENIZER, mix={"after": path}, output=tmp_path / "own")
    assert beam_tok.plan_run({"sources": [web], "mix": {"after": main.path}}, tokenizer=TOKENIZER).skipped_steps == [
        "mix.after"
    ]
