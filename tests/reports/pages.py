"""Reading a report as a browser would."""

from html.parser import HTMLParser

ACTIVE_TAGS = {"script", "link", "iframe", "object", "embed", "form", "base", "foreignobject", "a"}


class _Reader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.text, self.policy = [], ""

    def handle_starttag(self, tag, attrs):
        assert tag not in ACTIVE_TAGS
        for name, value in attrs:
            assert not name.startswith("on")
            if name in ("src", "href", "xlink:href"):
                assert value.startswith(("#", "data:image/png;base64,"))
        if ("http-equiv", "Content-Security-Policy") in attrs:
            self.policy = dict(attrs)["content"]

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text.append(data)


def read_page(path):
    """The page's text with its spacing made single, once the page is known to run and fetch nothing."""
    reader = _Reader()
    reader.feed(path.read_text(encoding="utf-8"))
    assert reader.policy.startswith("default-src 'none'")
    return " ".join("".join(reader.text).split())
