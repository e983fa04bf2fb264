"""A tensor whose storage was freed or shrunk is named in an error, and never read."""

import copy
import pickle

import pytest
import torch
from support import BF16, E4M3, FP32, gaussian, ints, on_each_device
from torch.nn.functional import ScalingType

import narrowgemm as ng
from narrowgemm import torch_internals
from narrowgemm.ops import execution
from narrowgemm.torch_internals import pytree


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


def compiled_moe():
    """Compiled, its weights are checked by operators, which name their own arguments."""
    others, bind = moe()
    names = {name: name for name in ("x", "gate_up_bias", "topk_ids", "topk_weights", "expert_map")}
    names["b.scale"] = "down.scale"
    tensors = {name: others[own] for name, own in names.items()}
    return tensors, lambda t: bind(others | {own: t[name] for name, own in names.items()})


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


@on_each_device
@each_loss
@pytest.mark.parametrize("case", CASES)
def test_on_the_first_call_and_after_a_plan_is_cached(case, offset, keeps, device, monkeypatch):
    monkeypatch.setattr(execution, "_plans", {})
    spoil_each(CASES[case], device, offset, keeps, lambda call, tensors: call)
    spoil_each(CASES[case], device, offset, keeps, warmed)


@each_loss
@pytest.mark.parametrize("case", PRODUCTS)
def test_where_a_gradient_is_needed(case, offset, keeps):
    def prepare(call, tensors):
        tensors[next(name for name in ("c", "a", "x") if name in tensors)].requires_grad_()
        return warmed(call, tensors)

    spoil_each(PRODUCTS[case], "cpu", offset, keeps, prepare)


@pytest.mark.parametrize("case", PRODUCTS)
def test_without_torchs_guards(case, monkeypatch):
    monkeypatch.setattr(execution, "_plans", {})
    monkeypatch.setattr(torch_internals, "_TensorGuards", None)
    spoil_each(PRODUCTS[case], "cpu", 64, lambda size: size - 1, warmed)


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


@pytest.mark.parametrize("function", [copy.deepcopy, pickle.dumps])
def test_a_copy_of_an_operand(function):
    def case():
        return nvfp4("ScaledTensor", 8, 64), lambda t: bound(function, packed(t, "ScaledTensor"))

    spoil_each(case, "cpu", 0, lambda size: 0, warmed)


class Calling(torch.nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, tensors):
        return pytree.tree_leaves(self.function(tensors, *self.layers))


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


@pytest.mark.parametrize("case", ["linear", "static", "gathered", "experts", "quantize"])
def test_what_an_exported_program_reads_before_any_operator(case):
    module, originals = READ_BY_THE_GRAPH[case]()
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


@pytest.mark.parametrize("case", CASES)
def test_a_zero_tensor_has_a_size_and_no_memory(case):
    tensors, bind = CASES[case]()
    warmed(bind(tensors), tensors)
    # A Parameter's memory cannot be swapped for a zero tensor's.
    for name in tensors.keys() - ({"weight", "bias"} if case == "recipe" else set()):
        zero = torch._efficientzerotensor(tensors[name].shape, dtype=tensors[name].dtype)
        with pytest.raises(ValueError, match="zero tensors"):
            bind(tensors | {name: zero})()


@on_each_device
@each_loss
def test_a_layer_that_repeats_from_addresses(offset, keeps, device):
    def case():
        def bind(t):
            layer = ng.nn.Linear.from_weight(packed(t, "b"), t["bias"]).requires_grad_(False)
            layer.weight_e2m1.data, layer.scale_16_e4m3.data = t["b.data"], t["b.scale"]
            layer.global_scale.data = t["b.global_scale"].view(torch.int32)
            layer.bias.data = t["bias"]
            return bound(layer, t["a"])

        return dense()[0], bind

    spoil_each(case, device, offset, keeps, warmed)


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"activations": "nvfp4"}, {"activations": "fp8_tensor", "input_scale": 0.5}],
    ids=["weights", "dynamic", "static"],
)
@pytest.mark.parametrize("kind", ["linear", "grouped", "experts"])
def test_every_tensor_of_every_packed_module(kind, options, autocasts):
    def build():
        """The call, and every tensor that it reads."""
        inputs, first = [torch.randn(3, 64)], ng.nn.GroupedLinear(2, 64, 64, **options)
        if kind == "linear":
            module, arguments = ng.nn.Linear(64, 8, **options), inputs
        elif kind == "grouped":
            inputs += [ints(1, 2), ints(2, 0, 1)]
            module, arguments = first, [inputs[0], ng.Groups.from_sizes(inputs[1]), inputs[2]]
        else:
            inputs += [torch.randint(2, (3, 2)), torch.rand(3, 2)]
            down = ng.nn.GroupedLinear(2, 32, 64, **options)
            module, arguments = ng.nn.Experts(first, down), inputs
        return bound(module, *arguments), [*inputs, *module.parameters(), *module.buffers()]

    for index in range(len(build()[1])):
        call, tensors = build()
        with torch.autocast("cpu", enabled=autocasts):
            warmed(call, tensors)
            tensors[index].untyped_storage().resize_(0)
            with pytest.raises(ValueError, match="has a storage of 0 bytes"):
                call()


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ["b.data", "b.scale", "bias", "groups.values", "gather", "a"])
def test_a_tensor_freed_between_the_forward_and_the_backward_pass(name, compiles):
    tensors, _ = grouped()
    tensors = {key: each.clone() for key, each in tensors.items()}
    options = {"gather": tensors["gather"], "bias": tensors["bias"]}
    options["epilogue"] = ng.Epilogue(activation="silu")
    groups = ng.Groups.from_starts(tensors["groups.values"], 4)
    call = bound(
        ng.grouped_gemm, tensors["a"].requires_grad_(), packed(tensors, "b"), groups, **options
    )
    torch.compiler.reset()
    loss = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiles else call)().sum()
    tensors[name].untyped_storage().resize_(0)
    assert_named(name, loss.backward)


def test_a_master_weight_freed_before_the_backward_pass():
    layer = ng.nn.Linear(64, 8, recipe="mxfp8")
    loss = layer(torch.randn(2, 64, requires_grad=True)).sum()
    layer.weight.untyped_storage().resize_(0)
    assert_named("b", loss.backward)


def test_memory_that_comes_back_before_the_backward_pass_serves():
    """As under FSDP, which frees a weight after the forward pass, and gathers it again."""
    a, b = torch.randn(2, 64, requires_grad=True), gaussian("mxfp4", 8, 64)
    (expected,) = torch.autograd.grad(ng.gemm(a, b).sum(), a)
    loss, codes = ng.gemm(a, b).sum(), b.data.clone()
    b.data.untyped_storage().resize_(0)
    b.data.untyped_storage().resize_(codes.nbytes)
    b.data.data.copy_(codes)
    assert torch.equal(torch.autograd.grad(loss, a)[0], expected)


def test_views_that_need_less_than_their_size_still_serve():
    row, b = torch.randn(65)[1:], torch.randn(8, 64)
    assert torch.equal(ng.gemm(row.expand(9, 64), b), ng.gemm(row.repeat(9, 1), b))
    empty = torch.randn(4, 64)[4:]
    empty.untyped_storage().resize_(0)
    assert ng.gemm(empty, b).shape == (0, 8)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("data", torch.Tensor.bfloat16),
        ("scale", lambda scale: scale.view(torch.uint8).bfloat16()),
        ("scale", lambda scale: scale[:4]),
        ("global_scale", torch.Tensor.bfloat16),
        ("global_scale", lambda scale: torch.ones(3, dtype=FP32)),
    ],
)
def test_a_part_that_was_cast_or_cut_since_it_was_checked(part, change):
    a, b = torch.randn(2, 64), gaussian("nvfp4", 8, 64)
    calls = bound(ng.gemm, a, b), bound(ng.grouped_gemm, [a], [b])
    for call in calls:
        call()
    getattr(b, part).data = change(getattr(b, part))
    for call in calls:
        with pytest.raises((TypeError, ValueError), match=rf"^b\.{part}\b"):
            call()
