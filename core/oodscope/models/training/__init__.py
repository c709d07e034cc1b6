"""The training loop, losses, augmentation and weights files. `checkpoints` can be imported without torch."""
