"""Nemotron-H, whose experts have no gate, and a squared ReLU."""

import pytest
import torch
from model_support import assert_near, rounded_twin

import narrowgemm as ng

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("latent", [None, 32])
@torch.no_grad()
def test_its_experts_are_packed_and_compute_what_their_rounded_weights_do(latent):
    config = transformers.NemotronHConfig(
        vocab_size=96,
        hidden_size=64,
        layers_block_type=["moe"],
        n_routed_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=48,
        moe_shared_expert_intermediate_size=32,
        moe_latent_size=latent,
        initializer_range=0.2,
    )
    source = transformers.AutoModelForCausalLM.from_config(config).eval()
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.load_state_dict(source.state_dict())
    twin = rounded_twin(source, ng.quantize_model(model), "nvfp4")
    (experts,) = [each for each in model.modules() if isinstance(each, ng.nn.Experts)]
    assert experts.activation == "relu2"
    ids = torch.randint(96, (2, 9))
    assert_near(model(ids, use_cache=False).logits, twin(ids, use_cache=False).logits)
