"""The pytest option `--narrowgemm-patch`.

pytest loads this in every run, so it stands outside the package, whose import brings torch.
"""

import contextlib

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("narrowgemm").addoption(
        "--narrowgemm-patch",
        action="store_true",
        help="run torch's scaled and scaled grouped products through narrowgemm",
    )


def pytest_configure(config: pytest.Config) -> None:
    """This comes before collection, so test modules see the patch as they are imported."""
    if config.getoption("narrowgemm_patch"):
        from narrowgemm.compat import patch_torch

        patch = contextlib.ExitStack()
        patch.enter_context(patch_torch())
        config.add_cleanup(patch.close)


def pytest_report_header(config: pytest.Config) -> list[str]:
    patched = config.getoption("narrowgemm_patch")
    return ["narrowgemm: in the place of torch's scaled products"] if patched else []
