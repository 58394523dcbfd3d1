"""Draws the trainers' tables from their stored numbers."""


def as_stored(rows):
    return [{key: cell for key, cell in row.items() if key[0] != "_"} for row in rows]


TABLES = dict.fromkeys(
    """dcspe-accuracy dcspe-fit dcspe-paper dcspe-stages dcspe-step dcspe-terms prompt-memory
    prompt-speed scpnet-ablations scpnet-accuracy scpnet-step scpnet-step-parts
    scpnet-variants""".split(),  # noqa: SIM905
    as_stored,
)
