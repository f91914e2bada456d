"""The word error rate, which both verification and `bench` use."""

from functools import cache

from hypothesis import given
from hypothesis import strategies as st

from opcarve.tasks.shared.word_errors import word_error_rate, word_errors

WORDS = st.lists(st.sampled_from(["a", "b", "cc"]), max_size=7).map(tuple)


@cache
def by_recursion(first, second):
    if not first or not second:
        return len(first) + len(second)
    replaced = by_recursion(first[1:], second[1:]) + (first[0] != second[0])
    return min(replaced, by_recursion(first[1:], second) + 1, by_recursion(first, second[1:]) + 1)


@given(WORDS, WORDS)
def test_word_errors_are_the_edit_distance(first, second):
    assert word_errors(", ".join(first).upper(), " ".join(second)) == by_recursion(first, second)


def test_the_rate_is_over_all_the_references_words_and_ignores_case_and_punctuation():
    assert word_error_rate([" It's late, Anne.", "go"], ["it's late Ann", "go on"]) == 2 / 5
