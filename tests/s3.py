"""A real S3 server on localhost, and a proxy that counts requests and can misbehave."""

import http.client
import http.server
import os
import socket
import subprocess
import sys
import threading
import time
import uuid

from support import free_port

SECRET = "dummy/secret+key"


class Server:
    """moto's, in a process of its own."""

    def __enter__(self):
        self.port = free_port()
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        self._process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while self._process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.1)
        raise RuntimeError("moto did not start; install the extra `servers`")

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()


class _Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        bucket = self.server.bucket
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket.requests.append((self.command, self.path))
        bucket.closed.wait(bucket.delay.get(self.command, 0))
        if self.command in bucket.forbidden:
            status, data = (
                403,
                b"<Error><Code>AccessDenied</Code><Message>%s</Message></Error>" % SECRET.encode(),
            )
            headers = [("Content-Length", len(data))]
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", bucket.server_port)
            sent = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, body, sent)
            with upstream.getresponse() as response:
                status, headers, data = response.status, response.getheaders(), response.read()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


class Bucket:
    """`delay` has seconds by HTTP method, and `forbidden` the methods to refuse."""

    def __init__(self, server):
        import boto3

        self.name, self.server_port = uuid.uuid4().hex, server.port
        self.url = f"s3://{self.name}/team"
        self.requests, self.delay, self.forbidden, self.closed = [], {}, (), threading.Event()
        self._proxy = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Proxy)
        self._proxy.bucket, self._proxy.handle_error = self, lambda *_: None
        self.environment = {
            # By name, since resolving one is what breaks while Python shuts down.
            "AWS_ENDPOINT_URL": f"http://localhost:{self._proxy.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "localhost,127.0.0.1",
        }
        self._client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{server.port}",
            aws_access_key_id="dummy",
            aws_secret_access_key=SECRET,
        )

    def __enter__(self):
        self._client.create_bucket(Bucket=self.name)
        threading.Thread(target=self._proxy.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closed.set()
        self._proxy.shutdown()
        self._proxy.server_close()

    def objects(self):
        listed = self._client.list_objects_v2(Bucket=self.name).get("Contents", [])
        return [item["Key"] for item in listed]

    def put(self, key, data):
        self._client.put_object(Bucket=self.name, Key=key, Body=data)
