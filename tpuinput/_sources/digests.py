"""Tells a file's content from another's by its size and some pieces, wherever it is stored."""

import zlib

import numpy as np

from tpuinput._sources import _decoders
from tpuinput._sources.memory import HeldTable
from tpuinput._storage.files import File, cached_by_file

SAMPLE_BYTES = 2**16
_SAMPLES, _FEWEST_SAMPLES = 128, 4  # Of all the files together, and of each.


def samples_for(num_files: int) -> int:
    """Returns the pieces to take of each file."""
    return max(_SAMPLES // num_files, _FEWEST_SAMPLES)


@cached_by_file
def sampled_digest(file: File, samples: int) -> int:
    if isinstance(file, HeldTable):
        return zlib.crc32(file.sample(0), file.size % 2**32)
    digest, last = zlib.crc32(b"%d" % file.size), max(file.size - SAMPLE_BYTES, 0)
    count = min(samples, -(-file.size // SAMPLE_BYTES))
    starts = [last * number // max(count - 1, 1) for number in range(count)]
    if download := file.download([(start, start + SAMPLE_BYTES) for start in starts]):
        download.start(is_due=True)
    with file.reading(), file.open_stored(download) as stored:
        for start in starts:
            sample = stored.read_at(SAMPLE_BYTES, start)
            digest = _decoders.crc32c(np.frombuffer(sample, np.uint8), digest)
    return digest
