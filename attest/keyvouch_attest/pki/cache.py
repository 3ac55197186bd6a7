"""Memory of signatures already checked. Dates, revocation and root trust are checked anew."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")

# Renewals come round in turn, so a cache smaller than the fleet would never hit.
FLEET = 131_072
SHARED = 4_096
_ENCODINGS = 4

_caches: list["Cache[Any]"] = []


class Cache(Generic[V]):
    """Results by the digest of their input. Put only what a trusted root vouches for.

    Anyone can re-encode a signed item without end (white space, padding, the other ECDSA s).
    Room is therefore counted by signed content, whose encodings displace only each other.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: dict[Hashable, V] = {}
        self._encodings: OrderedDict[Hashable, tuple[Hashable, ...]] = OrderedDict()
        self._lock = threading.Lock()
        self.get: Callable[[Hashable], V | None] = self._values.get
        _caches.append(self)

    def put(self, digest: Hashable, content: Hashable, value: V) -> V:
        with self._lock:
            digests = (digest, *(old for old in self._encodings.pop(content, ()) if old != digest))
            self._encodings[content], dropped = digests[:_ENCODINGS], digests[_ENCODINGS:]
            if len(self._encodings) > self._capacity:
                dropped += self._encodings.popitem(last=False)[1]
            for old in dropped:
                self._values.pop(old, None)
            self._values[digest] = value
        return value

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._encodings.clear()


def clear_caches() -> None:
    for cache in _caches:
        cache.clear()
