"""Each case runs on every rank, and compares its share with the same work done in one process."""

import copy
import functools
import itertools
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from invariance_support import assert_invariant, bits
from model_support import assert_near
from support import BF16, FP32, assert_same, gaussian, ints
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.utils import prune

import narrowgemm as ng
from narrowgemm.parallel import ColwiseParallel, ExpertParallel, RowwiseParallel

CASES = {}


def case(*variants):
    def register(function):
        for options in variants or [{}]:
            name = "-".join([function.__name__, *map(str, options.values())])
            CASES[name] = functools.partial(function, **options)
        return function

    return register


def whole(tensor, like):
    """All ranks' parts of a tensor, without the padding of uneven shards, which must be zeros."""
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    kept = tensor[tuple(map(slice, like.shape))]
    assert kept.count_nonzero() == tensor.count_nonzero()
    return kept


def assert_all_near(pairs, tolerance):
    for spread, expected in pairs:
        actual = whole(spread, expected)
        if expected.any():
            assert_near(actual, expected, tolerance)
        else:
            assert_same(actual, expected)


def gradient_pairs(model, single):
    trained = {name: each for name, each in single.named_parameters() if each.requires_grad}
    assert trained
    return [(model.get_parameter(name).grad, each.grad) for name, each in trained.items()]


class Mlp(torch.nn.Module):
    def __init__(self, inner, groups=None, down=None, **options):
        super().__init__()
        kind = ng.nn.Linear if groups is None else functools.partial(ng.nn.GroupedLinear, groups)
        self.up, self.down = kind(64, inner, **options), kind(inner, 64, **options | (down or {}))

    def forward(self, x, *groups):
        return self.down(F.silu(self.up(x, *groups)), *groups)


def split(model, mesh, **options):
    plan = {"up": ColwiseParallel(**options), "down": RowwiseParallel(**options)}
    return parallelize_module(copy.deepcopy(model), mesh, plan)


def restored(model, saved):
    """`model`, after it has loaded a distributed checkpoint of `saved`."""
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        dcp.save(saved.state_dict(), checkpoint_id=folders[0])
        state = model.state_dict()
        dcp.load(state, checkpoint_id=folders[0])
        dist.barrier()
    model.load_state_dict(state)
    return model


def compare(model, single, x, *rest, tolerance=2e-5):
    dy, results = None, []
    for each in (model, single):
        leaf = x.clone().requires_grad_()
        y = each(leaf, *rest)
        dy = torch.randn_like(y) if dy is None else dy
        y.backward(dy)
        results.append((y, leaf.grad))
    assert_all_near([*zip(*results, strict=True), *gradient_pairs(model, single)], tolerance)


@case(
    {"inner": 64, "first": 32, "weights": "nvfp4"},
    {"inner": 80, "first": 48, "weights": "nvfp4"},
    {"inner": 75, "first": 64, "weights": "mxfp6_e2m3"},
    {"inner": 32, "first": 32, "weights": "mxfp4"},
    {"inner": 33, "first": 17, "weights": "fp8_row"},
    {"inner": 64, "first": 32, "weights": "fp8_tensor"},
    {"inner": 384, "first": 256, "weights": "fp8_128x128"},
    {"inner": 96, "first": 64, "weights": "nvfp4", "activations": "mxfp8"},
    {"inner": 80, "first": 48, "activations": "nvfp4", "input_scale": 0.002},
    {"inner": 96, "first": 64, "recipe": "mxfp8"},
    {"inner": 32, "first": 32, "recipe": "mxfp8"},
    {"inner": 384, "first": 256, "recipe": "fp8_block"},
    {"inner": 80, "first": 48, "groups": 3, "weights": "nvfp4"},
    {"inner": 96, "first": 64, "groups": 3, "recipe": "mxfp8"},
)
def tensor_parallel(mesh, inner, first, **options):
    single = Mlp(inner, **options)
    model = split(single, mesh)
    groups = [ng.Groups.from_sizes(ints(3, 0, 5))] if "groups" in options else []
    x = torch.randn(9, 64) if groups else torch.randn(2, 5, 64)
    compare(model, single, x, *groups)
    with torch.no_grad():
        width = model.up(x, *groups).shape[-1]
        assert_near(model(x, *groups), single(x, *groups))
    assert width == (first, inner - first)[mesh.get_local_rank()]


@case(*[{"recipe": name} for name in ("fp8_tensor", "fp8_delayed", "fp8_row", "nvfp4")])
def tensor_parallel_with_scales_of_each_shard(mesh, recipe):
    """The bits differ from one process's, so each is held to the same distance from fp32."""
    single, x, dy = Mlp(80, recipe=recipe), torch.randn(64, 64), torch.randn(64, 64)
    exact = copy.deepcopy(single)
    for layer in (exact.up, exact.down):
        layer.forward = functools.partial(F.linear, weight=layer.weight, bias=layer.bias)
    results = []
    for model in (split(single, mesh), single, exact):
        leaf = x.clone().requires_grad_()
        y = model(leaf)
        y.backward(dy)
        gradients = [each.grad for each in model.parameters()]
        results.append([y, leaf.grad, *map(whole, gradients, single.parameters())])
    for sharded, alone, truth in zip(*results, strict=True):
        assert (sharded - truth).norm() <= 1.5 * (alone - truth).norm() + 1e-6 * truth.norm()


@case({"compiled": False}, {"compiled": True})
def ranks_share_an_amax_history(mesh, compiled):
    """A distributed checkpoint stores one rank's copy, which must cover the others' outliers."""
    single, x = Mlp(64, recipe="fp8_delayed"), torch.randn(16, 64)
    with torch.no_grad():
        single.up.weight[-1] *= 100  # on the last rank
    model = split(single, mesh)
    if compiled:
        model.compile(fullgraph=True, backend="aot_eager")
    for each in (model, single):
        each(x).sum().backward()
    for shared, alone in zip(model.buffers(), single.buffers(), strict=True):
        assert alone[:, 0, 0].all()
        torch.testing.assert_close(shared, alone, rtol=0.1, atol=0)
    loaded = restored(split(Mlp(64, recipe="fp8_delayed"), mesh), model)
    assert torch.equal(loaded(x), model(x))


@case()
def rows_keep_their_global_scales_and_come_from_the_first_rank(mesh):
    def build():
        model = Mlp(80)
        parts = [ng.quantize(torch.randn(40, 64) * size, "nvfp4") for size in (1, 0.01)]
        model.up = ng.nn.Linear.from_weight(ng.cat(parts))
        return model

    single, other = build(), build()
    compare(split((single, other)[mesh.get_local_rank()], mesh), single, torch.randn(3, 64))


@case({"inner": 64}, {"inner": 80})
def layouts(mesh, inner):
    single, x = Mlp(inner), torch.randn(4, 64)
    gathered = (
        ColwiseParallel(output_layouts=Replicate()),
        RowwiseParallel(input_layouts=Replicate()),
    )
    as_dtensors = ColwiseParallel(use_local_output=False), RowwiseParallel()
    for up, down in (gathered, as_dtensors):
        single.zero_grad()
        model = parallelize_module(copy.deepcopy(single), mesh, {"up": up, "down": down})
        compare(model, single, x)


@case()
def sequence_parallel(mesh):
    single, x, dy = Mlp(80), torch.randn(4, 64, requires_grad=True), torch.randn(4, 64)
    plan = {
        "up": ColwiseParallel(input_layouts=Shard(0)),
        "down": RowwiseParallel(output_layouts=Shard(0)),
    }
    model, rank = parallelize_module(copy.deepcopy(single), mesh, plan), mesh.get_local_rank()
    part = x.detach().chunk(2)[rank].requires_grad_()
    y, expected = model(part), single(x)
    y.backward(dy.chunk(2)[rank])
    expected.backward(dy)
    pairs = [(y, expected.chunk(2)[rank]), (part.grad, x.grad.chunk(2)[rank])]
    assert_all_near(pairs + gradient_pairs(model, single), 2e-5)


@case()
def unlike_formats_need_a_common_block(mesh):
    single, x = Mlp(96, down={"weights": "mxfp4"}), torch.randn(3, 64)
    with pytest.raises(ValueError, match=r"has 48 features.*the same block"):
        split(single, mesh)(x)
    compare(split(single, mesh, block=32), single, x)


@case()
def other_modules_go_to_torchs_styles(mesh):
    single = Mlp(64)
    single.up = torch.nn.Linear(64, 64)
    compare(split(single, mesh), single, torch.randn(3, 64))


@case()
def tensor_parallel_compiles(mesh):
    single = Mlp(80)
    model = split(single, mesh)
    model.compile(fullgraph=True, backend="aot_eager")
    compare(model, single, torch.randn(3, 64))


@case(*[{"sharding": each} for each in ("tensor", "fsdp", "experts")])
@torch.no_grad()
def an_average_of_shards_changes_nothing_or_raises(mesh, sharding):
    def sharded(model):
        model = copy.deepcopy(model)
        if sharding == "experts":
            return parallelize_module(model, mesh, ExpertParallel())
        return (split if sharding == "tensor" else fully_sharded)(model, mesh)

    def blend(mean, new):
        return 0.9999 * mean + (1 - 0.9999) * new

    def update(averaged, model):
        for mean, new in zip(averaged.parameters(), model.parameters(), strict=True):
            mean.data.copy_(blend(mean.data, new.data))

    is_dense = sharding != "experts"
    build = functools.partial(Mlp, 64) if is_dense else functools.partial(experts_module, 4)
    single, inputs = build(), (torch.randn(8, 64), *(() if is_dense else routing(8)))
    averaged, model, other = sharded(single), sharded(single), sharded(build())
    update(averaged, model)
    assert_near(averaged(*inputs), single(*inputs), 1e-3)
    refused = functools.partial(pytest.raises, RuntimeError, match="Average only the floating")
    with refused():
        update(model, other)
    for codes in (each for each in other.state_dict().values() if each.dtype == torch.uint8):
        parts = (codes.to_local(), codes.full_tensor()) if isinstance(codes, DTensor) else ()
        for each in (codes, *parts):
            with refused():
                blend(each, each).to(each.dtype)


@case()
def uneven_shards_have_the_norm_of_the_whole(mesh):
    single = Mlp(96, recipe="mxfp8")
    model = split(single, mesh)
    compare(model, single, torch.randn(8, 64))
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, single)]
    assert_all_near([norms], 2e-5)


@case()
def packing_needs_no_transformers(mesh):
    """Here, since a rank is a fresh process."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 8))
    assert ng.quantize_model(model).converted
    assert "transformers" not in sys.modules


@case()
def sharding_leaves_a_borrowed_weight_alone(mesh):
    weight = ng.quantize(torch.randn(64, 64) * (1 + mesh.get_local_rank()), "nvfp4")
    before = weight.dequantize()
    parallelize_module(ng.nn.Linear.from_weight(weight), mesh, ColwiseParallel())
    assert torch.equal(weight.dequantize(), before)


@case()
def misuse_is_refused(mesh):
    model = split(Mlp(64), mesh)
    with pytest.raises(ValueError, match="spread over ranks"):
        model.up.weight.sum()
    with pytest.raises(TypeError, match="not yet sharded"):
        parallelize_module(model, mesh, {"up": ColwiseParallel()})
    with pytest.raises(ValueError, match="computed, by pruning"):
        pruned = prune.identity(ng.nn.Linear(64, 64, recipe="mxfp8"), "weight")
        parallelize_module(pruned, mesh, ColwiseParallel())
    with pytest.raises(ValueError, match="block is 0"):
        ColwiseParallel(block=0)
    with pytest.raises(ValueError, match="3 experts; expected a multiple of the 2 ranks"):
        parallelize_module(experts_module(3), mesh, ExpertParallel())
    with pytest.raises(ValueError, match="static input scales"):
        static = experts_module(4, activations="nvfp4", input_scale=1.0)
        parallelize_module(static, mesh, ExpertParallel())
    weights = gaussian(FP32, 2, 64, 64), gaussian(FP32, 2, 64, 32)
    with pytest.raises(ValueError, match="tiles span tokens"):
        ng.parallel.moe(torch.ones(1, 64), *weights, *routing(1), input_format="fp8_128x128")


def routing(count, choices=(-1, 5)):
    """Among four experts, and some ids of none."""
    return torch.randint(*choices, (count, 2)), torch.rand(count, 2)


@case(
    {"weights": FP32, "format": None},
    {"weights": "nvfp4", "format": None, "dtype": BF16},
    {"weights": "mxfp4", "format": "mxfp8"},
    {"weights": "mxfp4", "format": "mxfp6_e2m3", "counts": (1, 0)},
    {"weights": "fp8_row", "format": "fp8_row"},
    {"weights": FP32, "format": None, "choices": (0, 2)},
    {"weights": "nvfp4", "format": "nvfp4", "counts": (0, 0)},
    {"weights": "nvfp4", "format": "fp8_tensor", "choices": (4, 5)},
)
def expert_parallel(mesh, weights, format, dtype=FP32, counts=(7, 4), choices=(-1, 5)):
    rank = mesh.get_local_rank()
    ids, shares = routing(sum(counts), choices)
    tokens = {"x": torch.randn(sum(counts), 64).to(dtype), "topk_weights": shares}
    experts = {
        "gate_up": gaussian(weights, 4, 64, 64),
        "down": gaussian(weights, 4, 64, 32),
        "gate_up_bias": torch.randn(4, 64),
        "down_bias": torch.randn(4, 64),
    }
    mine = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    spans = dict.fromkeys(tokens, mine) | dict.fromkeys(experts, slice(2 * rank, 2 * rank + 2))
    everything = tokens | experts
    parts = {name: value[spans[name]] for name, value in everything.items()}
    trained = [name for name, value in parts.items() if isinstance(value, torch.Tensor)]
    for name, arguments in itertools.product(trained, (parts, everything)):
        arguments[name] = arguments[name].clone().requires_grad_()
    y = ng.parallel.moe(**parts, topk_ids=ids[mine], input_format=format)
    expected = ng.moe(**everything, topk_ids=ids, input_format=format)
    dy = torch.randn_like(expected)
    y.backward(dy[mine])
    expected.backward(dy)
    with torch.no_grad():
        inferred = ng.parallel.moe(**parts, topk_ids=ids[mine], input_format=format)
    pairs = [(parts[name].grad, everything[name].grad[spans[name]]) for name in trained]
    tolerance = 2e-5 if dtype == FP32 else 2.0**-8
    assert_all_near([(y, expected[mine]), (inferred, y), *pairs], tolerance)


@case({"format": "nvfp4"}, {"format": "fp8_tensor"})
def tokens_travel_with_their_senders_scale(mesh, format):
    """Each expert has one sender, so that it sees what it would in that sender's own process."""
    rank = mesh.get_local_rank()
    gate_up, down = gaussian("mxfp4", 4, 64, 64), gaussian("mxfp4", 4, 64, 32)
    x = torch.randn(5, 64) * (1.0, 1e-3)[rank]
    ids, shares = ints(rank, 2 + rank).expand(5, 2), torch.rand(5, 2)
    mine = slice(2 * rank, 2 * rank + 2)
    y = ng.parallel.moe(x, gate_up[mine], down[mine], ids, shares, input_format=format)
    assert_near(y, ng.moe(x, gate_up, down, ids, shares, input_format=format))


def experts_module(count, **options):
    layers = [ng.nn.GroupedLinear(count, inner, 64, **options) for inner in (64, 32)]
    return ng.nn.Experts(*layers)


@case()
def batch_invariant_tensor_parallel(mesh):
    single, x = Mlp(96, batch_invariant=True), torch.randn(40, 64)
    model = split(single, mesh)
    compare(model, single, x)
    hidden = model.up(x).detach()
    for layer, inputs in ((model.up, x), (model.down, hidden)):
        assert_invariant(lambda at, f=layer, inputs=inputs: f(inputs[at]), len(x), (1, 3, 13))


@case()
def batch_invariant_experts_give_the_bits_of_one_process(mesh):
    single, rank = experts_module(4, batch_invariant=True), mesh.get_local_rank()
    model = parallelize_module(copy.deepcopy(single), mesh, ExpertParallel())
    inputs = torch.randn(40, 64), *routing(40)
    for own in (slice(20 * rank, 20 * rank + 20), slice(rank, rank + 1)):
        assert torch.equal(bits(model(*[each[own] for each in inputs])), bits(single(*inputs)[own]))


@case({"activations": None}, {"activations": "mxfp8"})
def expert_parallel_module(mesh, activations):
    single, rank = experts_module(4, activations=activations), mesh.get_local_rank()
    model = parallelize_module(copy.deepcopy(single), mesh, ExpertParallel())
    inputs = torch.randn(8, 64), *routing(8)
    y, expected = model(*[each.chunk(2)[rank] for each in inputs]), single(*inputs)
    for each in (y, expected):
        each.square().sum().backward()
    assert_all_near([(y, expected.chunk(2)[rank]), *gradient_pairs(model, single)], 2e-5)
    assert model.down.weight_e2m1.to_local().shape == (2, 64, 16)


class Mixed(torch.nn.Module):
    """Every kind of module, and every dtype that they store."""

    def __init__(self, recipe="mxfp8"):
        super().__init__()
        self.mlp = Mlp(33, activations="nvfp4", input_scale=0.002, down={"weights": "fp8_tensor"})
        self.trained = ng.nn.Linear(64, 64, recipe=recipe)
        self.grouped = ng.nn.GroupedLinear(3, 64, 64, recipe=recipe)
        self.experts = experts_module(3, weights="fp8_row")

    def forward(self, x, ids, shares):
        x = self.grouped(
            self.trained(self.mlp(x)), ng.Groups.from_sizes(ints(3, 0, 5).to(x.device))
        )
        return self.experts(x, ids, shares)


def fully_sharded(model, mesh, **options):
    packed = {each for each in model.parameters() if not each.is_floating_point()}
    shards_integers = torch.__version__ >= "2.13"
    for module in (*model.children(), model):
        fully_shard(
            module, mesh=mesh, ignored_params=None if shards_integers else packed, **options
        )
    assert not shards_integers or all(isinstance(each, DTensor) for each in model.parameters())
    return model


@case(
    *[
        {"wrapper": wrapper, "recipe": recipe}
        for wrapper in ("ddp", "fsdp")
        for recipe in ("mxfp8", "fp8_delayed")
    ]
)
def data_parallel(mesh, wrapper, recipe):
    """One process stands for both ranks with a copy for each, since each has its own amaxes."""
    model, rank = Mixed(recipe), mesh.get_local_rank()
    singles = [copy.deepcopy(model) for _ in range(2)]
    if wrapper == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    else:
        wrapped = fully_sharded(model, mesh)
    pairs = []
    for _ in range(2):
        batches = [(torch.randn(8, 64), *routing(8)) for _ in range(2)]
        y = wrapped(*batches[rank])
        y.square().sum().backward()
        if wrapper == "ddp":
            for first, second in zip(*(each.buffers() for each in singles), strict=True):
                second.copy_(first)
        expected = [single(*batch) for single, batch in zip(singles, batches, strict=True)]
        (sum(each.square().sum() for each in expected) / 2).backward()
        pairs.append((y, expected[rank]))
    for first, second in zip(*(each.parameters() for each in singles), strict=True):
        if first.requires_grad:
            first.grad += second.grad
    assert_all_near(pairs + gradient_pairs(model, singles[0]), 2e-5)


@case({"inner": 80, "weights": "nvfp4"}, {"inner": 96, "recipe": "mxfp8"})
def fsdp_takes_tensor_parallel_shards(mesh, inner, **options):
    grid = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    single = Mlp(inner, **options)
    compare(fully_sharded(split(single, grid["tensor"]), grid["data"]), single, torch.randn(4, 64))


@case()
def shards_can_start_on_the_meta_device(mesh):
    single, model = Mlp(80), split(Mlp(80, device="meta"), mesh)
    model.to_empty(device="cpu").load_state_dict(split(single, mesh).state_dict())
    compare(model, single, torch.randn(3, 64))


@case()
def ddp_may_run_twice_before_a_backward_pass(mesh):
    """It rewrites the buffers, and so the global scales, at each call."""
    single, x = Mlp(32), torch.randn(3, 64)
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(single))
    for each in (model, single):
        (each(x) * each(-x)).sum().backward()
    assert_all_near(gradient_pairs(model.module, single), 2e-5)


@case()
def fsdp_casts_no_packed_bytes(mesh):
    model, x = Mixed(), torch.randn(8, 64)
    single, inputs = copy.deepcopy(model).to(BF16), (x.to(BF16), *routing(8))
    inputs = (*inputs[:2], inputs[2].to(BF16))
    fully_sharded(model, mesh, mp_policy=MixedPrecisionPolicy(param_dtype=BF16))
    y, expected = model(*inputs), single(*inputs)
    for each in (y, expected):
        each.square().sum().backward()
    assert_all_near([(y, expected), *gradient_pairs(model, single)], 2.0**-8)


@case({"sharding": "fsdp"}, {"sharding": "tensor"})
def distributed_checkpoints(mesh, sharding):
    shard = fully_sharded if sharding == "fsdp" else split
    single, x = Mlp(80, down={"weights": "fp8_row"}), torch.randn(3, 64)
    options = {} if sharding == "fsdp" else {"block": 16}
    saved = shard(copy.deepcopy(single), mesh, **options)
    loaded = shard(Mlp(80, down={"weights": "fp8_row"}), mesh, **options)
    assert_near(restored(loaded, saved)(x), single(x))
