"""Comparing Whisper's prompts, filters and windows with `generate`, with seeded logits on both sides.

A real model makes little of synthetic speech, and each window costs seconds. Seeded logits cost next to nothing, reach
every rule, and make the comparison exact at any precision. At each step it covers the spectrogram, the tokens that are
fed, and the filtered logits.
"""

import copy
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.audio import open_audio
from opcarve.runtime.tasks.engine.jobs import Completion, Ending, Job
from opcarve.runtime.tasks.transcribe.whisper import Whisper
from opcarve.tasks.recipe import Comparison
from opcarve.tasks.shared.generation_config import WITHOUT_EFFECT
from opcarve.tasks.transcribe.speech import features_are_close, swelling_speech
from opcarve.tasks.transcribe.whisper_reference import Reference

_RULED_OUT = -30
"""A logit so low that its token is never chosen."""


@dataclass(kw_only=True)
class _Step:
    """What one call of the decoder was given, and what became of its logits."""

    features: Array
    tokens: list[int]
    filtered_checksum: int
    """A checksum of the logits, once the filters have been at them."""


class _Script:
    """A script gives the same logits to the same step on either side, and records the steps."""

    def __init__(self, model: Any, seed: int, is_endless: bool) -> None:
        generation = model.generation_config
        self._vocabulary_size = model.config.vocab_size
        self._end_token = int(np.ravel(generation.eos_token_id)[0])
        self._first_timestamp = (getattr(generation, "no_timestamps_token_id", None) or self._vocabulary_size) + 1
        self._generator = np.random.default_rng(seed)
        self._is_endless = is_endless
        self._noise = self._generator.standard_normal(self._vocabulary_size, np.float32)
        self.steps: list[_Step] = []

    def logits(self, features: Array, tokens: Sequence[int]) -> Array:
        """Return noise, in which a piece of text, a timestamp and the end token stand out by turns."""
        generator = self._generator
        logits: Array = np.roll(self._noise, generator.integers(self._vocabulary_size))
        logits[generator.integers(max(self._end_token, 1))] += generator.uniform(6, 14)
        times = logits[self._first_timestamp :]
        if self._is_endless:
            logits[self._end_token] = times[:] = _RULED_OUT
        else:
            logits[self._end_token] += generator.uniform(0, 11)
            if len(times):
                times[generator.integers(len(times))] += generator.uniform(0, 12)
                times[0] = _RULED_OUT  # transformers never moves on from a pair of timestamps at zero.
        self.steps.append(_Step(features=features, tokens=list(tokens), filtered_checksum=zlib.crc32(logits.data)))
        return logits

    def note_filtered(self, logits: Array) -> None:
        self.steps[-1].filtered_checksum = zlib.crc32(logits.tobytes())


class _ScriptedEngine:
    """This takes the place of the network's engine, and gives Whisper's hook the script's logits."""

    def __init__(self, script: _Script) -> None:
        self._script = script

    def complete(self, jobs: Sequence[Job]) -> None:
        (job,) = jobs
        assert job.features is not None and job.hook
        tokens: list[int] = []
        while len(tokens) < job.options["max_new_tokens"] and not set(tokens[-1:]) & set(job.options["eos_token_id"]):
            logits = self._script.logits(job.features, tokens[-1:] or job.tokens.tolist())
            job.hook(logits, tokens)
            self._script.note_filtered(logits)
            tokens.append(int(logits.argmax()))
        job.completions = [Completion(tokens=tokens, ending=Ending.END_TOKEN)]


def _tiny_copy(model: Any) -> Any:
    """Return a model of the same class and settings, with next to no weights."""
    config = copy.deepcopy(model.config)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 4}
    config.update({f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()})
    config.d_model = 4
    with torch.random.fork_rng(devices=[]):
        tiny = type(model)(config).eval()
    tiny.generation_config = copy.deepcopy(model.generation_config)
    for name in WITHOUT_EFFECT:  # These change no token, but they do change how many are fed in a step.
        setattr(tiny.generation_config, name, None)
    return tiny


@dataclass(frozen=True, kw_only=True)
class _Case:
    """One recording to compare on, and how its script behaves."""

    label: str
    length: int
    """The number of samples, which is also the script's seed."""
    language: str | None = None
    is_endless: bool = False
    """Whether the script never gives an end token or a timestamp."""


def _cases(reference: Reference) -> Iterator[_Case]:
    generation = reference.model.generation_config
    window = reference.extractor.n_samples
    hop = reference.extractor.hop_length
    yield _Case(label="a transcript that fills the context window", length=window // 3, is_endless=True)
    yield _Case(label="audio of exactly one window", length=window)
    if getattr(generation, "is_multilingual", True) and (languages := getattr(generation, "lang_to_id", None)):
        language = next(reversed(languages)).strip("<|>")
        yield _Case(label=f"audio said to be in {language}", length=hop // 2, language=language)
    if getattr(generation, "no_timestamps_token_id", None) is not None:
        yield _Case(label="audio a frame longer than one window", length=window + hop)
        yield _Case(label="audio of several windows", length=5 * window // 2 + 1)


class ScriptedCheck:
    """A scripted check holds the reference's steps for each test case, to compare a build's with.

    The reference runs at once, so that settings on which it fails are refused before anything is compiled.
    """

    def __init__(self, reference: Reference) -> None:
        self._reference = replace(reference, model=_tiny_copy(reference.model))
        self._rate = reference.extractor.sampling_rate
        self._expected = {case: self._run_reference(case) for case in _cases(reference)}

    def _script(self, case: _Case) -> _Script:
        return _Script(self._reference.model, case.length, case.is_endless)

    def _run_reference(self, case: _Case) -> tuple[list[_Step], str] | None:
        script = self._script(case)
        model = self._reference.model
        encoded: list[Array] = []

        def at_encoder(_module: Any, inputs: tuple[Tensor]) -> None:
            encoded.append(inputs[0].numpy())

        def at_decoder(_module: Any, _args: Any, inputs: dict[str, Any], output: Any) -> None:
            fed_tokens = inputs["decoder_input_ids"][0].tolist()
            output.logits[0, -1] = torch.from_numpy(script.logits(encoded[-1], fed_tokens))

        with (
            model.get_encoder().conv1.register_forward_pre_hook(at_encoder),
            model.register_forward_hook(at_decoder, with_kwargs=True),
        ):
            samples = swelling_speech(case.length, self._rate)
            transcript = self._reference.transcribe(
                samples, case.language, lambda logits: script.note_filtered(logits.numpy())
            )
        return (script.steps, transcript.text) if transcript else None

    def _run_build(self, whisper: Whisper, case: _Case) -> tuple[list[_Step], str]:
        script = self._script(case)
        scripted: Any = copy.copy(whisper)
        scripted.engine = _ScriptedEngine(script)
        with open_audio(swelling_speech(case.length, self._rate), self._rate) as recording:
            *_, transcript = scripted.transcribe(recording, case.language)
        return script.steps, transcript.text

    def compare(self, whisper: Whisper) -> Iterator[Comparison]:
        """Compare the build's loop on each test case on which the reference came to an end."""
        for case, expected in self._expected.items():
            if expected:
                difference = _difference(*self._run_build(whisper, case), *expected)
                yield Comparison(label=f"{case.label}, with seeded logits", difference=difference, exact=True)


def _difference(steps: list[_Step], text: str, expected_steps: list[_Step], expected_text: str) -> str | None:
    """Describe the first difference between two runs, or return None."""
    compared_windows = None
    for number, (step, expected) in enumerate(zip(steps, expected_steps, strict=False), 1):
        if step.tokens != expected.tokens:
            return f"step {number} feeds the tokens {step.tokens}, not {expected.tokens}"
        windows = id(step.features), id(expected.features)
        if windows != compared_windows:  # All the steps of a window share its spectrogram.
            if not features_are_close(step.features, expected.features):
                return f"the spectrogram of step {number} differs"
            compared_windows = windows
        if step.filtered_checksum != expected.filtered_checksum:
            return f"step {number} rules out other tokens"
    if len(steps) != len(expected_steps):
        return f"decoding takes {len(steps)} steps, not {len(expected_steps)}"
    return None if text == expected_text else f"the transcript is {text[:200]!r}, not {expected_text[:200]!r}"
