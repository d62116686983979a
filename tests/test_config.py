import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rorqual
from checkpoints import GOLDEN_CHECKPOINT, odd_config
from rorqual.config import Config, Role
from rorqual.errors import ModelError

PACKAGE = Path(rorqual.__file__).parent
RELEASED = PACKAGE / "weights" / "released_config.json"
ABSENT = object()


def released(changes=None):
    """The released config.json, with changes by dotted path."""
    document = json.loads(RELEASED.read_text())
    for path, value in (changes or {}).items():
        *parents, key = path.split(".")
        section = document
        for parent in parents:
            section = section[parent]
        if value is ABSENT:
            del section[key]
        else:
            section[key] = value
    return document


def paths(section, prefix=""):
    for key, value in section.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from paths(value, f"{prefix}{key}.")


def test_released_layers_have_the_published_roles():
    config = Config.from_file(RELEASED)
    layers = {role: [layer for layer in range(43) if config.role(layer) is role] for role in Role}
    assert layers[Role.WINDOW] == [0, 1, 40, 41, 42]
    assert layers[Role.FULL] == [2, 8, 14, 20]
    assert layers[Role.REINDEX] == [24, 28, 32, 36]
    assert len(layers[Role.REUSE]) == 30
    assert [config.kv_source(layer) for layer in (2, 7, 8, 19, 20, 39)] == [2, 2, 8, 14, 20, 20]
    assert (config.decoder_start, config.engram_columns, config.bytes_per_token) == (20, 24, 890.0)


@pytest.mark.parametrize("path", [RELEASED, GOLDEN_CHECKPOINT / "config.json"])
def test_to_dict_gives_back_the_file(path):
    document = json.loads(path.read_text())
    del document["transformers_version"]
    assert Config.from_file(path).to_dict() == document


def test_equal_configs_hash_alike_whether_built_from_lists_or_tuples():
    config = odd_config()
    assert len({config, replace(config, compress_ratios=list(config.compress_ratios))}) == 1


def test_drafter_stages_are_window_only_when_the_ratios_omit_them():
    config = odd_config()
    assert len(config.compress_ratios) == config.num_hidden_layers
    assert (config.ratio(14), config.role(14)) == (0, Role.WINDOW)


def test_every_optional_part_can_be_left_out():
    optional = ("engram_", "dspark_", "candidate_", "num_nextn")
    changes = {f"text_config.{key}": ABSENT for key in released()["text_config"] if key.startswith(optional)}
    config = Config.from_dict(released(changes | {"vision_config": ABSENT, "image_token_id": ABSENT}))
    assert config.vision is None and not config.has_drafter and not config.engram_layer_ids
    assert config.candidate_source_layer_id < 0
    assert Config.from_dict(config.to_dict()) == config


def test_a_window_only_model_has_no_decoder_and_no_global_cache():
    config = odd_config(
        compress_ratios=(0,) * 13, kv_source_layer_ids=(), index_source_layer_ids=(), candidate_source_layer_id=-1
    )
    assert (config.decoder_start, config.bytes_per_token) == (13, 0.0)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("model_type", "llama"),
        ("model_type", ABSENT),
        ("dtype", "float16"),
        ("eos_token_id", 129280),
        ("bos_token_id", -1),
        ("image_token_id", ABSENT),
        ("tie_word_embeddings", True),
        ("sliding_window", 64),
        ("audio_config", {"hidden_size": 8}),
        ("text_config", []),
        ("quantization_config", ABSENT),
        ("quantization_config.quant_method", "awq"),
        ("quantization_config.weight_block_size", [128, 128]),
        ("quantization_config.expert_dtype", "fp8"),
        ("text_config.model_type", "deepseek_v4"),
        ("text_config.scoring_func", "sigmoid"),
        ("text_config.topk_method", "greedy"),
        ("text_config.n_shared_experts", 2),
        ("text_config.num_key_value_heads", 8),
        ("text_config.norm_topk_prob", False),
        ("text_config.hidden_act", "gelu"),
        ("text_config.attention_bias", True),
        ("text_config.n_group", 8),
        ("text_config.num_hash_layers", 3),
        ("text_config.final_logit_softcapping", 30.0),
        ("text_config.rope_scaling", None),
        ("text_config.rope_scaling.rope_type", "llama3"),
        ("text_config.rope_scaling.mscale", 1.0),
        ("text_config.rope_scaling.factor", 0),
        ("text_config.rope_theta", ABSENT),
        ("text_config.compress_rope_theta", 1),
        ("text_config.hidden_size", "5120"),
        ("text_config.hidden_size", 5120.5),
        ("text_config.hidden_size", 5100),
        ("text_config.hc_mult", True),
        ("text_config.hc_eps", float("nan")),
        ("text_config.swiglu_limit", float("inf")),
        ("text_config.rms_norm_eps", 0),
        ("text_config.head_dim", 528),
        ("text_config.index_head_dim", 32),
        ("text_config.qk_rope_head_dim", 63),
        ("text_config.moe_intermediate_size", 2300),
        ("text_config.o_groups", 7),
        ("text_config.sliding_window", 0),
        ("text_config.num_experts_per_tok", 385),
        ("text_config.num_hidden_layers", 10**12),
        ("text_config.n_routed_experts", 16000),
        ("text_config.hc_sinkhorn_iters", 10**9),
        ("text_config.compress_ratios", [0] * 39),
        ("text_config.compress_ratios", [0, 0, 2, 4] + [2] * 16 + [1] * 20),
        ("text_config.compress_ratios", [0, 2] + [2] * 18 + [1] * 20),
        ("text_config.compress_ratios", [0, 0] + [2] * 18 + [1] * 23),
        ("text_config.kv_source_layer_ids", [1, 2, 8, 14, 20]),
        ("text_config.kv_source_layer_ids", [2, 8, 14, 20, 40]),
        ("text_config.index_source_layer_ids", [2, 14, 20]),
        ("text_config.candidate_source_layer_id", 21),
        ("text_config.candidate_source_layer_id", 14),
        ("text_config.candidate_source_layer_id", ABSENT),
        ("text_config.candidate_topk_blocks", 64),
        ("text_config.engram_layer_ids", [14, 1]),
        ("text_config.engram_num_embeddings", [384006168]),
        ("text_config.engram_head_dim", 48),
        ("text_config.engram_vocab_size", 10**30),
        ("text_config.engram_pad_token_id", ABSENT),
        ("text_config.dspark_noise_token_id", 200000),
        ("text_config.dspark_target_layer_ids", []),
        ("vision_config.num_attention_heads", 12),
        ("vision_config.max_image_tokens", 3),
        ("vision_config.use_class_token", True),
    ],
)
def test_an_unsupported_value_is_refused_by_name(path, value):
    with pytest.raises(ModelError, match=path.rpartition(".")[2]):
        Config.from_dict(released({path: value}))


def test_the_smallest_pool_that_fills_the_selection_is_accepted():
    assert odd_config(index_topk=13).index_topk == (5 - 1) * 3 + 1
    with pytest.raises(ModelError, match="index_topk 14"):
        odd_config(index_topk=14)


def test_a_misspelt_key_gets_a_suggestion():
    with pytest.raises(ModelError, match="Did you mean sliding_window"):
        Config.from_dict(released({"text_config.sliding_windw": 64}))


def test_harmless_metadata_changes_nothing():
    notes = {
        "auto_map": {"AutoModel": "modeling.Model"},
        "trained_by": "someone",
        "hidden_size": 5120,
        "text_config._name_or_path": "somewhere",
        "text_config.torch_dtype": "bfloat16",
        "text_config.eos_token_id": 1,
        "text_config.n_group": 1,
        "text_config.layer_types": None,
        "text_config.sliding_window": 128.0,
    }
    assert Config.from_dict(released(notes)) == Config.from_file(RELEASED)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(paths(released()))), JSON)
def test_any_value_anywhere_is_refused_or_survives_a_round_trip(path, value):
    try:
        config = Config.from_dict(released({path: value}))
    except ModelError:
        return
    assert Config.from_dict(json.loads(json.dumps(config.to_dict()))) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_saved_on_windows_read_as_clean_ones(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_bytes(RELEASED.read_text().replace("\n", "\r\n").encode(encoding))
    assert Config.from_file(path) == Config.from_file(RELEASED)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"model_type": ', "not valid JSON.*line 1"),
        (b"[1]", "must hold a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"a": 1, "a": 2}', "appears twice"),
        (b'{"a": "\xe9"}', "not Unicode"),
        (b" " * (5 << 20), "the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, content, cause):
    path = tmp_path / "config.json"
    path.write_bytes(content)
    with pytest.raises(ModelError, match=f"config.json.*{cause}"):
        Config.from_file(path)


def test_reading_a_config_does_not_import_torch():
    script = "import sys, rorqual.config; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=PACKAGE.parent, text=True) == "False\n"
