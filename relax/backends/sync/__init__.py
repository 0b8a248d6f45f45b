"""Weight sync: from the trainer's first rank to every engine, a bounded bucket at a time.

An SGLang server imports this package in an interpreter of its own, so it needs only torch and safetensors.
"""

from relax.backends.sync.receiver import Receiver, describe_receiver
from relax.backends.sync.route import Parcel
from relax.backends.sync.sender import Deliver, Sender, make_sender

__all__ = ["Deliver", "Parcel", "Receiver", "Sender", "describe_receiver", "make_sender"]
