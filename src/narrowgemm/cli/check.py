"""`narrowgemm check`."""

import json
import os
import time
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from narrowgemm import dispatch
from narrowgemm.cli import options
from narrowgemm.cli.machine import machine_facts, machine_lines
from narrowgemm.cli.report import printable
from narrowgemm.diagnostics.coverage import Coverage, cover
from narrowgemm.diagnostics.isolation import TrialResult, TrialStatus, run_trials
from narrowgemm.diagnostics.trials import Trial
from narrowgemm.errors import UnsupportedError, require_one_of
from narrowgemm.formats.format import as_format
from narrowgemm.hardware.target import Target
from narrowgemm.progress import progress_bar

# Each holds a CUDA context of its own, of about half a GiB.
_MOST_PROCESSES = 6
_MESSAGE_LINES = 6


def check(
    as_json: options.Json = False,
    device: options.Device = None,
    backend: Annotated[
        str | None, typer.Option(help=f"Only this backend or kernel. {options.BACKENDS}")
    ] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", "-f", help=f"Only this format; may repeat. {options.FORMATS}"),
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="How many processes share the trials. With 0, they run in this one.",
            show_default=f"up to {_MOST_PROCESSES} for a GPU, 0 for a CPU",
        ),
    ] = None,
) -> None:
    """Run every kernel that this device can, against float64. Exits with 1 if any fails."""
    started = time.monotonic()
    with options.parsing():
        place = options.as_device(device)
        if backend is not None:
            require_one_of("--backend", backend, dispatch.BACKEND_NAMES)
        wanted = [as_format(name, "--format") for name in formats or ()]
    target = Target.of(place)
    kernels = [each.name for each in dispatch.KERNELS if backend in (None, each.backend, each.name)]
    coverages = [cover(kernel, target, wanted) for kernel in kernels]
    trials = [trial for coverage in coverages for trial in coverage.trials]
    if not trials:
        reasons = "; ".join(f"{each.kernel} {each.refusal}" for each in coverages)
        raise options.failure(UnsupportedError(f"nothing can run: {reasons}"), status=1)
    if processes is None:
        processes = min(os.cpu_count() or 1, _MOST_PROCESSES) if place.type == "cuda" else 0

    facts = machine_facts(target, place)
    outcomes: dict[Trial, TrialResult] = {}
    with progress_bar() as progress:
        task = progress.add_task("", total=len(trials))

        def note(outcome: TrialResult) -> None:
            outcomes[outcome.trial] = outcome
            progress.update(task, advance=1, description=outcome.trial.kernel, refresh=True)

        run_trials(trials, place, processes, note)

    report = facts | {
        "passed": all(outcome.status == TrialStatus.right for outcome in outcomes.values()),
        "seconds": round(time.monotonic() - started, 1),
        "kernels": {each.kernel: _kernel_report(each, outcomes) for each in coverages},
    }
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, _lines(report))))
    raise typer.Exit(0 if report["passed"] else 1)


def _kernel_report(coverage: Coverage, outcomes: dict[Trial, TrialResult]) -> dict[str, Any]:
    trials = [
        {"trial": str(trial), "status": outcomes[trial].status, "message": outcomes[trial].message}
        for trial in coverage.trials
    ]
    return {"refusal": coverage.refusal, "trials": trials}


def _lines(report: dict[str, Any]) -> Sequence[str]:
    lines, faults, total = [*machine_lines(report), ""], [], 0
    width = max(map(len, report["kernels"]))
    for kernel, each in report["kernels"].items():
        count = len(each["trials"])
        bad = [trial for trial in each["trials"] if trial["status"] != TrialStatus.right]
        verdict = f"FAILS {len(bad)} of {count}" if bad else f"right in all {count}"
        lines.append(f"{kernel:<{width}}  {verdict if count else 'not run: ' + each['refusal']}")
        faults += [(kernel, trial) for trial in bad]
        total += count
    for kernel, trial in faults:
        lines += ["", f"{trial['status'].upper()}  {kernel}: {trial['trial']}"]
        lines += [f"    {line}" for line in trial["message"].splitlines()[:_MESSAGE_LINES]]
    ending = (
        f"{len(faults)} of {total} trials failed. Please report this, with all of the above."
        if faults
        else f"All {total} trials agree with float64, in {report['seconds']:.0f} s."
    )
    return [*lines, "", ending]
