"""NVIDIA's TensorRT, with a strongly typed network, in which the file decides every precision.

The operators and their types follow the support matrix of TensorRT's ONNX parser, release 11.0.

TensorRT fuses attention and the like by itself, so only standard operators are written. It computes a normalisation's
statistics in fp32. It may add up an fp16 product in fp16, unless the factors are cast to fp32 first. Tensor cores
add a bfloat16 product up in fp32.
"""

from __future__ import annotations

from functools import partial

from onnx import ModelProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.operators import ops
from onnx_fp16.targets import accumulation, common
from onnx_fp16.targets.cuda.rounding import standard
from onnx_fp16.targets.half import FLOAT16, HalfType
from onnx_fp16.targets.target import Target

_IN_BOTH_HALF_TYPES = ops(
    """Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Cast CastLike
    Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout Einsum
    Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GroupNormalization GRU HardSigmoid HardSwish Hardmax Identity If
    ImageScaler InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop LRN
    LSTM LpNormalization LpPool MatMul Max MaxPool Mean Min Mod Mul Neg OneHot Pad
    ParametricSoftplus Pow PRelu QuantizeLinear RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range
    Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Reshape Resize ReverseSequence RMSNormalization RNN RotaryEmbedding Round ScaledTanh Scan
    Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign
    SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh TensorScatter ThresholdedRelu Tile TopK Transpose Trilu
    Unsqueeze Upsample Where"""
)
_IN_FLOAT16_ONLY = ops(
    "BlackmanWindow DeformConv GridSample HammingWindow HannWindow Mish NonMaxSuppression NonZero RoiAlign"
)
# The parser spells MeanVarianceNormalization with an fp32 term, so in a half type no engine builds.
_IN_NEITHER = ops("And DequantizeLinear MeanVarianceNormalization Not Or STFT Xor")
_OPERATORS = _IN_BOTH_HALF_TYPES | _IN_FLOAT16_ONLY | _IN_NEITHER

_DATA_ALONE = {"Resize": ["T", "T1"], "LayerNormalization": ["T"]}
"""In all other operators, every float input must have the same type."""

_TENSOR_CORE_DEPTH = 8  # On Ampere and Ada, one instruction adds this many terms and rounds. Later GPUs add 16.
_HALF_SUMS = accumulation.HalfSums(accumulation.PRODUCTS | accumulation.POOLS | {"Attention"}, _TENSOR_CORE_DEPTH)


def target(half: HalfType) -> Target:
    return Target(
        name="tensorrt",
        label="TensorRT",
        half=half,
        backends=("tensorrt",),
        uses_tf32=True,
        tf32_remedy="Build the engine with trtexec's --noTF32, or clear BuilderFlag.TF32",
        refusal=_refusal,
        half_kernel=partial(_half_kernel, half),
        unstable=common.unstable_operators(half, "TensorRT"),
        # The parser has RMSNormalization only from release 10.15 on, and TensorRT fuses the nodes by itself.
        fusions=[fusion for fusion in common.STANDARD_FUSIONS if fusion.kind != "RMSNormalization"],
        half_sums=_HALF_SUMS if half is FLOAT16 else None,
        inner_rounding=standard.REDUCTIONS,
    )


def _half_kernel(half: HalfType, op: str, version: int) -> list[str]:
    if op in _IN_BOTH_HALF_TYPES or (half is FLOAT16 and op in _IN_FLOAT16_ONLY):
        return _DATA_ALONE.get(op, ["T", "T1", "T2", "U", "V"])
    return []


def _refusal(model: ModelProto) -> str | None:
    flow = Flow(model)
    for node in walk.nodes(flow.model.graph):
        if walk.op(node) not in _OPERATORS:
            return f"it has no operator {walk.op(node)}, which the node {walk.label(node)!r} needs"
    for name, spelled in flow.types.items():
        if not spelled.startswith("tensor") or spelled == "tensor(string)":
            return f"it takes only tensors of numbers, and {name!r} is a {spelled}{_reader(flow, name)}"
    for name, stored in flow.stored.items():
        if stored.sparse:
            return f"it takes no sparse tensors, and {name!r} is one{_reader(flow, name)}"
    return None


def _reader(flow: Flow, value: str) -> str:
    step = next(iter(flow.readers.get(value, ())), None)
    return f", which the node {walk.label(step.node)!r} ({step.op}) reads" if step else ""
