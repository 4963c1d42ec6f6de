"""The dataset card. Its header tells `datasets.load_dataset` which files make each split."""

import glob
import json
import re
from collections.abc import Collection

import yaml

from beam_tok.block import NOT_IN_MIX
from beam_tok.output.folder import DOCUMENTS
from beam_tok.output.manifest import Manifest, SourceTotals, SplitTotals, TokenizerInfo

_ROWS = """\
| Column | Holds |
|---|---|
| `input_ids` | token ids, padding last |
| `seq_lengths` | the length of each document piece in the row; the rest of the row is padding |
| `doc_ids`, `sources` | each piece's document and source |
| `doc_indices` | each piece's document, numbered within the shard |
| `doc_offsets` | where in its document each piece starts, in tokens |"""
_MASK_ROWS = """\
| `loss_mask` | for each id, whether it counts in the loss; false on padding |
| `labels` | the ids, with -100 wherever there is no loss; not shifted |"""
_NEW_MODEL = """\
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

(output,) = sys.argv[1:]
sizes = dict(hidden_size=128, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(LlamaConfig(vocab_size={vocab_size}, **sizes))
arguments = TrainingArguments("checkpoints", per_device_train_batch_size=2, num_train_epochs=1)
trainer = Trainer(model, arguments, **beam_tok.trainer_inputs(output, model))"""
_TRAINER = """\
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

output, name = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name)
arguments = TrainingArguments("checkpoints", per_device_train_batch_size=2, num_train_epochs=1)
trainer = Trainer(model, arguments, **beam_tok.trainer_inputs(output, model))"""
_TRL = """\
import torch
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

output, name = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name)
arguments = SFTConfig(
    "checkpoints",
    per_device_train_batch_size=2,
    num_train_epochs=1,
    bf16=torch.cuda.is_available(),
    dataset_kwargs={"skip_prepare_dataset": True},
)
trainer = SFTTrainer(model, arguments, **beam_tok.trainer_inputs(output, model))"""
# Each phrase that released versions worded differently, with their wording.
_EARLIER_WORDS = {
    "counts and checksums.": "counts and digests.",
    "one document per row": "one document a row",
    "tokens per row, short rows padded": "ids a row, tail pad",
    "tokens per row, short rows not padded": "ids a row, tail keep",
    "tokens per row, short rows dropped": "ids a row, tail drop",
    "piece in the row; the rest of the row is padding": "piece; what they leave over is padding",
    "whether it counts in the loss": "whether it is to be learned",
    "The dropped documents include": "Of the dropped documents, the mix had no room for",
    " that passed every step, but that the mix did not need.": ", which broke no rule.",
    "these duplicates. The largest cluster": "these copies. The largest group",
    "| Duplicates in | Original kept in |": "| Copies in | Kept in |",
}
_PATTERN = re.compile(rb"^(    path: )(\w+)/\*\.parquet(?=\r?$)", re.MULTILINE)
_UNTIL = b"/*.parquet once the append is finished"
_LISTED = re.compile(rb"^(    path: )\[.*\]  # (\w+)" + re.escape(_UNTIL), re.MULTILINE)


def _plain(text: object) -> str:
    """Escape a user's text, so that it isn't read as Markdown or HTML."""
    return re.sub(r"[^\w ./,-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", str(text))


def _table(header: list[str], rows: list[list[object]]) -> str:
    cells = [[f"{cell:,}" if isinstance(cell, int) else _plain(cell) for cell in row] for row in rows]
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *cells))


def _header(manifest: Manifest) -> str:
    configs = []
    if manifest.shards:
        files = [{"split": split, "path": f"{split}/*.parquet"} for split in manifest.splits]
        configs.append({"config_name": "default", "data_files": files})
    if any(stored.path.startswith(f"{DOCUMENTS}/") for stored in manifest.files):
        files = [{"split": "train", "path": f"{DOCUMENTS}/*.parquet"}]
        configs.append({"config_name": "documents" if configs else "default", "data_files": files})
    return f"---\n{yaml.safe_dump({'tags': ['beam-tok'], 'configs': configs}, sort_keys=False)}---"


def _roles(info: TokenizerInfo) -> str:
    """Describe BOS, EOS and pad.

    An output of the first release gets that release's wording. It recorded no digest of its card, so the card is known
    as ours only if it can be made again byte for byte.
    """
    return _plain(info.roles) if info.counts_losses else f"BOS {info.bos_id}, EOS {info.eos_id}, pad {info.pad_id}"


def _losses(manifest: Manifest) -> str:
    totals = manifest.totals
    return f" Its unknown rate is {totals.unknown_rate or 0:.2%}: {totals.losses}." if totals.losses else ""


def _with_loss(part: SourceTotals | SplitTotals) -> list[int]:
    return [] if part.tokens_with_loss is None else [part.tokens_with_loss]


def dataset_card(manifest: Manifest) -> str:
    """Return the text of the output's README.md."""
    tokens = ["Tokens", "With loss"] if manifest.has_loss_mask else ["Tokens"]
    sources: list[list[object]] = [
        [
            name,
            source.documents_read,
            sum(source.dropped.values()),
            source.documents_written,
            source.tokens,
            *_with_loss(source),
        ]
        for name, source in manifest.sources.items()
    ]
    parts = [
        _header(manifest),
        "# Tokenized corpus" if manifest.tokenizer else "# Normalized documents",
        f"Made by beam-tok {manifest.beam_tok_version}. `manifest.json` holds the settings, counts and checksums.",
        _table(["Source", "Documents read", "Dropped", "Written", *tokens], sources),
    ]
    if tokenizer := manifest.tokenizer:
        splits: list[list[object]] = [
            [name, split.documents_written, split.sequences, split.tokens, *_with_loss(split), split.padding]
            for name, split in manifest.splits.items()
        ]
        parts += [
            _table(["Split", "Documents", "Rows", *tokens, "Padding"], splits),
            f"The tokenizer is {_plain(tokenizer.name)}, copied to `tokenizer/`: {tokenizer.vocab_size:,} ids, "
            f"{_roles(tokenizer)}.{_losses(manifest)}",
            f"Packing: {_plain(manifest.pack)}.",
            f"{_ROWS}\n{_MASK_ROWS}" if manifest.has_loss_mask else _ROWS,
        ]
    return "\n\n".join(parts) + "\n" + training_notes(manifest) + curation_notes(manifest)


def training_notes(manifest: Manifest) -> str:
    """Return the part of the card with a program that trains on this output. It holds none of the user's text."""
    if not manifest.tokenizer or not any(shard.split == "train" for shard in manifest.shards):
        return ""
    usage = "`python train.py THIS_FOLDER MODEL`, where MODEL is a causal language model with this tokenizer"
    code = _TRL if manifest.has_loss_mask else _TRAINER
    if manifest.tokenizer.training:  # no published model has a tokenizer that this run trained
        usage, code = "`python train.py THIS_FOLDER`", _NEW_MODEL.format(vocab_size=manifest.tokenizer.vocab_size)
    evaluation = "print(trainer.evaluate())\n" if any(s.split == "validation" for s in manifest.shards) else ""
    unlearned = "prompts or padding" if manifest.has_loss_mask else "padding"
    return (
        f"\nThis program trains with no loss on {unlearned}, and no attention across documents. Run it as {usage}.\n"
        f"\n```python\nimport sys\n\nimport beam_tok\n{code}\ntrainer.train()\n{evaluation}```\n"
    )


def curation_notes(manifest: Manifest) -> str:
    """Return the end of the card, which says what the mix and dedup left out."""
    parts = []
    if left_out := manifest.totals.dropped.get(NOT_IN_MIX):
        parts.append(
            f"The dropped documents include {left_out:,} that passed every step, but that the mix did not need."
        )
    if (copies := manifest.copies) and copies.by_source:
        rows: list[list[object]] = [[name, *pair] for name, own in copies.by_source.items() for pair in own.items()]
        parts += [
            f"Dedup dropped these duplicates. The largest cluster had {copies.largest_group:,} documents.",
            _table(["Duplicates in", "Original kept in", "Dropped"], rows),
        ]
    if manifest.against:
        compared: list[list[object]] = [[name, own.documents_compared] for name, own in manifest.against.items()]
        parts.append("Dedup also compared with sources that are not in this output.")
        parts.append(_table(["Source", "Documents"], compared))
    return "".join(f"\n{part}\n" for part in parts)


def in_earlier_words(card: str) -> str:
    """Return a card as released versions worded it. Where no checksum was recorded, that shows it to be unedited."""
    for phrase, earlier in _EARLIER_WORDS.items():
        card = card.replace(phrase, earlier)
    return card


def with_files_listed(card: bytes, paths: Collection[str]) -> bytes:
    """Replace each pattern in the card's header with a list of those `paths` that it matches.

    During an append, this keeps `datasets.load_dataset` from reading the new shards before they are all there.
    """

    def listing(line: re.Match[bytes]) -> bytes:
        own = sorted(glob.escape(path) for path in paths if path.startswith(f"{line[2].decode()}/"))
        return b"%s%s  # %s%s" % (line[1], json.dumps(own).encode(), line[2], _UNTIL) if own else line[0]

    return _PATTERN.sub(listing, card)


def with_patterns(card: bytes) -> bytes:
    """Undo `with_files_listed`. The rest of the card stays as it is, with any edits."""
    return _LISTED.sub(rb"\1\2/*.parquet", card)
