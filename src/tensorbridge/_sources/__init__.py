"""Reading what came: a backend's array, an object with an array protocol, a table or a literal."""

from ._for_target import for_target
from ._readers import backend_of, is_array, open_view, reader_of

__all__ = ["backend_of", "for_target", "is_array", "open_view", "reader_of"]
