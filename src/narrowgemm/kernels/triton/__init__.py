"""The portable kernels, for any NVIDIA or AMD GPU. Importing a module here imports Triton."""
