"""Creating fsspec file systems, with settings that suit long runs of many workers."""

import functools
import json
import os
import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from beam_tok.errors import ConfigError, missing_extra, suggest
from beam_tok.storage.hub import HubFileSystem, is_in_repository
from beam_tok.storage.remote import REQUESTS_AT_ONCE
from beam_tok.storage.urls import protocol_of

_EXTRAS = {"s3": "s3", "gs": "gcs"}
_TIMEOUT_SECONDS = 120
_NOT_IN_A_URL = re.compile(r'[^!-~]|["<>\\^`{|}]|%(?![0-9A-Fa-f]{2})')
_lock = threading.Lock()


def filesystem_for(url: str, options: Mapping[str, Any]) -> Any:
    """Return the file system for a URL. `options` must hold real secrets, not references to them."""
    if protocol_of(url) == "hf" and is_in_repository(url):
        with _lock:
            return hub_filesystem(json.dumps(dict(options), sort_keys=True), os.getpid())
    return _from_fsspec(url, options)


@functools.cache
def hub_filesystem(options_as_json: str, process: int) -> HubFileSystem:
    """Return the process's Hub file system. All threads share it, so that they share its cached download links."""
    options = json.loads(options_as_json)
    return HubFileSystem(options.get("token"), options.get("endpoint"), lambda: _from_fsspec("hf://", options))


def _from_fsspec(url: str, options: Mapping[str, Any]) -> Any:
    protocol = protocol_of(url)
    if protocol == "gs":  # gcsfs's telemetry would otherwise contact the metadata address
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "true")
    try:
        return _class_for(protocol)(**_with_defaults(protocol, options))
    except ImportError as error:
        if protocol in _EXTRAS:
            raise missing_extra(f"{protocol}://", _EXTRAS[protocol]) from error
        raise ConfigError(f"{url} needs a library that is not installed: {error}") from error
    except (ValueError, TypeError) as error:
        raise ConfigError(f"Can't use {url}: {error}. Check its protocol and storage_options.") from None


def _class_for(protocol: str) -> Any:
    import fsspec

    if protocol == "gs" and os.environ.get("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "").lower() not in ("true", "1"):
        # gcsfs defaults to its experimental class, whose writes to zonal buckets show before they are complete.
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem
    return fsspec.get_filesystem_class(protocol)


@functools.cache
def _verbatim_request_class() -> type:
    """Return an aiohttp request class that escapes only the characters that a URL can't hold.

    A signed URL stops working if it is escaped in any other way than it was signed.
    """
    import aiohttp
    from yarl import URL

    class Request(aiohttp.ClientRequest):
        def __init__(self, method: str, url: URL, **settings: Any) -> None:
            origin = URL(f"{url.scheme}://{url.raw_authority}")
            target = _NOT_IN_A_URL.sub(lambda found: quote(found[0], errors="surrogateescape"), url.raw_path_qs)
            super().__init__(method, URL(f"{origin}{target}", encoded=True), **settings)

    return Request


def _with_defaults(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if protocol == "hf":  # each listing costs an API call, so they stay cached
        return dict(options)
    # A cached listing would hide what other workers write.
    settings = {"use_listings_cache": False, **options}
    if protocol == "s3":
        settings["config_kwargs"] = {"max_pool_connections": REQUESTS_AT_ONCE, **options.get("config_kwargs", {})}
    if protocol == "https":
        import aiohttp

        # A server that compresses on the fly would count ranges in compressed bytes.
        settings["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
        # By default aiohttp ends any download after five minutes.
        timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
        client = {"timeout": timeout, "request_class": _verbatim_request_class(), "requote_redirect_url": False}
        settings["client_kwargs"] = client | options.get("client_kwargs", {})
        settings.setdefault("encoded", True)
    return settings


def check_protocol(name: str) -> None:
    """Raise an error for an unknown protocol in `storage_options`.

    Options under a misspelt protocol would be ignored, and requests would go to the default endpoint.
    """
    import fsspec

    known = {*fsspec.available_protocols(), *fsspec.registry}
    if name.lower() not in known:
        raise ConfigError(
            f'storage_options has "{name}", which is no protocol. '
            f"Group the options by protocol, as in {{s3: {{endpoint_url: ...}}}}.{suggest(name, known)}"
        )
