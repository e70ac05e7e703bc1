import onnx
import onnx.parser

import eopt

LAYER = """
    h{i} = MatMul(x{i}, up)  r{i} = Relu(h{i})  d{i} = MatMul(r{i}, down)
    s{i} = Softmax<axis=0>(d{i})  t{i} = Sin(s{i})  c{i} = Softmax<axis=0>(t{i})
    a{i} = Add(c{i}, x{i})  x{j} = LayerNormalization(a{i}, scale)"""


def declared_rows(**options):
    layers = "".join(LAYER.format(i=i, j=i + 1) for i in range(3))
    inputs = "float[n,8] x0, float[8,512] up, float[512,8] down, float[8] scale"
    text = f"g ({inputs}) => (float[n,8] x3) {{{layers}}}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
    graph = eopt.optimize(
        onnx.shape_inference.infer_shapes(model), dims={"n": 8192}, skip=["statistics"], **options
    ).graph
    branches = [attribute.g for node in graph.node if node.op_type == "If" for attribute in node.attribute]
    assert branches
    declared = [*(value for part in (graph, *branches) for value in part.value_info), *graph.output]
    return {
        value.name: value.type.tensor_type.shape.dim[0].dim_param
        for value in declared
        if value.name[1:].isdigit()
    }


def test_sizes_get_names_of_their_own_except_in_outputs_and_residual_sums():
    rows = declared_rows()
    assert len({rows["t0"], rows["t1"], rows["t2"], "n"}) == 4
    assert {rows[name] for name in ("c1", "x1", "x3")} == {"n"}


def test_a_plain_runtime_keeps_the_names():
    assert set(declared_rows(runtime="plain").values()) == {"n"}
