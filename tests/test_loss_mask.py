"""A loss mask, from Pack to the trainer."""

import json
import logging

import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import ConfigError
from beam_tok.output.folder import Folder
from beam_tok.pipeline.cache import read_ids, write_ids
from beam_tok.storage.store import Store
from beam_tok.tokens.documents import Encoded
from tests.masks import mask_for, masked_documents, pairs_of, run_masked, tokens_of
from tests.support import GPT2_EOS, cli, make_texts, reference_ids, run_job, write_jsonl
from tests.tools.verify.forging import copy_of, edit_manifest, forge, problems, reseal

TEXTS = make_texts(40, words=(3, 40))


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talk")
    pack = {"strategy": "best_fit", "seq_len": 128}
    return run_masked(write_jsonl(folder / "talk.jsonl", TEXTS), folder / "out", pack=pack, block_size="3kB")


@pytest.fixture(scope="module")
def blend(talk, tmp_path_factory):
    """The settings that mix the masked output with plain text."""
    web = write_jsonl(tmp_path_factory.mktemp("web") / "web.jsonl", make_texts(30, seed=1))
    sources = [
        {"name": "talk", "path": talk.path, "max_epochs": 3, "weight": 3},
        {"name": "web", "path": web, "weight": 1},
    ]
    pack = {"strategy": "concat", "seq_len": 48}
    return {"sources": sources, "mix": {"tokens": 4000}, "shuffle": True, "block_size": "8kB", "pack": pack}


@pytest.fixture(scope="module")
def mixed(blend, tmp_path_factory):
    return run_job(output=tmp_path_factory.mktemp("mixed") / "out", **blend)


def test_the_mask_follows_its_ids_through_repacking_a_mix_and_a_shuffle(talk, mixed):
    assert mixed.totals["documents_repeated"]
    for output in (talk, mixed):
        counts = dict.fromkeys(output.manifest["sources"], 0)
        for document, mask in masked_documents(output):
            assert mask == (mask_for(document.ids) if document.source == "talk" else [True] * len(document.ids))
            counts[document.source] += sum(mask)
        assert {name: source["tokens_with_loss"] for name, source in output.manifest["sources"].items()} == counts
        assert (output.manifest["format_version"], output.totals["tokens_with_loss"]) == (2, sum(counts.values()))
    assert problems(talk) == problems(mixed, against_source=1000) == []


def test_a_resumed_run_gives_the_same_bytes_and_warns_of_cuts(blend, mixed, tmp_path, caplog):
    copy = copy_of(mixed, tmp_path)
    copy.shards()[0].unlink()
    (copy.path / "manifest.json").unlink()
    with caplog.at_level(logging.WARNING):
        assert run_job(output=copy.path, **blend).digests() == mixed.digests()
    assert "concat cuts the masked documents of talk" in caplog.text
    assert f"Packing cut {mixed.manifest['sources']['talk']['documents_cut']} masked documents" in caplog.text


def test_the_plain_part_of_a_masked_output_repacks_without_a_mask(mixed, run):
    output = run({"path": mixed.path, "subset": "web"})
    assert (output.manifest["format_version"], "loss_mask" in output.rows()[0]) == (1, False)


@pytest.mark.parametrize("overflow", ["truncate", "split"])
def test_long_masked_documents_are_fitted_as_verify_expects(talk, run, overflow):
    output = run(talk.path, tokenizer={"max_tokens": 16, "overflow": overflow}, pack={"seq_len": 20, "tail": "drop"})
    assert max(len(document.ids) for document in output.documents()) == 16
    assert problems(output, against_source=1000) == []


def test_a_masked_source_cannot_join_a_plain_output(talk, run, tmp_path):
    web = {"name": "web", "path": write_jsonl(tmp_path / "web.jsonl", TEXTS)}
    with pytest.raises(ConfigError, match="brings a loss mask"):
        run([web, {"name": "talk", "path": talk.path}], output=run(web).path, append=True)


def test_a_cache_entry_keeps_the_mask(tmp_path):
    documents = [[(5, False), (6, True), (7, True)], [], [(8, True)] * 9]
    store = Store(Folder.at(tmp_path))
    write_ids(store, "a", Encoded(tokens_of(documents), {}), 100)
    assert pairs_of(read_ids(store, "a").tokens) == documents


def test_a_mask_of_another_length_names_its_document(tmp_path):
    with pytest.raises(Exception, match=r'Document "a-0" has 3 ids, BOS and EOS included, but 2 values'):
        run_masked(write_jsonl(tmp_path / "a.jsonl", ["two words"]), tmp_path / "out", lambda ids: [True] * 2)


def test_labels_honour_the_mask(mixed):
    plain, shifted = (beam_tok.open_dataset(mixed.path, fields=["labels", "loss_mask"], shift=s) for s in (False, True))
    for number, row in enumerate(mixed.rows()):
        starts = {sum(row["seq_lengths"][:piece]) for piece in range(len(row["seq_lengths"]))}
        pairs = enumerate(zip(row["input_ids"], row["loss_mask"], strict=True))
        labels = [id if loss and place not in starts else -100 for place, (id, loss) in pairs]
        assert (plain[number]["labels"].tolist(), plain[number]["loss_mask"].tolist()) == (labels, row["loss_mask"])
        assert shifted[number]["labels"].tolist() == labels[1:]


def test_one_source_and_whole_documents_keep_the_mask(mixed):
    dataset = beam_tok.open_dataset(mixed.path, source="talk", fields=["loss_mask"])
    documents = list(dataset.documents())
    assert all(document["loss_mask"].tolist() == mask_for(document["input_ids"]) for document in documents)
    from_rows = [id for row in dataset.stream(seed=None) for id in row["input_ids"][row["loss_mask"]]]
    from_documents = [id for document in documents for id in document["input_ids"][document["loss_mask"]]]
    assert sorted(from_rows) == sorted(from_documents)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mask: mask[:-1], "is not as long as its ids"),
        (lambda mask: [True] * len(mask), "has loss on its padding"),
        (lambda mask: [False] * len(mask), "has no token with loss"),
        (lambda mask: [True, *mask[1:]], "tokens_with_loss"),
    ],
)
def test_verify_finds_a_wrong_mask(talk, tmp_path, change, message):
    copy = copy_of(talk, tmp_path)

    def with_mask(row):
        row["loss_mask"] = change(row["loss_mask"])
        row["labels"] = labels_of(row)

    forge(copy, lambda rows: list(map(with_mask, rows)))
    assert message in "\n".join(problems(copy))


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda row: row["labels"][1:], "labels that are not as long"), (lambda row: row["input_ids"], "are not its ids")],
)
def test_verify_finds_wrong_labels(talk, tmp_path, change, message):
    copy = copy_of(talk, tmp_path)
    forge(copy, lambda rows: rows[-1].update(labels=change(rows[-1])))
    assert message in "\n".join(problems(copy))


def test_an_output_with_a_mask_and_no_labels_is_sound_only_if_an_earlier_release_made_it(talk, run, tmp_path):
    copy = copy_of(talk, tmp_path)
    for shard in copy.shards():
        pq.write_table(pq.read_table(shard).drop_columns("labels"), shard)
        reseal(copy, shard.relative_to(copy.path).as_posix())
    assert "has no column labels" in "\n".join(problems(copy))
    edit_manifest(copy, lambda manifest: manifest.pop("has_labels"))
    assert problems(copy) == []
    old, new = ([row["labels"].tolist() for row in beam_tok.open_dataset(each.path)] for each in (copy, talk))
    assert old == new
    assert run(copy.path).rows() == run(talk.path).rows()


def labels_of(row):
    return [id if loss else -100 for id, loss in zip(row["input_ids"], row["loss_mask"], strict=False)]


def test_stored_labels_are_the_ids_that_have_loss(talk, mixed):
    for output in (talk, mixed):
        assert output.totals["padding"]
        assert all(row["labels"] == labels_of(row) for row in output.rows())
    assert json.loads(cli("inspect", talk.path, "--row", 0, "--json").out)["labels"] == talk.rows()[0]["labels"]


def test_by_default_packing_cuts_no_pair_that_fits_a_row(run, tmp_path):
    pairs = write_jsonl(tmp_path / "qa.jsonl", [{"q": text, "a": "Yes."} for text in TEXTS])
    web = {"name": "web", "path": write_jsonl(tmp_path / "web.jsonl", make_texts(20, seed=1, words=(50, 200)))}
    qa = {"name": "qa", "path": pairs, "prompt": "{q}", "completion": " {a}"}
    first = run([web, qa], shuffle=True, pack={"seq_len": 100})
    for output in (first, run(first.path, pack={"seq_len": 90})):
        report = output.manifest["sources"]["qa"]
        assert (report["documents_written"], report["documents_cut"]) == (len(TEXTS), 0)
    assert run({"path": first.path, "subset": "web"}).manifest["config"]["pack"]["strategy"] == "concat"


def test_only_a_plain_output_may_keep_a_column_named_labels(run, tmp_path):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "labels": 7}]), "keep_columns": ["labels"]}
    again = run(run(source).path)
    assert (again.rows()[0]["labels"], problems(again)) == ([7], [])
    with pytest.raises(ConfigError, match='no other can be named "labels"'):
        run(source | {"prompt": "Say:", "completion": " {text}"})


def test_verify_finds_a_mask_that_old_readers_would_pass_over(talk, tmp_path):
    copy = copy_of(talk, tmp_path)
    edit_manifest(copy, lambda manifest: manifest.update(format_version=1))
    assert "which readers ignore" in "\n".join(problems(copy))


def test_inspect_and_the_report_show_the_mask(tmp_path):
    def after_the_colon(ids):
        return [place > 1 for place in range(len(ids))]

    output = run_masked(write_jsonl(tmp_path / "a.jsonl", ["Q: yes ⟫", "Q"]), tmp_path / "out", after_the_colon)
    count = len(reference_ids("Q: yes ⟫")) + 1
    assert output.totals["dropped"] == {"no_loss": 1}
    for arguments in (["--row", 0], ["--document", "a-0"]):
        shown = cli("inspect", output.path, *arguments).out
        assert "│ Q:⟪ yes \\u27eb⟦<|endoftext|>⟧⟫\n" in shown
        assert f"{count} tokens, {count - 2} with loss" in shown
    assert (
        json.loads(cli("inspect", output.path, "--row", 0, "--json").out)["loss_mask"] == output.rows()[0]["loss_mask"]
    )
    assert "With loss" in cli("inspect", output.path).out
    beam_tok.write_report(output.path, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (page.count('class="text masked"'), "<th>With loss" in page) == (2, True)


@pytest.mark.parametrize(("special_tokens", "shown"), [("text", "<|endoftext|>"), ("parse", "⟦<|endoftext|>⟧")])
def test_inspect_tells_a_control_token_from_its_spelling(run, tmp_path, special_tokens, shown):
    path = write_jsonl(tmp_path / "a.jsonl", ["⟦\ufffd<|endoftext|>b"])
    output = run(path, tokenizer={"special_tokens": special_tokens})
    for arguments in (["--row", 0], ["--document", "a-0"]):
        assert f"│ \\u27e6\ufffd{shown}b\n" in cli("inspect", output.path, *arguments).out
    (found,) = json.loads(cli("inspect", output.path, "--document", "a-0", "--json").out)
    assert found["controls"] == [place for place, id in enumerate(found["input_ids"]) if id == GPT2_EOS]
