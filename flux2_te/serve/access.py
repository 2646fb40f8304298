"""Keeps web pages away from a service that has no key.

A browser lets any page POST to a loopback address, and read the reply too if the page's own host
name has been pointed there. The first shows in `Origin`, and the second in `Host`.
"""

import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def _is_own(host: str, names: Collection[str], public: bool) -> bool:
    name = re.sub(r":\d*$", "", host).strip("[]").rstrip(".").lower()
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name in names
    return public or address.is_loopback or address.is_unspecified or name in names


def refusing_web_pages(app: ASGIApp, names: Collection[str], public: bool) -> ASGIApp:
    """Wraps `app` to answer only to localhost, `names`, and any IP address if it is `public`."""
    names = {name.rstrip(".").lower() for name in names}

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        why = None
        host = headers.get("host", "localhost")
        origin = headers.get("origin")
        if not _is_own(host, names, public):
            why = "this host name is not the service's: start it with a key, or with --allow-host"
        elif origin is not None and origin.partition("://")[2].lower() != host.lower():
            why = "web pages may not use a service that has no key"
        await (JSONResponse({"detail": why}, 403) if why else app)(scope, receive, send)

    return guarded
