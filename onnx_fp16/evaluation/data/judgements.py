"""Queries, documents, and how relevant a document is to a query."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from onnx_fp16.errors import InputError
from onnx_fp16.samples.readers.tables import records

_ID = ("_id", "id")
_GRADE = ("relevance", "score", "label")


@dataclass
class Collection:
    queries: dict[str, str] = field(default_factory=dict)
    """By their ids, as are the documents."""
    documents: dict[str, str] = field(default_factory=dict)
    grades: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    """By query and document. 0 is not relevant, and so is a document that was not judged."""


def is_collection(folder: Path) -> bool:
    return (folder / "queries.jsonl").is_file() and (folder / "corpus.jsonl").is_file()


def read_collection(path: Path) -> Collection:
    """From a folder in BEIR's layout, or from a table with a row for each judged pair."""
    if path.is_dir():
        return _read_folder(path)
    collection = Collection()
    for place, (query, document, grade), _ in records(path, ("query", "question"), ("document", "passage"), _GRADE):
        collection.queries[query], collection.documents[document] = query, document
        collection.grades[query][document] = _grade(grade, place)
    return collection


def _read_folder(folder: Path) -> Collection:
    judgements = next((path for path in (folder / "qrels/test.tsv", folder / "qrels.tsv") if path.is_file()), None)
    if not is_collection(folder) or judgements is None:
        raise InputError(f"{folder} needs queries.jsonl, corpus.jsonl, and qrels.tsv or qrels/test.tsv.")
    collection = Collection()
    for _, (name, text), _ in records(folder / "queries.jsonl", _ID, ["text"]):
        collection.queries[name] = text
    for _, (name, text), record in records(folder / "corpus.jsonl", _ID, ["text"]):
        collection.documents[name] = f"{record.get('title') or ''} {text}".strip()
    for place, (query, document, grade), _ in records(judgements, ["query-id"], ("corpus-id", "doc-id"), _GRADE):
        for kind, name, known in (("query", query, collection.queries), ("document", document, collection.documents)):
            if name not in known:
                raise InputError(f"{place}: there is no {kind} {name!r}.")
        collection.grades[query][document] = _grade(grade, place)
    return collection


def _grade(text: str, place: str) -> float:
    try:
        grade = float(text)
    except ValueError:
        grade = math.nan
    if not math.isfinite(grade):
        raise InputError(f"{place}: the relevance must be a number, such as 0 or 1, and not {text!r}.")
    return max(grade, 0.0)
