"""Dynamic int8 quantization of linear layers, which halves their time on a CPU without bfloat16."""

import platform

import torch
from torch import Tensor, nn

from oodscope.runtime.device import get_device

# Without VNNI, a processor sums pairs of products in 16 bits. Weights of 7 bits cannot overflow that sum.
_MAX_QUANTIZED_WEIGHT = 63
_MAX_QUANTIZED_INPUT = 127
_INPUT_ZERO_POINT = 128
_MIN_SCALE = 1e-12


def supports_int8() -> bool:
    """Return whether the device is an x86 CPU with oneDNN and vector instructions."""
    has_onednn = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    return get_device().type == "cpu" and has_onednn and torch.backends.cpu.get_cpu_capability() != "DEFAULT"


def quantize_to_int8(network: nn.Module) -> None:
    """Replace the linear layers in the transformer blocks of `network` with `Int8Linear`, in place."""
    for model in list(network.modules()):
        if type(model).__name__ != "VisionTransformer" or not hasattr(model, "blocks"):
            continue
        # The first block stays in float32: quantizing it adds as much error as five other blocks.
        for block in list(model.get_submodule("blocks").children())[1:]:
            for name, layer in list(block.named_modules()):
                if type(layer) is nn.Linear and not layer._forward_hooks:
                    block.set_submodule(name, Int8Linear(layer))


class Int8Linear(nn.Module):
    """A linear layer with int8 weights and one input scale per token, so an image's output is independent of its batch.

    Hardware without int8 support multiplies the same integers in float32, so caches and guards stay portable.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self.weight_scales = weight.abs().amax(dim=1).clamp(min=_MIN_SCALE) / _MAX_QUANTIZED_WEIGHT
        self.weight_zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.quantized_weight = (weight / self.weight_scales[:, None]).round()
        if supports_int8():
            self.quantized_weight = torch.ops.onednn.qlinear_prepack(self.quantized_weight.to(torch.int8), None)
        self.bias = torch.zeros_like(self.weight_scales) if linear.bias is None else linear.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs`, shape (..., in_features), to shape (..., out_features)."""
        tokens = inputs.flatten(end_dim=-2)
        max_magnitudes = torch.maximum(tokens.amax(dim=1, keepdim=True), -tokens.amin(dim=1, keepdim=True))
        input_scales = (max_magnitudes / _MAX_QUANTIZED_INPUT).clamp_(min=_MIN_SCALE)
        offset = tokens.new_tensor(_INPUT_ZERO_POINT + 0.5)  # adding 0.5 makes the cast round to nearest
        quantized_tokens = torch.addcdiv(offset, tokens, input_scales).to(torch.uint8)
        if self.quantized_weight.is_mkldnn:
            input_arguments = quantized_tokens, 1.0, _INPUT_ZERO_POINT
            weight_arguments = self.quantized_weight, self.weight_scales, self.weight_zero_points
            # No bias, an unscaled float32 output, and no fused activation.
            output_arguments: tuple[object, ...] = None, 1.0, 0, torch.float32, "none", [], ""
            products = torch.ops.onednn.qlinear_pointwise(*input_arguments, *weight_arguments, *output_arguments)
        else:
            products = (quantized_tokens.float() - _INPUT_ZERO_POINT) @ self.quantized_weight.T * self.weight_scales
        outputs = torch.addcmul(self.bias, products, input_scales, out=products)
        return outputs.unflatten(0, inputs.shape[:-1])
