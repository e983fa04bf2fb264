"""The closed sets of choices that describe a product.

Users pass strings, and the objects that they hold (`Gated`, `Groups`, `ScaledTensor`, ...) keep
plain strings, since pickles and exported programs store them. A member equals its string, so
compare with `==` or `match`, never with `is`. `Problem` holds members.
"""

from enum import StrEnum, auto


class Choice(StrEnum):
    """A member compares, hashes and prints exactly as its string does."""

    __repr__ = str.__repr__


def unhandled(value: object) -> NotImplementedError:
    """For the last case of a `match` on a plain string, where `assert_never` cannot be proved."""
    return NotImplementedError(f"there is no case for {value!r}")


class Layout(Choice):
    """How one call divides into matrix products."""

    dense = auto()  # one product, or a batch of products of one shape
    m_grouped = auto()  # consecutive rows of `a` form a group, which has its own matrix of `b`
    k_grouped = auto()  # K is divided, and each group gives its own matrix of the result
    masked = auto()  # a batch in which only the first rows of each matrix of `a` count


class GroupKind(Choice):
    """What the values of a `Groups` mean."""

    sizes = auto()
    ends = auto()
    starts = auto()
    counts = auto()  # of the live rows of each matrix, in the masked layout


class GroupAxis(Choice):
    m = auto()
    k = auto()


class Scaling(Choice):
    """Where a kernel applies an operand's block scales."""

    none = auto()  # the operand is a plain tensor
    folded = auto()  # into the elements, before they are multiplied
    per_k_block = auto()  # to the partial product of each block, as it joins the accumulator
    epilogue = auto()  # to the finished accumulator: the scale does not vary along K


class Activation(Choice):
    relu = auto()
    relu2 = auto()  # relu, squared
    gelu = auto()
    gelu_tanh = auto()
    silu = auto()


class GateLayout(Choice):
    """Where the gate and up projections lie among the rows of `b`."""

    halves = auto()  # all of the gate, then all of up
    interleaved = auto()  # the gate at even rows, up at odd ones


class ScaleType(Choice):
    """How a block scale is stored."""

    e8m0 = auto()  # a power of two
    e4m3 = auto()
    fp32 = auto()


class Specials(Choice):
    """Which codes of an element type are not numbers."""

    none = auto()
    fn = auto()  # NaN is all ones after the sign
    ieee = auto()  # the top exponent is Inf and NaN
    fnuz = auto()  # NaN is the code that would be negative zero


class ScaleLayout(Choice):
    """How block scales lie in memory."""

    linear = auto()  # row-major
    swizzled = auto()  # in the 128 x 4 tiles that Blackwell's block-scaled MMA reads


class Precision(Choice):
    """What a kernel may trade for speed. docs/precision.md states the bound of each."""

    exact = auto()
    high = auto()
    fast = auto()
    fp8 = auto()


# Tuples, for `require_one_of`: torch.compile cannot iterate over an enum in every version.
ACTIVATIONS = tuple(member.value for member in Activation)
GATE_LAYOUTS = tuple(member.value for member in GateLayout)
GROUP_AXES = tuple(member.value for member in GroupAxis)
GROUP_KINDS = tuple(member.value for member in GroupKind)
PRECISIONS = tuple(member.value for member in Precision)
SCALE_LAYOUTS = tuple(member.value for member in ScaleLayout)
