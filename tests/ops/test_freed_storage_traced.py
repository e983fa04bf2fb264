"""Compiled graphs and exported programs do not read a freed or shrunk storage either."""

import pytest
import torch
from storage_support import (
    CASES,
    assert_named,
    at_offset,
    bound,
    each_loss,
    fp8,
    moe,
    nvfp4,
    packed,
    quantize,
    spoil_each,
    warmed,
)
from support import gaussian, ints

import narrowgemm as ng
from narrowgemm.torch_internals import pytree


class Calling(torch.nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, tensors):
        return pytree.tree_leaves(self.function(tensors, *self.layers))


def compiled_moe():
    """Compiled, its weights are checked by operators, which name their own arguments."""
    others, bind = moe()
    names = {name: name for name in ("x", "gate_up_bias", "topk_ids", "topk_weights", "expert_map")}
    names["b.scale"] = "down.scale"
    tensors = {name: others[own] for name, own in names.items()}
    return tensors, lambda t: bind(others | {own: t[name] for name, own in names.items()})


@pytest.mark.parametrize(("backend", "is_warm"), [("aot_eager", False), ("inductor", True)])
@pytest.mark.parametrize(
    "case", ["dense", "with_epilogue", "grouped", "compiled_moe", "quantize_alone"]
)
def test_under_torch_compile(case, is_warm, backend):
    def prepare(call, tensors):
        if not is_warm:
            torch.compiler.reset()
        compiled = torch.compile(call, fullgraph=True, backend=backend)
        return warmed(compiled, tensors) if is_warm else compiled

    torch.compiler.reset()
    spoil_each((CASES | {"compiled_moe": compiled_moe})[case], "cpu", 0, lambda size: 0, prepare)


def layer_case(kind, **options):
    """A layer whose own steps read its inputs before any operator does, and those inputs."""
    tensors = {"input": torch.randn(3, 64)}
    if kind == "linear":
        return Calling(lambda t, layer: layer(t["input"]), ng.nn.Linear(64, 8, **options)), tensors
    layer = ng.nn.GroupedLinear(2, 64, 64, **options)
    if kind == "grouped":

        def run(t, layer):
            return layer(t["input"], ng.Groups.from_sizes(t["groups.values"]), t["gather"])

        return Calling(run, layer), tensors | {"gather": ints(2, 0, 1), "groups.values": ints(1, 2)}
    experts = ng.nn.Experts(layer, ng.nn.GroupedLinear(2, 32, 64, **options))
    tensors |= {"top_k_index": torch.randint(2, (3, 2)), "top_k_weights": torch.rand(3, 2)}
    return Calling(lambda t, experts: experts(*t.values()), experts), tensors


def function_case(case):
    tensors, bind = case()
    return Calling(lambda t: bind(t)()), {name: each.clone() for name, each in tensors.items()}


STATIC = {"activations": "fp8_tensor", "input_scale": 0.5}
READ_BY_THE_GRAPH = {
    "linear": bound(layer_case, "linear"),
    "static": bound(layer_case, "linear", **STATIC),
    "gathered": bound(layer_case, "grouped", **STATIC),
    "experts": bound(layer_case, "experts", **STATIC),
    "quantize": bound(function_case, quantize),
    "scaled_mm": bound(function_case, CASES["scaled_mm"]),
}


@pytest.mark.parametrize("case", READ_BY_THE_GRAPH)
def test_what_a_compiled_graph_reads_before_any_operator(case):
    module, tensors = READ_BY_THE_GRAPH[case]()
    torch.compiler.reset()
    call = bound(torch.compile(module, fullgraph=True, backend="eager"), tensors)
    with torch.autocast("cpu"), torch.no_grad():
        call()
        for name, tensor in tensors.items():
            storage, kept = tensor.untyped_storage(), tensor.clone()
            storage.resize_(0)
            assert_named("sizes" if name == "groups.values" else name, call)  # of `from_sizes`
            storage.resize_(kept.nbytes)
            tensor.copy_(kept)
        with torch.compiler.set_stance("fail_on_recompile"):
            call()


@pytest.mark.parametrize("name", ["input", "input_scale_e4m3_tensor_fp32"])
def test_a_compiled_graph_checks_the_input_under_a_view(name):
    layer, x = ng.nn.Linear(64, 8, **STATIC), torch.randn(4, 128)
    torch.compiler.reset()
    call = torch.compile(lambda: layer(x.chunk(2, 1)[1].detach()), fullgraph=True, backend="eager")
    call()
    (x if name == "input" else getattr(layer, name)).untyped_storage().resize_(0)
    # On a CPU, Dynamo reads a scalar as it traces again, and so raises before we can.
    with pytest.raises((ValueError, RuntimeError), match=r"^input has a storage|not allocated"):
        call()


def test_the_check_adds_nothing_to_a_compiled_graph(monkeypatch):
    def graph_of(model):
        codes = []
        torch.compiler.reset()
        with torch.autocast("cpu"):
            torch.compile(model, backend=lambda graph, _: codes.append(graph.code) or graph)(x)
        return codes

    x, model = torch.randn(2, 64), torch.nn.Sequential(ng.nn.Linear(64, 64), ng.nn.Linear(64, 8))
    checked = graph_of(model)
    monkeypatch.setattr(ng.errors, "guard_graph_input", lambda *arguments: None)
    assert len(checked) == 1 and checked == graph_of(model)


def embedding():
    def bind(t):
        return bound(ng.nn.Embedding.from_weight(packed(t, "weight")), t["input"])

    return nvfp4("weight", 4, 64) | {"input": ints(3, 0)}, bind


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        *((case, "aot_eager") for case in ("index", "cat", "stack", "encode", "decode", "swizzle")),
        ("dequantize", "aot_eager"),
        ("dequantize", "inductor"),
        ("embedding", "inductor"),
    ],
)
def test_plain_pytorch_code_under_torch_compile(case, backend):
    def prepare(call, tensors):
        compiled = torch.compile(call, fullgraph=True, backend=backend)
        results = [pytree.tree_leaves(each()) for each in (compiled, call)]
        for pair in zip(*results, strict=True):
            assert torch.equal(*[each.flatten().view(torch.uint8) for each in pair])
        return compiled

    torch.compiler.reset()
    spoil_each((CASES | {"embedding": embedding})[case], "cpu", 0, lambda size: 0, prepare)


def exported_cases():
    def into_out(t):
        return ng.gemm(torch.ones(2, 64), torch.ones(8, 64), out=t["out"])

    def fp8_rows(t):
        return ng.ScaledTensor(t["data"], t["scale"], "fp8_row").dequantize()

    yield pytest.param(nvfp4("b", 8, 64), lambda t: packed(t, "b").dequantize(), id="nvfp4")
    yield pytest.param({"data": fp8(8, 64), "scale": torch.rand(8, 1)}, fp8_rows, id="fp8_row")
    yield pytest.param(nvfp4("b", 8, 64), lambda t: ng.cat([packed(t, "b")] * 2), id="cat")
    yield pytest.param({"x": torch.randn(4, 8)}, lambda t: ng.encode(t["x"], "e2m1"), id="encode")
    yield pytest.param({"x": fp8(4, 8)}, lambda t: ng.decode(t["x"], "e4m3"), id="decode")
    yield pytest.param({"out": torch.empty(2, 8)}, into_out, id="out")


@pytest.mark.parametrize(("originals", "function"), list(exported_cases()))
def test_plain_pytorch_code_in_an_exported_program(originals, function):
    program = torch.export.export(Calling(function), (originals,)).module()
    for pair in zip(program(originals), Calling(function)(originals), strict=True):
        assert torch.equal(*[each.flatten().view(torch.uint8) for each in pair])
    for name in originals:
        for offset, keeps in each_loss.args[1]:
            tensors = {key: at_offset(each, offset, "cpu") for key, each in originals.items()}
            storage = tensors[name].untyped_storage()
            storage.resize_(keeps(storage.nbytes()))
            with pytest.raises(RuntimeError, match="out of bounds for storage"):
                program(tensors)


COMPAT = ("scaled_mm_v2", "scaled_grouped_mm", "nvfp4_experts", "nvfp4_quantize")
EXPORTED = READ_BY_THE_GRAPH | {case: bound(function_case, CASES[case]) for case in COMPAT}


@pytest.mark.parametrize("case", EXPORTED)
def test_what_an_exported_program_reads_before_any_operator(case):
    module, originals = EXPORTED[case]()
    with torch.autocast("cpu", enabled=case == "linear"):
        program = torch.export.export(module, (originals,)).module()
    for name in originals:
        tensors = {key: each.clone() for key, each in originals.items()}
        tensors[name].untyped_storage().resize_(0)
        with pytest.raises((ValueError, RuntimeError), match=r"has a storage|bounds for storage"):
            program(tensors)


@pytest.mark.parametrize("name", ["weight_e2m1", "scale_16_e4m3", "global_scale"])
def test_an_exported_embedding_checks_its_table_and_stays_plain_pytorch(name):
    table, indices = ng.nn.Embedding.from_weight(gaussian("nvfp4", 4, 64)), ints(3, 0)
    program = torch.export.export(table, (indices,)).module()
    assert "narrowgemm" not in program.code and torch.equal(program(indices), table(indices))
    getattr(program, name).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        program(indices)
