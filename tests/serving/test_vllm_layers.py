"""vLLM's own layers on packed weights, without an engine. One process plays each rank in turn."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from checkpoint_support import values, write_checkpoint
from exporter_support import EXPORTERS
from model_support import assert_near
from safetensors.torch import load_file
from serving_support import import_vllm

import narrowgemm as ng
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.checkpoint.schemes import Scheme
from narrowgemm.integrations.vllm.inventory import Inventory
from narrowgemm.integrations.vllm.options import read_options
from narrowgemm.integrations.vllm.spelling import is_usual, served_scheme
from narrowgemm.integrations.vllm.warming import warm_up

import_vllm()
pytestmark = pytest.mark.quick

HIDDEN, EXPERTS = 128, 3
# E8M0 scales are respelt on their way in, which takes an engine.
on_each_exporter = pytest.mark.parametrize("exporter", [e for e in EXPORTERS if "e8m0" not in e])


def checkpoint(folder, exporter, shapes, has_bias=False):
    """Returns the values of its tensors."""
    quantization, lay_out = EXPORTERS[exporter]
    tensors = {}
    for layer, shape in shapes.items():
        tensors |= lay_out(layer, torch.randn(shape) * (0.05 + 0.1 * torch.rand(())))
        tensors |= {f"{layer}.bias": torch.randn(shape[0])} if has_bias else {}
    return values(ng.checkpoint.load(write_checkpoint(folder, tensors, quantization)))


@contextlib.contextmanager
def building(folder, rank=0, ranks=1, expert_parallel=False, invariant=False, **settings):
    """Yields what a layer takes as its `quant_config`."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state

    from narrowgemm.integrations.vllm.experts import NarrowgemmMoEMethod
    from narrowgemm.integrations.vllm.linear import NarrowgemmLinearMethod

    inventory = Inventory(Reader(folder).entries)
    options = read_options({"narrowgemm": settings}, invariant)

    def method(layer, prefix):
        if names := inventory.experts_of(prefix):
            return NarrowgemmMoEMethod(layer, inventory, names, options)
        weights = inventory.packed(inventory.weights_of(prefix, {}))
        scheme, shapes = served_scheme(weights[0], False), [each.shape for each in weights]
        return NarrowgemmLinearMethod(prefix, scheme, shapes, options, lambda _: True)

    config, group = VllmConfig(), SimpleNamespace(rank_in_group=rank, world_size=ranks)
    config.parallel_config.enable_expert_parallel = expert_parallel
    with set_current_vllm_config(config), mock.patch.object(parallel_state, "_TP", group):
        yield SimpleNamespace(get_quant_method=method, online_quantization_config=None)


def load_linear(layer, folder, shards):
    for name, tensor in load_file(folder / "model.safetensors").items():
        _, member, part = name.split(".")
        param = getattr(layer, part)
        param.weight_loader(param, tensor, *shards.get(member, ()))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def load_experts(layer, folder):
    stored = load_file(folder / "model.safetensors")
    list(layer.load_weights((n.removeprefix("mlp.experts."), t) for n, t in stored.items()))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


QKV = {"attn.q_proj": (128, HIDDEN), "attn.k_proj": (32, HIDDEN), "attn.v_proj": (32, HIDDEN)}
QKV_SHARDS = {"q_proj": ["q"], "k_proj": ["k"], "v_proj": ["v"]}


def qkv_layer(folder, dtype=torch.float32, **options):
    from vllm.model_executor.layers.linear import QKVParallelLinear

    with building(folder, **options) as config:
        named = {"params_dtype": dtype, "quant_config": config, "prefix": "attn.qkv_proj"}
        return load_linear(QKVParallelLinear(HIDDEN, 16, 8, 2, **named), folder, QKV_SHARDS)


def expert_shapes(inner=128, is_gated=True):
    shapes = {"gate_proj": (inner, HIDDEN)} if is_gated else {}
    shapes |= {"up_proj": (inner, HIDDEN), "down_proj": (HIDDEN, inner)}
    return {f"mlp.experts.{e}.{n}": shape for e in range(EXPERTS) for n, shape in shapes.items()}


def experts_layer(folder, inner=128, top_k=2, dtype=torch.float32, layer=None, **options):
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    named = {"prefix": "mlp.experts", "dp_size": 1, "pcp_size": 1, "params_dtype": dtype}
    with building(folder, **options) as config:
        runner = FusedMoEFactory(
            EXPERTS, top_k, HIDDEN, inner, quant_config=config, **named, **layer or {}
        )
    return load_experts(runner.routed_experts, folder)


def routed(count=9, top_k=2, dtype=torch.float32, device="cpu"):
    weights, ids = torch.rand(count, EXPERTS, device=device).topk(top_k)
    return torch.randn(count, HIDDEN, dtype=dtype, device=device), weights, ids.int()


def by_hand(stored, x, weights, ids, activation=lambda gate, up: F.silu(gate) * up):
    def project(expert, name, x):
        layer = f"mlp.experts.{expert}.{name}_proj"
        weight = stored.get(f"{layer}.weight")
        return None if weight is None else F.linear(x, weight, stored.get(f"{layer}.bias"))

    results = [
        project(e, "down", activation(project(e, "gate", x), project(e, "up", x)))
        for e in range(EXPERTS)
    ]
    return torch.einsum(
        "te,eth->th",
        (F.one_hot(ids.long(), EXPERTS) * weights[..., None]).sum(1),
        torch.stack(results),
    )


@on_each_exporter
@pytest.mark.parametrize("ranks", [2, 4])
def test_each_rank_has_its_heads_of_q_k_and_v(tmp_path, exporter, ranks):
    """Four ranks share two KV heads, and a head ends inside a tile."""
    stored, x = checkpoint(tmp_path, exporter, QKV, has_bias=True), torch.randn(5, HIDDEN)
    q, k, v = (F.linear(x, stored[f"{name}.weight"], stored[f"{name}.bias"]) for name in QKV)
    for rank in range(ranks):
        heads = [each.chunk(2, 1)[rank * 2 // ranks] for each in (k, v)]
        expected = torch.cat([q.chunk(ranks, 1)[rank], *heads], 1)
        assert_near(qkv_layer(tmp_path, rank=rank, ranks=ranks)(x)[0], expected)


def row_layer(folder, length, **options):
    from vllm.model_executor.layers.linear import RowParallelLinear

    with building(folder, **options) as config:
        named = {"reduce_results": False, "quant_config": config, "prefix": "attn.o_proj"}
        return load_linear(RowParallelLinear(length, 40, bias=False, **named), folder, {})


@on_each_exporter
def test_the_ranks_of_a_row_parallel_layer_sum_to_the_whole(tmp_path, exporter):
    stored, x = checkpoint(tmp_path, exporter, {"attn.o_proj": (40, 128)}), torch.randn(5, 128)
    shares = [row_layer(tmp_path, 128, rank=r, ranks=2)(x.chunk(2, 1)[r])[0] for r in range(2)]
    assert_near(sum(shares), x @ stored["attn.o_proj.weight"].T)


@on_each_exporter
@pytest.mark.parametrize("split", ["tensor", "expert"])
def test_the_ranks_of_experts_sum_to_the_whole(tmp_path, exporter, split):
    stored, given = checkpoint(tmp_path, exporter, expert_shapes(), has_bias=True), routed()
    options = {"ranks": 2, "expert_parallel": split == "expert", "layer": {"has_bias": True}}
    layers = [experts_layer(tmp_path, rank=rank, **options) for rank in range(2)]
    assert_near(sum(each.forward_modular(*given) for each in layers), by_hand(stored, *given))


def test_calibrated_inputs_under_expert_parallelism(tmp_path):
    checkpoint(tmp_path, "modelopt_nvfp4", expert_shapes())
    given, options = routed(), {"activations": True, "expert_parallel": True}
    whole = experts_layer(tmp_path, **options).forward_modular(*given)
    layers = [experts_layer(tmp_path, rank=rank, ranks=2, **options) for rank in range(2)]
    assert_near(sum(each.forward_modular(*given) for each in layers), whole)


@pytest.mark.parametrize(("exporter", "block"), [("modelopt_nvfp4", 16), ("fp8_tiles", 32)])
def test_a_shard_that_cuts_a_block(tmp_path, exporter, block):
    length = 3 * block
    checkpoint(tmp_path, exporter, {"attn.o_proj": (40, length)} | expert_shapes(length))
    message = f"{length // 2} of the {length} columns of {{}}, which cuts .* blocks of {block}"
    with pytest.raises(ng.UnsupportedError, match=message.format("attn.o_proj")):
        row_layer(tmp_path, length, ranks=2)
    with pytest.raises(ng.UnsupportedError, match=message.format("mlp.experts.down_proj")):
        experts_layer(tmp_path, length, ranks=2)


def clamped(alpha, limit, offset):
    def activation(gate, up):
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)

    return activation


PLAIN = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
UNGATED = {"ckpt_names": ("up_proj", "down_proj", None)}
NUMBERS = {"swiglu_alpha": 1.5, "swiglu_limit": 0.5, "swiglu_beta": 0.25}


@pytest.mark.parametrize(
    ("name", "layer", "formula"),
    [
        *[(name, {}, lambda gate, up, f=f: f(gate) * up) for name, f in PLAIN.items()],
        *[(f"{name}_no_mul", UNGATED, lambda _, up, f=f: f(up)) for name, f in PLAIN.items()],
        ("silu", {"swiglu_limit": 0.5}, clamped(1, 0.5, 0)),
        ("swigluoai", {}, clamped(1.702, 7, 1)),
        ("swigluoai_uninterleave", NUMBERS, clamped(1.5, 0.5, 0.25)),
    ],
)
def test_each_activation(tmp_path, name, layer, formula):
    shapes = expert_shapes(is_gated=layer is not UNGATED)
    stored, given = checkpoint(tmp_path, "modelopt_nvfp4", shapes), routed()
    experts = experts_layer(tmp_path, layer={"activation": name} | layer)
    assert_near(experts.forward_modular(*given), by_hand(stored, *given, formula))


def test_the_routers_weight_on_the_input(tmp_path):
    stored = checkpoint(tmp_path, "modelopt_nvfp4", expert_shapes())
    experts = experts_layer(tmp_path, top_k=1, layer={"apply_router_weight_on_input": True})
    x, weights, ids = routed(top_k=1)
    expected = by_hand(stored, x * weights, torch.ones_like(weights), ids)
    assert_near(experts.forward_modular(x, weights, ids), expected)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"activation": "swiglustep"}, "no activation 'swiglustep'"),
        ({"activation": "gelu", "swiglu_limit": 3.0}, "'gelu', with limit 3.0"),
        ({"apply_router_weight_on_input": True}, "router's weights on the input"),
    ],
)
def test_experts_that_are_refused(tmp_path, layer, message):
    checkpoint(tmp_path, "modelopt_nvfp4", expert_shapes())
    with pytest.raises(ng.UnsupportedError, match=message):
        experts_layer(tmp_path, layer=layer)


def test_a_layout_that_is_learnt_later_goes_through_our_own_reader(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Later(Scheme):
        is_shuffled: bool = True

    checkpoint(tmp_path, "modelopt_nvfp4", QKV)
    weight = Reader(tmp_path).packed["attn.q_proj.weight"]
    assert is_usual(weight)
    assert not is_usual(dataclasses.replace(weight, scheme=Later(**vars(weight.scheme))))


def both_layers(folder, exporter, device, dtype, **options):
    """Functions of `routed`'s result, a linear layer's and the experts', and the two layers."""
    checkpoint(folder / "qkv", exporter, QKV, has_bias=True)
    checkpoint(folder / "experts", exporter, expert_shapes())
    with torch.device(device):
        qkv = qkv_layer(folder / "qkv", dtype, **options)
        experts = experts_layer(folder / "experts", dtype=dtype, **options)
    return [lambda x, *_: qkv(x)[0], experts.forward_modular], (qkv, experts)


DEVICES = [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize("activations", [False, True])
def test_batch_invariance(tmp_path, device, dtype, activations):
    options = {"invariant": True, "activations": activations}
    runs, _ = both_layers(tmp_path, "modelopt_nvfp4", device, dtype, **options)
    given = routed(300, dtype=dtype, device=device)
    for run in runs:
        whole = run(*given)
        for count in (1, 7, 70):
            assert torch.equal(run(*(each[-count:] for each in given)), whole[-count:])


@pytest.mark.gpu
@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("exporter", ["modelopt_nvfp4", "modelopt_fp8", "fp8_tiles"])
def test_a_graph_is_captured_straight_after_the_start_and_sees_a_reload(
    tmp_path, exporter, activations
):
    old, new, dtype = tmp_path / "old", tmp_path / "new", torch.bfloat16
    runs, layers = both_layers(old, exporter, "cuda", dtype, activations=activations)
    later_runs, _ = both_layers(new, exporter, "cuda", dtype, activations=activations)
    products = {str(i): layer.quant_method.product(layer) for i, layer in enumerate(layers)}
    list(warm_up(products, torch.device("cuda", 0), lambda *_: range(1, 301)))
    captured = []
    for count in (300, 32, 1):
        given, graph = routed(count, dtype=dtype, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured.append((graph, given, [run(*given) for run in runs]))
    load_linear(layers[0], new / "qkv", QKV_SHARDS)
    load_experts(layers[1], new / "experts")
    for graph, given, results in captured:
        for tensor, fresh in zip(given, routed(len(given[0]), dtype=dtype), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        for result, run in zip(results, later_runs, strict=True):
            assert torch.equal(result, run(*given))
