"""The version of NCCL in this interpreter. SGLang's runs this file too, so it imports nothing of Relax."""

import importlib.metadata


def nccl_version() -> str | None:
    """Of the wheel that torch loads it from. torch itself reports the version that it was compiled with."""
    found = (wheel for major in (13, 12) for wheel in importlib.metadata.distributions(name=f"nvidia-nccl-cu{major}"))
    return next((wheel.version for wheel in found), None)


if __name__ == "__main__":
    print(nccl_version() or "")
