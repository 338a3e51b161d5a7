import farmhash
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import one_feature, written, xs_of
from tpuinput._storage.encodings import wide_encoding

pytestmark = pytest.mark.usefixtures("small_blocks")
SIZE = 2**31 - 1


def ids(*words):
    return [farmhash.fingerprint64(word) % SIZE for word in words]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("ascii_rows", [0, 400])
def test_marks_outside_ascii_work_in_every_encoding(tmp_path, encoding, ascii_rows):
    data = "missing=['néant']\ndelimiter='§'"
    config = one_feature(tmp_path, "parse='hash'\nseparator='·'", data, size=SIZE)
    text = "y§x\n" + "1§a\n" * ascii_rows + "1§thé·café\n2§néant\n3§néanté·÷\n"
    expected = [ids("a")] * ascii_rows + [ids("thé", "café"), [], ids("néanté", "÷")]
    assert xs_of(config, written(tmp_path, text.encode(encoding)), size=64) == expected


def test_a_latin_separator_may_first_come_late_or_pass_for_utf8(tmp_path, monkeypatch):
    monkeypatch.undo()
    config = one_feature(tmp_path, "parse='hash'\nseparator='·'", size=SIZE)
    path = written(tmp_path, ("x,y\n" + "a,1\n" * 999 + "CAFÉ·TEA,1\nb·c,1\n").encode("cp1252"))
    assert xs_of(config, path, size=1024)[-2:] == [ids("CAFÉ", "TEA"), ids("b", "c")]


@pytest.mark.parametrize("separator", ["|", "·"])
def test_latin_1_may_start_late_and_mix_with_utf8_in_one_cell(tmp_path, separator):
    config = one_feature(tmp_path, f"parse='hash'\nseparator='{separator}'", size=SIZE)
    mixed = "„Fuß“".encode("cp1252") + f"{separator}東京{separator}÷,1\n".encode()
    path = written(tmp_path, b"x,y\n" + b"a,1\n" * 400 + b"th\xe9,1\n" + mixed + "ķ,1\n".encode())
    assert xs_of(config, path, size=64)[-3:] == [ids("thé"), ids("„Fuß“", "東京", "÷"), ids("ķ")]


@given(
    st.lists(
        st.sampled_from(["a", "thé", "東京", "€€€", "Москва", "😀😀", "\x01", "©®™"]), min_size=1
    ),
    st.sampled_from(",\t§\x01"),
    st.sampled_from([1, 40]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
)
def test_the_encoding_that_is_found_gives_the_text_back(words, delimiter, repeats, encoding):
    text = "".join(f"{n}{delimiter}{word}\n" for n, word in enumerate(words * repeats))
    stored = text.encode(encoding)
    assert stored.decode(wide_encoding(stored) or "utf-8-sig") == text


@pytest.mark.parametrize("shuffle", [False, True])
def test_latin_1_with_marks_beyond_ascii_gives_the_ids_of_utf_8(tmp_path, shuffle):
    feature, data = "parse='hash'\nseparator='·'", "missing=['néant']\ndelimiter='§'"
    config, text = one_feature(tmp_path, feature, data), "x§y\n" + "café·thé§1\nnéant§2\n" * 9
    both = (written(tmp_path, text.encode(name), name) for name in ("utf-8", "latin-1"))
    ours, theirs = (sorted(xs_of(config, path, shuffle=shuffle, size=18)) for path in both)
    assert ours == theirs and list(map(len, ours)) == [0] * 9 + [2] * 9
