import asyncio

import pytest


@pytest.fixture(scope="module")
def run():
    """One event loop for all the tests that share an engine."""
    with asyncio.Runner() as runner:
        yield runner.run
