"""The `swe` task source: repository tasks in the row formats of the public SWE datasets."""

from si2ca._plugins.tasks.swe.source import Swe

__all__ = ["Swe"]
