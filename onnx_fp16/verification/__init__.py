"""Judges a converted model against its fp32 reference.

`evidence.py` runs the reference on the samples, `judge.py` runs a candidate on them, `compare/` holds each output
against the reference's, and `verdict.py` puts the outcome into words. The package is not called `verify`, since
that name belongs to the public function `onnx_fp16.verify`.
"""
