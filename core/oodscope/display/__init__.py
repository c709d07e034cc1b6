"""Presentation helpers shared by the commands, reports and dashboard: table formats, thumbnails and overlays."""
