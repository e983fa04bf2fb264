"""`from_pretrained` over several devices and the disk."""

import copy
import gc

import pytest
import torch
from checkpoint_support import tiny_model
from device_map_support import AS_GPU, OUTER, held_bytes
from hub_support import files_of
from transformers import AutoModelForSequenceClassification

import narrowgemm as ng

pytest.importorskip("accelerate")

TOKENS = torch.arange(3, 15).view(2, 6)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Llama has tied embeddings and biases, and gpt-oss has experts with biases."""
    found = {}
    for kind, format in (("llama", "nvfp4"), ("gpt_oss", "mxfp4"), ("mixtral", "nvfp4")):
        model = tiny_model(kind, num_hidden_layers=3)
        ng.quantize_model(model, format)
        ng.save_pretrained(model, found.setdefault(kind, tmp_path_factory.mktemp(kind)))
    return found


def spread(outer, *layers):
    return dict.fromkeys(OUTER, outer) | {f"model.layers.{i}": to for i, to in enumerate(layers)}


@torch.no_grad()
def logits(model, device="cpu"):
    return model(TOKENS.to(device)).logits.cpu()


@pytest.mark.parametrize(
    ("kind", "device_map"),
    [
        ("llama", spread("cpu", "cpu", "disk", "disk")),
        ("llama", spread("cpu", "cpu", "cpu", "cpu") | {"lm_head": "disk"}),
        ("llama", {"": "disk"}),
        ("llama", spread(AS_GPU, AS_GPU, "cpu", "cpu")),
        ("gpt_oss", spread(AS_GPU, "cpu", AS_GPU, "cpu")),
        ("gpt_oss", spread("disk", "disk", "cpu", "disk")),
        ("mixtral", spread("cpu", "disk", "cpu", "disk")),
    ],
)
def test_an_offloaded_model_runs_and_saves_as_a_whole_one(folders, tmp_path, kind, device_map):
    whole = ng.from_pretrained(folders[kind])
    model = ng.from_pretrained(
        folders[kind], device_map=device_map, offload_folder=tmp_path / "off"
    )
    assert model.hf_device_map == device_map
    for _ in range(2):
        assert torch.equal(logits(model), logits(whole))
        for name, place in device_map.items():
            is_offloaded = place == "disk" or (place == "cpu" and AS_GPU in device_map.values())
            assert held_bytes(model.get_submodule(name), "cpu" if is_offloaded else "meta") == 0
    assert list(model.state_dict()) == list(whole.state_dict())
    ng.save_pretrained(model, tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(folders[kind])
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **options), whole.generate(TOKENS, **options))


def test_auto_counts_layers_at_their_packed_size(folders, tmp_path):
    whole = ng.from_pretrained(folders["mixtral"])
    size, layer = whole.get_memory_footprint(), held_bytes(whole.model.layers[0], "cpu")
    assert size + layer < tiny_model("mixtral", num_hidden_layers=3).get_memory_footprint() / 3

    roomy = ng.from_pretrained(
        folders["mixtral"], device_map="auto", max_memory={"cpu": size + layer}
    )
    assert held_bytes(roomy, "meta") == 0

    limit = {"cpu": size - layer // 2}
    with pytest.raises(ValueError, match="offload_folder is None"):
        ng.from_pretrained(folders["mixtral"], device_map="auto", max_memory=limit)
    tight = ng.from_pretrained(
        folders["mixtral"], device_map="auto", max_memory=limit, offload_folder=tmp_path
    )
    assert layer < held_bytes(tight, "cpu") <= limit["cpu"] - layer  # one more comes in to run
    assert torch.equal(logits(tight), logits(whole))


def test_models_may_share_an_offload_folder_and_leave_nothing_in_it(folders, tmp_path):
    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path}
    (tmp_path / "index.json").write_text("another program's")
    first = copy.deepcopy(ng.from_pretrained(folders["llama"], **options))
    second = ng.from_pretrained(folders["mixtral"], **options)
    gc.collect()
    assert torch.equal(logits(first), logits(ng.from_pretrained(folders["llama"])))
    del first, second
    gc.collect()
    assert files_of(tmp_path) == {"index.json": b"another program's"}


def test_an_adapter_beside_the_weights_applies_to_offloaded_layers(folders, tmp_path):
    peft, base = pytest.importorskip("peft"), ng.from_pretrained(folders["llama"])
    ng.save_pretrained(base, tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(tmp_path)
    device_map = spread("cpu", "cpu", "disk", "disk")
    model = ng.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "off")
    assert torch.equal(logits(model), logits(adapted)) and model.hf_device_map == device_map


@pytest.mark.filterwarnings("ignore:.*newly initialised")
def test_a_new_head_cannot_go_to_disk(folders, tmp_path):
    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path}
    with pytest.raises(ValueError, match=r"score\.weight on disk, and it is new"):
        ng.from_pretrained(
            folders["llama"], model_class=AutoModelForSequenceClassification, **options
        )


def test_options_that_conflict_are_refused(folders):
    with pytest.raises(ValueError, match="give one"):
        ng.from_pretrained(folders["llama"], device="cpu", device_map="auto")
    with pytest.raises(ValueError, match="needs a device_map"):
        ng.from_pretrained(folders["llama"], max_memory={"cpu": "1GB"})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_layers_in_the_cpus_memory_or_on_disk_run_on_the_gpu(folders, tmp_path, kind):
    whole, device_map = (
        ng.from_pretrained(folders[kind], device="cuda"),
        spread(0, 0, "cpu", "disk"),
    )
    model = ng.from_pretrained(
        folders[kind], device_map=device_map, offload_folder=tmp_path / "off"
    )
    for _ in range(2):
        assert torch.equal(logits(model, "cuda"), logits(whole, "cuda"))
        on_gpu = [held_bytes(layer, "cuda") for layer in model.model.layers]
        assert on_gpu == [held_bytes(whole.model.layers[0], "cuda"), 0, 0]
    ng.save_pretrained(model, tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(folders[kind])


@pytest.mark.gpu
def test_auto_fills_the_gpu_by_packed_size_and_then_the_cpu(folders):
    whole = ng.from_pretrained(folders["mixtral"], device_map="cuda")
    size, layer = whole.get_memory_footprint(), held_bytes(whole.model.layers[0], "cuda")
    assert held_bytes(whole, "cpu") == 0
    limit = {0: size - layer // 2, "cpu": 10 * size}
    model = ng.from_pretrained(folders["mixtral"], device_map="auto", max_memory=limit)
    assert set(model.hf_device_map.values()) == {0, "cpu"}
    assert layer < held_bytes(model, "cuda") <= limit[0]
    assert torch.equal(logits(model, "cuda"), logits(whole, "cuda"))


@pytest.mark.parametrize("table", ["cpu", "disk"])
def test_an_offloaded_head_that_shares_a_packed_table_is_counted_once(tmp_path, table):
    model = tiny_model("llama", num_hidden_layers=1)
    expected = [model.num_parameters(exclude_embeddings=each) for each in (False, True)]
    ng.quantize_model(model, include="head")
    ng.save_pretrained(model, tmp_path / "model")
    device_map = spread("cpu", "cpu") | {"lm_head": "disk", "model.embed_tokens": table}
    model = ng.from_pretrained(tmp_path / "model", device_map=device_map, offload_folder=tmp_path)
    assert [model.num_parameters(exclude_embeddings=each) for each in (False, True)] == expected
