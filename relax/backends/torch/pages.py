"""Keeps account of the KV cache's pages: which are held, and which can be found again by their tokens."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

PAGE_TOKENS = 16
# Padding and finished rows write here. It is never handed out.
NULL_PAGE = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def prefix_hashes(tokens: Sequence[int], salt: str) -> list[bytes]:
    """For each full page, a hash of all the tokens up to its end."""
    digest, hashes = hashlib.sha256(hashlib.sha256(salt.encode()).digest()), []
    for page in np.array(tokens[: len(tokens) // PAGE_TOKENS * PAGE_TOKENS], np.int64).reshape(-1, PAGE_TOKENS):
        digest.update(page.tobytes())
        hashes.append(digest.digest())
    return hashes


class PagePool:
    """A page is held by rows, idle or free. An idle page keeps its keys until it is needed, the oldest going first."""

    def __init__(self, pages: int, most_idle: int) -> None:
        self.capacity, self._most_idle = pages - 1, most_idle
        self.holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._free: list[int] = []
        self._highest = NULL_PAGE  # The pages above it were never used, so on a CPU they take no memory.
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle) + self.capacity - self._highest

    def take(self, count: int) -> list[int]:
        assert count <= self.available
        pages = []
        for _ in range(count):
            if not self._free and self._highest < self.capacity:
                self._highest += 1
                self._free.append(self._highest)
            elif not self._free:
                self._evict()
            pages.append(self._free.pop())
        self.share(pages)
        return pages

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1

    def give_back(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A page is of no use without those before it, so the last is evicted first.
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self._hash_of:
                self._idle[page] = None
            else:
                self._free.append(page)
        while len(self._idle) > self._most_idle:
            self._evict()

    def publish(self, hashes: Sequence[bytes], pages: Sequence[int]) -> None:
        """Lets `find` return these pages, which are full and never written again."""
        for prefix, page in zip(hashes, pages, strict=False):
            if prefix not in self._page_of and page not in self._hash_of:
                self._page_of[prefix], self._hash_of[page] = page, prefix

    def find(self, hashes: Sequence[bytes]) -> list[int]:
        """The pages of the longest prefix that is cached."""
        pages = []
        for prefix in hashes:
            if prefix not in self._page_of:
                break
            pages.append(self._page_of[prefix])
        return pages

    def drop_idle(self) -> None:
        while self._idle:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        self._free.append(page)
