"""transformers on torch, in float32."""

from pathlib import Path
from typing import Any

from opcarve.benchmarking.tasks.peers import Job, Session, TaskPeer


def _classifier(job: Job) -> Session:
    from transformers import pipeline

    if isinstance(job.inputs[0], Path):
        of_pictures = pipeline("image-classification", str(job.model), dtype="float32", device="cpu")
        return Session(lambda paths: [best["label"] for (best,) in of_pictures(list(map(str, paths)), top_k=1)])
    of_texts = pipeline("text-classification", str(job.model), dtype="float32", device="cpu")

    def classify(texts: list[Any]) -> list[str]:
        inputs = [each if isinstance(each, str) else {"text": each[0], "text_pair": each[1]} for each in texts]
        return [best["label"] for best in of_texts(inputs, truncation=True)]

    return Session(classify)


def _generator(job: Job) -> Session:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    has_encoder = AutoConfig.from_pretrained(job.model).is_encoder_decoder
    model = (AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM).from_pretrained(job.model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(job.model)

    def reply(prompt: str, tokens: int) -> Any:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        whole = model.generate(ids, do_sample=False, num_beams=1, min_new_tokens=tokens, max_new_tokens=tokens)
        return tokenizer.decode(whole[0, -tokens:], skip_special_tokens=True)

    return Session(lambda prompts, tokens: [reply(prompt, tokens) for prompt in prompts])


def _transcriber(job: Job) -> Session:
    from transformers import pipeline

    recognizer = pipeline("automatic-speech-recognition", str(job.model), dtype="float32", device="cpu")
    window = 30 * recognizer.feature_extractor.sampling_rate

    def options(is_long: bool) -> dict[str, Any]:
        if not recognizer.model.can_generate():
            return {"chunk_length_s": 30} if is_long else {}
        return {"generate_kwargs": {"num_beams": 1}, "return_timestamps": is_long}

    return Session(lambda sounds: [recognizer(each, **options(len(each) > window))["text"] for each in sounds])


def load(job: Job, _: Path) -> Session:
    return {"classify": _classifier, "generate": _generator, "transcribe": _transcriber}[job.task](job)


PEER = TaskPeer(distribution="transformers", load=load, settings=lambda _: "float32 on torch")
