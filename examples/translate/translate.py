"""Translate with the two entries of a build of t5.py."""

import argparse
import sys

import torch
from t5 import MODEL
from transformers import AutoTokenizer, T5ForConditionalGeneration

import opcarve

START, END = 0, 1


def greedy(network, source, count):
    """Up to `count` tokens. Each call overwrites the state that it needs, so no reset comes between two texts."""
    network.encode(source)
    tokens = [START]
    while len(tokens) <= count and tokens[-1] != END:
        tokens.append(int(network.decode([tokens[-1]], [len(tokens) - 1]).argmax()))
    return tokens[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--build", default="out/t5")
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--compare", action="store_true", help="exit 1 unless transformers generates the same tokens")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    source = tokenizer(f"translate English to German: {options.text}")["input_ids"]
    with opcarve.load(options.build) as network:
        tokens = greedy(network, source, options.count)
    print(tokenizer.decode(tokens, skip_special_tokens=True))

    if options.compare:
        model = T5ForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)
        theirs = model.generate(torch.tensor([source]), max_new_tokens=options.count, do_sample=False)[0, 1:].tolist()
        print(f"{len(tokens)} tokens, {'equal to' if tokens == theirs else 'different from'} transformers' own")
        sys.exit(tokens != theirs)


if __name__ == "__main__":
    main()
