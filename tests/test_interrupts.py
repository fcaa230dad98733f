"""Ctrl-C at any point of a miss leaves everything as it was. `interrupts.py` has the checks."""

import os
import signal
import sys
import threading

import interrupts
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjit
from specjit._ground.python import cleanup
from specjit._ground.python.cleanup import Hold

POINTS = os.environ.get("SPECJIT_TEST_INTERRUPTS", "16")
"""How many to try in each scenario, or "all"."""
X = np.ones(3, np.float32)


def press_ctrl_c():
    signal.default_int_handler(signal.SIGINT, None)


@pytest.mark.parametrize("scenario", ["plain", "lax", "jit"])
def test_some_lines_of_each_kind_of_miss(scenario):
    assert interrupts.sweep(interrupts.LineHook(), [scenario], 5)


def test_each_statement_of_each_scenario(project):
    project.directory.mkdir()
    process = project.start(interrupts.__file__, POINTS)
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert int(output.splitlines()[-1]) >= len(interrupts.SCENARIOS)


def test_a_thread_that_waits_for_an_interrupted_miss_goes_on():
    results = []

    @specjit.specialize
    def double(x):
        if threading.current_thread() is not waiter:
            waiter.start()
            while not is_waiting():
                waiter.join(0.01)
            press_ctrl_c()
        return x * 2

    def is_waiting():
        return sys._current_frames()[waiter.ident].f_code is cleanup.locked.__wrapped__.__code__

    waiter = threading.Thread(target=lambda: results.append(double(X)), daemon=True)
    with pytest.raises(KeyboardInterrupt):
        double(X)
    waiter.join(120)
    np.testing.assert_array_equal(results, [X * 2])
    assert specjit.stats(double).compiles == 1


def test_an_interrupt_that_the_function_swallows_ends_the_call():
    presses = [press_ctrl_c]

    @specjit.specialize
    def double(x):
        try:
            while presses:
                presses.pop()()
            return x * 2
        except KeyboardInterrupt:
            return x

    with pytest.raises(KeyboardInterrupt):
        double(X)
    assert double.cache_info().currsize == 0
    presses.clear()
    np.testing.assert_array_equal(double(X), X * 2)


def test_a_function_may_raise_and_catch_an_interrupt_of_its_own():
    @specjit.specialize
    def stop_early(x):
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            return x * 2

    for _ in range(2):
        np.testing.assert_array_equal(stop_early(X), X * 2)
    assert (specjit.stats(stop_early).compiles, specjit.stats(stop_early).hits) == (1, 1)


def test_a_trace_is_not_kept_if_it_catches_what_ended_an_inner_miss():
    inner, config = specjit.specialize(lambda x: sys.exit()), interrupts.Config()

    @specjit.specialize
    def outer(config, x):
        try:
            return inner(x)
        except SystemExit:
            return x * config.gain

    np.testing.assert_array_equal(outer(config, jnp.asarray(X)), X * 2)
    assert outer.cache_info().currsize == 0


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="only 3.11 needs a trace function")
def test_a_trace_is_not_kept_if_the_trace_function_is_lost():
    @specjit.specialize
    def double(x):
        sys.settrace(None)
        return x * 2

    np.testing.assert_array_equal(double(X), X * 2)
    assert double.cache_info().currsize == 0


def test_an_interrupt_leaves_other_threads_their_holds():
    installed, is_held, may_end = [], threading.Event(), threading.Event()

    def install():
        yield installed.clear
        installed.append("hook")

    def hold():
        with Hold("key", install):
            is_held.set()
            may_end.wait()

    (other := threading.Thread(target=hold, daemon=True)).start()
    is_held.wait()
    with pytest.raises(KeyboardInterrupt), cleanup.Recovery():
        abandoned = Hold("key", install).__enter__()
        press_ctrl_c()
    abandoned.__exit__()
    assert installed == ["hook"]
    may_end.set()
    other.join()
    assert not installed


def test_a_block_that_was_never_left_does_not_end_later():
    def on_call(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "__exit__":
            press_ctrl_c()

    with pytest.raises(KeyboardInterrupt) as caught, cleanup.Recovery(), jax.core.eval_context():
        sys.setprofile(on_call)
    frames = [caught.value.__traceback__]
    caught.value.__traceback__ = caught = None

    def traced(x):
        frames.clear()
        assert isinstance(jnp.ones(3) + 1, jax.core.Tracer)

    jax.jit(traced)(X)
