"""`quantize_model`: what it converts, what it leaves, and that it says so."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from model_support import assert_near, rounded_twin, tiny_model
from support import assert_same, assert_same_bytes, on_each_device
from torch import nn

import narrowgemm as ng


def container(**modules):
    return nn.ModuleDict(modules)


@on_each_device
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "gpt2"])
@torch.no_grad()
def test_a_transformers_model_computes_with_its_rounded_weights(kind, device):
    source = tiny_model(kind).to(device)
    model = copy.deepcopy(source)
    report = ng.quantize_model(model)
    twin, ids = rounded_twin(source, report, "nvfp4"), torch.randint(3, 96, (2, 7), device=device)
    assert_near(model(ids).logits, twin(ids).logits, 1e-4)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert_same(model.generate(ids, **options), twin.generate(ids, **options))

    holders = {
        name.rpartition(".")[0]
        for name, weight in source.named_parameters(remove_duplicate=False)
        if weight.ndim > 1
    }
    assert sorted([*report.converted, *report.left]) == sorted(holders)
    left = {name.rpartition(".")[2] for name in report.left}
    assert {"lm_head"} < left <= {"lm_head", "embed_tokens", "wte", "wpe", "gate", "router"}

    with torch.device("meta"):
        empty = tiny_model(kind)
    assert ng.quantize_model(empty) == report
    empty.load_state_dict(model.state_dict(), assign=True)


@pytest.mark.parametrize("kind", ["gpt_oss", "gpt2"])
def test_a_model_under_a_recipe_is_packed_from_its_master_weights(kind):
    plain, ids = tiny_model(kind), torch.randint(96, (2, 7))
    trained = copy.deepcopy(plain)
    ng.convert_for_training(trained, "fp8_delayed")
    assert ng.quantize_model(trained) == ng.quantize_model(plain)
    assert trained.state_dict().keys() == plain.state_dict().keys()
    assert_same(trained(ids).logits, plain(ids).logits)


def test_options_reach_every_layer():
    source = container(dense=nn.Linear(64, 32), experts=Mixture())
    model = copy.deepcopy(source)
    ng.quantize_model(model, "mxfp4", "mxfp8", scale_rule="mse")
    layers = [(model.dense, source.dense.weight), (model.experts.down, source.experts.down_proj)]
    for layer, weight in layers:
        assert_same_bytes(layer.packed, ng.quantize(weight, "mxfp4", scale_rule="mse"))
        assert str(layer.activations) == "mxfp8"


class Mixture(nn.Module):
    """Square matrices, so that shapes do not tell which way round they are."""

    def __init__(self, activate=None, transposed=False, rows=64):
        super().__init__()
        self.activate = activate or (lambda h: F.silu(h[:, :32]) * h[:, 32:])
        self.transposed, self.limit = transposed, 1.5
        width = 64 if rows == 64 else 32
        self.gate_up_proj = nn.Parameter(torch.randn(3, rows, width) / 4)
        down = torch.randn(3, width, 32)
        self.down_proj = nn.Parameter(down.mT.contiguous() if transposed else down)

    def forward(self, x, ids, weights):
        y = 0
        for e in range(3):
            first, second = self.gate_up_proj[e], self.down_proj[e]
            first, second = (first, second) if self.transposed else (first.T, second.T)
            y = y + (weights * (ids == e)).sum(1, keepdim=True) * (
                self.activate(x @ first) @ second
            )
        return y


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transposed": True},
        {"activate": lambda h: F.gelu(h[:, :32]) * h[:, 32:]},
        {"activate": lambda h: F.gelu(h[:, ::2], approximate="tanh") * h[:, 1::2]},
        {"activate": lambda h: F.silu(h[:, :32].clamp(max=1.5)) * h[:, 32:].clamp(-1.5, 1.5)},
        {"activate": F.relu, "rows": 32},
    ],
)
@torch.no_grad()
def test_experts_of_any_origin_are_recognised_by_what_they_compute(options):
    source = Mixture(**options)
    source.is_transposed = source.transposed
    experts, state = copy.deepcopy(source), torch.get_rng_state()
    twin = rounded_twin(source, ng.quantize_model(experts), "nvfp4")
    assert isinstance(experts, ng.nn.Experts)
    assert torch.equal(torch.get_rng_state(), state)
    inputs = torch.randn(9, experts.gate_up.in_features), torch.randint(3, (9, 2)), torch.rand(9, 2)
    assert_near(experts(*inputs), twin(*inputs))


@pytest.mark.parametrize(
    ("kind", "activation"),
    [
        ("mixtral", ng.Gated()),
        ("deepseek_v3", ng.Gated()),
        ("gpt_oss", ng.Gated(layout="interleaved", alpha=1.702, limit=7.0, up_offset=1.0)),
    ],
)
def test_experts_of_full_size_are_recognised_without_their_weights(kind, activation):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=4)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        ng.quantize_model(model)
    assert model.model.layers[3].mlp.experts.activation == activation


class Scaled(Mixture):
    def forward(self, x, ids, weights):
        return 1.01 * super().forward(x, ids, weights)


class SelfRouting(Mixture):
    def forward(self, x):
        return x


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def gated(function):
    return Mixture(lambda h: function(*h.chunk(2, -1)))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: gated(lambda gate, up: F.silu(up) * gate), "does not compute"),
        (lambda: gated(lambda gate, up: F.mish(gate) * up), "does not compute"),
        (lambda: gated(lambda gate, up: F.silu(gate).clamp(max=500) * up), "does not compute"),
        (lambda: gated(lambda g, u: F.silu(g).clamp(max=1.5) * u.clamp(-1.5, 1.5)), "does not"),
        (Scaled, "does not compute"),
        (SelfRouting, "its forward failed"),
        (lambda: changed(Mixture(), norm=nn.RMSNorm(64)), "it also holds norm.weight"),
        (lambda: changed(Mixture(), drop=nn.Dropout(0.1)).eval(), "dropout"),
        (lambda: Doubling(32, 32), "Doubling has its own forward"),
        (lambda: changed(nn.Linear(32, 32), forward=abs), "forward has been replaced"),
        (lambda: nn.Linear(32, 32, dtype=torch.float64), "torch.float64"),
        (lambda: nn.LazyLinear(32), "UninitializedParameter"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), "parametrizations"),
        (lambda: nn.utils.spectral_norm(nn.Linear(32, 32)), "weight_orig"),
        (lambda: nn.Conv1d(32, 32, 1), "Conv1d is neither"),
        (lambda: ng.nn.Linear(32, 32), "already packed, in nvfp4"),
        (lambda: type("Own", (ng.nn.Linear,), {})(32, 32, recipe="mxfp8"), "Own may compute"),
    ],
)
def test_what_cannot_be_packed_is_left_with_its_reason(build, reason):
    model = container(layer=build(), other=nn.Linear(32, 32))
    kind = type(model.layer)
    report = ng.quantize_model(model, "mxfp4")
    assert list(report.converted) == ["other"]
    assert reason in report.left["layer"]
    assert type(model.layer) is kind
    with pytest.raises(ValueError, match=f"(?s)no layer to pack.*{reason}.*other: it is already"):
        ng.quantize_model(model, "mxfp4")


def two_blocks():
    blocks = [container(up=nn.Linear(32, 32), up_2=nn.Linear(32, 32)) for _ in range(2)]
    return container(layers=nn.ModuleList(blocks), lm_head=nn.Linear(32, 32))


@pytest.mark.parametrize(
    ("skip", "converted"),
    [
        ("up", ["0.up_2", "1.up_2"]),
        (["layers.0"], ["1.up", "1.up_2"]),
        (["layers.*.up_2", "1.up", "lm_head"], ["0.up"]),
        (iter(["0.up*"]), ["1.up", "1.up_2"]),
    ],
)
def test_skip_takes_whole_parts_of_names(skip, converted):
    model = two_blocks()
    report = ng.quantize_model(model, skip=skip)
    packed = [name for name, module in model.named_modules() if isinstance(module, ng.nn.Linear)]
    assert packed == list(report.converted) == [f"layers.{name}" for name in converted]


def test_the_report_folds_repeated_layers():
    assert str(ng.quantize_model(two_blocks(), "mxfp4", "mxfp8", skip="0.up")) == (
        "converted 3\n"
        "  layers.*.up_2 (2): Linear with mxfp4 weights, mxfp8 inputs\n"
        "  layers.1.up: Linear with mxfp4 weights, mxfp8 inputs\n"
        "left 2\n"
        "  layers.0.up: skip names '0.up'\n"
        "  lm_head: it is the output head"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["up", "layer"]}, "skip is 'layer'.*Did you mean 'layers'"),
        ({"skip": [nn.Linear]}, "expected a string"),
        ({"weights": "int4"}, "weights is 'int4'"),
        ({"activations": "int8"}, "activations is 'int8'"),
        ({"scale_rule": "floor"}, "scale_rule"),
        ({}, r"layers\.1\.up_2\.weight holds NaN or Inf"),
    ],
)
def test_an_error_leaves_the_model_whole(options, message):
    model = two_blocks()
    model.layers[1].up_2.weight.data[3, 3] = torch.inf
    before = dict(model.named_parameters())
    with pytest.raises((TypeError, ValueError), match=message):
        ng.quantize_model(model, **options)
    assert [*map(id, model.parameters())] == [*map(id, before.values())]
    assert not any(isinstance(module, ng.nn.Linear) for module in model.modules())


def test_ties_are_kept():
    names = ("decoder", "first", "second", "kept", "kept_twin")
    model = container(embedding=nn.Embedding(32, 32), **{name: nn.Linear(32, 32) for name in names})
    model.decoder.weight, model.second.weight = model.embedding.weight, model.first.weight
    model.kept_twin.weight, model["again"] = model.kept.weight, model.first
    report = ng.quantize_model(model, skip="kept")
    assert sorted(report.converted) == ["again", "first", "second"]
    assert report.left["decoder"] == "its weight is tied to embedding.weight"
    assert report.left["kept_twin"] == "its weight is tied to kept.weight"
    assert model.decoder.weight is model.embedding.weight
    assert model.first.weight_e2m1 is model.second.weight_e2m1
    assert model.first.bias is not model.second.bias


def test_a_module_stays_itself_with_its_hooks_even_as_the_root():
    layer, x = nn.Linear(32, 8).eval(), torch.randn(2, 32)
    handle = layer.register_forward_hook(lambda module, inputs, y: -y)
    assert list(ng.quantize_model(layer).converted) == [""]
    assert isinstance(layer, ng.nn.Linear) and not layer.training
    hooked = layer(x)
    handle.remove()
    assert_same(hooked, -layer(x))


@torch.no_grad()
def test_torchs_encoder_calls_its_packed_layers():
    source = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1
    ).eval()
    model, calls = copy.deepcopy(source), []
    report = ng.quantize_model(model, "mxfp8")
    assert list(report.converted) == ["layers.0.linear1", "layers.0.linear2"]
    assert "never calls it" in report.left["layers.0.self_attn.out_proj"]
    x, padding = torch.randn(2, 4, 32), torch.arange(4) >= torch.tensor([[4], [2]])
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        y = model(x, src_key_padding_mask=padding)
    assert model.layers[0].linear2 in calls
    twin = rounded_twin(source, report, "mxfp8")
    twin.use_nested_tensor = False
    assert_near(y[~padding], twin(x, src_key_padding_mask=padding)[~padding])
