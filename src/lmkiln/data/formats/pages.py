"""The text of a web page, without its markup, scripts and menus."""

from functools import partial
from typing import TYPE_CHECKING

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree

if TYPE_CHECKING:
    from resiliparse.parse.html import ElementNode

MAIN = "main, [role=main]"
FURNITURE = ", ".join(
    [
        "script, style, template, nav, button, select, dialog, a.headerlink",
        "footer:not(article *, blockquote *, figure *), #footer, body > .footer",
        *(f"[role={role}]" for role in ("navigation", "contentinfo", "search", "menu", "dialog")),
        *(
            f'div[{key}*="cookie{gap}{noun}" i]'
            for key in ("id", "class")
            for gap in ("-", "_", "")
            for noun in ("banner", "consent", "notice")
        ),
    ]
)
NAMED_AS_MENU = ", ".join(
    ["header, aside", *(f"[class*={x} i], [id*={x} i]" for x in ("nav", "menu", "breadcrumb"))]
)
BLOCKS = "div, ul, ol, table"
# The share of a block's text that is in links, above which it is a menu.
MENU_SHARE, NAMED_MENU_SHARE, MENU_LINKS = 0.8, 0.1, 2
BESIDE_MENU = 150  # letters outside its links. A block that has more says something of its own


def page_text(html: str) -> str:
    """Return the text of a user's own page. Only what is plainly no content is left out."""
    tree = HTMLTree.parse(html)
    if (root := tree.body) is None:  # a frameset
        return ""
    if len(main := _find(root, MAIN)) == 1 and _letters(main[0].text):
        root = main[0]
    for selector, is_unwanted in (
        (FURNITURE, lambda node: True),
        (NAMED_AS_MENU, partial(_is_menu, share=NAMED_MENU_SHARE)),
        (BLOCKS, _is_menu),
    ):
        for node in reversed(_find(root, selector)):  # children before their parents
            if is_unwanted(node):
                node.decompose()
    return plain_text(root.html)


def crawled_text(html: str) -> str:
    """Return a crawled page's main content. On the open web, less text is better than adverts."""
    return _typed(extract_plain_text(html, main_content=True, alt_texts=False))


def plain_text(html: str, skipped: str = "script") -> str:
    """Return all the text of some HTML, but for the elements that a selector matches."""
    return _typed(extract_plain_text(html, alt_texts=False, skip_elements=[skipped]))


def _typed(text: str) -> str:
    """Undo the marks for a layout: no-break spaces and soft hyphens."""
    return text.replace("\xa0", " ").replace("\xad", "").strip()


def _find(node: "ElementNode", selector: str) -> list["ElementNode"]:
    return node.query_selector_all(selector).values()  # iterating over it takes quadratic time


def _is_menu(node: "ElementNode", share: float = MENU_SHARE) -> bool:
    if len(links := _find(node, "a[href]")) < MENU_LINKS:
        return False
    linked, total = sum(_letters(link.text) for link in links), _letters(node.text)
    return linked > share * total and total - linked < BESIDE_MENU


def _letters(text: str | None) -> int:
    """Count all but spaces and the separators of a menu, as in "Home | About"."""
    return len((text or "").encode().translate(None, b" \t\n|/>-"))
