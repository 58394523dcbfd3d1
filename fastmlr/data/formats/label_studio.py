"""Label Studio's full JSON export. Its JSON-MIN and CSV exports are plain records and tables."""

import re
from collections import Counter
from typing import Any

from fastmlr.data.files import Source
from fastmlr.data.formats.json_records import frame_of_records
from fastmlr.data.frame import Frame
from fastmlr.data.label_cells import Verdicts
from fastmlr.data.reading import Reading

KINDS = ("table", "text", "images")

Choices = set[tuple[str, str]]  # each is a question's name and a label


def recognises(source: Source, reading: Reading) -> bool:
    task = source.first_record
    return isinstance(task.get("data"), dict) and bool({"annotations", "completions"} & {*task})


def read(source: Source, reading: Reading) -> Frame:
    """A label that only some of a task's annotators chose is unknown. Predictions are unread."""
    try:
        tasks = [(task, _answers(task)) for _, task in source.records]
        records = [{"id": task.get("id"), **task["data"]} for task, _ in tasks]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{source.path} is not in Label Studio's format: {error!r}") from error
    chosen = {choice for _, answers in tasks for answer in answers for choice in answer}
    uses = Counter(label for _, label in chosen)
    names = {(question, x): x if uses[x] == 1 else f"{question}: {x}" for question, x in chosen}
    for record, (_, answers) in zip(records, tasks, strict=True):
        record["annotations"] = "?"
        if answers:
            agreed, any_chose = set.intersection(*answers), set.union(*answers)
            torn = sorted(names[choice] for choice in any_chose - agreed)
            labels = sorted(names[choice] for choice in agreed)
            record["annotations"] = Verdicts(labels, (), torn) if torn else labels
            if torn:
                reading.note("left out the labels on which a task's annotators differ")
    frame = frame_of_records(source.path, list(enumerate(records, 1)), "row")
    frame.label_columns = [column for column in frame.columns if column.title == "annotations"]
    return frame


def _answers(task: dict[str, Any]) -> list[Choices]:
    annotations = task.get("annotations", task.get("completions")) or []
    return [
        {
            (result.get("from_name", ""), "/".join(label) if isinstance(label, list) else label)
            for result in annotation["result"]
            for key, labels in result.get("value", {}).items()
            if re.fullmatch(r"choices|taxonomy|[a-z]*labels", key)
            for label in labels
        }
        for annotation in annotations
        if not annotation.get("was_cancelled")
    ]
