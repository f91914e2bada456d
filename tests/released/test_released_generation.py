"""The folders of the release before the generation engine still generate and transcribe. It needs git's history."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import opcarve
from opcarve.errors import InputError
from released.test_released_folders import HERE, SECOND
from released.write_generating_folders import answers_of
from tasks import saved_models
from tasks.generate import checkpoints
from tasks.generate.test_encoder_decoder import BART

pytestmark = pytest.mark.sweep

NAMES = "llama", "mamba", "bart", "whisper"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released_generation")
    sizes = checkpoints.SIZES | {"max_position_embeddings": 64}
    llama = checkpoints.save(folder / "llama", "llama", sizes, chat_template=checkpoints.CHAT_TEMPLATE)
    checkpoints.save(folder / "mamba", "mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4})
    checkpoints.save(folder / "bart", "bart", BART)
    saved_models.whisper(folder / "whisper")
    archive = subprocess.check_output(["git", "archive", SECOND, "src"], cwd=HERE.parents[1])
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    command = [sys.executable, HERE / "write_generating_folders.py", folder, *NAMES]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder / "src")}, check=True)
    return folder, llama


@pytest.mark.parametrize("name", NAMES)
def test_an_earlier_folder_gives_the_same_answers(written, name):
    folder, _ = written
    network = opcarve.load(folder / f"{name}.build")
    assert answers_of(network) == answers_of(copy.copy(network)) == json.loads((folder / f"{name}.json").read_text())


def test_an_earlier_folder_has_the_new_calls_and_refuses_what_its_library_lacks(written):
    folder, model = written
    network, prompts = opcarve.load(folder / "llama.build"), [[1, 5, 6], [1, 9]]
    replies = network.replies(prompts, max_new_tokens=4, prompt_lookup_num_tokens=0)
    assert [reply.tokens for reply in replies] == [
        checkpoints.reply(model, prompt, max_new_tokens=4) for prompt in prompts
    ]
    assert network.reply([{"role": "user", "content": "Hi"}], max_new_tokens=2).finish_reason == "length"
    with torch.no_grad():
        np.testing.assert_allclose(
            network.next_logits([1, 5], [6]), model(torch.tensor([[1, 5, 6]])).logits[0, -1], atol=1e-4
        )
    for options in ({"num_beams": 2}, {"stop_strings": ["a"]}, {"logprobs": True}, {"regex": "a+"}):
        with pytest.raises(InputError, match="build it again"):
            network.reply("Hi", **options)
