"""Turn a question into tokens, run the C program on them, and turn its tokens into text."""

import argparse
import subprocess
import sys

import torch
from decoder import MODEL
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
parser.add_argument("--build", default="out/decoder")
parser.add_argument("--count", type=int, default=32)
parser.add_argument("--compare", action="store_true", help="exit 1 unless transformers generates the same tokens")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(MODEL)
chat = [{"role": "user", "content": options.question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
command = [f"{options.build}/generate", f"{options.build}/decoder.weights", *map(str, (options.count, *prompt))]
tokens = [int(line) for line in subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()]
if tokenizer.eos_token_id in tokens:
    tokens = tokens[: tokens.index(tokenizer.eos_token_id) + 1]
print(tokenizer.decode(tokens, skip_special_tokens=True))

if options.compare:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=options.count, do_sample=False)[0, len(prompt) :]
    print(f"{len(tokens)} tokens, {'equal to' if tokens == theirs.tolist() else 'different from'} transformers' own")
    sys.exit(tokens != theirs.tolist())
