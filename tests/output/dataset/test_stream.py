import hashlib
import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from beam_tok import ConfigError, open_dataset
from beam_tok.output.order import Order, Progress, Share
from beam_tok.output.rows import Spans
from tests.support import ROOT

NAMING = ["doc_ids", "doc_offsets"]


def names(rows):
    """A row is known by its first piece."""
    return [(row["doc_ids"][0], int(row["doc_offsets"][0])) for row in rows]


def ranks(dataset, world_size, state=None, **options):
    streams = [dataset.stream(rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for stream in streams if state else []:
        stream.load_state_dict(state)
    return streams


@pytest.fixture
def dataset(made):
    return open_dataset(made("padded").path, fields=NAMING)


@given(st.lists(st.integers(0, 9), max_size=20), st.none() | st.integers(0, 99), st.integers(1, 25), st.randoms())
def test_an_order_has_each_row_once_however_it_is_read(sizes, seed, window, rng):
    forwards, jumping = (Order(np.array(sizes, np.int64), seed, 0, window) for _ in range(2))
    found = [forwards[place] for place in range(sum(sizes))]
    assert sorted(found) == [(span, row) for span, size in enumerate(sizes) for row in range(size)]
    assert all(jumping[place] == found[place] for place in rng.sample(range(len(found)), len(found)))


def test_the_order_stays_as_saved_states_expect_it():
    order = Order(np.array([2, 3, 4]), 7, 1, 2)
    assert [order[place] for place in range(9)] == [
        (2, 2),
        (0, 1),
        (2, 1),
        (0, 0),
        (2, 3),
        (2, 0),
        (1, 1),
        (1, 2),
        (1, 0),
    ]


@pytest.mark.parametrize("world_size", [1, 3, 7])
@pytest.mark.parametrize("source", [None, "books"])
def test_ranks_get_equally_many_rows_and_lose_none(output, source, world_size):
    dataset = open_dataset(output.path, source=source, fields=NAMING)
    streams = [dataset.stream(rank=rank, world_size=world_size, window=3) for rank in range(world_size)]
    shares = [names(stream) for stream in streams]
    seen = Counter(itertools.chain(*shares))
    assert {len(share) for share in shares} == {streams[0].rows_per_epoch}
    assert set(seen) == set(names(dataset))
    assert seen.total() - len(dataset) == streams[0].rows_repeated < world_size


def test_more_ranks_than_rows(dataset):
    assert len(names(dataset.stream(rank=999, world_size=1000))) == 1


def test_seed_and_epoch_decide_the_order(dataset):
    first, second = names(dataset.stream(seed=1)), names(dataset.stream(seed=1, epoch=1))
    assert names(dataset.stream(seed=1, epochs=2)) == first + second
    assert names(dataset.stream(seed=None)) == names(dataset)
    assert len({tuple(order) for order in (first, second, names(dataset.stream(seed=2)), names(dataset))}) == 4
    place = {name: n for n, name in enumerate(names(dataset))}
    assert sum(place[b] == place[a] + 1 for a, b in itertools.pairwise(first)) < len(first) / 10


def test_each_span_is_decoded_once_and_resuming_skips_the_earlier_ones(dataset, monkeypatch):
    reads, read = [], Spans.read
    monkeypatch.setattr(Spans, "read", lambda spans, n, **wanted: reads.append(n) or read(spans, n, **wanted))
    list(dataset.stream(window=4))
    assert sorted(reads) == list(range(len(reads))) and len(reads) > 20
    reads.clear()
    stream = dataset.stream(window=4)
    stream.load_state_dict(stream.state_after(len(stream) - 1))
    assert len(list(stream)) == len(reads) == 1


@settings(max_examples=15)
@given(stops=st.lists(st.integers(0, 70), max_size=4), window=st.integers(1, 40), rank=st.integers(0, 2))
def test_a_state_resumes_on_the_exact_next_row(made, stops, window, rank):
    dataset = open_dataset(made("ragged").path, fields=NAMING)
    options = {"seed": 5, "epochs": 2, "rank": rank, "world_size": 3, "window": window}
    stream, seen = dataset.stream(**options), []
    for rows in stops:
        foreseen = stream.state_after(min(rows, len(stream)))
        seen += names(itertools.islice(stream, rows))
        assert stream.state_dict() == foreseen
        stream = dataset.stream(**options)
        stream.load_state_dict(json.loads(json.dumps(foreseen)))
    assert seen + names(stream) == names(dataset.stream(**options))


def test_ranks_get_the_orders_and_states_that_the_last_release_gave():
    dataset, digest = open_dataset(ROOT / "tests/released/5b952bf/mixed", fields=NAMING), hashlib.sha256()
    for seed, world_size, window in [(0, 1, 32), (None, 3, 32), (7, 7, 2)]:
        for stream in ranks(dataset, world_size, seed=seed, epoch=1, epochs=2, window=window):
            digest.update(json.dumps([stream.state_after(len(stream) - 3), names(stream)]).encode())
    assert digest.hexdigest()[:16] == "5441023c4861c3f6"


@settings(max_examples=100)
@given(st.integers(0, 150), st.lists(st.tuples(st.integers(1, 20), st.integers(1, 6)), min_size=1, max_size=8))
@example(5, [(4, 1), (2, 1)])  # the fourth rank takes row 1 as a repeat, before the first rank reaches it
def test_shares_hold_exactly_the_places_that_are_left(rows, turns):
    left, earlier = list(range(rows)), []
    for world_size, taken in turns:
        shares = [Share(rows, rank, world_size, earlier) for rank in range(world_size)]
        places = [[place for run in share.runs_from(0) for place in range(*run)] for share in shares]
        length = -(-len(left) // world_size)
        assert {len(own) for own in [*places, *shares]} == {length}
        assert [*itertools.chain(*places)] == (left * world_size)[: length * world_size]
        if taken >= length:
            break
        assert [place for run in shares[-1].runs_from(taken) for place in range(*run)] == places[-1][taken:]
        seen = {place for own in places for place in own[:taken]}
        left, earlier = [place for place in left if place not in seen], [*earlier, Progress(world_size, taken)]


@settings(max_examples=8)
@given(
    turns=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 25)), min_size=1, max_size=6),
    seed=st.none() | st.integers(0, 9),
)
@example(turns=[(2, 5), (3, 0), (2, 4), (7, 3), (7, 2), (1, 9), (5, 25)], seed=1)
def test_new_ranks_give_the_rows_that_the_old_ones_had_not(made, turns, seed):
    dataset = open_dataset(made("ragged").path, source="books", fields=NAMING)
    every, state, epochs = set(names(dataset)), None, 3
    unseen = set(every)
    for world_size, steps in [*turns, (4, 10**6)]:
        streams = ranks(dataset, world_size, state, seed=seed, epochs=epochs, window=4)
        assert len({len(stream) for stream in streams}) == 1
        foreseen, repeats = streams[0].state_after(min(steps, len(streams[0]))), 0
        for _ in range(min(steps, len(streams[0]))):
            given_now = names(next(stream) for stream in streams)
            repeats += world_size - len(unseen.intersection(given_now))
            unseen -= set(given_now)
            assert repeats < world_size
            if len(streams[0]) % streams[0].rows_per_epoch == 0:
                assert not unseen
                unseen, repeats = set(every), 0
        assert all(stream.state_dict() == foreseen for stream in streams)
        state = json.loads(json.dumps(foreseen))
    assert state["position"] == epochs * streams[0].rows_per_epoch


def test_after_the_epoch_of_a_change_streams_and_states_are_as_if_nothing_had_changed(dataset):
    state = dataset.stream(epochs=3, world_size=2).state_after(len(dataset) // 2 + 9)
    (stream, *_), (fresh, *_) = ranks(dataset, 5, state, epochs=3), ranks(dataset, 5, epochs=3)
    assert stream.state_after(2) == state | {"world_size": 5, "position": [[2, state["position"]], [5, 2]]}
    last_epoch = fresh.rows_per_epoch
    assert stream.state_after(len(stream) - last_epoch) == fresh.state_after(2 * last_epoch)
    assert names(stream)[-last_epoch:] == names(fresh)[-last_epoch:]


def test_a_stream_resumes_on_its_exact_next_row_after_a_change(dataset):
    state = dataset.stream(world_size=2).state_after(11)
    stream = ranks(dataset, 3, state)[1]
    later = stream.state_after(7)
    assert names(ranks(dataset, 3, later)[1]) == names(stream)[7:]
    stream.load_state_dict(state)  # a stream that has been read may go back
    assert names(stream) == names(ranks(dataset, 3, state)[1])
    # Ranks that took no row leave no trace.
    back = ranks(dataset, 3, ranks(dataset, 8, later)[0].state_dict())[1]
    assert back.state_dict() == later


def test_new_ranks_decode_only_the_spans_of_their_own_rows(dataset, monkeypatch):
    reads, read = [], Spans.read
    monkeypatch.setattr(Spans, "read", lambda spans, n, **wanted: reads.append(n) or read(spans, n, **wanted))
    span_of = {names([row])[0]: reads[-1] for row in dataset.stream(seed=None)}
    state = dataset.stream(world_size=5, window=2).state_after(len(dataset) // 8)
    reads.clear()
    streams = ranks(dataset, 2, state, window=2)
    assert not reads
    for stream in streams:
        reads.clear()
        needed = {span_of[name] for name in names(stream[n] for n in range(len(stream) - 1))}  # but for a repeat
        assert sorted(reads) == sorted(needed) and len(needed) < len(set(span_of.values())) / 2


def test_indexing_looks_ahead_and_uses_nothing_up(dataset):
    stream = dataset.stream()
    next(stream)
    ahead = names(stream[n] for n in range(len(stream)))
    assert names([stream[-1]]) == ahead[-1:]
    assert names(pickle.loads(pickle.dumps(stream))) == names(stream) == ahead == names(dataset.stream())[1:]
    assert len(stream) == 0


@pytest.mark.parametrize("change", [{"seed": 1}, {"epoch": 2}, {"window": 2}])
def test_a_state_of_other_settings_is_refused_by_name(dataset, change):
    ((name, value),) = change.items()
    with pytest.raises(ConfigError, match=rf"{name} was \d+ and is now {value}"):
        dataset.stream(**change).load_state_dict(dataset.stream().state_dict())


def test_a_state_of_other_rows_is_refused_by_name(dataset, made):
    path, state = made("padded").path, dataset.stream().state_dict()
    others = {
        "output was": open_dataset(made("shuffled").path),
        "split was 'train'": open_dataset(path, "validation"),
        "source was None": open_dataset(path, source="web"),
    }
    for message, other in others.items():
        with pytest.raises(ConfigError, match=message):
            other.stream().load_state_dict(state)


def test_a_broken_state_is_refused(dataset):
    state = dataset.stream().state_dict()
    broken = {"lacks": None, "whole number": state | {"position": -1}, "Raise epochs": state | {"position": 10**6}}
    broken |= {"position is": state | {"position": [3]}, "from 0 to": state | {"position": [[2, 1], [1, 10**6]]}}
    for message, each in broken.items():
        with pytest.raises(ConfigError, match=message):
            dataset.stream().load_state_dict(each)


@pytest.mark.parametrize(
    "wrong", [{"rank": 1}, {"rank": "0"}, {"world_size": 0}, {"seed": 0.5}, {"epochs": 0}, {"window": 10**6}]
)
def test_wrong_settings_are_refused_by_name(dataset, wrong):
    with pytest.raises(ConfigError, match=f"^{next(iter(wrong))}.*whole number"):
        dataset.stream(**wrong)
