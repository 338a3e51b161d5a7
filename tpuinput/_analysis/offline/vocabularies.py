"""`build_vocabularies`: writes a config's vocabulary files."""

import codecs
import os
from collections.abc import Sequence
from typing import Any

from tpuinput._config.loading import load_with
from tpuinput._config.model import vocabularies_of
from tpuinput._config.vocabulary import Vocabulary, with_contents
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._spec.topology import Topology, num_sparsecores
from tpuinput._storage.documents import PathLike, check_writable, write_together
from tpuinput._storage.encodings import is_utf8


def build_vocabularies(
    config_path: PathLike,
    files: Any,
    *,
    extend: bool = False,
    overwrite: bool = False,
    tpu: str | None = None,
    num_threads: int | None = None,
    runner: str | None = None,
    beam_flags: Sequence[str] = (),
) -> dict[str, Any]:
    """Counts each table's values over all its features, and writes the config's vocabulary files.

    The order of the lines balances the SparseCores. The same rows give the same files, whatever
    their order, the threads or the workers. No file is replaced until all have been written.

    Args:
        config_path: The config's path. It cannot be loaded until its vocabularies exist.
        files: A path, glob, folder or URI, or a list of them.
        extend: Whether to keep the ids of existing files, and add new values after them.
        overwrite: Whether to replace existing files, which changes the ids.
        tpu: The slice to balance for, in place of the config's. It also balances smaller ones.
        num_threads: The threads that read. By default one for each CPU, up to 64.
        runner: The name of an Apache Beam runner. None counts in this process.
        beam_flags: The flags of its pipelines.

    Returns:
        The figures, as `tpuinput vocabulary --json` prints them.
    """
    # Arrow comes with these, and `import tpuinput` must not load it.
    from tpuinput._analysis.offline import counting, ordering
    from tpuinput._analysis.offline.runner import LocalRunner, beam_runner
    from tpuinput._order.corpus import Corpus

    if extend and overwrite:
        raise SpecError("extend keeps the ids, and overwrite replaces them. Give one.")

    def as_found(vocabulary: Vocabulary) -> Vocabulary:
        check_writable(vocabulary.path)
        if not os.path.exists(vocabulary.path) or overwrite:
            return vocabulary
        if extend:
            return with_contents(vocabulary)
        raise SpecError(
            f"{vocabulary.path} exists. Pass --extend to keep its ids and add new values, or "
            "--overwrite to replace it, which spoils any table that was trained on it."
        )

    config = load_with(config_path, as_found)
    vocabularies, tpu = vocabularies_of(config), tpu or config.tpu
    shards = max(num_sparsecores(Topology.from_name(tpu)), 1) if tpu else 1
    corpus = Corpus(config, files, num_threads=num_threads)
    _check_targets(vocabularies, [os.fspath(config_path), *(file.path for file in corpus.files)])
    counts, rows = counting.count_values(corpus, config, beam_runner(runner, beam_flags))
    if not rows:
        raise corpus.empty()

    def finish(name: str) -> tuple[bytes, dict[str, Any]]:
        words, figures = ordering.order(old := vocabularies[name], counts.take(name), shards)
        return (old.lines() if old.size else b"") + _lines_of(name, words), figures

    contents, tables = {}, {}
    # Each table in hand takes several times its counts' memory.
    found = LocalRunner(min(corpus.num_threads, 2), None).map(finish, list(vocabularies))
    for (name, old), (lines, figures) in zip(vocabularies.items(), found, strict=True):
        contents[old.path], tables[name] = lines, {"file": old.name, **figures}
    write_together(contents)
    return {"rows": rows, "tpu": tpu, "sparsecores": shards * (shards > 1), "tables": tables}


def _check_targets(vocabularies: dict[str, Vocabulary], inputs: Sequence[str]) -> None:
    if not vocabularies:
        raise SpecError('No feature uses a vocabulary. Give its table vocabulary = "FILE".')
    taken = set(map(os.path.realpath, inputs))
    for name, vocabulary in vocabularies.items():
        if (path := os.path.realpath(vocabulary.path)) in taken:
            raise SpecError(
                f'table "{name}": {vocabulary.name} is also an input, or another table\'s '
                "vocabulary. Give each table a file of its own."
            )
        taken.add(path)


def _lines_of(table: str, words: Any) -> bytes:
    import pyarrow as pa
    from pyarrow import compute

    from tpuinput._parse.columns import buffers_of

    end, nothing = (pa.scalar(text, words.type) for text in (b"\n", b""))
    data, offsets = buffers_of(compute.binary_join_element_wise(words, end, nothing))
    lines: bytes = data[: offsets[-1]].tobytes()

    def is_plain(text: bytes, count: int) -> bool:
        marks = (b"\r" in text, b"\0" in text, b"\n" + codecs.BOM_UTF8 in b"\n" + text)
        return is_utf8(text) and text.count(b"\n") == count and not any(marks)

    if not is_plain(lines, len(words)):
        word = next(one for scalar in words if not is_plain(one := scalar.as_py(), 0))
        raise BatchError(
            f'table "{table}": a line of UTF-8 cannot hold the value {word[:80]!r}, which has a '
            "line break, a zero byte or a byte-order mark, or is not text. Clean the value, or "
            'give the table a vocabulary_size and its features parse = "hash".',
            value=word,
        )
    return lines
