"""`from_pretrained` gives the model that transformers would, loses nothing and invents nothing."""

import copy
import json
import pickle
import shutil
import time

import pytest
import torch
import transformers
from checkpoint_support import (
    MODELOPT,
    assert_same_values,
    edit_json,
    modelopt_layer,
    packed_formats,
    tiny_model,
    write_checkpoint,
)
from safetensors.torch import load_file
from support import BF16, FP32, on_each_device

import narrowgemm as ng
from narrowgemm.checkpoint.shards import Stored
from narrowgemm.integrations.loadable import check_loadable
from narrowgemm.integrations.transformers.carried import carried_by

CheckpointError = ng.checkpoint.CheckpointError
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot stay packed")

_BERT = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_BART = {"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "init_std": 0.2}
_BART |= {"encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 16}
_ZAMBA = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "n_mamba_heads": 2}
_ZAMBA |= {"num_key_value_heads": 2, "num_hidden_layers": 3, "use_mamba_kernels": False}
_NEO = {"hidden_size": 32, "num_layers": 1, "num_heads": 2, "max_position_embeddings": 16}
_OTHERS = {
    "AlbertModel": _BERT | {"embedding_size": 16},
    "GPTNeoForCausalLM": _NEO | {"attention_types": [[["global"], 1]]},
    "BertForMaskedLM": _BERT | {"num_hidden_layers": 1, "initializer_range": 0.2},
    "BartForConditionalGeneration": _BART,
    "T5ForConditionalGeneration": {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1},
    "ZambaForCausalLM": _ZAMBA | {"layers_block_type": ["hybrid", "mamba", "hybrid"]},
}


def build(kind, **changes):
    if kind not in _OTHERS:
        return tiny_model(kind, **changes)
    torch.manual_seed(0)
    model_class = getattr(transformers, kind)
    return model_class(model_class.config_class(vocab_size=48, **_OTHERS[kind] | changes)).eval()


def saved(model, folder):
    """The tensors and the config, as transformers writes them."""
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def pack(model, work, endings=("_proj.weight",), change=lambda tensors: None, **declared):
    """A ModelOpt checkpoint, and transformers' own load of the same values in floats."""
    floats, config = saved(model, work / "float")
    change(floats)
    stored = {}
    for number, (name, tensor) in enumerate(list(floats.items())):
        if name.endswith(endings):
            layer, weight = name.removesuffix(".weight"), ng.quantize(tensor, "nvfp4")
            stored |= modelopt_layer(layer, weight)
            stored[f"{layer}.input_scale"] = torch.tensor(1.0 + number) / 1024
            floats[name] = weight.dequantize()
        else:
            stored[name] = tensor
    write_checkpoint(work / "float", floats, None, **config)
    twin = type(model).from_pretrained(work / "float", dtype=FP32)
    return write_checkpoint(work / "packed", stored, MODELOPT | declared, **config), twin


def logits(model):
    tokens = torch.arange(3, 15, device=model.device).view(2, 6)
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False, **extra).logits.float().cpu()


def assert_same_model(actual, expected):
    torch.testing.assert_close(logits(actual), logits(expected), rtol=2e-4, atol=2e-4)


def assert_refused(folder, words):
    for load in (ng.from_pretrained, check_loadable):
        with pytest.raises(CheckpointError, match=words):
            load(folder)


TABLES = {
    "llama": ("model.embed_tokens.weight", "lm_head.weight"),
    "gpt2": ("transformer.wte.weight", "lm_head.weight"),
    "BertForMaskedLM": ("bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
    "BartForConditionalGeneration": ("model.shared.weight", "lm_head.weight"),
    "T5ForConditionalGeneration": ("shared.weight", "lm_head.weight"),
}


@on_each_device
@pytest.mark.parametrize("stored", ["head", "table", "both", "both packed"])
@pytest.mark.parametrize("kind", TABLES)
def test_a_tied_table_has_the_stored_values(tmp_path, kind, stored, device):
    table, head = TABLES[kind]

    def store(tensors):
        if stored != "table":
            tensors[head] = tensors.pop(table) if stored == "head" else tensors[table].flip(0)

    endings = {"table": (table,), "both packed": (head, table)}.get(stored, (head,))
    folder, twin = pack(build(kind), tmp_path, endings, store)
    check_loadable(folder)
    model = ng.from_pretrained(folder, FP32, device)
    assert_same_model(model, twin)
    output, is_tied = model.get_output_embeddings(), not stored.startswith("both")
    codes = getattr(model.get_input_embeddings(), "weight_e2m1", None)
    assert (codes is None) == (stored == "both") and (output.weight_e2m1 is codes) == is_tied
    if kind == "BertForMaskedLM":
        assert output.bias is model.cls.predictions.bias
    model.tie_weights()
    assert_same_model(model, twin)
    if codes is not None:
        ng.dequantize_model(model)
    model.resize_token_embeddings(64, mean_resizing=False)
    torch.testing.assert_close(logits(model)[..., :48], logits(twin), rtol=2e-4, atol=2e-4)


def test_a_shared_table_stored_under_the_encoders_name_beside_a_packed_head(tmp_path):
    def store(tensors):
        table = tensors.pop("model.shared.weight")
        tensors |= {"model.encoder.embed_tokens.weight": table, "lm_head.weight": table.flip(0)}

    source = build("BartForConditionalGeneration")
    model = ng.from_pretrained(pack(source, tmp_path, ("lm_head.weight",), store)[0], FP32)
    for part in (model.model.encoder, model.model.decoder):
        assert part.embed_tokens.weight is model.model.shared.weight
    assert torch.equal(model.model.shared.weight, source.model.shared.weight)


def test_an_untied_head_does_not_stand_in_for_a_missing_table(tmp_path):
    model = build("llama", tie_word_embeddings=False)
    folder, _ = pack(model, tmp_path, ("lm_head.weight",), lambda t: t.pop(TABLES["llama"][0]))
    assert_refused(folder, "no tensor for .*embed_tokens")


def test_tied_layers_that_are_stored_once_all_stay_packed(tmp_path):
    endings = ("q_proj.weight", "down_proj.weight")
    folder, twin = pack(build("ZambaForCausalLM"), tmp_path, endings)
    assert sum(name.endswith(endings) for name in ng.checkpoint.load(folder)) == 2
    model = ng.from_pretrained(folder, FP32)
    assert len(packed_formats(model)) == 4
    model.tie_weights()
    assert_same_model(model, twin)


def adding(*names, shape=(32, 32)):
    return lambda tensors: tensors.update({name: torch.randn(shape) for name in names})


@pytest.mark.parametrize(
    ("kind", "name", "shape"),
    [
        ("BertForMaskedLM", "bert.pooler.dense.weight", (32, 32)),
        ("BertForMaskedLM", "cls.seq_relationship.bias", (2,)),
        ("BertForMaskedLM", "bert.embeddings.position_ids", (1, 8)),
        ("gpt2", "h.0.attn.bias", (1, 1, 4, 4)),
        ("gpt2", "transformer.h.0.attn.masked_bias", ()),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", (16,)),
        ("llama", "mtp.layers.0.mlp.up_proj.weight", (32, 32)),
        ("llama", "v_head.summary.weight", (1, 64)),
        ("llama", "model.layers.2.eh_proj.weight", (32, 32)),
    ],
)
def test_a_part_that_the_model_does_not_use_is_carried(tmp_path, kind, name, shape):
    model = build(kind, num_nextn_predict_layers=1)
    endings = ("dense.weight", "up_proj.weight", "eh_proj.weight")
    folder, twin = pack(model, tmp_path, endings, adding(name, shape=shape))
    check_loadable(folder)
    model = ng.from_pretrained(folder, FP32)
    assert_same_model(model, twin)
    assert_same_values(carried_by(model).unused, {name: ng.checkpoint.load(folder)[name]})


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.2.input_layernorm.weight",
        "layers.2.input_layernorm.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.bias",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "model.embedding_norm.weight",
        "lm_head.bias",
        "lm_head.dense.weight",
    ],
)
def test_a_leftover_that_means_another_model_is_refused(tmp_path, name):
    folder, _ = pack(build("llama"), tmp_path, change=adding(name))
    assert_refused(folder, f"nothing consumed '{name}'")


def test_float_experts_must_be_numbered_and_shaped_as_the_models(tmp_path):
    tensors, config = saved(build("qwen3_moe"), tmp_path)
    renumbered = {name.replace("experts.2", "experts.3"): each for name, each in tensors.items()}
    assert_refused(write_checkpoint(tmp_path, renumbered, None, **config), "expert 2 is not")
    tensors["model.layers.0.mlp.experts.1.up_proj.weight"] = torch.ones(16, 64)
    assert_refused(write_checkpoint(tmp_path, tensors, None, **config), "cannot load")


def test_what_is_carried_outlives_its_source_and_every_copy(tmp_path):
    peft = pytest.importorskip("peft")
    draft, cache = "mtp.layers.0.up_proj", "model.layers.0.self_attn.k_proj.k_scale"

    def store(tensors):
        tensors |= {f"{draft}.weight": torch.randn(8, 32), cache: torch.tensor(0.5)}

    folder, _ = pack(build("qwen3_moe"), tmp_path, change=store, kv_cache_quant_algo="FP8")
    stored, model = load_file(folder / "model.safetensors"), ng.from_pretrained(folder)
    weight = ng.checkpoint.load(folder)[f"{draft}.weight"]
    shutil.rmtree(folder)
    assert not any("mtp" in name or "k_scale" in name for name in model.state_dict())
    copies = [copy.deepcopy(model).to("meta", BF16), pickle.loads(pickle.dumps(model))]
    for each in (*copies, peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))):
        carried = carried_by(each)
        assert_same_values(carried.unused, {f"{draft}.weight": weight})
        assert_same_values(carried.cache_scales, {cache: stored[cache]})
        assert (carried.source, carried.cache_scheme) == (folder, {"kv_cache_quant_algo": "FP8"})
        assert_same_values(
            {
                name.replace(".weight", ".input_scale"): i.scale
                for name, i in carried.inputs.items()
            },
            {name: scale for name, scale in stored.items() if name.endswith("input_scale")},
        )
        assert {str(inputs.format) for inputs in carried.inputs.values()} == {"nvfp4"}


@pytest.mark.parametrize("has_file", [False, True])
def test_generation_settings_are_those_that_transformers_takes(tmp_path, has_file):
    saved(build("llama"), tmp_path)
    settings = {"max_length": 9, "repetition_penalty": 1.3, "do_sample": True, "top_k": 3}
    edit_json(tmp_path / "config.json", lambda config: config.update(settings))
    if not has_file:
        (tmp_path / "generation_config.json").unlink()
    ours = ng.from_pretrained(tmp_path).generation_config
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert ours.to_dict() == theirs.to_dict() and (ours.top_k == 3) != has_file


def test_labels_come_back_in_order(tmp_path):
    tensors, config = saved(build("BertForMaskedLM", num_labels=12), tmp_path / "first")
    ng.checkpoint.save(tensors, tmp_path / "second", config=config)
    written = json.loads((tmp_path / "second" / "config.json").read_text())
    assert list(written["id2label"]) == [str(number) for number in range(12)]
    (tmp_path / "second" / "config.json").write_text(json.dumps(written, sort_keys=True))
    assert list(ng.from_pretrained(tmp_path / "second").config.id2label) == list(range(12))


@pytest.mark.parametrize(
    ("kind", "key", "size"),
    [
        ("BartForConditionalGeneration", "decoder_layers", 10**9),
        ("BartForConditionalGeneration", "encoder_layers", 10**5),
        ("BartForConditionalGeneration", "max_position_embeddings", 10**9),
        ("T5ForConditionalGeneration", "num_decoder_layers", 10**30),
        ("BertForMaskedLM", "num_labels", 10**9),
        ("llama", "vocab_size", 10**9),
        ("llama", "head_dim", 10**9),
        ("qwen3", "num_hidden_layers", 10**9),
        ("qwen3_moe", "num_local_experts", 10**9),
        ("gptj", "n_positions", 10**9),
        ("GPTNeoForCausalLM", "attention_types", [[["global"], 10**9]]),
        ("AlbertModel", "num_hidden_layers", 10**9),
    ],
)
def test_an_absurd_size_is_refused_quickly(tmp_path, kind, key, size):
    _, config = saved(build(kind, **{"rotary_dim": 8} if kind == "gptj" else {}), tmp_path)
    config.pop("layer_types", None)
    (tmp_path / "config.json").write_text(json.dumps(config | {key: size}))
    start = time.thread_time()
    assert_refused(tmp_path, "absurd size|the config's model needs")
    assert time.thread_time() - start < 20


def test_a_large_number_that_counts_nothing_is_no_fault(tmp_path):
    model = build("llama", max_position_embeddings=10**9, rope_theta=10**9, seed=2**63)
    saved(model, tmp_path)
    assert_same_model(ng.from_pretrained(tmp_path), model)


def lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@on_each_device
def test_an_adapter_beside_the_weights_is_applied(tmp_path, device):
    folder, twin = pack(build("llama"), tmp_path)
    plain, adapted = logits(twin), lora(twin)
    adapted.save_pretrained(folder)
    check_loadable(folder)
    assert not torch.allclose(logits(adapted), plain, atol=0.01)
    assert_same_model(ng.from_pretrained(folder, FP32, device), adapted)
    edit_json(folder / "adapter_config.json", lambda each: each.update(target_modules=["k_proj"]))
    assert_refused(folder, "nothing consumed the adapter's")
    (folder / "adapter_model.safetensors").unlink()
    assert_refused(folder, "has no adapter_model.safetensors")


def test_an_adapter_beside_packed_experts_is_applied_to_them(tmp_path):
    folder, twin = pack(build("qwen3_moe"), tmp_path)
    targets = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
    adapted = lora(twin, **targets)
    adapted.save_pretrained(folder)
    check_loadable(folder)
    assert_same_model(ng.from_pretrained(folder, FP32), adapted)


def test_a_loaded_model_compiles_to_one_graph(tmp_path):
    folder, twin = pack(build("llama"), tmp_path)
    model = ng.from_pretrained(folder, FP32)
    assert_same_model(torch.compile(model, backend="eager", fullgraph=True), twin)


@pytest.mark.parametrize("name", ["bfloat16", "torch.float16", "float", "auto"])
def test_a_dtype_may_be_named(tmp_path, name):
    saved(build("llama"), tmp_path)
    expected = {"bfloat16": BF16, "torch.float16": torch.float16}.get(name, FP32)
    assert ng.from_pretrained(tmp_path, name).dtype == expected
    with pytest.raises(TypeError, match="dtype zeros"):
        ng.from_pretrained(tmp_path, "zeros")


def test_checking_a_folder_reads_only_its_scales(tmp_path, monkeypatch):
    folder, _ = pack(build("qwen3_moe"), tmp_path, ("q_proj.weight",))
    read, names = Stored.read, []
    monkeypatch.setattr(Stored, "read", lambda self: names.append(self.name) or read(self))
    with torch.profiler.profile(profile_memory=True) as profile:
        check_loadable(folder)
    assert names and all("scale" in name for name in names)
    stacks = [event for event in profile.events() if event.name in ("aten::stack", "aten::cat")]
    assert max(event.cpu_memory_usage for event in stacks) < 3 * 32 * 64 * 4
    edit_json(folder / "config.json", lambda config: config.update(architectures=["ItsOwnCode"]))
    check_loadable(folder)  # which `checkpoint.load` opens
