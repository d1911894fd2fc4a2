import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from metaphor.engines.local.prefix_tree import PrefixTree, count_tree_nodes

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8).map(sorted)


def get_visible_tokens(tree, nodes, max_segment_size):
    """Return the tokens that each node attends to, reading the page table as an attention kernel does."""
    visible_tokens = []
    for start, size in zip(*tree.split_segments(nodes, max_segment_size), strict=True):
        page_table_row, first_position = (
            tree.page_table[tree.sequence_indices[nodes[start]]],
            tree.positions[nodes[start]],
        )
        assert size <= max_segment_size
        visible_tokens += [tuple(tree.tokens[page_table_row[: first_position + offset + 1]]) for offset in range(size)]
    return visible_tokens


def get_prefixes(sequences):
    return {tuple(sequence[:length]) for sequence in sequences for length in range(1, len(sequence) + 1)}


@given(SEQUENCES, st.integers(1, 5), st.data())
def test_each_distinct_prefix_is_one_node(sequences, max_segment_size, data):
    tree = PrefixTree(sequences, [0] * len(sequences))
    visible_tokens = get_visible_tokens(tree, np.arange(tree.size), max_segment_size)
    assert sorted(visible_tokens) == sorted(get_prefixes(sequences))
    assert [visible_tokens[leaf] for leaf in tree.get_leaves()] == list(map(tuple, sequences))
    assert count_tree_nodes(sequences[::-1]) == len(visible_tokens)
    rows = data.draw(st.lists(st.integers(0, len(sequences) - 1), min_size=1))
    path_nodes = np.flatnonzero(tree.find_path_nodes(np.array(rows)))
    expected = get_prefixes(sequences[row] for row in rows)
    assert sorted(get_visible_tokens(tree, path_nodes, max_segment_size)) == sorted(expected)


@given(SEQUENCES, st.integers(1, 5), st.data())
def test_appended_token_sees_only_its_own_sequence(sequences, max_segment_size, data):
    tree = PrefixTree(sequences, [2] * len(sequences))
    expected = [list(sequence) for sequence in sequences]
    for offset in (10, 20):
        rows = sorted(data.draw(st.sets(st.integers(0, len(sequences) - 1), min_size=1)))
        for row in rows:
            expected[row].append(offset + row)
        nodes = tree.append_tokens(rows, [offset + row for row in rows])
        assert get_visible_tokens(tree, nodes, max_segment_size) == [tuple(expected[row]) for row in rows]
