"""The status page in headless Chromium, as a user meets it."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.tools import tool

PATIENCE_MS = 60_000
# Playwright itself turns off background networking, updates and sync. With no names, nothing else can leave either.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

# The contrast of each visible text with what lies behind it, as WCAG reckons it.
_CONTRASTS = """() => {
  const brush = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = (...colours) => {
    for (brush.fillStyle of colours) brush.fillRect(0, 0, 1, 1);
    const linear = [...brush.getImageData(0, 0, 1, 1).data].map((byte) => ((byte / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
  };
  const behind = (it) => (it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : []);
  const hasText = (it) => it.checkVisibility() && [...it.childNodes].some((node) => node.data?.trim());
  return [...document.body.querySelectorAll("*")].filter(hasText).map((it) => {
    const [text, ground] = [luminance(getComputedStyle(it).color) + 0.05, luminance(...behind(it)) + 0.05];
    return {text: it.textContent, ratio: Math.max(text / ground, ground / text), light: text > ground};
  });
}"""

expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def chromium():
    """Playwright runs an event loop in this thread, so it must be gone before another file's async tests begin."""
    path = tool("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


class Tab:
    """With a profile of its own. It notes each request that it makes and each complaint in its console."""

    def __init__(self, browser, url, width=1280, height=900, routes=(), **options):
        self.url, self.requests, self.complaints = url, [], []
        self.page = page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("console", lambda message: self.complaints.append(message.text))
        for pattern, handle in dict(routes).items():
            page.route(pattern, handle)
        self.reply = page.goto(url)
        self.link, self.turns = page.locator("#link"), page.locator(".turn")
        self.workers, self.prompt = page.locator("#worker-rows tr"), page.get_by_role("textbox", name="Message")
        self.listed, self.timeline = page.locator(".request"), page.get_by_role("region", name="Timeline")

    def close(self, expected=()):
        """Chromium complains of every failed call, so a test names the failures that it has caused."""
        self.page.title()  # events are delivered only during a call
        strays = [each.url for each in self.requests if not each.url.startswith(self.url)]
        complaints = [each for each in self.complaints if not any(part in each for part in expected)]
        self.page.unroute_all(behavior="ignoreErrors")  # from here on, calls that needed a route fail
        self.page.close()
        assert not strays and not complaints, strays + complaints

    def unlock(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def send(self, text):
        """Return the new turn, which may still be under way."""
        expect(self.page.locator("#served")).not_to_be_empty()
        before = self.turns.count()
        self.prompt.fill(text)
        self.prompt.press("Enter")
        return self.turns.nth(before)

    def ask(self, text):
        expect(turn := self.send(text)).to_have_attribute("aria-busy", "false")
        return turn

    def fact(self, name):
        return self.timeline.locator(f"dt:text-is('{name}') + dd")

    def request_id(self):
        return self.page.locator("#request-id").text_content()

    def posted(self):
        return [each.post_data_json for each in self.requests if each.method == "POST"]

    def overflows(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")

    def contrasts(self):
        return self.page.evaluate(_CONTRASTS)
