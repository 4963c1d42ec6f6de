"""python collators.py FOLDER, which holds the outputs padded, ragged and whole"""

import math
import sys
from pathlib import Path

import datasets
import torch
import transformers
import trl
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TrlCollator

import beam_tok

root = Path(sys.argv[1])
datasets.config.HF_DATASETS_CACHE = root / "cache"
tokenizer = transformers.AutoTokenizer.from_pretrained(root / "padded" / "tokenizer", pad_token="<|endoftext|>")
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), use_cache=False, **sizes))


def rows(output, *fields):
    return list(beam_tok.open_dataset(root / output, fields=fields))


def joined(output, field):
    return [value for row in rows(output, field) for value in row[field].tolist()]


# Padded rows stack as they are, and keep the loss on EOS though it is also the pad.
batch = transformers.default_data_collator(rows("padded", "labels", "attention_mask"))
assert batch["labels"].flatten().tolist() == joined("padded", "labels")
assert (batch["labels"][batch["attention_mask"] == 0] == -100).all() and (batch["attention_mask"] == 0).any()
assert (batch["labels"] == tokenizer.eos_token_id).any()

# This collator finds padding by value, as the docs warn.
batch = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows("padded", "labels"))
assert not (batch["labels"] == tokenizer.eos_token_id).any()

# Collators that work out positions and labels themselves come to ours.
for output, batch in {
    "whole": transformers.DataCollatorWithFlattening()(rows("whole")),
    "ragged": TrlCollator(tokenizer.pad_token_id, padding_free=True)(rows("ragged", "seq_lengths")),
}.items():
    for field in ("input_ids", "position_ids", "labels"):
        assert batch[field].flatten().tolist() == joined(output, field), (output, field)

# With our positions and no mask, a document doesn't see the one before it.
row = next(row for row in rows("padded", "position_ids", "segment_ids") if row["segment_ids"].max() > 1)
ids, positions = (torch.from_numpy(row[name])[None] for name in ("input_ids", "position_ids"))
second = row["segment_ids"] == 2
assert torch.allclose(model(ids, position_ids=positions).logits[:, second], model(ids[:, second]).logits, atol=1e-5)

options = {
    "output_dir": root / "model",
    "max_steps": 2,
    "per_device_train_batch_size": 2,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
}
dataset = beam_tok.open_dataset(root / "padded", fields=["labels", "position_ids"])
trainer = transformers.Trainer(model, transformers.TrainingArguments(**options), train_dataset=dataset)
assert math.isfinite(trainer.train().training_loss)

stored = datasets.load_dataset(str(root / "ragged"), split="train")
config = trl.SFTConfig(**options, dataset_kwargs={"skip_prepare_dataset": True})
trainer = trl.SFTTrainer(model, config, train_dataset=stored, processing_class=tokenizer)
assert "position_ids" in next(iter(trainer.get_train_dataloader()))
assert math.isfinite(trainer.train().training_loss)
print("checked")
