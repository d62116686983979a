"""`python -m rorqual` is the `rorqual` command."""

from rorqual.cli import main

if __name__ == "__main__":
    main()
