"""The usual loop for scoring with transformers, and the model for it.

python scoring_peer.py make TOKENIZER MODEL    saves a BERT-base with random weights, and prints the device's name
python scoring_peer.py loop MODEL SOURCE OUT   scores batches of 512, padded to the longest and tokenized in the loop
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig

BATCH = 512


def make(tokenizer: str, folder: str) -> None:
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(BertConfig(num_labels=1)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu")


def loop(folder: str, source: str, out: str) -> None:
    # Most CPUs only emulate bfloat16, which would make the loop many times slower there.
    device, precision = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=precision).to(device)
    scores, lengths = [], []
    with open(source, encoding="utf-8") as lines, torch.no_grad():
        while texts := [json.loads(line)["text"] for line in itertools.islice(lines, BATCH)]:
            inputs = tokenizer(texts, return_tensors="pt", padding="longest", truncation=True)
            lengths += inputs["attention_mask"].sum(1).tolist()
            scores += model(**inputs.to(device)).logits[:, 0].float().tolist()
    Path(out).mkdir(parents=True)
    np.save(Path(out, "scores.npy"), scores)
    np.save(Path(out, "lengths.npy"), lengths)


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(*sys.argv[2:])
    else:
        loop(*sys.argv[2:])
