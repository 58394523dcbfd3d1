"""`pytest bench` measures, and rewrites the tables in bench/results that it has run."""

import pytest
from measuring import save


@pytest.fixture(scope="session")
def record():
    """`record(table, rows)` adds flat dicts to a table; their keys are its headings."""
    tables = {}

    def add(table, rows):
        tables.setdefault(table, []).extend(rows)
        save(table, tables[table])

    return add
