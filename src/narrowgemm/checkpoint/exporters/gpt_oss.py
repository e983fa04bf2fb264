"""`quant_method` "mxfp4": OpenAI's layout for gpt-oss, whose stacks of experts have K last."""

from narrowgemm.checkpoint.documents import Section
from narrowgemm.checkpoint.schemes import Method, Scheme, uniform
from narrowgemm.formats.format import MXFP4

_STACKS = Scheme(MXFP4, data="_blocks", scale="_scales", weight="", data_in_blocks=True)


def read_method(section: Section, config: Section) -> Method:
    return uniform("mxfp4", [_STACKS], {})
