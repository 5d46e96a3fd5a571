"""The old name of `objects` and `tables`."""

from whynan.records import objects
from whynan.records.objects import attributes, is_table, live_frames, public_name, reachable
from whynan.records.tables import Table, numbers
from whynan.records.tables import find_tables as tables

__all__ = ["Table", "attributes", "is_table", "live_frames", "numbers", "public_name", "reachable", "tables"]


def variables(_: object) -> list[tuple[str, object]]:
    return objects.variables()
