"""Runs a module's cases on two gloo ranks, which are started once, and talk over loopback."""

import contextlib
import datetime
import importlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from support import python_command, python_environment

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_cases(module, folder):
    """For each name in the module's `CASES`, the ranks' tracebacks: none if it passed."""
    environment = python_environment(GLOO_SOCKET_IFNAME=LOOPBACK, OMP_NUM_THREADS="1")
    ranks = []
    try:
        for rank in range(2):
            code = f"import two_ranks; two_ranks.serve({module!r}, {str(folder)!r}, {rank})"
            with (folder / f"{rank}.log").open("w") as log:
                ranks.append(subprocess.Popen(python_command(code), env=environment, stderr=log))
        for rank, process in enumerate(ranks):
            assert process.wait(500) == 0, (folder / f"{rank}.log").read_text()[-4000:]
    finally:
        for process in ranks:
            process.kill()
    first, second = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: first[name] + second[name] for name in first}


def serve(module, folder, rank):
    cases = importlib.import_module(module).CASES
    outcomes = dict.fromkeys(cases, f"rank {rank}: not run, since an earlier case failed\n")
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(f"{folder}/store", 2),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=120),
    )
    mesh = dist.init_device_mesh("cpu", (2,))
    for name, case in cases.items():
        torch.manual_seed(0)
        try:
            case(mesh)
            outcomes[name] = ""
        except Exception:
            outcomes[name] = f"rank {rank}: {traceback.format_exc()}"
            break  # the ranks are out of step, and leaving ends the other's wait
    Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    if not any(outcomes.values()):
        with contextlib.suppress(RuntimeError):  # the other rank failed, and reports that itself
            dist.barrier()
    os._exit(0)
