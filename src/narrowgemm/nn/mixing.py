"""Which matrices each name of a mix of formats covers."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from narrowgemm.nn.names import gathered, matches, require_match
from narrowgemm.nn.options import Options

Key = TypeVar("Key", bound=Hashable)


class Candidate(NamedTuple):
    """A matrix that can run packed.

    Attributes:
        parts: the names of each part: the matrix itself, or each projection of a stack's experts.
        reasons: why it is left by default, if it is. A tower's embedding has two.
    """

    parts: Sequence[Sequence[str]]
    reasons: Sequence[str] = ()


def covering_names(candidates: Mapping[Key, Candidate], options: Options) -> dict[Key, str]:
    """For each matrix that takes its format from a name of the mix, that name.

    A name asks for what is left by default only if it covers nothing with fewer reasons to be
    left. So "mlp" does not pack a router, nor "q_proj" a tower, but "gate" and "visual" do.
    """
    covered, wanted = {}, {key for key, each in candidates.items() if not each.reasons}
    for pattern, _ in options.named:
        covered[pattern] = parts = [
            (key, index)
            for key, candidate in candidates.items()
            for index, names in enumerate(candidate.parts)
            if matches(pattern, names)
        ]
        fewest = min((len(candidates[key].reasons) for key, _ in parts), default=0)
        wanted |= {key for key, _ in parts if len(candidates[key].reasons) == fewest}
    by_part: dict[Key, dict[int, str]] = {}
    for pattern, parts in covered.items():
        for key, index in parts:
            if key in wanted:
                by_part.setdefault(key, {})[index] = pattern
    for key, patterns in by_part.items():
        _check_one_format(candidates[key], patterns, options)
    return {key: next(iter(patterns.values())) for key, patterns in by_part.items()}


def _check_one_format(candidate: Candidate, patterns: Mapping[int, str], options: Options) -> None:
    formats = dict(options.named)
    first, pattern = next(iter(patterns.items()))
    for index, names in enumerate(candidate.parts):
        format = formats[patterns[index]] if index in patterns else options.format
        if format != formats[pattern]:
            raise ValueError(
                f"{options.arguments.weights} gives {formats[pattern]} to "
                f"{candidate.parts[first][0]} and {format} to {names[0]}. A block's experts run "
                "together, so their gate and up projections take one format, and their down "
                "projections one. Name all of them, as 'experts' or 'experts.down_proj' does"
            )


def require_effect(
    options: Options, packed: Mapping[str, str | None], left: Mapping[str, str]
) -> None:
    """Raises for a name of the mix that gave its format to no layer.

    Args:
        packed: for each name of a packed matrix, the name of the mix that it took its format from.
        left: why each other module is left.
    """
    formats, option = dict(options.named), options.arguments.weights
    for pattern, format in options.named:
        winners = [winner for name, winner in packed.items() if matches(pattern, [name])]
        if any(winner is not None and formats[winner] == format for winner in winners):
            continue
        if later := next(filter(None, winners), None):
            raise ValueError(
                f"{option} names {pattern!r}, but later names, such as {later!r}, give all of its "
                "layers another format. Put the narrower name last"
            )
        if reasons := {name: why for name, why in left.items() if matches(pattern, [name])}:
            lines = "".join(f"\n{label}: {why}" for label, why, _ in gathered(reasons))
            raise ValueError(f"{option} names {pattern!r}, but none of that can be packed{lines}")
        require_match(option, pattern, [*packed, *left], "the name of a layer that holds a matrix")
