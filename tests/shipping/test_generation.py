"""One language model wherever it ships: in an npm package, in a wheel, in a C program, and for other machines."""

import json
import random
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import opcarve
from opcarve.native.toolchain.compilers import cpu_flags
from opcarve.native.toolchain.targets import TARGETS, resolve_target
from opcarve.runtime.tasks.engine.options import DEFAULTS
from opcarve.runtime.tasks.generate.token_texts import token_texts
from opcarve.shipping.contents import Contents
from opcarve.shipping.npm_task import task_package
from opcarve.tasks.generate.npm import token_texts_checksum
from opcarve.tasks.generate.npm_markers import javascript_pattern, marker_settings
from opcarve.tasks.transcribe.speech import synthetic_speech
from runtime.tasks.generate.vocabularies import KINDS, tokenizer_of
from shipping.node_project import in_node, install, lines_with_type_errors, run, run_script
from tasks import saved_models
from tasks.generate import checkpoints, reply_styles
from tasks.generate.checkpoints import BART, seeded_tokens

QUESTION = [{"role": "user", "content": "Ça va, 世界?"}]
CONTEXT = 160
STRICT = "-std=c11", "-Wall", "-Wextra", "-Wshadow", "-Wno-unused-parameter", "-Werror"


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A Llama, its builds for this machine and for WebAssembly, and a Node project that has its package."""
    folder, sizes = tmp_path_factory.mktemp("talker"), checkpoints.SIZES | {"max_position_embeddings": CONTEXT}
    model = checkpoints.save(folder / "saved", "llama", sizes, chat_template=checkpoints.RICH_TEMPLATE)
    opcarve.build(folder / "saved", task="generate", out=folder / "host", cpu="native")
    opcarve.build(folder / "saved", task="generate", target="wasm32", out=folder / "wasm")
    project = folder / "project"
    project.mkdir()
    (project / "package.json").write_text("{}")
    install(folder / "wasm", "talker", project, "typescript@5")
    return SimpleNamespace(
        model=model,
        network=opcarve.load(folder / "host"),
        host=folder / "host",
        wasm=folder / "wasm",
        project=project,
        evaluate=lambda expression, data=None: in_node(project, "talker", expression, data),
    )


def assert_same_reply(actual, expected):
    """Hold a reply from JavaScript against Python's. Their kernels round differently."""
    exact = "text", "reasoning", "tokens", "finish_reason", "prompt_tokens", "completion_tokens"
    assert {name: actual[name] for name in exact} == {name: getattr(expected, name) for name in exact}
    assert actual["score"] == pytest.approx(expected.score, abs=1e-4)
    assert actual["logprobs"] == pytest.approx(expected.logprobs, abs=1e-3)
    for pairs, likeliest in zip(actual["top_logprobs"] or [], expected.top_logprobs or [], strict=True):
        assert list(dict(pairs)) == list(likeliest) and dict(pairs) == pytest.approx(likeliest, abs=1e-3)


def test_node_generates_chats_samples_and_streams(talker):
    calls = [("Once", {}), (QUESTION, {"template_variables": {"brief": True}}), ("Once", {"temperature": 0})]
    calls += [("Once", {"seed": 7, "temperature": 0.8, "top_k": 5}), ("Once", {"do_sample": True, "seed": 0})]
    calls += [("Once", {"num_beams": 3})]
    calls = [(prompt, options | {"max_new_tokens": 12}) for prompt, options in calls] + [("So", {"min_new_tokens": 30})]
    expression = """[data.map((call) => [model.generate(...call), [...model.stream(...call)].join("")]),
        [1, 2].map(() => model.generate("a", { temperature: 2, min_new_tokens: 20 })),
        [...model.generateTokens([5n, 9], { max_new_tokens: 6n, temperature: 1, seed: 2n ** 63n - 1n })],
        (console.warn = (text) => (globalThis.warned = text), model.generate("a", { min_new_tokens: 999 }), warned)]"""
    replies, unseeded, tokens, warning = talker.evaluate(expression, calls)
    assert replies == [[talker.network.generate(prompt, **options)] * 2 for prompt, options in calls]
    assert tokens == list(talker.network.generate_tokens([5, 9], max_new_tokens=6, temperature=1, seed=2**63 - 1))
    assert unseeded[0] != unseeded[1] and f"fills the context window of {CONTEXT} tokens" in warning


def test_every_option_gives_pythons_replies(talker):
    prompts = ["Once", QUESTION, seeded_tokens(9) * 8]
    greedy = talker.network.reply("Once", max_new_tokens=16)
    stop = re.findall("[!-~]{2}", greedy.text)[0]
    beams = {"num_beams": 4, "num_return_sequences": 3, "eos_token_id": list(range(2, 90))}
    cases = [
        {"prompt_lookup_num_tokens": 0, "logprobs": True},
        {"logprobs": 3, "eos_token_id": greedy.tokens[4]},
        {"stop_strings": ["世", stop]},
        {"forced_bos_token_id": 7, "min_new_tokens": 5, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
        {"sequence_bias": [[greedy.tokens[:2], -50.0]], "logit_bias": {"40": 4.5}},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -1.0},
        {"do_sample": True, "temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "num_return_sequences": 3},
        beams | {"length_penalty": 2.0, "early_stopping": "never", "logprobs": 2},
        beams | {"early_stopping": True},
        {"num_beams": 256},
        {"num_beams": 3, "num_return_sequences": 3, "do_sample": True, "top_k": 1, "max_new_tokens": 1},
        {"sequence_bias": [[[20], 30.0], [[20], 0.5]]},
    ]
    cases = [{"max_new_tokens": 16, "seed": 3} | case for case in cases]
    assert {name for case in cases for name in case} == {*DEFAULTS, "seed"}
    expression = "data[1].map((options) => [model.replies(data[0], options), model.reply(data[0][0], options)])"
    reasons = set()
    for case, (replies, alone) in zip(cases, talker.evaluate(expression, [prompts, cases]), strict=True):
        count = case.get("num_return_sequences", 1)
        expected = talker.network.replies(prompts, **case)
        for actual, wanted in zip(
            [*replies, *(alone if count > 1 else [alone])], expected + expected[:count], strict=True
        ):
            assert_same_reply(actual, wanted)
            reasons.add(actual["finish_reason"])
    assert reasons == {"stop", "length"}


def test_node_gives_the_tokens_of_transformers(talker):
    prompt, tokenizer = seeded_tokens(11), checkpoints.tokenizer()
    greedy = checkpoints.reply(talker.model, prompt, max_new_tokens=20)
    stop = re.findall("[!-~]{2}", tokenizer.decode(greedy))[0]
    cases = [{}, {"stop_strings": stop}, {"sequence_bias": [[greedy[:2], -50.0]]}, {"eos_token_id": greedy[3]}]
    cases += [{"num_beams": 3, "length_penalty": 0.5, "eos_token_id": list(range(2, 60))}]
    cases = [case | {"max_new_tokens": 20} for case in cases]
    expected = [checkpoints.reply(talker.model, prompt, tokenizer=tokenizer, **case) for case in cases]
    expression = """[data[1].map((options) => model.reply(data[0], options).tokens),
        model.reply(data[0], { max_new_tokens: 20, logprobs: true }).logprobs]"""
    replies, logprobs = talker.evaluate(expression, [prompt, cases])
    assert replies == expected and greedy not in expected[1:]
    with torch.no_grad():
        rows = talker.model(torch.tensor([prompt + greedy])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    np.testing.assert_allclose(logprobs, rows[range(len(greedy)), greedy], atol=1e-3)


def test_node_refuses_what_python_does(talker):
    refused = {
        "top_p is 7": {"temperature": 1, "top_p": 7},
        "no option beams": {"beams": 2},
        "only to sampling": {"top_k": 3},
        "temperature is -1": {"temperature": -1},
        "max_new_tokens is 0": {"max_new_tokens": 0},
        "min_new_tokens is 1.5": {"min_new_tokens": 1.5},
        "do_sample is 1": {"do_sample": 1},
        "num_beams is 300": {"num_beams": 300},
        "num_return_sequences is 2": {"num_return_sequences": 2},
        "early_stopping is": {"early_stopping": "always"},
        "eos_token_id is -1": {"eos_token_id": -1},
        "eos_token_id has the token 330": {"eos_token_id": [330]},
        "a bias has the token 999": {"logit_bias": {"999": 1}},
        "sequence_bias is": {"sequence_bias": [[[4], "high"]]},
        "stop_strings is": {"stop_strings": ["a", ""]},
        "logprobs is 101": {"logprobs": 101},
    }
    for cause, options in refused.items():
        with pytest.raises(opcarve.InputError, match=cause):
            talker.network.reply("a", **options)
    refused |= {f"{name} is an option of Python alone": {name: "a"} for name in ("json_schema", "regex", "tools")}
    expression = """[data.map((options) => failure(() => model.reply("a", options))),
        failure(() => model.replies(["a", [4, 330]])),
        failure(() => model.replies("a")),
        failure(() => model.generateTokens([4, 0.5])),
        failure(() => model.generateTokens([])),
        failure(() => model.stream("a", { temperature: 1, num_return_sequences: 2 })),
        failure(() => model.reply("a", { logit_bias: Array.from({ length: 330 }, (_, token) => [token, NaN]) })),
        await load({ maxSequences: 0 }).catch((error) => error.message),
        (model.close(), failure(() => model.reply("a")))]"""
    refusals, *others = talker.evaluate(expression, list(refused.values()))
    causes = ["in prompt 1, the prompt has the token 330", "give an array", "no flat list", "has no tokens"]
    causes += ["a stream gives one reply", "logit_bias is", "maxSequences is 0", "has been closed"]
    for cause, refusal in zip([*refused, *causes], [*refusals, *others], strict=True):
        assert cause in refusal


def test_no_limit_and_no_order_of_turns_changes_a_reply(talker):
    script = """import { load } from "talker";
        const options = { temperature: 1, seed: 5, min_new_tokens: 30, max_new_tokens: 30, logprobs: 1 };
        const summary = ({ tokens, logprobs }) => ({ tokens, logprobs });
        const alone = [];
        for (const prompt of data.prompts) alone.push(summary((await load()).reply(prompt, options)));
        const results = [];
        for (const limits of [{}, { maxSequences: 1 }, { maxSequences: 3, cacheBytes: 1 }]) {
          const model = await load(limits);
          const streams = data.prompts.map((prompt) => model.generateTokens(prompt, options));
          const streamed = streams.map(() => []);
          let together;
          for (const [turn, number] of data.turns.entries()) {
            streamed[number].push(streams[number].next().value);
            if (turn === 70) together = model.replies(data.prompts, options).map(summary);
            if (turn % 9 === 0) model.stream("dropped", options).next();
          }
          results.push([together, streamed, streams.map((stream) => stream.next().done)]);
        }
        answer([alone, results]);"""
    prompts = [[*seeded_tokens(70)[:length], length] for length in (3, 40, 65, 70, 69)]
    turns = random.Random(0).sample(list(range(5)) * 30, 150)
    alone, results = run_script(talker.project, script, {"prompts": prompts, "turns": turns})
    assert results == [[alone, [reply["tokens"] for reply in alone], [True] * 5]] * 3


WATCHED_MODEL = """import { load } from "talker";
    const instantiate = WebAssembly.instantiate;
    let exports, rows = 0;
    WebAssembly.instantiate = async (...values) => {
      ({ exports } = await instantiate(...values));
      while (exports.memory.buffer.byteLength < 2 ** 31) exports.aligned_alloc(64, 2 ** 28);
      const step = (context, address) => {
        const status = exports.model_step(context, address);
        rows += new DataView(exports.memory.buffer).getUint32(address, true);
        return status;
      };
      return { exports: { ...exports, model_step: step } };
    };
    const model = await load();"""
"""This gives a script the model, its module's `exports`, and a count of the `rows` that it computes.

The first 2 GiB are taken and never touched, so JavaScript gets every address as a negative number.
"""


def test_abandoned_streams_and_refused_calls_take_no_steps_and_no_memory(talker):
    script = """
        const options = { min_new_tokens: 100, logprobs: 20, stop_strings: "世界".repeat(2000) };
        const abandon = () => {
          for (let round = 0; round < 300; round++) {
            model.generateTokens([5, 6], options).next();
            for (const token of model.generateTokens([5, 7], options)) break;
            model.reply([5, 8], { ...options, max_new_tokens: 1 });
            failure(() => model.replies([[5], [330]], options));
          }
          return exports.memory.buffer.byteLength;
        };
        const sizes = [abandon(), abandon()];
        rows = 0;
        model.reply([9], { min_new_tokens: 10, max_new_tokens: 10, prompt_lookup_num_tokens: 0 });
        const open = model.stream("a", options);
        const rowsOfOneReply = rows;
        open.next();
        model.close();
        answer([sizes, rowsOfOneReply, failure(() => open.return())]);"""
    (first_size, second_size), rows, refusal = run_script(talker.project, WATCHED_MODEL + script)
    assert (second_size, rows, refusal) == (first_size, 10, None)


def test_a_full_memory_is_an_error_that_spoils_no_later_reply(talker):
    script = """
        const before = model.replies(...data);
        for (let size = 2 ** 30; size >= 2 ** 15; size /= 2) while (exports.aligned_alloc(64, size));
        const refusal = failure(() => model.reply([4], { num_beams: 256, logprobs: 100 }));
        answer([refusal, [...before, model.reply(data[0][0], data[1])]]);"""
    prompts = [seeded_tokens(2 + seed, seed) for seed in range(70)]
    options = {"max_new_tokens": 4, "num_beams": 2, "logprobs": 1, "stop_strings": "e", "logit_bias": {"40": 1.0}}
    refusal, replies = run_script(talker.project, WATCHED_MODEL + script, [prompts, options])
    assert "cannot allocate" in refusal
    for actual, expected in zip(replies, talker.network.replies([*prompts, prompts[0]], **options), strict=True):
        assert_same_reply(actual, expected)


def test_the_module_generates_on_token_ids_without_the_package(talker):
    script = """import { load } from "./model.js";
        const model = await load();
        const requests = data.map((tokens) => model.submit({ tokens }, { max_new_tokens: 8 }));
        while (model.step());
        const replies = requests.map((request) => request.read().tokens);
        requests[0].release();
        requests[0].release();
        const submit = (options) => failure(() => model.submit({ tokens: [4] }, options));
        answer([replies, failure(() => requests[0].read()), failure(() => requests[1].read({ beam: 1 })),
            ...[{ top_k: 0.5 }, { token_texts: 8 }, { beams: 2 }, { stop_strings: ["a"] }].map(submit)]);"""
    prompts = [seeded_tokens(5), seeded_tokens(30, seed=1)]
    replies, *refusals = run_script(talker.wasm, script, prompts)
    assert replies == [checkpoints.reply(talker.model, prompt, max_new_tokens=8) for prompt in prompts]
    causes = "released", "has 1 beams", "top_k cannot be 0.5", "for C alone", "no field beams", "give token_texts"
    for cause, refusal in zip(causes, refusals, strict=True):
        assert cause in refusal


def test_typescript_knows_the_replies_and_the_modules_methods(talker):
    right = [
        'import { load } from "talker";',
        'import { load as loadModule } from "./node_modules/talker/model.js";',
        "const [model, module] = [await load({ maxSequences: 4 }), await loadModule()];",
        'const text: string = model.generate("a", { num_beams: 2, logit_bias: new Map([[4, 1]]) });',
        'const counts: number[] = model.replies(["a", [4]], { logit_bias: { 4: 1 } }).map((r) => r.prompt_tokens);',
        "const tokens: number[] = module.submit({ tokens: [4] }, { seed: 1n, top_p: 1 }).read().tokens;",
    ]
    wrong = ['model.reply("a", { num_return_sequences: 2 }).text;', 'model.stream("a", { regex: "a" });']
    assert lines_with_type_errors(talker.project, right + wrong) == wrong


def test_node_gives_a_conversation_the_tokens_that_python_does(talker):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "</s>", "late": None}}}
    called = {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "\n So. \n"}
    taken = [
        ([{"role": "user", "content": "\x1c a</s>b \ufeff"}], {}),
        ([*QUESTION, called, {"role": "tool", "content": "6", "tool_call_id": "a"}], {"tools": [call]}),
        ([*QUESTION, {"role": "assistant", "content": "\n Yes", "name": None}], {"add_generation_prompt": False}),
        ([{"role": "user", "content": [{"type": "text", "text": "So?"}]}], {}),
    ]
    refused = [(QUESTION, {"enable_thinking": False}), ([QUESTION[0] | {"images": ["cat.jpg"]}], {})]
    expression = """[data[0].map((call) => model.tokenize(...call)),
        data[1].map((call) => failure(() => model.tokenize(...call)))]"""
    tokens, refusals = talker.evaluate(expression, [taken, refused])
    assert tokens == [talker.network.tokenize(*call) for call in taken]
    assert "does not read enable_thinking" in refusals[0] and "does not read images" in refusals[1]


def test_a_reply_keeps_its_reasoning_apart_and_generate_does_not(talker):
    prompt, script = [1, 5], talker.network.tokenize("<think> Hm. </think> Six")[1:]
    biases = [[[*prompt, *script[: index + 1]], 100.0] for index in range(len(script))]
    options = {"sequence_bias": biases, "max_new_tokens": len(script)}
    reply, text = talker.evaluate("[model.reply(...data), model.generate(...data)]", [prompt, options])
    assert (reply["reasoning"], reply["text"], text) == ("Hm.", "Six", "<think> Hm. </think> Six")


def _styles_of_reasoning():
    template, tags = reply_styles.template, ("<think>", "</think>")
    channels = template(
        reasoning="{% if m.reasoning_content %}<|to|>notes<|say|>{{ m.reasoning_content }}<|over|><|turn|>assistant\n"
        "{% endif %}",
        answer="<|to|>user<|say|>{{ m.content }}",
    )
    return [
        reply_styles.Model(template(reasoning=reply_styles.THINK), tags),
        reply_styles.Model(template(reasoning=reply_styles.THINK)),
        reply_styles.Model(template(reasoning=reply_styles.THINK), special=tags, sentence_pieces=True),
        reply_styles.Model(channels, special=("<|to|>", "<|say|>", "<|over|>")),
    ]


def test_node_splits_any_reply_as_python_does(talker):
    pieces = ["<think>", "</think>", "<|to|>notes<|say|>", "<|to|>user<|say|>", "<|over|>", "<|turn|>assistant\n"]
    pieces += ["</s>", "a b", " c", "\n", "\x1c", "é港", "\U0001f3ff"]
    prompts = ["<|turn|>assistant\n" + opened for opened in ("", "<think>\n", "<think>So", "<think></think>")]
    seeded, data, expected = random.Random(0), [], []
    for model in _styles_of_reasoning():
        cases = []
        for _ in range(200):
            prompt = seeded.choice([*prompts, "<think> typed <|turn|>assistant\n"])
            spellers = seeded.choices([model.encode, model.spell], [5, 1], k=6)
            reply = [token for spell in spellers for token in spell(seeded.choice(pieces))]
            text, reasoning, _ = model.parse(reply, prompt=prompt, tools=[])
            cases.append([model.encode(prompt), reply])
            expected.append({"text": text, "reasoning": reasoning or None})
        markers = marker_settings(model.settings["reply_format"], model.tokenizer)
        data.append([json.loads(model.tokenizer.to_str()), markers, cases])
    script = """import { ReplyParser } from "./node_modules/talker/task/reply_parser.js";
        import { TextTokenizer } from "./node_modules/talker/task/text.js";
        answer(data.flatMap(([description, markers, cases]) => {
          const tokenizer = new TextTokenizer(description, { probes: [], characters: { ranges: [], hashes: "" } });
          const parser = new ReplyParser(markers, tokenizer);
          return cases.map((tokens) => parser.parse(...tokens));
        }));"""
    assert run_script(talker.project, script, data) == expected
    assert sum(bool(parts["text"] and parts["reasoning"]) for parts in expected) > 40


def test_a_markers_pattern_matches_as_in_python_or_is_refused(talker):
    taken = [r"\<a\-b\ \#\>", r"(?P<name>\w+)\d\s*$", r"[\w.$-]+\Z", r"\A[^\s\]]+", "a.b|\\\n"]
    refused = [r"\bword", r"(?>a)", r"(?i)a", r"a{,2}", r"(a)\1", r"a++"]
    texts = ["<a-b #>", "é٣\n", "a $é-.", "x]y", "a\nb", "\n", "\x85a"]
    script = """import { ReplyParser } from "./node_modules/talker/task/reply_parser.js";
        const [taken, refused, texts] = data;
        answer([taken.map((pattern) => texts.map((text) => new RegExp(pattern, "su").exec(text)?.[0] ?? null)),
            refused.map((anchor) => failure(() => new ReplyParser({ markers: { anchor } })))]);"""
    translated = [list(map(javascript_pattern, patterns)) for patterns in (taken, refused)]
    matches, refusals = run_script(talker.project, script, [*translated, texts])
    found = [[re.search(pattern, text, re.DOTALL) for text in texts] for pattern in taken]
    assert matches == [[match and match[0] for match in row] for row in found] and all(map(any, matches))
    assert all("cannot read the pattern of anchor" in refusal for refusal in refusals)


def test_node_finds_stop_strings_in_pythons_texts_of_the_tokens_or_refuses(talker):
    tokenizers = [tokenizer_of(kind) for kind in KINDS if kind != "no_decoder"]  # A package refuses its WordLevel.
    script = """import { tokenTexts } from "./node_modules/talker/task/token_texts.js";
        import { correctedTokenizer } from "./node_modules/talker/task/tokenizer.js";
        const texts = ([description, checksum]) => tokenTexts(correctedTokenizer(description), checksum);
        answer([data.map((item) => texts(item).map((text) => [...text])), failure(() => texts([data[0][0], 1]))]);"""
    data = [[json.loads(tokenizer.to_str()), token_texts_checksum(tokenizer)] for tokenizer in tokenizers]
    texts, refusal = run_script(talker.project, script, data)
    assert texts == [list(map(list, token_texts(tokenizer))) for tokenizer in tokenizers]
    assert "cannot find stop_strings" in refusal


@pytest.mark.parametrize("stored_format", [1, 2])
def test_a_module_without_the_engine_is_not_packaged(talker, tmp_path, stored_format):
    document = json.loads((talker.wasm / "task.json").read_text())
    released = "max_new_tokens min_new_tokens no_repeat_ngram_size top_k repetition_penalty temperature top_p min_p"
    defaults = {name: DEFAULTS[name] for name in (*released.split(), "do_sample")}
    document["settings"] |= {"defaults": defaults, "chat": None, "states_length": False}
    (tmp_path / "task.json").write_text(json.dumps(document | {"format": stored_format}))
    shutil.copy(talker.wasm / "tokenizer.json", tmp_path)
    manifest = json.loads((talker.wasm / "manifest.json").read_text())
    with pytest.raises(opcarve.InputError, match=r"earlier release.*; build it again"):
        task_package(Contents(folder=tmp_path, manifest=manifest, name="old", version="1.0.0"))


def in_wheel(build, folder, expression):
    """Return an expression on the `model` of the build's wheel, in a process that cannot import opcarve or torch."""
    packaged = opcarve.package(build, format="wheel", name="shipped", out=folder)
    with zipfile.ZipFile(packaged.path) as archive:
        archive.extractall(folder)
    program = f"""
import json, sys
sys.modules.update(opcarve=None, torch=None, transformers=None)
import numpy, shipped
model = shipped.load(max_sequences=4)
print(json.dumps({expression}))
"""
    return json.loads(run(sys.executable, "-c", program, cwd=folder))


def test_a_wheel_batches_its_replies(talker, tmp_path):
    prompts, options = ["Once", QUESTION, "So"], {"max_new_tokens": 9, "num_beams": 2, "stop_strings": "e"}
    replies = f"[[reply.text, reply.score] for reply in model.replies({prompts}, **{options})]"
    answers, limits = in_wheel(talker.host, tmp_path, f"[{replies}, model.limits]")
    assert answers == [[reply.text, reply.score] for reply in talker.network.replies(prompts, **options)]
    assert limits["max_sequences"] == 4


def test_the_c_example_gives_several_replies_at_once(talker, tmp_path):
    source = Path(__file__).parents[2] / "examples/generate/batch.c"
    run("cc", *STRICT, "-I.", source, "libmodel.a", "-lm", "-pthread", "-o", tmp_path / "batch", cwd=talker.host)
    prompts = [seeded_tokens(length, seed=length) for length in (150, 1, 20, 70)]
    command = [tmp_path / "batch", "model.weights", "8", *(" ".join(map(str, prompt)) for prompt in prompts)]
    lines = sorted(run(*command, cwd=talker.host).splitlines())
    expected = [checkpoints.reply(talker.model, prompt, max_new_tokens=8) for prompt in prompts]
    assert lines == [f"{number}: {' '.join(map(str, reply))}" for number, reply in enumerate(expected)]
    refused = subprocess.run([*command, "5 " * 500], cwd=talker.host, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (2, "") and "shorten it" in refused.stderr


def compile_engine(folder, target, out):
    triple = target.static_triple if target.static else target.triple
    machine = "-target", triple, *target.compile_flags, *cpu_flags(target.default_cpu, zig=True)
    command = [sys.executable, "-m", "ziglang", "cc", *machine, *STRICT, "-c", "model.c", "-o", out]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


HOSTED = {name: target for name, target in TARGETS.items() if not target.microcontroller}
HOSTED["static"] = resolve_target("x86_64-linux", static=True)


@pytest.mark.parametrize("target", HOSTED.values(), ids=HOSTED)
def test_the_engine_compiles_without_warnings(talker, tmp_path, target):
    done = compile_engine(talker.wasm, target, tmp_path / "model.o")
    assert (done.returncode, done.stderr) == (0, "")


def test_a_struct_that_javascript_would_misread_does_not_compile(talker, tmp_path):
    folder = shutil.copytree(talker.wasm, tmp_path / "wasm")
    header = (folder / "model.h").read_text()
    (folder / "model.h").write_text(header.replace("top_p, min_p;", "min_p, top_p;"))
    done = compile_engine(folder, TARGETS["wasm32"], tmp_path / "model.o")
    assert done.returncode and "model.js misplaces top_p" in done.stderr


@pytest.mark.sweep
def test_node_follows_the_generation_config_of_an_encoder_decoder(talker, tmp_path):
    config = {"num_beams": 3, "length_penalty": 2.0, "max_length": 20, "forced_bos_token_id": 1, "stop_strings": ["t"]}
    config |= {"sequence_bias": [[[40], 1.0]], "no_repeat_ngram_size": 2}
    model, _ = checkpoints.build(tmp_path, "bart", BART, generation=config, target="wasm32")
    install(tmp_path / "build", "summariser", talker.project)
    prompts = [seeded_tokens(length, seed=length) for length in (1, 9, 30, 48)]
    cases = [{}, {"num_beams": 1, "length_penalty": 1.0}, {"stop_strings": ["a", "o"]}]
    expression = """data[1].map((options) => [model.replies(data[0], options).map((reply) => reply.tokens),
        data[0].map((prompt) => [...model.generateTokens(prompt, options)])])"""
    tokenizer = checkpoints.tokenizer()
    expected = [[checkpoints.reply(model, prompt, tokenizer=tokenizer, **case) for prompt in prompts] for case in cases]
    assert in_node(talker.project, "summariser", expression, [prompts, cases]) == [[row, row] for row in expected]


@pytest.mark.sweep
def test_whisper_ships_with_the_engine_too(tmp_path):
    saved = saved_models.whisper(tmp_path / "saved")
    verification = opcarve.build(saved, task="transcribe", target="wasm32", out=tmp_path / "wasm").verification
    assert (verification.ok, verification.emulator) == (True, "node")
    opcarve.build(saved, task="transcribe", cpu="native", out=tmp_path / "host")
    audio = synthetic_speech(0.8, saved_models.RATE).astype(np.float32)
    np.save(tmp_path / "audio.npy", audio)
    processor = transformers.AutoProcessor.from_pretrained(saved)
    features = processor(audio, sampling_rate=saved_models.RATE, return_tensors="pt").input_features
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(saved)
    expected = processor.decode(model.generate(features)[0], skip_special_tokens=True)
    expression = 'model.transcribe(numpy.load("../audio.npy"))'
    assert in_wheel(tmp_path / "host", tmp_path / "site", expression) == expected
