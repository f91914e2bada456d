"""This module gives one folder, or one repository of the hub, the same face. The hub's files come when asked for."""

import json
import os
from pathlib import Path
from typing import Any

from opcarve.capture.sources import hub
from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError, cause_of


class Repository:
    """A Repository holds the files of a model or of an adapter."""

    def __init__(self, location: str) -> None:
        self.location = location
        """The name on the hub, or the folder."""
        self.is_local = os.path.isdir(location)  # noqa: PTH112 - Path.is_dir raises on a long name.
        self.folder = Path(location)
        """The local folder. For a repository of the hub, it has the settings and whatever else has been fetched."""
        if not self.is_local:
            hub.commit_of(location)  # Not quietly: it warns when it falls back on the cache.
            with quiet_transformers():
                self.folder = hub.download_files(location, hub.SETTINGS)

    def holds(self, *names: str) -> bool:
        """Return whether any of these files is in the local folder."""
        return any((self.folder / name).is_file() for name in names)

    def has_file(self, name: str) -> bool:
        """Return whether there is such a file, fetched or not."""
        if self.holds(name):
            return True
        with quiet_transformers():
            return not self.is_local and hub.has_file(self.location, name)

    def has_weights(self) -> bool:
        """Return whether there are a whole model's weights, fetched or not."""
        with quiet_transformers():
            files = [] if self.is_local else list(hub.listing(self.location) or ())
        return self.holds(*hub.WEIGHTS) or any(name in files for name in hub.WEIGHTS)

    def fetch(self, name: str) -> Path:
        """Download one more file if there is such a file, and return its path in any case."""
        if not self.holds(name) and self.has_file(name):
            with quiet_transformers():
                hub.download_files(self.location, [name])
        return self.folder / name

    def fetch_processors(self) -> None:
        """Download the tokenizer, the image processor or the feature extractor."""
        if not self.is_local:
            with quiet_transformers():
                hub.download_processors(self.location)

    def bytes_to_fetch(self) -> int:
        """Return how much `fetch_weights` would download."""
        with quiet_transformers():
            return 0 if self.is_local else hub.bytes_to_download(self.location)

    def fetch_weights(self) -> None:
        """Download one form of the weights."""
        if not self.is_local:
            with quiet_transformers():
                hub.download(self.location)


def read_json(path: Path, description: str, kind: type = dict) -> Any:
    """Return the content of a file of settings, or None if there is no such file. `description` names it for users."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))  # As the references read it.
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {description}: {cause_of(error)}; correct it") from error
    if not isinstance(content, kind):
        raise InputError(f"{description} holds no {kind.__name__} of settings; correct it")
    return content
