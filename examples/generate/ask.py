"""Turn a question into tokens, run the C program on them, and turn its tokens into text."""

import argparse
import subprocess
import sys

import opcarve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
parser.add_argument("--build", default="out/chat")
parser.add_argument("--count", type=int, default=32)
parser.add_argument("--compare", action="store_true", help="exit 1 unless transformers generates the same tokens")
options = parser.parse_args()

network = opcarve.load(options.build)
prompt = network.tokenize([{"role": "user", "content": options.question}])
command = [f"{options.build}/generate", f"{options.build}/model.weights", *map(str, (options.count, *prompt))]
tokens = [int(line) for line in subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()]
print(network.detokenize(tokens))

if options.compare:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(network.manifest["model"].removeprefix("hf:"), dtype=torch.float32)
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=options.count)[0, len(prompt) :]
    print(f"{len(tokens)} tokens, {'equal to' if tokens == theirs.tolist() else 'different from'} transformers' own")
    sys.exit(tokens != theirs.tolist())
