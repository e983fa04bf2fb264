"""A class's name means one thing throughout the package."""

import ast
from collections import defaultdict

from support import ROOT


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in sorted((ROOT / "src").rglob("*.py")):
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path.relative_to(ROOT).as_posix())
    assert "Plan" in homes
    assert not {name: paths for name, paths in homes.items() if len(paths) > 1}
