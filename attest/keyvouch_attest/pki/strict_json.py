"""JSON in which a repeated key is an error, so that no two readers can disagree on it."""

import json
from typing import Any


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) != len(pairs):
        raise ValueError("a repeated key")
    return table


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def loads(body: bytes) -> Any:
    return DECODER.decode(body.decode("utf-8-sig"))
