"""Arrays that span processes.

Such an array is a global shape, and the boxes of it that this process holds. A target is the boxes that this process
must hold. If each of those lies inside what is held, the conversion is an ordinary one of each piece. So nothing here
communicates, or needs to know which rank of one framework is which process of another.
"""

from ._conversion import Assembling, Engine, check_example, is_split, open_distributed
from ._hooks import Sharding, sharding_of, spans_processes

__all__ = [
    "Assembling",
    "Engine",
    "Sharding",
    "check_example",
    "is_split",
    "open_distributed",
    "sharding_of",
    "spans_processes",
]
