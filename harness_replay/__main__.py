"""`python -m harness_replay` is the `harness-replay` command."""

from harness_replay.cli import main

if __name__ == "__main__":
    main(prog_name="harness-replay")
