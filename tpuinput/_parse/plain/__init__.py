"""The fast path, for blocks whose columns all store numbers or lists of them.

Such data goes from the file to the kernel in three native calls, with no Python for each column.
Each call gives up at anything unusual. The general path then takes that block and raises any error,
so no rule or message exists twice.

    Call                               Gives           Falls back to      Compared by
    _sources/parquet/native            Arrow columns   pyarrow            test_parquet_decoder.py
    _sources/decoders/slices.cc (IPC)  Arrow columns   pyarrow            ipc/test_numbers.py
    _parse/plain                       a ColumnTable   features.rows_of   test_plain.py
    _batch/rows/reordering.cc          a step's rows   NumPy              test_rows.py

It serves Arrow, Parquet and tables in memory, and `prepare` writes such files. These take the
general path:

- A config with `missing`, `keep`, `split_by` (unless prepared), joins, the "standard" transform,
  weights, words, derived features, or several columns or a position for one feature.
- Ids stored as floats, a null in a list, or a column from a struct or a folder's name.
"""
