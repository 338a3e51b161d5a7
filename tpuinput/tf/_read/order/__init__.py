"""The order of `tpuinput.read`, in TensorFlow ops."""
