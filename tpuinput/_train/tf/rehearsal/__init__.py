"""--rehearse in TensorFlow: tries a TPU job on a machine with no TPU.

1. It builds the real `TPUStrategy` and embedding class for that TPU, traces the training and
   evaluation steps, and runs TensorFlow's TPU bridge on them. A step that waits for its host, or
   has an input of unbounded shape, fails. The trace has at most 16 cores and 131,072 rows a table.
2. It trains on up to 8 CPU replicas, or --replicas, from the packed buffers and under the job's
   limits. From the same seed, it ends with the weights of a run without packing, up to rounding.

With over 8 hosts, it reads the rows as one host would. With tables that this machine cannot hold,
it packs one epoch and trains nothing. Each such reduction prints a line that starts "left out:".
"""
