import farmhash
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuinput
from tests.samples import one_feature, written, xs_of
from tpuinput._storage import encodings

pytestmark = pytest.mark.usefixtures("small_blocks")
SIZE = 2**31 - 1


def ids(*words):
    return [farmhash.fingerprint64(word) % SIZE for word in words]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("ascii_rows", [0, 400])
def test_marks_outside_ascii_work_in_every_encoding(tmp_path, encoding, ascii_rows):
    data = "missing=['néant']\ndelimiter='§'"
    config = one_feature(tmp_path, "parse='hash'\nseparator='·'", data, size=SIZE)
    text = "y§x\n" + "1§a\n" * ascii_rows + "1§thé·café\n2§néant\n3§néants·÷\n"
    expected = [ids("a")] * ascii_rows + [ids("thé", "café"), [], ids("néants", "÷")]
    assert xs_of(config, written(tmp_path, text.encode(encoding)), size=64) == expected


@pytest.mark.filterwarnings("ignore:shuffle=True can draw")
def test_latin_1_can_be_entered_in_the_middle(tmp_path):
    config, words = (
        one_feature(tmp_path, "parse='hash'", size=SIZE),
        [f"„thé {n}€" for n in range(99)],
    )
    path = written(tmp_path, ("é,x\n" + "".join(f"ß,{word}\n" for word in words)).encode("cp1252"))
    hosts = [xs_of(config, path, shuffle=True, num_hosts=3, host_index=host) for host in range(3)]
    assert sorted(row for rows in hosts for row in rows) == sorted(map(ids, words))


@pytest.mark.parametrize("form", ["x,y\n{}", "{}"], ids=["csv", "jsonl"])
@pytest.mark.parametrize("rows", [1, 400])
@pytest.mark.parametrize("bad", [b"th\xe9", b"\xff", b"\x81", b"\xc3"])
def test_a_bad_byte_in_utf8_is_an_error_with_its_line(tmp_path, monkeypatch, form, rows, bad):
    monkeypatch.undo()
    line = b"%s,1\n" if "," in form else b'{"x": "%s"}\n'
    text = form.encode().replace(b"{}", line % "café".encode() * rows + line % bad + line % b"a")
    number = rows + 1 + ("," in form)
    with pytest.raises(tpuinput.BatchError, match=f"line {number}: .* set encoding") as caught:
        xs_of(one_feature(tmp_path, "parse='hash'"), written(tmp_path, text))
    assert caught.value.row == number


def test_text_that_changes_its_encoding_after_its_head_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(encodings, "HEAD_BYTES", 100)
    config, start = one_feature(tmp_path, "parse='hash'", size=SIZE), b"x,y\n" + b"a,1\n" * 99
    assert xs_of(config, written(tmp_path, start + "thé,1\n".encode()))[-1] == ids("thé")
    path = written(tmp_path, start + b"th\xe9,1\n")
    with pytest.raises(tpuinput.BatchError, match=r'line 101: .*encoding .* "cp1252"'):
        xs_of(config, path)
    assert xs_of(one_feature(tmp_path, "parse='hash'", "encoding='cp1252'", SIZE), path)[-1] == ids(
        "thé"
    )
    with pytest.raises(tpuinput.BatchError, match="line 101"):
        xs_of(config, written(tmp_path, start.replace(b"a", b"\xe9", 1) + "thé,1\n".encode()))


def test_movielens_as_latin_1_and_as_excel_saves_unicode_text(tmp_path, data_dir, monkeypatch):
    monkeypatch.undo()
    config = one_feature(tmp_path, "parse='hash'\ncolumn='title'\nlists=false", size=SIZE)
    text = (
        (data_dir / "movielens/movies.csv")
        .read_text()
        .encode("latin-1", "ignore")
        .decode("latin-1")
    )
    found = [
        xs_of(config, written(tmp_path, text.encode(name), name), size=4096)
        for name in ("utf-8", "latin-1", "utf-16")
    ]
    assert found[0] == found[1] == found[2] and ids("Misérables, Les (1995)") in found[0]


@given(
    st.lists(
        st.sampled_from(["a", "thé", "東京", "€€€", "Москва", "😀😀", "\x01", "©®™"]), min_size=1
    ),
    st.sampled_from(",\t§\x01"),
    st.sampled_from([1, 40]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_the_encoding_that_is_found_gives_the_text_back(words, delimiter, repeats, encoding):
    text = "".join(f"{n}{delimiter}{word}\n" for n, word in enumerate(words * repeats))
    stored = text.encode(encoding)
    assert stored.decode(encodings.encoding_of(stored)).removeprefix("\ufeff") == text
