"""The entry point of the `flaxtune` command."""

from flaxtune.process import configure_process, run_and_exit
from flaxtune.system.streams import configure_standard_streams


def main() -> None:
    """Configure the process, which must precede the import of JAX, and run the command."""
    configure_process()
    configure_standard_streams()
    from flaxtune.cli import run_app

    run_and_exit(run_app)


if __name__ == "__main__":
    main()
