"""The study file: its schema, its parser, and the template for a new study."""
