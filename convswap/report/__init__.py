"""What optimising found, as data, and that data as a table, JSON, CSV and HTML."""
