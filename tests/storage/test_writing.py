"""Whole files and folders, through Arrow's real clients. The account has rights to objects only."""

import itertools
import os
import signal
import threading

import pytest

from tests.buckets.service import KEY, SECRET
from tpuinput import SpecError
from tpuinput._storage import documents, drafts, locks, objects, retries
from tpuinput._storage.places import Place

pytestmark = pytest.mark.usefixtures("impatient")


def read(uri, most=2**30):
    return documents.read_bytes(uri, "config", most)


@pytest.mark.parametrize("name", ["a", "é b/100%25 #1+2.txt", "day=1/o"])
def test_a_file_is_stored_under_its_own_name_and_read_back(bucket, name):
    for content in (b"", os.urandom(300_000)):
        documents.check_writable(bucket.uri(name))
        documents.write_together({bucket.uri(name): content})
        assert bucket.objects() == {name: content} and read(bucket.uri(name)) == content
    assert all(one.status != 403 for one in bucket.requests())


def test_a_secret_may_be_written_as_it_is(s3):
    s3.put({"a": "1"})
    assert read(f"s3://{KEY}:{SECRET}@{s3.uri('a').partition('@')[2]}") == b"1"


def test_what_cannot_be_read_is_named(bucket):
    bucket.put({"folder/a": b"1" * (2**20 + 1)})
    with pytest.raises(SpecError, match="at most 1 MiB"):
        read(bucket.uri("folder/a"), 2**20)
    for name in ("folder", "missing"):
        with pytest.raises(SpecError, match=f"^{bucket.shown(name)}: the config cannot be read"):
            read(bucket.uri(name))
    with pytest.raises(SpecError, match="not a regular file"):
        documents.write_document(bucket.uri("folder"), "")
    with pytest.raises(SpecError, match=r"(?i)cannot be written.*bucket"):
        documents.write_document(bucket.uri("a").replace("bucket-", "none-"), "")


@pytest.mark.parametrize("how", [403, 429, 503, "drop", "lose", "cut"])
def test_one_fault_passes_unseen(bucket, how):
    # The client of GCS sleeps for up to a second after each, so only some requests are spoiled.
    bucket.fail(how, "^PUT", times=1)
    documents.write_document(bucket.uri("a"), "whole")
    bucket.fail(how, "alt=media|^GET .*/a ", times=1)
    assert read(bucket.uri("a")) == b"whole" and bucket.objects() == {"a": b"whole"}


def test_a_lasting_refusal_is_named_and_keeps_the_old_file(bucket):
    bucket.put({"a": "old"})
    bucket.fail(403, "^PUT")
    with pytest.raises(
        SpecError, match=f"^{bucket.shown('a')} cannot be written: .*DENIED"
    ) as info:
        documents.write_document(bucket.uri("a"), "new")
    assert "rights to the bucket's objects" in str(info.value) and KEY not in str(info.value)
    assert bucket.objects() == {"a": b"old"}


def test_a_lasting_outage_is_reported_while_it_lasts_and_then_named(gcs, monkeypatch, caplog):
    monkeypatch.setattr(retries, "WAITS", (0.0,))
    monkeypatch.setattr(retries, "_QUIET", 0)
    gcs.fail(503)
    with pytest.raises(SpecError, match=r"/a cannot be read: UNAVAILABLE: .*503.*2 tries"):
        documents.exists(gcs.uri("a"))
    assert caplog.messages == [
        f"{gcs.shown('a')}: UNAVAILABLE: The proxy answers 503. Trying again."
    ]


def test_a_client_that_has_tried_for_long_enough_is_asked_only_once_more(monkeypatch):
    clock = itertools.count(step=900)
    monkeypatch.setattr(retries.time, "monotonic", lambda: next(clock))

    def request():
        raise OSError("down")

    with pytest.raises(retries.StoreFailure, match=r"down \(2 tries in 1800 s\)"):
        retries.retried(request, "a")


def test_a_file_that_is_replaced_while_it_is_read_is_not_mixed(bucket):
    bucket.put({"a": "old and long"})
    bucket.fail("cut", "alt=media", times=1)
    bucket.fail({"a": b"new, and even longer"}, "alt=media|^GET .*/a ", times=1)
    assert read(bucket.uri("a")) == b"new, and even longer"


def test_a_download_that_breaks_off_is_never_taken_for_the_whole(bucket):
    bucket.put({"a": b"x" * 2**20})
    bucket.fail("cut", "alt=media|^GET .*/a ", times=1)
    bucket.fail(403, "alt=media|^GET .*/a ")
    with pytest.raises(SpecError, match=r"cannot be read: .*DENIED"):
        read(bucket.uri("a"))


def test_an_interrupt_never_publishes_an_empty_file(bucket):
    bucket.put({"a": "old"})
    bucket.delay(0.2)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        objects.put(Place.of(bucket.uri("a")), b"new")
    assert bucket.objects()["a"] in (b"old", b"new")


def test_a_second_ctrl_c_still_lets_a_command_clean_up(monkeypatch):
    monkeypatch.setattr(retries, "_interrupted", threading.Event())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with retries.ended_by_ctrl_c():
            for _ in range(2):
                assert callable(signal.getsignal(signal.SIGINT))
                with pytest.raises(KeyboardInterrupt):
                    signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_no_file_is_replaced_until_all_are_stored(bucket):
    bucket.put(old := {"one/a": b"1", "two/b": b"2"})
    bucket.fail(403, "^PUT .*two/")
    with pytest.raises(SpecError, match=f"^{bucket.shown('two/b')} cannot be written"):
        documents.write_together({bucket.uri(name): b"new" for name in old})
    assert bucket.objects() == old
    bucket.mend()
    documents.write_together({bucket.uri(name): b"new" for name in old})
    assert bucket.objects() == dict.fromkeys(old, b"new")


def test_a_failure_among_several_files_names_those_that_were_replaced(gcs):
    gcs.fail(403, "rewriteTo/.*/o/two")
    with pytest.raises(SpecError, match=f'two cannot be written, though "{gcs.shown("one")}" had'):
        documents.write_together({gcs.uri(name): b"new" for name in ("one", "two")})
    assert gcs.objects() == {"one": b"new"}


def test_a_folder_is_refused_for_an_object_of_its_name_or_no_right_to_delete(bucket):
    bucket.put({"file": ""})
    with pytest.raises(SpecError, match="it is a file"):
        drafts.check_writable_in(Place.of(bucket.uri("file")))
    bucket.fail(403, "^DELETE")
    with pytest.raises(SpecError, match=r"without the right to delete .*\.draft"):
        drafts.check_writable_in(Place.of(bucket.uri("run")))


def drafted(target, files):
    with drafts.drafted_folder(target, "last") as draft:
        for name, content in files.items():
            with objects.naming(target, " cannot be written"):
                objects.put(draft / name, content)


def staged(target, files):
    with drafts.staged_folder(target, "last") as folder:
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


FIRST = {"last": b"1", "data/0-of-2": b"a", "data/1-of-2": b"b"}
SECOND = {"last": b"2", "data/0-of-1": b"ab"}


@pytest.mark.parametrize("write", [drafted, staged])
def test_a_folder_whose_writer_is_cut_off_at_any_request_is_whole_or_can_be_written(gcs, write):
    """A refusal of every later request leaves what a kill would."""
    outcomes = set()
    for count in itertools.count():
        target, prefix = Place.of(gcs.uri(f"out{count}")), f"out{count}/"
        gcs.fail(403, after=count)
        try:
            write(target, FIRST)
        except SpecError as error:
            assert str(error).startswith(str(target)) and "DENIED" in str(error)
        gcs.mend()
        left = gcs.objects(prefix)
        if left == FIRST:
            break
        shown = {name: data for name, data in left.items() if name[0] not in "._"}
        outcomes.add(len(shown))
        if "last" in shown:
            assert shown == FIRST
        else:
            for name in (name for name in left if name.startswith(locks.LEASE_PREFIX)):
                objects.remove(target / name)  # As the next run does, after it has waited.
            write(target, SECOND)
            assert {k: v for k, v in gcs.objects(prefix).items() if k[0] != "."} == SECOND
    assert outcomes >= {0, 2, 3}


@pytest.mark.parametrize("write", [drafted, staged])
@pytest.mark.parametrize("name", ["", "out/"])
def test_a_folder_is_written_once(bucket, write, name):
    write(target := Place.of(bucket.uri(name)), FIRST)
    with pytest.raises(SpecError, match="exists, and is not an empty folder"):
        write(target, SECOND)
    assert bucket.objects(name) == FIRST


def test_a_users_file_beside_a_killed_writers_is_never_removed(gcs):
    there = {"out/_unfinished-0123abcd/data/0": b"", "out/data/0": b"a", "out/notes.txt": b"mine"}
    gcs.put(there | {"file": b"1"})
    for name in ("out", "file"):
        with pytest.raises(SpecError, match="exists"):
            drafted(Place.of(gcs.uri(name)), FIRST)
    assert gcs.objects() == there | {"file": b"1"}


def test_of_two_writers_the_later_fails_and_spoils_nothing(gcs):
    target = Place.of(gcs.uri("out"))
    with pytest.raises(SpecError, match="meanwhile"), drafts.drafted_folder(target, "last") as slow:
        objects.put(slow / "data/0-of-1", b"slow")
        drafted(target, FIRST)
        objects.put(slow / "last", b"slow")
    assert gcs.objects("out/") == FIRST


def test_a_writer_that_finishes_while_another_publishes_is_refused(gcs, monkeypatch):
    target, copy = Place.of(gcs.uri("out")), objects.copy

    def meanwhile(source, to):
        if to.name == "last":
            monkeypatch.setattr(objects, "copy", copy)
            with pytest.raises(SpecError, match="Another run"):
                drafted(target, SECOND)
        copy(source, to)

    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(objects, "copy", meanwhile)
    drafted(target, FIRST)
    assert gcs.objects("out/") == FIRST


def test_a_block_that_fails_leaves_nothing(bucket):
    with pytest.raises(KeyError), drafts.drafted_folder(Place.of(bucket.uri("out")), "a") as draft:
        objects.put(draft / "a", b"1")
        raise KeyError
    with pytest.raises(KeyError), drafts.staged_file(Place.of(bucket.uri("file"))) as path:
        path.write_text("half")
        raise KeyError
    assert not bucket.objects()


def test_folders_that_no_marker_stands_for_are_listed(bucket):
    bucket.put({"run/a/1": "", "run/b": "", "running": ""})
    assert objects.names_in(Place.of(bucket.uri("run"))) == ["a", "b"]
    assert objects.files_in(Place.of(bucket.uri())) == ["run/a/1", "run/b", "running"]


def test_a_store_with_real_folders_is_written_by_moving():
    folder = Place.of("mock:///deep/out")
    staged(folder, FIRST)
    assert {name: objects.get(folder / name) for name in objects.files_in(folder)} == FIRST
