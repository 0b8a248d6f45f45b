import dataclasses
import pickle

import numpy as np
import pytest

from relax.checkpoint.batches import batch_bytes, read_batch, write_batch
from relax.errors import RelaxError, UsageError
from relax.media import Audio, Video
from relax.sample import Trajectory

IMAGE = bytes(range(256)) * 400


def full_batch():
    rng = np.random.default_rng(0)
    sound = Audio(rng.random(50, np.float32), 16000)
    video = Video(rng.integers(0, 255, (2, 4, 6, 3), np.uint8), 0.5, sound)
    fields = {"rollout_log_probs": np.float32([-1.5, np.nan]), "weights": np.broadcast_to(np.float32(0.25), 2)}
    routes = rng.integers(0, 8, (4, 3, 2), np.int16)
    first = Trajectory(np.int32([5, 6, 7, 8, 9]), np.int64([2, 4]), fields, routes, np.float32(0.5), 3, 1, np.int64(7))
    return [
        dataclasses.replace(first, images=(IMAGE, b"other"), videos=(video,), audios=(sound,)),
        dataclasses.replace(first, images=(IMAGE,), is_example=True, prompt_id=2**63 + 1, bound=True, sample=None),
        Trajectory(np.int64([1]), np.int64([]), reward=float("-inf")),
    ]


def test_every_field_comes_back_and_shared_media_are_stored_once(tmp_path):
    write_batch(path := tmp_path / "new" / "batch.npz", batch := full_batch())
    for ours, read in zip(batch, read_batch(path), strict=True):
        np.testing.assert_equal(vars(read), vars(ours))
        assert (read.tokens.dtype, read.targets.dtype) == (ours.tokens.dtype, ours.targets.dtype)
    assert len(IMAGE) < path.stat().st_size < 1.1 * len(IMAGE)
    assert len(IMAGE) < batch_bytes(batch) < 1.1 * len(IMAGE)
    assert [each.name for each in path.parent.iterdir()] == ["batch.npz"]
    write_batch(path, [])
    assert read_batch(path) == []


def test_a_damaged_file_is_refused_by_name(tmp_path):
    write_batch(path := tmp_path / "batch.npz", full_batch())
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 300, len(whole) // 2)]
    for content in (b"", whole[:-30], whole[: len(whole) // 2], b"text", *flipped):
        path.write_bytes(content)
        with pytest.raises(UsageError, match=r"batch\.npz is damaged"):
            read_batch(path)
    with pytest.raises(UsageError, match=r"cannot read the batch .*gone\.npz: No such file"):
        read_batch(tmp_path / "gone.npz")
    np.savez(path, other=np.zeros(3))
    with pytest.raises(UsageError, match="not a batch that Relax wrote"):
        read_batch(path)


def test_a_pickle_is_not_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "plain.npz").write_bytes(pickle.dumps(Touches()))
    np.savez(tmp_path / "inside.npz", index=np.array([Touches()], object))
    for name in ("plain.npz", "inside.npz"):
        with pytest.raises(UsageError, match="damaged"):
            read_batch(tmp_path / name)
    assert not (tmp_path / "touched").exists()


def test_a_write_that_fails_leaves_nothing(tmp_path):
    (tmp_path / "batch.npz" / "inner").mkdir(parents=True)
    with pytest.raises(RelaxError, match=r"cannot write .*batch\.npz"):
        write_batch(tmp_path / "batch.npz", full_batch())
    assert [each.name for each in tmp_path.iterdir()] == ["batch.npz"]
