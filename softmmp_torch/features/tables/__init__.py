"""The encoder of tables, and the kinds of column that it knows."""
