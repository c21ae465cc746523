"""Fixtures and helpers that drive the page in Chromium."""

import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from .serving import TIMEOUT_SECONDS, open_session, start_server_thread

_CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]

expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


class RestartableServer:
    def __init__(self, detector, directory):
        self._detector, self._directory, self._stack, self.port = detector, directory, ExitStack(), 0

    def start_server(self):
        self.session = self._stack.enter_context(open_session(self._detector, self._directory))
        self.port = self._stack.enter_context(start_server_thread(self.session, self.port))
        self.address = f"http://127.0.0.1:{self.port}/"

    def stop_server(self):
        self._stack.close()

    def list_examples(self, name):
        """The (kind, box) pairs that the class file has of a class, once it reflects the store."""
        self.session.search.update_classes()
        record = self.session.service.records.get(name)
        return (
            sorted((each.kind, [round(value) for value in each.box]) for each in record.stored_examples)
            if record
            else []
        )


@pytest.fixture(scope="module")
def browser():
    if not (chromium := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_ARGUMENTS)


@pytest.fixture
def server(detector, image_directory):
    server = RestartableServer(detector, image_directory)
    server.start_server()
    yield server
    server.stop_server()


@pytest.fixture
def open_page(browser, server):
    """Opens a tab. The test fails on a script error, a policy violation, or a request to another host."""
    errors, contexts = [], []

    def open_image(image="0.png", **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or errors.append(request.url))
        page.goto(f"{server.address}#{image}")
        wait_for_image(page, image)
        return page

    yield open_image
    for context in contexts:
        context.close()
    assert errors == []


def wait_for_image(page, name):
    expect(page.locator("#image-name")).to_have_text(name)
    expect(page.locator("#finish")).to_be_enabled()


def wait_until_saved(page):
    expect(page.locator("#save-status")).to_have_text("Saved to")


def wait_for_proposals(page, count):
    expect(page.locator("#image-status")).not_to_have_attribute("data-status", "pending")
    expect(page.locator("#proposals li")).to_have_count(count)


def to_screen(page, x, y):
    """The window coordinates of an image point."""
    script = """([x, y]) => {
        const [stage] = Konva.stages, { left, top } = stage.container().getBoundingClientRect();
        const point = stage.getAbsoluteTransform().point({ x, y });
        return [left + point.x, top + point.y];
    }"""
    return page.evaluate(script, [float(x), float(y)])


def get_center(box):
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def click_point(page, x, y):
    page.mouse.click(*to_screen(page, x, y))


def drag_mouse(page, box):
    """From the image point `box[:2]` to `box[2:]`."""
    page.mouse.move(*to_screen(page, *box[:2]))
    page.mouse.down()
    page.mouse.move(*to_screen(page, *box[2:]), steps=3)
    page.mouse.up()


def draw_class(page, name, boxes):
    for box in boxes:
        drag_mouse(page, box)
    page.keyboard.type(name)
    page.keyboard.press("Enter")
    wait_until_saved(page)
