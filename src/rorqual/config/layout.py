"""The layout of config.json: which keys are read, which must have one value, and which are harmless.

A key that is none of these could change the mathematics, so it is refused rather than ignored.
"""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields
from typing import Any

from rorqual.config.rules import show
from rorqual.errors import ModelError

MODEL_TYPE = "deepseek_v41"

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "image_token_id")
_QUANTISATION = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [32, 32],
    "scale_fmt": "ue8m0",
    "expert_dtype": "fp4",
}
_TEXT = {
    "model_type": "deepseek_v41_text",
    "num_key_value_heads": 1,
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
}
_VISION = {"model_type": "deepseek_v41_vision"}
_DTYPE = {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
# Keys of related models, at the values that turn their features off.
_TEXT_NEUTRAL = {"n_group": 1, "topk_group": 1, "mlp_bias": False, "first_k_dense_replace": 0, "num_hash_layers": 0}
_METADATA = frozenset(
    """
    architectures auto_map transformers_version name_or_path name description comment note notes remarks license
    version use_cache initializer_range return_dict output_attentions output_hidden_states output_router_logits
    id2label label2id problem_type chunk_size_feed_forward is_encoder_decoder gradient_checkpointing
    router_aux_loss_coef aux_loss_alpha seq_aux ep_size pretraining_tp
    """.split()  # noqa: SIM905
)


def text_fields(document: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """The arguments of `Config`, with `rope_scaling` still as it is in the file."""
    document = _object(document, "the config")
    if document.get("model_type") != MODEL_TYPE:
        raise ModelError(
            f"model_type is {show(document.get('model_type'))}, but rorqual runs only "
            f'"{MODEL_TYPE}" (DeepSeek-V4.1) checkpoints.'
        )
    quantisation = _object(document.get("quantization_config"), "quantization_config")
    _read(quantisation, "quantization_config.", (), _QUANTISATION | {"fmt": "e4m3"})
    _require(quantisation, "quantization_config.", ("quant_method", "weight_block_size"))

    text = _object(document.get("text_config"), "text_config")
    names = [field.name for field in fields(kind) if field.name != "vision"]
    _check_top_level(document, text, names)
    values = _read(text, "text_config.", names, _TEXT | _TEXT_NEUTRAL | _DTYPE)
    values |= {key: document[key] for key in _TOKEN_IDS if document.get(key) is not None}
    _require(values, "", ("bos_token_id", "eos_token_id"))
    values.setdefault("pad_token_id", values["eos_token_id"])
    _require(values, "text_config.", _mandatory(kind))
    for switch, prefix in (("engram_layer_ids", "engram_"), ("num_nextn_predict_layers", "dspark_")):
        if values.get(switch):
            _require(values, "text_config.", [name for name in names if name.startswith(prefix)])
    if values.get("candidate_topk_blocks"):
        _require(values, "text_config.", ("candidate_source_layer_id",))
    return values


def rope_fields(section: object, kind: type) -> dict[str, Any]:
    values = _read(
        _object(section, "rope_scaling"), "rope_scaling.", _names(kind), {"rope_type": "yarn", "type": "yarn"}
    )
    _require(values, "rope_scaling.", _mandatory(kind))
    return values


def vision_fields(section: object, kind: type) -> dict[str, Any]:
    values = _read(_object(section, "vision_config"), "vision_config.", _names(kind), _VISION | _DTYPE)
    _require(values, "vision_config.", _mandatory(kind))
    return values


def document(values: dict[str, Any]) -> dict[str, Any]:
    """config.json for the fields of a `Config`."""
    text: dict[str, Any] = {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}
    text["rope_scaling"] = {"rope_type": "yarn", **text["rope_scaling"]}
    vision = text.pop("vision")
    token_ids = {key: text.pop(key) for key in _TOKEN_IDS}
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": MODEL_TYPE,
        "dtype": "bfloat16",
        **token_ids,
        "quantization_config": _QUANTISATION | {"weight_block_size": [32, 32]},
        "text_config": _TEXT | {"use_cache": True} | text,
        **({"vision_config": _VISION | vision} if vision else {}),
    }


def _check_top_level(document: Mapping[str, Any], text: Mapping[str, Any], names: Collection[str]) -> None:
    """Tools leave notes at the top level, so only another section, or a key that contradicts the text's, counts."""
    fixed = {key: value for key, value in (_TEXT | _DTYPE).items() if key != "model_type"}
    for key, value in document.items():
        if value is None or key.startswith("_") or key in _METADATA:
            continue
        if key in fixed:
            _expect(key, value, fixed[key])
        elif key in names:
            if text.get(key) != value and not (key in _TOKEN_IDS and text.get(key) is None):
                raise ModelError(f"{key} is {show(value)} at the top level but {show(text.get(key))} in text_config.")
        elif key not in ("text_config", "vision_config", "quantization_config", "generation_config") and (
            key.endswith("_config") or key.startswith(("quant", "rope_", "expert_"))
        ):
            raise _unknown("", key, ("text_config", "vision_config", "quantization_config"))


def _read(section: Mapping[str, Any], prefix: str, names: Collection[str], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """The values of `names` in a section whose other keys are all accounted for. A null is an absent key."""
    values = {}
    for key, value in section.items():
        if value is None:
            continue
        if key in names:
            values[key] = value
        elif key in fixed:
            _expect(prefix + key, value, fixed[key])
        elif key not in _METADATA and not key.startswith("_"):
            raise _unknown(prefix, key, [*names, *fixed])
    return values


def _expect(key: str, value: object, expected: object) -> None:
    if value != expected:
        raise ModelError(f"{key} is {show(value)}, but only {show(expected)} is supported.")


def _unknown(prefix: str, key: str, known: Collection[str]) -> ModelError:
    key = key[:100]
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.85)
    remedy = f"Did you mean {close[0]}?" if close else "If it is only a note, remove it or start its name with _."
    return ModelError(f"{prefix}{key} is not a supported key, and ignoring it could change the answers. {remedy}")


def _object(value: object, name: str) -> Mapping[str, Any]:
    if value is None:
        raise ModelError(f"{name} is missing.")
    if not isinstance(value, Mapping):
        raise ModelError(f"{name} must be an object, not {show(value)}.")
    return value


def _require(values: Mapping[str, Any], prefix: str, names: Collection[str]) -> None:
    for name in names:
        if values.get(name) is None:
            raise ModelError(f"{prefix}{name} is missing.")


def _names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def _mandatory(kind: type) -> list[str]:
    return [field.name for field in fields(kind) if field.default is MISSING]
