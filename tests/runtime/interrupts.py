"""Interrupt work at random moments, as Ctrl-C does, while other threads call the same network.

It needs only NumPy, so that any Python can run it on any release's build of the model in test_interrupts.py:

    python tests/runtime/interrupts.py FOLDER COUNT
"""

import random
import signal
import sys
import threading
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import numpy as np

import opcarve

TIMEOUT_SECONDS = 60


def interrupted(work, count, longest_wait=1e-3):
    """Call `work` over and over, and yield after each of `count` KeyboardInterrupts."""
    rng = random.Random(0)
    alarms = []

    def interrupt(*_):
        alarms.append(None)
        raise KeyboardInterrupt

    def work_until_the_alarm():
        alarms.clear()
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-5, longest_wait))
        while not alarms:  # Python drops an exception that is raised in a callback or a finalizer.
            work()

    previous_handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(count):
            with suppress(KeyboardInterrupt):
                work_until_the_alarm()
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


@contextmanager
def other_threads_calling(work, threads=2):
    """Call `work` in other threads during the block, and once after it, which fails if a lock was left held."""
    ended = threading.Event()
    outcomes = [Future() for _ in range(threads)]

    def keep_calling(outcome):
        try:
            while not ended.wait(1e-4):
                work()
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    for outcome in outcomes:
        threading.Thread(target=keep_calling, args=(outcome,), daemon=True).start()
    try:
        yield
    finally:
        ended.set()
    for outcome in outcomes:
        outcome.result(TIMEOUT_SECONDS)


def interrupt_network(folder, count):
    """Interrupt a network `count` times, and check every answer that it gives.

    The model returns its rows doubled, its positive elements if the release can, and two counts of its runs.
    """
    network = opcarve.load(folder, threads=2)
    rng = random.Random(1)
    inputs = [np.random.default_rng(rows).standard_normal((rows, 16), np.float32) for rows in (1, 2, 7, 64, 900)]

    def checked_call():
        x = rng.choice(inputs)
        doubled, *selected, runs, twice_the_runs = network(x)
        assert np.array_equal(doubled, 2 * x) and twice_the_runs == 2 * runs
        assert all(np.array_equal(positive, x[x > 0]) for positive in selected)

    def varied_work():
        checked_call()
        chance = rng.random()
        if chance < 0.1:
            network.reset()
        elif chance < 0.2:
            network.observe(lambda step, buffers: None)
            network.observe(None)

    with other_threads_calling(checked_call):
        for _ in interrupted(varied_work, count):
            checked_call()
            network.observe(None)


if __name__ == "__main__":
    interrupt_network(sys.argv[1], int(sys.argv[2]))
    print(f"{sys.argv[2]} interrupts: no wrong answer and no stuck lock")
