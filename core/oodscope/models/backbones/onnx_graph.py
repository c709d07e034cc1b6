"""Analysis of an ONNX graph: its final linear operator, and the ends of its residual blocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oodscope.runtime.lazy_array import Array

# Operators that may follow the classifier.
_OUTPUT_OPERATORS = {"Cast", "Flatten", "Identity", "LogSoftmax", "Reshape", "Sigmoid", "Softmax", "Squeeze"}
_LINEAR_OPERATORS = {"Conv", "Gemm", "MatMul"}
_SHAPE_OPERATORS = {"Shape", "Size"}


@dataclass(frozen=True)
class LinearOperator:
    """The tensor names of a classifier. `bias` is empty if it has none."""

    features: str
    weight: str
    bias: str
    logits: str
    is_transposed: bool  # the weight has the shape (feature_dim, n_classes)

    @property
    def tensor_names(self) -> list[str]:
        """The names of the tensors that `read_parameters` and its verification need."""
        return [name for name in (self.features, self.weight, self.bias, self.logits) if name]

    def read_parameters(self, tensors: Mapping[str, Array]) -> tuple[Array, Array]:
        """Return the weight, shape (n_classes, feature_dim), and the bias, shape (n_classes,), in `tensors`."""
        weight = tensors[self.weight].T if self.is_transposed else tensors[self.weight]
        bias = tensors[self.bias] if self.bias else np.zeros(len(weight))
        return weight.reshape(len(weight), -1).astype(np.float32), bias.ravel().astype(np.float32)


def find_linear_operator(graph: Any, output_name: str) -> LinearOperator | None:
    """Return the linear operator that gives the graph's output `output_name`, before any softmax, or None."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(output_name)
    while node is not None and node.op_type in _OUTPUT_OPERATORS:
        node = producers.get(node.input[0])
    if node is None:
        return None
    logits_name = node.output[0]
    bias_name = node.input[2] if len(node.input) > 2 else ""
    if node.op_type == "Add":
        for product_name, addend_name in (node.input, reversed(node.input)):
            if product_name in producers and producers[product_name].op_type == "MatMul":
                node, bias_name = producers[product_name], addend_name
                break
    if node.op_type not in _LINEAR_OPERATORS:
        return None
    has_torch_layout = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    is_transposed = node.op_type != "Conv" and not has_torch_layout
    return LinearOperator(node.input[0], node.input[1], bias_name, logits_name, is_transposed)


def is_quantized(graph: Any) -> bool:
    """Return whether `graph` has operators on quantized tensors."""
    return any(word in node.op_type for node in graph.node for word in ("uantize", "QLinear", "Integer", "NBits"))


def list_block_outputs(graph: Any, input_name: str) -> list[str]:
    """Return the output of each residual block in order: a sum that no other activation bypasses, or its ReLU."""
    activations = {input_name}
    nodes = []
    for node in graph.node:  # ONNX stores nodes in topological order
        if node.op_type not in _SHAPE_OPERATORS and not activations.isdisjoint(node.input):
            nodes.append(node)
            activations.update(filter(None, node.output))
    last_use_indices = {name: index for index, node in enumerate(nodes) for name in node.input}

    block_outputs: list[str] = []
    pending_names: set[str] = {input_name}  # the activations that a later node reads
    for index, node in enumerate(nodes):
        pending_names = {name for name in (*pending_names, *node.output) if last_use_indices.get(name, -1) > index}
        if pending_names != {node.output[0]}:
            continue
        if node.op_type == "Add" and activations.issuperset(node.input):
            block_outputs.append(node.output[0])
        elif node.op_type == "Relu" and block_outputs[-1:] == [node.input[0]]:
            block_outputs[-1] = node.output[0]
    return block_outputs
