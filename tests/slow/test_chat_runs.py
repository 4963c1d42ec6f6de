"""Whole runs on conversations, prompts and code for fim."""

import json
import re
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok.errors import BeamTokError, ConfigError, InputError
from tests.support import Output, cli, documents_in, make_texts, reference_ids, run_job, tokenizer_folder, write_jsonl
from tests.tokens.chat.support import RESULT, TOOLS, assistant, call, user

MARKERS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
TURNS = (
    "{% for m in messages %}{% if m.content == 'no' %}{{ raise_exception('Not that') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOOLS = "{{ tools | tojson if tools }}{{ rules }}" + TURNS.replace(
    "{{ m.content }}",
    "{{ m.reasoning_content if loop.last }}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}",
)
PAIR = {"prompt": "<|im_start|>{{Q}}: {question}\nA:", "completion": " {answer}"}


def smol(**settings):
    return {"path": tokenizer_folder("smollm2"), "chat_template": TURNS, "add_tokens": MARKERS, **settings}


def talk(n, question=None):
    return {"id": f"c{n}", "messages": [user(question or f"Is it {n}?"), assistant(f"It is {n}.")]}


def ids_of(text):
    return reference_ids(text, "smollm2", parse=True)


def learned(output):
    """For each document's id, its ids and those that have loss."""
    found = {}
    for shard in output.shards():
        rows = pq.read_table(shard).to_pylist()
        masks = documents_in([row | {"input_ids": row["loss_mask"]} for row in rows])
        for document, mask in zip(documents_in(rows), masks, strict=True):
            found[document.id] = document.ids, [id for id, loss in zip(document.ids, mask.ids, strict=True) if loss]
    return found


def expected(question, answer):
    start, end = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n", f"{answer}<|im_end|>"
    return ids_of(f"{start}{end}\n"), ids_of(end)


def verify(output):
    result = cli("verify", output.path, "--against-source", 1000)
    assert result.status == 0, result


@pytest.fixture
def sources(tmp_path):
    talks = [*map(talk, range(40)), talk(40, "Ask a@firm.com"), talk(41, "no"), talk(3) | {"id": "copy"}]
    pairs = [{"id": f"p{n}", "question": f"Why {n}?", "answer": f"Ask b@firm.com {n}."} for n in range(40)]
    talks += [{"id": "half", "messages": [user()]}, {"id": "short", "messages": [user("a@b.io"), assistant("x")]}]
    return [
        {"name": "chat", "path": write_jsonl(tmp_path / "chat.jsonl", talks), "chat": True},
        {"name": "pairs", "path": write_jsonl(tmp_path / "pairs.jsonl", pairs), **PAIR},
        {"name": "code", "path": write_jsonl(tmp_path / "code.jsonl", make_texts(40, 1, (5, 9))), "fim": {"rate": 1}},
        {"name": "web", "path": write_jsonl(tmp_path / "web.jsonl", make_texts(40, 2, (5, 9)))},
    ]


def test_all_kinds_go_through_every_stage(sources, tmp_path):
    settings = {
        **{"tokenizer": smol(), "on_bad_record": "skip", "curate": ["pii"], "filter": {"min_chars": 12}},
        **{"dedup": "exact", "mix": {}, "shuffle": True, "cache": tmp_path / "cache", "block_size": "2KB"},
        **{"save_documents": True, "save_dropped": True, "pack": {"strategy": "best_fit", "seq_len": 128}},
    }
    output = run_job(sources, tmp_path / "out", **settings)
    found = learned(output)
    assert found["c7"] == expected("Is it 7?", "It is 7.")
    assert found["c40"] == expected("Ask email@example.com", "It is 40.")
    assert found["p2"][1] == ids_of(" Ask email@example.com 2.<|im_end|>")
    assert found["p2"][0] == ids_of("<|im_start|>{Q}: Why 2?\nA:") + found["p2"][1]
    assert found["code-0"][0] == found["code-0"][1] and sum(id >= 49152 for id in found["code-0"][0]) == 3
    assert output.totals["dropped"] == {"duplicate": 1, "too_short": 1, "template_rejects": 1, "nothing_to_learn": 1}
    dropped = {row["id"]: row for row in pq.read_table(output.path / "dropped").to_pylist()}
    assert json.loads(dropped["short"]["messages"]) == [user("email@example.com"), assistant("x")]
    verify(output)
    assert cli("inspect", output.path).status == 0
    card = (output.path / "README.md").read_bytes()
    assert b"| `labels` |" in card

    assert run_job(sources, tmp_path / "cached", **settings).digests() == output.digests()
    before = output.digests()
    output.shards()[0].unlink()
    assert run_job(sources, output.path, **settings).digests() == before
    others = {
        "seed": 1,
        "tokenizer": smol(chat_template=TURNS.replace("{{ m.role }}", "{{ m.role }}:").replace("t\n", "t:\n")),
    }
    changed = learned(run_job(sources, tmp_path / "other", **settings | others))
    assert changed["c7"] != found["c7"] and changed["code-0"] != found["code-0"]

    again = learned(run_job(output.path / "documents", tmp_path / "again", tokenizer=smol()))
    assert again.keys() == found.keys()
    assert all(again[id] == found[id] for id in found if not id.startswith("code"))


def test_a_rejected_conversation_is_named_and_can_be_mended(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", map(talk, range(3)))
    path = write_jsonl(tmp_path / "in/b.jsonl", [talk(3), talk(4, "no")])
    source = {"path": path.parent, "chat": True}
    with pytest.raises(InputError, match=rf"{re.escape(str(path))} line 2 .*Not that.*on_bad_record: skip"):
        run_job(source, tmp_path / "out", tokenizer=smol())
    write_jsonl(path, [talk(3), talk(4)])
    assert len(learned(run_job(source, tmp_path / "out", tokenizer=smol()))) == 5


def test_the_advised_omit_works_on_the_same_output(tmp_path):
    calling = {"id": "t", "messages": [user("q"), call("x"), RESULT, assistant("a")], "tools": TOOLS}
    path = write_jsonl(tmp_path / "a.jsonl", [talk(0), calling, {"messages": [user(), call("y")]}])
    with pytest.raises(InputError, match=r"line 2 .*the tool calls of answer 1.*chat.omit: \[tools, tool_calls\] on"):
        run_job({"path": path, "chat": True}, tmp_path / "out", tokenizer=smol())
    source = {"path": path, "chat": {"omit": ["tools", "tool_calls"]}}
    output = run_job(source, tmp_path / "out", tokenizer=smol(), save_documents=True, save_dropped=True)
    assert learned(output)["t"][1] == ids_of("a<|im_end|>")
    assert (output.totals["omitted"], output.totals["dropped"]) == ({"tool_calls": 2, "tools": 1}, {"empty_text": 1})
    verify(output)


def test_masked_variables_and_trimmed_reasoning_last_through_the_cache_and_saved_documents(tmp_path):
    def record(n):
        messages = [user(f"q{n}"), assistant("a", reasoning="r"), user(), assistant("b", reasoning="s")]
        variables = {"chat_template_kwargs": {"rules": "Ask a@firm.com"}} if n else {}
        return {"id": str(n), "system": "Mail b@firm.com", "messages": messages, **variables}

    path = write_jsonl(tmp_path / "a.jsonl", map(record, range(3)))
    source = {"path": path, "chat": {"variables": {"rules": "None."}}, "keep_columns": ["system"]}
    tokenizer = smol(chat_template=WITH_TOOLS)
    settings = {"tokenizer": tokenizer, "curate": ["pii"], "cache": tmp_path / "cache", "save_documents": True}
    first, cached = (run_job(source, tmp_path / name, **settings) for name in ("out", "cached"))
    found, system = learned(first), "<|im_start|>system\nMail email@example.com<|im_end|>"
    for id, start in {"0": ids_of(f"None.{system}"), "1": ids_of(f"Ask email@example.com{system}")}.items():
        assert found[id][0][: len(start)] == start
    assert first.totals["reasoning_trimmed"] == cached.totals["reasoning_trimmed"] == 3
    assert "removed the reasoning from 3 earlier answers" in cli("inspect", first.path).out
    verify(first)
    again = run_job(
        {"path": first.path / "documents", "keep_columns": ["system"]}, tmp_path / "again", tokenizer=tokenizer
    )
    assert learned(again) == found
    source["chat"] = {"variables": {"rules": "Others."}}
    assert learned(run_job(source, tmp_path / "other", **settings))["0"] != found["0"]
    with pytest.raises(BeamTokError, match=r"chat\.variables\.rules was"):
        run_job(source, first.path, **settings)


def test_parquet_gives_what_json_gives(tmp_path):
    other = [{"type": "function", "function": {"name": "time"}}]
    records = [
        talk(0) | {"tools": other},
        {"id": "t", "messages": [user(), call("x"), RESULT, assistant()], "tools": TOOLS},
    ]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    tokenizer = smol(chat_template="{{ tools[0].function | length if tools }}" + WITH_TOOLS)
    one, other = (
        learned(run_job({"path": path, "chat": True}, tmp_path / path.suffix[1:], tokenizer=tokenizer))
        for path in (tmp_path / "a.parquet", write_jsonl(tmp_path / "a.jsonl", records))
    )
    assert one == other and one["c0"][0][:1] == ids_of("1")


def test_sharegpt_in_an_archive_keeps_its_system_prompt_and_names_its_bad_row(tmp_path):
    def record(id, question):
        turns = [{"from": "human", "value": question}, {"from": "gpt", "value": "Yes."}]
        return {"id": id, "system": "Be kind.", "conversations": turns}

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive, archive.open("a.parquet", "w") as member:
        pq.write_table(pa.Table.from_pylist([record("a", "Is it?"), record("b", "no")]), member)
    source = {"path": tmp_path / "a.zip", "chat": {"field": "conversations"}}
    output = run_job(source, tmp_path / "out", tokenizer=smol(), on_bad_record="skip")
    ids, with_loss = expected("Is it?", "Yes.")
    assert learned(output) == {"a": (ids_of("<|im_start|>system\nBe kind.<|im_end|>\n") + ids, with_loss)}
    (bad,) = (json.loads(file.read_text()) for file in output.path.glob("bad_records/*"))
    assert (bad["file"], bad["row"]) == (f"{tmp_path}/a.zip/a.parquet", 2)


def test_a_trained_tokenizer_takes_all_kinds(sources, tmp_path):
    added = [*MARKERS, "<|im_start|>", "<|im_end|>"]
    tokenizer = {"train": {"vocab_size": 400}, "chat_template": TURNS, "add_tokens": added}
    output = run_job(sources, tmp_path / "out", tokenizer=tokenizer, on_bad_record="skip")
    ids, with_loss = learned(output)["c7"]
    size = output.manifest["tokenizer"]["vocab_size"]
    assert with_loss[-1] == size - 1 and ids.count(size - 2) == 2 and size - 2 not in with_loss
    verify(output)


def test_the_estimate_counts_the_templates_tokens(tmp_path):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", map(talk, range(9))), "chat": True}
    estimate = beam_tok.plan_run({"sources": [source], "tokenizer": smol()})
    assert estimate.tokens == 9 * len(expected("Is it 1?", "It is 1.")[0])


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        ({"chat": True}, {"curate": ["fineweb"]}, "c4 rewrites whole pages"),
        ({"chat": {"field": "turns"}}, {}, 'Set chat.field to one of those. Did you mean "messages"'),
        ({}, {}, "For conversations, set chat"),
        ({"chat": True, "keep_columns": ["messages"]}, {"save_documents": True}, 'column named "messages"'),
        ({"text_field": "id", "fim": True}, {"tokenizer": "gpt2"}, "add_tokens"),
        ({"text_field": "id", "fim": True}, {"tokenizer": "train"}, "add_tokens"),
        ({"chat": True}, {"tokenizer": "gpt2"}, "no chat template"),
    ],
)
def test_the_launch_refuses_what_cannot_work(tmp_path, source, settings, cause):
    tokenizer = {None: smol(), "gpt2": tokenizer_folder("gpt2"), "train": {"train": True}}[settings.get("tokenizer")]
    path = write_jsonl(tmp_path / "a.jsonl", map(talk, range(2)))
    with pytest.raises(ConfigError, match=cause):
        beam_tok.plan_run({"sources": [{"path": path, **source}], **settings, "tokenizer": tokenizer})


def test_a_pipeline_of_ones_own_cannot_change_only_the_joined_text(tmp_path):
    import apache_beam as beam

    def run(name, step):
        source = {"path": write_jsonl(tmp_path / "a.jsonl", [talk(1)]), "chat": True}
        job = beam_tok.prepare({"sources": [source], "tokenizer": smol(), "output": tmp_path / name})
        with beam.Pipeline("FnApiRunner") as pipeline:
            blocks = pipeline | beam_tok.ReadDocuments(job) | step(job) | beam_tok.Tokenize(job)
            _ = blocks | beam_tok.Pack(job) | beam_tok.WriteShards(job)
        return Output(tmp_path / name)

    output = run("mapped", lambda job: beam_tok.MapDocuments(job, lambda document: document["text"].upper()))
    assert learned(output)["c1"] == expected("IS IT 1?", "IT IS 1.")
    with pytest.raises((BeamTokError, RuntimeError), match="change texts with MapDocuments"):
        run("raw", lambda _: beam.Map(lambda block: block.with_column("text", ["other"])))
