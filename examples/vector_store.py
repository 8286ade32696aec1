"""Stands for a slow vector store, for rag_service.py. Its argument is the port."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Search(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(0.7)
        self.do_GET()

    def do_GET(self) -> None:
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(["Save a fifth of your income."]).encode())


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Search).serve_forever()
