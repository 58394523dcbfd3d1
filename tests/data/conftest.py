import pytest

from fastmlr.data import load_tabular


@pytest.fixture
def load(tmp_path):
    """Writes text or bytes to a file of the given name and loads it."""

    def write_and_load(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_tabular(path, **options)

    return write_and_load
