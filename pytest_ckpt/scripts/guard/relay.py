"""Stand between a script's process and a server that is not of its run, and pass on only what reads.

A request has to be seen to be judged, so the relay ends TLS itself. Its certificates come from an authority
that lasts for one session, and that only the script's processes trust. It checks the server's in their place.
"""

import errno
import fcntl
import ipaddress
import os
import re
import select
import socket
import ssl
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from pytest_ckpt.compat.seccomp import SystemCall
from pytest_ckpt.scripts.guard.rules import Act, Rules, Stopped, only_reads

# The variables by which clients are told of a file of authorities.
_TRUSTED_BY = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
)
_TIME_TO_CONNECT = 10
_TIME_TO_DRAIN = 0.2
_LONGEST_HEAD = 1 << 16
_TLS_HANDSHAKE = b"\x16"
_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r\n")
_INTERIM = re.compile(rb"HTTP/\S+ 1")
_REFUSAL = b"HTTP/1.1 403 Stopped by pytest-ckpt\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_OPENSSL_SETTINGS = """
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = critical, CA:true
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
"""


def authority(shared: Path) -> Path:
    return shared / "authority" / "authority.pem"


def variables(shared: Path) -> dict[str, str]:
    """The environment in which clients trust the relay."""
    file = authority(shared)
    # The Hub's native client is switched off, and its downloads are then plain requests.
    others = {"WGETRC": str(file.with_name("wgetrc")), "HF_HUB_DISABLE_XET": "1"}
    return dict.fromkeys(_TRUSTED_BY, str(file)) | others


def create_authority(shared: Path) -> None:
    """Once in a session. Only the user can read its key."""
    folder = authority(shared).parent
    with open(shared / "authority.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "authority.pem").exists():
            folder.mkdir(0o700, exist_ok=True)
            (folder / "wgetrc").write_text(f"ca_certificate = {folder}/authority.pem\n")
            (folder / "settings").write_text(_OPENSSL_SETTINGS)
            _openssl(folder, "ecparam -name prime256v1 -genkey -noout -out key.pem")
            request = "req -new -config settings -key key.pem"
            _openssl(folder, f"{request} -subj /CN=relay -out request.pem")
            _openssl(
                folder, f"{request} -subj /CN=pytest-ckpt -x509 -extensions authority -out authority.pem"
            )


def _openssl(folder: Path, arguments: str) -> bytes:
    return subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True).stdout


@cache
def _as_server(folder: Path, host: str) -> ssl.SSLContext:
    kind = "DNS"
    with suppress(ValueError):
        kind = "IP" if ipaddress.ip_address(host).version else kind
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
        file.write(f"subjectAltName = {kind}:{host}\nauthorityKeyIdentifier = keyid\n".encode())
        signing = f"-CA authority.pem -CAkey key.pem -set_serial {uuid.uuid4().int}"
        certificate = _openssl(folder, f"x509 -req -in request.pem {signing} -extfile {Path(file.name).name}")
        file.write(certificate)
        context.load_cert_chain(file.name, folder / "key.pem")
    return context


@cache
def _as_client(files: frozenset[str]) -> ssl.SSLContext:
    import certifi

    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As curl, which accepts a company's older authority.
    for file in filter(os.path.isfile, [*files, certifi.where()]):
        context.load_verify_locations(file)
    return context


class Relay:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._trusted = frozenset(os.environ.get(name, "") for name in _TRUSTED_BY)

    def connect(self, call: SystemCall, host: str, port: int, program: str) -> None:
        """Answer a call of `connect` with a socket that leads here, and serve that until it closes."""
        with suppress(OSError), ExitStack() as sockets:
            try:
                server = sockets.enter_context(socket.create_connection((host, port), _TIME_TO_CONNECT))
            except OSError as error:
                return call.end(error.errno or errno.ETIMEDOUT)
            server.settimeout(None)
            door = socket.create_server(("127.0.0.1", 0))
            with door, socket.create_connection(door.getsockname()) as theirs:
                client = sockets.enter_context(door.accept()[0])
                call.replace_socket(call.integer(0), theirs)
            call.end()
            connection = _Connection(self._rules, self._trusted, client, server, host, port, program)
            sockets.callback(connection.close)
            connection.serve()


class _Connection:
    """Carries one request. A client that has more opens another connection."""

    def __init__(
        self,
        rules: Rules,
        trusted: frozenset[str],
        client: socket.socket,
        server: socket.socket,
        host: str,
        port: int,
        program: str,
    ) -> None:
        self._rules, self._trusted, self._program = rules, trusted, program
        self._client, self._server, self._host, self._port = client, server, host, port

    def serve(self) -> None:
        if self._client not in _ready(self._client, self._server):  # In HTTP the client speaks first.
            return self._serve_other(b"") if self._server.recv(1, socket.MSG_PEEK) else None
        if self._client.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE and not self._secure():
            return None
        received = self._client.recv(_LONGEST_HEAD)
        if not (request := _REQUEST.match(received)):
            return self._serve_other(received) if received else None
        head, body = _head(self._client, received)
        method, target = request[1].decode(), request[2].decode(errors="replace")
        if not only_reads(method, target) or (method != "POST" and _field(head, b"transfer-encoding")):
            scheme = "https" if isinstance(self._client, ssl.SSLSocket) else "http"
            host = _field(head, b"host") or f"{self._host}:{self._port}"
            url = target if "://" in target else f"{scheme}://{host}{target}"
            self._stop("send", url.partition("?")[0])  # A query may hold a signature.
            return self._refuse()
        if method == "CONNECT":  # The server is the user's proxy, and the request is still to come.
            self._server.sendall(head + b"\r\n")
            self._client.sendall(b"\r\n".join(_head(self._server, b"")))
            host, _, port = target.rpartition(":")
            self._host, self._port = host.strip("[]"), int(port)
            return self.serve()
        return self._pass_on(head, body)

    def _pass_on(self, head: bytes, body: bytes) -> None:
        length = int(_field(head, b"content-length") or 0)
        while len(body) < length and (more := self._client.recv(length - len(body))):
            body += more
        self._server.sendall(_as_last(head) + body[:length])
        head, body = _head(self._server, b"")
        while _INTERIM.match(head):
            head, body = _head(self._server, body)
        self._client.sendall(_as_last(head) + body)
        while answer := self._server.recv(1 << 18):
            self._client.sendall(answer)

    def close(self) -> None:
        for end in (self._client, self._server):
            with end, suppress(OSError):
                end.setblocking(False)
                with suppress(OSError, ValueError):
                    end.unwrap() if isinstance(end, ssl.SSLSocket) else None
                end.shutdown(socket.SHUT_RDWR)  # A rank that was forked meanwhile has the descriptor too.

    def _secure(self) -> bool:
        folder = authority(self._rules.sandbox.shared).parent

        def choose(client: ssl.SSLObject, name: str | None, _: object) -> None:
            self._host = name if name and re.fullmatch(r"[\w.-]+", name) else self._host
            client.context = _as_server(folder, self._host)

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose
        reason = "the client does not trust the certificate by which pytest-ckpt reads its requests"
        try:
            self._client = context.wrap_socket(self._client, server_side=True)
            reason = "pytest-ckpt could not verify the server's certificate"
            self._server = _as_client(self._trusted).wrap_socket(self._server, server_hostname=self._host)
        except OSError:
            self._stop("connect", f"{self._host}:{self._port}", reason)
            return False
        return True

    def _serve_other(self, received: bytes) -> None:
        """There is no telling whether another protocol only reads."""
        if not self._rules.unconfined:
            return self._stop("connect", f"{self._host}:{self._port}")
        self._server.sendall(received)
        while True:
            for end in _ready(self._client, self._server):
                if not (data := end.recv(1 << 16)):
                    return None
                (self._server if end is self._client else self._client).sendall(data)

    def _refuse(self) -> None:
        """A client that is still sending would see a broken connection, and not the answer."""
        self._client.sendall(_REFUSAL)
        self._client.settimeout(_TIME_TO_DRAIN)
        while self._client.recv(1 << 18):
            pass

    def _stop(self, act: Act, place: str, reason: str = "") -> None:
        self._rules.stop(Stopped(act, place, self._program, reason))


def _ready(*ends: socket.socket) -> list[socket.socket]:
    poll = select.poll()
    for end in ends:
        poll.register(end, select.POLLIN)
    ready = dict(poll.poll())
    return [end for end in ends if end.fileno() in ready]


def _head(end: socket.socket, received: bytes) -> tuple[bytes, bytes]:
    """The lines of a message's head, and what has come of its body."""
    while b"\r\n\r\n" not in received:
        if len(received) > _LONGEST_HEAD or not (more := end.recv(_LONGEST_HEAD)):
            raise ConnectionAbortedError
        received += more
    head, _, body = received.partition(b"\r\n\r\n")
    return head + b"\r\n", body


def _as_last(head: bytes) -> bytes:
    return re.sub(rb"(?im)^(proxy-)?connection:.*\n", b"", head) + b"Connection: close\r\n\r\n"


def _field(head: bytes, name: bytes) -> str:
    found = re.search(rb"(?im)^" + name + rb":(.*)$", head)
    return found[1].strip().decode(errors="replace") if found else ""
