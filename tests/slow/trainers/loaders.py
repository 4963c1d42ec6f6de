"""python loaders.py OUT"""

import itertools
import sys

from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import beam_tok


class Wrapped(IterableDataset):
    """What a framework that insists on an IterableDataset does."""

    def __init__(self, stream):
        self.stream = stream
        self.state_dict, self.load_state_dict = stream.state_dict, stream.load_state_dict

    def __iter__(self):
        return iter(self.stream)


def rows_of(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


def check_stateful(make, workers):
    """The state is taken twice, since a resumed loader must give a good one too."""

    def loader():
        return StatefulDataLoader(make(), batch_size=4, num_workers=workers)

    current, seen = loader(), []
    for batches in (5, 3):
        seen += rows_of(itertools.islice(current, batches))
        state, current = current.state_dict(), loader()
        current.load_state_dict(state)
    assert seen + rows_of(current) == rows_of(loader())
    return state


def main():
    dataset = beam_tok.open_dataset(sys.argv[1], fields=["labels"])

    def stream(seed=3):
        return dataset.stream(seed=seed, epochs=2, rank=1, world_size=2, window=2)

    expected = [row["input_ids"].tolist() for row in stream()]
    assert rows_of(DataLoader(stream(), batch_size=5, num_workers=2, multiprocessing_context="spawn")) == expected
    assert sorted(rows_of(DataLoader(Wrapped(stream()), batch_size=5, num_workers=3))) == sorted(expected)
    shuffled = rows_of(DataLoader(dataset, batch_size=5, num_workers=2, shuffle=True))
    assert sorted(shuffled) == sorted(row["input_ids"].tolist() for row in dataset)

    first, second = stream(), stream()
    seen = rows_of(itertools.islice(DataLoader(first, batch_size=4, num_workers=3), 7))
    second.load_state_dict(first.state_after(len(seen)))
    assert seen + rows_of(DataLoader(second, batch_size=3, num_workers=2)) == expected

    check_stateful(lambda: Wrapped(stream()), 2)
    for workers in (0, 2):
        other = StatefulDataLoader(stream(seed=4), batch_size=4, num_workers=workers)
        other.load_state_dict(check_stateful(stream, workers))
        try:
            next(iter(other))
        except beam_tok.ConfigError as error:
            assert "seed was 3 and is now 4" in str(error)
        else:
            raise AssertionError("the state of another seed was taken")
    print("checked")


if __name__ == "__main__":
    main()
