"""Opening sockets: in the clear on loopback, with CURVE keys anywhere else."""

import ipaddress
from pathlib import Path
from urllib.parse import urlsplit

import zmq
import zmq.auth

from voxcore.errors import UserError


def make_keys(folder: Path) -> None:
    """Write a key pair for the service and one for its clients."""
    if any(folder.glob("*.key*")):
        raise UserError(f"{folder} already holds keys. Give a new folder.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for role in ("service", "client"):
        _, secret = zmq.auth.create_certificates(folder, role)
        Path(secret).chmod(0o600)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def split_address(address: str) -> tuple[str, int]:
    """The host and port of an address like tcp://127.0.0.1:5555."""
    try:
        parts = urlsplit(address)
        if parts.scheme == "tcp" and parts.hostname and parts.port is not None:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UserError(f"'{address}' is not an address. Write it like tcp://127.0.0.1:5555.")


def _require_keys_off_loopback(address: str, keys: Path | None) -> None:
    if not is_loopback(split_address(address)[0]) and keys is None:
        raise UserError(
            f"{address} is not on loopback, so the link must be encrypted. Run "
            "`voxloop keys FOLDER`, copy the folder to both computers, and give --keys FOLDER."
        )


def _load(keys: Path, filename: str) -> tuple[bytes, bytes | None]:
    try:
        return zmq.auth.load_certificate(keys / filename)
    except (OSError, ValueError):
        raise UserError(
            f"{keys / filename} is missing or damaged. Copy it from where `voxloop keys` ran."
        ) from None


def connect(socket: zmq.Socket, address: str, keys: Path | None) -> None:
    _require_keys_off_loopback(address, keys)
    if keys is not None:
        socket.curve_publickey, socket.curve_secretkey = _load(keys, "client.key_secret")
        socket.curve_serverkey = _load(keys, "service.key")[0]
    socket.linger = 0
    socket.ipv6 = "[" in address
    # A pulled cable sends no reset: only missed heartbeats make the socket connect anew.
    socket.heartbeat_ivl, socket.heartbeat_timeout = 2_000, 10_000
    try:
        socket.connect(address)
    except zmq.ZMQError as error:
        raise UserError(f"Can't connect to {address}: {error.strerror}.") from None


class Listener:
    """Binds sockets. Given keys, they admit only clients whose public key is in that folder."""

    def __init__(self, keys: Path | None) -> None:
        self.context = zmq.Context()
        self._keys = keys
        self._gate = None
        if keys is not None:
            from zmq.auth.thread import ThreadAuthenticator

            self._pair = _load(keys, "service.key_secret")
            _load(keys, "client.key")
            self._gate = ThreadAuthenticator(self.context)
            self._gate.start()
            self._gate.configure_curve(domain="*", location=keys)

    def bind(self, socket: zmq.Socket, address: str) -> str:
        """Returns the address bound, in which a port of 0 has become a free one."""
        _require_keys_off_loopback(address, self._keys)
        if self._keys is not None:
            socket.curve_publickey, socket.curve_secretkey = self._pair
            socket.curve_server = True
        socket.ipv6 = "[" in address
        try:
            socket.bind(address.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            raise UserError(
                f"Can't listen on {address}: {error.strerror}. "
                "Stop the program that uses it, or choose another address."
            ) from None
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def close(self) -> None:
        if self._gate is not None:
            self._gate.stop()
        self.context.destroy(linger=200)
