import numpy as np
import pytest

from policies.errors import UsageError
from rollick.store import msgpack_files, records
from tests.helpers import assert_same


def test_older_versions_open_and_newer_ones_are_refused(tmp_path):
    path = tmp_path / "file"
    for version in 1, 2:
        msgpack_files.save(path, "thing", version, {"a": 1})
        assert msgpack_files.load_with_version(path, "thing", 2) == (version, {"a": 1})
    with pytest.raises(UsageError, match=r"version 2.*Upgrade"):
        msgpack_files.load(path, "thing", 1)
    msgpack_files.save(path, "thing", 0, {})
    with pytest.raises(msgpack_files.Damaged):
        msgpack_files.load(path, "thing", 2)


def test_arrays_that_do_not_fit_the_body_follow_it_and_are_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MOST_BYTES_IN_BODY", 20)
    path, grid = tmp_path / "file", np.arange(24.0).reshape(4, 6)
    data = {"small": np.arange(2), "turned": grid.T, "one": np.array(2.5), "mask": grid > 7}
    data |= {"none": np.zeros((0, 3)), "inner": {"rows": grid[::2].astype(">i2")}}
    msgpack_files.save(path, "thing", 1, data)
    loaded, whole = msgpack_files.load(path, "thing", 1), path.read_bytes()
    assert_same(loaded, data)
    assert loaded["one"].shape == () and whole.endswith(data["inner"]["rows"].tobytes())
    for at in range(len(whole) - 250, len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for damaged in whole[:at], flipped, whole + b"\0":
            path.write_bytes(damaged)
            with pytest.raises(msgpack_files.Damaged):
                msgpack_files.load(path, "thing", 1)
