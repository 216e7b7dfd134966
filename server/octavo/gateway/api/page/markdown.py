"""A model's Markdown as HTML, in which none of its text can be markup."""

from markdown_it import MarkdownIt

from octavo.gateway import limits

# An image would make the browser fetch an address that the model chose, and references can
# multiply the size of a text.
_PARSER = MarkdownIt("js-default", {"html": False, "breaks": True, "maxNesting": 20}).disable(
    ["image", "reference"]
)


def to_html(text: str) -> str | None:
    """`None` for a text that would take too long, which the page then shows as it is."""
    lines = text.splitlines()
    # Short rows are filled up, so a small text can make a vast table.
    most_cells = len(lines) * max((line.count("|") for line in lines), default=0)
    if len(text) > limits.MARKDOWN_CHARACTERS or most_cells > limits.MARKDOWN_CELLS:
        return None
    html: str = _PARSER.render(text)
    # The page's policy forbids inline styles. In text, the quote would have been escaped.
    return html.replace(' style="text-align:', ' data-align="')
