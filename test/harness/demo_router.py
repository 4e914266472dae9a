"""`make demo-router`: runs the router's tour on three throwaway servers."""

from .command import run_command
from .demo import echo_script
from .fleet import router_is_available
from .server import Server
from .workspace import ROOT, HarnessError


def main() -> int:
    if not router_is_available():
        raise HarnessError("the router needs dblink, which this PostgreSQL lacks")
    with Server(listen_addresses="") as home, Server(listen_addresses="") as east, \
            Server(listen_addresses="") as west:
        variables = []
        for name, server in (("east", east), ("west", west)):
            server.postgres.execute("CREATE ROLE router LOGIN; CREATE ROLE shop_owner")
            variables += [f"--set={name}_host={server.host}", f"--set={name}_port={server.port}"]
        return echo_script(home.create_database("routing", extension=False),
                           ROOT / "docs/examples/router.sql", *variables)


if __name__ == "__main__":
    run_command(main)
