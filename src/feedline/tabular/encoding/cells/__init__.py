"""These modules read a cell as missing, true or false, a number, a date, a vector or a category."""
