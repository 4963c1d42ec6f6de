"""`DeviceStep`, the base class of document steps that run a neural model, on a CPU or on GPUs."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pyarrow as pa
from pydantic import Field

from beam_tok.config.declarations import Affects
from beam_tok.config.values import AnyCase, Text
from beam_tok.cores import usable_cores
from beam_tok.curation.columns import texts_of
from beam_tok.curation.step import Judge, Launch, Outcome, Step

TRIAL_DOCUMENTS = 100  # `plan` and `preview` give such a step this many documents of a source

Preparer = Callable[[pa.Array], pa.Table]  # turns texts into a model's inputs, with a row for each text
Model = Callable[[pa.Table], Outcome]  # gives `columns` and `counts` for those inputs


class DeviceStep(Step):
    """A step that adds columns from the text alone, and is so expensive that it runs only once for each block.

    It gets a pass of its own. Any worker prepares a block's inputs, and one process for each device runs the model on
    them. The outcome is stored, and later passes, `verify` and runs that share the cache only read it. So the outcome
    may depend on all texts of the block, as it does when they are batched.

    A subclass implements `load_preparer` and `load_model` in the place of `load`. Threads share what those return.
    """

    activity: ClassVar[str]  # what the progress line says during its pass

    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """`cpu` or `cuda`. `auto` uses GPUs if the runner has them."""
    gpu_type: Annotated[Text, Field(pattern=r"^[\w.-]+$"), Affects.NOTHING] = "nvidia-l4"
    """The GPU to request from Dataflow."""

    def settled(self, launch: Launch) -> dict[str, Any]:
        if self.device != "auto":
            return {"device": self.device}
        has_gpus = count_gpus() > 0 if launch.has_gpus is None else launch.has_gpus
        return {"device": "cuda" if has_gpus else "cpu"}

    def on_cpu(self) -> Self:
        """Return the step as it runs on a machine without a GPU."""
        return self.model_copy(update={"device": "cpu"})

    def inputs_size(self, documents: int, text_size: int) -> int:
        """Estimate the bytes of the prepared inputs, for `beam-tok plan`."""
        return text_size

    def load_preparer(self, files: Mapping[str, str]) -> Preparer:
        raise NotImplementedError

    def load_model(self, files: Mapping[str, str], cores: int) -> Model:
        """Load one copy of the model on each GPU that this process sees, or one for so many of the CPU's cores."""
        raise NotImplementedError

    def load(self, files: Mapping[str, str]) -> Judge:
        prepare, model = self.load_preparer(files), self.load_model(files, usable_cores())
        return lambda documents: model(prepare(texts_of(documents)))


def count_gpus() -> int:
    """Return the number of GPUs that PyTorch can use here. Counting them takes no memory on any."""
    import torch

    return int(torch.cuda.device_count())


def device_environments(device: str) -> list[dict[str, str]]:
    """Return the environment variables for each process that runs a model on this machine. Each sees one GPU."""
    if device == "cpu" or not (count := count_gpus()):
        return [{}]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else map(str, range(count))
    return [{"CUDA_VISIBLE_DEVICES": name.strip()} for name in names]
