"""How the files under `stored/` are put to work, both when they are written and when they are read.

The pickle of a whole transformers model names `SmallModel` and `SmallConfig` in this module, so
they keep their names and their place.
"""

import dataclasses

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

import narrowgemm as ng

E, K, N = 3, 32, 16


class SmallConfig(PreTrainedConfig):
    model_type = "narrowgemm-small"


class SmallModel(PreTrainedModel):
    """transformers' own models do not unpickle across its versions. This one holds only layers."""

    config_class = SmallConfig

    def __init__(self, config):
        super().__init__(config)
        self.up, self.down = torch.nn.Linear(K, 2 * K), Conv1D(N, 2 * K)
        self.post_init()

    def forward(self, x):
        return self.down(self.up(x).relu())


def waves(*shape, phase=0.0):
    """Inputs that depend on no random generator, and that every wide dtype holds exactly."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return ((steps * steps * 0.37 + phase).sin() * 64).round().float().reshape(shape) / 32


def routing():
    ids = torch.tensor([[0, 2], [1, 0], [2, 1], [2, 0], [0, 1], [1, 2]])
    return ids, waves(6, 2, phase=1).abs()


def row_groups():
    return ng.Groups.from_sizes(torch.tensor([4, 0, 2]))


def module_results(module):
    """Its output and its gradients, then its state, which includes any amax history."""
    torch.manual_seed(0)  # for recipes that round gradients stochastically
    x = waves(6, K).requires_grad_()
    if hasattr(module, "num_experts"):
        y = module(x, *routing())
    elif isinstance(module, ng.nn.GroupedLinear):
        y = module(x, row_groups())
    else:
        y = module(x)
    y.backward(waves(*y.shape, phase=2))
    results = {"y": y, "dx": x.grad}
    with torch.no_grad():
        if isinstance(module, ng.nn.Linear):
            results |= {"y without gradients": module(x), "weight": module.weight.clone()}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            results[f"gradient of {name}"] = parameter.grad
    # Version 1 did not record K in a key.
    state = {key: value for key, value in module.state_dict().items() if "in_features_" not in key}
    return results | {f"state {key}": value for key, value in state.items()}


def blank_modules():
    """For each stored `state_dict`, a module that is built as the one that it came from was."""
    tile_fp8 = {"weights": "fp8_128x128", "activations": "fp8_1x128"}
    return {
        "nvfp4": ng.nn.Linear(K, N),
        "nvfp4_input_scale": ng.nn.Linear(K, N, activations="nvfp4"),
        "mxfp4": ng.nn.Linear(K, N, bias=False, weights="mxfp4"),
        "mxfp6": ng.nn.Linear(K, N, weights="mxfp6_e3m2", activations="mxfp8"),
        "fp8_block": ng.nn.Linear(K, N, **tile_fp8),
        "padded": torch.nn.Sequential(ng.nn.Linear(K, 15), ng.nn.Linear(15, N)),
        "grouped_input_scales": ng.nn.GroupedLinear(
            E, K, N, weights="fp8_tensor", activations="fp8_tensor"
        ),
        "experts": ng.nn.Experts(ng.nn.GroupedLinear(E, K, 2 * N), ng.nn.GroupedLinear(E, N, K)),
        "amax_history": ng.nn.Linear(K, N, recipe=short_history()),
        "grouped_amax_history": ng.nn.GroupedLinear(E, K, N, recipe=short_history()),
    }


def short_history():
    return dataclasses.replace(ng.nn.Recipe.named("fp8_delayed"), amax_history=4)


def value_results(value):
    """What a product makes of a ScaledTensor, Groups, Epilogue, Gated, Format or Recipe."""
    x, weight = waves(6, K), waves(N, K, phase=3)
    if isinstance(value, ng.ScaledTensor):
        y = ng.gemm(waves(6, value.shape[-1]), value[0] if value.ndim == 3 else value)
        return {"values": value.dequantize(), "y": y}
    if isinstance(value, ng.Groups):
        a = waves(E, 6, K) if value.kind == "counts" else x
        b = weight if value.axis == "k" else waves(E, N, K, phase=3)
        return {"y": ng.grouped_gemm(a, b, value)}
    if isinstance(value, ng.Gated):
        return value_results(ng.Epilogue(activation=value))
    if isinstance(value, ng.Epilogue):
        return flat_results(ng.gemm(x, ng.quantize(weight, "mxfp8"), epilogue=value))
    if isinstance(value, ng.Format):
        return {"values": ng.quantize(weight, value).dequantize()}
    return module_results(ng.nn.Linear.from_weight(weight, recipe=value))


def checkpoint_results(folder):
    """Every tensor as `checkpoint.load` reads it, and the logits of the model."""
    results = {}
    for name, tensor in ng.checkpoint.load(folder).items():
        values = tensor.dequantize() if isinstance(tensor, ng.ScaledTensor) else tensor.float()
        # A product with fixed vectors stands for a matrix, at a fraction of its size.
        results[name] = values.double() @ waves(values.shape[-1], 1).double()
    tokens = torch.tensor([[3, 17, 5, 9, 22, 4]])
    for activations in {False, "activations" in folder.name}:
        model = ng.from_pretrained(folder, torch.float32, activations=activations)
        with torch.no_grad():
            results[f"logits, activations={activations}"] = model(tokens).logits
    return results


def program_inputs(name):
    """Fewer or more rows than the program was exported with, where its M is dynamic."""
    if name == "dynamic":
        weight = ng.quantize(waves(E, N, K, phase=3), "nvfp4")
        return waves(9, K), weight, ng.Groups.from_sizes(torch.tensor([2, 3, 4]))
    return (waves(6, K),)


def program_results(name, module):
    torch.manual_seed(0)  # for stochastic rounding
    inputs = program_inputs(name)
    if name != "recipes":
        with torch.no_grad():
            return flat_results(module(*inputs))
    x = inputs[0].requires_grad_()
    outputs = module(x)
    sum((y * waves(*y.shape, phase=2)).sum() for y in outputs).backward()
    return flat_results([*outputs, x.grad])


def flat_results(outputs):
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    return {
        str(i): y.dequantize() if isinstance(y, ng.ScaledTensor) else y
        for i, y in enumerate(outputs)
    }
