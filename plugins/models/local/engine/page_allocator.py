"""Allocates the pages of the key-value cache, and indexes cached prefixes for reuse."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Sequence

from si2ca.core.text.prefixes import get_common_prefix_length

PAGE_TOKENS = 64
"""The number of tokens in a page."""


def count_pages(token_count: int) -> int:
    """Return the number of pages needed for `token_count` tokens."""
    return -(-token_count // PAGE_TOKENS)


class PageAllocator:
    """Reference-counts pages, and evicts the least recently used prefix when pages run out."""

    def __init__(self, page_count: int) -> None:
        # A stack reuses recent pages, so memory that is never needed is never touched.
        self._free_pages = list(reversed(range(page_count)))
        self._reference_counts = Counter[int]()
        self._prefixes = OrderedDict[tuple[int, ...], list[int]]()
        self._sorted_prefixes: list[tuple[int, ...]] = []

    def allocate_pages(self, page_count: int) -> list[int] | None:
        """Return `page_count` unused pages, or None if there are too few even after eviction."""
        while len(self._free_pages) < page_count and self._prefixes:
            self._evict_prefix(next(iter(self._prefixes)))
        if len(self._free_pages) < page_count:
            return None
        pages = [self._free_pages.pop() for _ in range(page_count)]
        self.retain_pages(pages)
        return pages

    def retain_pages(self, pages: Sequence[int]) -> None:
        self._reference_counts.update(pages)

    def release_pages(self, pages: Sequence[int]) -> None:
        self._reference_counts.subtract(pages)
        self._free_pages += [page for page in pages if not self._reference_counts[page]]

    def cache_prefix(self, tokens: Sequence[int], pages: Sequence[int]) -> None:
        """Retain the pages that contain `tokens` until they are evicted."""
        prefix = tuple(tokens)
        if not prefix or prefix in self._prefixes:
            return
        self._prefixes[prefix] = list(pages[: count_pages(len(prefix))])
        self.retain_pages(self._prefixes[prefix])
        index = bisect_left(self._sorted_prefixes, prefix)
        self._sorted_prefixes.insert(index, prefix)
        if index and prefix[: len(predecessor := self._sorted_prefixes[index - 1])] == predecessor:
            self._evict_prefix(predecessor)

    def _evict_prefix(self, prefix: tuple[int, ...]) -> None:
        del self._sorted_prefixes[bisect_left(self._sorted_prefixes, prefix)]
        self.release_pages(self._prefixes.pop(prefix))

    def find_prefix(self, tokens: Sequence[int]) -> tuple[int, list[int]]:
        """Return the length and the pages of the longest cached prefix of `tokens`."""
        # In sorted order, the entry with the longest common prefix is adjacent.
        index = bisect_left(self._sorted_prefixes, tuple(tokens))
        neighbors = self._sorted_prefixes[max(index - 1, 0) : index + 1]
        length, prefix = max(
            ((get_common_prefix_length(prefix, tokens), prefix) for prefix in neighbors),
            default=(0, ()),
        )
        if not length:
            return 0, []
        self._prefixes.move_to_end(prefix)
        return length, self._prefixes[prefix][: count_pages(length)]
