"""Reading by column gives what reading by row gives."""

from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peerloom.datavault.schema import Field, Stream
from peerloom.datavault.tables import Dialect, RowBlock, RowError, read_rows
from peerloom.datavault.tables.cells import Cells
from peerloom.datavault.tables.delimited.header import CsvHeader
from peerloom.datavault.tables.delimited.reading import read_csv
from peerloom.datavault.tables.rows import CodedColumn, each_row
from peerloom.netflow.base.errors import UsageError
from peerloom.node.imports import Roles, packing
from peerloom.node.imports.batching import RowBatcher
from tests.support.samples import content

FIELDS = (
    Field("x", "float32"),
    Field("n", "int16", default=7),
    Field("pos", "uint8", (2,), default=0),
    Field("say", "text", default="", max_bytes=4),
    Field("at", "timestamp", default=0),
)
STREAM = Stream("play", FIELDS, (Field("won", "bool"),))
VALUES = {
    "x": [0.1, 2, True, 2**62 + 1],
    "n": [None, 1, -3.0],
    "pos": [None, [1, 2], [True, 3.0]],
    "say": [None, "é", ""],
    "at": [None, 5.5, "2024-03-31"],
    "game": ["a", "b"],
    "user": [None, "ann"],
    "done": [False, True, None],
    "won": [None, True, False],
    "_build": [None, "1"],
}
FAULTS = [None, "2", "a\0", -1, 1e39, [1], 2]


def gathered(parts, held=()):
    gatherer = RowBatcher(STREAM, 1, Roles(), episode_id=lambda number: number.to_bytes(16), held=lambda id: held)
    try:
        return [(player, content([batch])) for player, batch in gatherer.batches(parts)], gatherer.counts
    except RowError as error:
        return error.number, str(error)


@st.composite
def blocks(draw):
    rng, rows = draw(st.randoms(use_true_random=True)), draw(st.integers(1, 12))
    keys = ["x", *draw(st.sets(st.sampled_from(list(VALUES)[1:])))]
    columns = {}
    for key in keys:
        weights = [rng.random() ** 4 for _ in VALUES[key]]
        columns[key] = rng.choices(VALUES[key], weights, k=rows)
    if draw(st.booleans()):
        offsets = np.cumsum(rng.choices([1, 2, 0], [20, 2, 1], k=rows)).tolist()
        columns["_offset"] = list(map(rng.choice([int, str]), offsets))
    if draw(st.booleans()):
        columns[rng.choice(list(columns))][rng.randrange(rows)] = rng.choice(FAULTS)
    return RowBlock(range(1, rows + 1), columns)


@settings(max_examples=200)
@given(blocks(), st.sampled_from([(), [(1, 3), (3, 4), (6, 6), (7, 9)]]))
def test_a_block_gives_the_samples_or_the_error_that_its_rows_give(block, held):
    with mock.patch.object(packing, "_BLOCK_ROWS_MIN", 1):
        assert gathered([block], held) == gathered(block.rows(), held)


def test_only_the_offsets_that_the_dataset_lacks_are_imported():
    ((_, (rows, _)),), counts = gathered(
        [RowBlock(range(20), {"x": [0] * 20})], [(9, 20), (1, 3), (3, 4), (5, 5), (6, 8)]
    )
    assert ([offset for _, offset, _, _ in rows], counts["already_held"]) == ([0, 4, 5, 8], 16)


numbers = st.sampled_from(["1", "-0", "007", "1.5", "1,5", "1.500", "1,500", "1e3", "1e999", "true", "", " 2", "1;2"])


@settings(max_examples=200)
@given(st.lists(st.tuples(numbers, numbers), max_size=6), st.sampled_from([None, ".", ","]), st.sampled_from(",;"))
def test_a_column_of_plain_numbers_reads_as_its_cells_do(rows, decimal, delimiter):
    def read():
        lines = [f'"{x}"{delimiter}"{n}"\n' for x, n in [("x", "n"), *rows]]
        try:
            return repr(list(each_row(read_csv(iter(["".join(lines)]), STREAM, decimal))))
        except RowError as error:
            return error.number, str(error)

    with mock.patch.object(Cells, "plain_numbers", return_value=None):
        expected = read()
    assert read() == expected


def coded(column):
    spelled = list(map(repr, column))
    distinct = dict(zip(spelled, column, strict=True))
    return CodedColumn(list(distinct.values()), np.array([list(distinct).index(each) for each in spelled]))


@settings(max_examples=100)
@given(blocks())
def test_coded_columns_give_what_lists_give(block):
    other = RowBlock(block.numbers, {key: coded(column) for key, column in block.columns.items()})
    with mock.patch.object(packing, "_BLOCK_ROWS_MIN", 1):
        assert gathered([other]) == gathered([block])


CELLS = {  # The first two of each are plain.
    "x": ["1", "2.5", "-0.0", "+.5e1", '"1,5"', "1.500", "1e999", "0x10", "nan", "", " 2", "1-", "x", "9" * 20],
    "n": ["3", "-4", "3.0", "3.5", "", "1e2", "40000", "true", '"1"2', "n"],
    "pos": ['"[1,2]"', '"[3, 4.0]"', "1 2", '"[1,2"', '"[[1,2]]"', '"[1 2,3]"', '"[,2]"', '"1[,2]"', '"[1,256]"', ""],
    "say": ["a", '"é,"', '""""', 'a"b', '"a\nb"', '"a\r"', "", " ", "'=1", '"a', "\ufeff", "toolong"],
    "at": ["2024-03-31", "1700000000", "20240331", "45000", "31.03.2024", ""],
    "game": ["a", "a", "b", ""],
    "done": ["false", "0", "1", ""],
    "won": ["", "true", "0", "2"],
    "_offset": [None, None, "", "1.0", "007", "-1", "1e1"],
}


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), st.sampled_from([None, ".", ","]), st.sampled_from(["\n", "\r\n", "\r"]))
def test_a_regular_piece_of_csv_reads_as_its_rows_do(rng, decimal, ending):
    keys = ["x", *rng.sample(list(CELLS)[1:], rng.randrange(5))]
    rng.shuffle(keys)
    rows = [{key: rng.choice(CELLS[key][:2]) for key in keys} for _ in range(5)]
    key = rng.choice(keys)
    rng.choice(rows)[key] = rng.choice(CELLS[key])
    lines = [
        ",".join(str(number) if cell is None else cell for cell in row.values()) for number, row in enumerate(rows)
    ]
    lines.insert(rng.randrange(6), rng.choices([lines[0], "", ",".join(keys), "," * len(keys[1:])], [9, 1, 1, 1])[0])
    pieces = [ending.join(part) + ending for part in ([",".join(keys)], lines[:4], lines[4:])]
    with mock.patch.object(CsvHeader, "regular_block", return_value=None):
        expected = gathered(read_csv(iter(pieces), STREAM, decimal))
    with mock.patch.object(packing, "_BLOCK_ROWS_MIN", rng.choice([1, 16])):
        assert gathered(read_csv(iter(pieces), STREAM, decimal)) == expected


def test_plain_csv_is_read_by_column_and_keeps_its_line_numbers():
    pieces = ["Title\nx,pos,say\n0.5,1 2,a\n", '1.5,"[1,2]",a\n2,"[3,4]",b\n', '3,1 2,"two\n', 'lines"\n4,1 2,c\n']
    blocks = list(read_csv(iter(pieces), STREAM, None))
    assert [list(block.numbers) for block in blocks] == [[3], [4, 5], [6, 8]]
    assert list(map(type, blocks[1].columns.values())) == [np.ndarray, np.ndarray, CodedColumn]


def test_an_exports_header_is_not_mistaken_for_a_title_above_rows_of_words():
    (block,) = read_csv(iter(["say,_episode,_bot\ngo,abc,false\n"]), None, None)
    assert list(block.columns) == ["say", "_episode", "_bot"]


def test_parquet_is_read_in_small_blocks_however_wide_its_undeclared_columns_are(tmp_path):
    frames = pa.FixedSizeListArray.from_arrays(np.zeros(5 * 2**20, np.uint8), 2**20)
    pq.write_table(pa.table({"x": [0] * 5, "frame": frames}), path := tmp_path / "a.parquet")
    assert [len(block.numbers) for block in read_rows(path, "parquet", STREAM, Dialect(), lambda share: None)] == [3, 2]


def test_two_parquet_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([[1], [2]], ["x", "x"]), path := tmp_path / "a.parquet")
    with pytest.raises(UsageError, match="two columns named 'x'"):
        list(read_rows(path, "parquet", STREAM, Dialect(), lambda share: None))
