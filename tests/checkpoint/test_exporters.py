"""Each exporter's layouts, against values that the tests' own encoders give."""

import json
import random

import pytest
import torch
from checkpoint_support import assert_same_values, compressed, mutated, write_checkpoint
from published_support import (
    E8M0,
    FBGEMM,
    FP8_STATIC,
    FP8_TILES,
    MXFP8,
    beside,
    compressed_nvfp4,
    encoded,
    fp8,
    modelopt,
    mx,
    n_last,
    nvfp4,
    quark,
    quark_step,
    renamed,
    swizzled,
    torchao,
    torchao_class,
    uneven,
)
from safetensors.torch import load_file
from support import BF16

import narrowgemm as ng
from narrowgemm.checkpoint import CheckpointError, load
from narrowgemm.checkpoint.reader import Reader

U8, INVERSE, EXPERT = torch.uint8, ".weight_scale_inv", "layers.0.mlp.experts.0.up_proj"
ONE_SCALE, BY_ROW = fp8("tensor", shape=()), fp8("row", shape=(-1,))
QUARK_FP8, QUARK_FP4 = quark_step("fp8_e4m3", "per_tensor"), quark_step("fp4")
QUARK_NVFP4 = [quark_step("fp4", group_size=16, scale_format="float32"), QUARK_FP8]
AO = {"data": "._weight_qdata", "scale": "._weight_scale"}
AO_FP8, AO_NVFP4 = (
    "Float8DynamicActivationFloat8WeightConfig",
    "NVFP4DynamicActivationNVFP4WeightConfig",
)
AO_FP4 = {"_type": "torch.dtype", "_data": "float4_e2m1fn_x2"}
AO_GLOBAL = nvfp4("._weight_per_tensor_scale", **AO)
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}
NVFP4_EXPERTS = {"moe_quant_algo": "NVFP4", "group_size": 16}


def calibrated(encode, name="input_scale", value=0.25):
    return beside(encode, **{name: value})


# The config, the encoder, and then the formats of the weight and of its input. Every calibrated
# input has a scale of 0.25, which a star marks.
LAYOUTS = {
    "MiniMax-M2": (
        FP8_TILES | {"fmt": "float8_e4m3fn"},
        fp8((128, 128), INVERSE),
        "fp8_128x128 fp8_1x128",
    ),
    "DeepSeek-V4": (FP8_TILES, fp8((128, 128), ".scale", E8M0), "fp8_128x128 fp8_1x128"),
    "exponents as bytes": (FP8_TILES, fp8((128, 128), INVERSE, U8), "fp8_128x128 fp8_1x128"),
    "Mistral Large": (FP8_TILES, fp8((128, 128), ".qscale_weight"), "fp8_128x128 fp8_1x128"),
    "tiles of 32": (
        FP8_TILES | {"weight_block_size": [32, 32]},
        fp8((32, 32), ".scale", E8M0),
        "mxfp8 mxfp8",
    ),
    "groups in fp32": (
        FP8_TILES | {"weight_block_size": [1, 32]},
        fp8((1, 32), INVERSE),
        "e4m3:32:fp32 e4m3:32:fp32",
    ),
    "Ministral": (
        FP8_STATIC,
        calibrated(fp8("tensor", INVERSE, BF16, ()), "activation_scale"),
        "fp8_tensor fp8_tensor*",
    ),
    "MXFP4 experts": (
        FP8_TILES | {"expert_dtype": "fp4"},
        mx(scale=".scale", dtypes=(torch.int8, E8M0)),
        "mxfp4 fp8_1x128",
    ),
    "MiMo's experts": (FP8_TILES | {"store_dtype": "mxfp4"}, mx(), "mxfp4 fp8_1x128"),
    "experts left in FP8": (
        FP8_TILES | {"expert_dtype": "fp4"},
        fp8((128, 128), ".scale"),
        "fp8_128x128 fp8_1x128",
    ),
    "NVFP4 experts": (FP8_TILES | NVFP4_EXPERTS, calibrated(nvfp4()), "nvfp4 nvfp4*"),
    "MiniMax-M3": (MXFP8, fp8((1, 32), INVERSE, U8), "mxfp8 mxfp8"),
    "MiniMax-M3's NVFP4": (
        MXFP8 | NVFP4_EXPERTS | {"moe_quant_format": "nvfp4-pack-quantized"},
        calibrated(compressed_nvfp4(), "input_global_scale", [4.0]),
        "nvfp4 nvfp4*",
    ),
    "fbgemm": (FBGEMM, fp8("row"), "fp8_row fp8_row"),
    "MXFP8": (modelopt("MXFP8", group_size=32), fp8((1, 32), dtype=U8), "mxfp8 mxfp8"),
    "MXFP4": (modelopt("MXFP4", group_size=32), mx(), "mxfp4 mxfp4"),
    "W4A16_MXFP4": (modelopt("W4A16_MXFP4"), mx(), "mxfp4 None"),
    "W4A8_MXFP4_FP8": (modelopt("W4A8_MXFP4_FP8"), calibrated(mx()), "mxfp4 fp8_tensor*"),
    "W4A8_NVFP4_FP8": (
        modelopt("W4A8_NVFP4_FP8", group_size=32),
        calibrated(nvfp4(group=32)),
        "nvfp4 fp8_tensor*",
    ),
    "NVFP4 in groups of 32": (
        modelopt("NVFP4", group_size=32),
        calibrated(nvfp4(group=32)),
        "nvfp4 e2m1:32:e4m3*",
    ),
    "NVFP4_AWQ": (modelopt("NVFP4_AWQ"), calibrated(nvfp4()), "nvfp4 nvfp4*"),
    "FP8_PB_WO": (
        modelopt("fp8_pb_wo"),
        fp8((128, 128), shape=lambda n, k: (n, 1, k, 1)),
        "fp8_128x128 None",
    ),
    "FP8_PB_WO of 64": (
        modelopt("FP8_PB_WO", group_size=64),
        fp8((64, 64)),
        "e4m3:64x64:fp32 None",
    ),
    "FP8_PB_WO of one scale": (modelopt("FP8_PB_WO"), ONE_SCALE, "fp8_128x128 None"),
    "FP8_BLOCK_SCALES": (
        modelopt("FP8_BLOCK_SCALES"),
        fp8((128, 128), INVERSE),
        "fp8_128x128 fp8_1x128",
    ),
    "W8A16_FP8": (modelopt("W8A16_FP8"), ONE_SCALE, "fp8_tensor None"),
    "modelopt_fp4": (
        {"quant_method": "modelopt_fp4", "quantization": {"quant_algo": "NVFP4"}},
        calibrated(nvfp4()),
        "nvfp4 nvfp4*",
    ),
    "mixed, under another prefix": (
        modelopt(
            "MIXED_PRECISION",
            quantized_layers={"model.layers.0.mlp.experts": {"quant_algo": "MXFP4"}},
        ),
        mx(),
        "mxfp4 mxfp4",
    ),
    "Quark FP8": (
        quark(QUARK_FP8, QUARK_FP8),
        calibrated(fp8("tensor", dtype=BF16, shape=())),
        "fp8_tensor fp8_tensor*",
    ),
    "Quark by row": (
        quark(
            quark_step("fp8_e4m3", "per_channel", ch_axis=0),
            quark_step("fp8_e4m3", "per_channel", ch_axis=1, is_dynamic=True),
        ),
        BY_ROW,
        "fp8_row fp8_row",
    ),
    "Quark tiles": (
        quark(quark_step("fp8_e4m3", "per_block", block_size=[128, 128])),
        fp8((128, 128)),
        "fp8_128x128 None",
    ),
    "Quark MXFP8 tiles": (
        quark(
            quark_step("fp8_e4m3", "per_block", block_size=[32, 32], scale_type="float8_e8m0fnu")
        ),
        fp8((32, 32), dtype=E8M0),
        "mxfp8 None",
    ),
    "Quark MXFP4": (quark(QUARK_FP4, QUARK_FP4 | {"is_dynamic": True}), mx(), "mxfp4 mxfp4"),
    "Quark E2M3": (quark(quark_step("fp6_e2m3")), mx("e2m3"), "mxfp6_e2m3 None"),
    "Quark E3M2": (quark(quark_step("fp6_e3m2")), mx("e3m2"), "mxfp6_e3m2 None"),
    "Quark NVFP4": (
        quark(QUARK_NVFP4, QUARK_NVFP4),
        calibrated(nvfp4(), "input_scale_2"),
        "nvfp4 nvfp4*",
    ),
    "Quark by layer": (
        quark(QUARK_FP8, layer_quant_config={"*experts*": {"weight": QUARK_FP4}}),
        mx(),
        "mxfp4 None",
    ),
    "torchao by row": (torchao(AO_FP8), fp8("row", **AO), "fp8_row fp8_row"),
    "torchao by tensor": (torchao(AO_FP8), fp8("tensor", **AO), "fp8_tensor fp8_tensor"),
    "torchao tiles": (torchao(AO_FP8), fp8((128, 128), **AO), "fp8_128x128 fp8_1x128"),
    "torchao weights": (torchao("Float8WeightOnlyConfig"), fp8("row", **AO), "fp8_row None"),
    "torchao NVFP4": (torchao(AO_NVFP4), swizzled(AO_GLOBAL, AO["scale"]), "nvfp4 nvfp4"),
    "torchao calibrated": (
        torchao(AO_NVFP4),
        calibrated(AO_GLOBAL, "_weight_act_per_tensor_scale"),
        "nvfp4 nvfp4*",
    ),
    "torchao one level": (
        torchao("NVFP4WeightOnlyConfig"),
        swizzled(nvfp4(None, **AO), AO["scale"]),
        "nvfp4 None",
    ),
    "torchao MXFP4": (
        torchao("MXDynamicActivationMXWeightConfig", weight_dtype=AO_FP4),
        swizzled(mx(**AO, dtypes=(U8, E8M0)), AO["scale"]),
        "mxfp4 mxfp8",
    ),
    "torchao by name": (
        torchao(
            "FqnToConfig",
            fqn_to_config={
                "_default": torchao_class(AO_FP8),
                r"re:.*up_proj\.weight": torchao_class(AO_NVFP4),
            },
        ),
        AO_GLOBAL,
        "nvfp4 nvfp4",
    ),
    "AutoRound MXFP4": (
        AUTO_ROUND | {"data_type": "mx_fp", "bits": 4, "act_bits": 4},
        mx(data=".weight_packed"),
        "mxfp4 mxfp4",
    ),
    "AutoRound mixed": (
        AUTO_ROUND
        | {
            "data_type": "mx_fp",
            "bits": 4,
            "extra_config": {".*experts.*": {"bits": 8, "act_bits": 8}},
        },
        fp8((1, 32), dtype=U8),
        "mxfp8 mxfp8",
    ),
    "AutoRound NVFP4": (
        AUTO_ROUND | {"data_type": "nv_fp", "bits": 4, "act_bits": 4},
        calibrated(compressed_nvfp4(), "input_global_scale", [4.0]),
        "nvfp4 nvfp4*",
    ),
    "AutoRound tiles": (
        {"quant_method": "auto-round", "data_type": "fp", "bits": 8, "group_size": [128, 128]},
        fp8((128, 128), INVERSE),
        "fp8_128x128 fp8_1x128",
    ),
}


# compressed-tensors cannot describe the first one's, and servers cannot run the others'.
WITH_UNSAVABLE_INPUTS = {"NVFP4 in groups of 32", "torchao NVFP4", "torchao by name"}


def one_layer(folder, config, encode):
    expected = {f"{EXPERT}.weight": uneven(144, 192)}
    return write_checkpoint(folder, encoded(expected, {"": encode}), config), expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_values_formats_and_input_scale(tmp_path, layout):
    config, encode, formats = LAYOUTS[layout]
    folder, expected = one_layer(tmp_path / "source", config, encode)
    loaded, (weight,) = load(folder), Reader(folder).packed.values()
    assert_same_values(loaded, expected)
    assert f"{weight.read().format} {weight.scheme.activations}" == formats.rstrip("*")
    assert weight.read_input_scale() == (0.25 if formats.endswith("*") else None)
    if formats.startswith("mxfp6_e3m2"):
        with pytest.raises(CheckpointError, match="no layout for mxfp6_e3m2"):
            ng.checkpoint.save(loaded, tmp_path / "again")
        return
    if layout in WITH_UNSAVABLE_INPUTS:
        with pytest.raises(CheckpointError, match="activations=False"):
            ng.checkpoint.save(loaded, tmp_path / "again")
        ng.checkpoint.save(loaded, tmp_path / "again", activations=False)
        inputs = None, None
    else:
        ng.checkpoint.save(loaded, tmp_path / "again")
        inputs = weight.read_inputs()
    (saved,) = Reader(tmp_path / "again").packed.values()
    assert saved.read_inputs() == inputs
    again = saved.read().dequantize()
    # A global scale is saved as its reciprocal, which may move it by one unit in the last place.
    torch.testing.assert_close(again, expected[f"{EXPERT}.weight"], rtol=2**-21, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_changed_config_gives_the_same_values_or_a_clear_error(tmp_path, layout):
    config, encode, _ = LAYOUTS[layout]
    expected, rng = one_layer(tmp_path, config, encode)[1], random.Random(layout)
    for _ in range(15):
        changed = {"quantization_config": mutated(config, rng)}
        (tmp_path / "config.json").write_text(json.dumps(changed))
        try:
            assert_same_values(load(tmp_path), expected)
        except CheckpointError as error:
            assert str(tmp_path) in str(error)


def on_stacks(scale, whole=None, data=""):
    return {"scale": scale, "data": data} | ({"whole": whole} if whole else {})


# The config, the encoder, and what is then done to the stored tensors.
STACKS = {
    "Qwen3-VL": (FP8_TILES, fp8((128, 128), **on_stacks("_scale_inv")), n_last),
    "saved by transformers": (FP8_TILES, fp8((128, 128), **on_stacks("_scale_inv")), dict),
    "Mistral Small 4": (FP8_STATIC, fp8("tensor", **on_stacks("_scale_inv")), dict),
    "ModelOpt NVFP4": (
        modelopt("NVFP4"),
        nvfp4(**on_stacks("_weight_scale", "_weight_scale_2")),
        n_last,
    ),
    "ModelOpt groups of 32": (
        modelopt("NVFP4", group_size=32),
        nvfp4(**on_stacks("_weight_scale", "_weight_scale_2"), group=32),
        n_last,
    ),
    "ModelOpt by expert": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        fp8("tensor", shape=(), **on_stacks("_weight_scale")),
        n_last,
    ),
    "fbgemm": (
        FBGEMM,
        fp8("row", **on_stacks("_scale")),
        lambda stored: n_last(stored) | {k: v for k, v in stored.items() if "down_proj_scale" in k},
    ),
    "torchao": (
        torchao(AO_FP8),
        fp8("row", **on_stacks("_scale", data="_qdata")),
        lambda stored: renamed(n_last(stored), (r"experts\.", "experts._")),
    ),
    "llm-compressor": (
        compressed("nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16),
        compressed_nvfp4(),
        dict,
    ),
}


def stacks(hidden, inner):
    shapes = {"gate_up_proj": (3, 2 * inner, hidden), "down_proj": (3, hidden, inner)}
    return {f"mlp.experts.{name}": uneven(*shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("sizes", [(256, 128), (160, 160), (64, 160)])
@pytest.mark.parametrize("layout", STACKS)
def test_a_stack_has_k_last_however_it_is_stored_and_even_if_it_is_square(tmp_path, layout, sizes):
    (config, encode, arrange), expected = STACKS[layout], stacks(*sizes)
    stored = arrange(encoded(expected, {"": encode}))
    assert_same_values(load(write_checkpoint(tmp_path, stored, config)), expected)


def test_one_scale_may_serve_a_whole_stack(tmp_path):
    expected = {name: each.to(torch.float8_e4m3fn) for name, each in stacks(64, 32).items()}
    stored = n_last(expected) | {f"{name}_weight_scale": torch.tensor(0.5) for name in expected}
    loaded = load(write_checkpoint(tmp_path, stored, modelopt("FP8")))
    assert_same_values(loaded, {name: each.float() / 2 for name, each in expected.items()})


def test_gate_and_up_keep_their_own_global_scales_in_a_stack(tmp_path):
    halves = {"gate": uneven(3, 16, 32), "up": 5 * uneven(3, 16, 32)}
    parts = encoded(halves, {"": compressed_nvfp4()})
    stored = {
        f"mlp.experts.gate_up_proj.{part}": torch.cat(
            [parts[f"gate.{part}"], parts[f"up.{part}"]], 1
        )
        for part in ("weight_packed", "weight_scale", "weight_global_scale")
    }
    loaded = load(write_checkpoint(tmp_path, stored, STACKS["llm-compressor"][0]))
    assert_same_values(loaded, {"mlp.experts.gate_up_proj": torch.cat([*halves.values()], 1)})


@pytest.mark.parametrize(
    ("algorithm", "encode"),
    [
        ("MXFP4", mx(**on_stacks("_weight_scale"))),
        ("MXFP8", fp8((1, 32), "_weight_scale", U8, data="")),
    ],
)
@pytest.mark.parametrize("sizes", [(64, 32), (64, 64)])
def test_a_stack_with_its_blocks_along_n_is_refused(tmp_path, algorithm, encode, sizes):
    stored = encoded(n_last(stacks(*sizes)), {"": encode})
    with pytest.raises(CheckpointError, match="unknown to narrowgemm"):
        load(write_checkpoint(tmp_path, stored, modelopt(algorithm)))


def test_awqs_factors_are_multiplied_into_a_float_weight(tmp_path):
    factors = (torch.rand(192) + 0.5).to(BF16)
    encode = beside(nvfp4(), pre_quant_scale=factors)
    folder, expected = one_layer(tmp_path, modelopt("NVFP4_AWQ"), encode)
    assert_same_values(load(folder), {name: each * factors for name, each in expected.items()})
    for bad, words in ((factors / 0, "NaN or Inf"), (factors[1:], r"expected \(192,\)")):
        one_layer(tmp_path, modelopt("NVFP4_AWQ"), beside(nvfp4(), pre_quant_scale=bad))
        with pytest.raises(CheckpointError, match=f"pre_quant_scale.*{words}"):
            load(folder)


def test_fp4_codes_may_have_safetensors_own_dtype(tmp_path):
    encode = mx(dtypes=(torch.float4_e2m1fn_x2, E8M0))
    folder, expected = one_layer(tmp_path, modelopt("MXFP4"), encode)
    assert_same_values(load(folder), expected)


def test_a_models_own_scale_is_not_taken_for_deepseeks(tmp_path):
    tensors = {"q_norm.scale": torch.rand(4), "q_norm.weight": torch.rand(4)}
    assert_same_values(load(write_checkpoint(tmp_path, tensors, FP8_TILES)), tensors)


def test_quarks_cache_scales_are_saved_under_the_usual_names(tmp_path):
    layers = {f"attn.{each}_proj.weight": uneven(8, 32) for each in "kv"}
    stored = encoded(
        layers,
        {"k_": beside(ONE_SCALE, output_scale=2.0), "v_": beside(ONE_SCALE, output_scale=3.0)},
    )
    config = quark(QUARK_FP8, export={"kv_cache_group": ["*k_proj", "*v_proj"]})
    ng.checkpoint.save(load(write_checkpoint(tmp_path / "a", stored, config)), tmp_path / "b")
    saved = load_file(tmp_path / "b" / "model.safetensors")
    assert (saved["attn.k_scale"].item(), saved["attn.v_scale"].item()) == (2, 3)


def test_the_config_may_be_under_compressed_tensors_older_key(tmp_path):
    expected = {"a.weight": uneven(8, 32)}
    config = compressed("naive-quantized", num_bits=8, strategy="channel")
    write_checkpoint(tmp_path, encoded(expected, {"": fp8("row")}), None, compression_config=config)
    assert_same_values(load(tmp_path), expected)


@pytest.mark.parametrize(
    ("config", "encode", "cause"),
    [
        ({"quant_method": "awq"}, ONE_SCALE, "'awq'"),
        (modelopt("NVFP4_SVD"), nvfp4(), "'NVFP4_SVD'"),
        (modelopt("MXFP4", group_size=16), mx(), "group_size"),
        (modelopt("NVFP4"), nvfp4(".weight_amax"), "weight_scale_2' is missing"),
        (modelopt("NVFP4"), beside(nvfp4(), pre_quant_scale=torch.ones(192)), "pre_quant_scale"),
        (FP8_TILES, fp8((64, 64), INVERSE), "shape (3, 3)"),
        (
            FP8_TILES,
            beside(fp8((128, 128), INVERSE), weight_scale=torch.ones(2, 2)),
            "nothing consumed",
        ),
        (FP8_TILES, mx(dtypes=(torch.int8, E8M0)), "torch.int8"),
        (FP8_TILES | {"expert_dtype": "int4"}, mx(), "'int4'"),
        (
            FP8_TILES | NVFP4_EXPERTS,
            nvfp4(".weight_global_scale", data=".weight_packed"),
            "weight_packed",
        ),
        (quark(quark_step("int4")), mx(), "'int4'"),
        (quark(quark_step("fp4", scale_format="e5m3")), mx(), "'e5m3'"),
        (quark(quark_step("fp4", ch_axis=0)), mx(), "ch_axis"),
        (quark(quark_step("fp8_e4m3", "per_channel", ch_axis=1)), BY_ROW, "ch_axis"),
        (quark(QUARK_FP4, algo_config=[{"name": "rotation", "r4": True}]), mx(), "r4"),
        (quark(QUARK_FP4, export={"weight_format": "fake_quantized"}), mx(), "fake_quantized"),
        (torchao("Int4WeightOnlyConfig"), mx(**AO), "Int4WeightOnlyConfig"),
        (torchao(AO_FP8), beside(fp8("row", **AO), _weight_act_pre_scale=1.0), "act_pre_scale"),
        (AUTO_ROUND | {"data_type": "int", "bits": 4}, mx(), "'int'"),
        (
            AUTO_ROUND | {"data_type": "mx_fp", "bits": 4, "rotation_config": {"a": 1}},
            mx(),
            "rotation",
        ),
    ],
)
def test_an_unknown_layout_is_called_unknown(tmp_path, config, encode, cause):
    with pytest.raises(CheckpointError, match="unknown to narrowgemm") as caught:
        load(one_layer(tmp_path, config, encode)[0])
    assert cause in str(caught.value)


@pytest.mark.parametrize("dtype", ["F6_E2M3", "F8_E3M4"])
def test_an_unknown_dtype_is_not_called_damage(tmp_path, dtype):
    write_checkpoint(tmp_path, {}, None)
    header = json.dumps({"a": {"dtype": dtype, "shape": [4], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + bytes(3)
    )
    with pytest.raises(CheckpointError, match=f"{dtype}.*unknown to narrowgemm") as caught:
        load(tmp_path)
    assert "damaged" not in str(caught.value)
