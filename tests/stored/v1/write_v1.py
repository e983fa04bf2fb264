"""Wrote the files beside it. It is kept as a record: see README.md before running it."""

import gzip
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import stored_support as support
import torch
import transformers
from safetensors.torch import save
from stored_support import E, K, N, waves
from transformers.pytorch_utils import Conv1D

import narrowgemm as ng

HERE = Path(__file__).parent
EXPECTED = {}


def expect(name, results):
    EXPECTED[name] = {key: value.detach().clone() for key, value in results.items()}


def write_gzipped(name, content):
    (HERE / f"{name}.gz").write_bytes(gzip.compress(content, mtime=0))


def float_model(kind, **options):
    sizes = {"vocab_size": 24, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        if weight.ndim > 1:  # of unlike sizes, so that a scale in the wrong place shows
            weight.data.normal_(0, weight.shape[-1] ** -0.5).mul_(0.5 + torch.rand(()))
    return model.bfloat16()


def llama(intermediate_size=48, **options):
    return float_model(
        "llama", intermediate_size=intermediate_size, num_key_value_heads=1, **options
    )


def write_checkpoints():
    def by_command(name, model, *options):
        with tempfile.TemporaryDirectory() as source:
            model.save_pretrained(source)
            command = [sys.executable, "-m", "narrowgemm", "quantize", source, *options]
            subprocess.run([*command, "-o", HERE / "checkpoints" / name], check=True)

    def by_api(name, model, format, **options):
        ng.quantize_model(model, format)
        ng.save_pretrained(model, HERE / "checkpoints" / name, **options)

    mixture = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    (HERE / "checkpoints").mkdir()
    by_command("nvfp4", llama())
    by_command("nvfp4_activations", llama(), "--activations", "nvfp4")
    by_command("nvfp4_mixture", float_model("qwen3_moe", num_key_value_heads=1, **mixture))
    by_api("fp8_row", llama(tie_word_embeddings=True), "fp8_row")
    by_api("fp8_1x128", llama(intermediate_size=256), "fp8_1x128")
    by_api("gpt2", float_model("gpt2", n_positions=8, n_inner=48), "nvfp4")
    by_api("mxfp4_sharded", llama(intermediate_size=64), "mxfp4", shard_bytes=4000)
    for folder in sorted((HERE / "checkpoints").iterdir()):
        expect(f"checkpoints/{folder.name}", support.checkpoint_results(folder))


def trained(module):
    """After two steps, which fill part of an amax history, with amaxes unlike the test's own."""
    for size in (3.0, 0.5):
        x = (size * torch.randn(6, K)).requires_grad_()
        if hasattr(module, "num_experts"):
            y = module(x, *support.routing())
        elif isinstance(module, ng.nn.GroupedLinear):
            y = module(x, support.row_groups())
        else:
            y = module(x)
        y.backward(size * torch.randn_like(y))
    module.zero_grad()
    return module


def write_state_dicts():
    modules = support.blank_modules()
    modules["nvfp4_input_scale"] = ng.nn.Linear(K, N, activations="nvfp4", input_scale=0.002)
    modules["grouped_input_scales"] = ng.nn.GroupedLinear(
        E, K, N, weights="fp8_tensor", activations="fp8_tensor", input_scale=0.01 + torch.rand(E)
    )
    torch.save(
        {name: trained(module).state_dict() for name, module in modules.items()},
        HERE / "state_dicts.pt",
    )
    for name, module in modules.items():
        expect(f"state_dicts/{name}", support.module_results(module))


def float_experts(kind):
    mixture = {"num_local_experts": E, "num_experts_per_tok": 2, "num_key_value_heads": 1}
    model = float_model(kind, intermediate_size=N, head_dim=16, **mixture)
    return model.model.layers[0].mlp.experts.float()


def converted(module, convert, *arguments):
    convert(module, *arguments)
    return module


def tied_layers():
    layers = torch.nn.Sequential(torch.nn.Linear(K, K), torch.nn.Tanh(), torch.nn.Linear(K, K))
    layers[2].weight = layers[0].weight
    return layers


def by_row(shape):
    return ng.quantize(torch.randn(shape), "nvfp4", global_scale=0.01 + torch.rand(shape[:-1]) / 99)


def write_modules():
    pack, train, delayed = ng.quantize_model, ng.convert_for_training, support.short_history()
    inputs = {"activations": "nvfp4", "input_scale": 0.002 + torch.rand(E) / 500}
    half = ng.nn.Linear(K, N, weights="fp8_row", bias=False).bfloat16()
    modules = {
        "linear": ng.nn.Linear(K, N),
        "linear_bf16": half,
        "linear_scale_by_row": ng.nn.Linear.from_weight(by_row((N, K))),
        "linear_activations": ng.nn.Linear(K, N, weights="mxfp4", activations="mxfp8"),
        "linear_input_scale": ng.nn.Linear(K, N, activations="nvfp4", input_scale=0.002),
        "padded": torch.nn.Sequential(ng.nn.Linear(K, 15), ng.nn.Linear(15, N)),
        "grouped": ng.nn.GroupedLinear(E, K, N, weights="mxfp6_e2m3"),
        "grouped_input_scales": ng.nn.GroupedLinear(E, K, N, **inputs),
        "experts_input_scales": ng.nn.Experts(
            ng.nn.GroupedLinear(E, K, N, **inputs), ng.nn.GroupedLinear(E, N, K, **inputs), "gelu"
        ),
        "packed_experts": converted(float_experts("mixtral"), pack, "nvfp4"),
        "packed_gpt_oss_experts": converted(float_experts("gpt_oss"), pack, "mxfp4"),
        "packed_conv1d": converted(Conv1D(N, K), pack, "fp8_tensor"),
        "packed_tied": converted(tied_layers(), pack, "nvfp4"),
        "packed_after_training": converted(trained(ng.nn.Linear(K, N, recipe=delayed)), pack),
        "packed_model": converted(support.SmallModel(support.SmallConfig()), pack, "nvfp4"),
        "recipe_linear": ng.nn.Linear(K, N, recipe="nvfp4"),
        "recipe_linear_delayed": ng.nn.Linear(K, N, recipe=delayed),
        "recipe_grouped": ng.nn.GroupedLinear(E, K, N, recipe=delayed),
        "recipe_conv1d": converted(Conv1D(N, K), train, "fp8_block"),
        "recipe_experts": converted(float_experts("gpt_oss"), train, delayed),
        "recipe_tied": converted(tied_layers(), train, "mxfp8"),
    }
    torch.save({name: trained(module) for name, module in modules.items()}, HERE / "modules.pt")
    for name, module in modules.items():
        expect(f"modules/{name}", support.module_results(module))


def write_values():
    gated = ng.Gated("silu", layout="interleaved", alpha=1.702, limit=7.0, up_offset=1.0)
    sizes, x = torch.tensor([4, 0, 2]), torch.randn(N, K)
    values = {
        "nvfp4": ng.quantize(x, "nvfp4"),
        "nvfp4_by_row": by_row((E, 4, K)),
        "swizzled": ng.quantize(x, "mxfp8", scale_layout="swizzled"),
        "padded": ng.quantize(torch.randn(N, 31), "mxfp6_e3m2"),
        "view": ng.quantize(x, "fp8_row")[4:12],
        "sizes": ng.Groups.from_sizes(sizes),
        "ends_along_k": ng.Groups.from_ends(torch.tensor([8, 8, 32]), axis="k"),
        "starts": ng.Groups.from_starts(torch.tensor([0, 1, 4]), 5),
        "masked": ng.Groups.masked(sizes),
        "epilogue": ng.Epilogue(torch.tensor(0.5), 2.0, torch.randn(6, N), "gelu_tanh"),
        "epilogue_quantising": ng.Epilogue(
            activation=gated, out_format="nvfp4", out_global_scale=0.1, out_scale_layout="swizzled"
        ),
        "gated": ng.Gated("relu"),
        "format": ng.Format("e2m1", (16, 16), "e4m3"),
        "recipe": ng.nn.Recipe.named("nvfp4"),
        "recipe_delayed": support.short_history(),
    }
    report = ng.quantize_model(tied_layers().append(torch.nn.Embedding(2, 2)))
    (HERE / "values.pickle").write_bytes(pickle.dumps(values | {"report": report}))
    for name, value in values.items():
        expect(f"values/{name}", support.value_results(value))


class Products(torch.nn.Module):
    def forward(self, x):
        w, stack = x.repeat(3, 1)[:N].flip(1), x.repeat(8, 1).reshape(E, N, K).flip(2)
        b, bs, bias = ng.quantize(w, "nvfp4"), ng.quantize(stack, "mxfp4"), w[:, 0]
        sizes, gather = torch.tensor([4, 0, 2]), torch.tensor([5, 0, 0, 2, 9, 1])
        gated = ng.Gated("silu", layout="interleaved", alpha=1.702, limit=7.0, up_offset=1.0)
        linear = ng.Epilogue(x[0, 1], 2.0, x[:, :N], "gelu")
        quantising = ng.Epilogue(0.5, activation=gated, out_format="nvfp4", out_global_scale=0.1)
        ends = ng.Groups.from_ends(torch.tensor([8, 8, 32]), axis="k")
        starts = ng.Groups.from_starts(torch.tensor([0, 1, 4]), 5)
        to_tensor = ng.Groups.from_starts(torch.tensor([0, 1, 4]), torch.tensor(6))
        return (
            ng.gemm(x, b, bias=bias, epilogue=linear),
            ng.gemm(x, b, epilogue=quantising),
            ng.gemm(x.bfloat16(), b, out_dtype=torch.float32, precision="fast", backend="eager"),
            ng.gemm(x, b, out=x.new_empty(6, N)),
            ng.grouped_gemm(x, bs, ng.Groups.from_sizes(sizes), gather=gather, bias=stack[..., 0]),
            ng.grouped_gemm(x, bs, starts),
            ng.grouped_gemm(x, bs, to_tensor),
            ng.grouped_gemm(x.expand(E, 6, K), bs, ng.Groups.masked(sizes)),
            ng.grouped_gemm(x, b, ends),
            *ng.grouped_gemm([x, x[:2]], [b, bs[1]], bias=[bias, bias]),
        )


class Quantizers(torch.nn.Module):
    def forward(self, x):
        return (
            ng.quantize(x, "nvfp4", scale_rule="four_over_six", global_scale=0.01),
            ng.quantize(x[:, :31], "mxfp6_e2m3", scale_layout="swizzled"),
            ng.quantize(x, "fp8_tensor", groups=support.row_groups()),
            ng.quantize(x, ng.Format("e2m1", (16, 16), "e4m3"), rounding="stochastic"),
        )


class Mixture(torch.nn.Module):
    def forward(self, x):
        gate_up = ng.quantize(x.repeat(16, 1).reshape(E, 2 * N, K) / 4, "nvfp4")
        down = ng.quantize(x.repeat(8, 1).reshape(E, K, N) / 4, "mxfp8")
        ids, weights = torch.tensor([[0, 2], [1, 3], [2, 1]] * 2), x[:, :2].abs()
        biases = {"gate_up_bias": x[:E], "down_bias": x[E]}
        options = {"input_format": "mxfp8", "expert_map": torch.tensor([2, -1, 0, 1])}
        return (
            ng.moe(x, gate_up, down, ids, weights, **biases),
            ng.moe(x, gate_up[:, :N], down, ids, weights, activation="relu", **options),
        )


class Layers(torch.nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)
        self.register_buffer("sizes", support.row_groups().values)
        self.register_buffer("ids", support.routing()[0])

    def forward(self, x):
        return tuple(layer(x, *self.arguments(layer, x)) for layer in self.layers)

    def arguments(self, layer, x):
        if hasattr(layer, "num_experts"):
            return self.ids, x[:, :2].abs()
        return [ng.Groups.from_sizes(self.sizes)] * isinstance(layer, ng.nn.GroupedLinear)


class Dynamic(torch.nn.Module):
    def forward(self, x, weight, groups):
        return ng.grouped_gemm(x, weight, groups)


def write_programs():
    packed = Layers(
        ng.nn.Linear(K, N),
        ng.nn.Linear(K, N, weights="fp8_row", activations="fp8_tensor", input_scale=0.01),
        ng.nn.GroupedLinear(E, K, N, activations="nvfp4"),
        converted(float_experts("mixtral"), ng.quantize_model, "nvfp4"),
    )
    recipes = Layers(
        trained(ng.nn.Linear(K, N, recipe=support.short_history())),
        ng.nn.GroupedLinear(E, K, N, recipe="mxfp8"),
    )
    modules = {"products": Products(), "quantizers": Quantizers(), "mixture": Mixture()}
    modules |= {"packed": packed, "recipes": recipes, "dynamic": Dynamic()}
    (HERE / "programs").mkdir()
    for name, module in modules.items():
        inputs, shapes = (waves(6, K), *support.program_inputs(name)[1:]), None
        if name == "dynamic":
            shapes = torch.export.ShapesCollection()
            shapes[inputs[0]] = {0: torch.export.Dim("m")}
        program = torch.export.export(module, inputs, dynamic_shapes=shapes)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the paths of the machine
        program.example_inputs = None
        with tempfile.NamedTemporaryFile(suffix=".pt2") as saved:
            torch.export.save(program, saved.name)
            write_gzipped(f"programs/{name}.pt2", Path(saved.name).read_bytes())
        expect(f"programs/{name}", support.program_results(name, module))


if __name__ == "__main__":
    for write in (
        write_programs,
        write_values,
        write_state_dicts,
        write_modules,
        write_checkpoints,
    ):
        torch.manual_seed(0)
        write()
    flat = {
        f"{name}:{key}": value.contiguous()
        for name, results in EXPECTED.items()
        for key, value in results.items()
    }
    write_gzipped("expected.safetensors", save(flat))
