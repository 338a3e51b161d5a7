"""Side tables, and the columns that they add to the rows by a left join.

A side table's column is parsed whole, once, and each block gathers its parsed rows. Only a block
that matches a bad cell gathers the raw cells and parses them itself, which raises the error or
skips the row. A side table has one row for each key and no time, so rows of any age match alike.
"""
