"""An interrupt at any moment leaves a network right and unlocked."""

import itertools
import os
import sys

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from runtime.interrupts import interrupt_network, other_threads_calling

X = np.ones((3, 16), np.float32)
LARGER_X = np.ones((500, 16), np.float32)


class Selecting(nn.Module):
    """A model with a dynamic size, a size from data, and state in two buffers that must move together."""

    def __init__(self):
        super().__init__()
        self.register_buffer("runs", torch.zeros((), dtype=torch.int64))
        self.register_buffer("twice_the_runs", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.runs += 1
        self.twice_the_runs += 2
        return 2 * x, x[x > 0], self.runs.clone(), self.twice_the_runs.clone()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("selecting")
    opcarve.build(Selecting(), (torch.randn(9, 16),), out=out, dynamic=["x:0=1..1000"])
    return out


def at_every_moment(work, action):
    """Run `work` with `action` at its first call or return, then at its second, and so on; yield after each."""
    for moment in itertools.count():
        events = itertools.count()

        def on_event(frame, event, argument, events=events, moment=moment):
            if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and next(events) == moment:
                action()

        try:
            sys.setprofile(on_event)
            work()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(events) <= moment:
            assert moment > 0
            return
        yield


def interrupt():
    raise KeyboardInterrupt


def assert_another_thread_is_served(network):
    with other_threads_calling(lambda: np.testing.assert_array_equal(network(X)[0], 2 * X), threads=1):
        pass


@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.sweep)])
def test_signals_at_random_moments_with_other_threads_calling(folder, count):
    interrupt_network(folder, count)


def test_an_interrupt_at_every_moment_of_a_call_that_changes_the_sizes(folder):
    network = opcarve.load(folder)
    for _ in at_every_moment(lambda: network(LARGER_X), interrupt):
        assert_another_thread_is_served(network)


def test_an_interrupt_at_every_moment_of_closing_leaves_it_open_or_closed(folder):
    networks = [opcarve.load(folder)]
    for _ in at_every_moment(lambda: networks[-1].close(), interrupt):
        try:
            assert_another_thread_is_served(networks[-1])
        except opcarve.InputError as error:
            assert "has been closed" in str(error)
        networks[-1].close()
        networks.append(opcarve.load(folder))


def test_an_interrupt_at_every_moment_of_a_fork_leaves_the_parent_unlocked(folder, monkeypatch):
    network = opcarve.load(folder)
    parent = os.getpid()
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # Python reports an exception in a fork's handler.

    def fork():
        try:
            os.fork()
        finally:
            if os.getpid() != parent:
                os._exit(0)
            os.wait()

    for _ in itertools.islice(at_every_moment(fork, interrupt), 40):  # The newest lock is taken first.
        assert_another_thread_is_served(network)


def test_a_signal_handler_that_calls_the_network_is_served_or_refused(folder):
    network = opcarve.load(folder)
    refusals = []

    def handler():
        try:
            assert np.array_equal(network(LARGER_X)[0], 2 * LARGER_X)
        except opcarve.InputError as error:
            refusals.append(str(error))

    def checked_call():
        assert np.array_equal(network(X)[0], 2 * X)

    for _ in at_every_moment(checked_call, handler):
        pass
    assert refusals and all("during its own run" in refusal for refusal in refusals)
