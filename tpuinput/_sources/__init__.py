"""One module for each format, and one for tables in memory. All give Arrow columns.

A source yields `Block`s, whose `load` does the costly work on any thread. A seek point is a row at
which reading can begin. The shuffle and a resumed reader both rely on them.

    Format                                                      Seek points
    Uncompressed TFRecord, .npz, UTF-8 or 8-bit text            Almost anywhere
    Uncompressed Arrow files and local Arrow streams            Almost anywhere
    Uncompressed batched records                                Each record
    Parquet                                                     Each row group
    Compressed Arrow files                                      Each record batch
    Compressed text, .npz and TFRecord; other Arrow streams     Only the start
    Text in any other encoding                                  Only the start

    Format                         What is verified by checksum
    A shard from `prepare`         Every byte that is read, before it is decoded (`checksums.py`)
    Other Parquet                  Each page that has a checksum
    TFRecord                       Each record
    .npz                           Each needed array, whole, before any of its rows is used
    gzip, bzip2, zstd              The stream's checksum, if it has one, at the file's end
    Other Arrow files, plain text  Nothing: they have no checksum

A truncated file is an error, except where the format keeps no trace of the cut: plain text cut in
or after a line's last cell, plain TFRecord cut between records, and an Arrow stream cut between
record batches.
"""
