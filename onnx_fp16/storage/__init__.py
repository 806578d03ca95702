"""Reading and writing models, with their weights left on disk.

In memory a model is an ordinary `onnx.ModelProto` whose big tensors are references: external data
with an absolute location, which may be the `.onnx` file itself.
"""
