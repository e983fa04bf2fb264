"""Our NVIDIA kernels, compiled by NVRTC at first use. Their CUDA C++ is in source/."""
