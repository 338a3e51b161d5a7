import pytest


@pytest.fixture
def small_ranges(monkeypatch):
    """Makes a file of some kilobytes take many requests, as one of gigabytes does."""
    from tpuinput._sources import arrow, blocks
    from tpuinput._storage.remote import ahead, downloads

    for name in ("TINY_BYTES", "SMALL_BYTES", "GAP_BYTES"):
        monkeypatch.setattr(downloads, name, 0)
    monkeypatch.setattr(downloads, "MISS_BYTES", 2**12)
    monkeypatch.setattr(downloads, "STEP_BYTES", (2**13, 2**14))
    monkeypatch.setattr(downloads, "DEEP_BYTES", 2**16)
    monkeypatch.setattr(ahead, "LEAST_BYTES", 2**14)
    monkeypatch.setattr(arrow, "_SMALL_BATCH_BYTES", 2**12)
    monkeypatch.setattr(blocks, "PIECE_BYTES", 2**13)
