"""Resuming a stream that torchdata's StatefulDataLoader reads. All that depends on torchdata's internals is here.

That loader counts the rows that it has read by index. When it resumes, it takes the dataset's length and skips its own
count before the dataset gets its state, and no dataset is told that count. This is right only if the stream starts
where it did before. In any other case, such as another world size, the stream has to take over the loader's state.
"""

import functools
import inspect
import sys
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

_MODULE = "torchdata.stateful_dataloader"


class LoaderProgress(NamedTuple):
    """What a loader's state says about the stream that it read."""

    start: Mapping[str, Any]  # the stream's state when the loader began
    rows: int  # given since then
    workers: int


def is_loader_state(state: object) -> bool:
    return isinstance(state, Mapping) and "_iterator_finished" in state


def loader_progress(state: Mapping[str, Any]) -> LoaderProgress | None:
    """Return a loader's progress, or None if its state doesn't show that it read a stream's rows in order."""
    snapshot = state.get("_snapshot", {})
    main = snapshot.get("_main_snapshot", state)
    worker = snapshot.get("_worker_snapshots", {}).get("worker_0", state)
    sampler = main.get("_sampler_iter_state") or {}
    if list(sampler) != ["samples_yielded"] or worker.get("fetcher_state") or state.get("_steps_since_snapshot"):
        return None
    return LoaderProgress(worker.get("dataset_state") or {}, sampler["samples_yielded"], main.get("_num_workers", 0))


def loader_worker() -> tuple[int, int]:
    """Return this process's number among a DataLoader's workers, and their count. It never imports torch."""
    torch_data = sys.modules.get("torch.utils.data")
    info = torch_data.get_worker_info() if torch_data else None
    return (info.id, info.num_workers) if info else (0, 1)


def pass_loader_states_to(stream_class: Any) -> None:
    """Make StatefulDataLoader give its state to a stream wherever it can't resume by itself. It never imports torch."""
    if module := sys.modules.get(_MODULE):
        _wrap_load_state_dict(module.StatefulDataLoader, stream_class)


@functools.cache
def _wrap_load_state_dict(loader_class: Any, stream_class: Any) -> None:
    """Wrap the method, once, since torchdata has no hook for this. Loaders of other datasets are not affected."""
    load = loader_class.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Any, state_dict: Mapping[str, Any]) -> None:
        if isinstance(self.dataset, stream_class) and (saved := loader_progress(state_dict)):
            now = self.dataset.state_dict()
            has_moved = any(saved.start.get(key) != now[key] for key in ("world_size", "position"))
            if has_moved or saved.workers != self.num_workers:
                self.dataset.load_state_dict(state_dict)
                state_dict = {}  # the loader then starts at the stream's next row
        load(self, state_dict)

    loader_class.load_state_dict = load_state_dict


def loader_restores_part() -> bool:
    """Return whether the caller is a StatefulDataLoader that hands the stream only a part of its progress.

    It keeps its count of rows to itself, and it has a state for each worker of an `IterableDataset`. It tells a
    dataset neither, so only the call stack can.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith(_MODULE):
            iterable = sys.modules["torch.utils.data"].IterableDataset
            return loader_worker()[1] > 1 or not any(isinstance(each, iterable) for each in frame.f_locals.values())
    return False
