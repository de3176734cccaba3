"""The named data sets: where each lies under $FEDJAX_REC_DATA, or else where to download it."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from fedjax_rec.errors import InputError

_SECONDS_OF_SILENCE = 30
_RETRIES = 2
_GROUPLENS = "https://files.grouplens.org/datasets"
_MOVIELENS = (
    "GroupLens allows research use if you cite Harper and Konstan (2015). Redistribution and commercial use need "
    "its permission. The README in the zip has the terms in full."
)
_HETREC = (
    "HetRec 2011 data (Cantador, Brusilovsky and Kuflik) is for non-commercial use, and its source must be cited. "
    "The readme.txt in the zip has the terms in full."
)
_LASTFM = f"{_GROUPLENS}/hetrec2011/hetrec2011-lastfm-2k.zip", "md5:296d61afe4e8632b173fc2dd3be20ce2", _HETREC


@dataclass(frozen=True)
class Named:
    path: str
    url: str = ""
    checksum: str = ""
    terms: str = ""
    features: dict[str, str] = field(default_factory=dict)  # the files beside it, for `item` and `user`


NAMED = {
    "ml-100k": Named(
        "ml-100k/u.data",
        f"{_GROUPLENS}/movielens/ml-100k.zip",
        "sha256:50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229",
        _MOVIELENS,
        {"item": "u.item", "user": "u.user"},
    ),
    "ml-1m": Named(
        "ml-1m/ratings.dat",
        f"{_GROUPLENS}/movielens/ml-1m.zip",
        "sha256:a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
        _MOVIELENS,
        {"item": "movies.dat", "user": "users.dat"},
    ),
    "lastfm-2k": Named("lastfm-2k/user_artists.dat", *_LASTFM),
    "lastfm-2k-tags": Named("lastfm-2k/user_taggedartists.dat", *_LASTFM),
    "hetrec2011": Named(
        "hetrec2011/user_ratedmovies-timestamps.dat",
        f"{_GROUPLENS}/hetrec2011/hetrec2011-movielens-2k-v2.zip",
        "md5:3b714d797f1cd512a6676a6e59ab9efc",
        _HETREC,
    ),
    "filmtrust": Named(
        "filmtrust/ratings.txt",
        "https://raw.githubusercontent.com/guoguibing/librec/librec-src-v1.3/librec/demo/Datasets/FilmTrust/ratings.txt",
        "sha256:241167424e24d588e8871d68641e94ead98d5b3a4f0db01ef3181a74ad35e7a1",
        "FilmTrust is offered for research, and its authors ask you to cite Guo, Zhang and Yorke-Smith (2013).",
    ),
    "amazon-video": Named(
        "amazon-video/ratings.dat",
        "https://raw.githubusercontent.com/Zhangcx19/IJCAI-23-PFedRec/abc23809b9bca8f4f09fab5311ae4a63ed6159d2"
        "/data/amazon/ratings.dat",
        "sha256:a1292e4a4dba6c37be6ae5dc83d4404af96bf3eace4c8954e2f4e8360a3cdd76",
        "These are McAuley et al.'s Amazon reviews, as prepared for PFedRec. The file states no licence: cite both.",
    ),
    "ml-1m-order-only": Named("ml-1m-order-only/ratings.dat.gz"),
    "ml-latest-small": Named("ml-latest-small/ratings.csv"),
    "amazon-sports": Named("amazon-sports/Sports_and_Outdoors.txt"),
    "gowalla": Named("gowalla"),
}


def locate(name: str) -> Path:
    """The data set's file or folder, or the zip that holds it."""
    named = NAMED[name]
    folder = os.environ.get("FEDJAX_REC_DATA")
    place = Path(folder, named.path) if folder else f"$FEDJAX_REC_DATA/{named.path} (FEDJAX_REC_DATA is not set)"
    if folder and os.path.exists(place):
        return Path(place)
    by_hand = f"Put its {Path(named.path).name} at {place}, or give the file's path."
    if not named.url:
        raise InputError(f"The data set {name} is not there, and has no download. {by_hand}")
    try:
        return _download(name, named)
    except (OSError, ValueError) as error:  # the errors of requests are OSErrors
        raise InputError(f"Cannot download {name} from {named.url}: {_cause(error)}. {by_hand}") from error


def _cause(error: Exception) -> str:
    """Why a download failed, in words for the user."""
    import requests

    match error:
        case requests.HTTPError(response=requests.Response() as response):
            return f"the server answered {response.status_code}"
        case requests.exceptions.SSLError() if "certificate has expired" in str(error):
            return "the server's certificate has expired"
        case requests.exceptions.SSLError():
            return "no secure connection could be verified"
        case requests.ConnectionError() | requests.Timeout():
            return "the server cannot be reached"
        case requests.RequestException():
            return "the download broke off"
    return "the file does not have the expected checksum" if "hash of downloaded" in str(error) else str(error)


def _download(name: str, named: Named) -> Path:
    import pooch  # slow to import
    import requests

    announcements = [f"Downloading {name} from {named.url}\n{named.terms}"]

    def fetch(url: str, target: str, owner: None) -> None:
        print(announcements.pop() if announcements else "Trying again.", file=sys.stderr)
        progress = Progress(BarColumn(), DownloadColumn(), TransferSpeedColumn(), console=Console(stderr=True))
        with progress, requests.get(url, stream=True, timeout=_SECONDS_OF_SILENCE) as reply, open(target, "wb") as out:
            reply.raise_for_status()
            task = progress.add_task("", total=int(reply.headers.get("content-length", 0)) or None)
            for chunk in reply.iter_content(2**16):
                progress.advance(task, out.write(chunk))

    cache = platformdirs.user_cache_path("fedjax-rec") / "data" / name
    file = named.url.rpartition("/")[2]
    store = pooch.create(cache, "", registry={file: named.checksum}, urls={file: named.url}, retry_if_failed=_RETRIES)
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel("WARNING")
    try:
        return Path(store.fetch(file, downloader=fetch))
    finally:
        logger.setLevel(level)
