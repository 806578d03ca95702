from onnx_fp16.cli import main

main()
