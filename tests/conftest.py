import os
from importlib.util import find_spec

import pytest
import torch
from thinning import needs_gpu, spare_cases

HAS_GPU = torch.cuda.is_available() and torch.version.hip is None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="cross the axes of the GPU tests")
    parser.addoption("--share", nargs=2, type=int, help="I N: run the Ith of every N tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if HAS_GPU and not config.getoption("--every-case"):
        spare = dict.fromkeys(spare_cases(items))
        config.hook.pytest_deselected(items=list(spare))
        items[:] = [item for item in items if item not in spare]
    if share := config.getoption("--share"):
        items[:] = items[share[0] - 1 :: share[1]]
    if HAS_GPU:
        items[:] = slow_ones_first(items, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


def slow_ones_first(items, workers):
    """xdist gives each worker one run of the tests. Those of no single kernel compile many."""
    kinds = [[item for item in items if ("site" in item.fixturenames) == has] for has in (0, 1)]
    return [
        item
        for i in range(workers)
        for kind in kinds
        for item in kind[i * len(kind) // workers : (i + 1) * len(kind) // workers]
    ]


def pytest_configure():
    """Triton 3.6 interprets a loop's bound by `int` of an array, which NumPy 2.4 refuses."""
    if HAS_GPU or find_spec("triton") is None:
        return
    import triton
    from triton.runtime import interpreter

    def patch_tensor(tensor, scope):
        original(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    if triton.__version__.startswith("3.6."):
        original, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensor


def pytest_runtest_setup(item):
    if needs_gpu(item) and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
