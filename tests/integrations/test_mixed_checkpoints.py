"""Mixes of formats, packed heads, tables and towers, from the command and from `quantize_model`."""

import json

import pytest
import torch
import transformers
from checkpoint_support import packed_formats, write_checkpoint
from family_support import error_of, float_folder, opens, quantized
from plain_transformers import outputs, plain_loader
from typer.testing import CliRunner

import narrowgemm as ng
from narrowgemm.cli.app import app

LLAMA, GEMMA, QWEN = "LlamaForCausalLM", "Gemma3ForCausalLM", "Qwen3MoeForCausalLM"
LLAVA, BOTH = "LlavaForConditionalGeneration", ["head", "embeddings"]
SERVERS = ["vllm", "sglang"]


@pytest.fixture(scope="module")
def plain():
    pytest.importorskip("compressed_tensors")
    with plain_loader() as run:
        yield run


def flags(weights=None, include=(), skip=(), activations=None):
    words = [("-f", f"{name}={format}") for name, format in (weights or {}).items()]
    words += [("--include", each) for each in include] + [("--skip", each) for each in skip]
    return [word for pair in words for word in pair] + ["--activations", activations] * bool(
        activations
    )


def held_bytes(model):
    return sum(tensor.nbytes for tensor in model.parameters())


@pytest.mark.parametrize(
    ("family", "options", "loaders"),
    [
        (LLAMA, {"weights": {"down_proj": "fp8"}}, ["transformers", *SERVERS]),
        (LLAMA, {"weights": {"*": "fp8", "mlp": "mxfp4"}}, ["transformers", *SERVERS]),
        (LLAMA, {"weights": {"v_proj": "fp8"}}, ["transformers"]),
        (LLAMA, {"weights": {"lm_head": "fp8"}}, []),
        (LLAMA, {"weights": {"lm_head": "fp8", "embed_tokens": "nvfp4"}}, []),
        (GEMMA, {"include": BOTH}, []),
        (QWEN, {"weights": {"lm_head": "fp8", "experts": "mxfp4"}}, ["transformers", "vllm"]),
        (QWEN, {"weights": {"embed_tokens": "fp8_128x128", "experts": "mxfp4"}}, []),
        (QWEN, {"weights": {"*": "mxfp4", "down_proj": "mxfp8"}}, []),
        (QWEN, {"weights": {"*": "fp8"}, "skip": ["down_proj"]}, ["transformers", *SERVERS]),
        ("MixtralForCausalLM", {"weights": {"self_attn": "fp8"}}, ["vllm"]),
        ("GPT2LMHeadModel", {"include": BOTH, "weights": {"wpe": "fp8"}}, []),
        ("GPTNeoXForCausalLM", {"include": ["head"]}, ["transformers"]),
        ("BertForMaskedLM", {"include": BOTH}, []),
        ("BartForConditionalGeneration", {"include": ["embeddings"]}, []),
        ("T5ForConditionalGeneration", {"weights": {"lm_head": "fp8", "shared": "mxfp4"}}, []),
        ("Zamba2ForCausalLM", {"weights": {"layers.1": "fp8"}}, None),
        (LLAVA, {}, ["transformers", *SERVERS]),
        (LLAVA, {"weights": {"*": "fp8"}, "include": ["towers"]}, None),
    ],
    ids=str,
)
def test_both_write_the_same_bytes_and_each_loader_is_right(
    plain, tmp_path, family, options, loaders
):
    source = float_folder(tmp_path / "float", family)
    report = quantized(source, tmp_path / "command", *flags(**options))
    model = getattr(transformers, family).from_pretrained(source)
    ng.quantize_model(model, **options)
    ng.save_pretrained(model, tmp_path / "api")
    loaded = ng.from_pretrained(tmp_path / "command")
    ng.save_pretrained(loaded, tmp_path / "again")
    folders = [tmp_path / how for how in ("command", "api", "again")]
    assert len({(each / "model.safetensors").read_bytes() for each in folders}) == 1
    configs = [json.loads((each / "config.json").read_text()) for each in folders[:2]]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]
    assert packed_formats(loaded) == packed_formats(model)
    assert held_bytes(loaded) == held_bytes(model)
    assert torch.equal(outputs(loaded), outputs(model))
    assert opens(plain, folders[0], family) == ("transformers" in report["opens_in"])
    assert loaders is None or report["opens_in"] == ["narrowgemm", *loaders]


def test_a_scaled_table_is_stored_once_and_stays_packed(tmp_path):
    source = float_folder(tmp_path / "float", GEMMA)
    quantized(source, tmp_path / "out", "-f", "embed_tokens=fp8")
    stored, model = ng.checkpoint.load(tmp_path / "out"), ng.from_pretrained(tmp_path / "out")
    table, ids = model.get_input_embeddings(), torch.tensor([5, 47])
    assert "lm_head.weight" not in stored and model.lm_head.weight_e4m3 is table.weight_e4m3
    rows = stored["model.embed_tokens.weight"].dequantize(torch.bfloat16)[ids]
    assert torch.equal(table(ids), rows * 64**0.5)


def test_narrow_config_packs_a_scaled_table_as_it_loads(tmp_path):
    pytest.importorskip("accelerate")
    source, options = float_folder(tmp_path / "float", GEMMA), {"weights": {"lm_head": "fp8"}}
    quantized(source, tmp_path / "out", *flags(**options))
    config = ng.NarrowConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    assert model.lm_head.weight_e4m3 is model.get_input_embeddings().weight_e4m3
    assert error_of(outputs(model), tmp_path / "out") == 0


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_packed_table_follows_a_device_map(tmp_path, place):
    pytest.importorskip("accelerate")
    quantized(float_folder(tmp_path / "float", GEMMA), tmp_path / "out", "--include", "head")
    places = {"model": "disk", "lm_head": place}
    model = ng.from_pretrained(tmp_path / "out", device_map=places, offload_folder=tmp_path / "o")
    assert error_of(outputs(model), tmp_path / "out") == 0


def test_names_alone_tell_towers_heads_and_tables(tmp_path):
    layers = ["llm.embed_tokens", "llm.wpe", "lm_head", "llm.0.fc", "vit.0.fc", "mlp1.0"]
    tensors = {f"{name}.weight": torch.randn(8, 32) for name in layers}

    def formats(tensors, *options):
        folder = tmp_path / f"{len(tensors)} {options}"
        source = write_checkpoint(folder / "in", tensors, None, model_type="unheard_of")
        report = quantized(source, folder / "out", *options)
        return {each["name"][:-7]: each["format"] for each in report["quantized"]}

    assert formats(tensors, "-f", "fc=fp8") == {"llm.0.fc": "fp8_row"}
    assert formats(tensors, "-f", "lm_head=fp8").keys() == {"llm.0.fc", "lm_head"}
    asked = formats(tensors, "--include", "towers", "--include", "embeddings")
    assert asked.keys() == {*layers} - {"lm_head", "llm.wpe"}
    assert formats({"vit.0.fc.weight": torch.randn(8, 32)}) == {"vit.0.fc": "nvfp4"}


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["-f", "w2=fp8", "-f", "mxfp4", "-f", "q_proj=fp8"], 0, "to mxfp4, 3 to fp8_row; median"),
        (["-f", "q_prj=fp8"], 2, "a name in --format is 'q_prj'"),
        (["-f", "=fp8"], 2, "is empty"),
        (["-f", "q_proj="], 2, "--format is ''"),
        (["-f", "q_proj=mxfp8_e5m2"], 2, "no layout for mxfp8_e5m2"),
        (["-f", "w1=fp8"], 2, "experts run together"),
        (["-f", "v_proj=fp8", "--for", "vllm"], 1, "not quantised alike"),
        (["--include", "tower"], 2, "Did you mean 'towers'"),
    ],
)
def test_the_command_takes_a_checkpoints_own_names(tmp_path, options, status, words):
    source = float_folder(tmp_path / "float", "MixtralForCausalLM")
    arguments = ["quantize", str(source), "-o", str(tmp_path / "out"), *options]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status and words in result.output
    assert (tmp_path / "out").exists() == (status == 0)
