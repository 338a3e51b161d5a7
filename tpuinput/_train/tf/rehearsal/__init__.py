"""A TPU job with no TPU: its steps go through TensorFlow's TPU bridge, and then run on CPUs."""
