"""`when` limits a document step to the documents that pass its conditions, whatever the step does to them."""

import functools
import json

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import ConfigError
from beam_tok.block import DROPPED
from beam_tok.pipeline.chain import Chain
from beam_tok.pipeline.plan.draft import draft_plan
from tests.curation.rule_texts import prose
from tests.support import tokenizer_folder, write_jsonl

MAIL, MASKED = "Ask ann@firm.com", "Ask email@example.com"
KINDS = {"a": "x", "b": "y", "c": None, "d": "x", "e": "y"}
WHEN = {"when": ["kind == y"]}


def shout(document):
    return document["id"] != "e" and {"text": document["text"].upper(), "size": len(document["text"])}


def shout_batched(table):
    size = pc.utf8_length(table["text"])
    return {"drop": pc.equal(table["id"], "e"), "text": pc.utf8_upper(table["text"]), "size": size}


def tag(table):
    return table.set_column(table.column_names.index("tag"), "tag", pa.array(["new"] * len(table)))


def upper(document):
    return {"text": document["text"].upper()}


shout.adds = shout_batched.adds = {"size": "int"}
shout_batched.batched = tag.batched = True


def own(function, **settings):
    return {f"{__name__}.{function.__name__}": WHEN | settings}


def records(**fields):
    return [{"id": id, "kind": kind, "url": f"https://{id}.example.com", **fields} for id, kind in KINDS.items()]


def saved(output, folder, *columns):
    rows = pq.read_table(output.path / folder).to_pylist()
    return {row["id"]: tuple(row[column] for column in columns) for row in rows}


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", records(text=MAIL, tag="old"))


@pytest.fixture
def blocklist(tmp_path):
    (tmp_path / "domains.txt").write_text("a.example.com\ne.example.com\n")
    return {"blocklist": {"domains": str(tmp_path / "domains.txt"), **WHEN}}


@pytest.mark.parametrize("block_size", ["1MB", 1], ids=["mixed blocks", "one document in each block"])
def test_a_step_drops_and_rewrites_only_chosen_documents_and_details_stay_with_theirs(run, data, blocklist, block_size):
    curate = [blocklist, {"pii": WHEN}]
    output = run(data, curate=curate, block_size=block_size, save_documents=True, save_dropped=True)
    assert saved(output, "documents", "text") == {"a": (MAIL,), "b": (MASKED,), "c": (MAIL,), "d": (MAIL,)}
    dropped = saved(output, "dropped", "text", "reason", "reason_detail")
    assert dropped == {"e": (MASKED, "blocklist_domain", "e.example.com")}
    masking = output.manifest["sources"]["data"]["steps"][-1]
    assert (masking["documents_in"], masking["documents_changed"], masking["counts"]["email"]) == (4, 1, 1)
    assert beam_tok.verify_output(output.path, against_source="all").problems == []


@pytest.mark.parametrize("block_size", ["1MB", 1])
@pytest.mark.parametrize("function", [shout, shout_batched])
def test_an_added_column_is_null_for_the_others_and_later_steps_see_it(run, data, function, block_size):
    curate = [own(function), {"where": {"conditions": ["size > 0"], "when": ["id == d"]}}]
    output = run(data, curate=curate, block_size=block_size, save_documents=True)
    expected = {"a": (MAIL, None), "b": (MAIL.upper(), len(MAIL)), "c": (MAIL, None)}
    assert saved(output, "documents", "text", "size") == expected
    assert output.totals["dropped"] == {function.__name__: 1, "where_size": 1}


def test_a_condition_sees_a_column_that_an_earlier_step_added(run, data):
    output = run(data, curate=[own(shout), {"gopher_quality": {"when": ["size > 0"]}}], save_documents=True)
    assert list(saved(output, "documents")) == ["a", "c", "d"]


def test_all_conditions_must_hold_and_each_use_of_a_step_has_its_own(run, data):
    curate = [own(upper, when=["kind == y", "id != e"]), own(upper, when=["id == a"])]
    assert run(data, curate=curate).texts() == [MAIL.upper(), MAIL.upper(), MAIL, MAIL, MAIL]


def test_a_preset_and_one_of_its_steps_can_both_have_conditions(run, data):
    off = {"when": ["id == none"]}
    fineweb = {**WHEN, "gopher_repetition": off, "gopher_quality": {"when": ["id in [a, b]"]}}
    output = run(data, curate=[{"fineweb": fineweb | {"c4": off, "fineweb_quality": off}}], save_dropped=True)
    assert saved(output, "dropped", "reason") == {"b": ("gopher_quality_short_doc",)}


def test_the_others_keep_their_value_of_a_kept_column(run, data):
    output = run({"path": data, "keep_columns": ["tag"]}, curate=[own(tag)], save_documents=True)
    tags = {id: value for id, (value,) in saved(output, "documents", "tag").items()}
    assert tags == {id: "new" if kind == "y" else "old" for id, kind in KINDS.items()}


@pytest.mark.parametrize(("step", "changed"), [({"pii": WHEN}, MASKED), (own(upper), MAIL.upper())])
def test_only_chosen_conversations_and_pairs_are_rewritten(run, tmp_path, step, changed):
    messages = [{"role": "user", "content": MAIL}, {"role": "assistant", "content": MAIL}]
    path = write_jsonl(tmp_path / "a.jsonl", records(messages=messages, q=MAIL, a=MAIL))
    expected = {id: [changed if kind == "y" else MAIL] * 2 for id, kind in KINDS.items()}
    settings = {"curate": [step], "save_documents": True, "tokenizer": tokenizer_folder("smollm2")}

    chats = saved(run({"path": path, "chat": True}, **settings), "documents", "messages")
    assert {id: [each["content"] for each in json.loads(stored)] for id, (stored,) in chats.items()} == expected
    pairs = saved(run({"path": path, "prompt": "{q}", "completion": "{a}"}, **settings), "documents", "fields")
    assert {id: list(fields.values()) for id, (fields,) in pairs.items()} == expected


def test_it_works_on_stored_tokens(run, data, blocklist):
    stored = run({"path": data, "keep_columns": ["kind", "url"]})
    output = run(str(stored.path), curate=[blocklist])
    assert [document.id for document in output.documents()] == ["a", "b", "c", "d"]


def test_preview_explains_each_chosen_document_by_its_own_values(tmp_path, blocklist):
    scored = [record | {"score": n + 0.5} for n, record in enumerate(records(text=MAIL))]
    where = {"where": {"conditions": ["score < 3.25"], "when": ["kind == x"]}}
    config = {"sources": [{"name": "s", "path": str(write_jsonl(tmp_path / "a.jsonl", scored))}]}
    *_, blocking, comparing, masking = (
        beam_tok.preview_run(config | {"curate": [blocklist, where, {"pii": WHEN}]}).sources[0].stages
    )
    assert [(each.id, each.note) for each in blocking.examples["blocklist_domain"]] == [("e", "e.example.com")]
    assert [(each.id, each.note) for each in comparing.examples["where_score"]] == [
        ("d", "score is 3.5; wanted: < 3.25")
    ]
    assert [each.id for each in masking.rewrites] == ["b"]


def test_a_condition_on_a_field_that_no_record_has_is_an_error(run, data):
    with pytest.raises(ConfigError, match=r'"knid".*Did you mean "kind"'):
        run(data, curate=[{"pii": {"when": ["knid == y"]}}])


@pytest.mark.parametrize("block_size", ["1MB", 1])
def test_skipped_conversations_are_counted_once_each(run, tmp_path, block_size):
    messages = [{"role": "user", "content": MAIL}, {"role": "assistant", "content": MAIL}]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", records(messages=messages)), "chat": True}
    output = run(source, curate=[{"pii": WHEN}], block_size=block_size, save_documents="only")
    assert output.manifest["sources"]["data"]["steps"][-1]["counts"]["documents_skipped"] == 3


@pytest.mark.parametrize(("kind", "warns"), [("Y", True), ("y", False)])
def test_preview_warns_if_no_document_passes(data, kind, warns):
    config = {"sources": [{"path": str(data)}], "curate": [{"pii": {"when": [f"kind == {kind}"]}}]}
    assert any("pii skips every" in each for each in beam_tok.preview_run(config).warnings) == warns


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_source_is_the_field_of_that_name_or_else_the_name_of_the_source(run, tmp_path, suffix):
    def source(name, **fields):
        rows = [{"id": f"{name}{n}", "text": MAIL, "n": n} | {k: v[n] for k, v in fields.items()} for n in range(2)]
        path = tmp_path / f"{name}.{suffix}"
        write_jsonl(path, rows) if suffix == "jsonl" else pq.write_table(pa.Table.from_pylist(rows), path)
        return {"name": name, "path": str(path)}

    sources = [source("web"), source("books"), source("mixed", source=["web", "news"])]
    curate = [{"pii": {"when": ["source == web"]}}, {"percentile": {"column": "n", "per": "source", "into": "rank"}}]
    rows = saved(run(sources=sources, curate=curate, save_documents="only"), "documents", "text", "rank")
    assert {id for id, (text, _) in rows.items() if text == MASKED} == {"web0", "web1", "mixed0"}
    assert [rows[id][1] for id in ("web1", "books1", "mixed1")] == [2 / 3, 1 / 2, 0]


@pytest.mark.parametrize(
    ("curate", "advice"),
    [
        ([{"where": "size > 1"}, own(shout)], "condition of where .* Or move .*shout up in curate"),
        ([{"percentile": {"column": "id", "per": "knid", "into": "rank"}}], "Set per of percentile"),
    ],
)
def test_an_error_names_the_setting_that_wants_a_missing_field(run, data, curate, advice):
    with pytest.raises(ConfigError, match=advice):
        run(data, curate=curate)


def test_dedup_takes_its_method_right_after_its_name(run, data):
    assert run(data, curate=[{"dedup": "exact"}]).texts() == [MAIL]


@pytest.mark.parametrize(("first", "second"), [({}, {}), (WHEN, WHEN), (WHEN, {}), ({}, WHEN)])
def test_rules_that_split_words_together_drop_and_count_as_they_do_apart(tmp_path, first, second):
    texts = [prose(), "Too short.", prose(1) * 20, "echo " * 9, prose().replace(".", "")]
    data = write_jsonl(tmp_path / "a.jsonl", [each for text in texts for each in records(text=text)])
    curate = [{"gopher_repetition": first}, {"gopher_quality": second}, {"fineweb_quality": second}]
    config = beam_tok.load_config({"curate": curate}, input=data)
    draft = draft_plan(config, needs_tokenizer=False)
    (block,) = draft.plan.reader("data", draft.access).blocks(draft.units[0])
    labels = list(draft.plan.steps("data"))
    with Chain.of_draft(draft) as chain:
        together, apart = chain.run(block, labels), functools.reduce(lambda b, n: chain.run(b, [n]), labels, block)
    counts = [{key: n for key, n in each.counts.items() if "milliseconds" not in key[1]} for each in (together, apart)]
    assert together.table.equals(apart.table) and counts[0] == counts[1]
    assert len([name for _, name in counts[0] if name.startswith(DROPPED)]) >= 3
