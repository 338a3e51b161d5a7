import io
import os
import random
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.conftest import ROOT
from tests.pack.test_kernel_builds import QUICK_SANITIZE, SANITIZE
from tests.samples import SHOP, config_of, example, rows_of, tfrecord, written
from tpuinput import Error

NAMES = ("_config/words", "_sources/decoders", "_parse/cells", "_analysis/offline/native")
NAMES += ("_parse/derived/native",)
FOLDERS = [ROOT / "tpuinput" / name for name in NAMES]
PARQUET = ROOT / "tpuinput/_sources/parquet/native"
APART = ("binding", "slices")  # The one needs Python, and the other a file.
SEEDS = [
    b'a,b\r\n1,"x\n""y"\n\n,\n 2 , "z" \n',
    b"1::2\t3\n",
    b'{a,"b\\"c"}\xfearray([1., 2.], dtype=f)',
    b"[np.str_('\\u00e9'), b'\\xff']\xfe[\"\\ud83d\\ude00\"]\xfe(1,)",
    b"80000000\xfe12345678\xfe0x1F\xfe-9223372036854775808\xfe260.0\xfe1e-3\xfetrue\xfe18446744073709551615",
    b"[10, 20]\xfe['a', \"b\"]\xfe1|2||3",
    b"2024-02-29\xfe1900-03-01\xfe20240506T213000,5-0530\xfe2024-05-06 21:30 UTC\xfe-1.5\xfe0.1234",
    b"7\xfe-12\xfe\xfe999999999999999999",
    example(a=[1, -1], b=[0.5]) + b"\xfe" + example(a=[b"word"], c=[]),
]


def build(program, compiler, *options):
    sources = [path for one in FOLDERS for path in one.glob("*.cc") if path.stem not in APART]
    sources += [ROOT / "tests/parse/fuzz.cc", PARQUET / "pages.cc"]
    sources += [f"-I{folder}" for folder in (*FOLDERS, PARQUET)]
    command = [compiler, "-std=c++17", "-D_GLIBCXX_ASSERTIONS", *options, *sources, "-o", program]
    subprocess.run(command, check=True, timeout=600)
    return program


def test_mangled_seeds_under_gccs_sanitizers(tmp_path):
    program = build(tmp_path / "fuzz", "g++", *QUICK_SANITIZE, ROOT / "tests/parse/fuzz_main.cc")
    rng, alphabet, inputs = random.Random(0), b"".join(SEEDS), bytearray()
    for _ in range(2000):
        content = bytearray(rng.choice(SEEDS))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.randrange(9)] = rng.choices(alphabet, k=rng.randrange(3))
        if rng.random() < 0.3:
            del content[rng.randrange(len(content) + 1) :]
        inputs += bytes([2 + len(content)]) + rng.randbytes(2) + content
    done = subprocess.run([program], input=inputs, capture_output=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, b"2000 inputs\n"), done.stderr[-4000:]


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("clang++"), reason="libFuzzer comes with clang")
def test_libfuzzer_finds_nothing(tmp_path):
    fuzzer = build(tmp_path / "fuzz", "clang++", *SANITIZE, "-fsanitize=fuzzer", "-O1", "-g")
    (tmp_path / "seeds").mkdir()
    for number, seed in enumerate(SEEDS):
        written(tmp_path / "seeds", b"\x34\x41" + seed, str(number))
    seconds = int(os.environ.get("TPUINPUT_FUZZ_SECONDS", 30))
    command = [fuzzer, "seeds", "-seed=1", "-max_len=256", f"-max_total_time={seconds}"]
    # `timeout` also keeps this process's peak memory out of libFuzzer's count of its own.
    run = subprocess.run(
        ["timeout", str(seconds + 300), *command], cwd=tmp_path, capture_output=True
    )
    print(run.stderr[-3000:].decode(errors="replace"))
    assert run.returncode == 0


def sample(kind):
    if kind == "text":
        return b'title\nlabel,user id,tags,age\n1,7,"a|b",3.5\n0,[8],c,\n1,,,2\n'
    if kind == "json":
        return b'{"label": 1, "user id": [7], "tags": "a|b", "age": 3.5}\n' * 3
    row = {"label": [1.0], "user id": [7, 8], "tags": [b"a|b"], "age": [3]}
    if kind in ("example", "batched"):
        return example(**row)
    if kind == "npz":
        np.savez(sink := io.BytesIO(), **{name: [values] for name, values in row.items()})
        return sink.getvalue()
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.Table.from_pylist([row] * 3), sink, store_schema=False)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("kind", ["text", "json", "example", "batched", "parquet", "npz"])
def test_a_mangled_file_gives_rows_or_our_error(tmp_path, kind):
    rng, config, refused = (
        random.Random(0),
        config_of(tmp_path, SHOP + "batched_records = true" * (kind == "batched")),
        0,
    )
    trials = int(os.environ.get("TPUINPUT_FUZZ_FILES", 200))
    for _ in range(trials):
        content = bytearray(sample(kind))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content))
            new = rng.choice([rng.randrange(256), *b'",\t\r\n\0 ']).to_bytes()
            content[at : at + (1 if kind != "text" else rng.randrange(9))] = new
        path = written(
            tmp_path,
            tfrecord([bytes(content)]) if kind in ("example", "batched") else bytes(content),
        )
        try:
            rows_of(config, path, num_threads=1)
        except Error:
            refused += 1
    assert 0 < refused < trials
