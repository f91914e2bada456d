"""Seeded checkpoints in each quantised form, written by the form's own library or else from its specification."""

import json
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from tasks.generate import checkpoints
from tasks.recipes import edit_json

SIZES = checkpoints.SIZES | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
TOKENS = torch.tensor([checkpoints.seeded_tokens(9)])


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


def edit_tensors(path, change):
    """Rewrite a safetensors file after `change` has edited its dict of tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def edit_quantisation(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


def pack_rows(codes, bits):
    """Write each row as one long number, with its first code lowest, and cut that into int32 words."""
    numbers = [sum(code << bits * place for place, code in enumerate(row)) for row in codes.tolist()]
    words = [[number >> start & 0xFFFFFFFF for start in range(0, codes.shape[1] * bits, 32)] for number in numbers]
    return torch.tensor(words).to(torch.int32)


def _seeded_integers(shape, bits, group_size, *, is_shuffled=False, is_symmetric=False):
    """Return codes, zero points, scales and groups, and the weight of [outputs, inputs] that they stand for."""
    outputs, inputs = shape
    groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    groups = groups[torch.randperm(inputs)] if is_shuffled else groups
    codes = torch.randint(2**bits, shape)
    zero_points = torch.randint(2**bits, (outputs, int(groups.max()) + 1))
    if is_symmetric:
        zero_points.fill_(2 ** (bits - 1))
    scales = ((torch.rand(zero_points.shape) + 0.5) / 2 ** (bits + 1)).half()
    weight = torch.stack([(codes[:, n] - zero_points[:, g]) * scales[:, g].float() for n, g in enumerate(groups)], 1)
    return codes, zero_points, scales, groups, weight


def gptq_layer(name, shape, settings):
    bits = 8 if settings.get("dynamic") and "mlp" in name else settings["bits"]
    codes, zero_points, scales, groups, weight = _seeded_integers(
        shape, bits, settings["group_size"], is_shuffled=settings.get("desc_act"), is_symmetric=settings.get("sym")
    )
    stored_zero_points = zero_points if settings.get("checkpoint_format") == "gptq_v2" else (zero_points - 1) % 2**bits
    parts = {"qweight": pack_rows(codes, bits).T, "qzeros": pack_rows(stored_zero_points.T, bits), "scales": scales.T}
    return parts | {"g_idx": groups.int(), "bias": torch.zeros(len(codes)).half()}, weight


def awq_layer(name, shape, settings):
    codes, zero_points, scales, _, weight = _seeded_integers(shape, 4, settings["group_size"])
    if settings["version"] == "gemv":
        padded = partial(torch.nn.functional.pad, pad=(0, 32 - scales.shape[1]))
        parts = {"qweight": pack_rows(codes, 4), "qzeros": pack_rows(padded(zero_points), 4), "scales": padded(scales)}
        return parts, weight
    order = [word + place for word in range(0, len(codes), 8) for place in (0, 2, 4, 6, 1, 3, 5, 7)]
    parts = {"qweight": pack_rows(codes[order].T, 4), "qzeros": pack_rows(zero_points[order].T, 4), "scales": scales.T}
    return parts, weight


def fp8_layer(name, shape, settings):
    codes = (torch.randn(shape) * 60).clamp(-448, 448).to(torch.float8_e4m3fn)
    is_by_row = settings["quant_method"] == "fbgemm_fp8"
    height, width = settings.get("weight_block_size") or (1 if is_by_row else shape[0], shape[1])
    scales = (torch.rand(-(-shape[0] // height), -(-shape[1] // width)) + 0.5) / 300
    stored = scales
    if settings["quant_method"] == "mxfp8":
        stored = torch.randint(117, 121, scales.shape, dtype=torch.uint8)
        scales = 2.0 ** (stored.int() - 127)
    weight = codes.float() * torch.kron(scales, torch.ones(height, width))[: shape[0], : shape[1]]
    if settings.get("activation_scheme") == "static":
        return {"weight": codes, "weight_scale": stored.squeeze(), "input_scale": torch.tensor(0.1)}, weight
    return {"weight": codes, "weight_scale" if is_by_row else "weight_scale_inv": stored}, weight


def quantise(folder, settings, loader=transformers.AutoModelForCausalLM):
    """Give a saved model's inner matrices seeded codes, and return the float model that has their values."""
    write_layer = {"gptq": gptq_layer, "awq": awq_layer}.get(settings["quant_method"], fp8_layer)
    is_transposed = json.loads((folder / "config.json").read_text())["model_type"] == "gpt2"
    quantised = {}

    def replace_matrices(tensors):
        torch.manual_seed(0)
        for name in [name for name, tensor in tensors.items() if ".0." in name and tensor.ndim == 2]:
            if name.endswith(".gate.weight"):  # The router of a mixture of experts stays in floats.
                continue
            layer, shape = name.removesuffix("weight"), tensors[name].shape
            parts, weight = write_layer(name, tuple(shape[::-1] if is_transposed else shape), settings)
            tensors[name] = weight.T if is_transposed else weight
            quantised[name] = {layer + part: tensor for part, tensor in parts.items()}

    def store_codes(tensors):
        for name, parts in quantised.items():
            del tensors[name]
            tensors |= parts | tensors

    edit_tensors(folder / "model.safetensors", replace_matrices)
    reference = loader.from_pretrained(folder, disable_mmap=True)
    edit_tensors(folder / "model.safetensors", store_codes)
    edit_json(folder / "config.json", quantization_config=settings)
    return reference


def compress(folder, groups, *, is_rounded=True, dtype=torch.float32):
    """Save a seeded Llama through compressed-tensors, and return the model as that library has quantised it."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = checkpoints.save(folder, "llama", SIZES).to(dtype).requires_grad_(False)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        blocks = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        least, most = (extreme.view(layer.weight_scale.shape) for extreme in (blocks.amin((1, 3)), blocks.amax((1, 3))))
        global_scale = getattr(layer, "weight_global_scale", None)
        if global_scale is not None:
            global_scale.data.copy_(generate_gparam(least.min(), most.max()))
        scales, zero_points = calculate_qparams(least, most, layer.quantization_scheme.weights, global_scale)
        layer.weight_scale.data.copy_(scales)
        layer.weight_zero_point.data.copy_(zero_points)
    compressor = ModelCompressor.from_pretrained_model(model, None if is_rounded else "dense")
    if is_rounded:
        compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return model
