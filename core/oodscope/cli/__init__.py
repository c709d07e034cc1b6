"""The command line. Each command imports `oodscope.api` when it runs, so that `--help` starts quickly."""
