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
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **sizes))


def train(output: str, steps: int, batch_size: int, workers: int, checkpoint: Path | None) -> None:
    dataset = beam_tok.open_dataset(output, fields=["position_ids"])
    stream = dataset.stream(seed=0, epochs=100)
    model = tiny_model(dataset.manifest.tokenizer.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "stream": stream}
    if checkpoint and checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    loader = DataLoader(stream, batch_size=batch_size, num_workers=workers, collate_fn=dataset.collator(model))
    for batch in itertools.islice(loader, steps):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}", flush=True)

    if checkpoint:
        rows = min(steps * batch_size, len(stream))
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
