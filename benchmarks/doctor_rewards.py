"""The rewards of doctor_faults.py: a sound one, and the ways in which people's go wrong."""

import zlib


def first_digit(args, sample, **kwargs):
    return float(sample.response[:1] == sample.label)


def constant(args, sample, **kwargs):
    return 0.5


def length(args, sample, **kwargs):
    return sample.response_length / args.rollout_max_response_len


def flaky(args, sample, **kwargs):
    if zlib.crc32(sample.response.encode()) % 7 == 0:
        raise ValueError("cannot parse this response")
    return first_digit(args, sample)


def format_and_hopeless_answer(args, sample, **kwargs):
    parts = {"format": float(sample.response.endswith(".")), "answer": float(sample.response == sample.label * 5)}
    return parts | {"reward": sum(parts.values()) / 2}
