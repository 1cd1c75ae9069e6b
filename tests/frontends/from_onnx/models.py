"""Small ONNX models from text, and the comparison of a program with ONNX Runtime."""

import re

import numpy as np
import onnx
import onnx.parser

import castiron
from castiron._reference.answers import TOLERANCE, error
from castiron._runtime.program import describe, poison, run_ports
from castiron._support.onnx_packages import onnx_runtime

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def model(inputs, body, opset=18, functions="", **weights):
    """Each line of `body` that is not indented further, and starts with `y`, gives outputs.

    A weight that is a list or a Python number becomes int64 or float32.
    """
    indent = re.search(r"^( *)\S", body, re.MULTILINE)[1]
    lines = re.findall(rf"^{indent}(y[\w, ]*) =", body, re.MULTILINE)
    outputs = ", ".join(lines)
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    head = f"<ir_version: 10, opset_import: [{imports}]>"
    made = onnx.parser.parse_model(f"{head} graph ({inputs}) => ({outputs}) {{{body}}} {functions}")
    for name, weight in weights.items():
        array = np.asarray(weight)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        made.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return made


def expected(source, *inputs):
    options = onnx_runtime().SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnx_runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    session = onnx_runtime().InferenceSession(source, options)
    names = (port.name for port in session.get_inputs())
    return session.run(None, dict(zip(names, inputs, strict=True)))


def assert_agrees(program, source, *inputs, tolerance=TOLERANCE):
    poison(program)
    ports = describe(program).method.outputs
    answers = zip(ports, run_ports(program, inputs), expected(source, *inputs), strict=True)
    for port, got, want in answers:
        assert (got.dtype, got.shape) == (want.dtype, want.shape), port.name
        assert error(got, want) <= tolerance, port.name


def check(source, *calls, **options):
    """Compiles it with no example, and compares it with ONNX Runtime on each call's inputs."""
    program = castiron.compile(source, **options)
    for inputs in calls:
        assert_agrees(program, source, *inputs)
    return program


def layers(program):
    return describe(program).bundle.builds[0].routines[0].layers
