"""`narrowgemm check`."""

import json
import os
import time
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import typer

from narrowgemm import dispatch
from narrowgemm.cli import check_speed, options
from narrowgemm.cli.machine import machine_facts, machine_lines
from narrowgemm.cli.report import printable
from narrowgemm.diagnostics.coverage import cover
from narrowgemm.diagnostics.functions import function_trials
from narrowgemm.diagnostics.isolation import AnyTrial, TrialResult, TrialStatus, run_trials
from narrowgemm.diagnostics.privacy import anonymized
from narrowgemm.errors import UnsupportedError, require_one_of
from narrowgemm.formats.format import Format, as_format
from narrowgemm.hardware.target import Target
from narrowgemm.progress import progress_bar

# Each holds a CUDA context of its own, of about half a GiB.
_MOST_PROCESSES = 6
_MESSAGE_LINES = 6


def check(
    as_json: options.Json = False,
    device: options.Device = None,
    backend: Annotated[
        str | None,
        typer.Option(help=f"Only this backend's or kernel's products. {options.BACKENDS}"),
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
    speed: Annotated[bool, typer.Option(help="End by timing one layer beside torch's.")] = True,
) -> None:
    """Test the kernels, quantize, moe and gradients on this device. Exits with 1 if any fails."""
    started = time.monotonic()
    with options.parsing():
        place = options.as_device(device)
        if backend is not None:
            require_one_of("--backend", backend, dispatch.BACKEND_NAMES)
        wanted = [as_format(name, "--format") for name in formats or ()]
    target = Target.of(place)
    kernels = [each.name for each in dispatch.KERNELS if backend in (None, each.backend, each.name)]
    coverages = [cover(kernel, target, wanted) for kernel in kernels]
    functions = function_trials(wanted) if backend is None else []
    trials: list[AnyTrial] = [*(trial for each in coverages for trial in each.trials), *functions]
    if not trials:
        reasons = "; ".join(f"{each.kernel} {each.refusal}" for each in coverages)
        raise options.failure(UnsupportedError(f"nothing can run: {reasons}"), status=1)
    if processes is None:
        processes = min(os.cpu_count() or 1, _MOST_PROCESSES) if place.type == "cuda" else 0

    facts = machine_facts(target, place)
    outcomes: dict[AnyTrial, TrialResult] = {}
    with progress_bar() as progress:
        task = progress.add_task("", total=len(trials))

        def note(outcome: TrialResult) -> None:
            outcomes[outcome.trial] = outcome
            progress.update(task, advance=1, description=outcome.trial.subject, refresh=True)

        run_trials(trials, place, processes, note)

        passed = all(outcome.status == TrialStatus.right for outcome in outcomes.values())
        results: dict[str, Any] = {"passed": passed, "speed": [], "speed_error": None}
        # The timing runs in this process, which a faulty kernel could hang.
        if speed and passed and backend is None:
            progress.update(task, description="timing", refresh=True)
            results |= _timed(place, wanted)

    def entry(trials: Sequence[AnyTrial], refusal: str | None = None) -> dict[str, Any]:
        return {"refusal": refusal, "trials": [_trial_report(outcomes[each]) for each in trials]}

    results["seconds"] = round(time.monotonic() - started, 1)
    results["kernels"] = {each.kernel: entry(each.trials, each.refusal) for each in coverages}
    results["functions"] = {
        name: entry([each for each in functions if each.subject == name])
        for name in dict.fromkeys(each.subject for each in functions)
    }
    report = anonymized(facts | results)
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, _lines(report))))
    raise typer.Exit(0 if report["passed"] else 1)


def _timed(device: torch.device, formats: Sequence[Format]) -> dict[str, Any]:
    """Each timed product is checked too. A GPU that is merely full has not failed."""
    try:
        return {"speed": check_speed.measure(device, formats)}
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        return {"passed": isinstance(error, torch.OutOfMemoryError), "speed_error": message}


def _trial_report(outcome: TrialResult) -> dict[str, Any]:
    return {"trial": str(outcome.trial), "status": outcome.status, "message": outcome.message}


def _lines(report: dict[str, Any]) -> Sequence[str]:
    """The report is fenced, so that its columns survive in Markdown."""
    lines, faults, total = ["```", *machine_lines(report), ""], [], 0
    subjects = report["kernels"] | report["functions"]
    width = max(map(len, subjects))
    for subject, each in subjects.items():
        count = len(each["trials"])
        bad = [trial for trial in each["trials"] if trial["status"] != TrialStatus.right]
        verdict = f"FAILS {len(bad)} of {count}" if bad else f"right in all {count}"
        lines.append(f"{subject:<{width}}  {verdict if count else 'not run: ' + each['refusal']}")
        faults += [(subject, trial) for trial in bad]
        total += count
    for subject, trial in faults:
        lines += ["", f"{trial['status'].upper()}  {subject}: {trial['trial']}"]
        lines += _indented(trial["message"])
    if report["speed"]:
        lines += ["", *check_speed.table(report["speed"])]
    if report["speed_error"]:
        lines += ["", "The timing failed:", *_indented(report["speed_error"])]
    ending = (
        f"{len(faults)} of {total} trials failed."
        if faults
        else f"All {total} trials agree with float64, in {report['seconds']:.0f} s."
    )
    request = "For a bug report," if report["passed"] else "Please report this:"
    return [*lines, "", ending, "```", f"{request} paste all of the above, with its backticks."]


def _indented(message: str) -> list[str]:
    return [f"    {line}" for line in message.splitlines()[:_MESSAGE_LINES]]
