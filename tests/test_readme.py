import re

from support import ROOT


def test_the_readmes_example_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["hidden"].shape == (16, 256) and names["hidden"].dequantize().isfinite().all()
    assert "not eager.tiles" in capsys.readouterr().out
