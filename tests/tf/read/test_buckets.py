"""TensorFlow ops read gs:// through TensorFlow's own client."""

import gzip

import pytest
import tensorflow as tf

from tests import tf_devices  # noqa: F401
from tests.samples import ids_in, one_feature
from tests.storage.versions import FIRST, OTHER, content
from tpuinput import SpecError, read
from tpuinput.tf import read_dataset

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")
ROWS = 300


@pytest.fixture
def config(tmp_path):
    return one_feature(tmp_path, size=4_000_000)


def ids_of(dataset):
    return [x for batch in dataset for x in batch["features"]["x"].flat_values.numpy().tolist()]


@pytest.mark.parametrize("shuffle", [pytest.param(False, marks=pytest.mark.large), True])
def test_the_ops_give_the_batches_of_read(gcs, config, shuffle):
    plain, other = (content("tfrecord", first, ROWS) for first in (FIRST, OTHER))
    gcs.put({"d/day=1/a": plain, "d/day=2/b": gzip.compress(other)})
    options = {"per_host_batch_size": 100, "shuffle": shuffle}
    expected = ids_in(read(config, gcs.uri("d"), **options))
    dataset = read_dataset(config, gcs.uri("d"), allow_python=False, **options)
    gcs.requests()
    assert ids_of(dataset) == expected and len(expected) == 2 * ROWS
    requests = gcs.requests()
    assert requests and not any("generation=" in one.line for one in requests)  # As Arrow's have.


def test_the_ops_refuse_an_object_that_was_replaced(gcs, config):
    gcs.put({"rows": content("tfrecord", FIRST, ROWS)})
    dataset = read_dataset(config, gcs.uri("rows"), per_host_batch_size=100, allow_python=False)
    gcs.put({"rows": content("tfrecord", OTHER, ROWS)})
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{gcs.shown('rows')} has changed"):
        ids_of(dataset)


def test_a_bucket_at_another_endpoint_is_left_to_python(gcs, config):
    gcs.put({"rows": content("tfrecord", FIRST, ROWS)})
    uri = f"{gcs.uri('rows')}?endpoint_override={gcs.service.address}&scheme=http"
    assert ids_of(read_dataset(config, uri, per_host_batch_size=100))[-1] == FIRST + ROWS - 1
    with pytest.raises(SpecError, match="TensorFlow ops"):
        read_dataset(config, uri, per_host_batch_size=100, allow_python=False)
