"""Files on a web server. Its folders are the links in its index pages."""

import html
import logging
import re
import time
from collections.abc import Callable, Hashable
from typing import Any, BinaryIO, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import aiohttp
from fsspec.callbacks import Callback
from fsspec.implementations.http import HTTPFileSystem

from tokenstream._errors import SettingsError
from tokenstream._messages import redact
from tokenstream._remote import PASSING_STATUSES, Listing, RemoteNode, Status, Store

T = TypeVar("T")

#: Seconds before each further try. Unlike the other drivers, fsspec's own makes none.
WAITS = (0.2, 1.0, 2.0, 4.0, 8.0)
# The parameters that sign a URL, and so differ between two URLs of the same file.
# They are known by a store's prefix, by one of their words, or by Azure's abbreviations.
_SIGNING = re.compile(
    r"""x-(amz|goog|oss|cos|obs|tos|bce|kss)-.* | q-(ak|key-time|header-list|url-param-list)
    | (?!.*(page|next|continuation))  # The token of a page chooses it.
      (.*[-_])? (sig|sign|signature|token|jwt|hmac|auth|authorization|credential|expires?|policy)
      ([-_].*)?
    | .*access_?(key_?)?id | (api|access)[-_]?key | key-pair-id | s[et] | sk[et]""",
    re.IGNORECASE | re.VERBOSE,
)
_URL_SIGNS = "%/:@!$&'()*+,;=?"


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args, record.exc_info = redact(record.getMessage()), (), None
    return True


# fsspec logs each URL in full.
logging.getLogger("fsspec.http").addFilter(_redact_record)


class WebStore(Store):
    def _connect(self, scheme: str) -> Any:
        # By default aiohttp ends a download after five minutes, and unpacks a `.gz` on the way.
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
        client = {"timeout": timeout, "auto_decompress": False, "trust_env": True}
        return HTTPFileSystem(
            encoded=True, simple_links=False, client_kwargs=client, skip_instance_cache=True
        )

    def root_of(self, url: str) -> tuple[RemoteNode, list[str]]:
        try:
            full, shown = urlsplit(url), urlsplit(redact(url))
            if full.netloc.rpartition("@")[2] != shown.netloc:
                raise ValueError
        except ValueError:
            cause = "this is not a valid URL; signs in a password must be percent-encoded"
            raise SettingsError(f"{redact(url)}: {cause}") from None
        # All before a pattern is sent as it was written, since a signature covers the spelling.
        path, pattern = re.split(r"(?=/[^/]*[*\[]|\Z)", full.path.rstrip("/"), maxsplit=1)
        query = quote(full.query, safe=_URL_SIGNS)
        address = full._replace(path=quote(path, safe=_URL_SIGNS), query=query, fragment="")
        location = f"{shown.scheme}://{shown.netloc}{unquote(path)}"
        root = RemoteNode(self, location, address.geturl(), is_root=full.path.endswith("/"))
        return root, [unquote(part) for part in pattern.split("/")[1:]]

    def join(self, address: str, name: str) -> str:
        url = urlsplit(address)
        return url._replace(path=f"{url.path}/{quote(name)}").geturl()

    def identity(self, node: RemoteNode) -> Hashable:
        query = parse_qsl(urlsplit(node.address).query, keep_blank_values=True)
        return node.location, *(pair for pair in query if not _SIGNING.fullmatch(pair[0]))

    def status(self, address: str) -> Status:
        info = _retrying(lambda: self._info(address))
        if info.get("mimetype") != "text/html":
            return Status.of(info)
        if (urlsplit(info["url"]).path or "/").endswith("/"):
            return Status("folder")
        if urlsplit(address).path.endswith((".html", ".htm")):
            return Status.of(info)
        raise OSError("the server sends a web page, not a file; link to the download itself")

    def _info(self, address: str) -> dict[str, Any]:
        try:
            return dict(self._files.info(address))
        except FileNotFoundError as error:
            # fsspec calls every failure a missing file.
            cause = error.__cause__
            raise error if cause is None or getattr(cause, "status", 0) == 404 else cause from None

    def listing(self, address: str, descending: bool) -> Listing:
        folder = urlsplit(address)._replace(query="").geturl() + "/"
        links = _retrying(lambda: self._files.ls(folder, detail=False))
        names = (html.unescape(link).removeprefix(folder).removeprefix("./") for link in links)
        return [
            ([unquote(name.rstrip("/"))], Status("folder") if name.endswith("/") else None)
            for name in names
            if re.fullmatch(r"[^/?#]+/?", name) and unquote(name).strip("./")
        ]

    def download(self, node: RemoteNode, file: BinaryIO, report: Callable[[], None]) -> None:
        size = node.status.size

        class Watcher(Callback):
            def set_size(self, coming: int | None) -> None:
                if coming == size:  # Not every server obeys a range.
                    file.truncate(file.seek(0))

            def relative_update(self, inc: int = 1) -> None:
                report()

        def attempt() -> None:
            headers = {"Accept-Encoding": "identity"}
            if not (size and node.status.version):
                file.truncate(file.seek(0))
            elif file.tell() == size:
                return
            elif file.tell():
                headers["Range"] = f"bytes={file.tell()}-"
            self._files.get_file(node.address, file, callback=Watcher(), headers=headers)

        _retrying(attempt)


def _retrying(request: Callable[[], T]) -> T:
    for wait in WAITS:
        try:
            return request()
        except aiohttp.ClientResponseError as error:
            if error.status not in PASSING_STATUSES:
                raise
        except aiohttp.ClientSSLError:
            raise
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, TimeoutError):
            pass
        time.sleep(wait)
    return request()
