from onnx_fp16.cli import run

run()
