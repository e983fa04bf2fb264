"""transformers' own methods and tools on a packed model: saving, `Trainer`, `pipeline`, counts."""

import copy
import pickle

import pytest
import torch
import transformers
from checkpoint_support import logits, tiny_model
from hub_support import TOKEN, files_of, save_tokenizer, serving
from safetensors.torch import load_file
from support import run_python
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import narrowgemm as ng
from narrowgemm.formats.format import NVFP4

peft = pytest.importorskip("peft")

CheckpointError = ng.checkpoint.CheckpointError


def packed(kind, *arguments, seed=None, **options):
    model = tiny_model(kind)
    if seed is not None:
        torch.manual_seed(seed)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
    ng.quantize_model(model, *arguments, **options)
    return model


def assert_same_state(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def by_config(folder):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=ng.NarrowConfig())


def in_place(folder, part=""):
    model = AutoModelForCausalLM.from_pretrained(folder)
    ng.quantize_model(model.get_submodule(part))
    return model


def reloaded(folder):
    ng.save_pretrained(in_place(folder), folder / "packed")
    return ng.from_pretrained(folder / "packed")


def by_hand(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    mlp = model.model.layers[0].mlp
    mlp.down_proj = ng.nn.Linear.from_float(mlp.down_proj)
    return model


WAYS = {
    "NarrowConfig": by_config,
    "from_pretrained": reloaded,
    "quantize_model": in_place,
    "a part": lambda folder: in_place(folder, "model.layers.1"),
    "by hand": by_hand,
    "deepcopy": lambda folder: copy.deepcopy(by_config(folder)),
    "pickle": lambda folder: pickle.loads(pickle.dumps(by_hand(folder))),
}


@pytest.fixture
def source(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "float")
    save_tokenizer(tmp_path / "float")
    return tmp_path / "float"


@pytest.mark.parametrize("way", WAYS)
def test_it_saves_what_ours_does_and_counts_its_weights(source, tmp_path, way):
    model, plain = WAYS[way](source), tiny_model("llama")
    model.save_pretrained(tmp_path / "own")
    ng.save_pretrained(model, tmp_path / "ours")
    assert files_of(tmp_path / "own") == files_of(tmp_path / "ours")
    assert torch.equal(logits(ng.from_pretrained(tmp_path / "own")), logits(model))
    assert model.num_parameters() == plain.num_parameters()


@pytest.mark.parametrize(
    ("kind", "format", "include"),
    [
        ("gpt_oss", "mxfp4", ()),
        ("gpt2", "fp8_128x128", ()),
        ("llama", "nvfp4", ["head", "embeddings"]),
    ],
)
def test_counts_are_of_weights_and_the_footprint_is_of_bytes(kind, format, include):
    model, plain = packed(kind, format, include=include), tiny_model(kind)
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == plain.num_parameters(**options)
    floats = [each for each in model.parameters() if each.is_floating_point()]
    assert model.num_parameters(True) == sum(each.numel() for each in floats)
    tensors = [*model.parameters(), *model.buffers()]
    assert model.get_memory_footprint() == sum(each.nbytes for each in tensors)
    assert model.get_memory_footprint() < plain.get_memory_footprint()


def test_it_replaces_a_model_as_transformers_does_and_keeps_the_other_files(source):
    model = in_place(source)
    others = {name: data for name, data in files_of(source).items() if name.startswith("tok")}
    assert "tokenizer.json" in others
    model.save_pretrained(str(source), max_shard_size="20kB", safe_serialization=True)
    assert others.items() < files_of(source).items()
    assert len(list(source.glob("model-*"))) > 1 and not (source / "model.safetensors").exists()
    assert torch.equal(logits(ng.from_pretrained(source)), logits(model))


def test_it_is_not_saved_under_an_adapter_that_loaders_would_apply(source):
    model = in_place(source)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(source)
    before = files_of(source)
    with pytest.raises(FileExistsError, match=r"adapter_config\.json exists"):
        model.save_pretrained(source)
    assert files_of(source) == before


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    model, other = packed("mixtral"), packed("mixtral", seed=1)
    model.save_pretrained(tmp_path / "own", state_dict=other.state_dict())
    ng.save_pretrained(other, tmp_path / "ours")
    assert files_of(tmp_path / "own") == files_of(tmp_path / "ours")
    assert_same_state(model, packed("mixtral"))
    with pytest.raises(CheckpointError, match="state_dict lacks"):
        model.save_pretrained(tmp_path / "out", state_dict={})
    with pytest.raises(ValueError, match="variant"):
        model.save_pretrained(tmp_path / "out", variant="fp4")
    model.save_pretrained(tmp_path / "out", is_main_process=False)
    assert not (tmp_path / "out").exists()


def test_a_sharded_model_saves_the_state_that_was_gathered(tmp_path):
    """As `Trainer` does under FSDP2, which also changes the model's class."""
    model = packed("llama")
    ng.save_pretrained(model, tmp_path / "ours")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        model.save_pretrained(tmp_path / "own", state_dict=state)
    finally:
        torch.distributed.destroy_process_group()
    assert files_of(tmp_path / "own") == files_of(tmp_path / "ours")


def test_an_adapter_of_its_own_is_saved_alone(source, tmp_path):
    model = by_config(source)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out" / "model.safetensors").exists()
    again = by_config(tmp_path / "out")  # transformers finds the base, and we pack that
    assert torch.equal(logits(again), logits(model))


def test_it_can_be_pushed_to_the_hub(monkeypatch, tmp_path):
    model = packed("llama")
    ng.save_pretrained(model, tmp_path / "ours")
    with serving(monkeypatch, tmp_path) as hub:
        model.push_to_hub("owner/first", token=TOKEN)
        model.save_pretrained(
            tmp_path / "own", push_to_hub=True, repo_id="owner/second", token=TOKEN
        )
        for name in ("owner/first", "owner/second"):
            assert files_of(tmp_path / "ours").items() < hub.files(name).items()
            assert not any(TOKEN.encode() in data for data in hub.files(name).values())
    assert files_of(tmp_path / "own") == files_of(tmp_path / "ours")


def test_a_pushed_adapter_holds_the_record_of_its_packed_base(source, monkeypatch, tmp_path):
    model, out = by_config(source), tmp_path / "out"
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    with serving(monkeypatch, tmp_path) as hub:
        model.save_pretrained(out, push_to_hub=True, repo_id="owner/adapter", token=TOKEN)
        for files in (hub.files("owner/adapter"), files_of(out)):
            assert b"narrowgemm_packed_layers" in files["adapter_model.safetensors"]


def test_it_holds_if_transformers_is_imported_afterwards(tmp_path):
    code = f"""
import sys, narrowgemm as ng
layer = ng.nn.Linear(64, 48, bias=False)
assert "transformers" not in sys.modules
from checkpoint_support import tiny_model
model = tiny_model("qwen3_moe")
model.lm_head = layer
model.save_pretrained({str(tmp_path)!r})
"""
    run_python(code)
    assert ng.from_pretrained(tmp_path).lm_head.format == NVFP4


class OwnModel(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.packed, self.plain = ng.nn.Linear(32, 8), torch.nn.Linear(32, 8)
        self.post_init()

    def _init_weights(self, module):
        """Its layers draw their own."""


def test_a_class_that_builds_its_own_packed_layers_saves_its_state_dict(tmp_path):
    model = OwnModel(transformers.PreTrainedConfig())
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))
    ng.quantize_model(model)
    with pytest.raises(CheckpointError, match="such as plain"):
        model.save_pretrained(tmp_path)


# Resuming.


def load_shards(model, folder):
    for shard in sorted(folder.glob("model*.safetensors"), reverse=True):
        assert not model.load_state_dict(load_file(shard), strict=False).unexpected_keys


@pytest.mark.parametrize(
    ("kind", "arguments", "options"),
    [
        ("mixtral", ["nvfp4", "nvfp4"], {"share_scales": False}),
        ("mixtral", ["mxfp6_e2m3"], {"skip": "experts"}),
        ("qwen3_moe", ["fp8_tensor"], {}),
        ("qwen3_moe", ["fp8_128x128"], {}),
        ("gpt_oss", ["mxfp4"], {}),
        ("gpt2", ["fp8_row"], {}),
        ("llama", ["nvfp4"], {"include": ["head", "embeddings"]}),
    ],
)
def test_the_saved_shards_load_into_a_model_of_other_values(tmp_path, kind, arguments, options):
    """The shards are so small that each stack of experts spans several."""
    model, other = packed(kind, *arguments, **options), packed(kind, *arguments, seed=1, **options)
    model.save_pretrained(tmp_path, max_shard_size=20_000 if "skip" in options else 6_000)
    load_shards(other, tmp_path)
    assert_same_state(other, model)


def test_calibrated_input_scales_are_restored(tmp_path):
    model, other = [packed("qwen3_moe", "nvfp4", "nvfp4", seed=seed) for seed in (1, 2)]
    layers = {name: each for name, each in model.named_modules() if hasattr(each, "input_scale")}
    scales = {
        f"{name}.input_scale_e2m1_16_e4m3": 2.0 ** -torch.randint(3, 9, each.weight.shape[:-2])
        for name, each in layers.items()
    }
    model.load_state_dict(scales, strict=False)
    model.save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same_state(other, model)


@pytest.mark.parametrize(
    ("saved", "format", "skip"),
    [
        ("mxfp4", "nvfp4", ()),
        ("fp8_row", "fp8_tensor", ()),
        ("fp8_row", "fp8_row", "o_proj"),
        ("fp8_tensor", "mxfp8", ()),
    ],
)
def test_a_folder_of_other_formats_is_refused_and_changes_nothing(tmp_path, saved, format, skip):
    packed("llama", saved, seed=1).save_pretrained(tmp_path)
    model = packed("llama", format, skip=skip)
    with pytest.raises(RuntimeError, match=r"another format|no packed layer"):
        load_shards(model, tmp_path)
    assert_same_state(model, packed("llama", format, skip=skip))


def trainer_of(model, folder, **options):
    tokens = torch.randint(3, 48, (8, 6), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    steps = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
    arguments = TrainingArguments(
        folder, learning_rate=0.01, use_cpu=True, disable_tqdm=True, **steps | options
    )
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2])


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["floats", "lora"])
def test_trainer_saves_resumes_and_returns_to_its_best(tmp_path, adapt):
    """Mixtral's routers train, and are saved under other names than the model's."""
    tiny_model("mixtral").save_pretrained(tmp_path / "float")
    whole, start, resumed, best = [adapt(by_config(tmp_path / "float")) for _ in range(4)]
    trainer_of(whole, tmp_path / "run").train()
    assert not torch.equal(logits(whole.eval()), logits(start.eval()))

    trainer_of(resumed, tmp_path / "again").train(str(tmp_path / "run" / "checkpoint-2"))
    assert_same_state(resumed, whole)

    seen = {}

    class Watcher(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            seen[state.global_step] = copy.deepcopy(model.state_dict())

    choosing = {"metric_for_best_model": "loss", "greater_is_better": True}  # so the first is best
    options = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    trainer = trainer_of(best, tmp_path / "best", **options | choosing)
    trainer.add_callback(Watcher)
    trainer.train()
    assert trainer.state.best_global_step == 2
    assert not all(map(torch.equal, seen[2].values(), seen[4].values()))
    torch.testing.assert_close(best.state_dict(), seen[2], rtol=0, atol=0)


# Pipelines.


@pytest.mark.parametrize("way", ["NarrowConfig", "from_pretrained", "quantize_model", "by name"])
def test_pipeline_finds_the_tokenizer(source, way):
    if way == "by name":
        options = {"model": str(source), "model_kwargs": {"quantization_config": ng.NarrowConfig()}}
    else:
        save_tokenizer(source / "packed")
        options = {"model": WAYS[way](source)}
    generate = transformers.pipeline("text-generation", device="cpu", **options)
    (reply,) = generate("the cat sat", max_new_tokens=3, do_sample=False, return_tensors=True)
    expected = in_place(source).generate(torch.tensor([[3, 4, 5]]), max_new_tokens=3)
    assert reply["generated_token_ids"] == expected[0].tolist()
    assert generate.model.model.layers[0].mlp.up_proj.format == NVFP4


def test_pipeline_finds_it_for_a_private_revision_and_leaves_float_models_alone(
    source, monkeypatch, tmp_path
):
    with pytest.raises(Exception, match="which tokenizer"):
        transformers.pipeline("text-generation", AutoModelForCausalLM.from_pretrained(source))
    in_place(source).save_pretrained(source)
    with serving(monkeypatch, tmp_path) as hub:
        hub.publish("owner/model", files_of(source), "v2")
        model = with_lora(ng.from_pretrained("owner/model", revision="v2", token=TOKEN))
        found = transformers.pipeline("text-generation", model, device="cpu").tokenizer
    assert found("the cat").input_ids == [3, 4]
