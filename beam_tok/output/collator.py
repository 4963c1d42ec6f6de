"""The collator, which makes a batch of an output's rows for a causal language model of transformers.

transformers keeps packed documents apart only for some models, and only in a layout that depends on the attention
implementation. In every other case it attends across them without an error. So the collator looks at the model, and
gives each piece a row of its own unless packing is known to work. torch and transformers are imported only on use.

To add a model type, list it in `PACKED_MODELS`, and run tests/slow/test_trainers.py.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from beam_tok.arrays import Ints, starts_of
from beam_tok.errors import ConfigError
from beam_tok.output.parquet import IGNORED_LABEL, LOSS_MASK

# The model types in which attention stops wherever `position_ids` start again, each with the first version of
# transformers in which that was checked. The tests check all of them with the latest version.
# Many others, such as Mamba, Jamba, Qwen3-Next and BLOOM, carry one document into the next whatever the positions say.
PACKED_MODELS = dict.fromkeys(
    """
    apertus arcee cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 gemma gemma2 gemma3 gemma3_text
    glm glm4 glm4_moe glm4_moe_lite gpt_neox granite granitemoe llama minimax_m2 ministral ministral3 mistral mistral3
    mixtral olmo olmo2 olmo3 olmoe phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 starcoder2
    """.split(),
    (5, 0),
) | dict.fromkeys("gemma4 gemma4_text gpt2 gpt_oss gptj nemotron opt stablelm".split(), (5, 27))

Layout = Literal["packed", "flat", "unpacked"]


class _Row(NamedTuple):
    """The tokens of one row of a batch, without padding."""

    input_ids: Ints
    labels: Ints
    position_ids: Ints

    def pieces(self) -> list["_Row"]:
        starts = np.flatnonzero(self.position_ids == 0)[1:]
        return list(map(_Row, *(np.split(values, starts) for values in self)))


class Collator:
    """Turns rows into a model's arguments, so that each piece has the loss that it would have alone.

    `Dataset.collator` makes one. It keeps the model's config but not its weights, so a loader's workers can pickle it.

    A batch's first dimension depends on the layout, so it is not always the number of rows. A batch that holds only the
    prompt of a split conversation has no target, and transformers then reports a loss of NaN with a gradient of zero.
    """

    def __init__(self, model: Any, is_masked: bool) -> None:
        import torch
        import transformers

        # The model may be inside a wrapper, such as PEFT's or DistributedDataParallel.
        modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
        models = [module for module in modules if isinstance(module, transformers.PreTrainedModel)]
        if not models:
            raise ConfigError(
                f"The collator needs a transformers model, and got a {type(model).__name__}. "
                "Give it what AutoModelForCausalLM.from_pretrained returns."
            )
        if models[0].config.is_encoder_decoder:
            raise ConfigError(f"{type(models[0]).__name__} has an encoder. The collator is for causal language models.")
        self._config = models[0].config.get_text_config()
        self._is_masked = is_masked
        types = (models[0].config.model_type, self._config.model_type)  # these differ in a model that also takes images
        version = tuple(map(int, transformers.__version__.split(".")[:2]))
        self._can_pack = (
            all(name in PACKED_MODELS and PACKED_MODELS[name] <= version for name in types)
            # A model's own code, from the Hub, may use one of those names.
            and any(type(each).__module__.startswith("transformers.models.") for each in models)
            # PEFT's prompt and prefix tuning put their tokens before the whole row.
            and not any(hasattr(module, "prompt_encoder") for module in modules)
        )
        context, words = getattr(self._config, "max_position_embeddings", None), models[0].get_input_embeddings()
        tables = [each.num_embeddings for each in modules if isinstance(each, torch.nn.Embedding) and each is not words]
        # Some tables of positions, such as OPT's, have two spare rows.
        self._learned_positions = context if context and {context, context + 2} & set(tables) else None

    @property
    def layout(self) -> Layout:
        """How a batch is laid out. It follows the model's attention implementation, even if that is changed later."""
        attention = self._config._attn_implementation or ""
        if self._can_pack and attention in ("eager", "sdpa", "flex_attention"):
            return "packed"
        # FlashAttention looks at `position_ids` only in a batch of one row.
        return "flat" if self._can_pack and "flash" in attention else "unpacked"

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        import torch
        import transformers

        own, layout = [self._without_padding(row) for row in rows], self.layout
        if layout == "flat":
            own = [_Row(*map(np.concatenate, zip(*own, strict=True)))]
        elif layout == "unpacked":
            own = [piece for row in own for piece in row.pieces()]
        # Packed rows keep their stored length, so that a compiled model sees one shape.
        width = max(len(row["input_ids"]) for row in rows) if layout == "packed" else max(len(row[0]) for row in own)
        ids, labels, positions = zip(*own, strict=True)
        # No token sees the padding, so any id will do, and every model has 0.
        batch = {"input_ids": _stacked(ids, width, 0), "labels": _stacked(labels, width, IGNORED_LABEL)}
        if layout == "unpacked":
            batch["attention_mask"] = _stacked([np.ones_like(each) for each in ids], width, 0)
        else:
            batch["position_ids"] = _stacked(positions, width, 0)
        # With a cache, as with an attention mask, transformers doesn't look for documents in `position_ids`.
        tensors = {name: torch.from_numpy(values) for name, values in batch.items()}
        return transformers.BatchEncoding({**tensors, "use_cache": False})

    def _without_padding(self, row: Mapping[str, Any]) -> _Row:
        positions = _positions(row)
        if self._learned_positions and (longest := int(positions.max()) + 1) > self._learned_positions:
            raise ConfigError(
                f"A row holds {longest:,} ids of one document, but the model has only {self._learned_positions:,} "
                "positions. Pack the output again: beam-tok run --input OUT --output NEW "
                f"--seq-len {self._learned_positions} --set pack.strategy=best_fit"
            )
        ids = np.asarray(row["input_ids"], np.int64)[: len(positions)]
        has_loss = positions > 0  # a piece's first id would be predicted from another document
        if "labels" in row:
            has_loss &= np.asarray(row["labels"])[: len(ids)] != IGNORED_LABEL
        if LOSS_MASK in row:
            has_loss &= np.asarray(row[LOSS_MASK], bool)[: len(ids)]
        elif self._is_masked and "labels" not in row:
            raise _lacking(row, "labels nor loss_mask, so the prompts would be learned")
        return _Row(ids, np.where(has_loss, ids, IGNORED_LABEL), positions)


def _positions(row: Mapping[str, Any]) -> Ints:
    """Return each id's position in its piece, up to where the row's padding starts."""
    if "seq_lengths" in row:
        lengths = np.asarray(row["seq_lengths"], np.int64)
        positions = np.arange(lengths.sum()) - starts_of(lengths)[:-1].repeat(lengths)
    elif "position_ids" in row:
        # A last piece of one id looks like padding. It has no loss, so nothing is lost with it.
        positions = np.asarray(row["position_ids"], np.int64)
        positions = positions[: np.flatnonzero(positions).max(initial=0) + 1]
    else:
        raise _lacking(row, "position_ids nor seq_lengths, so its documents can't be told apart")
    if len(positions) > len(row["input_ids"]):
        raise ConfigError(
            f"A row of {len(positions):,} ids was cut to {len(row['input_ids']):,}. "
            'With TRL, set dataset_kwargs={"skip_prepare_dataset": True}.'
        )
    return positions


def _lacking(row: Mapping[str, Any], what: str) -> ConfigError:
    return ConfigError(
        f"A row has neither {what} (it has {', '.join(row)}). "
        "A trainer removes columns that it doesn't know, so give it **beam_tok.trainer_inputs(OUT, model). "
        'In a loop of your own, use open_dataset(OUT, fields=["position_ids"]).'
    )


def _stacked(rows: Sequence[Ints], width: int, padding: int) -> Ints:
    stacked = np.full((len(rows), width), padding, np.int64)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
    return stacked
