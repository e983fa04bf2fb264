"""`NarrowConfig`: transformers' own `from_pretrained` packs while it loads."""

import copy
import inspect
import json
import pickle
import sys
import weakref

import pytest
import torch
import transformers
from checkpoint_support import MODELOPT, edit_json, logits, packed_formats, tiny_model
from device_map_support import AS_GPU, OUTER, held_bytes
from hub_support import files_of
from published_support import CONFIGS, float_model, is_available, text_logits
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import narrowgemm as ng
from narrowgemm.checkpoint.shards import Stored


def both_ways(folder, *arguments, kind=AutoModelForCausalLM, loading=None, **options):
    """The model through `NarrowConfig`, once it has been compared with `quantize_model`'s."""
    models = []
    for config in (ng.NarrowConfig(*arguments, **options), None):
        torch.manual_seed(0)
        models.append(kind.from_pretrained(folder, quantization_config=config, **loading or {}))
    model, expected = models
    assert model.hf_quantizer.report == ng.quantize_model(expected, *arguments, **options)
    assert_same_state(model, expected)
    return model, expected


def assert_same_state(model, expected):
    assert list(model.state_dict()) == list(expected.state_dict())
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert repr(model) == repr(expected)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    tiny_model("llama").save_pretrained(folder := tmp_path_factory.mktemp("dense"))
    return folder


def test_it_takes_what_quantize_model_takes():
    _, *options = inspect.signature(ng.quantize_model).parameters.values()
    assert list(inspect.signature(ng.NarrowConfig).parameters.values()) == options
    config = ng.NarrowConfig()
    assert {each.name: getattr(config, each.name) for each in options} == {
        each.name: each.default for each in options
    }


@pytest.mark.parametrize(
    ("kind", "arguments", "options", "dtype"),
    [
        ("llama", ["nvfp4"], {}, "bfloat16"),
        ("llama", ["nvfp4"], {"share_scales": False, "scale_rule": "mse"}, "auto"),
        ("mixtral", [{"*": "nvfp4", "self_attn": "fp8_row"}], {"skip": "o_proj"}, "float16"),
        ("llama", ["nvfp4"], {"include": ["head", "embeddings"]}, "auto"),
        ("qwen3_moe", ["fp8_row", "fp8_row"], {"include": ["head", "embeddings"]}, "auto"),
        ("gpt_oss", ["mxfp4"], {}, "bfloat16"),
        ("granitemoe", ["nvfp4"], {}, "auto"),
        ("gpt2", ["mxfp8"], {}, "auto"),
    ],
)
def test_it_gives_the_bytes_of_quantize_model(tmp_path, kind, arguments, options, dtype):
    tiny_model(kind).save_pretrained(tmp_path / "float", max_shard_size="30kB")
    model, expected = both_ways(tmp_path / "float", *arguments, loading={"dtype": dtype}, **options)
    assert torch.equal(logits(model), logits(expected))
    ng.save_pretrained(model, tmp_path / "ours")
    ng.save_pretrained(expected, tmp_path / "expected")
    assert files_of(tmp_path / "ours") == files_of(tmp_path / "expected")


def test_calibration_gives_the_same_bytes_offloaded_too_and_its_data_is_not_kept(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(folder := tmp_path / "float")
    secret = torch.randint(3, 48, (2, 32))
    options = {"calibration": [secret], "bits": 5.5, "batch_invariant": True}
    model, expected = both_ways(folder, "nvfp4", "nvfp4", **options)
    assert {"fp8_row", "nvfp4"} == set(packed_formats(model).values())

    config = ng.NarrowConfig("nvfp4", "nvfp4", **options | {"calibration": iter([secret])})
    placing = {"device_map": {"": "disk"}, "offload_folder": tmp_path / "off"}
    offloaded = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **placing)
    assert_runs_and_saves_as(offloaded, expected, tmp_path)
    assert json.loads(config.to_json_string())["calibration"] == "batches that are not kept"
    assert secret.numpy().tobytes() not in pickle.dumps(model)


def test_no_more_than_one_float_layer_is_ever_held(tmp_path, monkeypatch):
    """transformers reads no packed layer's weight, and each one that we read soon goes."""
    tiny_model("llama").save_pretrained(tmp_path)
    read, alive, most, names = Stored.read, weakref.WeakSet(), [], set()

    def watched(stored):
        tensor = read(stored)
        alive.add(tensor.untyped_storage())
        most.append(len(alive))
        names.add(stored.name)
        return tensor

    loaded, register = [], torch.nn.modules.module.register_module_parameter_registration_hook
    monkeypatch.setattr(Stored, "read", watched)
    with register(lambda module, name, value: loaded.append((name, value))):
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=ng.NarrowConfig()
        )
    assert names == {f"{name}.weight" for name in model.hf_quantizer.report.converted}
    assert max(most) == 1 and not alive
    matrices = {each.shape for name, each in loaded if name == "weight" and not each.is_meta}
    assert matrices == {(48, 64), (64,)}


def test_fp32_modules_and_a_parent_that_initialises_its_children(tmp_path):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=48, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    kind = transformers.AutoModelForSeq2SeqLM
    model, _ = both_ways(tmp_path, kind=kind, loading={"dtype": "float16"})
    layer = model.encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
def test_another_head_reports_only_its_own_differences(dense, kind):
    both_ways(dense, kind=kind)
    options = {"output_loading_info": True}
    _, ours = kind.from_pretrained(dense, quantization_config=ng.NarrowConfig(), **options)
    assert ours == kind.from_pretrained(dense, **options)[1]


def test_a_checkpoint_without_the_prefix_in_a_pickle_or_in_memory(dense, tmp_path):
    base = AutoModel.from_pretrained(dense)
    base.config.save_pretrained(tmp_path)
    torch.save(base.state_dict(), tmp_path / "pytorch_model.bin")
    _, expected = both_ways(tmp_path)
    given = {"config": base.config, "state_dict": base.state_dict()}
    model = type(expected).from_pretrained(None, quantization_config=ng.NarrowConfig(), **given)
    assert_same_state(model, expected)


@pytest.mark.parametrize("skip", [(), "k_proj"])
def test_a_matrix_that_transformers_splits_as_it_loads(tmp_path, skip):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(vocab_size=48, num_hidden_layers=1, **sizes)
    transformers.NomicBertModel(config).save_pretrained(tmp_path)
    assert any("Wqkv" in name for name in load_file(tmp_path / "model.safetensors"))
    both_ways(tmp_path, kind=AutoModel, skip=skip)


OWN_CODE = """
import torch, transformers

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "narrowgemm-own"

class Own(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(32, 8)
        self.post_init()

    def _init_weights(self, module):
        for parameter in module.parameters(recurse=False):
            parameter.data.normal_()  # as older code does, whether or not it was loaded
"""


def test_a_model_with_its_own_code_is_packed_and_saved_with_that_code(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr("sys.path", list(sys.path))
    (folder := tmp_path / "float").mkdir()
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.Own"}
    config = {"model_type": "narrowgemm-own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {"layer.weight": torch.randn(8, 32), "layer.bias": torch.randn(8)}
    save_file(tensors, folder / "model.safetensors")
    model, _ = both_ways(folder, kind=AutoModel, loading={"trust_remote_code": True})
    assert torch.equal(model.layer.bias, tensors["layer.bias"])
    model.save_pretrained(tmp_path / "out")
    assert (tmp_path / "out" / "own.py").read_text() == OWN_CODE
    assert_same_state(ng.from_pretrained(tmp_path / "out", model_class=type(model)), model)


def test_dequantize_leaves_a_float_model(dense, tmp_path):
    model, expected = both_ways(dense)
    model.dequantize().save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path), ng.dequantize_model(expected))


def changed(source, folder, change):
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())
    return folder


UP = "model.layers.1.mlp.up_proj.weight"


def test_a_missing_weight_is_drawn_as_transformers_draws_it(dense, tmp_path):
    both_ways(changed(dense, tmp_path, lambda tensors: tensors.pop(UP)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weight: weight.T.contiguous(), "ignore_mismatched_sizes"),
        (lambda weight: weight * torch.nan, f"{UP} holds NaN"),
        (lambda weight: weight.to(torch.float8_e4m3fn), "already quantised"),
    ],
)
def test_a_weight_that_cannot_be_packed_is_an_error(dense, tmp_path, change, message):
    changed(dense, tmp_path, lambda tensors: tensors.update({UP: change(tensors[UP])}))
    if "quantised" in message:  # under a method that transformers does not know, and so skips
        edit_json(tmp_path / "config.json", lambda each: each.update(quantization_config=MODELOPT))
    with pytest.raises((ValueError, RuntimeError), match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=ng.NarrowConfig())


def test_bad_options_raise_early(dense, monkeypatch):
    with pytest.raises(ValueError, match="nvfp4"):
        ng.NarrowConfig("nvpf4")
    with pytest.raises(TypeError, match="Did you mean 'skip'"):
        ng.NarrowConfig(skips="mlp")
    monkeypatch.delattr(Stored, "read")
    with pytest.raises(ValueError, match="Did you mean 'mlp'"):
        AutoModelForCausalLM.from_pretrained(
            dense, quantization_config=ng.NarrowConfig(skip="mlpp")
        )


def test_the_config_and_its_model_can_be_copied_and_used_again(dense):
    config = ng.NarrowConfig({"mlp": ng.Format("e2m1", 32, "e8m0")}, skip=iter(["o_proj"]))
    model = AutoModelForCausalLM.from_pretrained(dense, quantization_config=config)
    described = json.loads(model.config.to_json_string())["quantization_config"]
    assert described["weights"] == {"mlp": "mxfp4"} and described["skip"] == ["o_proj"]
    for again in (described, config):
        assert_same_state(
            AutoModelForCausalLM.from_pretrained(dense, quantization_config=again), model
        )
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.is_quantized and torch.equal(logits(twin), logits(model))
    reference = weakref.ref(model.model.layers[0].mlp.up_proj.weight_e2m1)
    del model
    assert reference() is None


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    (model := tiny_model("mixtral", num_hidden_layers=3)).save_pretrained(folder)
    ng.quantize_model(model)
    return folder, model


@torch.no_grad()
def assert_runs_and_saves_as(model, expected, folder, device="cpu"):
    tokens = torch.arange(3, 15, device=device).view(2, 6)
    assert torch.equal(model(tokens).logits, expected(tokens).logits)
    ng.save_pretrained(model, folder / "ours")
    ng.save_pretrained(expected, folder / "expected")
    assert files_of(folder / "ours") == files_of(folder / "expected")


def test_a_device_map_counts_packed_bytes_and_offloads_them(mixture, tmp_path):
    folder, expected = mixture
    size, layer = expected.get_memory_footprint(), held_bytes(expected.model.layers[0], "cpu")
    options = {"quantization_config": ng.NarrowConfig(), "device_map": "auto"}
    roomy = AutoModelForCausalLM.from_pretrained(
        folder, max_memory={"cpu": size + layer}, **options
    )
    assert_same_state(roomy, expected)

    options |= {"max_memory": {"cpu": size - layer // 2}, "offload_folder": tmp_path / "off"}
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert [held_bytes(each, "cpu") for each in model.model.layers] == [layer, layer, 0]
    assert 0.9 * layer < sum(map(len, files_of(tmp_path / "off").values())) < 2 * layer
    assert_runs_and_saves_as(model, expected, tmp_path)
    with pytest.raises(ValueError, match="offload_folder is None"):
        AutoModelForCausalLM.from_pretrained(folder, **options | {"offload_folder": None})


@pytest.mark.parametrize(
    "device_map", [{"": "disk"}, dict.fromkeys(OUTER, AS_GPU) | {"model.layers": "cpu"}]
)
def test_biases_and_tied_weights_are_offloaded_too(dense, tmp_path, device_map):
    options = {"device_map": device_map, "offload_folder": tmp_path / "off", "dtype": "bfloat16"}
    model = AutoModelForCausalLM.from_pretrained(
        dense, quantization_config=ng.NarrowConfig(), **options
    )
    ng.quantize_model(expected := AutoModelForCausalLM.from_pretrained(dense, dtype="bfloat16"))
    assert held_bytes(model.model.layers, "cpu") == 0
    assert_runs_and_saves_as(model, expected, tmp_path)


@pytest.mark.parametrize("family", ["ergo", "qwen4_exp"])
def test_a_norm_inside_the_experts_and_a_table_in_parts_are_offloaded_too(tmp_path, family):
    if not is_available(family):
        pytest.skip(f"this release of transformers lacks {family}")
    (expected := float_model(CONFIGS[family])).save_pretrained(tmp_path / "float")
    ng.quantize_model(expected)
    names = ["lm_head", *(f"model.{name}" for name, _ in expected.model.named_children())]
    device_map = dict.fromkeys(names, "cpu") | {"model.layers": "disk"}
    options = {"device_map": device_map, "offload_folder": tmp_path / "off"}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=ng.NarrowConfig(), **options
    )
    model.save_pretrained(tmp_path / "out")
    for each in (model, ng.from_pretrained(tmp_path / "out", **options)):
        assert torch.equal(text_logits(each), text_logits(expected))
        assert held_bytes(each.model.layers, "cpu") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("places", [(0, 0, 0), (0, "cpu", "disk")])
def test_layers_are_packed_on_the_gpu_wherever_they_stay(mixture, tmp_path, places):
    device_map = dict.fromkeys(OUTER, 0) | {f"model.layers.{i}": to for i, to in enumerate(places)}
    options = {"device_map": device_map, "offload_folder": tmp_path / "off"}
    model = AutoModelForCausalLM.from_pretrained(
        mixture[0], quantization_config=ng.NarrowConfig(), **options
    )
    ng.quantize_model(expected := AutoModelForCausalLM.from_pretrained(mixture[0]).cuda())
    layer = held_bytes(expected.model.layers[0], "cuda")
    on_gpu = [held_bytes(each, "cuda") for each in model.model.layers]
    assert on_gpu == [layer * (place == 0) for place in places]
    assert_runs_and_saves_as(model, expected, tmp_path, "cuda")
