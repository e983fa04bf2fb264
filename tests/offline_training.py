"""Compiles the backward pass's own Triton kernels for a GPU that is not here."""

import re
import sys

import torch
from offline_triton import compile_instead_of_launching

import narrowgemm as ng
from narrowgemm.formats.format import as_format
from narrowgemm.passes import activations, forms, route, transposing


def main(arch):
    """Prints each kernel's name, and whether it loads vectors and rounds by PTX of ours."""
    compiled, x = compile_instead_of_launching(arch), torch.ones(256, 1024, dtype=torch.bfloat16)
    padding = transposing.pad_groups(ng.Groups.from_sizes(torch.tensor([9, 200])), len(x), 64)
    places = torch.zeros(256, 1, dtype=torch.int32)
    transposing.quantize_transposed(x, as_format("fp8_1x128"), fused=True)
    transposing.quantize_transposed(x, as_format("fp8_tensor"), amax=torch.ones(1), fused=True)
    transposing.quantize_transposed_groups(
        x, as_format("nvfp4"), padding, rotates=True, seed=torch.tensor([1, 2]), fused=True
    )
    for format in ("mxfp8", "fp8_tensor"):
        options = {"measures": True, "delayed": torch.ones(1)} if format == "fp8_tensor" else {}
        both = forms.Straight(), forms.Transposed(64)
        forms.quantize_forms(x, as_format(format), *both, **options, fused=True)
    route.combine_gradients(x, x, places, places.float(), True)
    route.sum_into_rows(x, places[:, 0], 4, True)
    activations.activation_gradient(x.float(), x[:, :512], ng.Gated(), x.dtype, True)
    for kernel in compiled:
        code = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
        found = [
            re.search(each, code)
            for each in (r"ld\.global\.v[24]|_dwordx[24]", r"cvt\.rn\S+e4m3x2|fma\.rp")
        ]
        print(kernel.name, *map(bool, found), sep=",")


if __name__ == "__main__":
    main(*sys.argv[1:])
