"""tools/compare_sass.py tells a change of machine code from a change of words."""

import shutil
import subprocess
import sys

from support import ROOT


def test_only_the_kernel_whose_code_changed_differs(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    source = tmp_path / "src" / "narrowgemm" / "kernels" / "cuda" / "source"
    for name, old, new in [
        ("mma.cu", "L2::256B.v4", "L2::128B.v4"),
        ("split_fp16.cu", "halves", "pairs"),
    ]:
        text = (source / name).read_text()
        assert old in text
        (source / name).write_text(text.replace(old, new))
    tool = [sys.executable, ROOT / "tools" / "compare_sass.py", ROOT, tmp_path]
    options = ["-k", "^mma 1 nvfp4|split_fp16", "--keep", tmp_path / "listings"]
    done = subprocess.run([*tool, *options], capture_output=True, text=True)
    differs, before, after, same, count = done.stdout.splitlines()
    assert (differs, same) == ("DIFFERS mma 1 nvfp4", "same    pass split_fp16")
    assert "main loops of []" not in before and "registers" in after
    assert count == "1 of 2 are identical" and done.returncode == 1
    assert "LTC128B" in (tmp_path / "listings" / "mma_1_nvfp4.after.sass").read_text()
