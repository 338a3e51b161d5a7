"""The dataset steps are TensorFlow ops alone, so a worker that has no tpuinput can run them."""

import tensorflow as tf

from tests import tf_devices
from tests.processes import FORKED, run_data_worker
from tests.tf.samples import all_rows, rows
from tpuinput import FeatureSpec, TableSpec
from tpuinput.tf import assert_element_shape, batch, clean, distribute

service = tf.data.experimental.service


def test_a_worker_in_another_process_runs_the_pipeline():
    spec = FeatureSpec(TableSpec("rows", 20, 4), max_length=2, padding_id=-1)
    checked = rows(7).apply(assert_element_shape({"dense": [], "ragged": [None]}))
    batches = batch(checked, 4, remainder="pad")
    batches = batches.apply(assert_element_shape(({"sparse": [4, None]}, [4])))
    batches = batches.apply(clean({"ragged": spec, "sparse": spec}, masked=True))

    dispatcher, strategy = service.DispatchServer(), tf_devices.mirrored(2)
    served = batches.apply(service.distribute("parallel_epochs", dispatcher.target))
    address, (receiver, sender) = dispatcher.target.removeprefix("grpc://"), FORKED.Pipe(False)
    worker = FORKED.Process(target=run_data_worker, args=(address, sender))
    with sender:
        worker.start()
    try:
        modules = receiver.recv()
        assert "tensorflow" in modules and "tpuinput" not in modules
        steps = distribute(served, strategy, global_batch_size=4)
        assert all_rows(strategy, steps, 2) == list(range(1, 8))
    finally:
        worker.kill()
        worker.join()
