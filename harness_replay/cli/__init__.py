"""The `harness-replay` command."""

import click

from harness_replay.cli import (
    finding,
    gates,
    ls,
    operations,
    replay,
    rerun,
    serve,
    show,
    stats,
    tail,
    verify,
    work,
)
from harness_replay.cli.common import CommandGroup


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="harness-replay", prog_name="harness-replay")
def main() -> None:
    """Read, follow and look after the journals of AI-agent sessions.

    A STORE is a directory, a postgresql:// URL, or looprig:PATH for a store that Go wrote.
    """


for _command in (
    ls.ls,
    finding.search,
    stats.stats,
    finding.events,
    finding.index,
    replay.replay,
    show.show,
    rerun.rerun,
    verify.verify,
    tail.tail,
    gates.gates,
    gates.answer,
    gates.interrupt,
    work.work,
    work.send,
    work.retry,
    serve.serve,
    operations.fork,
    operations.copy,
    operations.export,
    operations.import_,
    operations.redact,
    operations.rm,
    operations.prune,
    operations.salvage,
):
    main.add_command(_command)
