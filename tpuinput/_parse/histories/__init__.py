"""Histories: each row's earlier events, cut from a store that holds each event once.

A history's feature is parsed as an ordinary feature of one event. A row goes through the shuffle
with only the bounds of its events in a store, and the events are copied once, into the batch.

For raw files, one store holds the whole log (`_order/held_log.py`). In a prepared folder each shard
has its own store (`store_files.py`), so a reader holds about 1 GiB of events for any log.

In a folder of periods, each run of `prepare` stores only its own events. A reader merges in the
earlier stores with the same function that `prepare` computed the bounds with. So a change to
`grouping.py` that moves an event needs a new store version.
"""
