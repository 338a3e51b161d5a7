"""The buffer format as plain Python. It shares no code with the library."""

import math
from collections import defaultdict

GAP = (2**31 - 1, 2**31 - 1, math.nan)


def ceil8(n):
    return -(-n // 8) * 8


def clean_row(spec, ids, weights):
    """Returns a row's (id, weight) pairs after the rules of its spec."""
    size = spec.table.vocabulary_size
    pairs = [(i, w) for i, w in zip(ids, weights, strict=True) if i != spec.padding_id]
    if spec.on_invalid == "mod":
        pairs = [(i % size, w) for i, w in pairs]
    pairs = [(i, w) for i, w in pairs if 0 <= i < size]
    if spec.truncate == "keep_last":
        return pairs[-spec.max_length :]
    return pairs[: spec.max_length]


def samples_of(spec, rows, weights=None, mask=None):
    """Returns the (id, gain) pairs of each sample: one sample a row, or one a position."""
    samples = []
    for r, ids in enumerate(rows):
        pairs = clean_row(spec, ids, [1.0] * len(ids) if weights is None else weights[r])
        pairs = pairs if mask is None or mask[r] else []
        if spec.sequence:
            samples += [pairs[i : i + 1] for i in range(spec.max_length)]
        else:
            samples.append(pairs)
    divisor_of = {
        "sum": lambda pairs: 1,
        "mean": lambda pairs: math.fsum(w for _, w in pairs),
        "sqrtn": lambda pairs: math.sqrt(sum(w * w for _, w in pairs)),
    }[spec.table.combiner]
    divisors = map(divisor_of, samples)
    return [
        [(i, w / divisor if divisor else 0.0) for i, w in pairs]
        for pairs, divisor in zip(samples, divisors, strict=True)
    ]


def partitions_of(tables, features, topology):
    """Returns the sorted (local row, sample id, gain) entries as [host's SparseCore][owner].

    `tables` are a stack's in order, and `features` its (table, samples) in order.
    """
    c = topology.sparsecores_per_core
    n, on_host = topology.num_cores * c, topology.cores_per_host * c
    result = []
    for asker in range(on_host):
        gains = [defaultdict(float) for _ in range(n)]
        sample_id = 0
        for table, samples in features:
            k = tables.index(table)
            offset = sum(ceil8(-(-before.vocabulary_size // n)) for before in tables[:k])
            run = len(samples) // on_host
            for pairs in samples[asker * run : (asker + 1) * run]:
                for i, gain in pairs:
                    gains[(i + k * c) % n][i // n + offset, sample_id] += gain
                sample_id += 1
        result.append([[(*key, owned[key]) for key in sorted(owned)] for owned in gains])
    return result


def stats_of(partitions, c):
    every = [partition for asked in partitions for partition in asked]
    return (
        max(map(len, every)),
        max(len({row for row, _, _ in partition}) for partition in every),
        c * max(sum(ceil8(len(partition)) for partition in asked) for asked in partitions),
    )


def within(partition, limits):
    """Returns what `on_overflow="drop"` keeps of a partition."""
    rows = sorted({row for row, _, _ in partition})[: limits.max_unique_ids_per_partition]
    return [entry for entry in partition if entry[0] in rows][: limits.max_ids_per_partition]


def core_buffers(core_partitions, layout, size):
    """Returns one core's row pointers and entries, from the partitions of its SparseCores."""
    c = len(core_partitions)
    pointers, entries = [], []
    for place, partitions in enumerate(core_partitions):
        origin = 0 if layout == "contiguous" else place * size // c
        entries += [GAP] * (origin - len(entries))
        for partition in partitions + [[]] * (8 - len(partitions)):
            entries += partition
            pointers.append(len(entries) - origin)
            entries += [GAP] * (-len(entries) % 8)
    if layout == "contiguous":
        pointers += [len(entries)] * (63 * len(pointers))
    return pointers, entries + [GAP] * (size - len(entries))
