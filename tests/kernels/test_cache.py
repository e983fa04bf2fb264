import subprocess

import pytest
from support import python_command, python_environment, run_python

from narrowgemm.kernels.cache import cached

MULTIPLY = """
import torch, narrowgemm as ng
print(ng.gemm(torch.ones(1, 32), ng.quantize(torch.ones(1, 32), "mxfp4"), backend="cpu").item())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NARROWGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    pytest.fail("it was built again")


def test_an_entry_is_built_once_for_its_inputs(folder):
    assert cached(".bin", ["a", "b"], lambda: b"first").payload == b"first"
    assert cached(".bin", ["a", "b"], never).payload == b"first"
    assert cached(".bin", ["ab"], lambda: b"second").payload == b"second"
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage", [lambda old: old[:-1], lambda old: b"", lambda old: b"x" + old[1:]]
)
def test_a_damaged_entry_is_built_again(folder, damage):
    path = cached(".bin", ["a"], lambda: b"payload").path
    path.write_bytes(damage(path.read_bytes()))
    assert cached(".bin", ["a"], lambda: b"rebuilt").payload == b"rebuilt"


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    cached(".bin", ["planted"], lambda: b"theirs")
    folder.chmod(0o777)
    entry = cached(".bin", ["planted"], lambda: b"ours")
    assert entry.payload == b"ours" and entry.path.parent != folder


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert cached(".bin", ["a"], lambda: b"payload").path.read_bytes().startswith(b"payload")


def test_processes_share_an_empty_cache_though_one_dies_and_an_entry_is_cut(folder):
    dies = "import os; os.replace = lambda *_: os._exit(9)" + MULTIPLY
    processes = [subprocess.Popen(python_command(dies), env=python_environment())]
    assert processes.pop().wait(120) == 9
    for _ in range(7):
        processes.append(
            subprocess.Popen(
                python_command(MULTIPLY), env=python_environment(), stdout=subprocess.PIPE
            )
        )
    assert [process.communicate(timeout=300)[0] for process in processes] == [b"32.0\n"] * 7
    (library,) = folder.glob("*.so")
    library.write_bytes(library.read_bytes()[:2000])
    assert run_python(MULTIPLY) == "32.0\n"


@pytest.mark.parametrize("variable", ["NARROWGEMM_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_tilde_is_the_home_folder(variable, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NARROWGEMM_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(variable, "~/kernels")
    assert cached(".bin", ["a"], lambda: b"payload").path.is_relative_to(tmp_path / "home")
    monkeypatch.setenv(variable, "~no-such-user/kernels")
    assert cached(".bin", ["a"], lambda: b"payload").payload == b"payload"
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
