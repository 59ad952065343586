"""The name of a report's page, for code that must recognize a report without importing matplotlib."""

from pathlib import Path

PAGE = "report.html"


def is_report(folder: Path) -> bool:
    """A pattern such as runs/* also matches a report's folder, which commands then pass over."""
    return (folder / PAGE).exists()
