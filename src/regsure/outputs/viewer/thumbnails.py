"""Small pictures of registrations, and the gallery of them with which a cohort's page begins."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ...images.grid import Grid
from ..page import Html, embed_picture, render_element
from ..slice_rendering import apply_grey_scale, blend_images
from .content import PlacedImage
from .display_volumes import Plane, build_display_grid, choose_colours, list_planes, sample_volume

THUMBNAIL_SIZE, THUMBNAIL_JPEG_QUALITY = 160, 75  # Pixels along the longer side, and of 100: about 5 kB.
MAX_THUMBNAIL_COUNT = 300  # Keeps a gallery under 2 MB. The tables list every case.


@dataclass(frozen=True)
class GalleryItem:
    """One case. ``thumbnail`` is from `create_thumbnail`, and ``link`` is a relative URL."""

    name: str
    verdict: str
    caption: str
    thumbnail: str | None
    link: str | None


def create_thumbnail(fixed: sitk.Image, moving: PlacedImage) -> str:
    """Create the ``data:`` URI of the blend of two images in their middle slice."""
    grid = build_display_grid(fixed, THUMBNAIL_SIZE**3)
    plane = choose_thumbnail_plane(grid)
    slice_grid = plane.crop_middle_slice(grid)
    moving = PlacedImage(moving.load_image(), moving.transform)
    slices = [
        apply_grey_scale(plane.extract_slice(sample_volume(image, slice_grid), (0, 0, 0)))
        for image in (PlacedImage(fixed), moving)
    ]
    pixels = blend_images(slices[0], slices[1], choose_colours(fixed, moving.load_image()))
    return embed_thumbnail(pixels, plane, slice_grid)


def choose_thumbnail_plane(grid: Grid) -> Plane:
    """Choose the plane with the thickest slices, in which the image was acquired, or else the axial plane."""
    return max(list_planes(grid), key=lambda plane: round(plane.get_slice_spacing(grid) / grid.spacing.min()))


def embed_thumbnail(pixels: np.ndarray, plane: Plane, grid: Grid) -> str:
    """Encode a slice of the display ``grid`` as the ``data:`` URI of a thumbnail."""
    return embed_picture(plane.resize_picture(pixels, grid, THUMBNAIL_SIZE), THUMBNAIL_JPEG_QUALITY)


def render_gallery(items: Sequence[GalleryItem]) -> Html:
    """Render the first ``MAX_THUMBNAIL_COUNT`` of ``items``, which are sorted by decreasing risk."""
    cards = []
    for item in items[:MAX_THUMBNAIL_COUNT]:
        picture = "" if item.thumbnail is None else f'<img alt="" src="{html.escape(item.thumbnail)}">'
        content = picture + render_element("b", item.name)
        if item.link is not None:
            content = f'<a href="{html.escape(item.link)}">{content}</a>'
        caption = render_element("span", f"{item.verdict}{', ' if item.caption else ''}{item.caption}")
        cards.append(render_element("li", Html(content), caption, css_class=item.verdict))
    return render_element("ol", *cards, css_class="gallery")
