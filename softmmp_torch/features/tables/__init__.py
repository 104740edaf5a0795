"""The encoder of tables, and the kinds of column that it knows."""

from softmmp_torch.features.tables.column import Column, ColumnKind
from softmmp_torch.features.tables.registry import register_column_kind

__all__ = ["Column", "ColumnKind", "register_column_kind"]
