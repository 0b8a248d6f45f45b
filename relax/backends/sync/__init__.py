"""Weight sync: from the trainer's first rank to every engine, a bounded bucket at a time.

An SGLang server imports this package in an interpreter of its own, so it needs only torch and safetensors.
"""

from relax.backends.sync.receiver import Receiver, describe_receiver
from relax.backends.sync.sender import Deliver, Sender, make_sender
from relax.backends.sync.transport import WeightBucket

__all__ = ["Deliver", "Receiver", "Sender", "WeightBucket", "describe_receiver", "make_sender"]
