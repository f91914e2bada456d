"""Whether the Hugging Face hub can be reached. Its client would try for half a minute, in silence, for each file."""

import time

from opcarve.errors import first_line

_ATTEMPTS = 3
_PAUSE_SECONDS = 0.5
_NO_CONNECTION = ("ConnectError", "ConnectTimeout", "ProxyError")
"""By name, since the client's HTTP library differs between its releases."""


def why_unreachable(name: str) -> str | None:
    """None if the hub answers at all. What it says of the model is for the loader to report."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import OfflineModeIsEnabled

    cause = None
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt * _PAUSE_SECONDS)
        try:
            get_hf_file_metadata(hf_hub_url(name, "config.json"))
        except OfflineModeIsEnabled:
            return "HF_HUB_OFFLINE is set"
        except Exception as error:
            if type(error).__name__ in _NO_CONNECTION:
                cause = first_line(error)
                continue
        return None
    return cause
