"""Build libraries that stand in for NVIDIA's, so that onnxruntime's real CUDA provider runs without a GPU.

    python tests/stand_ins/build.py FOLDER
    LD_LIBRARY_PATH=FOLDER onnx-fp16 doctor

Loading, fusion and the placement of nodes are then real. No kernel runs, so all values are garbage.
"""

import argparse
import importlib.util
import mmap
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# By the names of their functions. Listing the kernels loads TensorRT's two as well.
LIBRARIES = {
    "libcuda.so.1": r"cu[A-Z]",
    "libcudart.so.13": r"(__)?cuda[A-Z]",
    "libcublas.so.13": r"cublas(?!Lt)",
    "libcublasLt.so.13": r"cublasLt",
    "libcurand.so.10": r"curand",
    "libcudnn.so.9": r"cudnn",
    "libnvinfer.so.10": r"(create|get)(Infer|Plugin)",
    "libnvonnxparser.so.10": r"\w*NvOnnxParser",
}
_WORK = r"cublas\w*([Gg]emm\w*|Matmul)|cudnn\w*(Forward\w*|Execute|ReduceTensor|AddTensor)|cudaMem(cpy|set)\w*"
BEHAVIOUR = Path(__file__).with_name("behaviour.c")


class UnsupportedError(Exception):
    """The stand-ins cannot work on this machine."""


def build(folder):
    providers = _providers()
    imports = dict(re.findall(r" U (\w+)@?(\S*)", _output("nm", "--dynamic", "--undefined-only", *providers)))
    if "libcudart.so.13" not in imports.values():
        raise UnsupportedError("the stand-ins are those of CUDA 13, and this onnxruntime-gpu is built for another")
    names = {*imports, *_looked_up(providers[0])}
    folder.mkdir(parents=True, exist_ok=True)
    for library, pattern in LIBRARIES.items():
        _link(folder / library, sorted(name for name in names if re.match(pattern, name)), library in imports.values())
    return folder


def _providers():
    if sys.platform != "linux" or not all(map(shutil.which, ("gcc", "nm"))):
        raise UnsupportedError("the stand-ins need Linux, gcc and nm")
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    cuda, tensorrt = (package / "capi" / f"libonnxruntime_providers_{name}.so" for name in ("cuda", "tensorrt"))
    if not cuda.exists():
        raise UnsupportedError("this onnxruntime has no CUDA provider")
    return [path for path in (cuda, tensorrt) if path.exists()]


def _looked_up(provider):
    """cuDNN is opened at run time, so its functions are only strings in the provider."""
    with provider.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as image:
        return [name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", image)]


def _link(library, names, is_versioned):
    """The linker gives each function that behaviour.c lacks one of its general bodies."""
    with tempfile.TemporaryDirectory() as temporary:
        script = Path(temporary, "library.ld")
        exported = "".join(f"{name}; " for name in ["stand_in_calls", "stand_in_descriptors", *names])
        defaults = "".join(f"EXTERN({name}) PROVIDE({name} = {_body(name)});\n" for name in names)
        script.write_text(f"{defaults}VERSION {{ {library.name * is_versioned} {{ global: {exported}local: *; }}; }}")
        _output("gcc", "-shared", "-fPIC", "-w", f"-Wl,-soname={library.name}", "-o", library, BEHAVIOUR, script)


def _body(name):
    if re.fullmatch(r"cu(da|blas|dnn)Get\w*(Error|Status)(Name|String)", name) and "Last" not in name:
        return "stand_in_describe"
    if re.fullmatch(r"(__)?cudaLaunch(Cooperative)?Kernel(ExC)?", name):
        return "stand_in_launch"
    if re.fullmatch(_WORK, name):
        return "stand_in_count"
    return "stand_in_create" if re.match(r"cu(da|blas|dnn)\w*Create", name) else "stand_in_succeed"


def _output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    try:
        build(parser.parse_args().folder)
    except UnsupportedError as error:
        parser.error(str(error))
