"""Parquet.

We decode numbers, text and lists of either ourselves, because pyarrow's reader cannot release a
column's pages between blocks, and takes about three times as long on lists. Snappy is ours too,
because Arrow's can be reached only through Python, once for each page. Zstandard, gzip and Brotli
are reached that way. Arrow decodes a row group that has LZ4, a delta or byte-stream-split encoding,
or a null in a list.

Each lane of a shuffle needs every column's dictionary and current page. It keeps them if they fit
in 16 MiB together with its block. Otherwise it takes blocks of 16 MiB, and rereads them for each
block. If they pass 96 MiB, a block is a sixth of their size, so that rereading stays cheap. This
budget covers the columns that we decode, in local files. Other columns and remote files keep all
their pages.
"""
