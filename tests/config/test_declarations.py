"""Each setting declares what it affects, and resuming and the cache do what the declaration says."""

import pytest

from beam_tok.config import Config, SourceConfig, TokenizerConfig, load_config
from beam_tok.config.declarations import Affects, Compared, declaration_of, fields_along, section_in
from beam_tok.config.loading import setting_keys
from beam_tok.pipeline.plan.cache_keys import ids_folder, text_folder
from beam_tok.pipeline.plan.changes import changed_settings
from beam_tok.pipeline.plan.draft import draft_plan
from tests.support import make_texts, write_jsonl


def keep(document, size=0):
    return True


def declared(key):
    declaration = None
    for field in fields_along(Config, [part for part in key.split(".") if part != "0"]):
        declaration = declaration_of(field, declaration)
    return declaration


def is_section(key):
    *_, field = fields_along(Config, [part for part in key.split(".") if part != "0"])
    return section_in(field.annotation) is not None


KEYS = [key for key in setting_keys() if not (is_section(key) or key.startswith("dedup.against."))]  # as in sources

SOURCE = "sources.0."
DATASET = {f"{SOURCE}dataset": "a/b", f"{SOURCE}path": []}
PAIR = {f"{SOURCE}prompt": "{text}", f"{SOURCE}completion": "{text}"}
CHAT, TRAIN = {f"{SOURCE}chat": True}, {"tokenizer.train": True, "tokenizer.path": None}
MESSAGES = {f"{SOURCE}chat.user": "Q: {text}", f"{SOURCE}chat.assistant": "A: {text}"}
FIM = {f"{SOURCE}fim": {"prefix": "p", "suffix": "s", "middle": "m"}}
CUSTOM = {"filter.custom": f"{__name__}.keep"}
# For each setting, by the end of its key: another value, or that and the settings which both runs need beside it.
OTHER = {
    "output": "elsewhere",
    "cache": "elsewhere",
    "seed": 1,
    "block_size": "1MB",
    "max_bad_share": 0.5,
    "on_bad_record": ("fail", {"on_bad_record": "skip"}),
    "max_record_size": "1MB",
    "curate": ["pii"],
    "save_documents": True,
    "save_dropped": True,
    "shuffle": True,
    "storage_options": {"s3": {"anon": True}},
    "dedup.method": "exact",
    "dedup.threshold": (0.5, {"dedup": "near"}),
    "dedup.within": ("source", {"dedup": "exact"}),
    "dedup.per": ("score", {"dedup": "exact"}),
    "dedup.by": ("score", {"dedup": "exact"}),
    "dedup.keep.highest": ("score", {"dedup": "exact"}),
    "dedup.count_into": ("copies", {"dedup": "exact"}),
    "unicode": "nfc",
    "line_ends": True,
    "control_characters": True,
    "max_whitespace": 3,
    "collapse_whitespace": True,
    "strip": True,
    "min_chars": 5,
    "max_chars": 500,
    "languages": "en",
    "where": "score > 1",
    "language_threshold": (0.5, {"filter.languages": "en"}),
    "custom.0.path": (f"{__name__}:keep", CUSTOM),
    "custom.0.args": ({"size": 1}, CUSTOM),
    "custom.0.unwatched": ("size", CUSTOM),
    "path": "moved",
    "revision": "v2",
    "bos": 0,
    "eos": 0,
    "pad": 0,
    "special_tokens": "parse",
    "add_tokens": "<new>",
    "chat_template": "other.jinja",
    "chat_date": "2020-01-01",
    "max_tokens": 64,
    "overflow": "drop",
    "engine": "reference",
    "vocab_size": (500, TRAIN),
    "model_type": ("bpe", TRAIN),
    "character_coverage": (0.99, TRAIN),
    "sample_size": ("1MB", TRAIN),
    "sample_limit": (5, TRAIN),
    "strict": (True, TRAIN),
    "tokens": 1000,
    "max_epochs": 2,
    "mix.by": "score",
    "mix.alpha": (0.3, {"mix.by": "score"}),
    "mix.weights": ({"1": 2}, {"mix.by": "score"}),
    "mix.after": "earlier",
    "fraction": 0.1,
    "strategy": "tight",
    "seq_len": 64,
    "tail": "keep",
    "name": "other",
    "path_list": "list.txt",
    "dataset": ("c/d", DATASET),
    "subset": "en",
    "split": "test",
    f"{SOURCE}revision": ("v2", DATASET),
    "data_files": ("*.json", DATASET),
    "extensions": "jsonl",
    "exclude": "*.md",
    "gitignore": True,
    "format": "jsonl",
    "compression": "none",
    "encoding": "utf-16",
    "document": "line",
    "separator": "--",
    "records": "data",
    "delimiter": ";",
    "quotes": False,
    "escape": "backslash",
    "text_field": "body",
    "text_separator": " ",
    "template": "{text}!",
    "prompt": ("{text}?", PAIR),
    "completion": ("{text}!", PAIR),
    "extract": "resiliparse",
    "id_field": "score",
    "keep_columns": "score",
    "limit": 5,
    "sample": 0.5,
    "weight": 1,
    "column_types": ({"score": "float"}, {f"{SOURCE}keep_columns": "score"}),
    "to_split": "train",
    "memory": "1GB",
    "field": ("turns", CHAT),
    "system_field": ("", CHAT),
    "system": ("Be brief.", CHAT),
    "user": ("Say: {text}", MESSAGES),
    "assistant": ("So: {text}", MESSAGES),
    "loss": ("all", CHAT),
    "variables": ({"a": 1}, CHAT),
    "omit": ("tools", CHAT),
    "rate": (0.1, FIM),
    "spm_rate": (0.1, FIM),
    "prefix": ("x", FIM),
    "suffix": ("x", FIM),
    "middle": ("x", FIM),
}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    records = [{"text": text, "score": n} for n, text in enumerate(make_texts(5))]
    path = write_jsonl(tmp_path_factory.mktemp("declarations") / "a.jsonl", records)
    return {"sources": [{"path": path}], "output": path.parent / "out"}


@pytest.fixture(scope="module")
def usual(given, gpt2):
    return draft_plan(load_config(given, tokenizer=gpt2)).plan


def plans(given, usual, key):
    """Return two plans that differ in this setting. Their files and their tokenizer are the same."""
    other = OTHER[max((end for end in OTHER if f".{key}".endswith(f".{end}")), key=len)]
    value, needed = other if isinstance(other, tuple) else (other, {})
    if key.startswith(SOURCE):
        needed = {SOURCE + name if name.startswith("filter.") else name: own for name, own in needed.items()}
    configs = [load_config(given, overrides=each) for each in (needed, needed | {key: value})]
    # Only a new draft has the keys of the changed steps.
    if declared(key).affects == Affects.CURATION or key.endswith(("unwatched", "extract")):
        return [draft_plan(config, needs_tokenizer=False).plan for config in configs]
    return [
        usual.model_copy(
            update={
                "settings": config.model_dump(mode="json", exclude_unset=True),
                "sources": {config.sources[0].name: usual.sources["data"]},
            }
        )
        for config in configs
    ]


def cache_keys(plan, tokenizer):
    ((name, source),) = plan.sources.items()
    return text_folder(plan, name, len(source.step_keys)), ids_folder(plan, name, tokenizer)


@pytest.mark.parametrize("section", [Config, SourceConfig, TokenizerConfig])
def test_every_setting_declares_what_it_affects(section):
    assert [name for name, field in section.model_fields.items() if Affects not in map(type, field.metadata)] == []


@pytest.mark.parametrize("key", KEYS)
def test_a_change_stops_a_resume_and_misses_the_cache_as_declared(given, usual, key):
    affects, compared = declared(key)
    old, new = plans(given, usual, key)
    changes_steps = affects == Affects.CURATION and compared == Compared.BY_RESULT

    phrases = changed_settings(old, new, usual.tokenizer, appending=False)
    assert bool(phrases) == (changes_steps or (bool(affects) and compared != Compared.BY_RESULT))
    if phrases and key != "sources.0.name":
        named = phrases[0].partition(" was ")[0].replace("sources.data", "sources.0")
        assert key.startswith(named)

    (old_text, old_ids), (new_text, new_ids) = (cache_keys(plan, usual.tokenizer) for plan in (old, new))
    in_key = affects if compared == Compared.BY_VALUE else Affects.NOTHING
    assert (old_text != new_text) == (changes_steps or bool(in_key & (Affects.READING | Affects.CURATION)))
    # Ids are found by a digest of the texts, so a corpus step, which runs before that, needs no place in their key.
    reads_other_columns = [own.columns for own in old.sources.values()] != [own.columns for own in new.sources.values()]
    changes_document_steps = changes_steps and (reads_other_columns or not key.startswith("dedup"))
    assert (old_ids != new_ids) == (changes_document_steps or bool(in_key & (Affects.READING | Affects.TOKENS)))


def changes(given, before, after):
    old, new = (draft_plan(load_config(given | each), needs_tokenizer=False).plan for each in (before, after))
    return changed_settings(old, new, None, appending=False)


def test_steps_are_compared_however_they_are_written(given):
    assert changes(given, {"dedup": "near"}, {"dedup": {"threshold": 0.8}}) == []
    assert changes(given, {"dedup": "exact"}, {"curate": [{"dedup": {"method": "exact"}}]}) == []
    assert changes(given, {}, {"filter": {"language_threshold": 0.5}}) == []
    assert changes(given, {}, {"dedup": "exact"}) == ['dedup was "none" and is now "exact"']
    before, after = ({"curate": ["pii", {"percentile": {"column": "score", "keep_top": n}}]} for n in (0.5, 0.2))
    assert changes(given, before, after) == ["curate.1.percentile.keep_top was 0.5 and is now 0.2"]


def test_a_corpus_step_over_all_sources_differs_from_one_for_each(given):
    steps, (source,) = [{"dedup": {"method": "exact"}}], given["sources"]
    shared = {"sources": [source, source], "curate": steps}
    assert changes(given, shared, {"sources": [source | {"curate": steps}] * 2})[0].startswith("curate was")
