"""The quantiser of a transpose: the bytes of `quantize`, from plain PyTorch and from the kernel."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    BF16,
    DEVICES,
    INTERPRETED,
    NAMES,
    ROOT,
    UNNAMED,
    assert_same,
    assert_same_bytes,
    gaussian,
    ints,
    run_python,
)

import narrowgemm as ng
from narrowgemm.formats.format import as_format
from narrowgemm.formats.hadamard import transform_columns
from narrowgemm.passes.transposing import (
    pad_groups,
    quantize_transposed,
    quantize_transposed_groups,
)

with_the_kernel = pytest.mark.parametrize("device", DEVICES[0 if INTERPRETED else 1 :])
SEED = torch.tensor([123456789, 2**31 - 1])


def awkward(*shape):
    x = gaussian(BF16, *shape)
    x[..., 3] = 0
    x[..., 5] *= 2.0**-100
    return x


@with_the_kernel
@pytest.mark.parametrize("format", [*NAMES, *UNNAMED], ids=str)
def test_it_writes_the_bytes_of_quantize(format, device):
    format, x = as_format(format), awkward(2, 131, 21)
    x[1, 130, 7] = torch.inf
    expected = ng.quantize(x.mT.contiguous(), format)
    assert_same_bytes(quantize_transposed(x, format, fused=False), expected)
    assert_same_bytes(quantize_transposed(x.to(device), format, fused=True), expected)


@pytest.mark.sanitized
@with_the_kernel
@pytest.mark.parametrize("format", ["nvfp4", "fp8_row"])
def test_padding_rotation_and_noise_are_the_same_in_the_kernel(format, device):
    format, x = as_format(format), awkward(150, 70)
    options = {"multiple": 64, "rotates": True}
    rotated = transform_columns(F.pad(x, (0, 0, 0, 42))).T
    assert_same_bytes(quantize_transposed(x, format, **options), ng.quantize(rotated, format))
    assert_same_bytes(
        quantize_transposed(x.to(device), format, **options, seed=SEED.to(device), fused=True),
        quantize_transposed(x, format, **options, seed=SEED),
    )


@pytest.mark.sanitized
@with_the_kernel
@pytest.mark.parametrize(
    ("format", "chunk", "amax"),
    [
        ("nvfp4", 64, None),
        ("mxfp8", 64, None),
        ("fp8_row", 128, None),
        ("fp8_1x128", 128, None),
        ("fp8_tensor", 128, torch.tensor([1.0, 0.0, 9.0])),
    ],
)
def test_groups_are_the_same_in_the_kernel(format, chunk, amax, device):
    def quantized(device, fused):
        groups = ng.Groups.from_sizes(ints(5, 0, 130)).to(device)
        return quantize_transposed_groups(
            x.to(device),
            as_format(format),
            pad_groups(groups, len(x), chunk),
            rotates=format == "nvfp4",
            amax=None if amax is None else amax.to(device),
            seed=SEED.to(device) if format == "nvfp4" else None,
            fused=fused,
        )

    x = awkward(140, 20)
    x[135:] = torch.nan
    (found, found_scales), (expected, scales) = quantized(device, True), quantized("cpu", False)
    assert_same_bytes(found, expected)
    assert expected.dequantize().isfinite().all()
    if format == "nvfp4":
        assert_same(found_scales, scales)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (0, 0, 0, 0), (0, 9, 0, 0), (5, -2, 1, 99)])
def test_every_live_row_is_placed_once_in_a_chunk_of_its_own_group(sizes):
    padding = pad_groups(ng.Groups.from_sizes(ints(*sizes)), 9, 4)
    ends, start = padding.groups.values.tolist(), 0
    for group, size in enumerate(sizes):
        own = list(range(start, min(start + max(size, 0), 9)))
        rows = padding.rows.flatten()[([0, *ends])[group] : ends[group]]
        assert rows.tolist() == own + [-1] * (-len(own) % 4)
        assert torch.equal(padding.rows[padding.owners == group].flatten(), rows)
        start += len(own)
    assert (padding.rows.flatten()[ends[-1] :] == -1).all()


def test_the_transform_is_transformer_engines():
    path = ROOT.parent / "shared" / "golden" / "rht16_te.safetensors"
    if not path.exists():
        pytest.skip("needs the golden files")
    golden = load_file(path)
    found = transform_columns(golden["x"].T).T
    torch.testing.assert_close(found, golden["transformed"], rtol=0, atol=1e-6)


def test_the_training_kernels_compile_for_hopper_with_wide_loads():
    lines = run_python("import offline_training; offline_training.main('sm_90')").splitlines()
    assert len(lines) == 10
    for line in lines:
        name, loads_vectors, casts_natively = line.split(",")
        assert (loads_vectors, casts_natively) == ("True", str("quantize" in name)), name
