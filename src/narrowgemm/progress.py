"""The progress bar of the commands and of `warm_up`."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


def progress_bar(is_wanted: bool = True) -> Progress:
    """Shown only in a terminal or a notebook.

    It is refreshed by hand, since a thread that redraws would disturb a timing.
    """
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not (is_wanted and (console.is_terminal or console.is_jupyter)),
    )
