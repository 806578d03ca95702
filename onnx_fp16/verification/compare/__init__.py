"""Holds an output against its reference, row by row. docs/verification.md states the rules.

`error.py` measures each row, and `gates.py` looks within each for damage that its norm hides. Both take their scales
from `profile.py`, which describes the reference alone, so that a candidate cannot influence its own excuses.
"""
