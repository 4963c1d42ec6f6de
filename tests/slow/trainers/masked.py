"""python masked.py FOLDER, which holds the outputs padded and ragged, of answers such as "said 7." """

import re
import sys
from pathlib import Path

import datasets
import transformers
import trl

import beam_tok

root = Path(sys.argv[1])
datasets.config.HF_DATASETS_CACHE = root / "cache"
tokenizer = transformers.AutoTokenizer.from_pretrained(root / "padded" / "tokenizer")
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
options = {"output_dir": root / "model", "max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True}
options |= {"bf16": False, "report_to": "none", "save_strategy": "no"}


def learned_by(make_trainer):
    """The text of the ids whose prediction sends a gradient into the model, in each step."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), use_cache=False, **sizes))
    inputs, learned = [], []

    def note_gradient(gradient):
        learned.append(tokenizer.decode(inputs[-1][:, 1:][gradient.abs().sum(-1)[:, :-1] > 0]))

    def watch(module, given, hidden):
        hidden.register_hook(note_gradient)

    model.model.embed_tokens.register_forward_pre_hook(lambda module, given: inputs.append(given[0]))
    model.model.norm.register_forward_hook(watch)
    make_trainer(model).train()
    assert len(learned) == options["max_steps"]
    return "".join(learned)


def sft(dataset):
    config = trl.SFTConfig(**options, gradient_checkpointing=False, dataset_kwargs={"skip_prepare_dataset": True})
    return lambda model: trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)


answers = re.compile(r"(said \d+\.<\|im_end\|>)+")
rows = beam_tok.open_dataset(root / "padded", fields=["labels", "position_ids"])
arguments = transformers.TrainingArguments(**options)
learned = learned_by(lambda model: transformers.Trainer(model, arguments, train_dataset=rows))
assert answers.fullmatch(learned), learned

stored = datasets.load_dataset(str(root / "ragged"), split="train")
learned = learned_by(sft(stored))
assert answers.fullmatch(learned), learned
print("checked")
