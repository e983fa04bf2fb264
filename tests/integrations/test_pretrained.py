"""`from_pretrained` and `save_pretrained`."""

import copy
import gc
import json
import random
import weakref

import pytest
import torch
import transformers
from checkpoint_support import (
    ARCHITECTURES,
    GOLDEN,
    MODELOPT,
    assert_same_values,
    edit_json,
    logits,
    modelopt_layer,
    mutated,
    needs_golden,
    on_each_golden,
    packed_formats,
    tiny_model,
    write_checkpoint,
)
from safetensors.torch import load_file
from support import BF16, FP32, on_each_device

import narrowgemm as ng

CheckpointError = ng.checkpoint.CheckpointError
EXPERTS = "model.layers.0.mlp.experts"


def dequantised_twin(folder, twin_folder):
    """A float checkpoint of the same values, which transformers alone then loads."""
    tensors = ng.checkpoint.load(folder)
    for name, tensor in tensors.items():
        if isinstance(tensor, ng.ScaledTensor):
            values = tensor.dequantize()
            tensors[name] = (values.mT if values.ndim == 3 else values).contiguous()
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    write_checkpoint(twin_folder, tensors, None, **config)
    return transformers.AutoModelForCausalLM.from_pretrained(twin_folder, dtype=FP32)


def assert_close_logits(actual, expected):
    torch.testing.assert_close(logits(actual), logits(expected), rtol=1e-4, atol=1e-4)


def assert_same_logits(actual, expected):
    assert torch.equal(logits(actual), logits(expected))


def as_modelopt(model, folder, change=lambda tensors: None, quantize=("_proj.weight",)):
    """Each projection of each expert gets a global scale, and an input scale, of its own."""
    model.save_pretrained(folder)
    tensors = {}
    for number, (name, tensor) in enumerate(load_file(folder / "model.safetensors").items()):
        if name.endswith(quantize):
            layer = name.removesuffix(".weight")
            tensors |= modelopt_layer(layer, ng.quantize(tensor, "nvfp4"))
            tensors[f"{layer}.input_scale"] = torch.tensor(2.0 ** (number % 3 - 7))
        else:
            tensors[name] = tensor
    change(tensors)
    config = json.loads((folder / "config.json").read_text())
    return write_checkpoint(folder, tensors, MODELOPT, **config)


@pytest.fixture(scope="module")
def mixture():
    return tiny_model("qwen3_moe")


@needs_golden
@on_each_golden
def test_golden_models_stay_packed_and_match_their_twins(golden, tmp_path):
    model = ng.from_pretrained(GOLDEN / golden, FP32)
    twin = dequantised_twin(GOLDEN / golden, tmp_path / "twin")
    assert type(model) is type(twin) and not model.training
    tensors = ng.checkpoint.load(GOLDEN / golden).values()
    stored = sum(each.data.nbytes for each in tensors if isinstance(each, ng.ScaledTensor))
    assert stored == sum(model.get_submodule(n).packed.data.nbytes for n in packed_formats(model))
    torch.testing.assert_close(logits(model), logits(twin), rtol=1e-4, atol=1e-6)
    ng.save_pretrained(model, tmp_path / "again", share_scales=golden != "ct_nvfp4")
    again = ng.from_pretrained(tmp_path / "again")
    torch.testing.assert_close(logits(again), logits(model), rtol=1e-5, atol=1e-6)


@needs_golden
@pytest.mark.parametrize("golden", ["ct_nvfp4", "ct_fp8_tensor", "modelopt_nvfp4", "modelopt_fp8"])
def test_golden_input_scales_multiply(golden):
    layer = "model.layers.0.self_attn.q_proj"
    stored = load_file(GOLDEN / golden / "model.safetensors")
    divisor = stored.get(f"{layer}.input_global_scale")
    expected = stored[f"{layer}.input_scale"] if divisor is None else 1 / divisor
    model = ng.from_pretrained(GOLDEN / golden, activations=True)
    assert model.dtype == BF16 and model.get_submodule(layer).input_scale == expected.float()
    plain = logits(ng.from_pretrained(GOLDEN / golden))
    assert 0 < (logits(model) - plain).norm() < 0.2 * plain.norm()


@on_each_device
def test_each_experts_gate_and_up_keep_their_own_global_scales(mixture, tmp_path, device):
    folder = as_modelopt(mixture, tmp_path / "packed")
    model, tensors = ng.from_pretrained(folder, device=device), ng.checkpoint.load(folder)
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {device}
    gate_up = model.get_submodule(EXPERTS).gate_up.packed.dequantize().cpu()
    for expert in range(3):
        gate, up = (tensors[f"{EXPERTS}.{expert}.{part}_proj.weight"] for part in ("gate", "up"))
        assert gate.global_scale != up.global_scale
        assert torch.equal(gate_up[expert], torch.cat([gate.dequantize(), up.dequantize()]))
    twin = dequantised_twin(folder, tmp_path / "twin")
    assert_close_logits(model, twin)
    prompt, options = torch.tensor([[3, 4, 5]]), {"max_new_tokens": 4, "do_sample": False}
    generated = model.generate(prompt.to(device), **options)
    assert torch.equal(generated.cpu(), twin.generate(prompt, **options))


def test_activations_are_quantised_only_when_asked_and_are_saved(mixture, tmp_path):
    folder = as_modelopt(mixture, tmp_path / "first")
    assert ng.from_pretrained(folder).get_submodule(EXPERTS).down.activations is None
    model = ng.from_pretrained(folder, activations=True)
    stored = load_file(folder / "model.safetensors")
    scales = [
        [stored[f"{EXPERTS}.{e}.{p}_proj.input_scale"] for p in ("gate", "up")] for e in (0, 1, 2)
    ]
    assert torch.equal(
        model.get_submodule(EXPERTS).gate_up.input_scale, torch.tensor(scales).amax(1)
    )
    ng.save_pretrained(model, tmp_path / "second", share_scales=False)
    assert_same_logits(ng.from_pretrained(tmp_path / "second", activations=True), model)


@pytest.mark.parametrize(
    ("architecture", "weights", "activations"),
    [
        *((architecture, "nvfp4", None) for architecture in ARCHITECTURES),
        ("llama", "nvfp4", "nvfp4"),
        ("llama", "fp8_row", "fp8_row"),
        ("gpt_oss", "mxfp4", "mxfp8"),
        ("gpt_oss", "fp8_tensor", None),
        ("granitemoe", "mxfp6_e2m3", None),
        ("qwen3_moe", "fp8_128x128", "fp8_1x128"),
    ],
)
def test_round_trip(tmp_path, architecture, weights, activations):
    model = tiny_model(architecture)
    model.generation_config.max_new_tokens = 7
    ng.quantize_model(model, weights, activations)
    ng.save_pretrained(model, tmp_path, shard_bytes=20_000, loader="narrowgemm")
    again = ng.from_pretrained(tmp_path, activations=activations is not None)
    assert packed_formats(again).keys() == packed_formats(model).keys()
    for name in packed_formats(model):
        assert_same_values(*({name: each.get_submodule(name).packed} for each in (again, model)))
    assert_close_logits(again, model)
    assert again.generation_config.max_new_tokens == 7
    is_tied = again.lm_head.weight is again.get_input_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings


@pytest.mark.parametrize("architecture", ["gpt_oss", "granitemoe"])
def test_tiles_that_the_seam_of_gate_and_up_cuts(tmp_path, architecture):
    model = tiny_model(architecture, intermediate_size=160)
    ng.quantize_model(model, "fp8_128x128")
    ng.save_pretrained(model, tmp_path)
    again = ng.from_pretrained(tmp_path)
    for name in packed_formats(model):
        assert_same_values(*({name: each.get_submodule(name).packed} for each in (again, model)))


@pytest.mark.parametrize(
    ("architecture", "weights", "activations"),
    [
        ("llama", "nvfp4", None),
        ("llama", "mxfp4", None),
        ("llama", "fp8_row", "fp8_row"),
        ("mixtral", "fp8_row", None),
    ],
)
def test_transformers_reads_it_through_compressed_tensors(
    tmp_path, architecture, weights, activations
):
    pytest.importorskip("compressed_tensors")
    dtype = FP32 if weights == "fp8_row" else BF16
    model = tiny_model(architecture, dtype)
    ng.quantize_model(model, weights, activations, skip=["layers.0.self_attn.o_proj"])
    ng.save_pretrained(model, tmp_path)
    theirs, outcome = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not outcome["missing_keys"] and not outcome["unexpected_keys"]
    logits(theirs)  # which unpacks its weights
    for name in packed_formats(model):
        own = f"{name}_proj" if "experts" in name else f"{name}.weight"
        expected = model.get_submodule(name).packed.dequantize(dtype)
        torch.testing.assert_close(
            theirs.get_parameter(own).data.to(dtype), expected, rtol=2**-7, atol=0
        )


def test_a_packed_model_is_freed_without_the_collector():
    model = tiny_model("llama")
    ng.quantize_model(model)
    gc.disable()
    try:
        model = weakref.ref(copy.deepcopy(model))
        assert model() is None
    finally:
        gc.enable()


def test_amax_histories_are_saved_and_do_not_stop_a_load(tmp_path):
    plain, model = tiny_model("mixtral"), tiny_model("mixtral")
    ng.convert_for_training(model.train(), "fp8_delayed")
    model(torch.arange(3, 9)[None]).logits.sum().backward()
    histories = {key: each for key, each in model.state_dict().items() if "amax" in key}
    ng.save_pretrained(model, tmp_path)
    saved = [each for key, each in ng.checkpoint.load(tmp_path).items() if "amax" in key]
    assert sorted(map(torch.sum, saved)) == sorted(map(torch.sum, histories.values()))
    with pytest.warns(UserWarning, match="6 amax histories are not loaded"):
        assert_same_logits(ng.from_pretrained(tmp_path), plain)


@pytest.mark.parametrize("default", [BF16, torch.float64], ids=str)
def test_torchs_default_dtype_changes_nothing(mixture, tmp_path, default):
    expected = ng.from_pretrained(as_modelopt(mixture, tmp_path), activations=True)
    torch.set_default_dtype(default)
    try:
        model = ng.from_pretrained(tmp_path, activations=True)
    finally:
        torch.set_default_dtype(FP32)
    assert_same_values(model.state_dict(), expected.state_dict())


def test_a_head_and_a_table_stay_packed_and_a_router_is_dequantized_aloud(mixture, tmp_path):
    endings = ("lm_head.weight", "tokens.weight", "mlp.gate.weight")
    folder = as_modelopt(mixture, tmp_path / "a", quantize=endings)
    with pytest.warns(UserWarning, match=r"cannot stay packed.*mlp\.gate"):
        model = ng.from_pretrained(folder)
    assert packed_formats(model) == {"lm_head": "nvfp4", "model.embed_tokens": "nvfp4"}
    assert_close_logits(model, dequantised_twin(folder, tmp_path / "twin"))


def test_loading_never_holds_a_packed_weight_in_floats(tmp_path):
    model = tiny_model("gpt_oss", BF16, intermediate_size=2048, num_local_experts=8)
    ng.quantize_model(model)
    ng.save_pretrained(model, tmp_path)
    with torch.profiler.profile(profile_memory=True) as profile:
        ng.from_pretrained(tmp_path)
    largest = max(event.cpu_memory_usage for event in profile.events() if "empty" in event.name)
    assert largest == model.get_submodule(EXPERTS).gate_up.packed.data.nbytes


def without(prefix):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def adding(extra):
    return lambda tensors: tensors.update(extra)


def packed_ones(layer, *shape):
    return modelopt_layer(layer, ng.quantize(torch.ones(shape), "nvfp4"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (adding({"model.stray": torch.ones(2)}), "nothing consumed 'model.stray' in .*safetensors"),
        (adding(packed_ones("model.other", 2, 16)), "nothing consumed 'model.other.weight' in"),
        (adding(packed_ones(f"{EXPERTS}.3.up_proj", 32, 64)), r"\.3\.up_proj.*no such expert"),
        (adding({f"{EXPERTS}.down_proj": torch.ones(3, 64, 32)}), "nothing consumed .*down_proj"),
        (adding(packed_ones(f"{EXPERTS}.1.up_proj", 16, 64)), r"needs \(32, 64\)"),
        (adding({"model.norm.weight": torch.ones(3)}), r"'model.norm.weight' in .*needs \(64,\)"),
        (without(f"{EXPERTS}.1.up_proj"), r"1\.up_proj\.weight' is missing"),
        (without("model.layers.0.self_attn.k_proj"), "no tensor for .*k_proj.weight"),
        (without("model.norm"), "no tensor for .*model.norm.weight"),
    ],
)
def test_tensors_must_fit_the_model(mixture, tmp_path, change, words):
    with pytest.raises(CheckpointError, match=words):
        ng.from_pretrained(as_modelopt(mixture, tmp_path, change))


@pytest.mark.parametrize(
    "change",
    [
        adding({f"{EXPERTS}.1.up_proj.input_scale": torch.zeros(())}),
        without(f"{EXPERTS}.1.up_proj.input_scale"),
    ],
)
def test_a_bad_input_scale_matters_only_where_it_is_applied(mixture, tmp_path, change):
    assert packed_formats(ng.from_pretrained(as_modelopt(mixture, tmp_path, change)))
    with pytest.raises(CheckpointError, match=r"1\.up_proj.*input_scale"):
        ng.from_pretrained(tmp_path, activations=True)


def test_a_checkpoints_code_is_never_run(mixture, tmp_path):
    folder = as_modelopt(mixture, tmp_path)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    hooks = {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}}
    hooks |= dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "custom")
    edit_json(folder / "config.json", lambda config: config.update(hooks))
    assert ng.from_pretrained(folder).config._attn_implementation == "sdpa"
    edit_json(folder / "config.json", lambda config: config.update(model_type="custom"))
    with pytest.raises(CheckpointError, match=r"'custom'.*own code is never run"):
        ng.from_pretrained(folder)
    assert not (tmp_path / "ran").exists()


def test_a_mutated_config_gives_an_error_or_the_same_weights(mixture, tmp_path):
    file = as_modelopt(mixture, tmp_path) / "config.json"
    config, rng, outcomes = json.loads(file.read_text()), random.Random(0), set()
    expected = ng.from_pretrained(tmp_path, FP32).state_dict()
    endless = config | {"num_hidden_layers": 10**9}
    for changed in [endless, *(mutated(config, rng) for _ in range(30))]:
        file.write_text(json.dumps(changed))
        try:
            assert_same_values(ng.from_pretrained(tmp_path, FP32).state_dict(), expected)
            outcomes.add("right")
        except CheckpointError as error:
            assert str(tmp_path) in str(error)
            outcomes.add("refused")
    assert outcomes == {"right", "refused"}


def test_bad_arguments(tmp_path):
    model = tiny_model("llama")
    ng.save_pretrained(model, tmp_path / "float")
    assert_same_logits(ng.from_pretrained(tmp_path / "float"), model)
    with pytest.raises(CheckpointError, match="quantises no layer's input"):
        ng.from_pretrained(tmp_path / "float", activations=True)
    with pytest.raises(TypeError, match="activations is a str"):
        ng.from_pretrained(tmp_path / "float", activations="nvfp4")
    with pytest.raises(TypeError, match=r"dtype torch.int8"):
        ng.from_pretrained(tmp_path / "float", torch.int8)
    with pytest.raises(FileExistsError):
        ng.save_pretrained(model, tmp_path / "float")
    with pytest.raises(TypeError, match="model is a Linear"):
        ng.save_pretrained(model.lm_head, tmp_path / "out")
    ng.quantize_model(model, "mxfp6_e3m2")
    with pytest.raises(CheckpointError, match=r"down_proj.weight' cannot be saved.*mxfp6_e3m2"):
        ng.save_pretrained(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
