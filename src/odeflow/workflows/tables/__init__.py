"""Tables as people save them, and CSV files that a spreadsheet can open safely."""

from odeflow.workflows.tables.format import TableFormat
from odeflow.workflows.tables.table import Table, TableSource, read_table
from odeflow.workflows.tables.writing import write_csv

__all__ = ["Table", "TableFormat", "TableSource", "read_table", "write_csv"]
