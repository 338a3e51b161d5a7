"""Takes the trainer's place on a pod: has each server pack a batch, and prints what comes back."""

import json
import sys

import numpy as np
import tensorflow as tf

import tpuinput
import tpuinput.tf

PLAN = tpuinput.Plan(
    {"item": tpuinput.FeatureSpec(tpuinput.TableSpec("items", 100, 8))},
    tpuinput.Topology(2, 1, 2),
    global_batch_size=8,
    limits={"items": tpuinput.Limits(8, 8)},
    layout="contiguous",
)


def main(tpu_name):
    addresses = tpu_name.removeprefix("--tpu_name=").replace("grpc://", "").split(",")
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
    found = {"tasks": [], "packed": [], "expected": []}
    for task in range(len(addresses)):
        ids = {"item": np.array([[1, 2], [3, 3], [50, 7], [90, 0]]) + 9 * task}
        with tf.device(f"/job:worker/replica:0/task:{task}/device:CPU:0"):
            dataset = tf.data.Dataset.from_tensors(ids).apply(tpuinput.tf.pack(PLAN))
            csr, _, used = next(iter(dataset))["items"]
        found["tasks"].append(tf.DeviceSpec.from_string(csr.sorted_token_ids.backing_device).task)
        expected = tpuinput.pack(PLAN, ids).buffers["items"]
        found["packed"].append(
            [csr.row_pointers.numpy().tolist(), csr.sorted_token_ids.numpy()[:used].tolist()]
        )
        found["expected"].append(
            [expected.row_pointers[0].tolist(), expected.embedding_ids[0, :used].tolist()]
        )
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
