"""`read`, `feed` and `parse`: from files or a request to batches.

One leader thread decides which rows each step has, as slices of blocks, and submits tasks to one
pool. The tasks load, parse, gather and pack. A task waits only for tasks that were submitted before
it, so the pool cannot deadlock. Under `shuffle=True` the lanes advance on the pool too, and a
step's rows are copied once, from their blocks into the batch. Only the consumer's thread calls
`agree`, so all hosts call it in the same order.
"""
