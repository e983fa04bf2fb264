"""Whole tiny models, laid out by hand as other exporters write them.

Every matrix has a size of its own, so a global scale that reaches the wrong one shows.
"""

import json
import re
from pathlib import Path

import torch
from checkpoint_support import (
    COMPRESSED_NVFP4,
    MODELOPT,
    modelopt_layer,
    tiny_model,
    write_checkpoint,
)
from safetensors.torch import load_file, save_file
from support import E4M3

import narrowgemm as ng

_PROJECTION = re.compile(r"(.+(?:_proj|_proj_with_mqa|\.w[123]))\.weight")
_TILES = {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"}
_INPUT = torch.tensor(0.03)


def varied_model(architecture, seed=0, **changes):
    model = tiny_model(architecture, **changes)
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "embed" not in name:
            parameter.data.normal_(std=0.1).mul_(0.5 + torch.rand(*parameter.shape[:-2], 1, 1))
        if "gate_up_proj" in name and parameter.ndim == 3:
            parameter.data[:, : parameter.shape[1] // 2] *= 1.5
    return model


def saved(model, folder, format, **options):
    """By narrowgemm itself, with a global scale for each of q, k and v."""
    ng.quantize_model(model, format, share_scales=False, **options)
    ng.save_pretrained(model, folder, share_scales=False, loader="narrowgemm")
    return folder


def _nvfp4(layer, weight):
    return modelopt_layer(layer, ng.quantize(weight, "nvfp4"))


def _calibrated_nvfp4(layer, weight):
    return _nvfp4(layer, weight) | {f"{layer}.input_scale": _INPUT / 6}


def _compressed_nvfp4(layer, weight):
    packed = ng.quantize(weight, "nvfp4")
    return {
        f"{layer}.weight_packed": packed.data,
        f"{layer}.weight_scale": packed.scale.view(E4M3),
        f"{layer}.weight_global_scale": 1 / packed.global_scale.reshape(1),
    }


def _fp8(format, suffix="weight_scale", stored=lambda scale: scale, calibrated=False):
    def lay_out(layer, weight):
        packed = ng.quantize(weight, format)
        parts = {"weight": packed.data.view(E4M3), suffix: stored(packed.scale)}
        parts |= {"input_scale": _INPUT} if calibrated else {}
        return {f"{layer}.{name}": part for name, part in parts.items()}

    return lay_out


_BY_TENSOR = _fp8("fp8_tensor", stored=torch.squeeze, calibrated=True)
_IN_TILES = ng.Format("e4m3", (32, 32), "fp32")
# Each exporter's config, and how it lays out one layer.
EXPORTERS = {
    "compressed_nvfp4": (COMPRESSED_NVFP4, _compressed_nvfp4),
    "modelopt_nvfp4": (MODELOPT, _calibrated_nvfp4),
    "modelopt_w4a16": (MODELOPT | {"quant_algo": "W4A16_NVFP4"}, _nvfp4),
    "modelopt_fp8": ({"quant_method": "modelopt", "quant_algo": "FP8"}, _BY_TENSOR),
    "modelopt_fp8_rows": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        _fp8("fp8_row", stored=torch.flatten),
    ),
    "fp8_tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, _BY_TENSOR),
    "fp8_tiles": (_TILES, _fp8(_IN_TILES, "weight_scale_inv")),
    "fp8_tiles_e8m0": (
        _TILES,
        _fp8(_IN_TILES, "weight_scale_inv", lambda scale: scale.to(torch.float8_e8m0fnu)),
    ),
    "fp8_tall_tiles": (
        _TILES | {"weight_block_size": [128, 32]},
        _fp8(ng.Format("e4m3", (128, 32), "fp32"), "weight_scale_inv"),
    ),
}


def float_parts(model, folder):
    """The tensors and the config that transformers saves."""
    model.save_pretrained(folder)
    config = json.loads((Path(folder) / "config.json").read_text())
    return load_file(Path(folder) / "model.safetensors"), config


def exported(model, folder, exporter, also=(), **declared):
    """`also` names layers to pack beside the projections. `declared` joins the config."""
    quantization, lay_out = EXPORTERS[exporter]
    floats, config = float_parts(model, folder)
    tensors = {}
    for name, tensor in floats.items():
        layer = name.removesuffix(".weight")
        is_packed = _PROJECTION.fullmatch(name) or layer in also
        tensors |= lay_out(layer, tensor) if is_packed else {name: tensor}
    return write_checkpoint(folder, tensors, quantization | declared, **config)


def exported_gpt_oss(model, folder):
    tensors, config = float_parts(model, folder)
    for name in [each for each in tensors if each.endswith(("gate_up_proj", "down_proj"))]:
        packed = ng.quantize(tensors.pop(name).mT, "mxfp4")
        tensors[f"{name}_blocks"] = packed.data.unflatten(-1, (-1, 16)).contiguous()
        tensors[f"{name}_scales"] = packed.scale.contiguous()
    return write_checkpoint(folder, tensors, {"quant_method": "mxfp4"}, **config)


def edit_tensors(folder, change):
    file = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)
    return folder
