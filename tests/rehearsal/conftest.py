from tests.preflight.commands import relax

__all__ = ["relax"]
