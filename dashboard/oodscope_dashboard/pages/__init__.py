"""The pages, one per module. They contain only widgets and layout. A page module's docstring is its caption."""
