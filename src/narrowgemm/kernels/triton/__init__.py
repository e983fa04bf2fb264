"""The portable kernels, for any NVIDIA or AMD GPU. Importing a module here imports Triton."""

import os
import tempfile

import triton

from narrowgemm.kernels.cache import process_folder
from narrowgemm.kernels.triton.dump import listen_if_asked

# Triton cannot compile at all without writing to its cache, which a read-only home forbids.
try:
    os.makedirs(triton.knobs.cache.dir, exist_ok=True)
    tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
except OSError:
    triton.knobs.cache.dir = str(process_folder() / "triton")

listen_if_asked()
