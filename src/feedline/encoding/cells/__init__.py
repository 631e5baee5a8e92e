"""What a cell's spelling means: missing, true or false, a number, a date, a vector, a category."""
