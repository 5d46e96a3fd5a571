"""A function that is run again under `preserved` leaves no trace in the objects that it reaches."""

import collections
import concurrent.futures
import dataclasses
import random

import numpy as np
import pytest

from whynan.runtime.python_state import preserved

CALLS = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Layer:
    instances = 0

    def __init__(self):
        self.calls, self.log, self.seen = 0, [1], {1}
        self.recent, self.table = collections.deque([1, 2], maxlen=2), collections.OrderedDict(a=1, b=2)
        self.histogram, self.slotted = np.zeros(3), Slotted()
        self.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

    def __call__(self, extra=[]):  # noqa: B006
        global CALLS
        CALLS += 1
        Layer.instances += 1
        self.calls += 1
        self.slotted.count += 1
        self.histogram[1] += 1
        self.log.append(2), self.seen.add(len(self.seen) + 1), self.recent.append(3), extra.append(1)
        self.table.move_to_end("a")
        self.added = True
        draws = [generator.random() for generator in self.generators], random.random(), np.random.randn()
        held = self.calls, self.log, self.seen, self.recent, self.table, self.histogram, self.slotted
        return repr((CALLS, Layer.instances, held, extra, draws))


def test_every_kind_of_state_is_put_back():
    layer = Layer()
    with preserved([layer]):
        first = layer()
    assert not hasattr(layer, "added") and list(layer.table) == ["a", "b"]
    assert layer() == first != layer()


def test_a_closure_is_put_back_even_when_the_block_fails():
    count = 0

    def hook():
        nonlocal count
        count += 1
        raise KeyError

    with pytest.raises(KeyError), preserved([hook]):
        hook()
    assert count == 0


def test_nothing_is_put_back_while_the_program_has_another_thread():
    work = []
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(int).result()
        with preserved([work]):
            pool.submit(work.append, 1).result()
    assert work == [1]
