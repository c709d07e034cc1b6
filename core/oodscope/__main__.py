"""The entry point of `python -m oodscope`."""

from oodscope.cli.main import main

if __name__ == "__main__":
    main()
