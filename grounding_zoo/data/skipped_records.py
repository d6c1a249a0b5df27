"""The log of skipped records, which ``gzoo data check``, ``train`` and ``test`` all print."""

from collections.abc import Hashable

from grounding_zoo.errors import format_truncated_list
from grounding_zoo.utils.console import log_info


class SkippedRecords:
    """Records that are in the annotations but are not used, by split and reason."""

    def __init__(self) -> None:
        self._records: dict[tuple[str, str], dict[Hashable, str]] = {}
        self._printed_lines: set[str] = set()

    def add(self, split: str, reason: str, record: str, key: Hashable = None) -> None:
        """Count a record once, however often its split is read.

        Args:
            split: The split that contains the record.
            reason: A plural noun phrase that follows the count, such as "images with no object".
            record: The record's name in the report.
            key: Distinguishes records that have the same name, such as their index in the file.
        """
        self._records.setdefault((split, reason), {})[record, key] = record

    def format_lines(self, split: str) -> list[str]:
        """Return one line for each reason in ``split``, with the count and the first records."""
        return [
            f"{split}: left out {len(records):,} {reason}: {format_truncated_list(list(records.values()))}"
            for (record_split, reason), records in self._records.items()
            if record_split == split
        ]

    def print_new_lines(self, split: str) -> None:
        """Print the lines of ``split`` that have not been printed yet."""
        for line in self.format_lines(split):
            if line not in self._printed_lines:
                self._printed_lines.add(line)
                log_info(line)
