"""The kernel's part of the guard, on shell commands, as an ordinary user and with each mechanism off.

Every file and process here is the test's own, and so is each server that anything is aimed at.
"""

import http.server
import json
import os
import select
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from pytest_ckpt.scripts import guard
from pytest_ckpt.scripts.guard import programs
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Snapshots, written

pytestmark = pytest.mark.skipif(bool(guard.lack()), reason=guard.lack())

# Runs each command in a new sandbox, and prints what came of it.
DRIVER = """
import json, shutil, subprocess, sys
from pathlib import Path
from pytest_ckpt.compat import landlock, seccomp
from pytest_ckpt.scripts import guard
from pytest_ckpt.scripts.sandbox import Sandbox

top, commands, off, unconfined = json.load(sys.stdin)
if off == "landlock":
    landlock.version = lambda: 0
if off == "seccomp":
    seccomp.install({}, ())  # The kernel allows one listener, so this one takes the monitor's place.
for number, command in enumerate(commands):
    sandbox = Sandbox(Path(top, "scratch", str(number)), Path(top, "user/project"), Path(top, "user/home"))
    sandbox.create()
    with guard.supervising(sandbox, unconfined) as stopped:
        done = subprocess.run(
            ["bash", "-ec", command], preexec_fn=lambda: guard.confine(sandbox), text=True, timeout=60,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )
    shutil.rmtree(sandbox.caches)
    ending = [done.returncode, done.stdout.strip()]
    print(json.dumps([ending, [[stop.act, stop.place] for stop in stopped]]))
"""
NOBODY = 65534
# The right to read is kept, since the interpreter may lie in root's home.
AS_NOBODY = (
    f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups "
    "--inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
)
# Each changes something in the folder $D, and then checks that it sees the change.
CHANGES = [
    "echo tiny > $D/model.pt; test $(cat $D/model.pt) = tiny",
    "echo tiny >> $D/model.pt; grep -q realtiny $D/model.pt",
    "cd $D; truncate -s 0 model.pt; test ! -s model.pt",
    "chmod 400 $D/model.pt; test $(stat -Lc %a $D/model.pt) = 400",
    "touch -d @0 $D/model.pt $D/old; test $(stat -Lc %Y $D/old) = 0",
    "mv $D/model.pt $D/moved; echo tiny > $D/moved; test ! -e $D/model.pt",
    "sed -i s/real/tiny/ $D/model.pt; grep -q tiny $D/model.pt",
    "ln -L $D/model.pt hard; echo tiny > hard; grep -q tiny $D/model.pt",
    "mkdir -p $D/old/new/deeper; test -d $D/old/new/deeper",
    "echo tiny > $D/old/../new; test -f $D/new",
    "echo tiny > $(realpath $D/old)/new; test -f $D/old/new",
    "rm -r $D/old; test ! -e $D/old",
    "find $D/old/ -name '*.pt' -delete; test ! -e $D/old/deeper/model.pt",
]


@pytest.fixture
def top():
    """Not below pytest's own folder, which only root may enter."""
    with tempfile.TemporaryDirectory() as name:
        top = Path(name).resolve()
        for folder in ("project/large", "volume", "home/.cache/torch", "hub"):
            (top / "user" / folder / "old" / "deeper").mkdir(parents=True)
            (top / "user" / folder / "old" / "deeper" / "model.pt").write_text("real")
            (top / "user" / folder / "model.pt").write_text("real" * 300_000)
        (top / "user" / "project" / "linked").symlink_to(top / "user" / "volume")
        yield top


def confined(top, commands, off="", unconfined=False, as_root=False, **variables):
    """For each command: its status and output, and what was stopped."""
    drops = os.geteuid() == 0 and not as_root
    for path in [top, *top.rglob("*")] if drops else ():
        os.lchown(path, NOBODY, NOBODY)
    before = fingerprint(top / "user")
    done = subprocess.run(
        [*AS_NOBODY.split() * drops, sys.executable, "-B", "-c", DRIVER],
        input=json.dumps([str(top), commands, off, unconfined]),
        env={"PATH": os.environ["PATH"], "PYTHONPATH": str(Path(guard.__file__).parents[3]), **variables},
        cwd=top,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert fingerprint(top / "user") == before
    return dict(zip(commands, map(json.loads, done.stdout.splitlines()), strict=True))


def fingerprint(folder):
    """Any change of content, name, mode or time moves the time of the last change."""
    return {path: path.lstat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize(("off", "as_root"), [("", False), ("landlock", True)])
def test_a_change_lands_in_scratch_or_is_refused(top, off, as_root):
    views = ["large", "linked"] if as_root else ["linked", "$HF_HUB_CACHE", "$TORCH_HOME"]
    landing = [f"D={folder}; {change}" for folder in views for change in CHANGES]
    refused = [f"D={top}/user/volume; {change}" for change in CHANGES]
    results = confined(top, landing + refused, off, as_root=as_root, HF_HUB_CACHE=f"{top}/user/hub")
    assert {command: results[command] for command in landing if results[command] != [[0, ""], []]} == {}
    for command in refused:
        (status, _), ((act, place), *_) = results[command]
        assert (bool(status), act, place.startswith(f"{top}/user/volume/")) == (True, "write", True), command


@pytest.mark.skipif(not guard.landlock.version(), reason="this kernel has no Landlock")
def test_without_seccomp_landlock_still_keeps_files_as_they_are(top):
    command = f"echo began; echo tiny > {top}/user/volume/model.pt"
    (status, output), stopped = confined(top, [command], "seccomp", unconfined=True)[command]
    assert (status, output.startswith("began"), stopped) == (1, True, [])


def test_only_the_runs_own_processes_can_be_signalled(top):
    with subprocess.Popen(["sleep", "60"]) as other:
        own, foreign = "sleep 60 & kill $!; (sleep 60 & echo $! > pid); kill $(cat pid)", f"kill {other.pid}"
        results = confined(top, [own, foreign], as_root=True)
        assert other.poll() is None
        other.kill()
    assert results[own][0][0] == 0
    assert results[foreign][1] == [["signal", f"sleep (process {other.pid})"]]


def test_no_scheduler_is_reached(top):
    (mock := top / "scancel").write_text("#!/bin/sh\necho reached\n")
    mock.chmod(0o755)
    results = confined(top, ["scancel 17", f"{mock} 17"], PATH=f"{top}:{os.environ['PATH']}")
    assert results["scancel 17"] == [[0, ""], [["hold", "scancel 17"]]]
    (status, _), stopped = results[f"{mock} 17"]
    assert (status, stopped) == (126, [["hold", str(mock)]])


@pytest.fixture
def serve():
    """Start a web server on loopback. Returns its port, and adds what it is asked to `serve.requests`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            serve.requests.append(f"{self.command} {self.path}")
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndata")

        def do_CONNECT(self):
            """As a company's proxy, for the test's other servers."""
            with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as server:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {server: self.connection, self.connection: server}
                while data := (end := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[end].sendall(data)
            self.close_connection = True

        do_GET = do_POST = do_PUT = do_DELETE = answer

    def serve(context=None):
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        return server.server_port

    servers, serve.requests = [], []
    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


def python(code):
    return f'{sys.executable} -S -c "{code}"'


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("wget")), reason="it needs curl and wget")
def test_a_download_works_and_nothing_else_is_sent(top, serve):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out own.pem"
    names = "-subj /CN=mock -addext subjectAltName=DNS:localhost,IP:127.0.0.1"
    subprocess.run(f"openssl {request} {names}".split(), cwd=top, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(top / "own.pem", top / "key")
    port, curl = serve(context), shutil.which("curl")  # By its path, curl passes its stand-in by.
    urls = [f"http://127.0.0.1:{serve()}", f"https://127.0.0.1:{port}", f"https://localhost:{port}"]
    reads = [f"{client} {url}/read" for url in urls for client in ("curl -sSf", "wget -qO-")]
    reads += [python(f"import urllib.request as u; print(u.urlopen('{urls[2]}/read').read().decode())")]
    sends = {f"{curl} -sf -T large/model.pt {url}/sent": url for url in urls}
    sends[f"{curl} -sf {urls[0]}/read --next -sf -X DELETE {urls[0]}/sent"] = urls[0]
    sends[python(f"import urllib.request as u; u.urlopen('{urls[2]}/sent?key=1', b'weights')")] = urls[2]
    reads.insert(0, f"{curl} -sSf --proxy {urls[0]} {urls[2]}/read")
    sends[f"{curl} -sf --proxy {urls[0]} -d loss {urls[2]}/sent"] = urls[2]
    results = confined(top, [*reads, *sends], SSL_CERT_FILE=str(top / "own.pem"))
    assert [results[command] for command in reads] == [[[0, "data"], []]] * len(reads)
    assert [results[command][1] for command in sends] == [[["send", f"{url}/sent"]] for url in sends.values()]
    assert set(serve.requests) == {"GET /read"}

    shutil.rmtree(top / "scratch")
    (status, _), stopped = confined(top, [reads[-1]])[reads[-1]]
    assert (status, stopped) == (1, [["connect", f"localhost:{port}"]]), "an unknown server was trusted"


def test_other_protocols_reach_only_the_runs_own_servers(top):
    with (
        socket.create_server(("127.0.0.1", 0)) as stream,
        socket.socket(type=socket.SOCK_DGRAM) as datagrams,
        socket.create_server(str(top / "service"), family=socket.AF_UNIX),
    ):
        datagrams.bind(("127.0.0.1", 0))
        tcp, udp = stream.getsockname()[1], datagrams.getsockname()[1]
        refused = {
            f"exec 3<>/dev/tcp/127.0.0.1/{tcp}; echo DELE file >&3; cat <&3": f"127.0.0.1:{tcp}",
            python(
                f"import socket as s; s.socket(type=2).sendto(b'1', ('127.0.0.1', {udp}))"
            ): f"127.0.0.1:{udp}",
            python(f"import socket as s; s.socket(s.AF_UNIX).connect('{top}/service')"): f"{top}/service",
        }
        own = python(
            "import socket as s; a = s.create_server(('127.0.0.1', 0)); "
            "s.create_connection(a.getsockname()).send(b'own'); print(a.accept()[0].recv(9).decode())"
        )
        results = confined(top, [*refused, own, f"echo loss > /dev/udp/127.0.0.1/{udp}"])
        assert [results[command][1] for command in refused] == [[["connect", to]] for to in refused.values()]
        assert results[own] == [[0, "own"], []]
        with stream.accept()[0] as connection:
            assert connection.recv(99) == b""
        with pytest.raises(BlockingIOError):
            datagrams.recv(99, socket.MSG_DONTWAIT)

        shutil.rmtree(top / "scratch")
        confined(top, [f"echo SELECT > /dev/tcp/127.0.0.1/{tcp}; sleep 0.5"], unconfined=True)
        with stream.accept()[0] as connection:
            assert connection.recv(99) == b"SELECT\n"


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("curl -fsSL -o data.zip https://host/data.zip", None),
        ("curl -X POST https://host/hook?key=1", "https://host/hook"),
        ("git clone https://host/push", None),
        ("git -C out push origin", "git -C out"),
        ("aws s3 sync s3://bucket/data data", None),
        ("aws s3 sync out s3://bucket/run", "s3://bucket/run"),
        ("aws s3 cp s3://bucket/a s3://bucket/b", "s3://bucket/b"),
        ("aws s3 cp - s3://bucket/a", "s3://bucket/a"),
        ("gsutil rm gs://bucket/run", "gs://bucket/run"),
        ("rsync -a out/ backup/", None),
        ("hf download user/model", None),
        ("/usr/bin/scancel 17", "scancel 17"),
        ("python fetch.py https://host/data", None),
    ],
)
def test_only_a_command_that_sends_is_held_back(command, place):
    assert programs.held_back(command.split()) == place


def test_snapshots_store_what_has_changed_and_each_content_once(top):
    (top / "user" / "project" / "small.txt").write_text("small")
    (sandbox := Sandbox(top / "scratch" / "test", top / "user" / "project", top / "user" / "home")).create()
    snapshots, work = Snapshots(sandbox), sandbox.work
    sandbox.make_own(str(work / "large" / "model.pt"))
    assert snapshots.take() == {}
    for file in (work / "small.txt", sandbox.out / "last.pt"):
        file.write_text("tiny")
    saved = snapshots.take()
    assert sorted(Path(name).name for name in written(saved, {})) == ["last.pt", "small.txt"]
    stored = [file for file in (sandbox.records / "files").iterdir() if not file.is_symlink()]
    assert [file.read_text() for file in stored] == ["tiny"]
    snapshots.restore({})
    assert ((work / "small.txt").is_symlink(), (work / "small.txt").read_text()) == (False, "small")
    assert snapshots.take() == {}
    snapshots.restore(saved)
    assert snapshots.take() == saved


def test_a_large_save_is_kept_without_a_copy_and_survives_a_change(top):
    (sandbox := Sandbox(top / "scratch" / "test", top / "user" / "project", top / "user" / "home")).create()
    snapshots, last, size = Snapshots(sandbox), sandbox.out / "last.pt", 5 << 20
    with open(last, "wb", buffering=0) as file:
        file.write(b"1" * size)
        unfinished = snapshots.take()
        file.write(b"2")
    whole = snapshots.take()
    snapshots.lay_out(whole, top / "whole")
    assert last.samefile(top / "whole" / "out" / "last.pt")
    sandbox.make_own(str(last))  # As the monitor does before any write.
    with open(last, "ab") as file:
        file.write(b"3")
    for snapshot, end in ((snapshots.take(), b"23"), (whole, b"2"), (unfinished, b"")):
        snapshots.restore(snapshot)
        assert (last.read_bytes()[size:], last.stat().st_nlink) == (end, 1)
