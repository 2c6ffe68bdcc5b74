"""A viewer as HTML: its script with its data, and the static pictures for a page without scripts."""

from __future__ import annotations

import json

import numpy as np

from ..page import (
    Html,
    escape_html,
    render_element,
    render_figure,
    render_paragraph,
    render_row,
    render_viewer_script,
)
from ..slice_rendering import (
    apply_colour_map,
    blend_images,
    render_colour_bar,
)
from .sampling import MAX_FRAME_COUNT, SampledViewer
from .script_data import build_script_data
from .thumbnails import GalleryItem, choose_thumbnail_plane, embed_thumbnail, render_gallery

BLEND_DESCRIPTIONS = {
    "green-magenta": "The {fixed} is green and the {moving} magenta. Their edges should coincide.",
    "hot-moving": "The {moving} is in hot colours over the grey {fixed}.",
    "hot-fixed": "The {fixed} is in hot colours over the grey {moving}.",
}


def render_viewer(viewer: SampledViewer) -> Html:
    """Render the static pictures, and the script that replaces them by the interactive views."""
    legends = [
        Html(f'<div data-map="{index}" hidden>{render_colour_bar(sampled.limits, sampled.source.legend)}</div>')
        for index, sampled in enumerate(viewer.maps)
    ]
    if viewer.outlines:
        legends.append(render_paragraph("Outlines: ", *(outlines.render_legend() for outlines in viewer.outlines)))
    static_pictures = render_element("div", *_render_static_pictures(viewer), css_class="static")
    # "<" is escaped so that no text of the user can end the element.
    data = json.dumps(build_script_data(viewer), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Html(
        f'<div id="viewer">{static_pictures}{"".join(legends)}</div>'
        f'<script type="application/json" id="viewer-data">{data}</script>{render_viewer_script()}'
        f"{_render_gallery(viewer) if viewer.content.risk_order else ''}"
    )


def render_map(viewer: SampledViewer, index: int) -> list[Html]:
    """Render one map over the fixed image as static pictures, with its legend."""
    sampled = viewer.maps[index]
    voxel_indices = [
        ((np.arange(length) + 0.5) * map_length / length).astype(int)
        for length, map_length in zip(viewer.fixed_volume.shape, sampled.values.shape, strict=True)
    ]
    figures = []
    for plane in viewer.planes:
        slice_indices = list(voxel_indices)
        slice_indices[plane.normal_axis] = voxel_indices[plane.normal_axis][[viewer.centre_index[plane.normal_axis]]]
        values = plane.extract_slice(sampled.values[np.ix_(*slice_indices)], (0, 0, 0))
        pixels = apply_colour_map(values, sampled.limits, plane.extract_slice(viewer.fixed_volume, viewer.centre_index))
        figures.append(render_figure(plane.resize_picture(pixels, viewer.grid), plane.name))
    return [render_row(*figures), render_colour_bar(sampled.limits, sampled.source.legend)]


def _render_gallery(viewer: SampledViewer) -> Html:
    """Render a thumbnail of each frame, the riskiest first, which links to that frame in the viewer."""
    plane, items = choose_thumbnail_plane(viewer.grid), []
    fixed_slice = plane.extract_slice(viewer.fixed_volume, viewer.centre_index)
    for index in viewer.content.risk_order[:MAX_FRAME_COUNT]:
        frame, volumes = viewer.content.frames[index], viewer.frame_volumes[viewer.frame_indices.index(index)]
        pixels = blend_images(fixed_slice, plane.extract_slice(volumes["after"], viewer.centre_index))
        thumbnail = embed_thumbnail(pixels, plane, viewer.grid)
        items.append(GalleryItem(frame.name, frame.verdict, frame.caption, thumbnail, f"#viewer-{index}"))
    return escape_html(render_paragraph("By decreasing risk:"), render_gallery(items))


def _render_static_pictures(viewer: SampledViewer) -> list[Html]:
    content = viewer.content
    if viewer.shows_only_map:
        return render_map(viewer, 0)
    if not viewer.frames:
        return [_render_planes(viewer, viewer.fixed_volume, content.fixed_name)]
    description = BLEND_DESCRIPTIONS[viewer.colours].format(fixed=content.fixed_name, moving=content.moving_name)
    parts = [render_paragraph(description)]
    first_marked = next((marker.frame_index for marker in content.markers if marker.frame_index is not None), 0)
    position = viewer.frame_indices.index(first_marked) if first_marked in viewer.frame_indices else 0
    for stage, volume in viewer.frame_volumes[position].items():
        caption = content.before_name if stage == "before" else stage
        if len(viewer.frames) > 1:
            caption = f"{viewer.frames[position].name}, {caption}"
        parts.append(_render_planes(viewer, volume, caption, is_before=stage == "before"))
    return parts


def _render_planes(viewer: SampledViewer, volume: np.ndarray, caption: str, *, is_before: bool = False) -> Html:
    figures = []
    for plane in viewer.planes:
        fixed, moving = (plane.extract_slice(values, viewer.centre_index) for values in (viewer.fixed_volume, volume))
        pixels = plane.resize_picture(blend_images(fixed, moving, viewer.colours), viewer.grid)
        for outlines in viewer.outlines:
            if is_before and outlines.is_registered:
                continue
            numbers = plane.extract_slice(outlines.numbers, viewer.centre_index)
            pixels = outlines.draw_slice(pixels, plane.resize_picture(numbers, viewer.grid, is_nearest=True))
        figures.append(render_figure(pixels, f"{plane.name}, {caption}"))
    return render_row(*figures)
