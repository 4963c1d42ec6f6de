"""python trained_tokenizer.py CORPUS.jsonl OUT..."""

import json
import sys
from pathlib import Path

from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer

import beam_tok

HARD = [
    "def f(x):\n    if x:\n\t\treturn  x\n\n\n",
    "  two spaces first, and last  ",
    "\nline\r\nends\n",
    "unseen: 🦜 ᚠᚢᚦ ﬁ e\u0301 \x00\x7f",
    "a byte's name, <0x41> , isn't a byte .",
    " ",
    "",
]
corpus, *outputs = map(Path, sys.argv[1:])
texts = [json.loads(line)["text"] for line in corpus.read_text(encoding="utf-8").splitlines()]

for output in outputs:
    tokenizer = AutoTokenizer.from_pretrained(output / "tokenizer")
    reference = SentencePieceProcessor(model_file=str(output / "tokenizer" / "tokenizer.model"))
    dataset = beam_tok.open_dataset(output)
    info = dataset.manifest.tokenizer
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.pad_token_id) == (
        info.vocab_size,
        info.eos_id,
        info.pad_id,
    )
    for text in HARD + texts:
        ids = tokenizer(text)["input_ids"]
        assert tokenizer.decode(ids) == text, (output.name, text)
        assert ids == reference.encode(text), (output.name, text)
    spelled = "<s>struck out</s> <unk><pad>"
    assert tokenizer(spelled, split_special_tokens=True)["input_ids"] == reference.encode(spelled)
    decoded = [tokenizer.decode(document["input_ids"], skip_special_tokens=True) for document in dataset.documents()]
    assert decoded == texts
print("checked")
