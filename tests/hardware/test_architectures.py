"""Everything that the package knows of an architecture is in its row."""

import ast
import dataclasses
import re

import pytest
from support import ROOT

from narrowgemm.hardware.architectures import ARCHITECTURES, architecture
from narrowgemm.hardware.offers import FEATURES


def test_every_offer_is_of_a_feature():
    assert {feature for row in ARCHITECTURES.values() for feature in row.offers} <= set(FEATURES)


@pytest.mark.parametrize(
    ("name", "like"), [("sm_70", "sm_75"), ("sm_88", "sm_86"), ("sm_130", "sm_101")]
)
def test_a_gpu_without_a_row_gets_its_generations_and_no_offers(name, like):
    expected = dataclasses.replace(architecture(like), name=name, offers={}, is_surveyed=False)
    own = {"card": expected.card, "has_fp8_mma_sync": expected.has_fp8_mma_sync}
    assert dataclasses.replace(architecture(name), **own) == expected
    assert (architecture(name).card is not None) == expected.has_mma_sync


def comparisons_of_architectures(source):
    """Comparisons with a GPU's name or a row's number, and tests of a name's prefix."""
    for node in ast.walk(ast.parse(source)):
        is_prefix = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".startswith")
        if isinstance(node, ast.Compare) or is_prefix:
            text = ast.unparse(node)
            if re.search(r"'(sm_|gfx)|\.number [<>=!]|\.major\b|device_capability", text):
                yield text


def test_nothing_else_compares_architectures():
    faulty = 'a = target.arch == "sm_90"; b = row.number >= 89; c = arch.startswith("gfx")'
    assert len(list(comparisons_of_architectures(faulty))) == 3
    found = {
        f"{path.name}: {text}"
        for path in (ROOT / "src").rglob("*.py")
        if path.name != "architectures.py"
        for text in comparisons_of_architectures(path.read_text(encoding="utf-8"))
    }
    assert not found
