"""The process that runs the layers. It answers each request on its input with a result or a traceback."""

import gc
import importlib
import os
import pickle
import sys
import traceback


def serve(backend: str) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library may print.
    gc.disable()  # Collections slow the imports, and would make the counts depend on when they happen.
    sys.modules["wandb"] = None  # type: ignore[assignment]
    import torch

    # Nothing is to be compiled, and importing the compiler takes seconds.
    vars(torch)["compile"] = lambda function=None, **_: function or (lambda function: function)
    measure = importlib.import_module(f"{__package__}.{backend}_layers").measure
    gc.freeze()
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        answer: tuple[object, str | None]
        try:
            answer = measure(*pickle.loads(request)), None
        except Exception:
            answer = None, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()
        gc.collect()


if __name__ == "__main__":
    serve(sys.argv[1])
