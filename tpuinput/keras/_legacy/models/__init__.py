"""What tf-keras's `Model` must do differently when it holds our layer."""
