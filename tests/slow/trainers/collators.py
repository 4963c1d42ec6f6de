"""python collators.py OUT..., the first of which is masked and padded

Each token's loss in a collated batch must be its loss in its document alone.
"""

import copy
import pickle
import sys
from pathlib import Path

import torch
import transformers
from alone import SIZES, losses_alone, raises, stored_rows, tiny_llama
from transformers import modeling_flash_attention_utils
from transformers.integrations import flash_attention

import beam_tok
from beam_tok.output.collator import PACKED_MODELS

# The last is the only one to fail with FlashAttention alone.
CANNOT_BE_PACKED = ["bloom", "mamba", "qwen3_next", "gpt_bigcode"]
RANDOM_IN_TRAINING = ["gpt2", "gpt_bigcode", "opt", "phimoe", "seed_oss"]
FLASH = "flash_attention_2"
SMALL = SIZES | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "num_hidden_layers": 4}
SMALL |= {"max_position_embeddings": 16, "sliding_window": 6, "num_key_value_heads": 2, "head_dim": 16, "rotary_dim": 8}
SMALL |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "ffn_dim": 32, "word_embed_proj_dim": 32}
SMALL |= {"num_local_experts": 4, "num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
SMALL |= {"n_group": 1, "topk_group": 1, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 16, "v_head_dim": 8}
SMALL |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
SMALL |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "qk_nope_head_dim": 8}


def flash_attn_func(q, k, v, causal=False, softmax_scale=None, window_size=None, softcap=None):
    """Plain attention with the kernel's arguments. Tensors are [batch, token, head, channel]."""
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhc,bkhc->bhqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    behind = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = (behind < 0) & causal | (behind > (window_size or [len(behind)])[0])
    return torch.einsum("bhqk,bkhc->bqhc", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    causal,
    softmax_scale,
    window_size=None,
    softcap=None,
):
    lengths = cu_seqlens_q.diff().tolist()
    assert cu_seqlens_q.equal(cu_seqlens_k) and max_seqlen_q == max_seqlen_k == max(lengths)
    sequences = zip(*(each[None].split(lengths, 1) for each in (q, k, v)), strict=True)
    return torch.cat([flash_attn_func(*each, causal, softmax_scale, window_size)[0] for each in sequences])


def replace_flash_kernels():
    """The kernels need a GPU and 16-bit numbers. All of transformers' code around them runs as it is."""
    utils = modeling_flash_attention_utils
    kernels = (flash_attn_func, flash_attn_varlen_func, None, utils._pad_input, utils._unpad_input)
    utils._lazy_imports = lambda *given, **named: kernels
    flash_attention.get_target_dtype = lambda *given: None


def tiny(model_type):
    default = transformers.AutoConfig.for_model(model_type)
    text = default.get_text_config()
    sizes = {name: size for name, size in SMALL.items() if name in vars(text) or name in text.attribute_map}
    if text is default:
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    parts = {"text_config": sizes | {"model_type": text.model_type}, "vision_config": SIZES | {"head_dim": 16}}
    return transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(model_type, **parts))


def is_as_alone(model, batch, rows):
    logits, labels = model(**batch).logits[:, :-1], batch["labels"][:, 1:]
    losses = torch.nn.functional.cross_entropy(logits[labels != -100], labels[labels != -100], reduction="none")
    return torch.allclose(losses, losses_alone(model, rows), atol=2e-4)


def check_models(dataset):
    # The rows are longer than the models' 16 positions, but no piece is.
    rows = [
        {"input_ids": torch.randint(3, 64, (width,)).tolist(), "seq_lengths": lengths, "loss_mask": [True] * width}
        for width, lengths in [(24, [7, 1, 9, 4]), (17, [12, 5])]
    ]
    for model_type in [*sorted(PACKED_MODELS), *CANNOT_BE_PACKED]:
        model, forced_is_right = tiny(model_type), []
        model.train(model_type not in RANDOM_IN_TRAINING)
        collator = dataset.collator(model)
        supported = {"eager": True, "sdpa": model._supports_sdpa, FLASH: model._supports_flash_attn}
        for attention in filter(supported.get, supported):
            model.config._attn_implementation = attention
            expected = "unpacked" if model_type in CANNOT_BE_PACKED else "flat" if attention == FLASH else "packed"
            assert collator.layout == expected, (model_type, attention)
            assert is_as_alone(model, collator(rows), rows), (model_type, attention)
            if model_type in CANNOT_BE_PACKED:
                forced = copy.copy(collator)
                forced._can_pack = True
                forced_is_right.append(is_as_alone(model, forced(rows), rows))
        assert model_type in PACKED_MODELS or not all(forced_is_right), model_type


def check_outputs(outputs):
    """Rows may come from `open_dataset` with either field, or straight from the shards."""
    model = tiny_llama().eval()
    for output in outputs:
        stored = stored_rows(output)
        for field in ("position_ids", "seq_lengths"):
            dataset = beam_tok.open_dataset(output, fields=field)
            for attention, numbers in [("sdpa", [-1]), ("eager", [0, 1, -1]), (FLASH, [0, 1, -1])]:
                model.config._attn_implementation = attention
                collator, rows = pickle.loads(pickle.dumps(dataset.collator(model))), [stored[n] for n in numbers]
                assert is_as_alone(model, collator([dataset[n] for n in numbers]), rows), (output, field, attention)
                assert collator(rows)["labels"].equal(collator([dataset[n] for n in numbers])["labels"])


def check_refusals(output):
    dataset, (row, *_) = beam_tok.open_dataset(output), stored_rows(output)
    collator = dataset.collator(tiny_llama())
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1))
    refusals = {
        "neither position_ids nor seq_lengths": lambda: collator([dataset[0]]),
        "prompts would be learned": lambda: collator([{name: row[name] for name in ("input_ids", "seq_lengths")}]),
        "was cut to 9": lambda: collator([row | {"input_ids": row["input_ids"][:9]}]),
        "without shift": lambda: beam_tok.open_dataset(output, shift=True).collator(tiny_llama()),
        "got a str": lambda: dataset.collator("openai-community/gpt2"),
        "has an encoder": lambda: dataset.collator(t5),
        "has only 16 positions": lambda: dataset.collator(tiny("gpt2"))([row]),
        "--seq-len 16": lambda: dataset.collator(tiny("opt"))([row]),
    }
    for message, function in refusals.items():
        raises(beam_tok.ConfigError, message, function)


def check_wrappers(dataset):
    class OwnCode(transformers.PreTrainedModel):
        _supports_sdpa = True

        def get_input_embeddings(self):
            return None

    assert dataset.collator(torch.nn.DataParallel(tiny_llama())).layout == "packed"
    assert dataset.collator(OwnCode(tiny_llama().config)).layout == "unpacked"


def check_a_batch_without_targets(dataset):
    model = tiny_llama()
    loss = model(**dataset.collator(model)([{"input_ids": [5, 6], "seq_lengths": [2], "labels": [-100, -100]}])).loss
    loss.backward()
    assert loss.isnan() and not any(weights.grad.any() for weights in model.parameters())


outputs = list(map(Path, sys.argv[1:]))
masked = beam_tok.open_dataset(outputs[0])
torch.manual_seed(0)
replace_flash_kernels()
with torch.no_grad():
    check_outputs(outputs)
    check_models(masked)
check_refusals(outputs[0])
check_wrappers(masked)
check_a_batch_without_targets(masked)
print("checked")
