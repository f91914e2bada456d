"""Models from a hub, which here is a small server on loopback with a cache of its own."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import peft
import pytest
import torch
import transformers
from huggingface_hub import constants, hf_api

import opcarve
from capture.sources.adapters import train
from capture.sources.mapping import map_everything
from capture.sources.weights.quantised_checkpoints import logits
from opcarve.capture.sources import hub
from opcarve.errors import InputError
from opcarve.tasks.shared.checkpoint import Checkpoint
from tasks import saved_models
from tasks.generate import checkpoints
from tasks.recipes import edit_json, recipe_of

NAME, COMMIT = "local/model", "c0ffee" * 6 + "0000"
SIZES = checkpoints.SIZES | {"num_hidden_layers": 1, "max_position_embeddings": 32}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _content(self, path):
        folder = self.server.folder
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        if not path.startswith("/api/"):
            self.server.fetched.add(name := path.split("/", 5)[-1])
            return files[name].read_bytes() if name in files else None
        if "/tree/" not in path:
            return json.dumps({"id": NAME, "sha": COMMIT}).encode()
        under = path.partition("/tree/")[2].partition("/")[2]
        listed = [
            {"type": "file", "path": name, "size": file.stat().st_size, "oid": "0"} for name, file in files.items()
        ]
        return json.dumps([entry for entry in listed if entry["path"].startswith(under)]).encode()

    def do_GET(self):
        content = self._content(unquote(urlparse(self.path).path)) if self.server.status == 200 else b""
        self.send_response(404 if content is None else self.server.status)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content or b"")

    do_HEAD = do_GET


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.status, server.fetched = tmp_path / "repository", 200, set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        hub.commit_of.cache_clear()
        yield server
        server.shutdown()
        hub.commit_of.cache_clear()


def test_named_chat_templates_and_shards_of_any_name_are_fetched(server):
    templates = {"default": "{{ messages[0].content }}", "tool_use": "TOOLS {{ tools | tojson }}"}
    model = checkpoints.save(server.folder, "llama", SIZES, chat_template=templates)
    (server.folder / "model.safetensors").unlink()
    model.save_pretrained(server.folder, max_shard_size="40KB")
    index = server.folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"part[1]-0'))
    for shard in server.folder.glob("model-0*"):
        shard.rename(shard.with_name(shard.name.replace("model", "part[1]")))
    (server.folder / "pytorch_model.bin").write_text("Another form of the weights.")
    recipe = recipe_of(f"hf:{NAME}", "generate")
    assert recipe.settings["chat"]["tool_use"] == templates["tool_use"] and "pytorch_model.bin" not in server.fetched
    assert torch.equal(recipe.entries["decode"].module.model.lm_head.weight, model.lm_head.weight)


def test_a_refusal_comes_before_the_weights_are_fetched(server):
    checkpoints.save(server.folder, "llama", SIZES, generation={"guidance_scale": 2})
    with pytest.raises(InputError, match="--ignore guidance_scale"):
        recipe_of(f"hf:{NAME}", "generate")
    assert "model.safetensors" not in server.fetched


@pytest.mark.parametrize(("status", "remedy"), [(401, "hf auth login"), (403, "hf auth login"), (429, "again later")])
def test_a_full_cache_serves_when_the_hub_refuses(server, status, remedy):
    model = checkpoints.save(server.folder, "llama", SIZES)
    server.status = status
    with pytest.raises(InputError, match=remedy):
        Checkpoint(f"hf:{NAME}")
    server.status = 200
    Checkpoint(f"hf:{NAME}").load_model()
    server.status = status
    hub.commit_of.cache_clear()
    assert torch.equal(Checkpoint(f"hf:{NAME}").load_model().lm_head.weight, model.lm_head.weight)


def test_a_cache_that_cannot_say_how_the_model_pools_is_refused(server, monkeypatch):
    saved_models.write_json(saved_models.bert(server.folder) / "modules.json", [])
    transformers.AutoModel.from_pretrained(NAME), transformers.AutoTokenizer.from_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"does not say whether local/model has modules\.json"):
        recipe_of(f"hf:{NAME}", "embed")


def test_a_build_records_the_commit(server, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1, "image_size": 16}
    transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained(server.folder)
    opcarve.build(f"hf:{NAME}", out=tmp_path / "out")
    assert json.loads((tmp_path / "out/manifest.json").read_text())["commit"] == COMMIT


def test_an_adapter_on_the_hub_needs_no_config_of_its_own(server, tmp_path):
    checkpoints.save(tmp_path / "base", "llama", SIZES)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    trained = train(model, peft.LoraConfig(target_modules=["q_proj"]), server.folder)
    torch.testing.assert_close(logits(Checkpoint(f"hf:{NAME}").load_model()), logits(trained), rtol=1e-4, atol=1e-4)


def test_an_adapter_fetches_its_base_from_the_hub(server, tmp_path):
    model = checkpoints.save(server.folder, "llama", SIZES)
    (server.folder / "model.safetensors").unlink()
    model.save_pretrained(server.folder, max_shard_size="40KB")
    trained = train(model, peft.LoraConfig(target_modules=["q_proj"]), tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=NAME)
    merged = Checkpoint(tmp_path / "adapter").load_model()
    torch.testing.assert_close(logits(merged), logits(trained), rtol=1e-4, atol=1e-4)


def test_a_shard_that_the_hub_lacks_is_named(server):
    model = checkpoints.save(server.folder, "llama", SIZES)
    (server.folder / "model.safetensors").unlink()
    model.save_pretrained(server.folder, max_shard_size="40KB")
    (shard := min(server.folder.glob("model-0*"))).unlink()
    with pytest.raises(InputError, match=f"{NAME} lacks the shard {shard.name}"):
        Checkpoint(f"hf:{NAME}").load_model()


def test_a_download_that_cannot_fit_is_refused_before_it_begins(server, tmp_path, monkeypatch):
    model = checkpoints.save(server.folder, "llama", SIZES)
    (server.folder / "model.safetensors").unlink()
    model.save_pretrained(server.folder, max_shard_size="40KB")
    shards = sorted(server.folder.glob("model-0*"))
    total = sum(shard.stat().st_size for shard in shards)
    map_everything(monkeypatch)
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)._replace(free=total)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(InputError, match=f"{total / 1e6:.3g} MB for the download, .* with HF_HOME or -o"):
            opcarve.build(f"hf:{NAME}", out=tmp_path / "out")
    assert server.fetched.isdisjoint(shard.name for shard in shards)
    hub.download_files(NAME, [shards[0].name])
    assert hub.bytes_to_download(NAME) <= total - shards[0].stat().st_size
    hub.download(NAME)
    assert hub.bytes_to_download(NAME) == 0
