"""Calls whose tensors can each be freed. A case returns its tensors and what binds them."""

import pytest
import torch
from support import BF16, E4M3, gaussian, ints
from torch.nn.functional import ScalingType

import narrowgemm as ng


def nvfp4(name, *shape):
    packed = gaussian("nvfp4", *shape)
    return {f"{name}.{part}": getattr(packed, part) for part in ("data", "scale", "global_scale")}


def packed(t, name):
    parts = t[f"{name}.data"], t[f"{name}.scale"]
    return ng.ScaledTensor(*parts, "nvfp4", global_scale=t[f"{name}.global_scale"])


def bound(function, *arguments, **options):
    """Operands are built now, while their memory is there, and used later."""
    return lambda: function(*arguments, **options)


def fp8(*shape):
    return gaussian(E4M3, *shape)


def dense():
    tensors = {"a": gaussian(BF16, 2, 64), **nvfp4("b", 8, 64), "bias": torch.randn(8)}
    return tensors, lambda t: bound(ng.gemm, t["a"], packed(t, "b"), bias=t["bias"])


def with_epilogue():
    tensors = {**nvfp4("a", 2, 64), "b": torch.randn(64, 8).T, "c": torch.randn(2, 8)}
    tensors |= {"alpha": torch.rand(()), "beta": torch.rand(()), "out": torch.empty(2, 8)}

    def bind(t):
        epilogue = ng.Epilogue(t["alpha"], t["beta"], t["c"])
        return bound(ng.gemm, packed(t, "a"), t["b"], epilogue=epilogue, out=t["out"])

    return tensors, bind


def quantized_result():
    def bind(t):
        epilogue = ng.Epilogue(out_format="nvfp4", out_global_scale=t["out_global_scale"])
        return bound(ng.gemm, t["a"], t["b"], epilogue=epilogue)

    return {"a": torch.randn(2, 64), "b": fp8(16, 64), "out_global_scale": torch.ones(())}, bind


def grouped():
    tensors = {"a": torch.randn(3, 64), **nvfp4("b", 2, 8, 64), "gather": ints(2, 0, 1, 1)}
    tensors |= {"groups.values": ints(0, 3), "groups.total": ints(4), "bias": torch.randn(2, 8)}

    def bind(t):
        groups = ng.Groups.from_starts(t["groups.values"], t["groups.total"])
        options = {"gather": t["gather"], "bias": t["bias"]}
        return bound(ng.grouped_gemm, t["a"], packed(t, "b"), groups, **options)

    return tensors, bind


def lists():
    def bind(t):
        a, b = [t["a"].clone(), t["a"]], [packed(t, "b")] * 2
        return bound(ng.grouped_gemm, a, b, bias=[t["bias"].clone(), t["bias"]])

    return dense()[0], bind


def moe():
    tensors = {"x": torch.randn(3, 64), **nvfp4("gate_up", 2, 64, 64), **nvfp4("down", 2, 64, 32)}
    tensors |= {"topk_ids": torch.randint(2, (3, 2)), "topk_weights": torch.rand(3, 2)}
    options = {"gate_up_bias": torch.randn(64), "down_bias": torch.randn(64)}
    options |= {"expert_map": ints(1, 0)}

    def bind(t):
        weights, routing = (
            (packed(t, "gate_up"), packed(t, "down")),
            (t["topk_ids"], t["topk_weights"]),
        )
        return bound(ng.moe, t["x"], *weights, *routing, **{name: t[name] for name in options})

    return tensors | options, bind


def quantize():
    def bind(t):
        groups = ng.Groups.from_sizes(t["groups.values"])
        return bound(ng.quantize, t["x"], "nvfp4", global_scale=t["global_scale"], groups=groups)

    tensors = {"x": torch.randn(3, 64), "global_scale": torch.ones(2), "groups.values": ints(1, 2)}
    return tensors, bind


def method(use):
    return lambda: (nvfp4("ScaledTensor", 4, 64), lambda t: bound(use, packed(t, "ScaledTensor")))


def joined(join):
    return lambda: (
        nvfp4("operands[0]", 4, 64),
        lambda t: bound(join, [packed(t, "operands[0]")] * 2),
    )


def called(function, **makers):
    """A function of plain tensors, which are passed in this order."""
    return lambda: (
        {name: make() for name, make in makers.items()},
        lambda t: bound(function, *t.values()),
    )


def recipe():
    def bind(t):
        layer = ng.nn.Linear(64, 8, recipe="fp8_delayed", device=t["x"].device)
        layer.weight.data, layer.bias.data = t["weight"], t["bias"]
        layer.product.amax_history = t["amax_history"]
        return bound(layer, t["x"])

    tensors = {"x": torch.randn(2, 3, 64), "weight": torch.randn(8, 64), "bias": torch.randn(8)}
    return tensors | {"amax_history": torch.zeros(3, 1, 1024)}, bind


def nvfp4_experts():
    a, a_scale = ng.compat.nvfp4_quantize(torch.randn(3, 64), 1.0, ints(0, 1))
    b, b_scale = ng.compat.nvfp4_quantize(torch.randn(2, 8, 64), 1.0)
    tensors = {"a": a.view(torch.uint8), "b": b.view(torch.uint8).mT, "a_scale": a_scale}
    tensors |= {"b_scale": b_scale, "alpha": torch.ones(2)}
    tensors |= {"problem_sizes": torch.tensor([[1, 8, 64], [2, 8, 64]])}
    tensors |= {"expert_offsets": ints(0, 1), "blockscale_offsets": ints(0, 128)}
    return tensors, lambda t: bound(ng.compat.nvfp4_grouped_mm, **t)


def scaled_mm_v2(a, b, scale_a, scale_b):
    rows = ScalingType.RowWise
    return ng.compat.functional.scaled_mm(a, b, scale_a, rows, scale_b, rows)


ROW_SCALES = {"scale_a": lambda: torch.ones(2, 1), "scale_b": lambda: torch.ones(1, 8)}
PRODUCTS = {case.__name__: case for case in (dense, with_epilogue, grouped, lists, moe)}
CASES = PRODUCTS | {
    "quantized_result": quantized_result,
    "quantize": quantize,
    "quantize_alone": called(lambda x: ng.quantize(x, "nvfp4"), x=lambda: torch.randn(3, 64)),
    "recipe": recipe,
    "nvfp4_experts": nvfp4_experts,
    "dequantize": method(ng.ScaledTensor.dequantize),
    "to": method(lambda operand: operand.to("meta")),
    "swizzle": method(lambda operand: operand.with_scale_layout("swizzled")),
    "narrow": method(lambda operand: operand.narrow(-1, 0, 32)),
    "index": method(lambda operand: operand[[3, 0]]),
    "cat": joined(ng.cat),
    "stack": joined(ng.stack),
    "encode": called(lambda x: ng.encode(x, "e2m1"), x=lambda: torch.randn(4, 8)),
    "decode": called(lambda x: ng.decode(x, "e2m1"), codes=lambda: torch.ones(4, 8).byte()),
    "scaled_mm": called(
        ng.compat.scaled_mm,
        input=lambda: fp8(2, 64),
        mat2=lambda: fp8(8, 64).T,
        **ROW_SCALES,
        bias=lambda: torch.randn(8),
        scale_result=lambda: torch.ones(()),
    ),
    "scaled_mm_v2": called(
        scaled_mm_v2, mat_a=lambda: fp8(2, 64), mat_b=lambda: fp8(8, 64).T, **ROW_SCALES
    ),
    "scaled_grouped_mm": called(
        ng.compat.scaled_grouped_mm,
        input=lambda: fp8(3, 64),
        mat2=lambda: fp8(2, 8, 64).mT,
        scale_a=lambda: torch.ones(3),
        scale_b=lambda: torch.ones(2, 8),
        offs=lambda: ints(1, 3),
    ),
    "nvfp4_quantize": called(
        ng.compat.nvfp4_quantize,
        x=lambda: torch.randn(3, 64),
        encode_scale=lambda: torch.ones(2),
        expert_offsets=lambda: ints(0, 1),
        blockscale_offsets=lambda: ints(0, 128),
    ),
}


def at_offset(tensor, offset, device):
    """A copy at the end of a storage of its own. An offset of 64 keeps its alignment."""
    memory = torch.empty(offset + tensor.numel(), dtype=tensor.dtype, device=device)
    return memory.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)


def assert_named(name, call):
    with pytest.raises(ValueError, match="has a storage of") as caught:
        call()
    subject = str(caught.value).partition(" has a storage")[0]
    assert name in subject.replace(",", "").split()


def spoil_each(case, device, offset, keeps, prepare):
    """`prepare` takes the call and the tensors, and returns what must fail."""
    originals, bind = case()
    for name in originals:
        tensors = {key: at_offset(each, offset, device) for key, each in originals.items()}
        call = prepare(bind(tensors), tensors)
        storage = tensors[name].untyped_storage()
        storage.resize_(keeps(storage.nbytes()))
        assert_named(name, call)


def warmed(call, tensors):
    call()
    call()
    return call


each_loss = pytest.mark.parametrize(
    ("offset", "keeps"),
    [
        (0, lambda size: 0),
        (0, lambda size: size - 1),
        (64, lambda size: 0),
        (64, lambda size: size - 1),
    ],
    ids=["freed", "shrunk", "freed-view", "shrunk-view"],
)
