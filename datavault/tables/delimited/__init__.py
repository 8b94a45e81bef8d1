"""CSV. An array is one cell of JSON; on reading, it may also be a column for each value, such as `board_0`."""
