"""A server for the Open Inference Protocol, on loopback.

It is written from the protocol, without fedwitness's code. Its quirks are those of real servers, which
tests/real_servers checks.
"""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

JSON_LENGTH = "Inference-Header-Content-Length"
TYPES = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "UINT8": "u1", "INT64": "<i8"}
NAMES = {np.dtype(code): name for name, code in TYPES.items()}


class Refuse(Exception):
    """A model raises it with a status and a message."""


class Replying(BaseHTTPRequestHandler):
    """Answers with JSON or bytes, and logs nothing."""

    def reply(self, document, status=200, **headers):
        content = document if isinstance(document, bytes) else json.dumps(document).encode()
        self.send_response_only(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Handler(Replying):
    def do_GET(self):
        self.serve("", self.metadata)

    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        length = int(self.headers.get(JSON_LENGTH, len(content)))
        self.body, self.tensor = json.loads(content[:length]), content[length:]
        self.serve("/infer", self.infer)

    def serve(self, suffix, respond):
        self.server.requests.append(self)
        with suppress(OSError):  # the client may have given up
            if self.server.mishaps:
                self.server.mishaps.pop(0)(self)
            elif self.path in [f"/v2/models/net{version}{suffix}" for version in self.server.versions]:
                respond()
            elif "/versions/" in self.path and self.server.versions == [""]:  # as KServe does
                self.reply({"error": "versions are not implemented"}, 501)
            else:
                self.reply({"error": "no such model"}, 404)

    def metadata(self):
        slot = self.server.slot
        self.reply({"name": "net", "platform": "test", "inputs": [slot]}, 200 if slot else 404)

    def infer(self):
        if len(self.body["inputs"]) != 1:
            return self.reply({"error": "expected one input"}, 400)
        (given,) = self.body["inputs"]
        if slot := self.server.slot:
            sizes = zip(slot["shape"], given["shape"], strict=True)
            if (given["name"], given["datatype"]) != (slot["name"], slot["datatype"]) or any(
                wanted not in (-1, size) for wanted, size in sizes
            ):
                return self.reply({"error": "unexpected input"}, 400)
        if self.tensor and not self.server.binary:  # as MLServer does
            return self.reply({"error": "not JSON"}, 422)
        if self.server.binary and not self.tensor and given["datatype"] == "FP16":  # as KServe and Triton do
            return self.reply({"error": "FP16 must be binary"}, 400)
        if self.tensor:
            assert given["parameters"]["binary_data_size"] == len(self.tensor)
        values = np.frombuffer(self.tensor, TYPES[given["datatype"]]) if self.tensor else given["data"]
        try:
            outputs = self.server.model(np.reshape(values, given["shape"]))
        except Refuse as refusal:
            return self.reply({"error": refusal.args[1]}, refusal.args[0])
        self.answer(outputs)

    def answer(self, outputs):
        binary = dict.fromkeys(outputs, self.body.get("parameters", {}).get("binary_data_output"))
        for wanted in self.body.get("outputs", []):  # KServe ignores the setting above for these
            binary[wanted["name"]] = wanted.get("parameters", {}).get("binary_data")
        described, tensors = [], b""
        for name, values in outputs.items():
            output = {"name": name, "datatype": NAMES.get(values.dtype, "BYTES"), "shape": values.shape}
            if self.server.binary and binary[name]:
                output["parameters"] = {"binary_data_size": values.nbytes}
                tensors += values.tobytes()
            elif self.server.binary and output["datatype"] == "FP16":
                return self.reply({"error": "FP16 must be binary"}, 400)
            else:
                output["data"] = values.ravel().tolist()
            described.append(output)
        head = json.dumps({"model_version": self.server.version, "outputs": described}).encode()
        self.reply(head + tensors, **({JSON_LENGTH: len(head)} if tensors else {}))


@contextmanager
def serving(model, shape, datatype="FP32", tls=None):
    """`model` maps the input array to named outputs. Each of `server.mishaps` takes over one request."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.model, server.requests, server.mishaps = model, [], []
        server.binary, server.versions, server.version = True, [""], None
        server.slot = shape and {"name": "pixels", "datatype": datatype, "shape": shape}
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/v2/models/net"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
