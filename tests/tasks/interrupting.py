"""Interrupt a task at random moments while other threads call it. Every answer must stay right."""

import random

import pytest

from runtime.interrupts import interrupted, other_threads_calling

COUNTS = [60, pytest.param(10_000, marks=pytest.mark.sweep)]


def survives_interrupts(answer, inputs, count):
    """Assert that `answer`, which takes one of `inputs`, gives equal results all through `count` interrupts."""
    expected = [answer(item) for item in inputs]
    choices = random.Random(1)

    def checked_call():
        index = choices.randrange(len(inputs))
        assert answer(inputs[index]) == expected[index]

    with other_threads_calling(checked_call):
        for _ in interrupted(checked_call, count, longest_wait=5e-3):
            checked_call()
