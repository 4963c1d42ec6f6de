"""Exports, read by Megatron's and Levanter's own code."""

import itertools
import json
import os
import re
import subprocess

import fsspec
import pytest

import beam_tok
from beam_tok.output.ownership import checksum_of
from tests.masks import masked_documents, run_masked
from tests.services.environments import environment
from tests.services.stores import s3_server
from tests.support import ROOT, make_texts, run_job, tokenizer_folder, write_jsonl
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
            eod_mask_loss=False,
        )
        sizes = [args.train_iters, args.eval_iters, args.eval_iters]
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

LEVANTER_CHAT = """
import json, sys
import numpy as np
from haliax import Axis
from levanter.data.text.datasets import DatasetComponent, dataset_for_component
from levanter.data.text.formats import ChatLmDatasetFormat
from levanter.store.cache import TreeCache

cache = TreeCache.load(sys.argv[1], dict.fromkeys(["input_ids", "assistant_masks"], np.zeros(0, np.int32)))
component = DatasetComponent(format=ChatLmDatasetFormat())
data = dataset_for_component(component, Axis("position", 256), cache, eos_id=None, block_cross_document_attention=True)
data = data.as_sync_dataset()
examples = data.get_batch(range(len(data)))
print(json.dumps([id for each in examples for id in np.roll(each.tokens, -1)[np.array(each.loss_weight) > 0].tolist()]))
"""


def consume(package, code, *arguments):
    python = environment(package, python="3.12")
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "disabled",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    done = subprocess.run([python, "-c", code, *arguments], capture_output=True, text=True, env=env)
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


def test_the_manuals_flags_pass_megatrons_checks_and_give_samples(mixed, tmp_path):
    whole = run_job(write_jsonl(tmp_path / "whole.jsonl", make_texts(2000)), tmp_path / "whole")
    for name, output in (("with", mixed("gpt2")), ("without", whole)):
        beam_tok.export(output.path, format="megatron", to=tmp_path / name)
    manual = (ROOT / "docs/exports.md").read_text()
    both, train, held_out = re.findall(r"^\|.*`(--\S*data-args-path TO/[^`]*)`", manual, re.M)
    cases = [
        ("with", both, [32, 32, None]),
        ("with", train, [32, None, None]),
        ("without", f"{both} --eval-iters 0", [32, None, None]),
        ("without", train, [32, None, None]),
        ("without", held_out, [32, 32, None]),
        ("without", "--data-args-path TO/blend.txt", "split must be provided when blend is not None"),
    ]
    commands = [flags.replace("TO/", f"{tmp_path / name}/") for name, flags, _ in cases]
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


def test_levanters_chat_format_learns_just_the_ids_with_loss(tmp_path, monkeypatch):
    monkeypatch.setattr("beam_tok.tools.export.origin.PART_TOKENS", 300)
    talk = write_jsonl(tmp_path / "talk.jsonl", make_texts(60, words=(3, 40)))
    output = run_masked(talk, tmp_path / "out", block_size="3kB")
    beam_tok.export(output.path, format="levanter", to=tmp_path / "to")
    learned = [id for own, mask in masked_documents(output) for id, loss in zip(own.ids, mask, strict=True) if loss]
    assert consume("marin-levanter", LEVANTER_CHAT, tmp_path / "to/train") == learned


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
