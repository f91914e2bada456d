"""Tiny builds of every task, and a real server on loopback that has them all."""

import numpy as np
import openai
import pytest
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import opcarve
from tasks import saved_models
from tasks.generate import checkpoints
from tasks.generate.reply_styles import model_of

STYLE = "a tag around JSON"


def save_chat(folder):
    tokenizer = model_of(STYLE).reference
    checkpoints.save(folder, "llama", checkpoints.SIZES | {"num_hidden_layers": 1, "vocab_size": len(tokenizer)})
    tokenizer.save_pretrained(folder)
    return folder


def save_search(folder):
    transformer = modules.Transformer(str(saved_models.bert(folder / "bert")), max_seq_length=24)
    stages = [transformer, modules.Pooling(32, include_prompt=False)]
    SentenceTransformer(modules=stages, prompts={"query": "q: "}).save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


SAVERS = {
    "chat": save_chat,
    "search": save_search,
    "ranker": lambda folder: saved_models.bert(folder, transformers.BertForSequenceClassification, num_labels=1),
    "pictures": lambda folder: saved_models.resnet(
        folder, transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    ),
    "speech": saved_models.whisper,
}


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """The folder of each build, by its model's id. `chat` has a window of 2,048 tokens, reasons, and calls tools."""
    root = tmp_path_factory.mktemp("served")
    for name, save in SAVERS.items():
        options = {"max_length": 2048} if name == "chat" else {}
        opcarve.build(save(root / "models" / name), task="auto", out=root / name, **options)
    return {name: root / name for name in SAVERS}


@pytest.fixture(scope="session")
def networks(builds):
    """The builds, loaded apart from any server, for the answers of the Python API."""
    return {name: opcarve.load(folder, threads=1) for name, folder in builds.items()}


@pytest.fixture(scope="session")
def server(builds):
    with opcarve.serve(builds, port=0, threads=1) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=60) as client:
        yield client


@pytest.fixture
def script(server, networks, monkeypatch):
    """Return a function that makes `chat` write a given text and end, in the server and in the Python API alike."""

    def write(text):
        tokens = model_of(STYLE).encode(text + "</s>")

        def force(logits, reply):
            logits[np.arange(len(logits)) != tokens[len(reply)]] = -np.inf

        for engine in (server.networks["chat"].engine, networks["chat"].engine):

            def check_and_script(job, engine=engine):
                job.hook = force
                type(engine).check(engine, job)

            monkeypatch.setattr(engine, "check", check_and_script)
        return tokens

    return write
