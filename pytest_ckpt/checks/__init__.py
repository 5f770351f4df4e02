"""Judge a record. A check is a plain function, and a new one is one row of `table.TABLE`."""
