"""A `state_dict` whose experts are in float, as 7be7fe4 left those of some families."""

import copy
import pickle

import pytest
import torch
from adapter_support import MIXTURES, float_model
from checkpoint_support import logits, packed_formats
from support import assert_same

import narrowgemm as ng


@pytest.mark.parametrize("family", MIXTURES)
def test_a_state_with_float_experts_loads_whole(family):
    stored, fresh = float_model(family), float_model(family)
    for parameter in fresh.parameters():
        torch.nn.init.normal_(parameter)
    ng.quantize_model(stored, "mxfp4", skip="experts")
    ng.quantize_model(fresh, "mxfp4")
    assert packed_formats(fresh) != packed_formats(stored)
    fresh.load_state_dict(stored.state_dict())
    assert packed_formats(fresh) == packed_formats(stored)
    assert_same(logits(fresh), logits(stored))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_only_the_model_that_loads_it_changes(clone):
    stored, first = float_model("llama4_text"), float_model("llama4_text")
    ng.quantize_model(stored, "mxfp4", skip="experts")
    ng.quantize_model(first, "mxfp4")
    before, second = packed_formats(first), clone(first)
    second.load_state_dict(stored.state_dict())
    assert packed_formats(first) == before != packed_formats(second)


def test_a_float_models_state_is_an_error_that_unpacks_nothing():
    model = float_model("qwen3_moe")
    state = model.state_dict()
    ng.quantize_model(model, "mxfp4")
    before = packed_formats(model)
    with pytest.raises(RuntimeError, match=r"Missing key.*experts.gate_up.weight_e2m1"):
        model.load_state_dict(state)
    assert packed_formats(model) == before
