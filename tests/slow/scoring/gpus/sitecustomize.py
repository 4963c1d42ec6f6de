"""Stand-in GPUs: with this folder on PYTHONPATH, torch finds one for each name in CUDA_VISIBLE_DEVICES.

What is sent to one stays on the CPU. Each model and each batch that is sent adds a line to the file GPU_LOG.
"""

import builtins
import json
import os
import sys


def install(torch, patch=setattr):
    def visible():
        return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]

    def staying(move):
        def to(self, *arguments, **options):
            if not (arguments and str(arguments[0]).startswith("cuda")):
                return move(self, *arguments, **options)
            gpu = visible()[torch.device(arguments[0]).index]
            event = {"process": os.getpid(), "gpu": gpu, "shape": getattr(self, "shape", None)}
            with open(os.environ["GPU_LOG"], "a") as log:
                log.write(json.dumps(event) + "\n")
            return self

        return to

    patch(torch.cuda, "device_count", lambda: len(visible()))
    patch(torch.cuda, "get_device_name", lambda device: "Stand-in GPU")
    patch(torch.Tensor, "to", staying(torch.Tensor.to))
    patch(torch.nn.Module, "to", staying(torch.nn.Module.to))


def _importing(name, *arguments, **options):
    """Patch torch once it is imported. Importing it here would slow down every process."""
    module, torch = _usual(name, *arguments, **options), sys.modules.get("torch")
    if torch and not torch.__spec__._initializing and builtins.__import__ is _importing:
        builtins.__import__ = _usual
        install(torch)
    return module


if __name__ == "sitecustomize" and "torch" not in sys.modules:
    _usual, builtins.__import__ = builtins.__import__, _importing
