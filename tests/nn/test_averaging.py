"""Moving averages leave a packed layer's codes and scales alone, or raise."""

import copy
import pickle
from operator import setitem

import pytest
import safetensors.torch
import torch
from module_support import (
    MODULES,
    STATIC,
    each_module,
    run,
    stored_tensors,
    tensors_of,
)
from support import assert_same
from torch.optim import swa_utils

import narrowgemm as ng

AVERAGES = {
    "swa": {},
    "ema": {"avg_fn": swa_utils.get_ema_avg_fn(0.9999)},
    "multi ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9999)},
}


def assert_same_stored(module, expected):
    for pair in zip(stored_tensors(module), stored_tensors(expected), strict=True):
        assert torch.equal(*pair)


@each_module
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("options", AVERAGES.values(), ids=AVERAGES)
def test_averaging_leaves_a_frozen_weight_and_averages_the_bias(build, options, use_buffers):
    module = build()
    averaged = swa_utils.AveragedModel(module, use_buffers=use_buffers, **options)
    bias, mean = [next(p for p in m.parameters() if p.requires_grad) for m in (module, averaged)]
    for step in range(5):
        bias.data.fill_(step)
        averaged.update_parameters(module)
    assert_same_stored(averaged.module, module)
    assert mean.mean().item() == pytest.approx(1e-3 if options else 2.0, rel=1e-2)


def blend(mean, new):
    return 0.9999 * mean + (1 - 0.9999) * new


LOOPS = {
    "copy_": (tensors_of, lambda mean, new: mean.copy_(blend(mean, new))),
    "data": (
        lambda m: m.parameters(),
        lambda mean, new: mean.data.copy_(blend(mean.data, new.data)),
    ),
    "data of all": (tensors_of, lambda mean, new: mean.data.copy_(blend(mean.data, new.data))),
    "index": (tensors_of, lambda mean, new: setitem(mean, ..., blend(mean, new))),
    "index of data": (tensors_of, lambda mean, new: setitem(mean.data, ..., blend(mean, new))),
    "view": (tensors_of, lambda mean, new: mean.view(-1).copy_(blend(mean, new).flatten())),
    "foreach": (tensors_of, lambda mean, new: torch._foreach_copy_([mean], [blend(mean, new)])),
    "detach": (tensors_of, lambda mean, new: mean.detach().copy_(blend(mean, new))),
    "state_dict": (
        lambda m: m.state_dict().values(),
        lambda mean, new: mean.copy_(blend(mean, new)),
    ),
}


def after_assign(layer):
    layer.load_state_dict(
        safetensors.torch.load(safetensors.torch.save(layer.state_dict())), assign=True
    )
    return layer


def rebuilt(layer):
    twin = MODULES["input scale"]()
    twin.load_state_dict(layer.state_dict())
    return twin


def after_meta(layer):
    state = layer.state_dict()
    layer.to("meta").to_empty(device="cpu").load_state_dict(state)
    return layer


@torch.no_grad()
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    "history",
    [
        lambda m: m.half(),
        lambda m: pickle.loads(pickle.dumps(m)),
        after_assign,
        after_meta,
        rebuilt,
    ],
)
def test_a_hand_written_average_changes_nothing_or_raises(loop, history):
    (tensors, update), layer = LOOPS[loop], MODULES["input scale"]()
    averaged = history(copy.deepcopy(layer))
    for _ in range(3):
        for pair in zip(tensors(averaged), tensors(layer), strict=True):
            update(*pair)
    assert_same_stored(averaged, layer)
    with pytest.raises(RuntimeError, match="Average only the floating-point tensors"):
        for pair in zip(tensors(averaged), tensors(ng.nn.Linear(64, 64, **STATIC)), strict=True):
            update(*pair)
    assert_same_stored(averaged, layer)


@torch.no_grad()
@pytest.mark.parametrize(
    "update",
    [
        lambda mean, new: mean.mul_(0.99).add_(new, alpha=0.01),
        lambda mean, new: mean.data.lerp_(new, 0.01),
        lambda mean, new: torch._foreach_lerp_([mean], [new], 0.01),
    ],
)
def test_an_average_in_place_raises(update):
    layer = MODULES["input scale"]()
    averaged = copy.deepcopy(layer)
    for pair in zip(stored_tensors(averaged), stored_tensors(layer), strict=True):
        with pytest.raises(RuntimeError):
            update(*pair)
    assert_same_stored(averaged, layer)


def foreach_into_zeros(bits):
    sums = [torch.zeros(bits.shape), torch.zeros(1)]
    torch._foreach_add_(sums, [bits, torch.ones(1)], alpha=0.99)
    assert type(sums[1]) is torch.Tensor
    return sums[0]


def both(p, q):
    return torch.stack([p, q]).float()


def assigned(target, value):
    target[...] = value
    return target


HALVES = torch.tensor([0.5, 0.5])
BACK_TO_INTEGERS = {
    "to": lambda p, q: blend(p, q).to(p.dtype),
    "type_as": lambda p, q: blend(p.data, q.data).round().type_as(p),
    "long": lambda p, q: blend(p.detach().cpu().double(), q.double()).long(),
    "lerp": lambda p, q: torch.lerp(p.float(), q.float(), 0.01).to(p),
    "functions": lambda p, q: torch.add(torch.mul(p, 0.99), q, alpha=0.01).type(p.dtype),
    "stack": lambda p, q: torch.stack([p, q]).float().mean(0).to(p.dtype),
    "accumulator": lambda p, q: torch.zeros(p.shape).add_(p, alpha=0.5).add_(q / 2).to(p.dtype),
    "shadow": lambda p, q: copy.deepcopy(p).float().mul_(0.99).add_(q, alpha=0.01).to(p.dtype),
    "plain target": lambda p, q: torch.zeros(p.shape, dtype=p.dtype).copy_(blend(p, q)),
    "synonyms": lambda p, q: torch.divide(torch.multiply(input=p, other=0.5), 0.5).short(),
    "transposed": lambda p, q: blend(p, q).t().neg().t().neg().to(p.dtype),
    "foreach": lambda p, q: torch._foreach_mul([p, torch.ones(1)], 0.99)[0].to(p.dtype),
    "foreach in place": lambda p, q: foreach_into_zeros(p).to(p.dtype),
    "sum": lambda p, q: sum([p, q]) // 2,
    "sum in place": lambda p, q: p.clone().add_(q),
    "sum of a stack": lambda p, q: (torch.stack([p, q]).sum(0) // 2).to(p.dtype),
    "sum of a stack, copied": lambda p, q: p.copy_(torch.stack([p, q * 0]).sum(0) // 2),
    "einsum": lambda p, q: torch.einsum("i,i...->...", HALVES, both(p, q)).to(p.dtype),
    "matmul": lambda p, q: (HALVES @ both(p, q).view(2, -1)).to(p.dtype),
    "tensordot": lambda p, q: torch.tensordot(HALVES, both(p, q), 1).to(p.dtype),
    "where": lambda p, q: torch.where(p == q, 0.0, blend(p, q)).to(p.dtype),
    "median": lambda p, q: both(p, q).median(0).values.to(p.dtype),
    "quantile": lambda p, q: both(p, q).quantile(0.5, 0).to(p.dtype),
    "mean of all": lambda p, q: both(p, q).mean().to(p.dtype),
    "index_select": lambda p, q: both(p, q).index_select(0, torch.tensor([1])).to(p.dtype),
    "unbind": lambda p, q: blend(*torch.stack([p, q]).unbind()).to(p.dtype),
    "chunk": lambda p, q: blend(*both(p, q).chunk(2)).to(p.dtype),
    "iterated": lambda p, q: blend(*both(p, q)).to(p.dtype),
    "keywords": lambda p, q: torch.add(other=q, input=torch.zeros(()), alpha=0.5).to(p.dtype),
    "keyword list": lambda p, q: torch.stack(tensors=[p, q]).float().mean(0).to(p.dtype),
    "out": lambda p, q: torch.mul(p, 0.5, out=torch.empty(p.shape)).to(p.dtype),
    "rearranged": lambda p, q: (p.expand(2, 2, *p.shape).flip(0).roll(1).mT * 0.5).to(p.dtype),
    "copied": lambda p, q: torch.empty(p.shape).copy_(p).mul_(0.99).to(p.dtype),
    "assigned": lambda p, q: assigned(torch.empty(p.shape), p).to(p.dtype),
    "any foreach": lambda p, q: torch._foreach_abs([blend(p, q)])[0].to(p.dtype),
    "sum's dtype": lambda p, q: (both(p, q) / 2).sum(0, dtype=p.dtype),
}


@pytest.mark.parametrize("average", BACK_TO_INTEGERS.values(), ids=BACK_TO_INTEGERS)
def test_an_average_cannot_become_integers(average):
    layer = MODULES["input scale"]()
    in_state = [each for each in layer.state_dict().values() if not each.is_floating_point()]
    for tensor in (*stored_tensors(layer), *in_state):
        with pytest.raises(RuntimeError, match="Average only the floating-point tensors"):
            average(tensor, tensor.clone())


def test_a_scales_bits_in_floats_are_not_loaded_as_its_value():
    layer = MODULES["nvfp4"]()
    state = layer.state_dict()
    with pytest.raises(RuntimeError, match="global_scale was computed from stored bits"):
        layer.load_state_dict(state | {"global_scale": blend(*[state["global_scale"]] * 2)})


@torch.no_grad()
def test_a_compiled_average_changes_nothing():
    layer = MODULES["nvfp4"]()
    averaged = copy.deepcopy(layer)
    update = torch.compile(LOOPS["data"][1], backend="eager")
    for pair in zip(stored_tensors(averaged), stored_tensors(layer), strict=True):
        update(*pair)
    assert_same_stored(averaged, layer)


@torch.no_grad()
@pytest.mark.parametrize("name", ["einsum", "unbind", "rearranged", "keywords"])
def test_a_compiled_average_cannot_become_integers(name):
    codes = MODULES["nvfp4"]().weight_e2m1
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="Average only the floating-point tensors"):
        torch.compile(BACK_TO_INTEGERS[name], backend="eager")(codes, codes.clone())


@torch.no_grad()
def test_a_compiled_assignment_of_an_average_changes_nothing():
    codes = MODULES["nvfp4"]().weight_e2m1
    before, average = codes.clone(), codes * (1 - 2.0**-23)
    torch.compiler.reset()
    torch.compile(assigned, backend="eager")(codes, average)
    assert torch.equal(codes, before)


def test_a_compiled_graph_can_decode_the_bits():
    layer = ng.nn.Linear(64, 8, False, weights="mxfp4")

    def decoded():
        codes, scale = layer.weight_e2m1, layer.scale_32_e8m0
        values = ng.ScaledTensor(codes, scale, "mxfp4").dequantize()
        others = codes.new_ones(2), torch.ones(2).type_as(codes), codes == 3, codes.sum()
        return values, ng.decode(codes, "e2m1"), codes >> 4, *others

    compiled = torch.compile(decoded, backend="aot_eager", fullgraph=True)
    for pair in zip(compiled(), decoded(), strict=True):
        assert_same(*pair)


NO_WEIGHTS = {
    "like": lambda p: torch.ones_like(p, dtype=torch.float32),
    "new": lambda p: p.float().new_ones(2, dtype=torch.uint8),
    "to": lambda p: torch.ones(2).to(p),
    "type_as": lambda p: torch.ones(2).type_as(p),
    "expand_as": lambda p: torch.ones(1).expand_as(p),
    "view": lambda p: p.view(dtype=torch.int8).float(),
    "comparison": lambda p: p.float() > 3,
    "table": lambda p: torch.arange(256.0)[p.long()],
    "argmax": lambda p: p.float().argmax(1),
    "sort": lambda p: p.float().sort().indices,
    "unique": lambda p: p.float().unique(return_counts=True)[1],
    "nonzero": lambda p: p.float().nonzero(),
    "checksum": lambda p: (p.long() * 3).sum(dtype=torch.int32),
    "broadcast": lambda p: torch.broadcast_tensors(p.float(), torch.ones(p.shape))[1],
    "encode": lambda p: ng.encode(p.float(), "e2m1"),
    "quantize": lambda p: ng.quantize(p.float(), "nvfp4").dequantize(),
    "gradient": lambda p: torch.ones(1, requires_grad=True) * p,
}


@pytest.mark.parametrize("use", NO_WEIGHTS.values(), ids=NO_WEIGHTS)
def test_what_is_no_weight_is_a_plain_tensor(use):
    codes = MODULES["nvfp4"]().weight_e2m1
    result = use(codes)
    assert type(result) is torch.Tensor
    assert torch.equal(result, use(torch.from_numpy(codes.numpy())))


def test_the_bits_can_be_compared_and_printed():
    codes = MODULES["nvfp4"]().weight_e2m1
    for each in (codes.data, codes.float()):
        assert repr(each) == repr(torch.from_numpy(each.numpy()))
        torch.testing.assert_close(each, each.clone())
        with pytest.raises(AssertionError, match="Greatest absolute difference"):
            torch.testing.assert_close(each, each.flip(0))


def test_an_exported_program_gives_plain_tensors():
    for module, x in (
        (ng.nn.Linear(64, 8, False), torch.randn(2, 64)),
        (ng.nn.Embedding.from_float(torch.nn.Embedding(4, 64), "nvfp4"), torch.tensor([3])),
    ):
        program = torch.export.export(module, (x,)).module()
        assert type(program(x)) is torch.Tensor
        assert_same(torch.compile(program, backend="eager", fullgraph=True)(x), module(x))


def test_the_bits_can_still_be_read_and_edited():
    layer = ng.nn.Linear(64, 8, False, weights="mxfp4")
    state, x = layer.state_dict(), torch.randn(3, 64)
    codes, scale = state["weight_e2m1"], state["scale_32_e8m0"]
    before = layer(x)
    for result in (
        codes & 15,
        sum(each.sum() for each in state.values()),
        2.0 ** (scale.float() - 127),
        ng.gemm(x, ng.ScaledTensor(codes, scale, "mxfp4")),
        ng.decode(codes, "e2m1"),
    ):
        assert type(result) is torch.Tensor
    scale.copy_(scale + 1)
    assert_same(layer(x), 2 * before)


def assign_unseen(tensor, new):
    with torch._C.DisableTorchFunction():
        tensor.data = new


@torch.no_grad()
@pytest.mark.parametrize(
    "move",
    [
        lambda tensor, new: setattr(tensor, "data", new),
        assign_unseen,
        lambda tensor, new: tensor.set_(new),
        lambda tensor, new: torch.ops.aten.set_.source_Tensor(tensor, new),
        torch.utils.swap_tensors,
    ],
)
def test_a_call_reads_the_memory_that_a_tensor_has_now(move):
    layer, other = [ng.nn.Linear(64, 64, False) for _ in range(2)]
    run(layer), run(layer)
    for tensor, new in zip(stored_tensors(layer), stored_tensors(other), strict=True):
        move(tensor, new.clone())
    assert_same(run(layer), run(other))


@pytest.mark.gpu
@torch.no_grad()
def test_an_average_on_a_gpu_keeps_its_codes_and_runs_in_compiled_cuda_graphs():
    layer, x = ng.nn.Linear(64, 64, False, "cuda"), torch.randn(3, 64, device="cuda")
    averaged = swa_utils.AveragedModel(layer, use_buffers=True, **AVERAGES["multi ema"])
    compiled = torch.compile(averaged, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        averaged.update_parameters(layer)
        assert_same(compiled(x), layer(x))
