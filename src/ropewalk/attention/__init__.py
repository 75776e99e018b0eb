"""Methods, which change the distance at which a query sees a key, and attention under them."""

from ropewalk.attention.call import attend
from ropewalk.attention.nearfar import NearFar

__all__ = ["NearFar", "attend"]
