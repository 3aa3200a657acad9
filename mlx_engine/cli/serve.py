"""`mlx-engine serve`."""

import logging
import signal
from typing import Any

from mlx_engine.cli.flags import load
from mlx_engine.cli.ranks import is_launched
from mlx_engine.cli.terminal import note
from mlx_engine.server.app import make_app
from mlx_engine.server.guard import is_loopback
from mlx_engine.server.library import Library
from mlx_engine.server.serving import Server, listen
from mlx_engine.settings import Settings


def run(
    loading: Settings,
    defaults: dict[str, Any],
    host: str,
    port: int,
    api_key: str | None,
    origins: list[str],
    max_queue: int,
    is_pinned: bool,
) -> None:
    with listen(host, port, bool(api_key)) as listener, load(loading) as engine:
        engine.check_options(**defaults)
        logging.getLogger("mlx_engine.server").setLevel(logging.INFO)
        library = Library(engine, None if is_pinned or is_launched() else loading)
        server = Server(make_app(library, api_key, is_loopback(host), origins, max_queue, defaults), library)
        # uvicorn raises its signal again once it has shut down. With this handler, that is a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        address = f"[{host}]" if ":" in host else host
        note(f"Serving {engine.model.name} at http://{address}:{listener.getsockname()[1]}/v1")
        server.run([listener])
