"""Batched inference, from pixels to features and `Outputs`. Only `outputs` can be imported without torch."""
