"""Which cases of the GPU tests run only with `--every-case`.

Nearly every case compiles a kernel, so by default a test's axes are not crossed. Each CUDA kernel
meets each value of each parameter. The others, which the tests on a CPU cover too, take one case.
"""

from collections import defaultdict


def needs_gpu(item):
    return any(item.get_closest_marker(name) for name in ("gpu", "hopper"))


def spare_cases(items):
    groups = defaultdict(list)
    for item in items:
        if needs_gpu(item) and hasattr(item, "callspec"):
            site = item.callspec.params.get("site")
            groups[item.function, site.kernel if site else ""].append(item)
    spare = []
    for (_, kernel), cases in groups.items():
        most = len(cases) if kernel.startswith("cuda") else 1
        spare += _left_over(cases, most)
    return spare


def _left_over(cases, most):
    """After picking, up to `most` times, the case with the most values that are still unseen."""
    left = {item: _values(item) for item in cases}
    unseen = set().union(*left.values())
    while unseen and len(cases) - len(left) < most:
        unseen -= left.pop(max(left, key=lambda item: len(left[item] & unseen)))
    return list(left)


def _values(item):
    """Parameters that are given together count as one."""
    axes = [mark.args[0] for mark in item.iter_markers("parametrize")]
    names = [(axis,) if isinstance(axis, str) else tuple(axis) for axis in axes] or [()]
    return {(axis, repr([item.callspec.params[name] for name in axis])) for axis in names}
