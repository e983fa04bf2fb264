"""`checkpoint.load` reads each exporter's layout by what its config says."""

import json

import pytest
import torch
from checkpoint_support import (
    COMPRESSED_NVFP4,
    GOLDEN,
    INDEX,
    MODELOPT,
    assert_same_values,
    compressed,
    modelopt_layer,
    needs_golden,
    on_each_golden,
    write_checkpoint,
)
from safetensors.torch import load_file, save_file
from support import BF16, E4M3, gaussian, on_each_device, ones, replaced

import narrowgemm as ng

load = ng.checkpoint.load


def fp8_layer(weight, scale_name, scale):
    return {"a.weight": weight.data.view(E4M3), f"a.{scale_name}": scale}


@needs_golden
@on_each_golden
def test_golden_checkpoints_load_exactly(golden):
    loaded, expected = load(GOLDEN / golden), load_file(GOLDEN / golden / "expected.safetensors")
    stored = load_file(GOLDEN / golden / "model.safetensors")
    for name, values in expected.items():
        actual = loaded.pop(name).dequantize(values.dtype)
        assert torch.equal(actual.mT if values.ndim == 3 else actual, values), name
    assert loaded and not any("scale" in name for name in loaded)
    assert_same_values(loaded, {name: stored[name] for name in loaded})


def test_a_global_scale_divides_or_multiplies_as_the_config_says(tmp_path):
    weight = replaced(ones("nvfp4", 2, 64), global_scale=0.25)
    divided = {
        "a.weight_packed": weight.data,
        "a.weight_scale": weight.scale.view(E4M3),
        "a.weight_global_scale": torch.tensor([4.0]),
    }
    for folder in (
        write_checkpoint(tmp_path / "multiplier", modelopt_layer("a", weight), MODELOPT),
        write_checkpoint(tmp_path / "divisor", divided, COMPRESSED_NVFP4),
    ):
        assert ng.gemm(torch.ones(1, 64), load(folder)["a.weight"]).tolist() == [[16, 16]]
    for tensors, config in ((divided, MODELOPT), (modelopt_layer("a", weight), COMPRESSED_NVFP4)):
        with pytest.raises(ng.checkpoint.CheckpointError, match=r"nothing consumed 'a.weight"):
            load(write_checkpoint(tmp_path / "crossed", tensors, config))


def test_loaded_weights_fuse_with_their_own_global_scales(tmp_path):
    tensors = {}
    for layer, scale in zip("qkv", (1.0, 0.5, 0.25), strict=True):
        tensors |= modelopt_layer(layer, replaced(ones("nvfp4", 1, 64), global_scale=scale))
    loaded = load(write_checkpoint(tmp_path, tensors, MODELOPT))
    fused = ng.cat([loaded[f"{layer}.weight"] for layer in "qkv"])
    assert ng.gemm(torch.ones(1, 64), fused).tolist() == [[64, 32, 16]]


@pytest.mark.parametrize(
    ("format", "config", "scale_name", "scale_shape"),
    [
        ("fp8_tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", ()),
        ("fp8_row", {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "weight_scale", (130,)),
        ("fp8_tensor", {"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", ()),
        (
            "fp8_128x128",
            {"quant_method": "FP8", "weight_block_size": [128, 128]},
            "weight_scale_inv",
            (2, 2),
        ),
        (
            "fp8_row",
            compressed("float-quantized", num_bits=8, strategy="channel"),
            "weight_scale",
            (130, 1),
        ),
        (
            "fp8_128x128",
            compressed("float-quantized", num_bits=8, strategy="block", block_structure=[128, 128]),
            "weight_scale",
            (2, 2),
        ),
    ],
)
def test_fp8_layouts(tmp_path, format, config, scale_name, scale_shape):
    weight = gaussian(format, 130, 144)
    tensors = fp8_layer(weight, scale_name, weight.scale.reshape(scale_shape))
    loaded = load(write_checkpoint(tmp_path, tensors, config))
    assert loaded["a.weight"].format == weight.format
    assert_same_values(loaded, {"a.weight": weight})


def test_block_scales_may_be_bare_exponents(tmp_path):
    weight = gaussian(ng.Format("e4m3", (128, 128), "e8m0"), 130, 256)
    tensors = fp8_layer(weight, "weight_scale_inv", weight.scale.view(torch.float8_e8m0fnu))
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    assert_same_values(load(write_checkpoint(tmp_path, tensors, config)), {"a.weight": weight})


def test_gpt_oss_stacks_have_k_last(tmp_path):
    weight, bias = gaussian("mxfp4", 3, 8, 64), gaussian(BF16, 3, 8)
    tensors = {
        "e.down_proj_blocks": weight.data.view(3, 8, 2, 16),
        "e.down_proj_scales": weight.scale,
        "e.down_proj_bias": bias,
    }
    loaded = load(write_checkpoint(tmp_path, tensors, {"quant_method": "mxfp4"}))
    assert_same_values(loaded, {"e.down_proj": weight, "e.down_proj_bias": bias})


def test_older_modelopt_has_only_its_own_file(tmp_path):
    weight = gaussian("nvfp4", 4, 32)
    tensors = modelopt_layer("a", weight) | {"a.k_scale": torch.ones(())}
    write_checkpoint(tmp_path, tensors, None)
    quantization = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    assert_same_values(load(tmp_path), {"a.weight": weight})


def test_modelopt_mixes_formats_by_layer(tmp_path):
    narrow, wide = gaussian("nvfp4", 4, 32), gaussian("fp8_tensor", 4, 32)
    tensors = modelopt_layer("experts.0.w1", narrow) | fp8_layer(wide, "weight_scale", wide.scale)
    layers = {"experts": {"quant_algo": "NVFP4"}, "a": {"quant_algo": "FP8"}}
    config = MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    loaded = load(write_checkpoint(tmp_path, tensors, config))
    assert_same_values(loaded, {"a.weight": wide, "experts.0.w1.weight": narrow})


def test_a_pattern_outranks_the_class_in_compressed_tensors(tmp_path):
    narrow, wide = gaussian("mxfp4", 4, 32), gaussian("mxfp6_e2m3", 4, 32)
    config = compressed("mixed-precision", num_bits=4, strategy="group", group_size=32)
    other = compressed("", num_bits=6, strategy="group", group_size=32)["config_groups"]["group_0"]
    config["config_groups"]["group_1"] = other | {"targets": [r"re:.*\.(down|o)_proj$"]}
    expected = {"m.up_proj.weight": narrow, "m.down_proj.weight": wide}
    tensors = {f"{name}_packed": weight.data for name, weight in expected.items()}
    tensors |= {f"{name}_scale": weight.scale for name, weight in expected.items()}
    assert_same_values(load(write_checkpoint(tmp_path, tensors, config)), expected)


def test_a_models_own_scales_are_no_parts_of_a_weight(tmp_path):
    names = ["altup.correct_output_scale", "per_layer_input_scale", "router.per_expert_scale"]
    tensors = {name: torch.rand(3) for name in names}
    assert_same_values(load(write_checkpoint(tmp_path, tensors, MODELOPT)), tensors)


@pytest.fixture
def sharded(tmp_path):
    expected = {f"layers.{i}.weight": gaussian("nvfp4", 4, 32) for i in (2, 10)}
    tensors = {"norm.weight": gaussian(BF16, 5), "steps": torch.tensor(3), "none": torch.ones(0, 2)}
    stored = dict(tensors)
    for name, weight in expected.items():
        stored |= modelopt_layer(name.removesuffix(".weight"), weight)
    folder = tmp_path / "models--owner--model" / "snapshots" / "abc"
    return write_checkpoint(folder, stored, MODELOPT, shards=3), expected | tensors


@on_each_device
def test_a_layer_may_span_shards(sharded, device):
    folder, expected = sharded
    loaded = load(folder, device=device)
    assert {each.device.type for each in loaded.values()} == {device}
    assert_same_values({name: each.to("cpu") for name, each in loaded.items()}, expected)


def test_stream_reads_each_tensor_when_asked(sharded):
    folder, expected = sharded
    tensors = ng.checkpoint.stream(folder / INDEX)
    name, first = next(tensors)
    assert name == "layers.2.weight"
    for shard in folder.glob("*.safetensors"):
        shard.write_bytes(b"")
    assert_same_values({name: first}, {name: expected[name]})
    with pytest.raises(ng.checkpoint.CheckpointError, match=r"'layers\.10\.weight' in .*truncated"):
        next(tensors)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(sharded, encoding):
    folder, expected = sharded
    for file in (folder / "config.json", folder / INDEX):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert_same_values(load(folder), expected)


def test_a_hub_name_fetches_only_what_is_needed_and_follows_the_caches_links(sharded, monkeypatch):
    folder, expected = sharded
    blobs = folder.parents[1] / "blobs"
    blobs.mkdir()
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    requests = []

    def download(name, revision, allow_patterns, **_):
        requests.append((name, revision, allow_patterns))
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_same_values(load("owner/model", revision="v2"), expected)
    shards = sorted(file.name for file in folder.glob("*.safetensors"))
    assert requests[0][:2] == ("owner/model", "v2")
    assert requests[1:] == [("owner/model", "abc", shards)]


@pytest.mark.parametrize("is_packed", [True, False])
def test_the_index_decides_between_a_shard_and_its_overlay(sharded, is_packed):
    folder, expected = sharded
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    weight = gaussian("nvfp4" if is_packed else BF16, 4, 32)
    newer = modelopt_layer("layers.2", weight) if is_packed else {"layers.2.weight": weight}
    if not is_packed:  # its old scales stay behind, beside its old codes
        old = modelopt_layer("layers.2", expected["layers.2.weight"])
        stored = {
            k: v for shard in set(index.values()) for k, v in load_file(folder / shard).items()
        }
        save_file(stored, folder / "old.safetensors")
        index = dict.fromkeys(stored.keys() - old.keys(), "old.safetensors")
    save_file(newer, folder / "overlay.safetensors")
    index |= dict.fromkeys(newer, "overlay.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    assert_same_values(load(folder), expected | {"layers.2.weight": weight})


@pytest.mark.parametrize("name", ["other.safetensors", "other.safetensors.index.json"])
def test_the_config_may_name_the_weights(tmp_path, name):
    write_checkpoint(tmp_path, {"a": torch.zeros(2)}, None, transformers_weights=name)
    save_file({"a": torch.ones(2)}, tmp_path / "other.safetensors")
    index = {"weight_map": {"a": "other.safetensors"}}
    (tmp_path / "other.safetensors.index.json").write_text(json.dumps(index))
    assert_same_values(load(tmp_path), {"a": torch.ones(2)})


def test_tensors_are_aligned_and_own_their_memory(tmp_path):
    tensors = {str(size): torch.arange(size, dtype=torch.uint8) for size in (1, 3, 70, 129)}
    loaded = load(write_checkpoint(tmp_path, tensors, None))
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert_same_values(loaded, tensors)
    assert all(each.data_ptr() % 64 == 0 for each in loaded.values())
    assert all(each.untyped_storage().resizable() for each in loaded.values())


def test_a_stream_outlasts_a_change_of_directory(sharded, monkeypatch):
    folder, expected = sharded
    monkeypatch.chdir(folder)
    tensors = ng.checkpoint.stream(".")
    monkeypatch.chdir(folder.parent)
    assert_same_values(dict(tensors), expected)
