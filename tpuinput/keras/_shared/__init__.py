"""What the layers of Keras 3 and tf-keras share. None of it imports either."""
