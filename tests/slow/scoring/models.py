"""Tiny classifiers with random weights, and the plain call that scores are held against."""

import shutil

import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import tokenizer_folder

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # on models this small, more threads only wait for each other

# Large weights make a score change with any token.
_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
_KINDS = {
    "bert": ("bert", {"vocab_size": 30522, "intermediate_size": 32, "max_position_embeddings": 64}),
    "gpt2": ("gpt2", {"vocab_size": 50257, "n_positions": 64}),
    "llama": ("smollm2", {"vocab_size": 49152, "intermediate_size": 32, "max_position_embeddings": 64}),
    "roberta": ("gpt2", {"vocab_size": 50257, "intermediate_size": 32, "max_position_embeddings": 66}),
    "t5": ("t5", {"vocab_size": 32128, "d_ff": 32, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}),
}


def tiny(folder, kind="bert", *, seed=0, bias=None, tokenizer=None, **settings):
    """Save a model and return its folder. `tokenizer` holds settings for that."""
    name, sizes = _KINDS[kind]
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_config(
        AutoConfig.for_model(kind, **{**_SIZES, **sizes, "num_labels": 1, **settings})
    )
    if bias is not None:
        model.classifier.bias.data[:] = torch.as_tensor(bias)
    model.save_pretrained(folder)
    if tokenizer or kind == "roberta":
        AutoTokenizer.from_pretrained(tokenizer_folder(name), **(tokenizer or {})).save_pretrained(folder)
    else:
        for file in tokenizer_folder(name).glob("tokenizer*.json"):
            shutil.copy(file, folder)
    return folder


def plain_logits(folder, texts, max_length=64):
    """One call for each text. A text without tokens gives None."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    inputs = [tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt") for text in texts]
    with torch.no_grad():
        return [model(**each).logits[0] if each["input_ids"].numel() else None for each in inputs]
