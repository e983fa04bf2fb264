"""`narrowgemm quantize --adapter`."""

import json
import shutil

import published_support
import pytest
import torch
import transformers
from adapter_support import MIXTURES, adapted, float_model, logits, peft, perturbed, stacks_of
from checkpoint_support import edit_json
from family_support import float_folder
from model_support import assert_near
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.checkpoint.adapters import open_adapter
from narrowgemm.checkpoint.reader import Reader
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.cli.app import app
from narrowgemm.integrations.peft.merging import merge_adapter

BF16, WEIGHTS = torch.bfloat16, "adapter_model.safetensors"
UNTIED = {"tie_word_embeddings": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def run(folder, *options, base="base", output="out", status=0):
    arguments = [folder / base, "--adapter", folder / "adapter", "-o", folder / output, *options]
    arguments = ["quantize", *map(str, arguments), "--device", "cpu"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def trained(folder, model, *targets, vocabulary=None, **options):
    """Saves `model` as the base, and an adapter on it."""
    model.save_pretrained(folder / "base")
    model = load(folder / "base")
    model.save_pretrained(folder / "base")  # loading widens the tensors that it keeps in fp32
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = perturbed(adapted(model, *targets, **options))
    model.save_pretrained(folder / "adapter")
    return model.eval()


def assert_writes_what_peft_merges(folder, vocabulary=None, **options):
    run(folder, *[f"--{flag}={name}" for flag, names in options.items() for name in names])
    base = load(folder / "base")
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    plain = logits(base)
    merged = peft.PeftModel.from_pretrained(base, folder / "adapter").merge_and_unload()
    assert not torch.equal(logits(merged), plain)
    ng.quantize_model(merged, **options)
    ng.save_pretrained(merged, folder / "expected")
    written, expected = [folder / name / "model.safetensors" for name in ("out", "expected")]
    assert written.read_bytes() == expected.read_bytes()
    assert torch.equal(logits(ng.from_pretrained(folder / "out")), logits(merged))


@pytest.mark.parametrize(
    ("family", "changes", "modules", "options"),
    [
        ("llama", {}, "all-linear", {"use_rslora": True}),
        ("llama", {}, ["q_proj", "down_proj"], {"use_dora": True}),
        ("llama", {}, ["q_proj", "v_proj"], {"rank_pattern": {"q_proj": 2}}),
        ("llama", {}, ["q_proj", "v_proj"], {"alpha_pattern": {"v_proj": 32}, "bias": "all"}),
        ("llama", {}, ["q_proj"], {"lora_bias": True, "bias": "lora_only"}),
        ("llama", {}, ["q_proj"], {"target_parameters": ["up_proj.weight"]}),
        ("llama", UNTIED, ["embed_tokens", "lm_head"], {}),
        ("llama", UNTIED, ["embed_tokens"], {"use_dora": True}),
        ("llama", {}, ["q_proj"], {"modules_to_save": ["norm", "o_proj"], "bias": "all"}),
        ("llama", {}, ["q_proj"], {"modules_to_save": ["lm_head"]}),
        ("llama", {}, ["q_proj"], {"trainable_token_indices": [3, 9]}),
        ("gpt2", {}, ["c_attn", "c_proj"], {"fan_in_fan_out": True, "use_dora": True}),
        ("qwen3_moe", {}, "all-linear", {}),
        ("qwen3_moe", {}, ["q_proj"], {"modules_to_save": ["experts"]}),
    ],
)
def test_the_bytes_are_those_of_pefts_merge(family, changes, modules, options, tmp_path):
    options = dict(options)
    parameters = options.pop("target_parameters", None)
    trained(tmp_path, float_model(family, BF16, **changes), modules, parameters, **options)
    assert_writes_what_peft_merges(tmp_path)


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize(("dtype", "skip"), [(BF16, []), (torch.float32, ["experts"])])
def test_experts_merge_to_the_same_bytes(family, dtype, skip, tmp_path):
    trained(tmp_path, float_model(family, dtype), ["o_proj"], stacks_of(family))
    assert_writes_what_peft_merges(tmp_path, skip=skip)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "step", "inkling"])
def test_stacks_that_transformers_rearranges_merge_to_the_same_bytes(family, tmp_path):
    if not published_support.is_available(family):
        pytest.skip("this release of transformers lacks the model")
    model = published_support.float_model(published_support.CONFIGS[family])
    model.save_pretrained(tmp_path / "base")
    model = perturbed(
        adapted(type(model).from_pretrained(tmp_path / "base"), [], stacks_of(family))
    )
    model.save_pretrained(tmp_path / "adapter")
    run(tmp_path)
    ng.quantize_model(merged := model.merge_and_unload())
    ng.save_pretrained(merged, tmp_path / "expected")
    written, expected = [files_in(tmp_path / name) for name in ("out", "expected")]
    assert written["model.safetensors"] == expected["model.safetensors"]


def test_merged_embeddings_are_packed_on_request(tmp_path):
    trained(tmp_path, float_model("llama", BF16), ["q_proj"], trainable_token_indices=[3, 9])
    assert_writes_what_peft_merges(tmp_path, include=["head", "embeddings"])


def test_an_adapter_from_before_experts_were_fused(tmp_path):
    trained(tmp_path, float_model("mixtral", BF16), ["q_proj"])
    shapes = {"w1": (32, 64), "w3": (32, 64), "w2": (64, 32)}
    tensors = {
        f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.{name}.{part}": values
        for expert in range(3)
        for name, (n, k) in shapes.items()
        for part, values in [
            ("lora_A.weight", torch.randn(4, k)),
            ("lora_B.weight", torch.randn(n, 4)),
        ]
    }
    save_file(tensors, tmp_path / "adapter" / WEIGHTS)
    edit_config(tmp_path, target_modules=list(shapes))
    assert_writes_what_peft_merges(tmp_path)


@pytest.mark.parametrize("changes", [{}, UNTIED])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_tokens_that_training_added_are_kept(changes, options, tmp_path):
    trained(tmp_path, float_model("llama", BF16, **changes), ["q_proj"], vocabulary=56, **options)
    assert_writes_what_peft_merges(tmp_path, vocabulary=56)


@pytest.mark.parametrize(
    ("modules", "options", "stays_tied"),
    [
        (["lm_head"], {}, False),
        (["embed_tokens"], {}, False),
        (["q_proj"], {"modules_to_save": ["embed_tokens"]}, False),
        (["embed_tokens"], {"ensure_weight_tying": True}, True),
        (["q_proj"], {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_tied_embeddings_become_what_was_trained(modules, options, stays_tied, tmp_path):
    """PEFT's own merge adds an update to both of the tied weights, which is another model."""
    model = trained(tmp_path, float_model("llama"), modules, **options)
    run(tmp_path, "--format", "mxfp4", "--skip", "self_attn")
    loaded = ng.from_pretrained(tmp_path / "out")
    assert loaded.config.tie_word_embeddings == stays_tied
    ng.quantize_model(model.model.model.layers[0].mlp, "mxfp4")
    assert_near(logits(loaded), logits(model), 1e-4)


def test_one_expert_is_read_at_a_time(tmp_path, monkeypatch):
    trained(tmp_path, float_model("granitemoe"), [], stacks_of("granitemoe"))
    reader = Reader(tmp_path / "base")
    names = merge_adapter(reader, open_adapter(tmp_path / "adapter"))
    shapes, read = [], Stored.read
    monkeypatch.setattr(Stored, "read", lambda each: shapes.append(each.shape) or read(each))
    stack = reader.entries[names[0]]
    assert stack.member(1).read().shape == stack.shape[1:] and shapes == [stack.shape[1:]]


@pytest.fixture
def folder(tmp_path):
    trained(tmp_path, float_model("llama", BF16), ["q_proj", "v_proj"])
    return tmp_path


def edit_config(folder, **changes):
    edit_json(folder / "adapter" / "adapter_config.json", lambda each: each.update(changes))


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_adapters_tokenizer_replaces_the_bases(folder):
    for name in ("tokenizer.json", "merges.txt", "chat_template.jinja", "LICENSE"):
        (folder / "base" / name).write_text("base")
    report = json.loads(run(folder, "--json").stdout)
    assert report["merged"] == [f"model.layers.0.self_attn.{x}_proj.weight" for x in "qv"]
    assert files_in(folder / "out")["tokenizer.json"] == b"base"
    for name in ("tokenizer.json", "trainer_state.json"):
        (folder / "adapter" / name).write_text("adapter")
    assert "Merged the adapter into 2 tensors" in run(folder, "--overwrite").stdout
    files = files_in(folder / "out")
    assert (files.pop("tokenizer.json"), files.pop("LICENSE")) == (b"adapter", b"base")
    assert files.keys() == {"config.json", "generation_config.json", "model.safetensors"}


def test_an_adapter_beside_the_weights_is_merged_only_when_it_is_named(folder):
    run(folder)
    shutil.copytree(folder / "adapter", folder / "base", dirs_exist_ok=True)
    assert "an adapter of its own" in run(folder, output="second", status=1).stderr
    run(folder, "--adapter", folder / "base", output="second")
    first, second = files_in(folder / "out"), files_in(folder / "second")
    assert first["model.safetensors"] == second["model.safetensors"] and WEIGHTS not in second


def test_a_packed_base_is_refused_since_it_would_lose_the_adapter(folder):
    run(folder, output="packed")
    assert "Give the float model" in run(folder, base="packed", status=1).stderr


def test_the_output_never_replaces_the_adapter(folder):
    before = files_in(folder / "adapter")
    result = run(folder, "--overwrite", output="adapter", status=1)
    assert "is the adapter's own folder" in result.stderr
    assert files_in(folder / "adapter") == before


def test_an_adapter_in_place_of_the_model_names_the_remedy(folder):
    assert "quantize BASE --adapter DIR" in run(folder, base="adapter", status=1).stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "'peft_type' is 'PREFIX_TUNING'"),
        ({"init_lora_weights": "pissa_niter_4"}, "'init_lora_weights' is 'pissa_niter_4'"),
        ({"alora_invocation_tokens": [3]}, "'alora_invocation_tokens' is [3]"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "'layer_replication' is"),
        ({"use_something_newer": True}, "'use_something_newer' is True"),
        ({"megatron_config": {"a": 1}}, "'megatron_config' is"),
        ({"target_modules": ["q_proj"]}, "nothing consumed the adapter's"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "has no tensor for"),
        ({"target_modules": ["query"]}, "not found in the base model"),
        ({"modules_to_save": ["norm"]}, "norm.weight"),
        ({"r": 8}, "has shape (4, 64); the model needs (8, 64)"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(folder, changes, words):
    edit_config(folder, **changes)
    assert words in run(folder, status=1).stderr
    assert not (folder / "out").exists()


def test_an_architecture_that_transformers_lacks_is_refused(folder):
    edit_json(folder / "base" / "config.json", lambda each: each.update(model_type="unheard_of"))
    assert "transformers lacks the architecture" in run(folder, status=1).stderr


def test_a_model_is_not_untied_if_that_would_change_it(tmp_path):
    """An older T5 config scales the decoder's output only if the embeddings are tied."""
    base = float_folder(tmp_path / "base", "T5ForConditionalGeneration")
    edit_json(base / "config.json", lambda each: each.pop("scale_decoder_outputs"))
    model = transformers.T5ForConditionalGeneration.from_pretrained(base)
    adapted(model, ["lm_head"]).save_pretrained(tmp_path / "adapter")
    assert "would also change its scale_decoder_outputs" in run(tmp_path, status=1).stderr


def test_damaged_weights_are_refused(folder):
    file = folder / "adapter" / WEIGHTS
    save_file({name: each / 0 for name, each in load_file(file).items()}, file)
    assert "holds NaN or Inf" in run(folder, status=1).stderr
    file.rename(file.with_suffix(".bin"))
    assert "Pickled weights can run code" in run(folder, status=1).stderr
