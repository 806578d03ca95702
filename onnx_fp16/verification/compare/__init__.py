"""Holds an output against its reference. docs/verification.md states the rules.

`error.py` measures one sample, and `gates.py` looks over all samples for damage that one norm hides. Both take their
scales from `profile.py`, which describes the reference alone, so that a candidate cannot influence its own excuses.
"""
