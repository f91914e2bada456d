"""The runtimes that `bench` times on the toy task."""

import numpy as np

from opcarve.tasks.benchmark import Peer, Session


def own_session(network):
    return Session(lambda texts: [network.weigh(text) for text in texts])


def _load_numpy(job, folder):
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    table = load_file(folder / "model.safetensors")["embeddings.word_embeddings.weight"]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return Session(lambda texts: [np.linalg.norm(table[tokenizer.encode(text).ids].sum(0)) for text in texts])


PEERS = {"numpy": Peer(distribution="numpy", load=_load_numpy, settings=lambda job: "float32")}
