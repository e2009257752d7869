"""Files on the Hugging Face hub. A branch is read at one commit, however long that takes.

Every request goes through the hub library's `http_backoff`, which waits out a rate limit. Its
`HfFileSystem` does not, and also asks about a repository again for each revision.
"""

import re
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from tokenstream._errors import SettingsError
from tokenstream._remote import PASSING_STATUSES, Listing, RemoteNode, Status, Store, reaching

_URL = re.compile(
    r"""(?P<root> hf:// (?: (?P<kind>dataset|space|model)s/ )?+ (?!buckets/)
        (?P<repository> [\w.-]+/[\w.-]+ )
        (?: @ (?P<revision> refs/(?:convert|pr)/[^/]+ | [^/]+ ) )? )
    (?: / (?P<path>.*) )?""",
    re.VERBOSE | re.DOTALL,
)
_COMMIT = re.compile("[0-9a-f]{40}")
_SHA256 = re.compile("[0-9a-f]{64}")


class HubStore(Store):
    """A store for `hf://` URLs, whose addresses are `KIND/ORG/NAME/COMMIT/PATH`."""

    def _connect(self, scheme: str) -> None:
        """Do nothing, since the hub library keeps one session for the process."""

    def root_of(self, url: str) -> tuple[RemoteNode, list[str]]:
        super().root_of(url)
        if not (place := _URL.fullmatch(url.rstrip("/"))):
            raise SettingsError(f"{url} is not in a repository, as hf://datasets/ORG/NAME is")
        repository = f"{place['kind'] or 'model'}/{place['repository']}"
        revision = unquote(place["revision"] or "main")
        with reaching(url):
            commit = self.recall(
                ("commit", repository, revision), lambda: _commit(repository, revision)
            )
        root = RemoteNode(self, place["root"], f"{repository}/{commit}", is_root=True)
        return root, place["path"].split("/") if place["path"] else []

    def status(self, address: str) -> Status:
        folder, _, name = address.rpartition("/")
        statuses = self.recall(
            ("folder", folder),
            lambda: {parts[0]: status for parts, status in self.listing(folder, False)},
        )
        return statuses.get(name) or Status(None)

    def has_changed(self, node: RemoteNode) -> bool:
        return False

    def listing(self, address: str, descending: bool) -> Listing:
        kind, organisation, name, *place = address.split("/")
        page = _get(
            _api(f"{kind}/{organisation}/{name}", "tree", *place), params={"recursive": descending}
        )
        entries = page.json()
        while "next" in page.links:
            page = _get(page.links["next"]["url"])
            entries += page.json()
        return [(entry["path"].split("/")[len(place) - 1 :], _status(entry)) for entry in entries]

    def read(self, address: str, start: int, end: int) -> bytes:
        kind, organisation, name, commit, path = address.split("/", 4)
        url = hf_hub_url(f"{organisation}/{name}", path, repo_type=kind, revision=commit)
        return bytes(_get(url, {"Range": f"bytes={start}-{end - 1}"}).content)


def _commit(repository: str, revision: str) -> str:
    if _COMMIT.fullmatch(revision):
        return revision
    return str(_get(_api(repository, "revision", revision), params={"expand": "sha"}).json()["sha"])


def _status(entry: dict[str, Any]) -> Status:
    if entry["type"] == "directory":
        return Status("folder")
    # A gated repository shows asterisks in the place of a large file's checksum.
    checksum = _SHA256.fullmatch((entry.get("lfs") or {}).get("oid", ""))
    return Status("file", entry["size"], entry["oid"], checksum[0] if checksum else None)


def _api(repository: str, verb: str, revision: str, *folders: str) -> str:
    kind, _, name = repository.partition("/")
    place = [quote(part, safe="") for part in (revision, "/".join(folders)) if part]
    return "/".join([f"{constants.ENDPOINT}/api/{kind}s/{name}/{verb}", *place])


def _get(url: str, headers: dict[str, str] | None = None, **options: Any) -> Any:
    reply = http_backoff(
        "GET",
        url,
        headers=build_hf_headers(headers=headers),
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        retry_on_status_codes=PASSING_STATUSES,
        **options,
    )
    try:
        hf_raise_for_status(reply)
    except GatedRepoError:
        raise
    except (RepositoryNotFoundError, RevisionNotFoundError, EntryNotFoundError) as error:
        raise FileNotFoundError(" ".join(str(error).split())) from None
    return reply
