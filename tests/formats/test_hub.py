"""huggingface_hub itself, with its own cache, against a hub on 127.0.0.1."""

import hashlib
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
import pytest
from huggingface_hub import constants, file_download
from typer.testing import CliRunner

import graphweld as gw
from graphweld.cli.main import app
from tests.formats.onnx.peer import model_of
from tests.graphs import normal

X, W = normal(1, 40), normal(40, 50)
ADDRESS = "hf://owner/name/onnx/m.onnx"


def digest(data):
    return hashlib.sha256(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        route, _, rest = path.partition("/owner/name/")[2].partition("/")
        revision, _, name = rest.partition("/")
        commit = list(hub.commits)[-1] if revision == "main" else revision
        files, headers = hub.commits.get(commit, {}), {"X-Repo-Commit": commit}
        if route == "revision":
            self.reply(200, json.dumps({"id": "owner/name", "sha": commit}).encode(), {})
        elif route == "tree":
            listed = [{"type": "file", "path": it, "size": len(x), "oid": digest(x)} for it, x in files.items()]
            self.reply(200, json.dumps(listed).encode(), {})
        elif name not in files:
            self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        else:
            if not name.endswith((".json", ".mil")):  # text is kept in Git, and the rest in Xet
                headers |= {"X-Xet-Hash": digest(files[name]), "X-Xet-Refresh-Route": hub.url}
            self.reply(200, files[name], headers | {"ETag": digest(files[name])})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and not self.server.drops:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.commits, self.drops = f"http://127.0.0.1:{self.server_port}", {}, False
        self.after_transfer = lambda: None

    def push(self, folder):
        files = {str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*") if it.is_file()}
        self.commits[commit := f"{len(self.commits):040x}"] = files
        return commit

    def transfer(self, incomplete_path, xet_file_data, **_):
        """Stands in for Xet's own protocol."""
        stored = {digest(x): x for files in self.commits.values() for x in files.values()}
        incomplete_path.write_bytes(stored[xet_file_data.file_hash])
        self.after_transfer()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(file_download, "xet_get", hub.transfer)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def product(tmp_path):
    """Saves a model of one product in a repository's folder."""

    def save(weight):
        (folder := tmp_path / digest(weight.tobytes()) / "onnx").mkdir(parents=True)
        model = model_of("g (float[1, 40] x) => (float[1, 50] y) { y = MatMul(x, w) }", w=weight)
        onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data")
        return folder.parent

    return save


@pytest.mark.parametrize("address", [ADDRESS, "hf://models/owner/name/onnx/m.onnx", "hf://owner/name@main/onnx/m.onnx"])
def test_a_model_comes_with_its_external_data(hub, product, tmp_path, address):
    snapshot = tmp_path / "cache/models--owner--name/snapshots" / hub.push(product(W))
    np.testing.assert_array_equal(gw.load(address).weights["w"], W)
    assert (snapshot / "onnx/m.data").resolve().parent.parent == tmp_path / "cache/blobs"
    np.testing.assert_array_equal(gw.load(snapshot / "onnx/m.onnx").weights["w"], W)


def test_onnx_runtime_is_given_the_cached_files(hub, product):
    hub.push(product(W))
    result = CliRunner().invoke(app, ["diff", ADDRESS, "--against", "onnxruntime", "--random"])
    assert result.exit_code == 0, result.output


def test_all_files_come_from_one_commit(hub, product):
    first, pushed = hub.push(product(W)), product(-W)
    hub.after_transfer = lambda: hub.push(pushed)
    np.testing.assert_array_equal(gw.load(ADDRESS).weights["w"], W)
    np.testing.assert_array_equal(gw.load(ADDRESS).weights["w"], -W)
    np.testing.assert_array_equal(gw.load(f"hf://owner/name@{first}/onnx/m.onnx").weights["w"], W)


def test_external_data_is_fetched_wherever_it_is_used(hub, tmp_path):
    model = model_of("""g (bool c) => (float[2] y) {
            a = Constant<value = float[2] {0, 0}>()
            b = own.F()
            d = If(c) <then_branch = t () => (float[2] r) { r = Identity(inner) }, else_branch = e () => (float[2] r) {
                r = Identity(a) }>
            y = Sum(a, b, d, sparse) }
        <domain: "own", opset_import: ["" : 18]> F () => (y) { y = Constant<value = float[2] {0, 0}>() }""")
    (folder := tmp_path / "repository").mkdir()

    def external(name, values):
        tensor = onnx.numpy_helper.from_array(values, name)
        (folder / name).write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, name)
        tensor.ClearField("raw_data")
        return tensor

    model.graph.node[0].attribute[0].t.CopyFrom(external("attribute", np.float32([1, 2])))
    model.functions[0].node[0].attribute[0].t.CopyFrom(external("function", np.float32([10, 20])))
    model.graph.node[2].attribute[0].g.initializer.append(external("inner", np.float32([100, 200])))
    parts = external("sparse", np.float32([1000])), external("places", np.int64([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2]))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    hub.push(folder)
    assert gw.interpret(gw.load("hf://owner/name/m.onnx"), np.array(True))[0].tolist() == [111, 1222]


@pytest.mark.parametrize("path", ["m[1].mlpackage", "m[1].mlmodelc", "m[1].mlmodelc/model.mil"])
def test_core_ml_folders_come_whole_and_then_work_offline(hub, product, tmp_path, monkeypatch, path):
    (folder := tmp_path / "repository").mkdir()
    gw.save(gw.load(product(W) / "onnx/m.onnx"), folder / path.partition("/")[0])
    hub.push(folder)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        np.testing.assert_allclose(gw.interpret(gw.load(f"hf://owner/name/{path}"), X)[0], X @ W, atol=1e-5)


def test_a_cached_model_needs_no_connection(hub, product, monkeypatch):
    hub.push(product(W))
    gw.load(ADDRESS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(gw.load(ADDRESS).weights["w"], W)


def test_a_cached_model_cannot_read_outside_the_cache(hub, product, tmp_path):
    snapshot = tmp_path / "cache/models--owner--name/snapshots" / hub.push(folder := product(W))
    gw.load(ADDRESS)
    (snapshot / "onnx/m.data").unlink()
    (snapshot / "onnx/m.data").symlink_to(folder / "onnx/m.data")
    with pytest.raises(gw.ReadError, match="outside the model's folder"):
        gw.load(snapshot / "onnx/m.onnx")


def test_a_dropped_connection_is_an_error_and_a_retry_succeeds(hub, product, monkeypatch):
    hub.push(product(W))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hub.drops = True
    with pytest.raises(gw.InputError, match="cannot download"):
        gw.load(ADDRESS)
    hub.drops = False
    np.testing.assert_array_equal(gw.load(ADDRESS).weights["w"], W)


@pytest.mark.parametrize(
    ("address", "problem"),
    [
        ("hf://owner/name", "names no file"),
        ("hf://owner/name/../m.onnx", "names no file"),
        ("hf://owner/name//m.onnx", "names no file"),
        ("hf://owner/name/x.onnx", "cannot download"),
        ("hf://owner/name/x.mlpackage", "there is no x.mlpackage"),
    ],
)
def test_bad_addresses(hub, product, address, problem):
    hub.push(product(W))
    with pytest.raises(gw.InputError, match=problem):
        gw.load(address)


def test_the_extra_is_named_when_it_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(gw.InputError, match=r"graphweld\[hub\]"):
        gw.load("hf://owner/name/m.onnx")
