"""`narrowgemm doctor`."""

import dataclasses
import json
from collections.abc import Sequence

from narrowgemm.cli import options
from narrowgemm.cli.machine import machine_facts, machine_lines
from narrowgemm.cli.report import plain_console, plain_table, printable
from narrowgemm.diagnostics.survey import EXPERTS, SIDE, FormatSurvey, survey
from narrowgemm.hardware.features import Support, offer_for
from narrowgemm.hardware.target import Target


def doctor(
    as_json: options.Json = False,
    device: options.Device = None,
    arch: options.Arch = None,
    cuda: options.Cuda = None,
    cublas: options.Cublas = None,
    rocm: options.Rocm = None,
    torch: options.Torch = None,
) -> None:
    """Show the device and versions, and for each format what the vendor offers and what we run."""
    with options.parsing():
        target = options.as_target(arch, device, cuda=cuda, cublas=cublas, rocm=rocm, torch=torch)
    facts = machine_facts(target, options.as_device(device) if arch is None else None)
    offers = survey(target)
    if not as_json:
        _print(machine_lines(facts), offers, target)
        return
    formats = {
        offer.format: {
            "vendor": {path: dataclasses.asdict(answer) for path, answer in offer.vendor.items()},
            "kernels": offer.kernels,
        }
        for offer in offers
    }
    print(json.dumps(facts | {"formats": formats}, indent=2))


def _print(machine: Sequence[str], offers: Sequence[FormatSurvey], target: Target) -> None:
    scaled, console = [offer for offer in offers if offer.kernels], plain_console()
    console.print("\n".join(machine))

    console.print(
        f"\nWhat narrowgemm runs, by kind of tokens ({SIDE}x{SIDE} weights, {EXPERTS} groups)\n"
    )
    rows = [[offer.format, *offer.kernels.values()] for offer in scaled]
    console.print(plain_table(["weights", *scaled[0].kernels], rows))

    console.print("\nWhat the vendor offers (? is unconfirmed; a trap loses the CUDA context)\n")
    rows = [[offer.format, *map(_verdict, offer.vendor.values())] for offer in scaled]
    console.print(plain_table(["format", *scaled[0].vendor], rows))

    # Give the reason only for a feature that the architecture has, and has conditions or notes on.
    console.print()
    for offer in offers:
        for path, answer in offer.vendor.items():
            listed = offer_for(f"{path}.{offer.format}", target) is not None
            if listed and not answer.reason.endswith(f"runs on {target.arch}"):
                console.print(printable(answer.reason))


def _verdict(answer: Support) -> str:
    word = "traps" if answer.traps else "FNUZ" if answer.fnuz else "yes" if answer else "no"
    return word if answer.confirmed else f"{word}?"
