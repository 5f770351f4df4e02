"""The checks in the form that they take for a script, whose saves and loads are its own."""
