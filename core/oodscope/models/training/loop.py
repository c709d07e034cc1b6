"""The resumable training loop that every strategy and loss shares."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor
from torch.nn import functional

from oodscope.models.backbones.preprocessing import to_input_tensor
from oodscope.models.spec import TrainingConfig
from oodscope.models.strategies import TrainingStrategy
from oodscope.models.training import checkpoints
from oodscope.models.training.augment import augment_batch
from oodscope.models.training.losses import compute_supcon_loss
from oodscope.models.training.trainable_module import Standardize, TrainableModule
from oodscope.runtime.device import copy_to_device, get_memory_format, use_autocast, yield_torch_lock
from oodscope.runtime.errors import ConfigError, OodscopeError
from oodscope.runtime.lazy_array import Array
from oodscope.runtime.parallel import split_into_blocks
from oodscope.runtime.progress import open_progress_bar, track_progress

MAX_PRELOAD_BYTES = 2 * 2**30  # training inputs up to this size are read once and kept in memory
MIN_CHECKPOINT_INTERVAL_SECONDS = 30  # a checkpoint is written at the end of the first epoch after this long
_PRELOAD_BLOCK_ROWS = 1024
_MAX_STANDARDIZATION_SAMPLES = 100_000
_DIVERGED_LOSS = 1e4
_DIVERGENCE_CHECK_INTERVAL_STEPS = 50  # reading a loss makes the host wait for the device
# New layers would barely move at a learning rate that suits a pretrained body.
_MIN_NEW_LAYER_LEARNING_RATE = 1e-3


def build_batch_loader(
    strategy: TrainingStrategy,
    read: Callable[[Array], Array],
    image_count: int,
    config: TrainingConfig,
    module: TrainableModule,
) -> Callable[[Array], Tensor]:
    """Return the `load_batch` function for `train_module`, given `read`, which maps image indices to inputs.

    If `strategy` trains on frozen features, this also fits the input standardization of `module`.
    """
    if read(np.arange(1)).nbytes * image_count <= MAX_PRELOAD_BYTES:
        all_indices = np.arange(image_count)
        blocks = split_into_blocks(image_count, _PRELOAD_BLOCK_ROWS)
        tracked_blocks = track_progress(blocks, "Reading the training images", "thousands")
        read = np.concatenate([read(all_indices[block]) for block in tracked_blocks]).__getitem__
    if strategy.trains_on_features:
        standardize = module.body if isinstance(module.body, Standardize) else module.standardize
        sample_indices = np.arange(min(image_count, _MAX_STANDARDIZATION_SAMPLES))
        standardize.fit(to_input_tensor(read(sample_indices)))
    view_count = 2 if config.loss == "supcon" else 1

    def load_batch(indices: Array) -> Tensor:
        inputs = to_input_tensor(read(indices))
        if not strategy.trains_on_pixels:
            return inputs
        views = augment_batch(inputs.repeat(view_count, 1, 1, 1), config.augment)
        return views.contiguous(memory_format=get_memory_format())

    return load_batch


def train_module(
    module: TrainableModule,
    load_batch: Callable[[Array], Tensor],
    labels: Array,
    config: TrainingConfig,
    seed: int,
    weights_path: Path,
    header: checkpoints.WeightsHeader,
    title: str,
) -> None:
    """Train `module` and write it to `weights_path`, resuming from its checkpoint if there is one.

    `load_batch(indices)` returns the inputs of those images, or several views of them concatenated along axis 0.
    """
    optimizer = _build_optimizer(module, config)
    base_learning_rates = [group["lr"] for group in optimizer.param_groups]
    checkpoint_path = checkpoints.get_checkpoint_path(weights_path)
    with suppress(OodscopeError):  # if the checkpoint is missing or corrupt, start from the first epoch
        header = checkpoints.read_header(checkpoint_path)
        # Do not memory-map the file: Windows cannot replace it while a tensor is mapped from it.
        _restore_training_state(module, optimizer, load(checkpoint_path.read_bytes()))
    steps_per_epoch = max(1, len(labels) // config.batch_size)
    step_count = config.epochs * steps_per_epoch
    if config.max_steps:
        step_count = min(step_count, config.max_steps)
    first_epoch = len(header.history)
    checkpoint_time = time.monotonic()
    module.train()
    with open_progress_bar(title, step_count - first_epoch * steps_per_epoch, "steps") as advance:
        for epoch in range(first_epoch, math.ceil(step_count / steps_per_epoch)):
            start_time = time.monotonic()
            # Seeding each epoch separately makes a resumed run identical to an uninterrupted one.
            rng = np.random.default_rng([seed, epoch])
            torch.manual_seed(int(rng.integers(2**63)))
            first_step = epoch * steps_per_epoch
            batches = np.array_split(rng.permutation(len(labels)), steps_per_epoch)[: step_count - first_step]
            step_metrics = []
            for step, indices in enumerate(batches, start=first_step):
                for group, base_rate in zip(optimizer.param_groups, base_learning_rates, strict=True):
                    group["lr"] = base_rate * _compute_learning_rate_factor(config, step, step_count)
                inputs = load_batch(indices)
                targets = copy_to_device(torch.from_numpy(labels[indices])).repeat(len(inputs) // len(indices))
                step_metrics.append(_run_step(module, optimizer, inputs, targets, config, header.precision))
                if len(step_metrics) % _DIVERGENCE_CHECK_INTERVAL_STEPS == 0 or len(step_metrics) == len(batches):
                    _check_not_diverged(step_metrics[-_DIVERGENCE_CHECK_INTERVAL_STEPS:], config, title, epoch)
                advance(1)
                yield_torch_lock()
            _, mean_loss, mean_accuracy = np.mean(torch.stack(step_metrics).tolist(), axis=0).tolist()
            elapsed_seconds = time.monotonic() - start_time
            header.history.append({"loss": mean_loss, "accuracy": mean_accuracy, "seconds": elapsed_seconds})
            if time.monotonic() - checkpoint_time >= MIN_CHECKPOINT_INTERVAL_SECONDS:
                checkpoints.write_weights(checkpoint_path, _get_training_state(module, optimizer), header)
                checkpoint_time = time.monotonic()
    checkpoints.write_weights(weights_path, module.state_dict(), header)
    checkpoint_path.unlink(missing_ok=True)


def _run_step(
    module: TrainableModule,
    optimizer: torch.optim.Optimizer,
    inputs: Tensor,
    targets: Tensor,
    config: TrainingConfig,
    precision: str,
) -> Tensor:
    """Update `module` on one batch, and return its objective, loss and accuracy on the device, shape (3,)."""
    with use_autocast(precision):
        features = module(inputs)
    if config.loss == "supcon":
        # The classifier is trained on detached features, so only the SupCon loss shapes them.
        logits = module.classify(features.detach())
        loss = compute_supcon_loss(functional.normalize(features), targets, config.temperature)
        objective = loss + functional.cross_entropy(logits, targets)
    else:
        logits = module.classify(features)
        objective = loss = functional.cross_entropy(logits, targets)
    optimizer.zero_grad()
    objective.backward()
    optimizer.step()
    accuracy = (logits.argmax(dim=1) == targets).float().mean()
    return torch.stack([objective, loss, accuracy]).detach()


def _check_not_diverged(step_metrics: list[Tensor], config: TrainingConfig, title: str, epoch: int) -> None:
    """Raise `ConfigError` if the objective in any of `step_metrics` is NaN or too large."""
    for objective, _, _ in torch.stack(step_metrics).tolist():
        if not objective < _DIVERGED_LOSS:  # also true for NaN
            raise ConfigError(
                f"{title} diverged in epoch {epoch + 1}: the loss is {objective:.3g}. "
                f"Lower learning_rate, which is {config.learning_rate:g}."
            )


def _build_optimizer(module: TrainableModule, config: TrainingConfig) -> torch.optim.Optimizer:
    body_parameters = list(module.body.parameters())
    new_parameters = [parameter for name, parameter in module.named_parameters() if not name.startswith("body.")]
    if config.optimizer == "sgd":
        parameters = body_parameters + new_parameters
        return torch.optim.SGD(parameters, config.learning_rate, config.momentum, weight_decay=config.weight_decay)
    groups: list[dict[str, Any]] = [
        {"params": body_parameters},
        {"params": new_parameters, "lr": max(config.learning_rate, _MIN_NEW_LAYER_LEARNING_RATE)},
    ]
    return torch.optim.AdamW(groups, config.learning_rate, weight_decay=config.weight_decay, fused=True)


def _compute_learning_rate_factor(config: TrainingConfig, step: int, step_count: int) -> float:
    """Return 1 for a constant schedule, or else a cosine decay with linear warmup over the first 5% of the steps."""
    if config.schedule == "constant":
        return 1
    warmup_factor = min(1, 20 * (step + 1) / step_count)
    return warmup_factor * (1 + math.cos(math.pi * step / step_count)) / 2


def _get_training_state(module: TrainableModule, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Return the module's state dict, and the optimizer's state under the keys "optimizer/INDEX/NAME"."""
    tensors = module.state_dict()
    for index, parameter_state in optimizer.state_dict()["state"].items():
        for name, tensor in parameter_state.items():
            tensors[f"optimizer/{index}/{name}"] = tensor
    return tensors


def _restore_training_state(
    module: TrainableModule, optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]
) -> None:
    module.load_state_dict({name: tensors.pop(name) for name in module.state_dict()})
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    optimizer_state = optimizer.state_dict()
    for key, tensor in tensors.items():
        _, index, name = key.split("/")
        if tensor.ndim:
            # The fused optimizer needs each moment in the same memory format as its parameter.
            tensor = torch.empty_like(parameters[int(index)]).copy_(tensor)
        optimizer_state["state"].setdefault(int(index), {})[name] = tensor
    optimizer.load_state_dict(optimizer_state)
