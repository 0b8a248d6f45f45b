"""Decodes a video or audio file to the frames and samples that a model reads."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np

from relax.config.media import MediaSettings
from relax.data.containers import (
    MAX_FRAME_PIXELS,
    Timeline,
    main_stream,
    opened,
    pyav,
    read_timeline,
    refuse_if_too_long,
)
from relax.errors import BadRow
from relax.media import Audio, Video
from relax.sample import Floats

FEWEST_FRAMES = 4
# WebM rounds its timestamps to milliseconds.
TIME_TOLERANCE = 0.002
# A check decodes a video up to this many pixels. Decoding every clip of a data set whole would take hours.
CHECKED_PIXELS = 1 << 25


@dataclass(frozen=True)
class ClipFormat:
    """What a model needs of a clip."""

    token_side: int = 32
    """A token covers a square of this many pixels."""
    ticks_per_second: float = 0
    """If set, the time between two frames must be a whole number of ticks."""
    sample_rate: int = 16_000


def check_clip(file: IO[bytes], kind: str, settings: MediaSettings) -> None:
    if kind == "audio":
        read_audio(file, settings, ClipFormat())
        return
    _timeline(file, "video", settings)
    with opened(file) as container:
        pixels = 0
        for frame in container.decode(main_stream(container, "video")):
            if frame.is_corrupt:
                raise BadRow(f"it is corrupt at {frame.time or 0:.1f} s")
            if (pixels := pixels + frame.width * frame.height) > CHECKED_PIXELS:
                break
    if not pixels:
        raise BadRow("it is corrupt: no frame can be decoded")
    if settings.use_audio_in_video:
        _sound(file, settings, ClipFormat())


def _timeline(file: IO[bytes], kind: str, settings: MediaSettings) -> Timeline:
    with opened(file) as container:
        if (stream := main_stream(container, kind)) is None:
            raise BadRow(f"it holds no {kind}")
        if kind == "video" and stream.width * stream.height > MAX_FRAME_PIXELS:
            raise BadRow(f"it has {stream.width} x {stream.height} pixels, over the limit of {MAX_FRAME_PIXELS:,}")
        return read_timeline(container, stream, settings.max_clip_seconds)


def read_audio(file: IO[bytes], settings: MediaSettings, form: ClipFormat) -> Audio:
    _timeline(file, "audio", settings)
    if not (sound := _sound(file, settings, form)):
        raise BadRow("its audio is empty")
    return sound


def _sound(file: IO[bytes], settings: MediaSettings, form: ClipFormat, start: float | None = None) -> Audio | None:
    """The mean of the channels, from the time `start` if one is given.

    Silence pads it to a second. The audio tower's result for a shorter clip would depend on the rest of its batch.
    """
    with opened(file) as container:
        if (stream := main_stream(container, "audio")) is None:
            return None
        frames = _limited(container.decode(stream), settings.max_clip_seconds)
        if (first := next(frames, None)) is None:
            return None
        delay = 0.0 if start is None else (first.time or 0) - start
        refuse_if_too_long(delay, settings.max_clip_seconds)
        frames = itertools.chain([first], frames)
        if (settings.audio_sample_rate or form.sample_rate) < form.sample_rate:
            frames = _resampled(frames, settings.audio_sample_rate)
        parts = [frame.to_ndarray().mean(0) for frame in _resampled(frames, form.sample_rate)]
    shift = round(delay * form.sample_rate)
    samples: Floats = np.concatenate([np.zeros(max(0, shift), np.float32), *parts])[max(0, -shift) :]
    if not np.isfinite(samples).all():
        raise BadRow("it is corrupt: some samples are not finite")
    return Audio(np.pad(samples, (0, max(0, form.sample_rate - len(samples)))), form.sample_rate)


def _limited(frames: Iterable[Any], limit: float) -> Iterator[Any]:
    """A file's timestamps need not be true to its samples."""
    seconds = 0.0
    for frame in frames:
        refuse_if_too_long(seconds := seconds + frame.samples / frame.sample_rate, limit)
        yield frame


def _resampled(frames: Iterable[Any], rate: int | None) -> Iterator[Any]:
    """Each run of one format has its own resampler, since files that were joined may change format midway."""
    for _, run in itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = pyav().AudioResampler("fltp", rate=rate)
        for frame in itertools.chain(run, [None]):
            yield from resampler.resample(frame)


def frame_times(seconds: float, settings: MediaSettings, form: ClipFormat) -> tuple[int, float]:
    """How many frames to take of a video, and the time between two."""
    most = settings.video_fps_max_frames
    interval = max(seconds / most, min(1 / settings.video_fps, seconds / FEWEST_FRAMES))
    if form.ticks_per_second:
        interval = math.ceil(interval * form.ticks_per_second - 1e-6) / form.ticks_per_second
    return min(most, math.ceil(seconds / interval - 1e-6)), interval


def frame_size(height: float, width: float, most_tokens: int, side: int, fewest_tokens: int = 1) -> tuple[int, int]:
    """The nearest size in whole tokens, or the nearest of that shape within the limits."""
    rows, columns = (max(1, round(length / side)) for length in (height, width))
    if rows * columns < fewest_tokens:
        scale = math.sqrt(fewest_tokens / (height * width))
        rows, columns = (math.ceil(length * scale - 1e-6) for length in (height, width))
    if rows * columns > most_tokens:
        scale = math.sqrt(most_tokens / (height * width))
        rows, columns = (min(most_tokens, max(1, int(length * scale + 1e-6))) for length in (height, width))
    return rows * side, columns * side


def read_video(file: IO[bytes], settings: MediaSettings, form: ClipFormat) -> Video:
    """Takes the picture that a player would show at each time, so the file's own frame rate does not matter."""
    from PIL import Image

    timeline, frames = _timeline(file, "video", settings), list[Any]()
    # A frame's own converter stays with its thread, and has threads that a fork of this process would wait for forever.
    to_rgb = partial(pyav().video.reformatter.VideoReformatter().reformat, format="rgb24", threads=1)
    with opened(file) as container:
        stream = main_stream(container, "video")
        base = float(stream.time_base)
        count, interval = frame_times(max(0.01, round((timeline.end - timeline.start) * base, 2)), settings, form)
        stamps = [timeline.start + (number * interval + TIME_TOLERANCE) / base for number in range(count)]
        for frame in _shown_at(container, stream, stamps, timeline.key_frames):
            pixels, stretch = _upright(frame, to_rgb, float(stream.sample_aspect_ratio or 1))
            if not frames:
                shown = pixels.shape[0] * stretch[0], pixels.shape[1] * stretch[1]
                height, width = frame_size(
                    *shown, settings.video_max_token_num, form.token_side, settings.video_min_token_num
                )
            frames.append(np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)))
    sound = _sound(file, settings, form, timeline.start * base) if settings.use_audio_in_video else None
    return Video(np.stack(frames), interval, sound)


def _shown_at(container: Any, stream: Any, stamps: list[float], key_frames: list[int]) -> Iterator[Any]:
    """Skips ahead to the key frame before each stamp, in the formats that seek exactly."""
    seeks = {"mp4", "webm"} & set(container.format.name.split(","))
    frames = container.decode(stream)
    shown, upcoming = None, next(frames, None)
    for stamp in stamps:
        before = bisect.bisect(key_frames, stamp)
        if seeks and before and upcoming is not None and key_frames[before - 1] > _stamp(upcoming):
            container.seek(key_frames[before - 1], stream=stream)
            frames = container.decode(stream)
            shown, upcoming = None, next(frames, None)
        while upcoming is not None and (shown is None or _stamp(upcoming) <= stamp):
            shown, upcoming = upcoming, next(frames, None)
        if shown is None:
            raise BadRow("it is corrupt: no frame can be decoded")
        yield shown


def _stamp(frame: Any) -> int:
    return frame.best_effort_timestamp or 0


def _upright(frame: Any, to_rgb: Callable[[Any], Any], pixel_aspect: float) -> tuple[Any, tuple[float, float]]:
    """Applies the display matrix, which is how a phone stores a turn. Also returns a pixel's height and width."""
    pixels, stretch = to_rgb(frame).to_ndarray(), (1.0, pixel_aspect)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels, stretch
    (across, x_to_y), (y_to_x, down) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]
    if abs(x_to_y) > abs(across):
        pixels, stretch, across, down = pixels.swapaxes(0, 1), stretch[::-1], y_to_x, x_to_y
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1], stretch
