"""python snippets.py PAGE FOLDER OUT..., the first of which is masked and has a validation split

Runs the programs of the page and of the outputs' cards as they are printed, in FOLDER. The model that they name is a
tiny one there. The loss of each program's epoch must be that of all documents alone.
"""

import contextlib
import math
import os
import re
import sys
from pathlib import Path

import datasets
import torch
import transformers
import trl
from alone import losses_alone, raises, stored_rows, tiny_llama
from torch.optim.optimizer import register_optimizer_step_pre_hook

import beam_tok

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_CPU = {"output_dir": "checkpoints", "use_cpu": True, "bf16": False, "save_strategy": "no"}
READY = {"dataset_kwargs": {"skip_prepare_dataset": True}}


def programs_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@contextlib.contextmanager
def noting_losses():
    """Note each batch's summed loss and number of targets, by split. The weights are kept from changing."""
    noted = {"train": [], "validation": []}

    def note(module, given, named, result):
        if isinstance(module, transformers.LlamaForCausalLM):
            targets = int((named["labels"][:, 1:] != -100).sum())
            divisor = named.get("num_items_in_batch", targets)
            total = -result.log_probs.sum() if "log_probs" in result else result.loss * divisor
            noted["train" if module.training else "validation"].append((total.item() if targets else 0, targets))

    forward = torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True)
    with forward, register_optimizer_step_pre_hook(lambda optimizer, *given: optimizer.zero_grad()):
        yield noted


def check_program(code, output):
    Path("checkpoint.pt").unlink(missing_ok=True)
    with noting_losses() as noted:
        exec(code, names := {"__name__": "__main__"})
    for split in ["train", *["validation"] * ("evaluate" in code)]:
        with torch.no_grad():
            model = tiny_llama() if MODEL in code or "from_pretrained" in code else names["model"]
            expected = losses_alone(model, stored_rows(output, split))
        total, targets = map(sum, zip(*noted[split], strict=True))
        assert targets == len(expected) and math.isclose(total, expected.sum(), rel_tol=1e-5), (code, output, split)


def check_page(page, outputs):
    training = [code for code in programs_in(page) if MODEL in code]
    assert len(training) == 3
    Path("out").mkdir()
    for output in outputs:
        Path("out/corpus").unlink(missing_ok=True)
        Path("out/corpus").symlink_to(output)
        for code in training:
            check_program(code, output)
    with noting_losses() as noted:
        exec(training[-1], {})  # it resumes from the checkpoint of its last step
    assert not noted["train"]


def check_cards(outputs):
    seen = set()
    for output in outputs:
        for code in set(programs_in(output / "README.md")) - seen:
            seen.add(code)
            sys.argv = ["train.py", str(output), *[MODEL] * ("from_pretrained" in code)]
            check_program(code, output)
    assert all(any(word in code for code in seen) for word in ("SFTTrainer", "LlamaConfig", "evaluate"))


def check_one_step(output):
    """One step over all rows, accumulated from uneven batches, follows the gradient of the documents' mean loss."""
    rows, reference = stored_rows(output), tiny_llama()
    losses_alone(reference, rows).mean().backward()
    step = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": len(rows), "num_train_epochs": 1}
    step |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, **ON_CPU}
    stored = datasets.load_dataset(str(output), split="train")

    def from_shards(model):
        return beam_tok.trainer_inputs(output, model) | {"train_dataset": stored}

    for trainer, arguments, inputs in [
        (transformers.Trainer, transformers.TrainingArguments(**step, use_cache=True), None),
        (transformers.Trainer, transformers.TrainingArguments(**step, remove_unused_columns=False), from_shards),
        (trl.SFTTrainer, trl.SFTConfig(**step, **READY, max_length=8, dataloader_num_workers=2), None),
        (trl.SFTTrainer, trl.SFTConfig(**step, **READY), from_shards),
    ]:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        trainer(model, arguments, **inputs(model) if inputs else beam_tok.trainer_inputs(output, model)).train()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert torch.allclose(ours, theirs - theirs.grad, atol=1e-5), (trainer, inputs)


def check_mistakes(output):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    inputs = beam_tok.trainer_inputs(output, model)

    def sft(**settings):
        return lambda: trl.SFTTrainer(model, trl.SFTConfig(**ON_CPU, **settings), **inputs)

    for rows in (beam_tok.open_dataset(output), datasets.load_dataset(str(output), split="train")):
        given = inputs | {"train_dataset": rows}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**ON_CPU), **given)
        raises(beam_tok.ConfigError, "trainer_inputs", trainer.train)
    raises(ValueError, "skip_prepare_dataset", sft())
    raises(ValueError, "custom data collator", sft(**READY, packing=True))
    raises(ValueError, "custom data collator", sft(**READY, padding_free=True))
    raises(ValueError, "not conversational", sft(**READY, assistant_only_loss=True))


page, folder, *outputs = map(Path, sys.argv[1:])
os.chdir(folder)
datasets.config.HF_DATASETS_CACHE = folder / "cache"
tiny_llama().save_pretrained(MODEL)
transformers.AutoTokenizer.from_pretrained(outputs[0] / "tokenizer").save_pretrained(MODEL)
check_page(page, outputs[:3])
check_cards(outputs)
check_one_step(outputs[0])
check_mistakes(outputs[0])
print("checked")
