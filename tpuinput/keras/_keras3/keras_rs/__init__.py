"""Has a keras-rs layer that is made from `to_keras_rs_configs` follow the plan."""
