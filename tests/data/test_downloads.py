"""Downloads, from a server on 127.0.0.1."""

import hashlib
import io
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests

import fedjax_rec as fr
from fedjax_rec.data.sources.named import NAMED


@pytest.fixture
def server(frame, tmp_path, monkeypatch):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(
            "ml-100k/u.data", frame.assign(rating=3).iloc[:, [0, 1, 3, 2]].to_csv(header=False, index=False)
        )
        archive.writestr("ml-100k/u.item", "1|A film")
    content = buffer.getvalue()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            if self.server.fault == "cut off once" and self.server.requests == 1:
                return
            self.send_response(404 if self.server.fault == "missing" else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write({"cut off": content[:100], "wrong sum": content[::-1]}.get(self.server.fault, content))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.requests = None, 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, checksum = f"http://127.0.0.1:{server.server_port}/ml-100k.zip", hashlib.sha256(content).hexdigest()
        monkeypatch.setitem(NAMED, "ml-100k", replace(NAMED["ml-100k"], url=url, checksum=f"sha256:{checksum}"))
        monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between attempts
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("FEDJAX_REC_DATA", raising=False)
        yield server
        server.shutdown()


def test_a_download_shows_the_terms_and_happens_once(server, tiny, capsys):
    assert [fr.load("ml-100k").fingerprint for _ in range(2)] == [tiny.fingerprint] * 2
    shown = capsys.readouterr()
    assert server.requests == 1 and shown.out == "" and shown.err.count("commercial use") == 1 and "kB" in shown.err


def test_the_data_folder_comes_first(server, frame, tmp_path, monkeypatch):
    (tmp_path / "ml-100k").mkdir()
    frame[:40].to_csv(tmp_path / "ml-100k" / "u.data")
    monkeypatch.setenv("FEDJAX_REC_DATA", str(tmp_path))
    assert fr.load("ml-100k").fingerprint == fr.load(frame[:40]).fingerprint and server.requests == 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cut off", "broke off"),
        ("wrong sum", "checksum"),
        ("missing", "answered 404"),
        ("no server", "cannot be reached"),
    ],
)
def test_a_failed_download_keeps_nothing_and_says_what_to_put_where(server, tmp_path, tiny, fault, cause):
    server.fault = fault
    if fault == "no server":
        server.shutdown()
        server.server_close()
    with pytest.raises(fr.InputError, match=rf"{cause}.*u\.data at \$FEDJAX_REC_DATA/ml-100k/u\.data"):
        fr.load("ml-100k")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    if fault != "no server":
        server.fault = None
        assert fr.load("ml-100k").fingerprint == tiny.fingerprint


def test_a_download_is_tried_again(server, tiny, capsys):
    server.fault = "cut off once"
    assert fr.load("ml-100k").fingerprint == tiny.fingerprint and server.requests == 2
    assert capsys.readouterr().err.count("commercial use") == 1


def test_an_expired_certificate_is_named(server, monkeypatch):
    def expired(*_, **__):
        raise requests.exceptions.SSLError("[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed: " + cause)

    monkeypatch.setattr(requests, "get", expired)
    for cause, message in (("certificate has expired",) * 2, ("self-signed certificate", "no secure connection")):  # noqa: B007
        with pytest.raises(fr.InputError, match=message):
            fr.load("ml-100k")
