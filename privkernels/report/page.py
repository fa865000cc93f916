"""The one report builder. Everything that it is given is escaped."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 1rem auto; padding: 0 1rem;
       color: #1c2330; background: white; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 0 .6rem }
dl { display: grid; grid-template-columns: 11.5rem 1fr; margin: 0; font-size: .95rem;
     line-height: 1.4 }
dt, dd { margin: 0; padding: .35rem 0; border-top: 1px solid #e3e6ec }
dt { font-weight: 600 } dd ul { margin: 0; padding-left: 1.1rem }
@media (max-width: 40rem) { dl { display: block } dd { border: 0; padding-top: 0 } }
@media print { body { font-size: 10pt } h2 { break-after: avoid } tr, svg { break-inside: avoid } }
.bars span { display: inline-block; height: .7rem; background: #1f77b4; print-color-adjust: exact }
h2 { font-size: 1.15rem; margin: 1.8rem 0 .5rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .2rem .6rem .2rem 0; border-bottom: 1px solid #e3e6ec }
th { font-weight: normal; color: #566074; width: 40% }
.grid { font-size: .9rem } .grid th { width: auto; overflow-wrap: normal }
.grid td:first-child { min-width: 6rem }
svg { max-width: 100%; height: auto }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)); gap: .8rem }
figure { display: flex; gap: .7rem; margin: 0; font-size: .85rem }
img { width: 6rem; height: 6rem; flex: none }
.notice { padding: .8rem 1rem; border-left: 5px solid #b3401f; background: #fbefea }
.notice.good { border-color: #1f7a4d; background: #eaf6f0 }
"""


def today() -> str:
    """The date without the time, since how long a run took depends on its data."""
    return datetime.now(UTC).date().isoformat()


def readable(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {readable(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        nested = any(isinstance(item, list | Mapping) for item in value)
        return (" | " if nested else ", ").join(map(readable, value[:30])) + (
            ", …" if len(value) > 30 else ""
        )
    return "none" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


class Page:
    def __init__(self, title: str) -> None:
        self._title = escape(title)
        self._sections: list[str] = []

    def _add(self, heading: str, body: str) -> None:
        self._sections.append(f"<h2>{escape(heading)}</h2>\n{body}" if heading else body)

    def answers(self, rows: Mapping[str, str | Sequence[str]]) -> None:
        """Adds a definition list, with a text or a list of texts for each topic."""

        def shown(answer: str | Sequence[str]) -> str:
            if isinstance(answer, str):
                return escape(answer)
            return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in answer)}</ul>"

        lines = (f"<dt>{escape(k)}</dt><dd>{shown(v)}</dd>" for k, v in rows.items())
        self._add("", f"<dl>{''.join(lines)}</dl>")

    def bars(self, heading: str, shares: Mapping[str, float]) -> None:
        largest = max(shares.values()) or 1
        lines = "\n".join(
            f'<tr><th>{escape(name)}</th><td><span style="width:{80 * share / largest:.1f}%">'
            f"</span> {share:.1%}</td></tr>"
            for name, share in shares.items()
        )
        self._add(heading, f'<table class="bars">{lines}</table>')

    def notice(self, heading: str, text: str, *, good: bool) -> None:
        self._add(heading, f'<p class="notice{" good" if good else ""}">{escape(text)}</p>')

    def table(self, heading: str, rows: Mapping[str, Any], *, folded: bool = False) -> None:
        lines = "\n".join(
            f"<tr><th>{escape(name.replace('_', ' '))}</th><td>{escape(readable(value))}</td></tr>"
            for name, value in rows.items()
        )
        table = f"<table>{lines}</table>"
        self._add(
            heading, f"<details><summary>Show</summary>{table}</details>" if folded else table
        )

    def pictures(self, heading: str, pictures: Iterable[tuple[Any, Mapping[str, str]]]) -> None:
        """Adds a gallery. Each picture is uint8 pixels [3, H, W], with the labelled lines to show
        beside it."""
        from PIL import Image

        cards = []
        for pixels, lines in pictures:
            Image.fromarray(pixels.transpose(1, 2, 0)).save(png := io.BytesIO(), "PNG")
            source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
            words = "<br>".join(f"<b>{escape(k)}:</b> {escape(v)}" for k, v in lines.items())
            cards.append(f'<figure><img alt="" src="{source}"><div>{words}</div></figure>')
        self._add(heading, f'<div class="cards">{"".join(cards)}</div>')

    def text(self, text: str) -> None:
        self._sections.append(f"<p>{escape(text)}</p>")

    def grid(self, heading: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Adds a table of rows that all have the same keys."""
        head = "".join(f"<th>{escape(name.replace('_', ' '))}</th>" for name in rows[0])
        body = ("".join(f"<td>{escape(readable(v))}</td>" for v in row.values()) for row in rows)
        lines = "\n".join(f"<tr>{cells}</tr>" for cells in (head, *body))
        self._add(heading, f'<table class="grid">{lines}</table>')

    def figure(self, heading: str, figure: "Figure") -> None:
        drawing = io.StringIO()
        figure.savefig(
            drawing,
            format="svg",
            bbox_inches="tight",
            metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]),
        )
        self._add(heading, drawing.getvalue()[drawing.getvalue().index("<svg") :])

    def html(self) -> str:
        return (
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f"<title>{self._title}</title>\n<style>{STYLE}</style>\n<h1>{self._title}</h1>\n"
            + "\n".join(self._sections)
            + "\n</html>\n"
        )
