"""Checks the checkpoints of a build whose cache cannot be cut back."""

import opcarve
from tasks.generate.checkpoints import seeded_tokens


def assert_edits_start_from_checkpoints(folder, length):
    """Assert that an edit to a prompt costs at most four times its distance from the end, and changes no bit."""
    network, prompt, options = opcarve.load(folder), seeded_tokens(length), {"max_new_tokens": 2, "logprobs": 3}
    for distance in (2, 9, 40, 120):
        edited = prompt.copy()
        edited[-distance] = 1
        network.reset()
        network.reply(prompt, **options)
        answer = network.reply(edited, **options)
        assert length - 4 * distance <= answer.cached_tokens <= length - distance and answer.cached_tokens > 0
        network.reset()
        assert network.reply(edited, **options) == answer
