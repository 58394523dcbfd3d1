"""`pytest bench` measures, and rewrites the tables in bench/results that it has run."""

import pytest
from measuring import save


@pytest.fixture(scope="session")
def record():
    """`record(table, rows)` adds dicts of numbers to a table."""
    tables = {}

    def add(table, rows):
        tables.setdefault(table, []).extend(rows)
        save(table, tables[table])

    return add
