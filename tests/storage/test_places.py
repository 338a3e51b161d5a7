import os
import pickle
from pathlib import Path

import pytest

from tpuinput import SpecError
from tpuinput._storage.places import Place, shown


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("gs://b/x/", "gs://b/x"),
        ("gs://anonymous@b/x?scheme=http&endpoint_override=h:1", "gs://b/x"),
        ("s3://KEY:se%2Fcret@b/x?region=r", "s3://b/x"),
        ("s3://KEY:se/cr+et@b/x", "s3://b/x"),
        ("s3://KEY:12/cret@b/x", "s3://b/x"),
        ("s3://KEY:se@cret@b/x", "s3://b/x"),
        ("gs://b/user@home/day_?.csv", "gs://b/user@home/day_?.csv"),
        ("gs://b/time=12:30/a@b", "gs://b/time=12:30/a@b"),
        ("hdfs://host:8020/user@home", "hdfs://host:8020/user@home"),
        (
            "abfss://box@account.dfs.core.windows.net/x?sv=1&sig=S",
            "abfss://account.dfs.core.windows.net/x",
        ),
        (Path("gs://b/x"), "gs://b/x"),
        ("file:///data/x", "/data/x"),
        ("data/a:b@c?d=e", "data/a:b@c?d=e"),
    ],
    ids=str,
)
def test_a_place_is_shown_without_credentials_or_options(given, expected):
    assert shown(given) == expected
    assert "cret" not in repr(Place.of(given))


def test_a_name_in_a_folder_keeps_the_folders_credentials():
    folder = Place.of("s3://K:S@b/job/config.toml?region=r").parent
    assert folder.resolve("../words/a.txt").full == "s3://K:S@b/words/a.txt?region=r"
    assert folder.resolve("gs://c/a.txt").full == "gs://c/a.txt"
    assert folder.resolve("/words/a.txt").full == "/words/a.txt"
    assert Place.of("config.toml").parent.resolve("a.txt").full == os.path.abspath("a.txt")
    assert pickle.loads(pickle.dumps(folder)) == folder


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("gs://user:SECRET@b/x", "username"),
        ("gs://anonymous@b/x?token=SECRET", "token"),
        ("s3://KEY:SECRET@b b/x?region=r&endpoint_override=127.0.0.1:1", "parse"),
        ("nothing://KEY:SECRET@b/x?key=SECRET", "nothing"),
        ("gs://", "names no bucket"),
    ],
)
def test_a_uri_that_cannot_be_opened_is_named_without_its_secret(uri, cause):
    with pytest.raises(SpecError, match=cause) as caught:
        assert Place.of(uri).system
    assert "SECRET" not in str(caught.value) and caught.value.__cause__ is None
