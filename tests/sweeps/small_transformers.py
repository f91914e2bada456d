"""Makes each model type of the installed transformers small, from its default config and with seeded weights."""

import inspect
import itertools

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

MAX_PARAMETERS = 60_000_000
TOKENS = 12


def _limits(**names_by_limit):
    """Turn `to_2="a b"` into `{"a": 2, "b": 2}`."""
    return {name: int(limit.removeprefix("to_")) for limit, names in names_by_limit.items() for name in names.split()}


LAYERS = _limits(
    to_2="num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers"
)
COUNTS = _limits(
    to_1="n_group topk_group first_k_dense_replace num_dense_layers",
    to_2="num_experts_per_tok moe_topk moe_k top_k_experts num_selected_experts",
    to_4="num_experts num_local_experts n_routed_experts moe_num_experts",
    to_20="num_queries",
    to_48="intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff d_inner n_inner ffn_hidden_size mlp_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "dim_feedforward expert_ffn_hidden_size dense_intermediate_size",
    to_512="vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size",
)
WIDTHS = _limits(
    to_4="num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_kv_heads attention_heads linear_num_key_heads linear_num_value_heads",
    to_8="qk_rope_head_dim rotary_dim",
    to_16="head_dim d_kv d_head qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank kv_channels "
    "linear_key_head_dim linear_value_head_dim",
    to_64="hidden_size d_model n_embd embed_dim dim emb_dim embedding_size projection_dim word_embed_proj_dim "
    "audio_hidden_size",
)
PICTURES = _limits(to_64="image_size")
WIDE_HEADS = _limits(to_2="num_attention_heads num_key_value_heads", to_256="hidden_size")
WAYS = (
    LAYERS | COUNTS | WIDTHS | PICTURES,
    LAYERS | COUNTS | WIDTHS,
    LAYERS | COUNTS | WIDE_HEADS,
    LAYERS | COUNTS,
    COUNTS | WIDTHS,
    COUNTS,
)
"""Each way holds upper limits on a config's fields. A model is made in the first way in which eager runs it."""


def names():
    return list(MODEL_MAPPING_NAMES)


def _one_of_each_kind(per_layer, count):
    kinds = [kind for kind, _ in itertools.groupby(per_layer)][:count]
    return kinds if len(kinds) == count else per_layer[:count]


def _set_by_parent(config):
    """Return the fields in which a part's config differs from its class's defaults, and which follow from no size."""
    defaults = type(config)().to_dict()
    derived = "layer_types", "stage_names", "model_type", "transformers_version"
    return {
        name: value for name, value in config.to_dict().items() if value != defaults.get(name) and name not in derived
    }


def _shrunk(config, limits):
    """Return a config, and those of its parts, with the limits applied."""
    if isinstance(config, transformers.TimmBackboneConfig):
        stages = {"hidden_sizes": [16, 24, 32, 48], "depths": [1] * 4, "out_indices": config.out_indices}
        return transformers.ResNetConfig(embedding_size=16, **stages)
    fields = config.to_dict()
    layers = {fields[name] for name in LAYERS.keys() & fields.keys() & limits.keys() if type(fields[name]) is int}
    changes = _set_by_parent(config)
    for name, value in fields.items():
        if isinstance(getattr(config, name, None), transformers.PreTrainedConfig):
            changes[name] = _shrunk(getattr(config, name), limits)
        elif type(value) is int and name in limits:
            changes[name] = min(value, limits[name])
        elif value is None and name in ("head_dim", "num_key_value_heads") and name in limits:
            changes[name] = limits[name]
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value >= limits["vocab_size"]:
            changes[name] = limits["vocab_size"] - 1 - value % 64
        elif name == "depths" and isinstance(value, list | tuple):
            changes[name] = [min(depth, 2) if type(depth) is int else depth for depth in value]
        elif isinstance(value, list) and len(value) in layers and len(value) > 4:
            changes[name] = _one_of_each_kind(value, 2)
    return type(config)(**changes)


def _candidate_inputs(model):
    """Yield sets of inputs to try, the fullest first."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 64
    area = (side, side) if isinstance(side, int) else tuple(side[-2:])
    channels, bands = getattr(vision, "num_channels", 3), getattr(config, "num_mel_bins", 80)
    context_length = min(getattr(config, "context_length", None) or 64, 512)
    text = {"input_ids": torch.randint(3, 24, (1, TOKENS)), "attention_mask": torch.ones(1, TOKENS, dtype=torch.int64)}
    text["attention_mask"][0, -2:] = 0
    non_text = [
        {"pixel_values": torch.randn(1, channels, *area)},
        {"pixel_values": torch.randn(1, getattr(config, "num_frames", 2), channels, *area)},
        {"input_values": torch.randn(1, 4000)},
        {"input_values": torch.randn(1, 1, 4000)},
        {"input_values": torch.randn(1, getattr(config, "max_length", None) or 64, bands)},
        {"input_features": torch.randn(1, bands, 2 * getattr(config, "max_source_positions", 32))},
        {"input_features": torch.randn(1, 64, getattr(config, "feature_projection_input_dim", bands))},
        {"pixel_values_videos": torch.randn(1, getattr(config, "num_frames", 2), channels, *area)},
        {"past_values": torch.randn(1, context_length)},
        {"past_values": torch.randn(1, context_length, getattr(config, "num_input_channels", 1))},
    ]
    target = {name: torch.randint(3, 24, (1, 5)) for name in ("decoder_input_ids", "qformer_input_ids")}
    for inputs in (*(text | inputs for inputs in non_text), text, *non_text):
        if all(name in accepted for name in inputs.keys() - {"attention_mask"}):
            yield {name: value for name, value in (inputs | target).items() if name in accepted}


def _without_cache(config):
    config.use_cache = False
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            _without_cache(part)
    return config


def candidates(name):
    """Return functions that each give a model and sets of keyword inputs to try on it."""

    def make(limits):
        config = _without_cache(_shrunk(transformers.AutoConfig.for_model(name), limits))
        with torch.device("meta"):
            if (count := transformers.AutoModel.from_config(config).num_parameters()) > MAX_PARAMETERS:
                raise ValueError(f"it still has {count} parameters")
        model = transformers.AutoModel.from_config(config, dtype=torch.float32)
        return model, _candidate_inputs(model)

    transformers.logging.set_verbosity_error()
    return [lambda limits=limits: make(limits) for limits in WAYS]
