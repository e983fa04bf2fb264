"""Our NVIDIA kernels, compiled by NVRTC at first use. Their CUDA C++ is in source/.

docs/kernels.md introduces them. "Tokens" are the M rows of `a`, and "weights" are `b`.
"""
