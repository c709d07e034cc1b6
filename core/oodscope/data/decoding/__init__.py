"""Decoding of image files and arrays to upright, opaque, 8-bit sRGB."""
