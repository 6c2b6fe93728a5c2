"""A real kube-scheduler whose pods wait unbound for each other, as a gang's do.

The stock binary has no plugin that waits. So a second extender takes its bindings, and holds them.
"""

import contextlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

SCHEDULER = "gang"


class Gate(ThreadingHTTPServer):
    """Binds nobody until `release`. `waiting` has the node that each member was given."""

    def __init__(self, cluster):
        super().__init__(("127.0.0.1", 0), _Bind)
        self._cluster, self.waiting, self.released = cluster, {}, threading.Event()

    def release(self):
        self._cluster.create(
            *(
                {
                    "apiVersion": "v1",
                    "kind": "Binding",
                    "metadata": {"name": pod},
                    "target": {"kind": "Node", "name": node},
                }
                for pod, node in self.waiting.items()
            )
        )
        self.released.set()
        self.waiting, self.released = {}, threading.Event()


class _Bind(BaseHTTPRequestHandler):
    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        released = self.server.released
        self.server.waiting[call["PodName"]] = call["Node"]
        released.wait()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def gang_scheduler(cluster, folder):
    """Has the extender and the settings of the chart's scheduler. Yields its `Gate`."""
    config = yaml.safe_load(cluster.get("configmap", "devplugin-scheduler")["data"]["config.yaml"])
    with Gate(cluster) as gate:
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{gate.server_port}"
        config["extenders"].append({"urlPrefix": url, "bindVerb": "bind", "httpTimeout": "10m"})
        config["profiles"] = [{"schedulerName": SCHEDULER}]
        config["clientConnection"] = {"kubeconfig": str(cluster.kubeconfig)}
        (folder / "config.yaml").write_text(json.dumps(config))
        command = "kube-scheduler", f"--config={folder}/config.yaml", "--secure-port=0"
        with subprocess.Popen(command) as scheduler:
            try:
                yield gate
            finally:
                scheduler.kill()
                gate.released.set()
                gate.shutdown()
