"""Exports, read by the trainers' own code, with the manual's settings."""

import itertools
import json
import os
import pickle
import re
import subprocess
import sys
from collections import Counter

import fsspec
import numpy as np
import pytest
import yaml

import beam_tok
from beam_tok.output.ownership import checksum_of
from beam_tok.tokens.engines import load_reference
from tests.manual import code_spans_in, examples_in
from tests.services.environments import environment
from tests.services.stores import s3_server
from tests.support import make_texts, run_job, tokenizer_folder, write_jsonl
from tests.tokens.chat.support import assistant, user
from tests.tools.export.readers import documents_by_folder, files_in

MEGATRON = """
import argparse, json, sys
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.training.utils import get_blend_and_blend_per_split

def blends(**given):
    names = "data_path data_args_path train_data_path valid_data_path test_data_path per_split_data_args_path"
    return get_blend_and_blend_per_split(argparse.Namespace(**dict.fromkeys(names.split()) | given))

def read(prefix, weight):
    data = IndexedDataset(prefix)
    assert data.document_indices.tolist() == list(range(len(data) + 1))
    assert data.sequence_lengths.sum() == weight
    return prefix, data.index.dtype.__name__, [data[n].tolist() for n in range(len(data))]

train, valid, test = blends(per_split_data_args_path=sys.argv[1] + "/blend.json")[1]
assert blends(data_args_path=sys.argv[1] + "/blend.txt")[0] == train and test is None
print(json.dumps([read(*pair) for blend in (train, valid) for pair in zip(*blend)]))
"""

# What pretrain_gpt.py does up to its first batch. That script itself is not in the package.
MEGATRON_START = """
import json, sys, tempfile
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.tokenizers import MegatronTokenizer
from megatron.training import arguments
from megatron.training.utils import get_blend_and_blend_per_split
import torch

MODEL = '''--num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 32 --max-position-embeddings 32
--micro-batch-size 1 --train-iters 20 --eval-interval 10 --tokenizer-type NullTokenizer --vocab-size 50257'''
tokenizer = MegatronTokenizer.from_pretrained(metadata_path={"library": "null-text"}, vocab_size=50257)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

def start(flags):
    sys.argv = ["pretrain_gpt.py", *MODEL.split(), *flags.split()]
    args = arguments.parse_args()
    arguments.validate_args(args)
    blend, by_split = get_blend_and_blend_per_split(args)
    with tempfile.TemporaryDirectory() as cache:
        config = GPTDatasetConfig(
            random_seed=1, sequence_length=args.seq_length, blend=blend, blend_per_split=by_split, split=args.split,
            path_to_cache=cache, tokenizer=tokenizer, reset_position_ids=False, reset_attention_mask=False,
            eod_mask_loss=False, full_validation=args.full_validation,
        )
        sizes = [args.train_iters, None if args.full_validation else args.eval_iters, args.eval_iters]
        datasets = BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()
        return [data and len(data[0]["tokens"]) for data in datasets]

def outcome(flags):
    try:
        return start(flags)
    except AssertionError as error:
        return str(error)

print(json.dumps([outcome(flags) for flags in sys.argv[1:]]))
"""

LEVANTER = """
import asyncio, json, sys
import numpy as np
from levanter.data.text.datasets import TokenSeqDataset
from levanter.store.cache import TreeCache

async def samples(cache):
    dataset = TokenSeqDataset(cache, 100)
    return [sample["input_ids"].tolist() for sample in await dataset.get_batch(range(await dataset.async_len()))]

def read(path):
    cache = TreeCache.load(path, {"input_ids": np.zeros(0, np.int32)})
    return {"documents": [row["input_ids"].tolist() for row in cache], "samples": asyncio.run(samples(cache))}

print(json.dumps({folder: read(f"{sys.argv[1]}/{folder}") for folder in sys.argv[2:]}))
"""

# What levanter.main.train_lm does with the data section of its config.
LEVANTER_START = """
import json, sys
import draccus, jax, numpy as np
from haliax import Axis
from levanter.data.text.datasets import LmDataConfig
from levanter.schedule import BatchSchedule

def learned(data, count=None):
    data = data.as_sync_dataset()
    pairs = ((each.tokens.array, each.loss_weight.array) for each in data.get_batch(range(count or len(data))))
    return [np.roll(tokens, -1)[np.array(weights) > 0].tolist() for tokens, weights in pairs]

def start(given):
    config, position = draccus.decode(LmDataConfig, given), Axis("position", 256)
    try:
        train = config.train_set(position, BatchSchedule(1), key=jax.random.PRNGKey(0))
        return [learned(train, 40), *(learned(data) for data, _ in config.tagged_eval_sets(position))]
    except ValueError as error:
        return str(error)

print(json.dumps([start(json.loads(given)) for given in sys.argv[1:]]))
"""

# nanotron's TokenizedBytesFolderDataset passes these arguments on.
NANOTRON = """
import json, sys
from datatrove.utils.dataset import DatatroveFolderDataset

data = DatatroveFolderDataset(
    sys.argv[1], 31, "*.ds", recursive=False, token_size=int(sys.argv[2]), return_positions=True,
    positions_from_eos_token_id=int(sys.argv[3]),
)
print(json.dumps([[data[n][key].tolist() for key in ("input_ids", "positions")] for n in range(len(data))]))
"""

MAXTEXT = """
import json, sys
from maxtext.input_pipeline._mmap_datasource import get_mmap_npy_dataset

def samples(files, count):
    data = get_mmap_npy_dataset(
        files, False, 32, int(sys.argv[1]), 1, 0, 1, 0, 0, None, None, "train", lambda data, *_: data, num_samples=count
    )
    return [sample["text"].tolist() for sample in data][:count]

print(json.dumps([samples(sys.argv[2], None), samples(sys.argv[3], None), samples(sys.argv[4], 50)]))
"""

PAGE = "docs/exports.md"


def moved(text, folder):
    """Change the manual's paths to those in a test's folder: `out` for the output, and `to` for the export."""
    paths = {"corpus": "out", "megatron": "to", "levanter": "to", "index": "index"}
    return re.sub(r"\bout/(\w+)", lambda match: str(folder / paths[match[1]]), text)


def snippets(heading, folder):
    return [moved(example.code, folder) for example in examples_in(PAGE) if example.heading == heading]


def span_with(text, folder):
    (span,) = [span for span in code_spans_in(PAGE) if text in span]
    return moved(span, folder)


def packages_of(*requirements):
    return str(next(environment(*requirements, python="3.12").parents[1].glob("lib/*/site-packages")))


def consume(package, code, *arguments, beside=""):
    """Run code in the package's environment, and return what it prints. `beside` is a folder of more packages."""
    python = environment(package, python="3.12")
    env = os.environ | {
        "PYTHONPATH": beside,
        "JAX_PLATFORMS": "cpu",
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "disabled",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    done = subprocess.run(
        [python, "-c", code, *map(str, arguments)], capture_output=True, text=True, env=env, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def mixed(tmp_path, monkeypatch):
    """`mixed(tokenizer)` is a shuffled output whose rows hold two sources, and which exports in several parts."""
    monkeypatch.setattr("beam_tok.tools.export.origin.PART_TOKENS", 5000)
    monkeypatch.setattr("beam_tok.tools.export.megatron.PART_SIZE", 20_000)
    sources = [
        {"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", make_texts(200, seed))}
        for seed, name in enumerate(["web", "code"])
    ]
    settings = {"shuffle": True, "validation": {"fraction": 0.1}, "pack": {"strategy": "tight", "seq_len": 64}}
    return lambda name: run_job(
        sources, tmp_path / "out", tokenizer=tokenizer_folder(name), block_size=9000, **settings
    )


@pytest.mark.parametrize(("tokenizer", "id_type"), [("gpt2", "uint16"), ("xlmr", "int32")])
def test_megatron_reads_every_document_through_the_blends(mixed, tmp_path, tokenizer, id_type):
    output, to = mixed(tokenizer), tmp_path / "to"
    beam_tok.export(output.path, format="megatron", to=to)
    parts, found = consume("megatron-core", MEGATRON, to), {}
    for prefix, dtype, documents in parts:
        assert dtype == id_type
        found.setdefault(os.path.relpath(os.path.dirname(prefix), to), []).extend(documents)
    assert found == documents_by_folder(output)
    assert len(parts) > len(found)


def test_the_manuals_flags_give_megatron_samples_with_a_small_source(tmp_path):
    sizes = {"web": 400, "small": 20}
    sources = [
        {"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", make_texts(n, n))} for name, n in sizes.items()
    ]
    for name, settings in (("with", {"validation": {"fraction": 0.2}}), ("without", {})):
        output = run_job(sources, tmp_path / f"out-{name}", **settings)
        beam_tok.export(output.path, format="megatron", to=tmp_path / name)
    assert (tmp_path / "with/validation/small").exists()
    both, train, full = [span for span in code_spans_in(PAGE) if "data-args-path" in span]
    cases = [
        ("with", both, [32, 32, None]),
        ("with", train, [32, None, None]),
        ("with", full, [32, 32, None]),
        ("without", f"{both} --eval-iters 0", [32, None, None]),
        ("without", train, [32, None, None]),
        ("without", "--data-args-path out/megatron/blend.txt", "split must be provided when blend is not None"),
    ]
    commands = [flags.replace("out/megatron/", f"{tmp_path / name}/") for name, flags, _ in cases]
    assert consume("megatron-core", MEGATRON_START, *commands) == [outcome for *_, outcome in cases]


def test_levanter_reads_each_source_and_each_split(mixed, tmp_path):
    output = mixed("gpt2")
    beam_tok.export(output.path, format="levanter", to=tmp_path / "to", write_batch_size=3)
    expected = documents_by_folder(output)
    found = consume("marin-levanter", LEVANTER, tmp_path / "to", *expected, "train", "validation")
    assert {folder: found[folder]["documents"] for folder in expected} == expected
    for split in ("train", "validation"):
        assert sorted(found[split]["documents"]) == sorted(expected[f"{split}/web"] + expected[f"{split}/code"])
    for cache in found.values():
        ids = list(itertools.chain.from_iterable(cache["documents"]))
        assert cache["samples"] == [ids[start : start + 100] for start in range(0, len(ids) - 99, 100)]


def test_levanters_training_takes_the_manuals_configs_and_learns_just_the_ids_with_loss(tmp_path, caplog):
    talks = [
        {"messages": [user(text), assistant(f"It is {n}.")]} for n, text in enumerate(make_texts(40, words=(3, 20)))
    ]
    source = {"path": write_jsonl(tmp_path / "talk.jsonl", talks), "chat": True}
    # SmolLM2's template has no generation marks.
    output = run_job(source, tmp_path / "out", tokenizer=tokenizer_folder("smollm2"), validation={"fraction": 0.3})
    beam_tok.export(output.path, format="levanter", to=tmp_path / "to")
    config, chat = snippets("Levanter", tmp_path)
    assert chat.strip() in caplog.text
    data, chat = yaml.safe_load(config)["data"], yaml.safe_load(chat)
    both = data["components"]["corpus"]
    flat = yaml.safe_load(span_with("flat_cache", tmp_path))
    components = [both | chat, flat | chat, both, both | {"format": {"type": "chat"}}]
    given = [json.dumps(data | {"components": {"corpus": each}}) for each in components]
    (train, validation), (train_alone,), (as_text, _), refusal = consume("marin-levanter", LEVANTER_START, *given)

    def answers(rows):
        return sorted(re.findall(r".*?<\|im_end\|>|.+", "".join(map(decode, rows)), re.DOTALL))

    decode = load_reference("tokenizer.json", (output.path / "tokenizer/tokenizer.json").read_bytes(), "text").decode
    wanted = {
        split: sorted(
            re.findall(r"assistant\n(.*?<\|im_end\|>)", "".join(decode(each.ids) for each in output.documents(split)))
        )
        for split in ("train", "validation")
    }
    assert answers(validation) == wanted["validation"]
    assert set(answers(train)) == set(answers(train_alone)) == set(wanted["train"])
    assert {len(row) for row in as_text} == {255} and "{% generation %}" in refusal


def ids_of(output, split):
    """Each source's ids in a split, end to end, in the order of the sources' names."""
    folders = sorted(documents_by_folder(output).items())
    return [list(itertools.chain(*documents)) for folder, documents in folders if folder.startswith(split)]


def test_the_manuals_commands_make_nanogpts_files(mixed, tmp_path):
    output = mixed("gpt2")
    beam_tok.export(output.path, format="megatron", to=tmp_path / "to")
    (commands,) = snippets("nanoGPT", tmp_path)
    subprocess.run(["bash", "-ec", commands.replace("python ", f"{sys.executable} ")], cwd=tmp_path, check=True)
    for split, name in (("train", "train.bin"), ("validation", "val.bin")):
        found = np.memmap(tmp_path / "data/corpus" / name, np.uint16, "r")
        assert found.tolist() == list(itertools.chain(*ids_of(output, split)))
    assert pickle.loads((tmp_path / "data/corpus/meta.pkl").read_bytes())["vocab_size"] == 50257


@pytest.mark.parametrize(("tokenizer", "width"), [("gpt2", 2), ("xlmr", 4)])
def test_nanotrons_reader_gets_the_ids_and_the_documents_ends(mixed, tmp_path, tokenizer, width):
    output = mixed(tokenizer)
    beam_tok.export(output.path, format="megatron", to=tmp_path / "to", part_size="1GB")
    subprocess.run(["bash", "-ec", snippets("nanotron", tmp_path)[0]], cwd=tmp_path, check=True)
    eos = output.manifest["tokenizer"]["eos_id"]
    # Megatron's environment has the torch that this reader needs.
    found = consume("megatron-core", NANOTRON, tmp_path / "nanoset", width, eos, beside=packages_of("datatrove"))
    expected = [ids[start : start + 32] for ids in ids_of(output, "train") for start in range(0, len(ids) - 31, 32)]
    assert [ids for ids, _ in found] == expected
    assert all([id == eos for id in ids[:-1]] == [n == 0 for n in positions[1:]] for ids, positions in found)


def test_maxtext_reads_each_token_once(mixed, tmp_path):
    output = mixed("gpt2")
    beam_tok.export(output.path, format="megatron", to=tmp_path / "to")
    config = yaml.safe_load(snippets("MaxText", tmp_path)[0])
    weighted = span_with(",0.7;", tmp_path)
    given = [config["mmap_eod_id"], config["grain_train_files"], config["grain_eval_files"], weighted]
    *splits, blended = consume("grain", MAXTEXT, *given, beside=packages_of("--no-deps", "maxtext"))
    for split, samples in zip(("train", "validation"), splits, strict=True):
        held = Counter(itertools.chain(*ids_of(output, split)))
        found = Counter(id for sample in samples for id in sample[:-1])  # a sample's last id starts the next one
        assert found <= held and held.total() - found.total() <= 32
    assert list(map(len, blended)) == [33] * 50


def test_an_object_store_gets_the_same_files_and_keeps_no_stale_one(mixed, tmp_path):
    """On S3 only: the GCS emulator cuts a closing carriage return off an upload, and binary files may end in one."""
    output = mixed("gpt2")
    with s3_server() as store:
        filesystem, bucket = fsspec.url_to_fs(store.url, use_listings_cache=False, **store.storage_options)
        filesystem.put(str(output.path), f"{bucket}/out", recursive=True)
        for format in ("levanter", "megatron", "npy"):
            beam_tok.export(output.path, format=format, to=tmp_path / "to", overwrite=True)
            beam_tok.export(f"{store.url}/out", format=format, to=f"{store.url}/to", overwrite=True)
            paths = filesystem.find(f"{bucket}/to")
            stored = {path.removeprefix(f"{bucket}/to/"): filesystem.cat_file(path) for path in paths}
            here = (tmp_path / "to").as_posix().encode()
            local = {p: c.replace(here, f"{store.url}/to".encode()) for p, c in files_in(tmp_path / "to").items()}
            for path, content in files_in(tmp_path / "to").items():  # a file that names its folder has another checksum
                if local[path] != content and path != "export.json":
                    old, new = checksum_of(content).encode(), checksum_of(local[path]).encode()
                    local["export.json"] = local["export.json"].replace(old, new)
            assert stored == local
