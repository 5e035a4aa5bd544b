"""Reads the images in a request, within limits. No library downstream is ever given a URL or a path."""

import base64
import io
import re
import time
from collections.abc import Collection
from typing import Any

import httpx2

from tepals.core.extras import import_extra
from tepals.gateway.config import MAX_IMAGE_ASPECT, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from tepals.gateway.errors import ApiError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_FETCH_SECONDS = 20.0
_TOO_LARGE = f"An image is larger than {MAX_IMAGE_BYTES >> 20} MiB"


def read_image(url: str, hosts: Collection[str], pixels_so_far: int) -> Any:
    """Decodes an image to upright RGB on white. `pixels_so_far` counts the request's earlier images."""
    pillow = import_extra("PIL.Image", "images")
    too_many = ApiError(f"The images have more than {MAX_IMAGE_PIXELS:,} pixels in all. Scale them down", "messages")
    try:
        image = pillow.open(io.BytesIO(_bytes_at(url, hosts)), formats=_FORMATS)  # which reads only the header
        if pixels_so_far + image.width * image.height > MAX_IMAGE_PIXELS:
            raise too_many
        if max(image.size) > MAX_IMAGE_ASPECT * min(image.size):
            raise ApiError(f"An image is more than {MAX_IMAGE_ASPECT} times as long as it is wide", "messages")
        upright = import_extra("PIL.ImageOps", "images").exif_transpose(image)
        if upright.mode.startswith("I"):  # 16-bit grey, which converting would clip to white
            upright = upright.point(lambda level: level / 257)
        upright = upright.convert("RGBA")
    except pillow.DecompressionBombError:
        raise too_many from None
    except (OSError, ValueError, SyntaxError):
        raise ApiError(f"An image is damaged, or is none of {', '.join(_FORMATS)}", "messages") from None
    return pillow.alpha_composite(pillow.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _bytes_at(url: str, hosts: Collection[str]) -> bytes:
    if (header := re.match(r"data:[^,]{0,100};base64,", url)) is None:
        return _fetch(url, hosts)
    try:
        data = base64.b64decode(url[header.end() :])
    except ValueError:
        raise ApiError("An image's data URL is not valid base64", "messages") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise ApiError(_TOO_LARGE, "messages")
    return data


def _fetch(url: str, hosts: Collection[str]) -> bytes:
    """Downloads an image. Against SSRF, it allows only the operator's `hosts`, and follows no redirects."""
    data = bytearray()
    deadline = time.monotonic() + _FETCH_SECONDS
    try:
        address = httpx2.URL(url)
        if address.scheme not in ("http", "https") or address.netloc.decode() not in map(str.lower, hosts):
            raise ApiError(
                "Give each image as a base64 data URL. The gateway fetches only from --image_hosts", "messages"
            )
        with httpx2.stream("GET", address, timeout=_FETCH_SECONDS, headers={"Accept-Encoding": "identity"}) as response:
            for chunk in response.raise_for_status().iter_raw():
                data += chunk
                if len(data) > MAX_IMAGE_BYTES:
                    raise ApiError(_TOO_LARGE, "messages")
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("")
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ApiError(f"An image could not be fetched ({type(error).__name__})", "messages") from None
    return bytes(data)
