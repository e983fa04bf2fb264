"""Runs `narrowgemm bench` briefly."""

import json

import pytest
from typer.testing import CliRunner

from narrowgemm.bench import ceilings, grouped, layers, timing
from narrowgemm.bench.expert_set import ExpertShape
from narrowgemm.cli.app import app

SMALL = ["--shape", "64x128", "-m", "3"]


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 2)
    monkeypatch.setattr(timing, "_LEAST_ROUNDS", 1)
    monkeypatch.setattr(ceilings, "_SAMPLES", 1)
    monkeypatch.setitem(ceilings._READ_BYTES, "cpu", 2**16)
    monkeypatch.setitem(ceilings._PRODUCT_SIDES, "cpu", (16, 64))
    monkeypatch.setitem(grouped._STACKS, "cpu", [(4, 256, 128)])
    monkeypatch.setitem(layers._LAYERS, "cpu", [ExpertShape("", 9, 64, 32, 8)])


def bench(*arguments, device="cpu"):
    place = ["--device", device] if device else []
    return CliRunner().invoke(app, ["bench", *place, *map(str, arguments)])


def report(*arguments, **options):
    done = bench("--json", *arguments, **options)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def results(*arguments, **options):
    return report(*arguments, **options)["results"]
