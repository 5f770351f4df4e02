"""Code for the processes that a command starts. It needs nothing but the standard library."""
