"""Sinks that need no service."""

import json
import os
import sys
from collections.abc import Mapping

from relax.record.layout import strict
from relax.record.sinks.base import RunInfo, Sink


class StdoutSink(Sink):
    """Prints one strict JSON object for each `log_step`."""

    def write(self, step: int, metrics: Mapping[str, float], timestamp: float) -> None:
        sys.stdout.write(json.dumps(strict({"step": step, "timestamp": timestamp, **metrics})) + "\n")
        sys.stdout.flush()


class TensorBoardSink(Sink):
    """Writes event files in `folder`, by default tensorboard/ in the run directory."""

    own_process = True  # It imports TensorFlow where that is installed.

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._folder = folder

    def open(self, run: RunInfo) -> str:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = str(self._folder or run.run_dir / "tensorboard")
        self._writer = EventFileWriter(folder)
        self.rewind(run.resume_step or 0)  # Even in a new run: TensorBoard ignores the first such mark.
        return folder

    def rewind(self, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        self._writer.add_event(Event(step=step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START)))

    def write(self, step: int, metrics: Mapping[str, float], timestamp: float) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._writer.add_event(Event(wall_time=timestamp, step=step, summary=Summary(value=values)))
        self._writer.flush()

    def close(self, status: str) -> None:
        self._writer.close()
