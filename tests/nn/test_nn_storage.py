"""A packed module's bytes: stored, moved, cast, and offered as `.weight`."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from support import BF16, FP16, FP32, assert_same, assert_same_bytes, gaussian, on_each_device

import narrowgemm as ng

U8, I32 = torch.uint8, torch.int32
KINDS = [
    {"weights": "nvfp4", "activations": "nvfp4", "input_scale": 1e-3},
    {"weights": "fp8_128x128"},
    {"weights": "mxfp6_e2m3"},
]
each_kind = pytest.mark.parametrize("options", KINDS, ids=lambda options: options["weights"])


def test_stored_bytes_open_as_they_always_have():
    layer = ng.nn.Linear(4, 1, activations="fp8_tensor")
    layer.load_state_dict(
        {
            "weight_e2m1": torch.tensor([[0x21, 0xF4]], dtype=U8),  # 0.5, 1, 2, -6
            "scale_16_e4m3": torch.tensor([[0x40]], dtype=U8),  # 2
            "global_scale": torch.tensor(0x3E800000, dtype=I32),  # 0.25
            "input_scale_e4m3_tensor_fp32": torch.tensor(0x3B800000, dtype=I32),  # 1 / 256
            "bias": torch.tensor([10.0]),
        }
    )
    assert layer.weight.tolist() == [[0.25, 0.5, 1.0, -3.0]]
    assert layer(torch.tensor([4.0, 1.0, 1.0, 1.0])).item() == 0.25 * 448 / 256 - 1.5 + 10


@pytest.mark.parametrize(
    ("format", "layout"),
    [
        (
            "nvfp4",
            {"weight_e2m1": (U8, 130, 70), "scale_16_e4m3": (U8, 130, 9), "global_scale": (I32,)},
        ),
        ("mxfp4", {"weight_e2m1": (U8, 130, 70), "scale_32_e8m0": (U8, 130, 5)}),
        ("mxfp6_e2m3", {"weight_e2m3": (U8, 130, 105), "scale_32_e8m0": (U8, 130, 5)}),
        ("mxfp6_e3m2", {"weight_e3m2": (U8, 130, 105), "scale_32_e8m0": (U8, 130, 5)}),
        ("mxfp8", {"weight_e4m3": (U8, 130, 139), "scale_32_e8m0": (U8, 130, 5)}),
        ("mxfp8_e5m2", {"weight_e5m2": (U8, 130, 139), "scale_32_e8m0": (U8, 130, 5)}),
        ("fp8_tensor", {"weight_e4m3": (U8, 130, 139), "scale_tensor_fp32": (I32, 1, 1)}),
        ("fp8_row", {"weight_e4m3": (U8, 130, 139), "scale_row_fp32": (I32, 130, 1)}),
        ("fp8_1x128", {"weight_e4m3": (U8, 130, 139), "scale_128_fp32": (I32, 130, 2)}),
        ("fp8_128x128", {"weight_e4m3": (U8, 130, 139), "scale_128x128_fp32": (I32, 2, 2)}),
    ],
)
def test_keys_dtypes_and_shapes_are_fixed(format, layout):
    def layout_of(module):
        return {key: (value.dtype, *value.shape) for key, value in module.state_dict().items()}

    mark = {} if "fp8" in format else {"in_features_139": (U8,)}
    assert layout_of(ng.nn.Linear(139, 130, False, weights=format)) == layout | mark
    stacked = {key: (dtype, 3, *shape) for key, (dtype, *shape) in layout.items()}
    assert layout_of(ng.nn.GroupedLinear(3, 139, 130, False, weights=format)) == stacked | mark


def test_the_keys_of_experts_are_fixed():
    layers = [ng.nn.GroupedLinear(2, 32, rows, weights="mxfp4") for rows in (64, 32)]
    assert set(ng.nn.Experts(*layers).state_dict()) == {
        f"{layer}.{key}"
        for layer in ("gate_up", "down")
        for key in ("weight_e2m1", "scale_32_e8m0", "bias")
    }


def assert_alike(actual, expected):
    assert_same_bytes(actual.packed, expected.packed)
    x = torch.randn(3, expected.in_features, device=expected.weight.device)
    assert_same(actual(x), expected(x))


@each_kind
def test_a_module_survives_files_and_copies(options, tmp_path):
    layer, fresh = ng.nn.Linear(70, 8, **options), ng.nn.Linear(70, 8, **options)
    safetensors.torch.save_model(layer, tmp_path / "layer.safetensors")
    safetensors.torch.load_model(fresh, tmp_path / "layer.safetensors")
    for other in (fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_alike(other, layer)
        assert other.packed.data.data_ptr() != layer.packed.data.data_ptr()


@each_kind
def test_a_module_can_start_on_the_meta_device(options):
    layer = ng.nn.Linear(70, 8, **options)
    with torch.device("meta"):
        assigned, filled = ng.nn.Linear(70, 8, **options), ng.nn.Linear(70, 8, **options)
        assert assigned(torch.empty(3, 70)).shape == (3, 8)
    assigned.load_state_dict(layer.state_dict(), assign=True)
    filled.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert_alike(assigned, layer)
    assert_alike(filled, layer)


def test_reset_parameters_draws_a_new_packed_weight():
    layer = torch.nn.utils.skip_init(ng.nn.Linear, 64, 64)
    layer.reset_parameters()
    assert layer.weight.abs().max() == pytest.approx(1 / 8, rel=0.01)
    assert layer.weight.std() == pytest.approx(1 / 8 / 3**0.5, rel=0.05)


@on_each_device
@each_kind
def test_casts_leave_the_weight_and_its_scales(options, device):
    layer = ng.nn.Linear(70, 8, False, **options)
    casts = [(BF16, lambda m: m.to(device, BF16)), (FP16, lambda m: m.half().to(device))]
    for dtype, cast in [*casts, (BF16, lambda m: m.to(device).type(BF16))]:
        other = cast(copy.deepcopy(layer))
        assert (other.weight.dtype, other.weight.device.type) == (dtype, device)
        assert_alike(other.cpu(), layer)


def test_a_global_scale_loads_in_any_shape_and_from_floats():
    fused = ng.nn.Linear.from_weight(ng.cat([gaussian("nvfp4", 4, 32), gaussian("nvfp4", 4, 32)]))
    layer = ng.nn.Linear(32, 8, False)
    layer.load_state_dict(fused.state_dict() | {"global_scale": fused.packed.global_scale})
    assert_alike(layer, fused)


def state_of(**options):
    return ng.nn.Linear(64, 8, **options).state_dict()


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("options", "state", "message"),
    [
        ({"weights": "mxfp8"}, lambda: state_of(weights="mxfp8_e5m2"), "weight_e5m2 is of another"),
        ({"weights": "mxfp6_e2m3"}, lambda: state_of(weights="mxfp6_e3m2"), "another format"),
        ({"weights": "fp8_row"}, lambda: state_of(weights="fp8_1x128"), "scale_128_fp32 is of"),
        ({}, lambda: torch.nn.Linear(64, 8).state_dict(), "weight is of another format"),
        ({}, lambda: state_of(**KINDS[0]), "input_scale_e2m1_16_e4m3 is of another"),
        ({}, lambda: {k: v.float() for k, v in state_of().items()}, "has dtype torch.float32"),
        ({}, lambda: state_of() | {"global_scale": torch.ones(()).half()}, "has dtype"),
        ({}, lambda: state_of() | {"global_scale": torch.ones(3)}, r"expected \(\) or \(8,\)"),
        ({}, lambda: ng.nn.Linear(32, 8).state_dict(), "weight_e2m1 has shape"),
    ],
)
def test_other_bytes_are_refused_and_change_nothing(options, state, message, strict):
    layer = ng.nn.Linear(64, 8, **options)
    before = copy.deepcopy(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state(), strict=strict)
    assert_alike(layer, before)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_weight_reads_as_the_exact_values(mode):
    layer = ng.nn.Linear(70, 8)
    values, x = layer.packed.dequantize(), torch.randn(3, 70)
    outside = layer.weight
    with mode():
        for weight in (layer.weight, outside):
            assert (weight.shape, weight.dtype, weight.requires_grad) == ((8, 70), FP32, False)
            assert_same(x @ weight.T, x @ values.T)
            assert_same(weight.data.reshape(-1)[5:9].half(), values.flatten()[5:9].half())
            assert_same(torch.cat(weight.chunk(2)), values)
            assert (weight.numpy() == values.numpy()).all()
            assert type(weight.clone().add_(1)) is torch.Tensor
            with pytest.raises(RuntimeError, match="no float memory"):
                weight.data_ptr()


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.weight.data.copy_(torch.ones(8, 32)),
        lambda layer: layer.weight.detach().T[0].zero_(),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: torch.nn.init.normal_(layer.weight),
        lambda layer: torch.add(torch.ones(8, 32), 1, out=layer.weight),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
        lambda layer: setattr(layer.weight, "data", torch.ones(8, 32)),
        lambda layer: setattr(layer, "weight", torch.ones(8, 32)),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(8, 32))),
        lambda layer: setattr(layer, "weight", ng.nn.Linear(32, 8).weight),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: setattr(layer.weight, "requires_grad", True),
    ],
)
def test_a_write_to_weight_is_refused_not_lost(write):
    with pytest.raises(RuntimeError, match="read-only"):
        write(ng.nn.Linear(32, 8))
