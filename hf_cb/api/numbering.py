"""Ids for requests that bring none."""

from __future__ import annotations

from collections.abc import Hashable
from numbers import Integral

from ..core.request import Request


class Numbering:
    """A request's number is its place in the order of arrival, or the next that no other has."""

    def __init__(self) -> None:
        self.arrivals = 0
        self._taken: set[int] = set()  # only numbers that are still to come
        self._lowest = 0  # no number from `arrivals` up to here is free

    def id_of(self, request: object) -> Hashable:
        if isinstance(request, Request) and request.id is not None:
            return request.id
        self._lowest = max(self._lowest, self.arrivals)
        while self._lowest in self._taken:
            self._lowest += 1
        return self._lowest

    def count(self, id: Hashable) -> None:
        """Take note of a request that has arrived."""
        self._taken.discard(self.arrivals)
        self.arrivals += 1
        if isinstance(id, Integral) and int(id) >= self.arrivals:
            self._taken.add(int(id))
