"""`Settings`: the keywords that a packed layer passes to each of its products."""

from typing import NamedTuple

from narrowgemm.enums import PRECISIONS
from narrowgemm.errors import require_bool, require_one_of


class Settings(NamedTuple):
    """Pickled layers name this class."""

    precision: str = "high"
    batch_invariant: bool = False

    def changed(self, precision: str | None, batch_invariant: bool | None) -> "Settings":
        """Checks the new values. None keeps the present one."""
        if precision is not None:
            require_one_of("precision", precision, PRECISIONS)
        if batch_invariant is not None:
            require_bool("batch_invariant", batch_invariant)
        return Settings(
            self.precision if precision is None else str(precision),
            self.batch_invariant if batch_invariant is None else batch_invariant,
        )


DEFAULT_SETTINGS = Settings()
