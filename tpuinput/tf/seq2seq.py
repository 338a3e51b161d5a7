"""Feeds embedded sequences to a decoder, one step at a time.

A helper says what the decoder's cell gets next, and `decode` runs the loop with static shapes.
The activations of a feature with `sequence=True` are `[batch, max_length, dim]`, which is what
`TrainingHelper` takes.
"""

from tpuinput.tf._seq2seq.loop import decode
from tpuinput.tf._seq2seq.next_inputs import (
    CustomHelper,
    GreedyEmbeddingHelper,
    Helper,
    InferenceHelper,
    TrainingHelper,
)

__all__ = [
    "CustomHelper",
    "GreedyEmbeddingHelper",
    "Helper",
    "InferenceHelper",
    "TrainingHelper",
    "decode",
]
