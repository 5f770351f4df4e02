"""What a rank records of the code under test: warnings, file operations, outputs."""
