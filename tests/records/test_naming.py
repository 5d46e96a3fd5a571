"""Positions in a batch become records, going by what the program's variables hold."""

import resource
import weakref
from collections import deque

import numpy as np
import pandas as pd
import pytest

from support.programs import whynan_run, write_script
from whynan.runtime.provenance import Provenance

records_of = Provenance().records_of

ROWS = np.array([5, 190, 77, 12, 140, 33, 101, 64])


def table(rows=200):
    values = np.random.default_rng(0).normal(size=(rows, 3))
    values[77, 1] = np.nan
    return values


def frame():
    data = pd.DataFrame(table(), columns=["age", "income", "debt"])
    return data.assign(customer_id=[f"c{n}" for n in range(200)])


def facts(records):
    return [(record.index, record.source, record.column) for record in records]


def test_a_row_is_found_in_the_array_that_it_was_cut_from():
    features = table()
    (record,) = records_of([features[ROWS].astype("float32")], [2])
    assert (record.index, record.source, record.sample) == (77, "features", 2)


def test_some_columns_of_a_frame_give_the_column_and_the_id():
    loans = frame()
    (record,) = records_of([loans[["debt", "income"]].to_numpy()[ROWS]], [2])
    assert (record.index, record.column, record.id) == (77, "income", "c77")


def test_a_split_gives_the_row_in_the_split_and_in_the_whole():
    loans = frame()
    train = loans[["age", "income", "debt"]].iloc[::-1].iloc[:150]
    records = records_of([train.to_numpy()[118:126]], [4])
    assert {(record.index, record.column) for record in records} == {(122, "income"), (77, "income")}


def test_a_frame_whose_values_differ_is_not_joined_to_the_array():
    loans = frame()
    inputs = loans[["debt", "income"]].to_numpy() * [3, 0.5] + 7
    assert facts(records_of([inputs[ROWS]], [2])) == [(77, "inputs", None)]


def test_a_shuffled_copy_leads_back_to_the_original():
    original = table()
    shuffled = original[::-1].copy()
    assert {record.index for record in records_of([shuffled[120:128]], [2])} == {77, 122}


def test_equal_rows_are_told_apart_by_the_other_fields():
    rewards, states = np.zeros(200), np.random.default_rng(1).normal(size=(201, 4))
    rewards[[77, 150]] = np.nan
    before, after = states[:-1].copy(), states[1:].copy()
    del states
    assert facts(records_of([after[ROWS], rewards[ROWS], before[ROWS]], [2])) == [(77, "rewards", None)]


def test_equal_rows_that_nothing_tells_apart_name_no_record():
    rewards = np.zeros(200)
    rewards[[77, 150]] = np.nan
    assert records_of([rewards[[0, 1, 77, 3]]], [2]) == []


def test_a_batch_that_was_changed_is_found_by_the_only_row_with_its_gaps():
    features = table()
    assert facts(records_of([features[ROWS] * 2 + 1], [2])) == [(77, "features", None)]
    features[150, 1] = np.nan
    assert records_of([features[ROWS] * 2 + 1], [2]) == []


def test_a_replay_memory_of_tuples():
    memory = deque((row, 1, float(row[0])) for row in table())
    assert facts(records_of([np.stack([memory[row][0] for row in ROWS])], [2])) == [(77, "memory", None)]


@pytest.mark.parametrize("size", [200, 8])
def test_unrelated_data_names_no_record(size):
    unrelated = np.random.default_rng(2).normal(size=(size, 3))
    assert records_of([table()[ROWS]], [0]) == [], unrelated


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_large_mapped_file_is_not_read(tmp_path, framework):
    mapped = np.memmap(tmp_path / "features", "float32", "w+", shape=(2**18, 256))
    mapped[:8] = np.random.default_rng(0).normal(size=(8, 256))
    batch = np.array(mapped[:8])
    mapped = pytest.importorskip(framework).asarray(mapped)
    records_of([batch[:, :3]], [2])  # so that what it imports is not counted
    before = resource.getrusage(resource.RUSAGE_SELF)
    assert records_of([batch], [2]) == [], mapped
    after = resource.getrusage(resource.RUSAGE_SELF)
    assert after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt < 2000


def test_a_large_array_in_memory_is_searched_by_a_few_columns():
    images = np.zeros((2**15, 1024), "float32")
    images[ROWS] = np.random.default_rng(0).normal(size=(8, 1024))
    assert facts(records_of([images[ROWS]], [2])) == [(77, "images", None)]


def test_none_of_the_programs_python_is_called():
    calls = []

    def spy(name, base):
        def method(self, *args):
            calls.append(name)
            return getattr(base, name)(self, *args)

        return method

    def spied_on(base):
        names = ["__getattribute__", "__getitem__", "__len__", "__iter__", "__eq__", "__repr__", "__str__", "__array__"]
        methods = {name: spy(name, base) for name in names if hasattr(base, name)}
        return type("Spy", (base,), methods | {"__dict__": property(calls.append), "__hash__": lambda self: 1})

    features = table().view(spied_on(np.ndarray))
    things = [spied_on(kind)([(1, 2.0)] * 20) for kind in (list, tuple, dict)] + [spied_on(object)(), spied_on(float)()]
    lists = [[thing] * 20 for thing in things]
    loans = frame().assign(customer_id=[things[3]] * 200)
    calls.clear()
    records = records_of([table()[ROWS]], [2])
    assert calls == []
    assert [(record.index, record.column) for record in records] == [(77, "income")], (features, lists, loans)


def test_a_variable_that_is_deleted_afterwards_is_freed():
    features = table()
    reference = weakref.ref(features)
    assert records_of([features[ROWS]], [2])
    del features
    assert reference() is None


def test_a_tensor_that_was_searched_can_still_be_resized():
    features = pytest.importorskip("torch").tensor(table())
    assert facts(records_of([features[ROWS]], [2])) == [(77, "features", None)]
    features.resize_(400, 3)


@pytest.mark.slow
def test_a_record_is_named_when_the_last_step_is_only_checked_at_exit(tmp_path):
    pytest.importorskip("jax")
    script = write_script(
        tmp_path,
        """
        import jax, numpy as np
        table = np.random.default_rng(0).normal(size=(64, 2)).astype("float32")
        table[60, 1] = np.nan
        step = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: ((x @ w) ** 2).mean())(w))
        w = jax.numpy.ones(2)
        for start in range(0, 64, 16):
            w = step(w, table[start : start + 16])
        """,
    )
    (record,) = whynan_run([script], tmp_path).finding["records"]
    assert (record["index"], record["source"]) == (60, "table")
