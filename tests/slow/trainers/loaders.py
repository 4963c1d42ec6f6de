"""python loaders.py OUT"""

import itertools
import json
import sys

from alone import raises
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


class Indexed:
    """A dataset of the user's own that reads a stream by index."""

    def __init__(self, stream):
        self.stream = stream
        self.state_dict, self.load_state_dict = stream.state_dict, stream.load_state_dict

    def __len__(self):
        return len(self.stream)

    def __getitem__(self, index):
        return self.stream[index]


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


def names(rows):
    return [(row["doc_ids"][0], int(row["doc_offsets"][0])) for row in rows]


def check_other_world_sizes(dataset):
    """Each turn has other ranks, workers and batches, and starts from the state of the last rank before it."""
    turns = [(1, 0, 4, 4), (8, 0, 1, 1), (3, 2, 2, 1), (3, 2, 1, 1), (2, 0, 3, 1), (4, 1, 1, 1), (2, 2, 4, None)]
    for kind, restores_itself in [(DataLoader, False), (StatefulDataLoader, False), (StatefulDataLoader, True)]:
        state, seen = None, []
        for world_size, workers, batch_size, steps in turns:
            before, saved, counts = set(seen), state, set()
            for rank in range(world_size):
                stream = dataset.stream(rank=rank, world_size=world_size, window=2)
                loader = kind(stream, batch_size=batch_size, num_workers=workers, collate_fn=names)
                if saved:
                    (loader if restores_itself else stream).load_state_dict(json.loads(json.dumps(saved)))
                own = [*itertools.chain(*itertools.islice(loader, steps))]
                state = stream.state_after(len(own)) if kind is DataLoader else loader.state_dict()
                assert own and before.isdisjoint(own)
                seen += own
                counts.add(len(own))
            assert len(counts) == 1
        assert set(seen) == set(names(dataset)) and len(seen) - len(dataset) < world_size


def check_loaders_that_restore_themselves(dataset):
    def loader(world_size, workers, wrap=lambda stream: stream, start=None, **options):
        stream = dataset.stream(world_size=world_size)
        if start:
            stream.load_state_dict(start)
        return StatefulDataLoader(wrap(stream), batch_size=2, num_workers=workers, collate_fn=names, **options)

    def state_of(running):
        next(iter(running))
        return running.state_dict()

    def restored(fresh, state):
        fresh.load_state_dict(state)
        return [*itertools.chain(*fresh)]

    def refuses(message, function, *given):
        raises(beam_tok.ConfigError, message, lambda: function(*given))

    start = dataset.stream(world_size=2).state_after(2)
    rest = [*itertools.chain(*loader(3, 0, start=start))]
    for workers in (0, 2):
        assert restored(loader(3, workers), state_of(loader(3, workers, start=start))) == rest[2:]
        assert restored(loader(3, workers), state_of(loader(2, workers))) == rest
        assert restored(loader(2, workers), state_of(loader(2, 1))) == [*itertools.chain(*loader(2, 0))][2:]
        refuses("resume at world_size 2", restored, loader(3, workers, Indexed), state_of(loader(2, workers)))
    # This one resumes by itself. It ends where the stream ends, though it believes the stream to be longer.
    rare = {"snapshot_every_n_steps": 5}
    assert restored(loader(3, 2, **rare), state_of(loader(3, 2, start=start, **rare))) == rest[2:]
    numbers = StatefulDataLoader(range(6), batch_size=2)
    assert restored(StatefulDataLoader(range(6), batch_size=2, collate_fn=list), state_of(numbers)) == [2, 3, 4, 5]
    for workers in (0, 1):
        assert restored(loader(3, workers, Wrapped), state_of(loader(2, workers, Wrapped))) == rest
    refuses("world_size was 2 and is now 3", restored, loader(3, 2, Wrapped), state_of(loader(2, 2, Wrapped)))
    for unusual in (loader(2, 0, Wrapped), loader(2, 0, shuffle=True), loader(2, 1, snapshot_every_n_steps=5)):
        refuses("only if the loader read the stream itself", dataset.stream().load_state_dict, state_of(unusual))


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
        raises(beam_tok.ConfigError, "seed was 3 and is now 4", other.__iter__)

    numbered = beam_tok.open_dataset(sys.argv[1], fields=["doc_ids", "doc_offsets"])
    check_other_world_sizes(numbered)
    check_loaders_that_restore_themselves(numbered)
    print("checked")


if __name__ == "__main__":
    main()
