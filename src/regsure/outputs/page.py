"""The elements of a report page. A plain string is always escaped, and only `Html` passes through."""

from __future__ import annotations

import base64
import functools
import hashlib
import html
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..core.table import Cell, Table
from ..version import __version__

FIGURE_JPEG_QUALITY = 90  # Of 100. Chosen by eye; a noisy slice takes a fifth of its size as PNG.
STYLE_SHEET = """
body{font:15px/1.5 system-ui,sans-serif;color:#1c2330;background:#fff;max-width:62rem;margin:2rem auto;padding:0 1rem}
h1{font-size:1.6rem}h2{font-size:1.15rem;margin-top:2rem;border-bottom:1px solid #d8dce3}
.scroll{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:.25rem .8rem;border-bottom:1px solid #e6e9ee;text-align:left}.number{text-align:right}
.row{display:flex;flex-wrap:wrap;gap:.6rem;align-items:flex-start}figure{margin:.3rem 0}
img,svg{max-width:100%;display:block}figcaption,footer{color:#566072;font-size:.85rem}footer{margin-top:3rem}
.verdict{padding:.7rem 1rem;border-left:6px solid;border-radius:4px}.verdict b{font-size:1.15rem}
.verdict ul{margin:.4rem 0 0}.ok{background:#e8f6ec;border-color:#23863f}
.check{background:#fff5dc;border-color:#c98a00}.failed{background:#fdeaea;border-color:#c42b2b}
[hidden]{display:none!important}:focus-visible{outline:3px solid #1668d4;outline-offset:1px}
.toolbar{display:flex;flex-wrap:wrap;gap:.4rem 1.1rem;align-items:center;margin-bottom:.5rem}
.toolbar input{vertical-align:middle}button,select{font:inherit}.help{color:#566072;font-size:.85rem}
.views{display:flex;gap:.5rem;align-items:flex-end}.views figure{min-width:0}.views input{width:100%;margin:0}
.views canvas{display:block;width:100%;cursor:crosshair}.readout{font-variant-numeric:tabular-nums;margin:.3rem 0}
.side-by-side{display:flex;gap:.5rem}.side-by-side .views{flex:1;min-width:0}
.markers,.gallery{list-style:none;padding:0}.markers button{text-align:left;margin:.15rem 0}
.gallery{display:grid;grid-template-columns:repeat(auto-fill,minmax(10rem,1fr));gap:.6rem;overflow-wrap:anywhere}
.gallery li{border-top-width:5px;border-top-style:solid;padding:.3rem}.gallery a{display:block}
.gallery img{width:100%;aspect-ratio:1;object-fit:contain;background:#000}.gallery span{display:block;font-size:.85rem}
"""


class Html(str):
    """Markup that needs no escaping."""


def escape_html(*parts: str) -> Html:
    """Join ``parts``, escaping each that is not `Html`."""
    return Html("".join(part if isinstance(part, Html) else html.escape(part) for part in parts))


def render_element(tag: str, *children: str, css_class: str = "") -> Html:
    """Render the element ``tag`` around ``children``."""
    start_tag = f'<{tag} class="{html.escape(css_class)}">' if css_class else f"<{tag}>"
    return Html(f"{start_tag}{escape_html(*children)}</{tag}>")


def render_paragraph(*children: str) -> Html:
    """Render a paragraph."""
    return render_element("p", *children)


def render_section(title: str, *children: str) -> Html:
    """Render a section under the heading ``title``."""
    return render_element("section", render_element("h2", title), *children)


def render_row(*figures: str) -> Html:
    """Render ``figures`` side by side."""
    return render_element("div", *figures, css_class="row")


def render_verdict(verdict: str, headline: str, messages: Iterable[str]) -> Html:
    """Render the coloured box with the verdict and the messages of its findings."""
    heading = render_element("b", f"{verdict.upper()}: {headline}")
    message_list = render_element("ul", *(render_element("li", message) for message in messages))
    return render_element("div", heading, message_list, css_class=f"verdict {verdict}")


def format_number(value: float, digit_count: int) -> str:
    """Format ``value`` with ``digit_count`` significant digits, but as 300 and not as 3e+02."""
    if isinstance(value, int) or 10**digit_count <= abs(value) + 0.5 < 1e9:
        return f"{value:.0f}"
    return f"{value:.{digit_count}g}"


def render_table(table: Table, digits: int = 4) -> Html:
    """Render ``table``, with numbers aligned right and rounded to ``digits`` significant digits."""
    column_classes = [
        "number" if any(isinstance(row[index], int | float) for row in table.rows) else ""
        for index in range(len(table.columns))
    ]

    def format_cell(cell: Cell) -> str:
        if cell is None:
            return ""
        return cell if isinstance(cell, str) else format_number(cell, digits)

    def render_table_row(tag: str, cells: Sequence[Cell]) -> Html:
        columns = zip(map(format_cell, cells), column_classes, strict=True)
        return render_element("tr", *(render_element(tag, text, css_class=css_class) for text, css_class in columns))

    rows = [render_table_row("th", table.columns), *(render_table_row("td", cells) for cells in table.rows)]
    return render_element("div", render_element("table", *rows), css_class="scroll")


def embed_picture(pixels: np.ndarray, quality: int | None = None) -> str:
    """Encode grey or RGB uint8 ``pixels`` as a ``data:`` URI: JPEG of the given ``quality``, or else lossless PNG."""
    stream = io.BytesIO()
    if quality is None:
        Image.fromarray(pixels).save(stream, "PNG", compress_level=3)
    else:
        Image.fromarray(pixels).save(stream, "JPEG", quality=quality, subsampling=0)
    return f"data:image/{'png' if quality is None else 'jpeg'};base64,{base64.b64encode(stream.getvalue()).decode()}"


def render_figure(pixels: np.ndarray, caption: str) -> Html:
    """Embed a grey or RGB uint8 picture."""
    image = Html(f'<img alt="{html.escape(caption)}" src="{embed_picture(pixels, FIGURE_JPEG_QUALITY)}">')
    return render_element("figure", image, render_element("figcaption", caption))


def render_viewer_script() -> Html:
    """Render the only script that a page is allowed to run."""
    return Html(f"<script>{_read_viewer_script()}</script>")


def render_page(title: str, *children: str) -> str:
    """Render the whole document. It loads nothing from outside itself."""
    script_hash = base64.b64encode(hashlib.sha256(_read_viewer_script().encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    head = (
        f'<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"{render_element('title', title)}<style>{STYLE_SHEET}</style>"
    )
    footer = render_element("footer", f"RegSure {__version__}. Research software, not a medical device.")
    body = render_element("body", render_element("h1", title), *children, footer)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head>{body}</html>\n'


def set_case_title(page: str, case_title: str) -> str:
    """Put ``case_title`` before the title and the heading of a rendered ``page``, in place of any earlier one."""
    heading = re.search(r"<h1>(?:<span>.*?</span>)?(.*?)</h1>", page, re.DOTALL)
    if heading is None:
        return page
    prefix = html.escape(f"{case_title}: ")
    head = re.sub(r"(?s)<title>.*?</title>", lambda _: f"<title>{prefix}{heading[1]}</title>", page[: heading.start()])
    return f"{head}<h1><span>{prefix}</span>{heading[1]}</h1>{page[heading.end() :]}"


@functools.cache
def _read_viewer_script() -> str:
    return (Path(__file__).parent / "viewer" / "viewer.js").read_text("utf-8")
