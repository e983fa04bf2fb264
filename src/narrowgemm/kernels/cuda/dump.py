"""Writes a CUDA kernel's config, PTX and SASS to the folder that NARROWGEMM_DUMP names."""

from narrowgemm.kernels import dump
from narrowgemm.kernels.cuda.compiler import Variant, image_of


def dump_variant(variant: Variant) -> None:
    if dump.folder() is None:
        return
    ptx = image_of(variant._replace(arch=variant.arch.replace("sm_", "compute_")))
    files = {**dict(variant.generated), "kernel.ptx": ptx.rstrip(b"\0").decode()}
    image = image_of(variant)
    # For a GPU that NVRTC does not know, the image is that PTX, and the driver makes the SASS.
    cubin = image if image.startswith(b"\x7fELF") else None
    dump.write(f"cuda.{variant.kernel}", repr(variant), files, cubin)
