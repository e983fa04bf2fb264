"""NARROWGEMM_DUMP gets the config, PTX and SASS of each kernel that is loaded."""

import shutil
from unittest import mock

import pytest
from support import BF16, SM_90, integers, run_python

import narrowgemm as ng
from narrowgemm.kernels import dump
from narrowgemm.kernels.cuda import compiler, driver, split_fp16
from narrowgemm.ops import execution


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NARROWGEMM_DUMP", str(tmp_path / "dumped"))
    return tmp_path / "dumped"


@pytest.fixture
def launches_nothing(monkeypatch):
    """A driver that accepts everything, so that real launchers load real kernels without a GPU."""
    cuda = mock.MagicMock()
    cuda.cuModuleLoadData.return_value = (0, "module")
    monkeypatch.setattr(driver, "_driver", lambda: cuda)
    monkeypatch.setattr(driver, "_checked", lambda result: 0)
    monkeypatch.setattr(driver, "_primary_context", lambda device: 0)
    monkeypatch.setattr(driver, "_load", driver._load.__wrapped__)
    monkeypatch.setattr(driver.Launcher, "__call__", lambda self, argument: None)
    monkeypatch.setattr(ng.Target, "of", staticmethod(lambda device: SM_90))


def load_split_fp16():
    driver.Launcher(split_fp16.variant("sm_80"), driver.Geometry((1, 1), 32), 0)


def contents(folder, pattern):
    (own,) = folder.glob(pattern)
    return {file.name: file.read_bytes() for file in own.iterdir()}


@pytest.mark.usefixtures("launches_nothing")
def test_a_cuda_kernel_whether_compiled_or_cached(folder, monkeypatch):
    def multiply():
        monkeypatch.setattr(execution, "_plans", {})
        ng.gemm(integers(BF16, 2, 256), integers("nvfp4", 32, 256), backend="cuda.mma")
        return contents(folder, "cuda.mma-*")

    files = multiply()
    assert b".block_m = 8," in files["instance.cuh"]
    assert b"mma.sync" in files["kernel.ptx"] and b"\0" not in files["kernel.ptx"]
    assert b"HMMA" in files["kernel.sass"] and b"REG:" in files["kernel.sass"]
    shutil.rmtree(folder)
    monkeypatch.setattr(compiler, "build", lambda variant: pytest.fail("it compiled again"))
    assert multiply() == files


def test_tritons_kernels_whether_compiled_or_cached(folder):
    for _ in range(2):
        run_python("import offline_triton; offline_triton.main('sm_90', 'widen')")
        files = contents(folder, "triton.*")
        assert b"num_warps" in files["config.txt"] and b"constants" in files["config.txt"]
        assert b".target sm_90" in files["kernel.ptx"] and b"STG" in files["kernel.sass"]
        shutil.rmtree(folder)


@pytest.mark.usefixtures("launches_nothing")
def test_it_is_off_by_default(monkeypatch):
    monkeypatch.delenv("NARROWGEMM_DUMP", raising=False)
    monkeypatch.setattr(dump, "write", lambda *given: pytest.fail("it dumped"))
    load_split_fp16()


@pytest.mark.usefixtures("launches_nothing")
def test_a_folder_that_cannot_be_made_is_named(folder):
    folder.write_text("a file")
    with pytest.raises(OSError, match=r"NARROWGEMM_DUMP is .*dumped"):
        load_split_fp16()
    assert folder.read_text() == "a file"


@pytest.mark.usefixtures("launches_nothing")
def test_without_a_disassembler_the_rest_is_written(folder, monkeypatch):
    monkeypatch.setattr(dump, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(folder))
    with pytest.warns(UserWarning, match="no SASS.*cuobjdump"):
        load_split_fp16()
    assert set(contents(folder, "cuda.split_fp16-*")) == {"kernel.ptx", "kernel.cubin"}


@pytest.mark.hopper
def test_on_a_gpu(folder):
    run_python(
        "import torch, narrowgemm as ng\n"
        "w = ng.quantize(torch.randn(256, 256, device='cuda'), 'nvfp4')\n"
        "ng.gemm(torch.randn(64, 256, device='cuda').bfloat16(), w, backend='cuda.wgmma')"
    )
    files = contents(folder, "cuda.wgmma-*")
    assert b"HGMMA" in files["kernel.sass"] and b"wgmma_step" in files["wgmma_asm.cuh"]
    assert list(folder.glob("triton.*/kernel.sass"))
