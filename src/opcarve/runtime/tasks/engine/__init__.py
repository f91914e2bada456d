"""The binding of the generation engine, which is C in the build's library and makes every decision.

jobs.py       a job, which is one prompt with its options, and its completions
options.py    the options of a reply
structs.py    the structs of the C API
binding.py    `Engine`, which lets the threads that share a network share its steps too
"""

from collections.abc import Mapping
from typing import Any

from ...old_generation import OldEngine
from ..base import TaskNetwork
from .binding import Engine


def open_engine(network: TaskNetwork, decoder_settings: Mapping[str, Any]) -> Engine | OldEngine:
    """Return the engine of a loaded build, or what stands in for it in the build of an earlier release."""
    if "submit" in network.context.functions:
        return Engine(network.context, decoder_settings["vocabulary"], network.limits)
    return OldEngine(network.context, network.entries, decoder_settings, network.settings.get("decoder_start"))
