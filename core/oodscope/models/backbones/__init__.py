"""Backbones from timm, torchvision, open_clip or user code, with their preprocessing and layer hooks."""
