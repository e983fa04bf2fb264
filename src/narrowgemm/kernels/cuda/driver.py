"""Loads and launches machine code through the CUDA driver, on torch's context and stream."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from narrowgemm.errors import CompileError
from narrowgemm.kernels.cuda.compiler import Variant, image_of
from narrowgemm.kernels.cuda.dump import dump_variant
from narrowgemm.torch_internals import current_raw_stream

TENSOR_MAP_BYTES = 128
_MOST_STREAMS = 64


class Geometry(NamedTuple):
    grid: tuple[int, int]
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    # Programmatic dependent launch: the kernel may start before the previous one in its stream has
    # ended, and waits for that one by itself.
    dependent_launch: bool = False


class TensorMapShape(NamedTuple):
    """A stack of matrices, of which each TMA load takes `tile_rows` rows of 128 bytes, swizzled."""

    item_bytes: int
    sizes: tuple[int, int, int]  # columns, rows, matrices
    strides: tuple[int, int]  # of rows and of matrices, in bytes
    tile_rows: int


class Launcher:
    """One kernel with one geometry, on one device. It takes a single argument, as packed bytes."""

    def __init__(self, variant: Variant, geometry: Geometry, device: int) -> None:
        self._geometry, self._device = geometry, device
        self._function = _load(variant, geometry.shared_bytes, device)
        self._context = int(_primary_context(device))
        self._current_context, self._launch = _driver().cuCtxGetCurrent, _driver().cuLaunchKernelEx
        self._current_stream = current_raw_stream
        self._configs: dict[int, Any] = {}

    def __call__(self, argument: bytes) -> None:
        if int(self._current_context()[1]) != self._context:
            with _on(self._device):
                self(argument)
            return
        stream = self._current_stream(self._device)
        config = self._configs.get(stream) or self._configure(stream)
        pointer = ctypes.c_char_p(argument)  # an array of one, at its own address
        result = self._launch(config, self._function, ctypes.addressof(pointer), 0)
        if result[0]:
            _checked(result)

    def _configure(self, stream: int) -> Any:
        """Each stream has its own, so that threads never write to a shared one."""
        driver, geometry, attributes = _driver(), self._geometry, []
        if geometry.cluster > 1:
            attributes.append(attribute := driver.CUlaunchAttribute())
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster = attribute.value.clusterDim
            cluster.x, cluster.y, cluster.z = geometry.cluster, 1, 1
        if geometry.dependent_launch:
            attributes.append(attribute := driver.CUlaunchAttribute())
            ids = driver.CUlaunchAttributeID
            attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *geometry.grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = geometry.threads, 1, 1
        config.sharedMemBytes, config.hStream = geometry.shared_bytes, driver.CUstream(stream)
        config.attrs, config.numAttrs = attributes, len(attributes)
        if len(self._configs) >= _MOST_STREAMS:
            self._configs.clear()
        self._configs[stream] = config
        return config


def tensor_map(shape: TensorMapShape, device: int, address: int) -> bytes:
    driver = _driver()
    types = driver.CUtensorMapDataType
    with _on(device):
        encoded = _checked(
            driver.cuTensorMapEncodeTiled(
                {1: types.CU_TENSOR_MAP_DATA_TYPE_UINT8, 2: types.CU_TENSOR_MAP_DATA_TYPE_UINT16}[
                    shape.item_bytes
                ],
                3,
                address,
                [driver.cuuint64_t(size) for size in shape.sizes],
                [driver.cuuint64_t(stride) for stride in shape.strides],
                [driver.cuuint32_t(size) for size in (128 // shape.item_bytes, shape.tile_rows, 1)],
                [driver.cuuint32_t(1)] * 3,
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    _checked(driver.cuInit(0))
    return driver


@functools.cache
def _primary_context(device: int) -> Any:
    return _checked(_driver().cuDevicePrimaryCtxRetain(_checked(_driver().cuDeviceGet(device))))


@contextlib.contextmanager
def _on(device: int) -> Iterator[None]:
    """For a thread that has no context yet, or whose current device is another."""
    _checked(_driver().cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        _checked(_driver().cuCtxPopCurrent())


@functools.cache
def _load(variant: Variant, shared_bytes: int, device: int) -> Any:
    """Never unloaded: a CUDA graph may hold the function for as long as the process lives."""
    driver, image = _driver(), image_of(variant)
    dump_variant(variant)
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with _on(device):
        status, module = driver.cuModuleLoadData(image)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(f"the GPU has no room for {variant.kernel}.cu's code")
        if status:
            raise CompileError(
                f"the CUDA driver could not load {variant.kernel}.cu for {variant.arch}, and "
                f"returned {status!r}; update the driver, or pass backend='triton'"
            )
        function = _checked(
            driver.cuModuleGetFunction(module, f"narrowgemm_{variant.kernel}".encode())
        )
        _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver returned {result[0]!r}")
    return result[-1]
