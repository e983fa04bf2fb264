"""Skips for pytest and unittest. They decide as a test starts, so importing touches no device."""

import functools
import inspect
import sys
import unittest
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from narrowgemm.errors import wrong_type
from narrowgemm.hardware.features import as_feature, supports
from narrowgemm.hardware.target import LIBRARIES, Target, default_target, older_than

Test = TypeVar("Test", bound=Callable[..., Any])


class Skip:
    """Decorates a test function or class. pytest also takes it in a list of marks."""

    name = "skipif"  # pytest.param reads this attribute of every mark

    def __init__(self, why: Callable[[Target], str | None], target: Target | None) -> None:
        if target is not None and not isinstance(target, Target):
            raise wrong_type("target", target, "a Target, such as Target('sm_90')")
        self._why, self._target = why, target

    def reason(self) -> str | None:
        """Why a test would be skipped now, or None if it would run."""
        return self._why(self._target or default_target())

    @property
    def mark(self) -> Any:
        """A pytest mark, so that pytest skips before it sets up any fixture."""
        return _LateCondition(self).mark

    def __call__(self, test: Test) -> Test:
        if not callable(test):
            raise wrong_type("test", test, "a function or a class")
        guarded: Any = self._guard_class(test) if inspect.isclass(test) else self._guard(test)
        if "pytest" in sys.modules:
            marks = vars(guarded).get("pytestmark", [])
            guarded.pytestmark = [*(marks if isinstance(marks, list) else [marks]), self.mark]
        return guarded

    def _enforce(self) -> None:
        if reason := self.reason():
            raise unittest.SkipTest(reason)

    def _guard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def plain(*arguments: Any, **options: Any) -> Any:
            self._enforce()
            return function(*arguments, **options)

        async def awaited(*arguments: Any, **options: Any) -> Any:
            return await plain(*arguments, **options)

        return functools.wraps(function)(
            awaited if inspect.iscoroutinefunction(function) else plain
        )

    def _guard_class(self, case: Any) -> Any:
        own = dict(vars(case))

        def set_up_class(cls: Any) -> None:
            self._enforce()
            if "setUpClass" in own:
                own["setUpClass"].__get__(None, cls)()
            else:
                cast(Any, super(case, cls)).setUpClass()

        def set_up(instance: Any) -> None:
            self._enforce()
            if "setUp" in own:
                own["setUp"](instance)
            else:
                cast(Any, super(case, instance)).setUp()

        case.setUpClass, case.setUp = classmethod(set_up_class), set_up
        return case


class _LateCondition:
    """A `skipif` condition. pytest calls `bool` on it as the test starts, before the reason."""

    def __init__(self, skip: Skip) -> None:
        import pytest

        self._skip = skip
        self.mark: Any = pytest.mark.skipif.with_args(self, reason="").mark

    def __bool__(self) -> bool:
        reason = self._skip.reason()
        self.mark.kwargs["reason"] = reason or ""
        return reason is not None


def requires(feature: str, *more: str, target: Target | None = None) -> Skip:
    """Skips a test, with the reason from `supports`, unless every feature runs.

    Args:
        target: by default this machine's current GPU, or its CPU.

    Example:
        >>> @ng.testing.requires("torch.scaled_mm.nvfp4")
        ... def test_my_kernel(): ...
        >>> on_ampere = ng.testing.requires("torch.scaled_mm.nvfp4", target=ng.Target("sm_80"))
        >>> on_ampere.reason() is not None
        True
    """
    features = [as_feature(each) for each in (feature, *more)]

    def why(target: Target) -> str | None:
        answers = (supports(each, target) for each in features)
        return next((answer.reason for answer in answers if not answer), None)

    return Skip(why, target)


def requires_arch(
    *archs: str,
    cuda: str | None = None,
    cublas: str | None = None,
    rocm: str | None = None,
    torch: str | None = None,
    target: Target | None = None,
) -> Skip:
    """Skips a test unless it is on one of `archs`, with at least the given versions.

    Example:
        >>> ng.testing.requires_arch("sm_100", "sm_103", target=ng.Target("sm_90")).reason()
        'needs sm_100 or sm_103, and this is sm_90'
    """
    least = {"cuda": cuda, "cublas": cublas, "rocm": rocm, "torch": torch}
    names = _exact_names(archs, least)

    def why(target: Target) -> str | None:
        if target.arch not in names:
            return f"needs {' or '.join(names)}, and this is {target.arch}"
        return _shortfall(target, least)

    return Skip(why, target)


def skip_on(
    *archs: str,
    cuda_below: str | None = None,
    cublas_below: str | None = None,
    rocm_below: str | None = None,
    torch_below: str | None = None,
    reason: str | None = None,
    target: Target | None = None,
) -> Skip:
    """Skips a test on `archs`; if versions are given, only where one of them is not reached.

    `skip_on("gfx950", rocm_below="7.1")` skips on gfx950 with ROCm 7.0, and runs with 7.1.

    Example:
        >>> ng.testing.skip_on("sm_121", reason="hangs", target=ng.Target("sm_121")).reason()
        'hangs: not for sm_121'
    """
    least = {"cuda": cuda_below, "cublas": cublas_below, "rocm": rocm_below, "torch": torch_below}
    names = _exact_names(archs, least)

    def why(target: Target) -> str | None:
        fact = _shortfall(target, least) if any(least.values()) else f"not for {target.arch}"
        if target.arch not in names or fact is None:
            return None
        return f"{reason}: {fact}" if reason else fact

    return Skip(why, target)


def _exact_names(archs: Sequence[str], versions: Mapping[str, Any]) -> list[str]:
    """`Target` checks names and versions, so that a typo raises at import and skips nothing."""
    if not archs:
        raise ValueError("archs is empty; expected at least one, such as 'sm_90'")
    return [Target(arch, **versions).arch for arch in archs]


def _shortfall(target: Target, least: Mapping[str, str | None]) -> str | None:
    for name, needed in least.items():
        if needed and older_than(found := getattr(target, name), needed):
            library = LIBRARIES[name]
            return f"needs {library} {needed} on {target.arch}, and this is {library} {found}"
    return None
