"""Shows runs: one as an HTML page, or several as a table of their differences."""
