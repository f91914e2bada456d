"""`opcarve serve` as a process, what it refuses to start with, and the builds that it keeps in the cache."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import openai
import pytest

import opcarve
from opcarve.api import cached_builds
from opcarve.api.cache import cache
from opcarve.api.serve import _access, _sources_by_name
from opcarve.errors import InputError
from serving.wire import ask, begin, metric, wait_until, wav
from tasks.generate.reply_styles import QUESTION

WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, transformers=None); from opcarve.cli.app import main; main()"
)
LONG_REPLIES = {"model": "chat", "prompt": "a", "max_tokens": 2000, "ignore_eos": True, "temperature": 1}


@contextmanager
def serving(*arguments, **environment):
    """Start the command where torch cannot be imported, and yield its process and what it says that it serves."""
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve", *map(str, arguments), "--port", "0", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:
        try:
            document = ""
            while not document.endswith("\n}\n"):
                line = process.stdout.readline()
                assert line, process.stderr.read()
                document += line
            yield process, json.loads(document)
        finally:
            process.kill()


def test_the_command_serves_without_torch_and_finishes_its_requests_at_sigterm(builds, networks, tmp_path):
    (tmp_path / "key").write_text("\ufeffsesame\r\n")
    models = [builds["chat"], f"org/find={builds['search']}", builds["speech"]]
    with serving(*models, "--api-key-file", tmp_path / "key") as (process, served):
        assert [model["id"] for model in served["models"]] == ["chat", "org/find", "speech"] and served["needs_key"]
        client = openai.OpenAI(base_url=served["url"] + "/v1", api_key="sesame", max_retries=0)
        assert client.models.retrieve("org/find").task == "embed"
        (item,) = client.embeddings.create(model="org/find", input="a").data
        np.testing.assert_array_equal(item.embedding, networks["search"].embed("a"))
        text = client.audio.transcriptions.create(model="speech", file=("a", wav(0.5))).text
        assert text == networks["speech"].transcribe(wav(0.5))

        options = {"max_tokens": 1500, "extra_body": {"min_tokens": 1500}, "stream": True}
        stream = iter(client.chat.completions.create(model="chat", messages=QUESTION, **options))
        next(stream)
        process.send_signal(signal.SIGTERM)
        reply = networks["chat"].reply(QUESTION, max_new_tokens=1500, min_new_tokens=1500)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == reply.text
        assert process.communicate(timeout=30) == ("", "") and process.returncode == 0


def test_a_second_signal_drops_what_is_in_flight(builds):
    with (
        serving(builds["chat"], "--threads", 1) as (process, served),
        begin(served["url"], "/v1/completions", LONG_REPLIES | {"n": 256}) as connection,
    ):
        wait_until(lambda: metric(served["url"], "running_sequences"))
        process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            wait_until(lambda: ask(served["url"], "/health").status != 200)
        assert process.poll() is None
        process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=30)[1] == "opcarve: terminated; nothing is half-written\n"
        assert process.returncode == 128 + signal.SIGTERM and connection.recv(99) == b""


def test_a_port_in_use_is_one_line_and_comes_before_any_build(cli, server):
    port = server.url.rpartition(":")[2]
    done = cli("serve", "hf:never/fetched", "--port", port)
    assert (done.returncode, done.stdout) == (2, "")
    assert (
        done.stderr == f"opcarve: port {port} of 127.0.0.1 is in use; stop what is using it, or give another --port\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", "--host", "0.0.0.0"], "needs an API key; set OPCARVE_API_KEY"),
        (["search", "--api-key-file", "missing"], "cannot read the API key"),
        (["search", "--api-key-file", "search/task.json"], "holds no API key"),
        (["search", "--allow-origin", "*"], "give one site"),
        (["search", "--allow-host", "http://a/"], "give one name"),
        (["search", "--port", "70000"], "give 1 to 65535"),
        (["search", "--max-sequences", "0"], "give 1 to 256"),
        (["search", "--max-requests", "0"], "give 1 or more"),
        (["search", "--cache-size", "much"], "is not a size"),
        (["search", "--precision", "int8"], "go with hf:ID"),
        (["search", "search=chat"], "are both called search"),
        (["=search"], "write NAME=MODEL"),
        (["hf:never/fetched", "missing"], "missing does not exist"),
        (["models/chat"], "write hf:models/chat"),
    ],
)
def test_a_bad_start_is_one_message(cli, builds, monkeypatch, arguments, message):
    monkeypatch.chdir(builds["search"].parent)
    monkeypatch.delenv("OPCARVE_API_KEY", raising=False)
    done = cli("serve", "--port", 0, *arguments)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_a_key_comes_from_the_environment_and_an_empty_one_is_refused(builds, monkeypatch):
    monkeypatch.setenv("OPCARVE_API_KEY", "sesame")
    with opcarve.serve(builds["search"], port=0, threads=1) as server:
        statuses = [ask(server.url, "/v1/models", Authorization=f"Bearer {key}").status for key in ("sesame", "")]
    assert statuses == [200, 401]
    with pytest.raises(InputError, match="has been closed"):
        server.networks["search"].embed("a")
    monkeypatch.setenv("OPCARVE_API_KEY", "")
    with pytest.raises(InputError, match="OPCARVE_API_KEY holds no API key"):
        opcarve.serve(builds["search"], port=0)


def test_away_from_loopback_the_key_protects_any_host_unless_some_are_named():
    assert _access("::", "::", "key", (), ()).hosts is None
    assert "models.test" in _access("::", "::", "key", ["models.test:80"], ()).hosts


def test_a_models_id_is_its_name_its_folders_or_its_id(tmp_path):
    (tmp_path / "lr=3").mkdir()
    given = ["out/chat/", "a=out/chat", "hf:org/model@v1", "b=hf:org/model", tmp_path / "lr=3"]
    assert list(_sources_by_name(given)) == ["chat", "a", "org/model@v1", "b", "lr=3"]


def test_an_hf_model_is_built_once_and_again_if_it_changes_or_its_build_is_damaged(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("OPCARVE_CACHE_DIR", str(tmp_path / "cache"))
    model, built = shutil.copytree(builds["ranker"].parent / "models/ranker", tmp_path / "tiny"), []

    def copy_the_build(_model, flags, out):
        built.append(flags)
        shutil.copytree(builds["ranker"], out)

    def builds_after_starting(**options):
        with opcarve.serve(f"hf:{model}", port=0, threads=1, **options) as server:
            assert ask(server.url, "/v1/classify", {"model": "tiny", "input": "a"}).status == 200
        return len(built)

    monkeypatch.setattr(cached_builds, "_build", copy_the_build)
    assert builds_after_starting() == builds_after_starting(precision="float32") == 1
    next((tmp_path / "cache").rglob("task.json")).write_text("{")
    assert builds_after_starting() == builds_after_starting() == 2
    assert builds_after_starting(precision="int8") == 3 and built[-1] == ["--precision", "int8"]
    (model / "config.json").write_text((model / "config.json").read_text() + "\n")
    assert builds_after_starting() == 4
    assert [section.entries for section in cache().sections if section.name == "served"] == [3]


@pytest.mark.sweep
def test_an_hf_model_is_built_in_a_process_of_its_own_with_progress(builds, networks, tmp_path, cli):
    model = f"hf:{builds['ranker'].parent / 'models/ranker'}"
    for is_first in (True, False):
        with serving(model, OPCARVE_CACHE_DIR=str(tmp_path)) as (process, served):
            ranking = ask(served["url"], "/rerank", {"query": "a", "texts": ["b", "c"]}).json
            assert ranking == networks["ranker"].rank("a", ["b", "c"])
            process.terminate()
            assert ("verif" in process.communicate(timeout=30)[1]) == is_first
    failed = cli("serve", model, "--precision", "int3", "--port", 0)
    assert failed.returncode == 2 and "unknown --precision" in failed.stderr and "and serve DIR" in failed.stderr
