"""What cannot be served rightly stops the start, with its name."""

import pytest
import torch
from checkpoint_support import edit_json
from exporter_support import edit_tensors, exported, exported_gpt_oss, saved, varied_model
from serving_support import engine, import_vllm

import narrowgemm as ng

import_vllm()
pytestmark = pytest.mark.quick

BLOCK = "model.layers.0"


@pytest.fixture
def mixture(tmp_path):
    return exported(varied_model("qwen3_moe"), tmp_path, "modelopt_nvfp4")


def assert_refused(folder, message, **options):
    with (
        pytest.raises((ValueError, TypeError, ng.UnsupportedError), match=message),
        engine(folder, **options),
    ):
        pass


def without(ending):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if ending in name]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("k_proj.weight_scale_2"), "k_proj.weight_scale_2' is missing"),
        (without("k_proj."), "qkv_proj.weight.k"),
        (without("experts.2.up_proj."), "no values for the up projection of local expert 2"),
        (without("o_proj."), "o_proj.weight no values"),
        (without("q_norm."), "not initialized.*q_norm.weight"),
        (
            lambda tensors: tensors.update({f"{BLOCK}.self_attn.q_proj.bias": torch.ones(64)}),
            "no place for .*q_proj.bias",
        ),
        (
            lambda tensors: tensors.update({f"{BLOCK}.input_layernorm.bias": torch.ones(64)}),
            "no place for .*input_layernorm.bias",
        ),
        (
            lambda tensors: tensors.update({f"{BLOCK}.mlp.experts.0.up_proj.bias": torch.ones(32)}),
            "up_proj.bias, since vLLM builds these experts without biases",
        ),
        (
            lambda tensors: tensors[f"{BLOCK}.self_attn.v_proj.weight_scale_2"].zero_(),
            "qkv_proj.weight_scale_2 was loaded with a scale that is NaN",
        ),
        (
            lambda tensors: tensors[f"{BLOCK}.mlp.experts.1.down_proj.weight_scale"][3].fill_(-1),
            "w2_weight_scale was loaded with a scale that is NaN",
        ),
    ],
)
def test_a_tensor_that_is_missing_skipped_or_damaged(mixture, change, message):
    assert_refused(edit_tensors(mixture, change), message)


def test_a_code_that_is_nan(tmp_path):
    def spoil(tensors):
        tensors[f"{BLOCK}.self_attn.v_proj.weight"].view(torch.uint8)[1, 2] = 0xFF

    folder = saved(varied_model("llama"), tmp_path, "fp8_row")
    assert_refused(edit_tensors(folder, spoil), "qkv_proj.weight was loaded with NaN")


def test_a_tensor_that_a_models_own_loader_skips(tmp_path):
    folder = exported_gpt_oss(varied_model("gpt_oss"), tmp_path)
    extra = {f"{BLOCK}.self_attn.q_norm.weight": torch.ones(32)}
    assert_refused(
        edit_tensors(folder, lambda tensors: tensors.update(extra)), "no place for .*q_norm"
    )


def test_a_block_that_the_config_lacks(tmp_path):
    folder = saved(varied_model("llama"), tmp_path, "nvfp4")
    edit_json(folder / "config.json", lambda config: config.update(num_hidden_layers=1))
    assert_refused(folder, r"model\.layers\.1")


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"moe_intermediate_size": 16}, r"shape \(32, 64\); the config has \(16, 64\)"),
        ({"head_dim": 16}, r"qkv_proj has shape \(128, 64\), and its config"),
    ],
)
def test_a_config_for_a_smaller_model(mixture, sizes, message):
    edit_json(mixture / "config.json", lambda config: config.update(sizes))
    assert_refused(mixture, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"additional_config": {"narrowgemm": {"precison": "fast"}}}, "precison"),
        ({"additional_config": {"narrowgemm": {"precision": "low"}}}, "precision is 'low'"),
        ({"additional_config": {"narrowgemm": {"activations": "no"}}}, "true or false"),
        ({"additional_config": {"narrowgemm": "fast"}}, "expected an object"),
        ({"load_format": "sharded_state"}, "--load-format is sharded_state"),
        ({"enable_lora": True, "lora_dtype": "float16"}, "--lora-target-modules"),
    ],
)
def test_options(mixture, options, message):
    assert_refused(mixture, message, **options)


def test_batch_invariance_under_a_scale_for_the_whole_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    folder = saved(varied_model("llama"), tmp_path, "fp8_tensor", activations="fp8_tensor")
    settings = {"narrowgemm": {"activations": True}}
    assert_refused(folder, "VLLM_BATCH_INVARIANT.*whole batch", additional_config=settings)


def test_a_float_checkpoint(tmp_path):
    varied_model("llama").save_pretrained(tmp_path)
    assert_refused(tmp_path, "declares no quantisation")


def test_a_method_that_we_do_not_read(mixture):
    declared = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    edit_json(mixture / "config.json", lambda config: config.update(quantization_config=declared))
    assert_refused(mixture, "gptq")


def test_an_adapter_beside_the_weights(mixture):
    (mixture / "adapter_config.json").write_text("{}")
    assert_refused(mixture, "without the adapter")


def test_experts_that_are_not_quantised_alike(mixture):
    def one_in_float(tensors):
        without("experts.1.down_proj.")(tensors)
        tensors[f"{BLOCK}.mlp.experts.1.down_proj.weight"] = torch.ones(64, 32)

    assert_refused(edit_tensors(mixture, one_in_float), "not all quantised alike")


def test_shards_of_a_table_that_share_a_scale(tmp_path):
    folder = exported(varied_model("qwen3_moe"), tmp_path, "fp8_tensor")
    codes = torch.ones(4, 32).to(torch.float8_e4m3fn)
    table = {f"{BLOCK}.table.shard_{i}.weight": codes.clone() for i in range(2)}
    table[f"{BLOCK}.table.weight_scale"] = torch.ones(1)
    assert_refused(edit_tensors(folder, lambda tensors: tensors.update(table)), "share the scale")


def test_codes_that_vllm_transposes(tmp_path):
    assert_refused(
        saved(varied_model("gpt2", activation_function="relu"), tmp_path, "fp8_row"),
        "transposes .*c_attn",
    )
