"""Train a tiny language model on an output, and resume from its checkpoint. Needs torch and transformers.

python pipelines/train_tiny_model.py OUT --steps 50 --checkpoint tiny.pt
"""

import argparse
import itertools
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import beam_tok


def tiny_model(vocab_size: int) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Without a cache or a mask, transformers keeps attention within each run of position_ids: within a document.
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, use_cache=False, **sizes))


def train(output: str, steps: int, batch_size: int, workers: int, checkpoint: Path | None) -> None:
    dataset = beam_tok.open_dataset(output, fields=["labels", "position_ids"])
    pack = dataset.manifest.config["pack"]
    if pack["strategy"] == "none" or pack["tail"] == "keep":
        sys.exit(f"{output} has rows of unequal length, which this example can't stack. Pack it with tail: pad.")
    stream = dataset.stream(seed=0, epochs=100)
    model = tiny_model(dataset.manifest.tokenizer.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "stream": stream}
    if checkpoint and checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    rows = 0
    for batch in itertools.islice(DataLoader(stream, batch_size=batch_size, num_workers=workers), steps):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rows += len(batch["input_ids"])
        print(f"loss {loss.item():.4f}", flush=True)

    if checkpoint:
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "stream": stream.state_after(rows)}
        torch.save(states, checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="a folder or URL that beam-tok run wrote")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2, help="of the DataLoader")
    parser.add_argument("--checkpoint", type=Path, help="read if it exists, and written at the end")
    options = parser.parse_args()
    if min(options.steps, options.batch_size) < 1 or options.workers < 0:
        parser.error("--steps and --batch-size must be 1 or more, and --workers 0 or more")
    try:
        train(**vars(options))
    except beam_tok.BeamTokError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
