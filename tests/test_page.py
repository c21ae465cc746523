"""The labeling page, in Chromium."""

import json
import threading
import zipfile

import pytest
from PIL import Image
from playwright.sync_api import expect

from once_d2 import Detector
from once_d2.web import model_access

from .browser import (
    click_point,
    drag_mouse,
    draw_class,
    get_center,
    to_screen,
    wait_for_image,
    wait_for_proposals,
    wait_until_saved,
)
from .labeling_fixtures import BOXES, add_boxes, list_annotations, make_detection
from .scenes import KEYPOINT_NAMES, make_keypoint_sample
from .serving import TIMEOUT_SECONDS, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fake_search")]

BALLS, CONES = BOXES[0]["ball"], BOXES[0]["cone"]
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
REAL_DETECT_OBJECTS = model_access.detect_objects


def list_boxes(server, image="0.png"):
    return [(row["class_name"], [round(v) for v in row["box"]]) for row in list_annotations(server.session, image)]


def approximate(*boxes):
    return [pytest.approx(box, abs=1.5) for box in boxes]


@pytest.fixture
def enrollment_gate(monkeypatch):
    """Enrollment blocks until the event is set."""
    gate, enroll = threading.Event(), Detector.enroll

    def enroll_after_gate(*arguments, **options):
        assert gate.wait(TIMEOUT_SECONDS)
        enroll(*arguments, **options)

    monkeypatch.setattr(Detector, "enroll", enroll_after_gate)
    yield gate
    gate.set()


def test_labeled_boxes_after_restart_are_editable_and_undoable(server, open_page):
    page, name = open_page(), "<b>猫"
    draw_class(page, name, [CONES[0], BALLS[0]])
    server.stop_server()
    server.start_server()
    page = open_page()
    expect(page.locator("#annotations .name")).to_have_text([name, name])
    click_point(page, *get_center(CONES[0]))
    page.keyboard.press("Delete")
    wait_until_saved(page)
    assert [box for _, box in server.list_examples(name)] == approximate(BALLS[0])

    server.stop_server()
    server.start_server()
    page.keyboard.press("z")
    expect(page.locator("#annotations li")).to_have_count(2)
    assert len(server.list_examples(name)) == 2
    page.keyboard.press("Control+Shift+z")
    expect(page.locator("#annotations li")).to_have_count(1)


def test_download_has_drawn_box_instead_of_overlapping_detection(server, open_page, fake_search):
    fake_search.extra_detections["0.png"] = [make_detection([0, 0, 320, 240], {"animal": 0.95})]
    page = open_page()
    draw_class(page, "animal", BALLS[:1])
    page.keyboard.press("x")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download dataset").click()
    archive = zipfile.ZipFile(download.value.path())
    files = [json.loads(archive.read(f"{split}/labels.json")) for split in ("train", "val")]
    x0, y0, x1, y1 = BALLS[0]
    assert [each["bbox"] for file in files for each in file["annotations"]] == approximate([x0, y0, x1 - x0, y1 - y0])


def test_name_typed_after_drawing_creates_second_class(server, open_page):
    page = open_page()
    draw_class(page, "ball", BALLS[:1])
    draw_class(page, "hard zebra", CONES)  # Each of these letters but one is also a shortcut.
    assert [name for name, _ in list_boxes(server)] == ["ball", "hard zebra", "hard zebra"]
    expect(page.locator("#classes .name")).to_have_text(["ball", "hard zebra"])


def test_box_drawn_while_learning_is_kept(server, open_page, enrollment_gate):
    page = open_page()
    draw_class(page, "ball", BALLS)
    expect(page.locator("#search-status")).to_contain_text("Learning")
    draw_class(page, "", CONES[:1])
    enrollment_gate.set()
    assert len(server.list_examples("ball")) == 3
    expect(page.locator("#classes li")).to_contain_text("3 boxes")


def test_double_click_on_remove_removes_one_class(server, open_page):
    for name in ("ball", "cone"):
        add_boxes(server.session, name)
    page = open_page()
    page.get_by_label("Remove ball").dblclick(delay=100)
    wait_until_saved(page)
    expect(page.locator("#classes .name")).to_have_text(["cone"])
    assert {name for name, _ in list_boxes(server)} == {"cone"}


def test_upload_and_undo_while_learning_are_applied(server, open_page, enrollment_gate, tmp_path):
    Image.new("RGB", (64, 48), "teal").save(tmp_path / "new.png")
    (tmp_path / "bad.jpg").write_bytes(b"corrupt")
    page = open_page()
    draw_class(page, "ball", BALLS[:1])
    expect(page.locator("#search-status")).to_contain_text("Learning")
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#annotations .name")).to_have_text(["No class yet"])
    page.locator("#files").set_input_files([tmp_path / "bad.jpg", tmp_path / "new.png"])
    wait_for_image(page, "uploads/new.png")
    expect(page.get_by_role("alert")).to_contain_text("bad.jpg")
    enrollment_gate.set()


def test_detection_accepted_twice_is_stored_once_and_marked(server, open_page):
    add_boxes(server.session, "ball")
    first, second = open_page("1.png"), open_page("1.png")
    for page in (first, second):
        wait_for_proposals(page, 2)
    second.route("**/api/state*", lambda route: None)  # This tab does not learn of the other's edit.
    second.wait_for_event("request", lambda request: "/api/state" in request.url)
    for page in (first, second):
        page.get_by_role("button", name="Accept", exact=True).first.dblclick(delay=50)
        wait_until_saved(page)
    assert [row["status"] for row in list_annotations(server.session, "1.png")] == ["accepted"]
    expect(first.locator("#annotations li")).to_have_text(["ballaccepted✕"])


def test_server_restart_resumes_search_and_saves_offline_edit(server, open_page, fake_search):
    add_boxes(server.session, "ball")
    page = open_page()
    expect(page.locator("#search-status")).to_have_text("Searched 3 images")
    server.stop_server()
    expect(page.locator("#search-status")).to_contain_text("not responding")
    drag_mouse(page, CONES[0])
    expect(page.locator("#save-status")).to_contain_text("1 edit not yet saved")
    Image.new("RGB", (64, 48)).save(server.session.images.directory / "added.png")
    fake_search.searched_names.clear()
    server.start_server()
    expect(page.locator("#search-status")).to_have_text("Searched 4 images")
    expect(page.locator("#images .badge")).to_have_text(["3 boxes", "2 detected", "2 detected", "No detections"])
    wait_until_saved(page)
    assert fake_search.searched_names == ["added.png"]
    assert len(list_boxes(server)) == 3


def test_tiled_search_of_large_photo_shows_progress_and_stays_usable(server, open_page, monkeypatch):
    monkeypatch.setattr(model_access, "detect_objects", REAL_DETECT_OBJECTS)
    directory = server.session.images.directory
    photo = Image.new("RGB", (4000, 3000), "gray")
    photo.paste(Image.open(directory / "0.png").crop(BALLS[0]).resize((40, 40)), (2000, 1500))
    photo.save(directory / "large.jpg")
    page = open_page("large.jpg")
    for _ in range(6):
        page.keyboard.press("+")
    draw_class(page, "ball", [[2000, 1500, 2040, 1540]])
    expect(page.locator("#search-status")).to_contain_text("tile")
    expect(page.locator("#proposals")).to_have_attribute("data-empty", "Searching…")
    drag_mouse(page, [1900, 1400, 1940, 1440])
    wait_until_saved(page)
    assert not server.session.search.is_up_to_date("large.jpg")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#search-status")).to_contain_text("stopped")
    wait_until(lambda: server.session.search.activity is None)
    assert not server.session.search.is_up_to_date("large.jpg")


def test_control_wheel_zooms_about_pointer(open_page):
    page, center = open_page(), get_center(BALLS[0])
    before, width = to_screen(page, *center), to_screen(page, 320, 0)[0] - to_screen(page, 0, 0)[0]
    page.mouse.move(*before)
    page.keyboard.down("Control")
    for _ in range(5):
        page.mouse.wheel(0, -120)
    wait_until(lambda: to_screen(page, 320, 0)[0] - to_screen(page, 0, 0)[0] > 3 * width)
    assert to_screen(page, *center) == pytest.approx(before, abs=4)


def test_escape_and_reload_keep_drafts_and_threshold(server, open_page):
    add_boxes(server.session, "ball", 1)
    page = open_page()
    page.get_by_label("Threshold", exact=True).fill("0.85")
    drag_mouse(page, CONES[0])
    expect(page.get_by_label("Class name")).to_be_focused()
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")
    wait_until_saved(page)
    page.reload()
    expect(page.locator("#annotations .name")).to_have_text(["No class yet"])
    expect(page.locator("#threshold-value")).to_have_text("0.85")
    wait_for_proposals(page, 1)
    page.get_by_role("button", name="Auto").click()
    wait_for_proposals(page, 2)


def test_enter_in_landmark_names_starts_placing_points(server, open_page):
    image, box, points = make_keypoint_sample(0)
    Image.fromarray(image).save(server.session.images.directory / "robot.png")
    page = open_page("robot.png")
    drag_mouse(page, box)
    page.keyboard.type("robot")
    page.get_by_role("button", name="Landmarks").click()
    page.keyboard.type(", ".join(KEYPOINT_NAMES))
    page.keyboard.press("Enter")
    expect(page.locator("#hint")).to_contain_text("Click on head")
    for x, y, _ in points[:3]:
        click_point(page, x, y)
    page.keyboard.press("s")
    drag_mouse(page, [*points[0, :2], *(points[0, :2] + 8)])
    wait_until_saved(page)
    (annotation,) = list_annotations(server.session, "robot.png")
    assert annotation["keypoints"] == approximate(points[0] + [8, 8, 0], *points[1:3], [0, 0, 0])
    server.session.search.update_classes()
    assert server.session.service.records["robot"].point_names == tuple(KEYPOINT_NAMES)


def test_mouse_moves_resizes_and_relabels_detection(server, open_page):
    add_boxes(server.session, "ball", 1)
    page = open_page()
    wait_for_proposals(page, 2)
    (x0, y0, x1, y1), (x, y) = (value + 1 for value in BALLS[0]), get_center(BALLS[0])
    click_point(page, x, y)
    drag_mouse(page, [x, y, x - 6, y - 4])
    drag_mouse(page, [x1 - 6, y1 - 4, x1 - 16, y1 - 14])
    page.keyboard.press("c")
    draw_class(page, "orb", [])
    assert list_boxes(server) == [("orb", *approximate([x0 - 6, y0 - 4, x1 - 16, y1 - 14]))]
    wait_for_proposals(page, 1)


def test_keyboard_draws_moves_resizes_and_renames(server, open_page):
    page = open_page()
    for key in ["b", "Space", *["Shift+ArrowRight", "Shift+ArrowDown"] * 12, "Space"]:
        page.keyboard.press(key)
    draw_class(page, "corner", [])
    for key in ["k", "Shift+ArrowLeft", "Alt+Shift+ArrowDown", "F2"]:
        page.keyboard.press(key)
    draw_class(page, "edge", [])
    assert list_boxes(server) == [("edge", [150, 120, 162, 142])]
    assert server.list_examples("edge") == [("positive", [150, 120, 162, 142])]
    assert server.list_examples("corner") == []


def test_finish_key_accepts_all_and_opens_most_uncertain_image(server, open_page, fake_search):
    threshold = server.session.service.default_threshold
    fake_search.extra_detections = {
        "0.png": [make_detection(CONES[0], {"ball": 0.6 * threshold})],
        "2.png": [make_detection(BOXES[2]["cone"][0], {"ball": 1.01 * threshold})],
    }
    add_boxes(server.session, "ball", boxes=BALLS[:1])
    page = open_page()
    expect(page.locator("#images")).to_contain_text("3 detected")
    wait_for_proposals(page, 1)
    page.keyboard.press("d")
    wait_for_image(page, "2.png")
    expect(page.locator("#review-count")).to_have_text("1 of 3 reviewed")
    assert [kind for kind, _ in server.list_examples("ball")] == ["negative", "positive", "positive"]
    wait_for_proposals(page, 3)
    for key in ["j", "a", "Shift+D"]:
        page.keyboard.press(key)
    wait_for_image(page, "1.png")
    wait_until_saved(page)
    assert [row["status"] for row in list_annotations(server.session, "2.png")] == ["accepted", "rejected", "rejected"]


def test_grid_decides_in_bulk_and_gallery_removes_negative(server, open_page):
    add_boxes(server.session, "ball")
    page = open_page()
    expect(page.locator("#search-status")).to_have_text("Searched 3 images")
    page.keyboard.press("g")
    cells = page.locator("#grid button")
    expect(cells).to_have_text(["0.90", "0.90", "0.80", "0.80"])
    cells.nth(0).click()
    cells.nth(2).click(modifiers=["Shift"])
    for key in ["a", "Space", "r"]:
        page.keyboard.press(key)
    wait_until_saved(page)
    assert [kind for kind, _ in server.list_examples("ball")] == ["negative"] + ["positive"] * 5
    page.get_by_label("Show").select_option("negatives")
    cells.click()
    expect(cells.locator("img")).to_have_js_property("naturalWidth", 192)
    page.locator("#grid-remove").click()
    wait_until_saved(page)
    assert [kind for kind, _ in server.list_examples("ball")] == ["positive"] * 5


def test_image_list_distinguishes_pending_failed_and_empty(server, open_page, fake_search):
    (server.session.images.directory / "1.png").write_bytes(b"corrupt")
    fake_search.gate.clear()
    add_boxes(server.session, "other", boxes=BALLS)
    page = open_page("2.png")
    page.get_by_label("Order of the images").select_option("name")
    expect(page.locator("#images .badge")).to_have_text(["Not searched"] * 3)
    fake_search.gate.set()
    expect(page.locator("#images .badge")).to_have_text(["2 boxes", "Failed", "No detections"])
    page.keyboard.press("p")
    expect(page.locator("#placeholder")).to_contain_text("damaged")


def test_class_from_class_file_is_shown_with_heatmap(server, open_page):
    page = open_page("1.png")
    page.request.post(f"{server.address}api/examples", data={"name": "ball", "image": "0.png", "boxes": BALLS})
    expect(page.locator("#classes li")).to_contain_text("2 examples")
    wait_for_proposals(page, 2)
    with page.expect_response("**/api/heatmap*") as heatmap:
        page.keyboard.press("h")
    assert heatmap.value.ok
    page.goto(f"{server.address}api.html")
    expect(page.get_by_role("heading", name="POST /api/edits", exact=True)).to_be_visible()


def test_phone_draws_pinches_and_reviews_by_touch(server, open_page):
    page = open_page(**PHONE)
    devtools = page.context.new_cdp_session(page)

    def send_touches(start_points, end_points):
        for kind, points in [("touchStart", start_points), ("touchMove", end_points), ("touchEnd", [])]:
            page.wait_for_timeout(100)  # Chromium ignores a tap that follows a fling.
            touches = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(points)]
            devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})

    assert page.evaluate("document.documentElement.scrollWidth") == 390
    expect(page.locator("#finish")).to_be_in_viewport(ratio=1)
    send_touches([to_screen(page, *BALLS[0][:2])], [to_screen(page, *BALLS[0][2:])])
    page.get_by_label("Class name").fill("ball")
    page.locator("#apply-label").tap()
    wait_for_proposals(page, 1)
    x, y = to_screen(page, 160, 120)
    send_touches([(x - 40, y), (x + 40, y)], [(x - 80, y), (x + 80, y)])
    expect(page.locator("#zoom")).to_have_text("229%")
    page.get_by_role("button", name="Accept 1 and next").tap()
    wait_for_image(page, "1.png")
    wait_until_saved(page)
    assert [box for _, box in list_boxes(server)] == approximate(*BALLS)
    page.get_by_role("button", name="Images", exact=True).tap()
    page.get_by_title("2.png").tap()
    wait_for_image(page, "2.png")
