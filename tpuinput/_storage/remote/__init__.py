"""Reading from a bucket, where each request takes tens of milliseconds.

    File                    To count its rows               To read them
    any, up to 512 KiB      one download serves both
    Parquet                 the footer                      the needed columns of each row group
    an Arrow shard of ours  the footer                      each record batch
    other Arrow files       each record batch's header, or  the needed columns
                            all of batches under 128 KiB
    .npz                    the arrays' headers             the needed arrays, after one pass for
                                                            their checksums
    text, JSON Lines,       all of it; only the headers of  from the nearest seek point
    TFRecord, Arrow stream  a stream's large record batches

Opening a file takes one request on S3 and two on GCS. There the second starts a download of the
whole object, which Arrow cannot be told to skip. We take its first bytes and leave the rest unread,
so up to 128 files each hold a socket. `downloads.py` has the sizes of requests and their memory.
"""

REQUESTS_AT_ONCE = 64
