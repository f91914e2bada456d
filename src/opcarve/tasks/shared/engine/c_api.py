"""Hands the engine's C to the compiler, with what it must know of one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

from opcarve.capture.eager.model import EagerModel
from opcarve.native.extension import ExtraCApi
from opcarve.runtime.tasks.engine.options import NOT_SET
from opcarve.runtime.tasks.engine.structs import SCALAR_OPTION_NAMES
from opcarve.tasks.shared.engine.entries import DecoderEntries
from opcarve.tasks.shared.engine.wasm_structs import WASM_LAYOUTS

UNLIMITED_LENGTH = 2**62
_FOLDER = Path(__file__).parent


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The settings of a generation config that no caller overrides, by the names of generator.h."""

    start_token: int = NOT_SET
    min_length: int = 0
    max_length: int = UNLIMITED_LENGTH
    renormalizes: bool = False
    forced_last: list[int] = field(default_factory=list)
    suppressed: list[int] = field(default_factory=list)
    suppressed_first: list[int] = field(default_factory=list)
    bad_words: list[list[int]] = field(default_factory=list)


def _can_overlap(text: bytes, stop: bytes) -> bool:
    """Return whether a token's text can hold all or part of an occurrence of a stop string."""
    if stop in text or text in stop:
        return True
    return any(text.endswith(stop[:cut]) or text.startswith(stop[cut:]) for cut in range(1, len(stop)))


def _stop_texts(token_texts: Sequence[bytes], stop_strings: Sequence[str]) -> dict[str, list[int]] | None:
    """Return the table of those tokens' texts that the stop strings need. It has a spare entry, so it is not empty."""
    if not stop_strings:
        return None
    stops = [text.encode() for text in stop_strings]
    texts = {token: text for token, text in enumerate(token_texts) if any(_can_overlap(text, stop) for stop in stops)}
    texts[2**31 - 1] = b"\0"
    starts = [0, *accumulate(map(len, texts.values()))]
    return {"tokens": list(texts), "starts": starts, "bytes": list(b"".join(texts.values()))}


def _engine_fields(decoder: DecoderEntries) -> dict[str, int]:
    source, longrope = decoder.source, decoder.decode.longrope
    takes_features = source is not None and not source.max_tokens
    return {
        "max_rows": decoder.max_rows,
        "max_chunk": decoder.max_chunk,
        "is_batched": decoder.is_batched,
        "max_source_tokens": (source and source.max_tokens) or 0,
        "source_features": source.example.numel() if source and takes_features else 0,
        "source_positions": decoder.sizes.max_source_positions,
        "encoder_width": decoder.decode.probe.encoder_width,
        "window": decoder.window,
        "rope_switch": longrope.switch if longrope else 0,
        "recomputes_at_switch": bool(longrope and longrope.recomputes),
    }


def engine_c_api(
    decoder: DecoderEntries,
    entries: Mapping[str, EagerModel],
    defaults: Mapping[str, Any],
    rules: Rules,
    token_texts: Sequence[bytes] = (),
) -> ExtraCApi:
    """Return the engine for these entries. The tokens' texts are needed only if the defaults have stop strings."""
    axes = {axis.rpartition(":")[0]: axis for axis in decoder.dynamic(entries)}
    return ExtraCApi(
        declarations=_FOLDER / "c/generate.h.jinja",
        definitions=_FOLDER / "c/generate.c.jinja",
        js_helpers=_FOLDER / "js/model_helpers.js.jinja",
        js_methods=_FOLDER / "js/model_methods.js.jinja",
        js_types=_FOLDER / "js/model_types.d.ts.jinja",
        headers=sorted(_FOLDER.glob("c/*.h")),
        values={
            "decoder": decoder,
            "engine": _engine_fields(decoder),
            "entry_inputs": {
                entry: {name: axes.get(f"{entry}.{name}") for name in example.kwargs}
                for entry, example in entries.items()
            },
            "defaults": defaults,
            "scalar_defaults": {name: defaults[name] for name in SCALAR_OPTION_NAMES if name in defaults},
            "rules": rules,
            "wasm_layouts": WASM_LAYOUTS,
            "stop_texts": _stop_texts(token_texts, defaults["stop_strings"]),
        },
    )
