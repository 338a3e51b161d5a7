"""What a Keras 3 model that holds the layer does with our feeds and batches."""
