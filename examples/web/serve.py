"""Classify photographs in the browser: export the trained ResNet-18, and serve a page for it.

    python examples/web/serve.py

It needs castiron's extras `compile`, `timm` and `vision`. It writes a whole static site.
"""

import argparse
import contextlib
import functools
import http.server
import shutil
from pathlib import Path

import castiron


class Isolating(http.server.SimpleHTTPRequestHandler):
    """With these two headers, a page may use threads."""

    def end_headers(self) -> None:
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()


def build(model: str, site: Path) -> None:
    site.mkdir(parents=True, exist_ok=True)
    castiron.export(model, to="web", path=site / "model")
    shutil.copy(Path(__file__).with_name("index.html"), site)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="hf:timm/resnet18.a1_in1k", help="any classifier")
    parser.add_argument("--site", type=Path, default=Path("build/site"), help="the folder to write")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    handler = functools.partial(Isolating, directory=options.site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", options.port), handler) as server:
        build(options.model, options.site)
        print(f"Open http://127.0.0.1:{server.server_port}/", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    main()
