"""Donated state is copied now and then, and a failing step's inputs are computed again from that copy."""

import functools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import whynan
from whynan.frameworks.jax.record import donation
from whynan.runtime import journal

STEPS, BAD_STEP, SHAPE = 14, 11, (8, 64)
ADAM = optax.adam(1e-2)


@pytest.fixture(autouse=True)
def copies(monkeypatch):
    """How many copies of a weight or its moments were alive as each was made. Only memory ends an interval here."""
    copy, made, alive = donation._copy, [], []

    def counted(value):
        kept = copy(value)
        if getattr(value, "shape", None) == SHAPE:
            alive.append(sum(weak() is not None for weak in made))
            made.append(weakref.ref(kept))
        return kept

    monkeypatch.setattr(journal, "_SHARE", 1e-9)
    monkeypatch.setattr(journal, "_MIN_ROOM", 0)
    monkeypatch.setattr(donation, "_copy", counted)
    return alive


def update(state, x, scale, hook=lambda: None):
    (w, moments, key), _ = state, hook()
    key, noise = jax.random.split(key)
    gradient = jax.grad(lambda w: scale * jnp.log(x @ (w + 0.01 * jax.random.normal(noise, w.shape)) ** 2).mean())(w)
    change, moments = ADAM.update(gradient, moments)
    return w + change, moments, key


def start():
    w = jnp.asarray(np.random.default_rng(1).uniform(0.5, 1, SHAPE), jnp.float32)
    return w, ADAM.init(w), jax.random.key(0)


def batches(rows=2):
    data = np.random.default_rng(0).uniform(0.5, 1.5, (STEPS, rows, 8)).astype(np.float32)
    data[BAD_STEP] = 0
    return data


def refilled(data):
    buffer = np.empty_like(data[0])
    for buffer[:] in data:
        yield buffer


def deleted(data):
    for x in map(jnp.array, data):
        yield x
        x.delete() if x.any() else None


def bits(state):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves((state[:2], jax.random.key_data(state[2])))]


def train(step, data):
    state = start()
    for number, x in enumerate(data):
        state = step(state, x, 1 + number / 8)
    return state


def stopped(step, data):
    """The state that a stop leaves, and that of a plain run up to the bad step, less the key, which moves on."""
    state = start()
    with pytest.raises(whynan.NonFiniteError, match="log-of-zero") as raised, whynan.watch():
        for number, x in enumerate(data):
            state = step(state, x, 1 + number / 8)
    assert raised.value.finding.step == BAD_STEP
    return bits(state)[:-1], bits(train(step, batches(len(x))[:BAD_STEP]))[:-1]


@pytest.mark.parametrize("feed", [iter, refilled, lambda data: map(jnp.array, data)], ids=["numpy", "refilled", "jax"])
@pytest.mark.parametrize("donates", [0, (0, 1)], ids=["state", "batch too"])
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_a_stop_leaves_the_last_sound_state_from_one_copy(feed, donates, copies):
    left, sound = stopped(jax.jit(update, donate_argnums=donates), feed(batches()))
    assert left == sound
    assert copies[:6] == [0, 1, 2] * 2  # for the first step, and for the second, in which the journal begins
    assert len(copies) == 9  # and what was computed again


def test_a_step_that_was_compiled_ahead_is_computed_again_too(copies):
    step = functools.cache(lambda: jax.jit(update, donate_argnums=0).lower(start(), batches()[0], 1.0).compile())
    left, sound = stopped(lambda *args: step()(*args), batches())
    assert (left, len(copies)) == (sound, 9)


def test_the_batches_take_no_more_room_than_the_state(copies):
    with whynan.watch():
        train(jax.jit(update, donate_argnums=0), map(jnp.array, batches(rows=50)[:BAD_STEP]))  # four make a state
    assert copies == [0, 1, 2] * 4


def test_a_batch_that_the_program_deletes_is_not_relied_on():
    left, sound = stopped(jax.jit(update, donate_argnums=0), deleted(batches()))
    assert left == sound


@pytest.mark.parametrize("has_room", [False, True], ids=["on the host", "on the device"])
def test_a_step_with_a_callback_is_copied_and_never_run_again(has_room, copies, monkeypatch):
    monkeypatch.setattr(donation, "fits", lambda *_: has_room)  # a CPU reports no memory
    heard = []
    step = jax.jit(lambda *args: update(*args, lambda: jax.debug.callback(lambda: heard.append(1))), donate_argnums=0)
    left, sound = stopped(step, batches())
    jax.effects_barrier()
    assert (left, len(heard)) == (sound, 2 * BAD_STEP + 1)
    assert copies == [0, 1, 2] * (1 if has_room else BAD_STEP + 1)


def test_a_copy_stays_on_a_device_only_if_it_fits_beside_the_peak():
    memory = {"bytes_limit": 1000, "peak_bytes_in_use": 600}
    assert [donation.fits(200, memory), donation.fits(300, memory), donation.fits(1, {})] == [True, False, False]


def test_on_a_full_device_the_programs_state_makes_room(monkeypatch):
    run, tries = donation._run_to_last, []

    def needs_all_the_room(calls):
        tries.append(any(array.shape == SHAPE for array in jax.live_arrays() if id(array) not in others))
        if tries[-1]:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return run(calls)

    earlier = jax.live_arrays()
    others = set(map(id, earlier))
    monkeypatch.setattr(donation, "_run_to_last", needs_all_the_room)
    left, sound = stopped(jax.jit(update, donate_argnums=0), batches())
    assert (left, tries) == (sound, [True, False])


def test_a_program_whose_inputs_are_needed_in_every_step_is_not_run_twice(monkeypatch):
    run, repeated = donation._run_to_last, []
    monkeypatch.setattr(donation, "_run_to_last", lambda calls: repeated.append(len(calls) - 1) or run(calls))
    step = jax.jit(lambda w: w - 0.1 * jax.grad(lambda w: jax.nn.logsumexp(w))(w), donate_argnums=0)
    w = jnp.array([0.0, 1.0, -jnp.inf])  # only its earlier value shows that the infinity is not new
    with whynan.watch() as watched:
        for _ in range(80):
            w = step(w)
    assert (watched.findings, watched.steps, set(repeated)) == ([], 80, {0})


def test_frozen_weights_are_let_go_with_the_state():
    step = jax.jit(update, donate_argnums=0)
    with whynan.watch():
        frozen = jnp.array(batches()[0])
        train(step, [frozen] * 4)
        weak, frozen = weakref.ref(frozen), None
        with whynan.ignore():  # which makes the open check
            assert weak() is None
