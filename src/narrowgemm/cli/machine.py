"""The description of the device and its software, with which `doctor` and `check` begin."""

import importlib.metadata
import platform
from typing import Any

import torch

from narrowgemm import __version__
from narrowgemm.cli.report import device_name, printable
from narrowgemm.hardware.target import LIBRARIES, Target


def target_facts(target: Target) -> dict[str, Any]:
    compilers = None if target.compilers is None else sorted(target.compilers)
    return vars(target) | {"compilers": compilers}


def machine_facts(target: Target, device: torch.device | None) -> dict[str, Any]:
    """Without a device, the target is another machine's."""
    facts = {"narrowgemm": __version__, "target": target_facts(target)}
    if device is None:
        return facts
    # ROCm's builds of torch install Triton under names of their own.
    names = ("triton", "triton-rocm", "pytorch-triton-rocm")
    found = (each for name in names for each in importlib.metadata.distributions(name=name))
    return facts | {
        "device": device_name(device),
        "system": platform.platform(),
        "python": platform.python_version(),
        "triton": next((each.version for each in found), None),
    }


def machine_lines(facts: dict[str, Any]) -> list[str]:
    target = facts["target"]
    hardware = [target["arch"], facts.get("device", "as described")]
    if target["multiprocessors"]:
        hardware.append(f"{target['multiprocessors']} SMs")
    if target["shared_memory"]:
        hardware.append(f"{target['shared_memory'] // 1024} KiB of shared memory")
    versions = {"narrowgemm": facts["narrowgemm"]}
    versions |= {spelling: target[name] for name, spelling in LIBRARIES.items()}
    versions |= {"Triton": facts.get("triton"), "Python": facts.get("python")}
    listed = [f"{name} {version}" for name, version in versions.items() if version]
    lines = {"device": ", ".join(hardware), "versions": ", ".join(listed)}
    if "device" in facts:
        lines |= {"system": facts["system"], "compilers": ", ".join(target["compilers"]) or "none"}
    obstacles = [("unusable", f"{name} {why}") for name, why in (target["obstacles"] or {}).items()]
    return [printable(f"{name:<10} {line}") for name, line in (*lines.items(), *obstacles)]
