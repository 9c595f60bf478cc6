import pytest

from policies.errors import UsageError
from rollick import storage


def test_older_versions_open_and_newer_ones_are_refused(tmp_path):
    path = tmp_path / "file"
    for version in 1, 2:
        storage.save(path, "thing", version, {"a": 1})
        assert storage.load_with_version(path, "thing", 2) == (version, {"a": 1})
    with pytest.raises(UsageError, match=r"version 2.*Upgrade"):
        storage.load(path, "thing", 1)
    storage.save(path, "thing", 0, {})
    with pytest.raises(storage.Damaged):
        storage.load(path, "thing", 2)
