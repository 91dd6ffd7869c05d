"""`python -m hpcdl`: the `hpcdl` command, or the supervisor that a job script starts."""

import sys
from pathlib import Path

if __name__ == "__main__":
    match sys.argv[1:]:
        case ["job", folder, step, token]:  # a job starts sooner without the parser of the other commands
            from hpcdl.cli.exit_codes import run_command
            from hpcdl.cli.job import job

            run_command(lambda: job(Path(folder), step, token))
        case _:
            from hpcdl.cli.app import main

            main()
