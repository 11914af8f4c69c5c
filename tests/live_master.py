"""A real master for tests, with a token for each principal."""

from prorata_core.access import ADMIN, AGENT, Keyring
from prorata_core.endpoint import Endpoint, split_address
from prorata_master.server.server import MasterServer


class LiveMaster:
    def __init__(self, settings, state_dir):
        self.settings = settings
        self.state_dir = state_dir
        named = [p.principal(n) for n, p in settings.principals.items()]
        tokens = {self.token(principal.name): principal for principal in (ADMIN, AGENT, *named)}
        self.keyring = Keyring(tokens if settings.auth == "token" else None)

    async def start(self):
        """Also after `stop`, on the same ports and store."""
        self.server = MasterServer(self.settings, self.keyring, self.state_dir)
        await self.server.start()
        self.engine = self.server.engine
        self.address, self.http_port = self.server.address, self.server.http_port
        ports = {"grpc_port": split_address(self.address)[1], "http_port": self.http_port}
        self.settings = self.settings.model_copy(update=ports)

    async def stop(self):
        await self.server.stop()

    async def restart(self):
        await self.stop()
        await self.start()

    @staticmethod
    def token(principal):
        return f"token-of-{principal}"

    def endpoint_of(self, principal):
        tls = self.settings.tls
        ca = (tls.ca or tls.cert).read_bytes() if tls else None
        return Endpoint(self.address, "" if self.keyring.open else self.token(principal), ca)

    @property
    def endpoint(self):
        return self.endpoint_of("admin")

    @property
    def agent_endpoint(self):
        return self.endpoint_of("agent")
