"""A checkpoint that is damaged, unknown or hostile gets an error that says where."""

import copy
import json
import os
import random
import re
import time

import pytest
import torch
from checkpoint_support import (
    COMPRESSED_NVFP4,
    INDEX,
    MODELOPT,
    assert_same_values,
    compressed,
    edit_json,
    modelopt_layer,
    mutated,
    write_checkpoint,
)
from support import BF16, E4M3, gaussian, ones, replaced

import narrowgemm as ng
from narrowgemm.checkpoint.packed import bad_codes
from narrowgemm.formats.elements import ELEMENTS

CheckpointError, load = ng.checkpoint.CheckpointError, ng.checkpoint.load
SINGLE, SECOND = "model.safetensors", "model-00002-of-00002.safetensors"


def refusal(folder, *words):
    with pytest.raises(CheckpointError) as caught:
        load(folder)
    message = str(caught.value)
    assert all(word in message for word in words), message
    return message


@pytest.fixture
def tensors():
    return modelopt_layer("a", gaussian("nvfp4", 4, 32)) | {"z.weight": gaussian(BF16, 8, 8)}


@pytest.fixture
def sharded(tmp_path, tensors):
    return write_checkpoint(tmp_path / "model", tensors, MODELOPT, shards=2)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("a.weight_scale", torch.ones(2, 4).to(E4M3), "shape (2, 4); expected (4, 2)"),
        ("a.weight_scale", torch.ones(8).to(E4M3), "shape (8,)"),
        ("a.weight_scale", torch.ones(4, 2), "dtype torch.float32"),
        ("a.weight_scale", None, "is missing"),
        ("a.weight_scale_2", None, "is missing"),
        ("a.weight_scale_2", torch.ones(4), "shape (4,)"),
        ("a.weight_scale_2", torch.tensor(1), "dtype torch.int64"),
        ("a.weight_scale_2", torch.tensor(-1.0), "is -1.0"),
        ("a.weight", torch.ones(4, 16).to(E4M3), "as the config says nvfp4"),
        ("a.weight", torch.ones(64).byte(), "shape (64,)"),
        ("a.pre_quant_scale", torch.ones(32), "nothing consumed"),
        ("a.mystery", torch.ones(32), "nothing consumed"),
        ("z.weight_scale", torch.ones(()), "nothing consumed"),
        ("gone.input_scale", torch.ones(()), "nothing consumed"),
        ("attention.k_scale", torch.ones(()), "nothing consumed"),
        ("experts.gate_up_proj", torch.ones(2, 4, 4).to(E4M3), "as the config says nvfp4"),
        ("experts.matrices", torch.ones(2, 4, 4).to(E4M3), "nothing consumed"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(tmp_path, tensors, name, value, words):
    changed = {key: each for key, each in (tensors | {name: value}).items() if each is not None}
    refusal(write_checkpoint(tmp_path, changed, MODELOPT), repr(name), SINGLE, words)


def test_quantised_tensors_need_a_config_that_declares_them(tmp_path, tensors):
    refusal(write_checkpoint(tmp_path, tensors, None), "'a.weight'", "no quantization_config")


def test_every_expert_with_a_bad_global_scale_is_named(tmp_path):
    scales, tensors = torch.tensor([1, 0, torch.inf, torch.nan]), {}
    for expert, scale in enumerate(scales):
        weight = replaced(ones("nvfp4", 2, 16), global_scale=scale)
        tensors |= modelopt_layer(f"experts.{expert}.w1", weight)
    message = refusal(write_checkpoint(tmp_path, tensors, MODELOPT), SINGLE)
    assert re.findall(r"experts\.(\d)", message) == ["1", "2", "3"]
    stack = modelopt_layer("experts", replaced(ones("nvfp4", 4, 2, 16), global_scale=scales))
    message = refusal(write_checkpoint(tmp_path, stack, MODELOPT), "'experts.weight_scale_2'")
    assert re.findall(r"expert (\d)", message) == ["1", "2", "3"]


@pytest.mark.parametrize("divisor", [0.0, 1e-45, torch.inf])
def test_a_divisor_must_have_a_reciprocal(tmp_path, tensors, divisor):
    stored = {
        "a.weight_packed": tensors["a.weight"],
        "a.weight_scale": tensors["a.weight_scale"],
        "a.weight_global_scale": torch.tensor([divisor]),
    }
    refusal(write_checkpoint(tmp_path, stored, COMPRESSED_NVFP4), "'a.weight_global_scale'")


def test_the_one_scale_of_an_fp8_tensor_is_global_too(tmp_path):
    stored = {"a.weight": torch.ones(2, 2).to(E4M3), "a.weight_scale": torch.zeros(())}
    refusal(write_checkpoint(tmp_path, stored, {"quant_algo": "FP8"}), "'a.weight_scale'", "0.0")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "gptq"}, "'gptq'"),
        ({}, "quant_method' is missing"),
        ("nvfp4", "expected an object"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        (MODELOPT | {"group_size": 24}, "group_size' is 24"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 100]}, "[128, 100]"),
        (compressed("pack-quantized", type="int", num_bits=4), "'int'"),
        (compressed("float-quantized", symmetric=False), "symmetric"),
        (COMPRESSED_NVFP4 | {"format": "mxfp4-pack-quantized"}, "'nvfp4-pack-quantized'"),
        (COMPRESSED_NVFP4 | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (COMPRESSED_NVFP4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_an_unknown_method_is_named(tmp_path, tensors, config, words):
    refusal(write_checkpoint(tmp_path, tensors, config), "config.json", words)


@pytest.mark.parametrize("pattern", ["re:(a+)+$", "re:["])
def test_a_pattern_can_neither_hang_nor_crash(tmp_path, tensors, pattern):
    config = copy.deepcopy(COMPRESSED_NVFP4)
    config["config_groups"]["group_0"]["targets"] = [pattern]
    refusal(write_checkpoint(tmp_path, tensors, config), "targets", pattern)


def test_modelopts_two_files_must_agree(sharded):
    (sharded / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    refusal(sharded, "config.json has the quant_algo NVFP4", "hf_quant_config.json has FP8")


def test_a_missing_shard(sharded):
    (sharded / SECOND).unlink()
    refusal(sharded, f"{SECOND} is missing", "'a.weight_scale'")


def test_an_index_that_disagrees_with_its_shards(sharded):
    edit_json(sharded / INDEX, lambda index: index["weight_map"].update({"a.weight": SECOND}))
    refusal(sharded, f"{SECOND} lacks 'a.weight'")
    edit_json(sharded / INDEX, lambda index: index["weight_map"].pop("a.weight"))
    refusal(sharded, "'a.weight' in", f"is not listed in {INDEX}")


def test_an_index_that_forgets_a_whole_shard(tmp_path):
    write_checkpoint(tmp_path, {"a": torch.ones(1), "b": torch.ones(1)}, None, shards=2)
    edit_json(tmp_path / INDEX, lambda index: index["weight_map"].pop("b"))
    refusal(tmp_path, INDEX, "there are more")


def test_a_file_cut_at_any_length(tmp_path, tensors):
    file = write_checkpoint(tmp_path, tensors, MODELOPT) / SINGLE
    whole = file.read_bytes()
    for length in [*range(0, len(whole), 7), len(whole) - 1]:
        file.write_bytes(whole[:length])
        refusal(tmp_path, SINGLE, "truncated")
    file.write_bytes(whole + b"more")
    refusal(tmp_path, SINGLE, "damaged")
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    refusal(tmp_path, SINGLE, "git lfs pull")


@pytest.mark.parametrize("way", ["parent", "absolute", "windows", "link", "linked folder"])
def test_a_shard_outside_the_folder_is_refused(sharded, way):
    outside = (sharded / SECOND).rename(sharded.parent / SECOND)
    (sharded / SECOND).symlink_to(outside)
    (sharded / "up").symlink_to(sharded.parent)
    name = {
        "parent": f"../{SECOND}",
        "absolute": str(outside),
        "windows": f"..\\{SECOND}",
        "link": SECOND,
        "linked folder": f"up/{SECOND}",
    }[way]
    index = sharded / INDEX
    index.write_text(index.read_text().replace(json.dumps(SECOND), json.dumps(name)))
    refusal(sharded, INDEX, "a.weight_scale", "leads out")


def test_pickles_are_never_opened(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    torch.save({"a.weight": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    refusal(tmp_path, "Pickled")
    (tmp_path / INDEX).write_text('{"weight_map": {"a.weight": "pytorch_model.bin"}}')
    refusal(tmp_path, "pytorch_model.bin", ".safetensors file")


@pytest.mark.parametrize("file", ["config.json", INDEX])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[" * 100_000, "nested"),
        ('{"a":' * 100 + "1" + "}" * 100, "nested"),
        ('{"a": 1, "a": 2}', "'a' has two different values"),
        ('{"a": 1,}', "line 1"),
        ("[]", "expected a JSON object"),
        ("", "valid JSON"),
    ],
    ids=["endless", "deep", "repeated", "comma", "list", "empty"],
)
def test_bad_json(sharded, file, text, words):
    (sharded / file).write_text(text)
    refusal(sharded, file, words)


@pytest.mark.parametrize("file", ["config.json", INDEX, SECOND])
def test_json_over_the_limit_is_not_read(sharded, file):
    with (sharded / file).open("wb") as stream:
        stream.write((100_000_001).to_bytes(8, "little"))
        stream.truncate(100_000_100)
    refusal(sharded, file, "header too large" if file == SECOND else "the limit is 100 MB")


def test_a_path_that_is_no_checkpoint(tmp_path, sharded):
    refusal(tmp_path / "absent", "absent is neither a folder nor a hub name")
    refusal(tmp_path, "config.json is missing")
    refusal(sharded / SECOND, "expected the folder")
    with pytest.raises(TypeError, match="path is a NoneType"):
        load(None)


def test_a_name_cannot_steer_a_terminal(tmp_path, tensors):
    tensors["\x1b[2J.weight_scale"] = torch.ones(())
    assert "\x1b" not in refusal(write_checkpoint(tmp_path, tensors, MODELOPT), r"\x1b[2J")


@pytest.mark.parametrize("layout", ["modelopt", "deepseek", "compressed"])
def test_mutated_json_gives_an_error_or_the_right_model(tmp_path, tensors, layout):
    if layout == "compressed":
        formats = ["nvfp4", "mxfp4", "mxfp8", "fp8_row", "fp8_tensor", "fp8_128x128"]
        weights = {f"{name}.weight": gaussian(name, 4, 256) for name in formats}
        ng.checkpoint.save(weights, tmp_path, shard_bytes=4000)
    elif layout == "deepseek":
        weight = gaussian("fp8_128x128", 130, 256)
        tensors = {"a.weight": weight.data.view(E4M3), "a.weight_scale_inv": weight.scale}
        config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
        write_checkpoint(tmp_path, tensors, config, shards=2)
    else:
        write_checkpoint(tmp_path, tensors, MODELOPT, shards=2)
    expected, rng, outcomes = load(tmp_path), random.Random(0), set()
    for file in (tmp_path / "config.json", tmp_path / INDEX, min(tmp_path.glob("*.safetensors"))):
        original = file.read_bytes()
        end = 8 + int.from_bytes(original[:8], "little") if file.suffix != ".json" else None
        for _ in range(200 if layout == "compressed" and file.stem == "config" else 40):
            text = json.dumps(mutated(json.loads(original[8:end] if end else original), rng))
            size = len(text).to_bytes(8, "little")
            file.write_bytes(size + text.encode() + original[end:] if end else text.encode())
            try:
                assert_same_values(load(tmp_path), expected)
                outcomes.add("right")
            except CheckpointError as error:
                assert str(tmp_path) in str(error)
                outcomes.add("refused")
        file.write_bytes(original)
    assert outcomes == {"right", "refused"}


def block_scaled(layout):
    """The tensors and config of one layer, and the name of its scales."""
    if layout == "modelopt":
        return modelopt_layer("a", gaussian("nvfp4", 4, 32)), MODELOPT, "a.weight_scale"
    if layout == "gpt_oss":
        weight = gaussian("mxfp4", 3, 4, 64)
        stack = {"e.down_proj_blocks": weight.data.view(3, 4, 2, 16)}
        config = {"quant_method": "mxfp4"}
        return stack | {"e.down_proj_scales": weight.scale}, config, "e.down_proj_scales"
    if layout.startswith("deepseek"):
        dtype = torch.float8_e8m0fnu if layout.endswith("e8m0") else torch.float32
        tensors = {"a.weight": torch.ones(130, 256).to(E4M3)}
        tensors["a.weight_scale_inv"] = torch.ones(2, 2).to(dtype)
        config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        return tensors, config, "a.weight_scale_inv"
    if layout == "fp8_row":
        tensors = {
            "a.weight": torch.ones(4, 8).to(E4M3),
            "a.weight_scale": torch.ones(4, 1).to(BF16),
        }
        config = compressed("float-quantized", num_bits=8, strategy="channel")
        return tensors, config, "a.weight_scale"
    weight, bits = gaussian(layout, 4, 64), int(layout[4])
    data = {"a.weight": weight.data.view(E4M3)} if bits == 8 else {"a.weight_packed": weight.data}
    config = compressed(
        "mixed-precision", num_bits=bits, strategy="group", group_size=32, scale_dtype="torch.uint8"
    )
    return data | {"a.weight_scale": weight.scale}, config, "a.weight_scale"


@pytest.mark.parametrize(
    ("layout", "good", "bad"),
    [
        ("modelopt", [0, 0x80, 0x7E], [0x7F, 0xFF, 0x81, 0xB8]),
        *(
            (layout, [0, 0x7F, 0x80, 0xFE], [0xFF])
            for layout in ("gpt_oss", "deepseek_e8m0", "mxfp4", "mxfp6_e2m3", "mxfp8")
        ),
        *(
            (layout, [0.0, -0.0], [torch.nan, torch.inf, -torch.inf, -1e-3])
            for layout in ("deepseek", "fp8_row")
        ),
    ],
)
def test_a_block_scale_that_is_nan_infinite_or_negative(tmp_path, layout, good, bad):
    tensors, config, name = block_scaled(layout)
    scale = tensors[name] if tensors[name].itemsize > 1 else tensors[name].view(torch.uint8)
    for value in good:
        scale.view(-1)[-1] = value
        assert len(load(write_checkpoint(tmp_path, tensors, config))) == 1
    for value in bad:
        scale.view(-1)[-1] = value
        place = str([size - 1 for size in scale.shape])
        refusal(write_checkpoint(tmp_path, tensors, config), repr(name), SINGLE, place)
        with pytest.raises(CheckpointError, match="NaN, infinite or negative"):
            ng.checkpoint.stream(tmp_path)


@pytest.mark.parametrize("layout", ["fp8_row", "deepseek", "mxfp8"])
@pytest.mark.parametrize("sign", [0, 0x80])
def test_a_code_that_is_nan(tmp_path, layout, sign):
    tensors, config, _ = block_scaled(layout)
    codes = tensors["a.weight"].view(torch.uint8)
    codes[2, 5] = sign | 0x7E
    assert len(load(write_checkpoint(tmp_path, tensors, config))) == 1
    codes[2, 5] = sign | 0x7F
    refusal(write_checkpoint(tmp_path, tensors, config), "'a.weight'", SINGLE, "NaN", "[2, 5]")


def test_a_code_that_is_nan_is_not_written_either(tmp_path):
    weight = ng.quantize(torch.randn(8, 32), "fp8_row")
    weight.data.view(torch.uint8)[2, 5] = 0x7F
    with pytest.raises(CheckpointError, match=r"a\.weight' cannot be saved: it is NaN .*\[2, 5\]"):
        ng.checkpoint.save({"a.weight": weight}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e2m1"])
def test_the_bad_codes_are_those_that_decode_to_nan_or_inf(element):
    for byte in torch.arange(256, dtype=torch.uint8).split(1):
        is_finite = ng.decode(byte, element).isfinite().all()
        assert (bad_codes(byte, ELEMENTS[element]) is None) == is_finite


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("way", ["renamed over", "in place", "with its times kept", "deleted"])
def test_a_file_that_is_saved_again_never_mixes_two_models(tmp_path, shards, way):
    old, new = (
        write_checkpoint(tmp_path / str(n), dict.fromkeys("ab", torch.tensor([n])), None, shards)
        for n in (1, 2)
    )
    tensors = ng.checkpoint.stream(old)
    assert next(tensors)[1] == 1
    time.sleep(0.02)  # past a tick of the file system's clock
    for file in old.glob("*.safetensors"):
        status = file.stat()
        if way == "renamed over":
            (new / file.name).rename(file)
        elif way == "deleted":
            file.unlink()
        else:
            file.write_bytes((new / file.name).read_bytes())
        if way == "with its times kept":
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(CheckpointError, match=r"'b' in .*was replaced"):
        next(tensors)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent.safetensors", "is missing"),
        ("absent.safetensors.index.json", "is missing"),
        ("../model.safetensors", "leads out"),
        ("adapter_model.bin", ".safetensors"),
    ],
)
def test_the_weights_that_a_config_names_must_be_there(sharded, name, words):
    edit_json(sharded / "config.json", lambda config: config.update(transformers_weights=name))
    refusal(sharded, name, words)
