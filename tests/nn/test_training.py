"""`convert_for_training`, the example, and the benchmark."""

import copy
import importlib.util
import json

import pytest
import torch
import transformers
from support import BF16, ROOT, on_each_device
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.bench import training
from narrowgemm.bench.setup import Setup
from narrowgemm.errors import WrongResultError
from narrowgemm.nn.recipes.recipe import NAMED_RECIPES, formats_of
from narrowgemm.passes import forms

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2}
MODELS = {
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 48},
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "intermediate_size": 48},
    "gpt2": SIZES | {"bos_token_id": 0, "eos_token_id": 0},
}


def build(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@on_each_device
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_keeps_its_parameters_and_its_gradients(kind, device):
    """Every token takes every expert: one that changed its choice would move a gradient by 20%."""
    model = build(kind, num_experts_per_tok=4).to(device)
    tokens = torch.randint(64, (2, 19)).to(device)
    original, parameters = copy.deepcopy(model), dict(model.named_parameters())
    report = ng.convert_for_training(model, recipe="mxfp8")
    assert any(name.endswith(("experts", "c_fc")) for name in report.converted)
    assert report.left["lm_head"] == "it is the output head"
    assert list(model.state_dict()) == list(original.state_dict())
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    for each in (model, original):
        each(tokens, labels=tokens).loss.backward()
    for name, parameter in original.named_parameters():
        if name.rpartition(".")[0] in report.converted:
            miss = (parameters[name].grad - parameter.grad).norm() / parameter.grad.norm()
            # Several products of about 4% each lie on the way.
            assert 1e-3 < miss < 0.15, name


def test_a_delayed_model_saves_its_histories_and_still_loads_plain_weights(tmp_path):
    model, tokens = build("qwen3_moe"), torch.randint(64, (2, 9))
    plain = copy.deepcopy(model.state_dict())
    ng.convert_for_training(model.train(), "fp8_delayed")
    model(tokens, labels=tokens).loss.backward()
    added = model.state_dict().keys() - plain.keys()
    assert len(added) == 6 and all(model.state_dict()[key].any() for key in added)
    resumed = build("qwen3_moe")
    ng.convert_for_training(resumed, "fp8_delayed")
    resumed.load_state_dict(model.state_dict())
    assert torch.equal(resumed(tokens).logits, model(tokens).logits)
    resumed.load_state_dict(plain)

    model.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(reloaded[key], plain[key]) for key in plain)


def test_what_is_left_is_reported_and_a_bad_argument_changes_nothing():
    model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(2)], ng.nn.Linear(16, 8))
    for options, message in (({"recipe": "fp4"}, "'fp8_block'"), ({"skip": "7"}, "skip")):
        with pytest.raises(ValueError, match=message):
            ng.convert_for_training(model, **{"recipe": "nvfp4"} | options)
        assert type(model[0]) is torch.nn.Linear
    report = ng.convert_for_training(model, "nvfp4", skip="1")
    assert report.converted == {"0": "Linear under nvfp4"}
    assert report.left == {"1": "skip names '1'", "2": "it is already packed, in nvfp4"}
    assert "already trains" in ng.convert_for_training(model, "mxfp8").left["0"]


def test_the_example_learns_and_draws_its_curves(tmp_path):
    spec = importlib.util.spec_from_file_location("train_moe", ROOT / "examples" / "train_moe.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))

    def command(*words):
        result = CliRunner().invoke(example.app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    small = ["--steps=10", "--batch=1", "--width=32", "--layers=1", "--held-out-batches=1"]
    losses = {}
    for recipe in ("bf16", "nvfp4"):
        command("run", recipe, tmp_path, *small)
        losses[recipe] = json.loads((tmp_path / f"{recipe}.json").read_text())["held_out_loss"]
        assert losses[recipe][-1] < losses[recipe][0] - 0.1
    assert 0 < abs(losses["nvfp4"][-1] - losses["bf16"][-1]) < 0.03
    assert "nvfp4" in command("plot", tmp_path, tmp_path / "curves.svg")
    assert "nvfp4" in (tmp_path / "curves.svg").read_text()


def measured(device, recipes, monkeypatch):
    monkeypatch.setattr(training, "rotation", list)
    setup = Setup(torch.device(device), BF16, [], None, None, 0.0)
    jobs = training.jobs(setup, True, [(64, 128)], [50], recipes)
    return [row for job in jobs for row in job.run()]


@on_each_device
def test_the_benchmark_reports_each_products_kernel_and_error(device, monkeypatch):
    rows = measured(device, ["fp8_delayed", "nvfp4"], monkeypatch)
    assert [(row.format, row.m, len(row.kernels)) for row in rows] == [
        ("fp8_delayed", 50, 3),
        ("nvfp4", 50, 3),
    ]
    assert 0.02 < max(rows[0].errors) < min(rows[1].errors) and rows[0].speedup > 0


def test_the_benchmark_times_nothing_wrong(monkeypatch):
    quantize = forms.quantize_transposed
    monkeypatch.setattr(forms, "quantize_transposed", lambda x, *a, **k: quantize(2 * x, *a, **k))
    with pytest.raises(WrongResultError, match="weight's gradient"):
        measured("cpu", ["mxfp8"], monkeypatch)


@pytest.mark.parametrize("name", ["fp8_tensor", "fp8_delayed", "fp8_row", "fp8_block", "mxfp8"])
def test_on_hopper_all_three_products_of_an_8_bit_recipe_get_a_tuned_kernel(name):
    recipe = NAMED_RECIPES[name]
    x, weight, dy = [
        ng.quantize(torch.empty(8192, 8192, device="meta"), format) for format in formats_of(recipe)
    ]
    for a, b in ((x, weight), (dy, weight), (dy, x)):
        plan = ng.explain(a, b, precision=recipe.precision, target=ng.Target("sm_90"))
        assert plan.kernel in ("vendor.fp8", "vendor.fp8_blocks", "vendor.rebased", "cuda.wgmma")
