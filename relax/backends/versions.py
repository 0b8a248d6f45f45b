"""Finds the NCCL version. SGLang's interpreter runs this file too, so it imports nothing from Relax."""

import importlib.metadata


def nccl_version() -> str | None:
    """The version of the NCCL wheel that torch loads. torch itself reports the version that it was compiled with."""
    found = (wheel for major in (13, 12) for wheel in importlib.metadata.distributions(name=f"nvidia-nccl-cu{major}"))
    return next((wheel.version for wheel in found), None)


if __name__ == "__main__":
    print(nccl_version() or "")
