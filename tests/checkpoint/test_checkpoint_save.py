"""`checkpoint.save` writes what we, safetensors and compressed-tensors all read back."""

import json

import pytest
import torch
from checkpoint_support import INDEX, assert_same_values
from safetensors.torch import load_file
from support import BF16, gaussian, on_each_device, replaced

import narrowgemm as ng

CheckpointError = ng.checkpoint.CheckpointError
load, save = ng.checkpoint.load, ng.checkpoint.save
HELD = ["nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8", "fp8_tensor", "fp8_row"]
HELD += ["fp8_1x128", "fp8_128x128"]


def weights_in(format):
    """FP8's blocks may be partial."""
    length = 160 if format.startswith("fp8") else 96
    return {"a.weight": gaussian(format, 130, length), "lm_head.weight": gaussian(BF16, 3, 5)}


@on_each_device
@pytest.mark.parametrize("shard_bytes", [1, 10**9])
def test_every_format_comes_back_exactly_beside_the_others(tmp_path, shard_bytes, device):
    tensors = {f"{format}.weight": weights_in(format)["a.weight"] for format in HELD}
    tensors |= {
        "swizzled.weight": gaussian("nvfp4", 5, 48, scale_layout="swizzled"),
        "view.weight": gaussian("mxfp4", 8, 96).narrow(1, 32, 32)[::2],
        "odd": torch.ones(3, dtype=torch.bool),
        "transposed": torch.randn(3, 5, requires_grad=True).T,
        "scalar": torch.tensor(7),
    }
    moved = ((name, tensor.to(device)) for name, tensor in tensors.items())
    save(moved, tmp_path, config={"model_type": "x"}, shard_bytes=shard_bytes)
    assert_same_values(load(tmp_path), tensors)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "x"
    shards = list(tmp_path.glob("*.safetensors"))
    assert len(shards) == (len(tensors) if shard_bytes == 1 else 1)
    for tensor in (each for shard in shards for each in load_file(shard).values()):
        assert tensor.data_ptr() % tensor.element_size() == 0


@pytest.mark.parametrize("format", HELD)
def test_compressed_tensors_reads_the_same_values(tmp_path, format):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    tensors = weights_in(format)
    save(tensors, tmp_path)
    described = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config = QuantizationConfig.model_validate(described)
    (scheme,) = config.config_groups.values()
    stored = load_file(tmp_path / "model.safetensors")
    parts = {name[2:]: tensor for name, tensor in stored.items() if name.startswith("a.")}
    theirs = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)
    assert config.ignore == ["lm_head"]
    assert torch.equal(theirs["weight"], tensors["a.weight"].dequantize(theirs["weight"].dtype))


def test_global_scales_survive_being_stored_as_divisors(tmp_path):
    found = {
        f"{i}.weight": ng.quantize(torch.randn(1, 16) * 1.3**i, "nvfp4") for i in range(-40, 40)
    }
    save(found, tmp_path / "found")
    assert_same_values(load(tmp_path / "found"), found)
    given = {name: replaced(each, global_scale=torch.rand(()) + 1) for name, each in found.items()}
    save(given, tmp_path / "given")
    for name, weight in load(tmp_path / "given").items():
        places = weight.global_scale.view(torch.int32) - given[name].global_scale.view(torch.int32)
        assert places.abs() <= 1


@pytest.mark.parametrize("size", [0, 1e-38, 1e-36, 1e-35, 1e37])
def test_a_weight_of_any_size_comes_back_exactly(tmp_path, size):
    """Weight decay takes an expert that no token reaches to the bottom of fp32's range."""
    tensors = {"a.weight": ng.quantize(torch.randn(4, 32) * size, "nvfp4")}
    assert tensors["a.weight"].dequantize().any() == bool(size)
    save(tensors, tmp_path)
    assert_same_values(load(tmp_path), tensors)


def test_a_global_scale_folds_into_fp32_scales(tmp_path):
    tensors = {"a.weight": gaussian("fp8_row", 4, 32, global_scale=0.3)}
    save(tensors, tmp_path)
    assert_same_values(load(tmp_path), tensors)


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("a.weight", lambda: gaussian("mxfp6_e3m2", 2, 32), "no layout for mxfp6_e3m2"),
        (
            "a.weight",
            lambda: replaced(gaussian("nvfp4", 2, 32), global_scale=torch.tensor(1e-40)),
            "no reciprocal",
        ),
        ("a.weight", lambda: gaussian("mxfp8_e5m2", 2, 32), "it holds nvfp4, mxfp4"),
        ("a.weight", lambda: gaussian("nvfp4", 2, 24), "a multiple of 16"),
        ("a.weight", lambda: gaussian("nvfp4", 2, 2, 16), "only matrices"),
        ("a.weight", lambda: gaussian("mxfp4", 2, 32, global_scale=2.0), "has a global scale"),
        ("a.weight", lambda: ng.cat([gaussian("nvfp4", 2, 16) for _ in "ab"]), "rows differ"),
        ("a.weight", lambda: ng.quantize(torch.full((2, 16), torch.nan), "nvfp4"), "not finite"),
        ("a.kernel", lambda: gaussian("nvfp4", 2, 16), "'.weight'"),
    ],
)
def test_what_the_layout_cannot_hold_is_refused_and_leaves_nothing(tmp_path, name, make, words):
    with pytest.raises(CheckpointError, match=f"'{name}' cannot be saved: .*{words}"):
        save({"first": torch.ones(2), name: make()}, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_name_is_written_once(tmp_path):
    with pytest.raises(CheckpointError, match=r"'a.weight_scale' would be written twice"):
        save({"a.weight": gaussian("mxfp4", 2, 32), "a.weight_scale": torch.ones(1)}, tmp_path)


def test_overwriting_is_asked_for_and_takes_only_the_old_checkpoint(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    old, new = weights_in("nvfp4"), weights_in("mxfp4")
    save(old, tmp_path, shard_bytes=1)
    assert (tmp_path / INDEX).exists()
    with pytest.raises(FileExistsError, match=r"config.json exists"):
        save(new, tmp_path)

    def interrupted():
        yield from new.items()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(interrupted(), tmp_path, overwrite=True, shard_bytes=1)
    assert_same_values(load(tmp_path), old)
    save(new, tmp_path, overwrite=True)
    assert_same_values(load(tmp_path), new)
    names = sorted(file.name for file in tmp_path.iterdir())
    assert names == ["config.json", "model.safetensors", "tokenizer.json"]


def test_nothing_loads_until_all_is_written(tmp_path):
    def watched():
        for item in weights_in("nvfp4").items():
            yield item
            assert not (tmp_path / "out").exists() and not list(tmp_path.rglob("config.json"))

    save(watched(), tmp_path / "out", shard_bytes=1)
    assert [each.name for each in tmp_path.iterdir()] == ["out"]
