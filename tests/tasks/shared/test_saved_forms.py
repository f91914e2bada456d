"""Every task takes adapters and quantised checkpoints, and so does the reference that it is verified against."""

import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import opcarve
from capture.sources.adapters import train
from capture.sources.weights.quantised_checkpoints import SIZES, compress, logits, quantise
from opcarve.tasks.shared.checkpoint import Checkpoint
from tasks import saved_models
from tasks.generate import checkpoints
from tasks.recipes import recipe_of, refused

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:You passed `quantization_config`")

TEXT = "The ferry leaves at nine."
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm"}


def lora(*targets, **settings):
    return peft.LoraConfig(r=2, target_modules=list(targets), **settings)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_classifier_that_is_an_adapter_on_a_quantised_encoder_builds(tmp_path):
    base = saved_models.bert(tmp_path / "base")
    encoder = quantise(base, AWQ, transformers.AutoModel)
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(**encoder.config.to_diff_dict(), num_labels=3)
    )
    model.bert, model.name_or_path = encoder, str(base)
    trained = train(model, lora("query", task_type="SEQ_CLS"), tmp_path / "adapter")
    before = files_of(base) | files_of(tmp_path / "adapter")
    opcarve.build(tmp_path / "adapter", task="auto", out=tmp_path / "out")
    assert files_of(base) | files_of(tmp_path / "adapter") == before
    inputs = transformers.AutoTokenizer.from_pretrained(base)(TEXT, return_tensors="pt", truncation=True)
    expected = trained(**inputs).logits.softmax(-1)[0].tolist()
    with opcarve.load(tmp_path / "out") as network:
        scores = {answer["label"]: answer["score"] for answer in network.classify(TEXT, top_k=3)}
    assert [scores[f"LABEL_{n}"] for n in range(3)] == pytest.approx(expected, abs=1e-5)


def test_an_embedder_and_its_reference_take_the_adapter_that_sentence_transformers_saves(tmp_path):
    embedder = SentenceTransformer(str(saved_models.bert(tmp_path / "base")), device="cpu")
    unadapted = embedder.encode(TEXT, convert_to_tensor=True)
    embedder.add_adapter(lora("query", "value", init_lora_weights=False, task_type="FEATURE_EXTRACTION"))
    embedder.save(str(tmp_path / "adapter"), create_model_card=False)
    expected = embedder.encode(TEXT, convert_to_tensor=True)
    assert not torch.allclose(expected, unadapted, atol=1e-3)
    checkpoint = Checkpoint(tmp_path / "adapter")
    checkpoint.load_model("AutoModel")
    with checkpoint.reference_folder() as folder:
        torch.testing.assert_close(
            SentenceTransformer(folder, device="cpu").encode(TEXT, convert_to_tensor=True), expected
        )
    (entry,) = recipe_of(tmp_path / "adapter", "embed").entries.values()
    inputs = checkpoint.tokenizer(TEXT, return_tensors="pt", truncation=True)
    torch.testing.assert_close(entry.module(**inputs)[0], expected)


def test_an_adapter_takes_from_its_base_the_settings_that_it_lacks(tmp_path):
    checkpoints.save(tmp_path / "base", "llama", SIZES, generation={"repetition_penalty": 1.5}, chat_template="base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    unadapted, trained = logits(model), train(model, lora("q_proj"), tmp_path / "adapter")
    checkpoint = Checkpoint(tmp_path / "adapter")
    merged = checkpoint.load_model()
    torch.testing.assert_close(logits(merged), logits(trained), rtol=1e-4, atol=1e-4)
    assert merged.generation_config.repetition_penalty == 1.5 and checkpoint.tokenizer.chat_template == "base"

    checkpoints.tokenizer().save_pretrained(tmp_path / "adapter")
    checkpoint = Checkpoint(tmp_path / "adapter", ignore=["adapter"])
    assert checkpoint.tokenizer.chat_template is None and not checkpoint.has_file("chat_template.jinja")
    assert torch.equal(logits(checkpoint.load_model()), unadapted) and checkpoint.audit.ignored == ("adapter",)
    with checkpoint.reference_folder() as folder:
        assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(folder)), unadapted)


def test_speech_and_pictures_take_their_processors_from_the_base(tmp_path):
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(saved_models.whisper(tmp_path / "whisper"))
    train(whisper, lora("q_proj"), tmp_path / "speech")
    assert recipe_of(tmp_path / "speech", "auto").settings == recipe_of(tmp_path / "whisper", "transcribe").settings

    resnet = saved_models.resnet(tmp_path / "resnet", transformers.ConvNextImageProcessor(size={"shortest_edge": 32}))
    model = transformers.AutoModelForImageClassification.from_pretrained(
        resnet, num_labels=3, ignore_mismatched_sizes=True
    )
    trained = train(model, lora("convolution", modules_to_save=["classifier"]), tmp_path / "pictures")
    (entry,) = recipe_of(tmp_path / "pictures", "auto").entries.values()
    pixels = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(entry.module(pixels), trained(pixels).logits)


def test_quantised_activations_are_refused_unless_they_are_ignored(tmp_path):
    compress(tmp_path, {"FP8_DYNAMIC": ["Linear"]})
    with refused("input_activations"):
        Checkpoint(tmp_path).load_model()
    weights_alone = transformers.CompressedTensorsConfig(dequantize=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=weights_alone)
    torch.testing.assert_close(logits(Checkpoint(tmp_path, ["input_activations"]).load_model()), logits(reference))


def test_a_language_model_in_gptq_builds_and_gives_the_replies_of_its_decoded_weights(tmp_path):
    checkpoints.save(tmp_path / "model", "llama", SIZES)
    reference = quantise(tmp_path / "model", {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True})
    opcarve.build(tmp_path / "model", task="generate", max_length=32, out=tmp_path / "out")
    prompt = checkpoints.seeded_tokens(9)
    with opcarve.load(tmp_path / "out") as network:
        assert network.reply(prompt, max_new_tokens=8).tokens == checkpoints.reply(reference, prompt, max_new_tokens=8)
