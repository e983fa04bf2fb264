"""Keeps the user's name and home folder out of a report that will be posted in public."""

import contextlib
import getpass
import os
import re
from typing import Any

_ANY_HOME = re.compile(r"(?:/home|/Users|[A-Za-z]:[\\/]+Users)[\\/]+[^\\/\s'\"]+")
_PATH = re.compile(r"(?<!\S)\S*[/\\]\S*")


def anonymized(report: Any) -> Any:
    """The same tree of dicts and lists. Compilers' and loaders' messages often hold paths."""
    if isinstance(report, dict):
        return {key: anonymized(value) for key, value in report.items()}
    if isinstance(report, list):
        return [anonymized(value) for value in report]
    if not isinstance(report, str):
        return report
    # Unlike `Path.home`, this does not raise for a user without a home.
    folders = [re.escape(each) for each in re.split(r"[\\/]", os.path.expanduser("~"))]
    text = report
    if any(folders[1:]):  # `repr` doubles backslashes
        text = re.sub(r"[\\/]{1,2}".join(folders) + r"\b", "~", text)
    text = _ANY_HOME.sub("~", text)
    # Only in paths, such as /tmp/torchinductor_NAME: a user may be called "torch" or "cuda".
    with contextlib.suppress(KeyError, OSError, ImportError):  # a user without a name
        name = re.compile(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])")
        text = _PATH.sub(lambda path: name.sub("USER", path[0]), text)
    return text
