"""Measures a converted model against its fp32 reference.

`evidence.py` runs the reference on the samples, `judge.py` runs a candidate on them, `compare/` holds each output
against the reference's, and `wording.py` puts the comparison into words. The verdict is made in `pipeline/check.py`.
The package is not called `verify`, since that name belongs to the public function `onnx_fp16.verify`.
"""
