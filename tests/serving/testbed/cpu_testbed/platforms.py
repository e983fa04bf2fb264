from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # which selects the runner that needs no Triton

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, *rest, **named):
        """vLLM allows an FP8 cache only on processors for which it has a kernel."""
        config = attn_selector_config._replace(kv_cache_dtype="auto")
        return super().get_attn_backend_cls(selected_backend, config, *rest, **named)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Keeps the compilation that a GPU gets: in pieces around attention, with a cache."""
        compilation = vllm_config.compilation_config
        asked = compilation.mode, compilation.backend
        super().check_and_update_config(vllm_config)
        compilation.mode, compilation.backend = asked
        compilation.compile_sizes = []  # which vLLM sets only where it has CUDA graphs
        vllm_config.parallel_config.worker_cls = "cpu_testbed.worker.CPUWorker"
