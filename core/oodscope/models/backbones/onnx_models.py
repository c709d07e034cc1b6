"""A model named as `onnx:FILE`, which ONNX Runtime runs on the CPU behind the interface of a torch module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.data.decoding.resize import ImageSize, to_image_size
from oodscope.models.backbones import onnx_graph
from oodscope.models.backbones.checkpoint_files import CheckpointFiles, import_extra, read_onnx_model, summarize_error
from oodscope.models.backbones.layers import select_inner_blocks
from oodscope.models.backbones.model_output import FEATURE_KEYS, LOGITS_KEY
from oodscope.runtime.errors import ConfigError, DataError
from oodscope.runtime.lazy_array import Array

_INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_MAX_RELATIVE_ERROR = 1e-2  # a float16 model must pass
_LOG_FATAL_ONLY = 4


class OnnxModel(nn.Module):
    """Maps normalized images to the features that enter the graph's classifier, or else to the graph's output.

    Attributes:
        fixed_size: The height and width that the graph requires, or None if they are dynamic.
        block_names: The names of placeholder modules, one for each residual block. The outputs of the blocks that
            `select_inner_blocks` selects pass through these modules, where hooks can read them.
    """

    def __init__(self, backbone: str, files: CheckpointFiles) -> None:
        super().__init__()
        self._backbone = backbone
        model = read_onnx_model(files.weights[0], backbone, with_external_data=True)
        graph = model.graph
        self._features_name, self._classifier_operator = _select_features(graph, backbone)
        input_names = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
        if len(input_names) != 1:
            raise ConfigError(f'"{backbone}" must have one input, the images, but has {sorted(input_names)}.')

        block_outputs = onnx_graph.list_block_outputs(graph, input_names.pop())
        self.blocks = nn.ModuleList(nn.Identity() for _ in block_outputs)
        self.block_names = [f"blocks.{index}" for index in range(len(block_outputs))]
        tensors_by_block = dict(zip(self.block_names, block_outputs, strict=True))
        self._tensors_by_block = {
            name: tensors_by_block[name] for name in select_inner_blocks(self.block_names).values()
        }
        operator_names = self._classifier_operator.tensor_names if self._classifier_operator else []
        self._session = _create_session(model, [*operator_names, *self._tensors_by_block.values()], backbone)

        (self._input,) = self._session.get_inputs()
        shape = [size if isinstance(size, int) and size > 0 else None for size in self._input.shape]
        if len(shape) != 4 or 3 not in (shape[1] or 3, shape[3]) or self._input.type not in _INPUT_DTYPES:
            raise ConfigError(
                f'"{backbone}" must take floating-point RGB images of shape (N, 3, H, W) or (N, H, W, 3), '
                f"but takes a {self._input.type} of shape {self._input.shape}."
            )
        self._fixed_batch_size = shape[0]
        self._has_channels_last = shape[1] != 3 and shape[3] == 3
        height, width = shape[1:3] if self._has_channels_last else shape[2:]
        self.fixed_size: ImageSize | None = to_image_size(height, width) if height and width else None

    def forward(self, images: Tensor) -> Tensor:
        """Return the features of `images`, shape (n_images, feature_dim)."""
        names = list(dict.fromkeys([self._features_name, *self._tensors_by_block.values()]))
        batches = images.split(self._fixed_batch_size or len(images))
        batch_tensors = [self._run_session(batch, names) for batch in batches]

        def concatenate_batches(name: str) -> Tensor:
            rows = np.concatenate([tensors[name] for tensors in batch_tensors])[: len(images)]
            return torch.from_numpy(rows).to(images.device, torch.float32)

        for block_name, tensor_name in self._tensors_by_block.items():
            self.get_submodule(block_name)(concatenate_batches(tensor_name))
        return concatenate_batches(self._features_name).flatten(1)

    def inspect_outputs(self, images: Tensor) -> nn.Linear | None:
        """Return the graph's classifier, verified on `images`. Drop the blocks if their first axis is not the batch."""
        operator = self._classifier_operator
        batch = images[: self._fixed_batch_size]
        batch_size = self._fixed_batch_size or len(batch)
        tensors = self._run_session(batch, [output.name for output in self._session.get_outputs()])
        block_outputs = [tensors[name] for name in self._tensors_by_block.values()]
        if not all(output.ndim in (3, 4) and len(output) == batch_size for output in block_outputs):
            self.block_names = []
            self._tensors_by_block = {}
        features = tensors[self._features_name]
        if len(features) != batch_size or features[0].squeeze().ndim > 1:
            raise ConfigError(
                f'"{self._backbone}" must give one row of logits or features per image, but "{self._features_name}" '
                f"has shape {features.shape} for {batch_size} images. Detection and segmentation are not supported."
            )
        if operator is None:
            return None
        weight, bias = operator.read_parameters(tensors)
        logits = tensors[operator.logits].reshape(batch_size, -1).astype(np.float32)
        has_matching_shapes = weight.shape == (logits.shape[1], features[0].size) and len(bias) == len(weight)
        error = (
            np.linalg.norm(features.reshape(batch_size, -1) @ weight.T + bias - logits)
            if has_matching_shapes
            else np.inf
        )
        if not error <= _MAX_RELATIVE_ERROR * np.linalg.norm(logits):
            raise ConfigError(
                f'The last operator of "{self._backbone}" is not a linear classifier. Export its features.'
            )
        classifier = nn.Linear(weight.shape[1], len(weight))
        classifier.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
        return classifier

    def _run_session(self, images: Tensor, names: Sequence[str]) -> dict[str, Array]:
        """Return the tensors `names` for `images`, which are padded if the graph has a fixed batch size."""
        inputs = images.permute(0, 2, 3, 1) if self._has_channels_last else images
        values = np.zeros((self._fixed_batch_size or len(inputs), *inputs.shape[1:]), _INPUT_DTYPES[self._input.type])
        values[: len(inputs)] = inputs.cpu().numpy()
        try:
            return dict(zip(names, self._session.run(names, {self._input.name: values}), strict=True))
        except Exception as error:  # ONNX Runtime's exception types have no common base class
            raise ConfigError(
                f'"{self._backbone}" cannot run on an input of shape {values.shape} ({summarize_error(error)}). '
                "Check image_size."
            ) from error


def _select_features(graph: Any, backbone: str) -> tuple[str, onnx_graph.LinearOperator | None]:
    """Return the name of the tensor that holds the features, and the classifier that takes them, if there is one."""
    output_names = [output.name for output in graph.output]
    feature_names = [name for name in FEATURE_KEYS if name in output_names]
    logits_names = (
        [LOGITS_KEY] if LOGITS_KEY in output_names else [name for name in output_names if name not in feature_names]
    )
    operators = {operator for name in logits_names if (operator := onnx_graph.find_linear_operator(graph, name))}
    operators = {operator for operator in operators if operator.features in output_names} or operators
    if len(operators) == 1:
        (operator,) = operators
        return operator.features, operator
    if feature_names:
        return feature_names[0], None
    if len(output_names) == 1 and LOGITS_KEY not in output_names and not onnx_graph.is_quantized(graph):
        return output_names[0], None
    raise ConfigError(
        f'"{backbone}" does not end in one linear classifier, so the features behind its outputs {output_names} are '
        'unknown. Export the model without quantisation, or with an output named "features".'
    )


def _create_session(model: Any, tensor_names: list[str], backbone: str) -> Any:
    """Return a session for `model` that also outputs `tensor_names`."""
    onnxruntime = import_extra("onnxruntime", "onnx", backbone)
    onnxruntime.disable_telemetry_events()
    for name in sorted(set(tensor_names) - {output.name for output in model.graph.output}):
        model.graph.output.add(name=name)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _LOG_FATAL_ONLY  # errors are also raised as exceptions
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exception types have no common base class
        raise DataError(f'ONNX Runtime cannot load "{backbone}" ({summarize_error(error)}).') from error
