"""Page allocation and prefix caching."""

from hypothesis import given
from hypothesis import strategies as st

from si2ca._plugins.models.local.engine.page_allocator import PageAllocator, count_pages
from si2ca.core.text.prefixes import get_common_prefix_length

runs = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 70)), min_size=1, max_size=4)
sequences = runs.map(
    lambda runs: [token for token, repeat_count in runs for _ in range(repeat_count)]
)


@given(st.lists(sequences, max_size=8), sequences)
def test_longest_cached_prefix_is_found_and_no_page_leaks(cached_sequences, query_tokens):
    allocator = PageAllocator(50)
    for tokens in cached_sequences:
        pages = allocator.allocate_pages(count_pages(len(tokens)))
        allocator.cache_prefix(tokens, pages)
        allocator.release_pages(pages)
    length, prefix_pages = allocator.find_prefix(query_tokens)
    assert length == max(
        (get_common_prefix_length(tokens, query_tokens) for tokens in cached_sequences), default=0
    )
    assert len(prefix_pages) == count_pages(length)
    assert sorted(allocator.allocate_pages(50)) == list(range(50))
    assert allocator.allocate_pages(1) is None
