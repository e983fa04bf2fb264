"""`quantize_model(calibration=...)`."""

import copy

import pytest
import torch
import transformers
from calibration_support import correlated, divergence, loss, packed_copy, same_state
from family_support import FAMILIES
from torch.nn import Linear, Module, ModuleList, Sequential

import narrowgemm as ng
from narrowgemm.calibration import generation, holding


def tiny(family, **changes):
    model_class = getattr(transformers, family)
    config = model_class.config_class(**FAMILIES[family] | {"initializer_range": 0.1} | changes)
    return model_class(config).eval()


def perceptron():
    return Sequential(
        Linear(64, 64), torch.nn.ReLU(inplace=True), torch.nn.Dropout(), Linear(64, 32)
    )


def test_text_that_the_model_writes_serves_for_other_text():
    model = tiny("LlamaForCausalLM", max_position_embeddings=16, tie_word_embeddings=False)
    ids = torch.randint(48, (16, 16))
    calibrated, report = packed_copy(model, calibration="generated", calibration_tokens=2048)
    measured = divergence(calibrated, model, ids)
    assert measured < 0.6 * divergence(packed_copy(model)[0], model, ids)
    assert sum(report.kl.values()) == pytest.approx(measured, rel=0.5)
    attention = calibrated.model.layers[0].self_attn
    assert attention.q_proj.packed.global_scale == attention.v_proj.packed.global_scale


def test_the_seed_alone_decides_the_bytes():
    model, options = (
        tiny("LlamaForCausalLM"),
        {"calibration": "generated", "calibration_tokens": 40},
    )
    first = packed_copy(model, **options)[0]
    model.generation_config.update(do_sample=True, top_k=1, eos_token_id=list(range(48)))
    state = torch.manual_seed(5).get_state()
    second = copy.deepcopy(model).train()
    with torch.inference_mode(), torch.autocast("cpu"):
        ng.quantize_model(second, **options)
    assert same_state(first, second)
    assert second.training and second.generation_config.top_k == 1
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()
    assert not same_state(first, packed_copy(model, seed=1, **options)[0])


def test_text_is_sampled_from_the_model():
    """Its surprise at its own text is the entropy of its predictions."""
    model = tiny("LlamaForCausalLM", max_position_embeddings=24, num_key_value_heads=1)
    model.lm_head.weight.data *= 4
    text = generation.generate(model, 130 * 24, 0, torch.device("cpu"), lambda: None)
    assert text.shape == (130, 24)
    with torch.no_grad():
        predicted = model(text).logits[:, 1:-1].log_softmax(-1)
    surprise = -predicted.gather(2, text[:, 2:, None]).mean()
    assert abs(surprise + (predicted.exp() * predicted).sum(-1).mean()) < 0.08


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: {"input": x},
        lambda x: iter([(x,)]),
        lambda x: torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), len(x)),
    ],
    ids=["tensor", "mapping", "iterator", "loader"],
)
def test_batches_in_each_form(form):
    model, x = perceptron(), correlated(128, 64)
    expected = packed_copy(model, calibration=[x])[0]
    assert same_state(packed_copy(model, calibration=form(x))[0], expected)


@pytest.mark.parametrize(
    "family", ["BertForMaskedLM", "T5ForConditionalGeneration", "ViTForImageClassification"]
)
def test_models_that_write_no_text(family):
    model = tiny(family)

    def batch():
        if family.startswith("ViT"):
            return {"pixel_values": torch.randn(128, 3, 16, 16)}
        ids = torch.randint(3, 48, (32, 16))
        return {"input_ids": ids, "decoder_input_ids" if family.startswith("T5") else "labels": ids}

    with pytest.raises(ValueError, match="no causal language model"):
        ng.quantize_model(model, calibration="generated")
    calibrated, report = packed_copy(model, calibration=[batch()])
    assert report.kl.keys() == report.converted.keys()
    other = batch()
    with torch.no_grad():
        wanted = model(**other).logits.softmax(-1)
        own, nearest = [
            each(**other).logits.softmax(-1) for each in (calibrated, packed_copy(model)[0])
        ]
    assert (own - wanted).norm() < (nearest - wanted).norm()


def test_padding_is_not_calibrated_on():
    model, ids = tiny("LlamaForCausalLM"), torch.randint(48, (4, 16))
    mask = (torch.arange(16) < 7).expand(4, 16)
    report = ng.quantize_model(model, calibration=[{"input_ids": ids, "attention_mask": mask}])
    assert set(report.uncalibrated.values()) == {"it saw fewer than 32 tokens"}
    assert "uncalibrated 7" in repr(report)


class Mixture(Module):
    """Of its four experts, one gets five tokens and one none."""

    def __init__(self):
        super().__init__()
        self.experts = tiny("MixtralForCausalLM", num_local_experts=4).model.layers[0].mlp.experts

    def forward(self, x):
        ids = torch.arange(len(x))[:, None] % 2
        ids[:5] = 2
        return self.experts(x, ids, torch.ones(len(x), 1))


def test_experts_that_saw_few_tokens_are_rounded_to_nearest_and_reported():
    model, x = Mixture(), correlated(512, 64, seed=1)
    calibrated, report = packed_copy(model, calibration=[correlated(2048, 64)])
    nearest = packed_copy(model)[0]
    assert report.uncalibrated == {
        "experts.2": "it saw fewer than 32 tokens",
        "experts.3": "it saw no token",
    }
    for name in ("gate_up", "down"):
        own, other = [getattr(each.experts, name).packed for each in (calibrated, nearest)]
        assert torch.equal(own.dequantize()[2:], other.dequantize()[2:])
    assert loss(calibrated, model, x) < 0.5 * loss(nearest, model, x)


@pytest.mark.parametrize(("format", "largest"), [("nvfp4", 6 * 448), ("fp8_tensor", 448)])
def test_static_input_scales_cover_every_batch_and_every_expert(format, largest):
    batches = [correlated(64, 64) * 3, correlated(64, 64)]
    scale = pytest.approx(batches[0].abs().max().item() / largest, rel=1e-6)
    dense = packed_copy(perceptron(), format, format, calibration=batches)[0]
    assert dense[0].input_scale.item() == scale
    experts = packed_copy(Mixture(), format, format, calibration=batches)[0].experts
    assert experts.gate_up.input_scale.tolist() == [scale] * 4
    assert (
        packed_copy(perceptron(), format, "fp8_row", calibration=batches)[0][0].input_scale is None
    )


def test_an_expert_that_is_a_module_of_its_own_borrows_an_input_scale():
    class Separate(Module):
        def __init__(self):
            super().__init__()
            self.experts = ModuleList(Sequential(Linear(64, 32)) for _ in range(2))

        def forward(self, x):
            return self.experts[0](x)

    model, report = packed_copy(Separate(), "nvfp4", "nvfp4", calibration=[correlated(64, 64)])
    assert report.uncalibrated == {"experts.1.0": "it saw no token"}
    assert model.experts[1][0].input_scale == model.experts[0][0].input_scale


def test_tied_layers_stay_tied_and_tables_are_reported():
    model = Sequential(torch.nn.Embedding(48, 64), Linear(64, 64), Linear(64, 64))
    model[2].weight = model[1].weight
    batches = [torch.randint(48, (64,))]
    report = ng.quantize_model(model, {"0": "mxfp8"}, "nvfp4", calibration=batches)
    assert model[1].packed.data.data_ptr() == model[2].packed.data.data_ptr()
    assert model[1].input_scale == model[2].input_scale
    assert (list(report.kl), list(report.uncalibrated)) == (["1"], ["0"])


def test_bits_go_to_the_layer_that_matters():
    class Branches(Module):
        def __init__(self):
            super().__init__()
            self.layers = ModuleList(Linear(128, 32) for _ in range(4))

        def forward(self, x):
            return sum(each(x) * size for each, size in zip(self.layers, [1, 3, 9, 1], strict=True))

    model, batches = Branches(), [torch.randn(256, 128)]
    # Each layer that moves adds (8.25 - 4.5) / 4 bits.
    for bits, expected in [(4.5, []), (5.43, []), (5.4375, [2]), (6.5, [1, 2]), (16, [0, 1, 2, 3])]:
        layers = packed_copy(model, calibration=batches, bits=bits)[0].layers
        assert [i for i, each in enumerate(layers) if str(each.format) == "fp8_row"] == expected
    layers = packed_copy(model, {"layers.2": "mxfp4"}, calibration=batches, bits=5.5)[0].layers
    assert [str(each.format) for each in layers] == ["nvfp4", "fp8_row", "mxfp4", "nvfp4"]
    layers = packed_copy(model, {"layers.2": "nvfp4"}, calibration=batches, bits=5.5)[0].layers
    assert [str(each.format) for each in layers] == ["nvfp4", "fp8_row", "nvfp4", "nvfp4"]


def test_a_head_that_bits_widen_keeps_its_inputs_in_float():
    config = transformers.BertConfig(**FAMILIES["BertForMaskedLM"])
    model, batches = transformers.BertModel(config), [torch.randint(1, 48, (40, 2))]
    model = packed_copy(model, "nvfp4", "nvfp4", include="head", calibration=batches, bits=16)[0]
    assert (str(model.pooler.dense.format), model.pooler.dense.activations) == ("fp8_row", None)
    assert str(model.encoder.layer[0].output.dense.activations) == "fp8_row"


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_under_peft_the_generation_settings_are_set_aside_and_kept(task):
    peft = pytest.importorskip("peft")
    model = tiny("LlamaForCausalLM")
    (own := model.generation_config).eos_token_id = list(range(48))
    wrapped = peft.get_peft_model(model, peft.LoraConfig(task_type=task))
    text = generation.generate(wrapped, 8, 0, torch.device("cpu"), lambda: None)
    assert text.shape == (1, 8)
    assert wrapped.generation_config is model.generation_config is own


def with_nan(x):
    x[3, 5] = torch.nan
    return x


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": []}, ValueError, "has no batch"),
        ({"calibration": [torch.ones(0, 64)]}, ValueError, "no row with a gradient"),
        ({"calibration": ["some text"]}, TypeError, "a str without a tensor"),
        ({"calibration": "data.txt"}, ValueError, "expected 'generated'"),
        ({"calibration": True}, TypeError, "calibration"),
        ({"calibration": [torch.ones(4, 63)]}, RuntimeError, "shapes"),
        (
            {"calibration": [torch.ones(4, 64), with_nan(torch.ones(4, 64))]},
            ValueError,
            "the input of 0 holds NaN or Inf, in batch 1",
        ),
        ({"calibration": [torch.full((4, 64), 1e30)]}, ValueError, "at 3 holds NaN or Inf"),
        ({"bits": 5}, ValueError, "bits needs calibration"),
        ({"calibration": [], "bits": 4}, ValueError, "at least the 4.5 that nvfp4 takes"),
        ({"calibration": [], "bits": 9, "weights": "mxfp8"}, ValueError, "8 bits already"),
        ({"calibration": [], "bits": float("nan")}, ValueError, "bits is nan"),
        ({"calibration": [], "seed": -1}, ValueError, "seed is -1"),
        ({"calibration": [], "calibration_tokens": 64}, ValueError, "is for 'generated'"),
    ],
)
def test_an_error_leaves_the_model_unchanged(options, error, message):
    model = perceptron()
    before, parameters = copy.deepcopy(model), list(model.parameters())
    with pytest.raises(error, match=message):
        ng.quantize_model(model, **options)
    assert same_state(model, before)
    for own, kept in zip(model.parameters(), parameters, strict=True):
        assert own is kept and own.requires_grad and own.grad is None
    assert all(each.training and "forward" not in vars(each) for each in model.modules())


def test_nan_while_the_model_writes_names_the_layer():
    model = tiny("LlamaForCausalLM")
    model.model.layers[0].post_attention_layernorm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"input of model\.layers\.0\.mlp\.gate_proj holds NaN"):
        ng.quantize_model(model, calibration="generated")


def test_a_cpu_without_bf16_instructions_works_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert holding.working_dtype(torch.bfloat16, torch.device("cpu")) == torch.float32
    narrow, x = perceptron().bfloat16(), correlated(64, 64).bfloat16()
    wide = packed_copy(copy.deepcopy(narrow).float(), calibration=[x.float()])[0]
    ng.quantize_model(narrow, calibration=[x])
    assert torch.equal(narrow[3].packed.data, wide[3].packed.data)
    assert narrow(x).dtype == narrow[3].bias.dtype == torch.bfloat16


def test_an_offloaded_model_gets_the_same_weights():
    accelerate = pytest.importorskip("accelerate")
    model, ids = tiny("LlamaForCausalLM", tie_word_embeddings=False), torch.randint(48, (4, 16))
    expected = packed_copy(model, calibration=[ids])[0]
    accelerate.cpu_offload(model, "cpu")
    ng.quantize_model(model, calibration=[ids])
    assert torch.equal(model(ids).logits, expected(ids).logits)


def test_static_scales_allow_batch_invariance():
    model, x = perceptron().eval(), correlated(64, 64)
    options = {"calibration": [x], "batch_invariant": True}
    packed = packed_copy(model, "nvfp4", "nvfp4", **options)[0]
    assert torch.equal(packed(x)[:1], packed(x[:1]))
    model[1].unused = Linear(64, 64)
    with pytest.raises(ValueError, match="input_scale"):
        ng.quantize_model(model, "nvfp4", "nvfp4", **options)
    assert type(model[0]) is Linear


def test_a_model_on_the_meta_device_gets_the_shapes_of_a_calibrated_one():
    model = packed_copy(perceptron(), "nvfp4", "nvfp4", calibration=[correlated(64, 64)])[0]
    empty = packed_copy(perceptron().to("meta"), "nvfp4", "nvfp4", calibration=[])[0]
    empty.load_state_dict(model.state_dict(), assign=True)
    assert same_state(empty, model)
