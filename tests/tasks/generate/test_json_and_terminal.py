"""`json_schema` and `regex` on a seeded build, the flags of `opcarve run`, and its conversation through a real pty."""

import copy
import json
import os
import pickle
import re
import select
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import jsonschema
import pytest

import opcarve
from opcarve.errors import InputError
from opcarve.runtime.tasks.base import Listener
from opcarve.runtime.tasks.generate.detokenizer import Detokenizer
from tasks.corpora import corpus_rows
from tasks.generate import checkpoints

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
SCHEMAS = json.loads((BENCHMARKS / "schemas.json").read_text())
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% if thinks %}<think>{% endif %}{% endif %}"
)
CONTEXT = 1024
QUESTION = [{"role": "user", "content": "Why?"}]
TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with more logits than tokens, and with rules of its own that would break JSON."""
    folder = tmp_path_factory.mktemp("json")
    tokenizer = checkpoints.tokenizer(TEMPLATE)
    tokenizer.add_tokens(["<think>", "</think>"])
    sizes = checkpoints.SIZES | {"num_hidden_layers": 1, "vocab_size": len(tokenizer) + 4}
    rules = {"forced_eos_token_id": 2, "stop_strings": ["}"], "no_repeat_ngram_size": 6, "min_new_tokens": 5}
    checkpoints.save(folder / "model", "llama", sizes, generation=rules)
    tokenizer.save_pretrained(folder / "model")
    opcarve.build(folder / "model", task="generate", out=folder / "build", max_length=CONTEXT, cpu="native")
    return folder / "build"


@pytest.fixture(scope="module")
def net(folder):
    return opcarve.load(folder, threads=1)


def test_500_sampled_replies_validate_or_say_length(net):
    reasons = []
    for schema in SCHEMAS.values():
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        options = {"temperature": 1.5, "top_k": 0, "seed": 0, "max_new_tokens": 100, "num_return_sequences": 20}
        for reply in net.reply(QUESTION, json_schema=schema, **options):
            reasons.append(reply.finish_reason)
            if reply.finish_reason == "length":
                assert len(reply.tokens) == 100
            else:
                validator.validate(json.loads(reply.text))
    assert len(reasons) == 500 and 350 < reasons.count("stop") < 500


@pytest.mark.sweep
def test_the_benchmark_counts_every_reply(folder):
    table = subprocess.check_output([sys.executable, BENCHMARKS / "grammar.py", folder, "--threads", "1"], text=True)
    valid, cut, invalid = map(int, re.search(r"\| all \| (\d+) \| (\d+) \| (\d+) ", table).groups())
    assert (valid + cut, invalid) == (500, 0)


def test_a_reply_is_the_same_alone_batched_streamed_and_from_a_copy(net):
    options = {"json_schema": SCHEMAS["person"], "temperature": 1.0, "seed": 1}
    reply = net.reply(QUESTION, **options)
    assert net.replies(["Other", QUESTION, "More"], **options)[1] == reply
    assert "".join(net.stream(QUESTION, **options)) == net.generate(QUESTION, **options) == reply.text
    assert list(net.stream_reply(QUESTION, **options))[-1].reply == reply
    for copied in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert copied.reply(QUESTION, **options) == reply


def test_every_beam_is_valid(net):
    replies = net.reply(QUESTION, json_schema=SCHEMAS["list"], num_beams=4, num_return_sequences=4)
    assert len({reply.text for reply in replies}) == 4
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), SCHEMAS["list"])
    assert net.generate(QUESTION, regex="y", num_beams=4) == "y"


def test_a_forced_end_token_says_length(net):
    reply = net.reply(QUESTION, regex="a{50}", max_new_tokens=4)
    assert (reply.text, reply.tokens[-1], reply.finish_reason) == ("aaa", 2, "length")
    assert list(net.stream_reply(QUESTION, regex="a{50}", max_new_tokens=4))[-1].reply == reply


def test_a_reply_ends_without_an_end_token(net):
    reply = net.reply(QUESTION, regex="ab", eos_token_id=[])
    assert (reply.text, reply.finish_reason) == ("ab", "stop")


def test_the_answer_keeps_its_spaces_and_markers(net, monkeypatch):
    monkeypatch.setattr(net._reader, "_detokenizer", Detokenizer(net._tokenizer, cleans_spaces=True))
    text = " <think>a , b</think> "
    assert net.reply(QUESTION, regex=text).text == "".join(net.stream(QUESTION, regex=text)) == text


def test_the_schema_holds_after_the_reasoning_that_the_prompt_opens(net):
    (closing,) = net.tokenize("</think>")[1:]
    (letter,) = net.tokenize("q")[1:]
    options = {"json_schema": SCHEMAS["list"], "template_variables": {"thinks": True}, "max_new_tokens": 150}
    biases = [([letter], 100.0), ([letter, letter, closing], 200.0)]
    reply = net.reply(QUESTION, sequence_bias=biases, **options)
    assert (reply.reasoning, reply.finish_reason) == ("qq", "stop")
    jsonschema.validate(json.loads(reply.text), SCHEMAS["list"])
    assert net.generate(QUESTION, sequence_bias=biases, **options) == reply.text
    endless = net.reply(QUESTION, logit_bias={2: 200, letter: 100}, **options)
    assert (endless.text, endless.finish_reason) == ("", "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"not": {}}}, "^json_schema has not at #"),
        ({"json_schema": {}, "regex": "a"}, "give one of them"),
        ({"regex": "a", "stop_strings": "a"}, "stop_strings could end"),
        ({"regex": "a", "eos_token_id": 10**6}, "eos_token_id"),
    ],
)
def test_a_bad_grammar_is_refused_before_any_work(net, options, message):
    with pytest.raises(InputError, match=message):
        net.stream(QUESTION, **options)
    with pytest.raises(InputError, match=message):
        net.replies([QUESTION], **options)


def test_a_wheel_offers_the_extra_and_names_it(folder, tmp_path):
    path = opcarve.package(folder, format="wheel", name="tiny-chat", out=tmp_path).path
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path)
    description = next(tmp_path.glob("*.dist-info/METADATA")).read_text()
    assert re.findall(r"Requires-Dist: llguidance[^;\n]*(.*)", description) == ['; extra == "grammar"']
    program = """
import sys, tiny_chat
model = tiny_chat.load()
model.generate("a", max_new_tokens=6)
assert "llguidance" not in sys.modules
print(model.generate("a", regex="yes"))
sys.modules["llguidance"] = None
model.generate("a", regex="yes")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "yes\n" and done.stderr.endswith("run pip install 'tiny_chat[grammar]'\n")


def test_the_flags_reach_the_reply(folder, net, cli, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMAS["list"]))
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    expected = net.generate(messages, json_schema=SCHEMAS["list"], num_beams=2) + "\n"
    for schema in (tmp_path / "schema.json", json.dumps(SCHEMAS["list"])):
        done = cli("run", folder, "--text", "Why?", "--system", "Be brief.", "--json-schema", schema, "--num-beams", 2)
        assert (done.stdout, done.stderr) == (expected, "")
    done = cli(
        "run", folder, "--text", "Why?", "--stop", "e", "--stop", "a", "--temperature", 1, "--seed", 1, "--top-k", 9
    )
    assert done.stdout == net.generate(QUESTION, stop_strings=["e", "a"], temperature=1, seed=1, top_k=9) + "\n"
    done = cli("run", folder, "--text", "Why?", "--regex", "a{50}", "--max-new-tokens", 4)
    assert done.stdout == "aaa\n" and "may not match" in done.stderr


def test_texts_that_are_not_streamed_are_computed_together(net, monkeypatch):
    streamed = net.run_from_flags(Listener(shows_text=True), text=["Why?", "How?"], max_new_tokens=9)
    batches, complete = [], net.engine.complete
    monkeypatch.setattr(net.engine, "complete", lambda jobs: batches.append(len(jobs)) or complete(jobs))
    assert net.run_from_flags(Listener(), text=["Why?", "How?"], max_new_tokens=9) == streamed
    assert batches == [2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "run it in a terminal"),
        (("--text", "a", "--json-schema", "missing.json"), "cannot read the schema missing.json"),
        (("--text", "a", "--no-chat", "--system", "b"), "--system goes to the chat template"),
    ],
)
def test_bad_flags_are_refused(folder, cli, flags, message):
    done = cli("run", folder, *flags)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def turn(line, reply):
    return [{"role": "user", "content": line}, {"role": "assistant", "content": reply}]


def test_a_stopped_reply_stays_as_far_as_it_came(net, monkeypatch):
    answer, pieces, prompts = net.conversation_from_flags(regex="[a-z]{40}"), [], []

    def stop_at_the_third(piece):
        pieces.append(piece)
        if len(pieces) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        answer("Why?", Listener(text=stop_at_the_third))
    monkeypatch.setitem(vars(net), "stream_reply", lambda prompt, **options: prompts.append(prompt) or ())
    answer("Go on.", Listener())
    assert prompts == [[*turn("Why?", "".join(pieces)), {"role": "user", "content": "Go on."}]]


class Terminal:
    """`opcarve run` as the foreground job of a pseudo-terminal."""

    def __init__(self, *arguments, prelude=""):
        self._end, other_end = os.openpty()
        program = "import os; os.login_tty(0); from opcarve.cli.app import main; main()"
        command = [sys.executable, "-c", prelude + program, "run", "--threads", "1", *map(str, arguments)]
        environment = os.environ | {"TERM": "dumb", "LC_ALL": "C.UTF-8", "INPUTRC": os.devnull, "COLUMNS": "9999"}
        self.process = subprocess.Popen(command, stdin=other_end, stdout=other_end, stderr=other_end, env=environment)
        os.close(other_end)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._end)

    def read_until(self, pattern):
        shown = b""
        while not re.search(pattern, shown):
            assert select.select([self._end], [], [], TIMEOUT_SECONDS)[0], shown
            shown += os.read(self._end, 256)
        return shown.decode(errors="replace").replace("\r\n", "\n")

    def press(self, keys):
        os.write(self._end, keys)

    def type_and_wait(self, keys):
        """Type part of a line. Python sees a signal at its prompt only once readline is waiting for a key again."""
        self.press(keys)
        self.read_until(keys)
        while Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[0] not in "SZ":
            time.sleep(0.001)

    def prompt(self):
        """Return all that is shown up to the next prompt."""
        return self.read_until(rb"\n> $").removesuffix("\n> ")

    def say(self, line):
        """Type a line, and return what is shown after its echo."""
        self.press(line.encode() + b"\n")
        return self.prompt().partition("\n")[2]

    def exit_code(self):
        return self.process.wait(TIMEOUT_SECONDS)


def test_a_conversation_has_history_and_outgrows_the_context(folder, net):
    regex = "[a-z]{30}"

    def expected(history, line):
        return net.generate(
            [{"role": "system", "content": "S"}, *history, {"role": "user", "content": line}], regex=regex
        )

    with Terminal(folder, "--regex", regex, "--system", "S") as terminal:
        assert "Ctrl-D" in terminal.prompt()
        first = terminal.say("Où?")
        assert first == expected([], "Où?")
        second = terminal.say("\x1b[A")  # The arrow key brings back the last line.
        assert second == expected(turn("Où?", first), "Où?") != first
        assert terminal.say("") == ""
        assert "shorten it" in terminal.say("~" * CONTEXT)
        long_line = "~" * (CONTEXT // 2)
        assert terminal.say(long_line) == expected([*turn("Où?", first), *turn("Où?", second)], long_line)
        note, reply = terminal.say(long_line).split("\n")
        assert "its 3 oldest turns are dropped" in note and reply == expected([], long_line)
        terminal.press(b"\xff\n")
        assert "opcarve: " in terminal.prompt()
        terminal.press(b"\x04")
        assert terminal.exit_code() == 0


SLOW_TOKENS = """
import time
from opcarve.runtime.tasks.generate.grammar import Constraint
Constraint.__call__ = lambda *arguments, mask=Constraint.__call__: time.sleep(0.02) or mask(*arguments)
"""


def test_ctrl_c_stops_only_the_reply_and_no_escape_gets_through(folder):
    with Terminal(folder, "--regex", r"(\x1b\[2J\r\x9b){5000}", prelude=SLOW_TOKENS) as terminal:
        terminal.prompt()
        for _ in range(2):
            terminal.press(b"Why?\n")
            shown = terminal.read_until(rb"2J")
            terminal.press(b"\x03")
            shown += terminal.prompt()
            assert r"\x1b[2J" in shown and not re.search("[\x1b\x9b]|cut short|Traceback", shown)
        terminal.type_and_wait(b"half a line")
        terminal.press(b"\x03")
        terminal.prompt()
        terminal.press(b"\x04")
        assert terminal.exit_code() == 0


def test_without_the_template_each_line_is_continued_and_other_signals_end_it(folder, net):
    with Terminal(folder, "--no-chat", "--regex", "[a-z]{30}") as terminal:
        terminal.prompt()
        assert terminal.say("Once") == terminal.say("Once") == net.generate("Once", regex="[a-z]{30}")
        terminal.type_and_wait(b"x")
        terminal.process.terminate()
        assert terminal.exit_code() == 128 + signal.SIGTERM


def test_bad_flags_are_refused_before_the_first_prompt(folder):
    with Terminal(folder, "--regex", "(") as terminal:
        assert "regex cannot be enforced" in terminal.read_until(rb"\n")
        assert terminal.exit_code() == 2


def test_a_corpus_gets_the_reply_that_each_row_has_alone(net, tmp_path):
    texts = ["Why?", "Too long. " * CONTEXT, "And then?"]
    options = {"max_new_tokens": 8, "temperature": 0.8, "seed": 3}
    rows = corpus_rows(net, {"text": texts}, tmp_path, system="Be brief.", **options)
    assert "tokens" in rows.pop(1)["error"]
    for row in rows:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": row["text"]}]
        expected = net.generate(messages, **options), net.reply(messages, **options).finish_reason
        assert (row["reply"], row["finish_reason"]) == expected
    with pytest.raises(InputError, match="top_k"):
        corpus_rows(net, {"text": texts}, tmp_path, top_k=3)

    (schema := tmp_path / "schema.json").write_text('{"enum": ["yes", "no"]}')
    (row,) = corpus_rows(net, {"text": ["Why?"]}, tmp_path, json_schema=schema)
    assert json.loads(row["reply"]) in ("yes", "no")
    assert opcarve.Predictor(net.folder, json_schema=schema).options == {"json_schema": schema.read_text()}
