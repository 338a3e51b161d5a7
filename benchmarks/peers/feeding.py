"""Files to shuffled buffers with Arrow, NumPy and jax-tpu-embedding, or with tf.data.

The pipeline is made for speed alone. It checks no id, pads no batch, keeps ids as int32, and passes
rows of one width as matrices. Its shuffle is the cheapest there is: the row groups in a random
order, and one `take` within each, so that a batch comes from one place in the file.
"""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
from jax_tpu_embedding.sparsecore.lib.nn import embedding
from pyarrow import csv, parquet
from synthetic.feed_data import DENSE, GROUP_ROWS, RECORD_ROWS, Job

import tpuinput
import tpuinput.jax


def batches(job: Job, path, plan: tpuinput.Plan, shuffle: bool = True):
    """Yields the packed ids, the dense values and the labels. One thread reads while one packs."""
    specs, topology = tpuinput.jax.to_feature_specs(plan), plan.topology
    arguments = (specs, topology.cores_per_host, topology.num_cores)
    options = {"num_sc_per_device": topology.sparsecores_per_core, "has_leading_dimension": True}
    read = {"tfrecord": _from_records, "batched": _from_batched_records}.get(
        job.format, _from_arrow
    )
    for ids, dense, label in _prefetched(read(job, path, plan.per_host_batch_size, shuffle)):
        if min(job.widths) > 0:
            packed, _ = embedding.preprocess_sparse_dense_matmul_input(
                ids, None, *arguments, **options
            )
        else:
            parts = ({name: own[k] for name, own in ids.items()} for k in range(3))
            packed, _ = embedding.preprocess_sparse_dense_matmul_input_from_sparse_tensor(
                *parts, *arguments, **options
            )
        yield packed, dense, label


def _prefetched(items):
    with ThreadPoolExecutor(1) as pool:
        waiting = deque(pool.submit(next, items, None) for _ in range(3))
        while item := waiting.popleft().result():
            waiting.append(pool.submit(next, items, None))
            yield item


def groups(job: Job, path, order):
    if job.format == "parquet":
        file = parquet.ParquetFile(path, memory_map=True)
        for number in order(file.num_row_groups):
            yield file.read_row_group(number, use_threads=False).to_batches()[0]
    elif job.format == "arrow":
        file = pa.ipc.open_file(pa.memory_map(str(path)))
        yield from map(file.get_batch, order(file.num_record_batches))
    else:  # Text cannot be entered in the middle, so its groups keep their order.
        types = dict.fromkeys(job.names, pa.int32()) | dict.fromkeys(["y", *DENSE], pa.float32())
        options = csv.ReadOptions(use_threads=False), None, csv.ConvertOptions(column_types=types)
        held = None
        for batch in csv.open_csv(path, *options):
            held = pa.concat_tables([*filter(None, [held]), pa.table(batch)])
            if len(held) >= GROUP_ROWS:
                yield held[:GROUP_ROWS].combine_chunks().to_batches()[0]
                held = held[GROUP_ROWS:]


def _from_arrow(job: Job, path, size: int, shuffle: bool):
    order = np.random.default_rng(0).permutation if shuffle else np.arange
    for group in groups(job, path, order):
        ids = {name: group[name] for name in job.names}
        for name, width in zip(job.names, job.widths, strict=True):
            if width > 0:
                flat = ids[name] if width == 1 else ids[name].flatten()
                ids[name] = flat.to_numpy().reshape(-1, width)
        dense = np.stack([group[name].to_numpy() for name in DENSE], axis=1)
        label = group["y"].to_numpy()
        for rows in order(len(group)).reshape(-1, size):
            taken = {name: _take(own, rows) for name, own in ids.items()}
            yield taken, dense.take(rows, axis=0), label.take(rows)


def _take(ids, rows):
    """Ragged ids go as sparse tensors, which is faster than as an array of rows."""
    if isinstance(ids, np.ndarray):
        return ids.take(rows, axis=0)
    lists = ids.take(rows)
    lengths = np.diff(lists.offsets.to_numpy())
    indices = np.zeros((len(lists.values), 2), np.int64)  # It reads only the rows.
    indices[:, 0] = np.repeat(np.arange(len(rows)), lengths)
    return indices, lists.values.to_numpy(), np.array([len(rows), lengths.max()], np.int64)


def _from_records(job: Job, path, size: int, shuffle: bool):
    import tensorflow as tf

    spec = {name: tf.io.FixedLenFeature([1], tf.int64) for name in job.names}
    spec |= {name: tf.io.FixedLenFeature([], tf.float32) for name in ["y", *DENSE]}

    def parse(records):
        columns = tf.io.parse_example(records, spec)
        ids = {name: tf.cast(columns[name], tf.int32) for name in job.names}
        return ids, tf.stack([columns[name] for name in DENSE], axis=1), columns["y"]

    records = tf.data.TFRecordDataset(str(path), buffer_size=2**22)
    records = records.shuffle(GROUP_ROWS, seed=0) if shuffle else records
    parsed = records.batch(size).map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return parsed.prefetch(2).as_numpy_iterator()


def _from_batched_records(job: Job, path, size: int, shuffle: bool):
    """The stages of keras-rs's MLPerf example: parse, unbatch, shuffle 256 rows, batch."""
    import tensorflow as tf

    kinds = {"y": tf.int64} | dict.fromkeys(DENSE, tf.float32) | dict.fromkeys(job.names, tf.string)
    spec = {name: tf.io.FixedLenFeature([RECORD_ROWS], kind) for name, kind in kinds.items()}

    def parse(record):
        columns = tf.io.parse_single_example(record, spec)
        ids = {
            name: tf.cast(tf.io.decode_raw(columns[name], tf.int64), tf.int32) for name in job.names
        }
        dense = tf.stack([columns[name] for name in DENSE], axis=1)
        return ids, dense, tf.cast(columns["y"], tf.float32)

    auto = tf.data.AUTOTUNE
    rows = tf.data.TFRecordDataset(str(path)).map(parse, num_parallel_calls=auto).unbatch()
    rows = rows.shuffle(256, seed=0) if shuffle else rows
    return rows.batch(size, num_parallel_calls=auto).prefetch(auto).as_numpy_iterator()
