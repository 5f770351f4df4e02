"""Tell contents apart within one run. What outlasts a run, as a golden does, has a SHA-256 instead."""

import hashlib
from io import BufferedReader

from xxhash import xxh3_128

new_digest = xxh3_128
"""Hashing is most of the plugin's work on a large model, and this is many times faster than SHA-256."""


def file_digest(file: BufferedReader) -> str:
    return hashlib.file_digest(file, new_digest).hexdigest()
