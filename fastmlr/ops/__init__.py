"""One folder an op: its function, its reference, its launchers and its cases."""

import pkgutil

NAMES = tuple(sorted(x.name for x in pkgutil.iter_modules(__path__) if x.name[0] != "_"))
