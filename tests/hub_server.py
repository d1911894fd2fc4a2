"""A model hub on loopback, which the real hub library downloads from."""

import hashlib
import json
import re
from contextlib import contextmanager

from tests.servers import serve_http

COMMIT = "c" * 40


@contextmanager
def serve_model_hub(model_directories, hf_home, on_weights_request=lambda name: None, reported_weight_size=0):
    """Serve `model_directories` as `lab/NAME`, and yield the environment variables that point a process at them."""

    def build_tree_entry(name, file):
        size = (reported_weight_size if file.suffix == ".safetensors" else 0) or file.stat().st_size
        return {"type": "file", "path": file.name, "oid": _compute_etag(name, file), "size": size}

    def handle_request(path):
        name, route, file_path = re.fullmatch(r"(?:/api/models)?/lab/([^/?]+)/?(\w*)([^?]*).*", path).groups()
        file = model_directories[name] / file_path.rpartition("/")[2]
        if route == "resolve":
            headers = {
                "X-Repo-Commit": COMMIT,
                "X-Linked-Etag": _compute_etag(name, file),
                "X-Linked-Size": file.stat().st_size,
            }
            return 302, headers | {"Location": f"{file_server_url}/lab/{name}/blob/{file.name}"}, b""
        if route == "blob":
            if file.suffix == ".safetensors":
                on_weights_request(name)
            return 200, {}, file.read_bytes()
        tree = [build_tree_entry(name, child) for child in model_directories[name].iterdir()]
        body = tree if route == "tree" else {"id": f"lab/{name}", "sha": COMMIT}
        return 200, {"Content-Type": "application/json"}, json.dumps(body).encode()

    # As on the real hub, file content and metadata come from different servers.
    with serve_http(handle_request) as file_server_url, serve_http(handle_request) as hub_url:
        yield {"HF_ENDPOINT": hub_url, "HF_HOME": str(hf_home), "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}


def _compute_etag(name, file):
    return hashlib.sha1(f"{name}/{file.name}".encode()).hexdigest()
