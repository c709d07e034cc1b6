"""Model providers: the sources of the `Outputs` of each set, for each model and seed."""
