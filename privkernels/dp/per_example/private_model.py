"""Models that version 0.1.0 pickled name this function here."""

from ..stand_in import _plain_forward

__all__ = ["_plain_forward"]
