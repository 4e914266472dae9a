"""`make demo` and `make psql`: psql on a throwaway server that has the extension."""

import argparse
import signal
import subprocess
from pathlib import Path

from .command import run_command
from .database import Database
from .server import Server
from .workspace import ROOT, HarnessError


def echo_script(database: Database, script: Path, *options: str) -> int:
    # psql echoes a line that holds a space, but not an empty one.
    text = script.read_text().replace("\n\n", "\n \n")
    return database.server.run(
        "psql", "-Xq", "--echo-all", "--pset=pager=off", *options, database.name,
        input=text, stdout=None, stderr=subprocess.STDOUT, cwd=ROOT, check=False).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", nargs="?", help="a file to run and echo; otherwise, a prompt")
    script = parser.parse_args().script

    with Server(listen_addresses="") as server:
        database = server.create_database("demo")
        if script:
            status = echo_script(database, ROOT / script)
        else:
            print("eventloom is installed in this database. The server and its data go away when "
                  f"you leave psql.\nFor a second connection: psql \"{database.conninfo()}\"\n")
            # Ctrl-C is for psql, which cancels its query.
            signal.signal(signal.SIGINT, lambda number, frame: None)
            status = subprocess.call(["psql", database.name], env=server.client_environment())
        if faults := server.take_faults():
            raise HarnessError("\n".join(faults))
    return status


if __name__ == "__main__":
    run_command(main)
