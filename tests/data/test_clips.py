"""Video and audio files as people save them, and broken ones."""

import base64
import io
import multiprocessing
import os
import socket
import wave

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from relax.config.data import DataSettings
from relax.data import clips, media
from relax.data.clips import ClipFormat, frame_size, frame_times, read_audio, read_video
from relax.data.images import image_size, open_image
from relax.data.rows import Rows
from relax.errors import UsageError
from tests.media import KEYS, encode, movie, scenes, tone, wav
from tests.runs import write_rows
from tests.tiny import picture

FRAMES = scenes(30)


def video_of(file, form=None, **settings):
    return read_video(io.BytesIO(file), DataSettings(multimodal_keys=KEYS, **settings), form or ClipFormat())


def audio_of(file, **settings):
    return read_audio(io.BytesIO(file), DataSettings(**settings), ClipFormat())


def assert_shows(video, frames):
    """Lossy codecs blur edges, but a neighbouring frame is brighter by 6."""
    assert video.frames.shape == frames.shape
    assert np.abs(video.frames.astype(float) - frames).mean((1, 2, 3)).max() < 3


def gif(frames):
    first, *rest = map(Image.fromarray, frames)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=100)
    return file.getvalue()


def turned(degrees, frames, **flips):
    return movie(frames, edit=lambda stream: stream.set_display_rotation(degrees, **flips))


def squeezed():
    def edit(stream):
        stream.codec_context.sample_aspect_ratio = 2

    return movie(FRAMES[:, :, ::2], edit=edit)


VIDEOS = {
    "mp4": lambda: movie(FRAMES),
    "webm": lambda: movie(FRAMES, form="webm", video="libvpx-vp9"),
    "hevc": lambda: movie(FRAMES, form="mov", video="hevc"),
    "mkv": lambda: movie(FRAMES, form="matroska"),
    "avi": lambda: movie(FRAMES, form="avi", video="mpeg4", edit=lambda stream: setattr(stream, "bit_rate", 10**7)),
    "gif": lambda: gif(FRAMES),
    "fragmented": lambda: movie(FRAMES, movflags="frag_keyframe+empty_moov"),
    "30 fps": lambda: movie(FRAMES.repeat(3, 0), 30),
    "variable rate": lambda: encode(
        "mp4",
        frames=FRAMES[(kept := [0, 1, 2, 3, 4, 5, 10, 11, 15, 18, 19, 20, 25])],
        times=[*np.divide(kept, 10), 3],
    ),
    "with sound": lambda: movie(FRAMES, sound=tone(440, 3)),
    "turned left": lambda: turned(90, np.rot90(FRAMES, -1, (1, 2))),
    "turned right": lambda: turned(-90, np.rot90(FRAMES, 1, (1, 2))),
    "upside down": lambda: turned(180, FRAMES[:, ::-1, ::-1]),
    "mirrored": lambda: turned(0, FRAMES[:, :, ::-1], hflip=True),
    "wide pixels": squeezed,
}


@pytest.mark.parametrize("name", VIDEOS)
def test_a_video_gives_what_a_player_shows_twice_a_second(name):
    video = video_of(VIDEOS[name]())
    assert (video.interval, video.sound) == (0.5, None)
    assert_shows(video, FRAMES[::5])


@pytest.mark.parametrize("name", ["mp4", "webm", "hevc"])
def test_a_long_video_is_covered_evenly_without_decoding_all_of_it(name, monkeypatch):
    decoded, stamp = set(), clips._stamp
    monkeypatch.setattr(clips, "_stamp", lambda frame: decoded.add(stamp(frame)) or stamp(frame))
    video = video_of(VIDEOS[name](), video_fps_max_frames=2)
    assert_shows(video, FRAMES[::15])
    assert video.interval == 1.5 and len(decoded) < 12


@pytest.mark.parametrize(
    ("seconds", "settings", "ticks", "expected"),
    [
        (10, {}, 0, (20, 0.5)),
        (3.3, {"video_fps": 1}, 0, (4, 0.825)),
        (0.4, {}, 0, (4, 0.1)),
        (64, {}, 0, (32, 2)),
        (10, {}, 26, (20, 0.5)),
        (7, {"video_fps": 4}, 26, (26, 7 / 26)),
    ],
)
def test_the_frame_rate_yields_to_the_frame_count(seconds, settings, ticks, expected):
    assert frame_times(seconds, DataSettings(**settings), ClipFormat(ticks_per_second=ticks)) == pytest.approx(expected)


def test_a_frame_keeps_its_shape_within_the_limit():
    assert frame_size(1080, 1920, 256, 32) == (384, 672)
    assert frame_size(240, 320, 256, 32) == (256, 320)
    assert frame_size(2, 8000, 16, 32) == (32, 512)
    assert frame_size(64, 128, 256, 32, 32) == (128, 256) == frame_size(64, 128, 32, 32, 64)
    assert video_of(movie(FRAMES), video_max_token_num=2).frames.shape == (6, 32, 32, 3)


def plain_wav(samples, rate):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((len(samples), 2, rate, 0, "NONE", ""))
        writer.writeframes((samples.T * 32768).astype("<i2").tobytes())
    return file.getvalue()


STEREO = np.stack([1.5 * tone(440, rate=44_100), 0.5 * tone(440, rate=44_100)])
SOUNDS = {
    "wav": lambda: plain_wav(tone(440)[None], 16_000),
    "stereo at 44.1 kHz": lambda: plain_wav(STEREO, 44_100),
    "six channels": lambda: plain_wav(STEREO.repeat(3, 0), 44_100),
    "streamed": lambda: wav(tone(440))[:4] + b"\xff" * 4 + wav(tone(440))[8:],
    "8 kHz": lambda: plain_wav(tone(440, rate=8000)[None], 8000),
    "flac": lambda: encode("flac", sound=STEREO, audio="flac", rate=44_100),
    "mp3": lambda: encode("mp3", sound=STEREO, audio="mp3", rate=44_100),
    "opus": lambda: encode("ogg", sound=tone(440, rate=48_000), audio="libopus", rate=48_000),
    "vorbis": lambda: encode("ogg", sound=STEREO, audio="vorbis", rate=44_100),
    "m4a": lambda: encode("mp4", sound=STEREO, rate=44_100),
    "webm": lambda: encode("webm", sound=tone(440, rate=48_000), audio="libopus", rate=48_000),
    "a video's": lambda: movie(FRAMES, sound=tone(440)),
}


@pytest.mark.parametrize("name", SOUNDS)
def test_a_sound_keeps_its_pitch_its_loudness_and_its_timing(name):
    sound, middle = audio_of(SOUNDS[name]()), slice(1000, 23_000)
    assert sound.rate == 16_000 and 24_000 <= len(sound.samples) < 24_700
    assert np.abs(sound.samples[middle] - tone(440)[middle]).mean() < 0.02


def test_a_lower_sample_rate_removes_high_notes_and_keeps_the_speed():
    sound = audio_of(wav(tone(440) + tone(6000)), audio_sample_rate=8000)
    assert len(sound.samples) == 24_000 and np.abs(sound.samples - tone(440))[500:-500].max() < 0.01


def test_a_short_sound_is_padded_to_a_second():
    samples = audio_of(wav(tone(440, 0.3))).samples
    assert len(samples) == 16_000 and samples[4000:4800].any() and not samples[4800:].any()


def test_a_videos_own_sound_starts_with_its_first_frame():
    late = movie(FRAMES, form="matroska", sound=tone(440), audio="flac", delay=1)
    samples = video_of(late, use_audio_in_video=True).sound.samples
    np.testing.assert_allclose(samples, np.concatenate([np.zeros(16_000), tone(440)]), atol=1e-3)
    assert video_of(movie(FRAMES), use_audio_in_video=True).sound is None


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_an_images_size_is_that_of_the_upright_image(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.new("RGB", (30, 20)).save(file := io.BytesIO(), kind, exif=exif)
    upright = (30, 20) if orientation > 4 else (20, 30)
    assert image_size(file.getvalue()) == open_image(file.getvalue()).size[::-1] == upright


def loaded(source, **settings):
    rows = Rows(source, settings := DataSettings(**{"multimodal_keys": KEYS} | settings))
    return [(row.prompt, media.load(row.extras, rows.folders(n), settings, ClipFormat())) for n, row in enumerate(rows)]


def test_paths_bytes_cells_and_content_parts_give_the_same(tmp_path):
    files = {"image": picture("red"), "video": movie(FRAMES), "audio": wav(tone(440))}
    for kind, file in files.items():
        (tmp_path / f"an {kind}").write_bytes(file)
    text = {kind: base64.b64encode(file).decode() for kind, file in files.items()}
    asked = [{"role": "user", "content": "<image><video><audio>Well?"}]

    def columns(cell):
        return {"prompt": asked} | {KEYS[kind]: cell(kind) for kind in files}

    def parts(part):
        return {"prompt": [{"role": "user", "content": [*map(part, files), {"type": "text", "text": "Well?"}]}]}

    samples = audio_of(files["audio"]).samples.tolist()
    rows = [
        columns(lambda kind: f"an {kind}"),
        columns(lambda kind: [text[kind]]),
        columns(lambda kind: [{"type": kind, kind: f"file://{tmp_path}/an {kind}"}]),
        columns(lambda kind: {"path": f"an {kind}"}) | {"audios": {"array": samples, "sampling_rate": 16_000}},
        columns(lambda kind: f"an {kind}") | parts(lambda kind: {"type": kind}),
        parts(lambda kind: {"type": kind, kind: f"an {kind}"}),
        parts(lambda kind: {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:{kind}/x;base64,{text[kind]}"}}),
        parts(lambda kind: {"type": f"input_{kind}", f"input_{kind}": {"data": text[kind], "format": "x"}}),
    ]
    table = pyarrow.Table.from_pylist([columns(lambda kind: {"bytes": files[kind], "path": "gone"})])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    first, *others = loaded([write_rows(tmp_path / "rows.jsonl", rows), str(tmp_path / "rows.parquet")])
    assert others == [first] * 8 and first[0] == asked and first[1].images == (files["image"],)
    assert_shows(first[1].videos[0], FRAMES[::5])


def test_a_parts_own_file_and_the_columns_keep_their_order(tmp_path):
    red, blue = (base64.b64encode(picture(colour)).decode() for colour in ("red", "blue"))
    content = [{"type": "text", "text": "<image>"}, {"type": "image", "image": blue}, {"type": "image"}]
    rows = [{"prompt": [{"role": "user", "content": content}], "images": [red, red]}]
    [(_, found)] = loaded(write_rows(tmp_path / "rows.jsonl", rows))
    assert found.images == (picture("red"), picture("blue"), picture("red"))


def damaged(file):
    start = len(file) // 2
    return file[:start] + bytes(range(256)) * 2 + file[start + 512 :]


NOISE = np.random.default_rng(0).integers(256, size=(30, 64, 96, 3), dtype=np.uint8)
HISS = np.random.default_rng(0).uniform(-0.5, 0.5, 48_000).astype(np.float32)
BROKEN = [
    ("video", lambda: None, "there is no such file"),
    ("video", lambda: b"", "the file is empty"),
    ("audio", lambda: b"not a sound" * 100, "it is corrupt, or not one of MP4, WEBM"),
    ("video", lambda: movie(NOISE)[:50_000], "it is corrupt, or not one of"),
    ("video", lambda: movie(NOISE, form="webm", video="libvpx-vp9")[:50_000], r"it is cut off after \S+ of its 3.0 s"),
    ("video", lambda: damaged(movie(NOISE)), "it is corrupt"),
    ("audio", lambda: encode("flac", sound=HISS, audio="flac")[:40_000], "it is (cut off|corrupt)"),
    ("audio", lambda: plain_wav(tone(440)[None], 16_000)[:30_000], "it is cut off after 30,000 of its 48,044 bytes"),
    ("audio", lambda: plain_wav(np.zeros((1, 0)), 16_000), "its audio is empty"),
    ("audio", lambda: encode("wav", sound=np.full(9, np.nan, "f4"), audio="pcm_f32le"), "it is corrupt: some samples"),
    ("video", lambda: wav(tone(440)), "it holds no video"),
    ("audio", lambda: movie(FRAMES), "it holds no audio"),
    ("video", lambda: movie(FRAMES, 2), r"it is longer than the limit of 5 s \(--max-clip-seconds\)"),
    ("audio", lambda: plain_wav(np.zeros((1, 100_000)), 1), "it is longer than the limit of 5 s"),
    ("video", lambda: gif(FRAMES).replace(b"\x60\0\x40\0", b"\xff\x7f\xff\x7f", 1), "it (is corrupt|has 32767 x)"),
]


@pytest.mark.parametrize(("kind", "make", "message"), BROKEN)
def test_a_bad_clip_names_its_row(tmp_path, kind, make, message):
    (tmp_path / "good").write_bytes(movie(FRAMES, sound=tone(440)))
    if (file := make()) is not None:
        (tmp_path / "bad").write_bytes(file)
    rows = [{"prompt": f"<{kind}>?", KEYS[kind]: name} for name in ("good", "bad", "good")]
    with pytest.raises(UsageError, match=rf"rows.jsonl, line 2: {kind} 1 \(bad\): {message}"):
        Rows(write_rows(tmp_path / "rows.jsonl", rows), DataSettings(multimodal_keys=KEYS, max_clip_seconds=5))


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"prompt": "<video><video>", "videos": "a"}, KEYS, "the prompt has 2 <video> placeholders, but the row has 1"),
        ({"prompt": "Hear?", "audios": ["a"]}, KEYS, "the prompt has 0 <audio> placeholders, but the row has 1"),
        ({"prompt": "<audio>", "sound": "a"}, KEYS, "there is no column 'audios'"),
        ({"prompt": "Hear?", "sound": "a"}, KEYS, "there is no column 'images'"),
        ({"prompt": "<video>", "videos": "rtsp://127.0.0.1/a"}, KEYS, "a video is a URL"),
        ({"prompt": "<video>", "videos": {"video": "a", "video_start": 3}}, KEYS, "a video has a video_start"),
        ({"prompt": "<audio>", "audios": {"array": [0.1]}}, KEYS, 'must be numbers, with a "sampling_rate"'),
        ({"prompt": "<video>", "videos": "a"}, {}, 'would not get. Add {"video": "videos"}'),
        ({"prompt": chat({"type": "image", "image": "a"})}, {}, 'would not get. Add {"image": "images"}'),
        ({"prompt": chat({"type": "file", "file": "a"})}, KEYS, "must be text, an image, a video or audio"),
    ],
)
def test_a_row_that_does_not_fit_its_media_is_named(tmp_path, row, keys, message):
    with pytest.raises(UsageError, match=f"rows.jsonl, line 1: .*{message}"):
        Rows(write_rows(tmp_path / "rows.jsonl", [row]), DataSettings(multimodal_keys=keys))


@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{url}/a.ts\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\ngood.mp4\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile good.mp4\n",
        '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>{url}</BaseURL></MPD>',
    ],
)
@pytest.mark.parametrize("name", ["list.m3u8", "list.mp4"])
def test_a_playlist_opens_nothing(tmp_path, monkeypatch, playlist, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.mp4").write_bytes(movie(FRAMES))
    with socket.create_server(("127.0.0.1", 0)) as server:
        (tmp_path / name).write_text(playlist.format(url=f"http://127.0.0.1:{server.getsockname()[1]}"))
        with pytest.raises(UsageError, match=r"line 1: video 1 .* not one of MP4"):
            loaded(write_rows(tmp_path / "rows.jsonl", [{"prompt": "<video>", "videos": name}]))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_process_that_has_decoded_a_video_can_fork():
    """As a user's reward or agent may, with multiprocessing."""
    media.threads().submit(read_video, io.BytesIO(movie(FRAMES)), DataSettings(), ClipFormat()).result()
    child = multiprocessing.get_context("fork").Process(target=os._exit, args=(7,))
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 7
