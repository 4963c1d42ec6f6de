"""The reference for the checks beside this file: each piece is read with pyarrow and given to a model alone."""

import json

import pyarrow.parquet as pq
import torch
import transformers

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.2}  # large weights make any attention to another document show


def tiny_llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=600, **SIZES))


def stored_rows(output, split="train"):
    shards = json.loads((output / "manifest.json").read_text())["shards"]
    return [row for s in shards if s["split"] == split for row in pq.read_table(output / s["path"]).to_pylist()]


def losses_alone(model, rows):
    """The loss of each id that is to be learned, in order."""
    losses = []
    for row in rows:
        lengths = row["seq_lengths"]
        ids, mask = torch.tensor(row["input_ids"]), torch.tensor(row.get("loss_mask", [True] * sum(lengths)))
        for piece, learned in zip(*(each[: sum(lengths)].split(lengths) for each in (ids, mask)), strict=True):
            logits = model(input_ids=piece[None], use_cache=False).logits[0, :-1]
            losses.append(torch.nn.functional.cross_entropy(logits, piece[1:], reduction="none")[learned[1:]])
    return torch.cat(losses)


def raises(error, message, function):
    try:
        function()
    except error as raised:
        assert message in str(raised), raised
    else:
        raise AssertionError(f"nothing raised {message!r}")
