"""What users stored with commit 7be7fe4 opens to the same values. See v1/README.md."""

import copy
import gzip
import io
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import narrowgemm as ng

pytest.importorskip("transformers")
import stored_support as support

FOLDER = Path(__file__).parent / "v1"


def gunzipped(name):
    return gzip.decompress((FOLDER / f"{name}.gz").read_bytes())


EXPECTED = {}
for full_key, tensor in load(gunzipped("expected.safetensors")).items():
    case, _, result = full_key.partition(":")
    EXPECTED.setdefault(case, {})[result] = tensor


def names(kind):
    return sorted(case.split("/")[1] for case in EXPECTED if case.startswith(f"{kind}/"))


def assert_as_stored(results, case):
    """Bytes are equal. Floats may differ by the order of an fp32 sum, on another CPU."""
    assert results.keys() == EXPECTED[case].keys()
    for key, expected in EXPECTED[case].items():
        actual = results[key].detach()
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), key
        if expected.is_floating_point():
            error = (actual.double() - expected.double()).norm()
            assert error <= 2e-5 * expected.double().norm(), key
        else:
            assert torch.equal(actual, expected), key


def stored_module(name):
    return torch.load(FOLDER / "modules.pt", weights_only=False)[name]


def stored_value(name):
    return pickle.loads((FOLDER / "values.pickle").read_bytes())[name]


@pytest.mark.parametrize("name", names("checkpoints"))
def test_a_checkpoint_loads(name):
    results = support.checkpoint_results(FOLDER / "checkpoints" / name)
    assert_as_stored(results, f"checkpoints/{name}")


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", names("state_dicts"))
def test_a_state_dict_loads(name, assign):
    module = support.blank_modules()[name]
    module.load_state_dict(torch.load(FOLDER / "state_dicts.pt")[name], assign=assign)
    assert_as_stored(support.module_results(module), f"state_dicts/{name}")


@pytest.mark.parametrize("name", names("modules"))
def test_a_pickled_module_runs_and_can_be_copied(name):
    module = stored_module(name)
    assert "narrowgemm" not in repr(module)  # no attribute prints as a bare object
    for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module.to("cpu")):
        assert_as_stored(support.module_results(each), f"modules/{name}")


def test_pickled_layers_keep_their_attributes():
    packed, recipe = stored_module("linear_input_scale"), stored_module("recipe_linear")
    assert type(packed) is type(recipe) is ng.nn.Linear
    assert (str(packed.format), str(packed.activations), packed.recipe) == ("nvfp4", "nvfp4", None)
    assert packed.input_scale == torch.tensor(0.002)
    assert (recipe.format, recipe.activations, recipe.input_scale) == (None, None, None)
    assert recipe.recipe == ng.nn.Recipe.named("nvfp4")
    padded = stored_module("padded")[1]
    assert padded.packed.shape == (support.N, 15)
    assert padded.state_dict().keys() == ng.nn.Linear(15, support.N).state_dict().keys()


@pytest.mark.parametrize("name", ["packed_tied", "recipe_tied"])
def test_pickled_tied_layers_are_still_tied(name):
    first, _, second = stored_module(name)
    before = second.weight.clone()
    first.load_state_dict(
        {key: value.flip(0) if value.ndim else value for key, value in first.state_dict().items()}
    )
    assert torch.equal(second.weight.clone(), before.flip(0))


def test_a_pickled_transformers_model_saves_a_folder_that_loads(tmp_path):
    model = stored_module("packed_model")
    model.save_pretrained(tmp_path)
    loaded = ng.from_pretrained(tmp_path, model_class=type(model))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", names("values"))
def test_a_pickled_value_works(name):
    assert_as_stored(support.value_results(stored_value(name)), f"values/{name}")


def test_pickled_values_equal_new_ones():
    pairs = {
        "gated": ng.Gated("relu"),
        "format": ng.Format("e2m1", (16, 16), "e4m3"),
        "recipe": ng.nn.Recipe.named("nvfp4"),
    }
    for name, new in pairs.items():
        old = stored_value(name)
        assert (old, hash(old), repr(old)) == (new, hash(new), repr(new))
    report = stored_value("report")
    assert type(report) is ng.nn.Report
    assert (list(report.converted), list(report.left)) == (["0", "2"], ["3"])


@pytest.mark.parametrize("name", names("programs"))
def test_an_exported_program_runs(name):
    module = torch.export.load(io.BytesIO(gunzipped(f"programs/{name}.pt2"))).module()
    assert_as_stored(support.program_results(name, module), f"programs/{name}")
