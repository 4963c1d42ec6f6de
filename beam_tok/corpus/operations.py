"""The operations that every pass is made of, and how they are lowered to what a runner has to do.

A pass is a list of operations, each of which takes the elements that the one before it yields. One `None` travels
with the elements and passes through every function untouched. It makes sure that each receiver of a shuffle, and each
reduction, runs even if nothing else reaches it. At the end of a pass, it starts the next one.
"""

import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from beam_tok.corpus.exchange import MOST_DIRECT_SENDERS, Exchange, Part, spread

Function = Callable[[Any], Iterable[Any]]


@dataclass(frozen=True)
class Map:
    """Calls a function with each element. A function that holds elements back yields them from `flush`."""

    name: str
    function: Function
    flush: Callable[[], Iterable[Any]] = tuple


@dataclass(frozen=True)
class Shuffle:
    """Deals the rows of tables out to receivers, and calls `function(receiver, tables)` once for each receiver.

    Rows with the same integer in the column `by` reach the same receiver, in no particular order. All tables need the
    same schema. An element that is no table skips the function, and reaches the next operation as it is.
    """

    name: str
    by: str
    receivers: int | Callable[[], int]  # a function, if an earlier pass decides the number
    function: Callable[[int, Iterable[pa.Table]], Iterable[Any] | None]
    by_number: bool = False  # whether the column holds the receivers' own numbers, from 0 on
    is_light: bool = False  # whether a block sends only one small row, which then needs neither a relay nor a file


@dataclass(frozen=True)
class Reduce:
    """Calls `function(elements)` once, on one worker, with all elements in no particular order.

    `combine` merges several elements into one of the same kind. Workers use it first, so that fewer have to travel.
    """

    name: str
    function: Callable[[Iterable[Any]], Iterable[Any] | None]
    combine: Callable[[Iterable[Any]], Any] | None = None


@dataclass(frozen=True)
class Start:
    """Begins a pass, with the elements that a function yields."""

    name: str
    function: Callable[[], Iterable[Any]]


class Device(NamedTuple):
    """What a model runs on."""

    kind: str  # cpu or cuda
    gpu_type: str  # that a cluster is asked for


@dataclass(frozen=True)
class Spread:
    """Hands the elements to all workers. Without it, the worker that yields an element also processes it.

    With a `device`, the maps that follow hold a model. A runner then gives each device to only one process.
    """

    name: str
    reads_text: bool  # whether the units that follow are read, and so need the memory that their source asks for
    device: Device | None = None


class Group(NamedTuple):
    """Groups pairs of an integer and bytes by the integer."""

    name: str


class Gather(NamedTuple):
    """Makes one element, an iterable, of all elements."""

    name: str
    combine: Callable[[Iterable[Any]], Any] | None


Operation = Start | Spread | Map | Shuffle | Reduce
Lowered = Map | Spread | Group | Gather  # all that a runner needs to know


def ending_with(end: Callable[[], None], operations: Sequence[Operation]) -> list[Operation]:
    """Return the operations, changed so that `end` is called once, when all their work is done."""
    *before, last = operations
    if not isinstance(last, Reduce):
        return [*operations, Reduce("End", lambda elements: end(), combine=lambda elements: None)]

    def reduce_and_end(elements: Iterable[Any]) -> None:
        list(last.function(elements) or ())  # the function may be a generator
        end()

    return [*before, replace(last, function=reduce_and_end)]


def lower(operations: Sequence[Operation], exchange: Callable[[int], Exchange]) -> list[Lowered]:
    """Turn shuffles and reductions into maps around a grouping. `exchange` takes the number of receivers."""
    lowered: list[Lowered] = []
    for operation in operations:
        match operation:
            case Map():
                lowered.append(replace(operation, function=_passing_none(operation.function)))
            case Start():
                lowered.append(_starting(operation))
            case Spread():
                lowered.append(operation)
            case Reduce():
                lowered += [Gather(f"Before{operation.name}", operation.combine), _reducing(operation)]
            case Shuffle():
                sender = lowered.pop()
                assert isinstance(sender, Map)
                lowered += _LoweredShuffle(operation, exchange).after(sender)
    return lowered


def _passing_none(function: Function) -> Function:
    return lambda element: [None] if element is None else function(element) or ()


def _starting(operation: Start) -> Map:
    return Map(operation.name, lambda _: itertools.chain(operation.function(), [None]))


def _reducing(operation: Reduce) -> Map:
    def reduce(elements: Iterable[Any]) -> Iterator[Any]:
        yield from operation.function(element for element in elements if element is not None) or ()
        yield None

    return Map(operation.name, reduce)


@dataclass(frozen=True)
class _LoweredShuffle:
    shuffle: Shuffle
    exchange_for: Callable[[int], Exchange]

    @property
    def _is_direct(self) -> bool:
        """Whether it needs no relays, however many senders there are."""
        receivers = self.shuffle.receivers
        return self.shuffle.is_light or (isinstance(receivers, int) and receivers <= MOST_DIRECT_SENDERS)

    @property
    def _exchange(self) -> Exchange:
        receivers = self.shuffle.receivers
        exchange = self.exchange_for(receivers if isinstance(receivers, int) else receivers())
        scratch = None if self.shuffle.is_light else exchange.scratch
        return Exchange(1, exchange.receivers, scratch) if self._is_direct else exchange

    def after(self, sender: Map) -> list[Lowered]:
        """Sending is joined to the map before it, since Beam would otherwise pickle tables to sample their size."""
        name = self.shuffle.name
        send = Map(sender.name, lambda each: self._send(sender.function(each)), lambda: self._send(sender.flush()))
        relay: list[Lowered] = [Group(f"{name}ByRelay"), Map(f"{name}Relay", lambda g: self._exchange.relay(*g))]
        has_relays = self.exchange_for(1).has_relays and not self._is_direct
        return [send, *(relay if has_relays else []), Group(f"{name}ByReceiver"), Map(name, self._receive)]

    def _send(self, elements: Iterable[Any]) -> Iterator[Part]:
        for element in elements:
            exchange = self._exchange
            if isinstance(element, pa.Table):
                keys = element[self.shuffle.by].to_numpy()
                yield from exchange.send(element, keys if self.shuffle.by_number else spread(keys, exchange.receivers))
                continue
            # Other elements go to one more receiver, after the last.
            yield exchange.message(exchange.receivers, pickle.dumps(element))
            if element is None:
                yield from map(exchange.message, range(exchange.receivers))

    def _receive(self, group: tuple[int, Iterable[bytes]]) -> Iterable[Any]:
        (receiver, parts), exchange = group, self._exchange
        if receiver == exchange.receivers:
            return map(pickle.loads, parts)
        return self.shuffle.function(receiver, exchange.receive(parts)) or ()


def run_in_memory(
    operations: Sequence[Operation],
    elements: Iterable[Any],
    senders: int = 1,
    each: Callable[[Function, list[Any]], Iterable[Iterable[Any]]] = map,
) -> list[Any]:
    """Run operations in this process, without Beam, and return what the last one yields.

    It holds all elements, so they must be few or small. The map after a `Spread` is applied with `each`.
    """
    current, is_spread = [*elements, None], False
    for operation in lower(operations, lambda receivers: Exchange(senders, receivers, None)):
        match operation:
            case Map():
                made = each(operation.function, current) if is_spread else map(operation.function, current)
                current = [*itertools.chain.from_iterable(made), *operation.flush()]
            case Gather():
                current = [current]
            case Group():
                groups = defaultdict(list)
                for key, part in reversed(current):  # so that nothing comes to rely on the order
                    groups[key].append(part)
                current = list(groups.items())
        is_spread = isinstance(operation, Spread)
    return [element for element in current if element is not None]
