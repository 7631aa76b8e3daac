"""A server for the Open Inference Protocol, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.serve("/v2/models/net", self.metadata)

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.serve("/v2/models/net/infer", self.infer)

    def serve(self, path, respond):
        self.server.requests.append(self)
        with suppress(OSError):  # the client may have given up
            if self.server.mishaps:
                self.server.mishaps.pop(0)(self)
            elif self.path == path:
                respond()
            else:
                self.reply({"error": "no such model"}, 404)

    def metadata(self):
        slot = self.server.slot
        self.reply({"name": "net", "platform": "test", "inputs": [slot]}, 200 if slot else 404)

    def infer(self):
        (given,) = self.body["inputs"]
        if slot := self.server.slot:
            sizes = zip(slot["shape"], given["shape"], strict=True)
            if (given["name"], given["datatype"]) != (slot["name"], slot["datatype"]) or any(
                wanted not in (-1, size) for wanted, size in sizes
            ):
                return self.reply({"error": "unexpected input"}, 400)
        outputs = self.server.model(np.array(given["data"]).reshape(given["shape"]))
        tensors = [
            {"name": name, "datatype": "FP64", "shape": values.shape, "data": values.ravel().tolist()}
            for name, values in outputs.items()
        ]
        self.reply({"model_name": "net", "outputs": tensors})

    def reply(self, document, status=200, **headers):
        content = document if isinstance(document, bytes) else json.dumps(document).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(model, shape, datatype="FP32", tls=None):
    """`model` maps the input array to named outputs. Each of `server.mishaps` takes over one request."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.model, server.requests, server.mishaps = model, [], []
        server.slot = shape and {"name": "pixels", "datatype": datatype, "shape": shape}
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/v2/models/net"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
