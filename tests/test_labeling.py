"""The annotation store, the classes that are derived from it, proposals and the caches."""

import runpy
import sqlite3
from contextlib import closing, suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from once_d2 import Detector
from once_d2.errors import LabelError
from once_d2.web.labeling import examples, operations
from once_d2.web.labeling.feature_cache import FeatureCache
from once_d2.web.labeling.operations import AddBox, DeleteBox, RemoveClass, SetReviewed, UpdateBox, UpdateClass
from once_d2.web.labeling.proposals import ProposalRules, select_labels
from once_d2.web.labeling.store import FORMAT_VERSION, AnnotationStore
from once_d2.web.labeling.thresholds import fit_threshold

from .labeling_fixtures import BOXES, add_boxes, list_annotations, make_detection
from .runs import TOOLS, run_once
from .serving import open_session, wait_until

BOX, OTHER_BOX = [10, 10, 50, 50], [100, 100, 140, 140]
IDS, NAMES = st.sampled_from("ab"), st.sampled_from(["cat", "dog"])
OPERATIONS = st.one_of(
    st.builds(AddBox, id=IDS, image=st.just("a.png"), box=st.sampled_from([BOX, OTHER_BOX]), class_name=NAMES),
    st.builds(UpdateBox, id=IDS, box=st.sampled_from([BOX, OTHER_BOX]), class_name=st.none() | NAMES),
    st.builds(DeleteBox, id=IDS),
    st.builds(SetReviewed, image=st.just("a.png"), is_reviewed=st.booleans()),
    st.builds(UpdateClass, class_name=NAMES, new_name=NAMES, threshold=st.sampled_from([None, 0.5])),
    st.builds(RemoveClass, class_name=NAMES),
)


def derive_examples(session, name):
    """The sorted (kind, box) pairs of the class `name` once the classes reflect the store, or None without it."""
    session.search.update_classes()
    record = session.service.records.get(name)
    return record and sorted((each.kind, list(each.box)) for each in record.stored_examples)


def list_positives(boxes):
    return sorted(("positive", box) for box in boxes)


def enroll_in_class_file(session, name, image_index, **options):
    path = session.images.get_path(f"{image_index}.png")
    session.service.change_classes(lambda d: d.enroll(name, [(path, BOXES[image_index]["ball"])], **options))


@settings(max_examples=30)
@given(st.lists(OPERATIONS, max_size=12))
def test_undo_and_redo_restore_every_state(tmp_path_factory, sequence):
    def read_state():
        return [transaction.run_query(f"SELECT * FROM {t} ORDER BY id") for t in ("annotations", "classes", "images")]

    with AnnotationStore(tmp_path_factory.mktemp("store") / "store").begin_write() as transaction:
        states = [read_state()]
        for operation in sequence:
            transaction.changes.clear()
            with suppress(LabelError):
                operations.Editor(transaction, lambda _: (200, 200)).apply_operation(operation)
            if transaction.changes:
                transaction.record_edit("Edit", None)
                states.append(read_state())
        for is_redo, expected_states in [(False, states[-2::-1]), (True, states[1:])]:
            for expected in expected_states:
                transaction.replay_edit(is_redo=is_redo)
                assert read_state() == expected
            assert transaction.replay_edit(is_redo=is_redo) is None


def test_store_in_another_format_is_refused_and_unchanged(tmp_path):
    with AnnotationStore(tmp_path / "newer").begin_write():
        pass
    for name, statement in {
        "newer": f"PRAGMA user_version = {FORMAT_VERSION + 1}",
        "other": "CREATE TABLE t (x)",
    }.items():
        with closing(sqlite3.connect(tmp_path / name, autocommit=True)) as connection:
            connection.execute(statement)
    (tmp_path / "text").write_text("not a database" * 20)
    for name, cause in {
        "newer": "format version",
        "other": "not an annotation store",
        "text": "not a database",
    }.items():
        content = (tmp_path / name).read_bytes()
        with pytest.raises((LabelError, OSError), match=f"{name}.*{cause}"):
            AnnotationStore(tmp_path / name)
        assert (tmp_path / name).read_bytes() == content


def test_keypoints_follow_reordered_and_renamed_names(session):
    session.apply_edit([UpdateClass(class_name="ball", keypoint_names=["a", "b"])], "Name")
    add_boxes(session, "ball", boxes=[BOX], keypoints=[[20, 20, 2], [30, 30, 1]])
    session.apply_edit([UpdateClass(class_name="ball", keypoint_names=["first", "new", "b"])], "Name")
    assert list_annotations(session)[0]["keypoints"] == [[20, 20, 2], [0, 0, 0], [30, 30, 1]]
    with pytest.raises(LabelError, match="'b'"):
        session.apply_edit([UpdateClass(class_name="ball", keypoint_names=["first"])], "Name")


def test_edited_class_equals_class_enrolled_from_final_boxes(session, detector, image_directory):
    wrong_id, moved_id, _ = add_boxes(session, "ball", boxes=[BOXES[0]["cone"][0], BOX, BOXES[0]["ball"][1]])
    session.search.update_classes()
    session.apply_edit([DeleteBox(id=wrong_id), UpdateBox(id=moved_id, box=BOXES[0]["ball"][0])], "Correct")
    assert derive_examples(session, "ball") == list_positives(BOXES[0]["ball"])
    detector.enroll("expected", [(image_directory / "0.png", BOXES[0]["ball"])])
    instances = detector.detect(image_directory / "1.png")
    actual, expected = (instances.scores[instances.pred_classes == label].tolist() for label in (0, 1))
    assert expected
    assert actual == pytest.approx(expected, abs=0.01)  # The cache rounds features to fp16.


def test_class_file_class_survives_edits_rename_removal_and_undo(session):
    enroll_in_class_file(session, "ball", 1)
    original = session.service.records["ball"]
    add_boxes(session, "ball")
    assert derive_examples(session, "ball") == list_positives(BOXES[0]["ball"] + BOXES[1]["ball"])
    session.apply_edit([UpdateClass(class_name="ball", new_name="orb")], "Rename")
    assert len(derive_examples(session, "orb")) == 4
    session.apply_edit([RemoveClass(class_name="orb")], "Remove")
    session.search.update_classes()
    assert session.service.records == {}
    for _ in range(3):
        session.replay_edit(is_redo=False)
    session.search.update_classes()
    assert session.service.records == {"ball": original}


def test_examples_added_by_another_program_are_kept_and_boxes_stay_removable(session):
    ids = add_boxes(session, "ball")
    session.search.update_classes()
    enroll_in_class_file(session, "ball", 1)
    assert derive_examples(session, "ball") == list_positives(BOXES[0]["ball"] + BOXES[1]["ball"])
    session.apply_edit([DeleteBox(id=each) for each in ids], "Delete")
    assert derive_examples(session, "ball") == list_positives(BOXES[1]["ball"])


def test_class_removed_by_another_program_is_derived_from_annotations_only(session):
    enroll_in_class_file(session, "ball", 1)
    add_boxes(session, "ball")
    session.search.update_classes()
    assert run_once("classes", "--classes", session.service.class_file, "--remove", "ball") == 0
    assert derive_examples(session, "ball") == list_positives(BOXES[0]["ball"])


def test_annotations_with_another_class_file_give_same_class(detector, image_directory, tmp_path):
    with open_session(detector, image_directory) as session:
        add_boxes(session, "ball")
        expected = derive_examples(session, "ball")
    with open_session(detector, image_directory, tmp_path / "other.safetensors") as session:
        assert derive_examples(session, "ball") == expected
        assert session.search.feature_cache.miss_count == 0


def test_class_without_stored_examples_is_derived_again_after_deletion(image_directory):
    with open_session(Detector.load("once_r18_base60"), image_directory) as session:
        enroll_in_class_file(session, "ball", 1)
        ids = add_boxes(session, "ball")
        session.search.update_classes()
        assert session.service.records["ball"].examples == 4
        session.apply_edit([DeleteBox(id=ids[0])], "Delete")
        session.search.update_classes()
        assert session.service.records["ball"].examples == 3
        enroll_in_class_file(session, "ball", 2)
        session.search.update_classes()
        assert session.service.records["ball"].examples == 5


def test_unreadable_example_image_fails_its_class_only(session, image_directory):
    add_boxes(session, "ball", 0)
    add_boxes(session, "cone", 1)
    (image_directory / "0.png").write_bytes(b"corrupt")
    assert derive_examples(session, "cone") == list_positives(BOXES[1]["cone"])
    ball, cone = session.get_state(None)["classes"]
    assert "0.png" in ball["error"]
    assert cone["error"] is None


def test_example_selection_spreads_over_images_and_skips_overlapping_negatives(session, monkeypatch):
    monkeypatch.setattr(examples, "MAX_EXAMPLES", 3)
    for index in range(3):
        add_boxes(session, "ball", index)
    x0, y0, x1, y1 = BOXES[0]["ball"][0]
    add_boxes(session, "ball", boxes=[[x0, y0, x1, (y0 + y1) / 2], BOXES[0]["cone"][0]], status="rejected")
    with session.store.begin_read() as transaction:
        selected = examples.select_examples(transaction, transaction.find_class("ball"), session.search.signatures)
    assert sorted(each.image for each in selected if each.kind == "positive") == ["0.png", "1.png", "2.png"]
    assert [list(each.box) for each in selected if each.kind == "negative"] == BOXES[0]["cone"][:1]


@pytest.mark.parametrize(
    ("is_multi_label", "annotation", "expected"),
    [
        (False, None, ["dog"]),  # The best label that reaches its threshold.
        (True, None, ["cat", "dog"]),
        (False, {"class_name": "cat"}, []),
        (True, {"class_name": "cat"}, ["dog"]),
        (False, {"class_name": "dog", "box": OTHER_BOX}, ["dog"]),
        (False, {"class_name": "dog", "box": OTHER_BOX, "proposal_box": BOX}, []),
        (False, {"class_name": "dog", "box": [12, 12, 20, 20]}, ["cat"]),
        (False, {"class_name": "cat", "box": [12, 12, 20, 20]}, []),
    ],
)
def test_select_labels_omits_annotated_objects(is_multi_label, annotation, expected):
    rules = ProposalRules({"cat": 0.9, "dog": 0.3}, {}, is_multi_label)
    annotations = [{"box": BOX, "proposal_box": None, "status": "drawn"} | annotation] if annotation else []
    pairs = select_labels([make_detection(BOX, {"cat": 0.8, "dog": 0.5, "removed": 0.4})], annotations, rules)
    assert [name for _, name in pairs] == expected


@given(st.lists(st.tuples(st.floats(0, 1), st.booleans())), st.floats(0.05, 0.95))
def test_fit_threshold_never_has_more_errors_than_default(decisions, default):
    fitted, default = (
        [(s >= t) != label for s, label in decisions] for t in (fit_threshold(decisions, default), default)
    )
    assert sum(fitted) <= sum(default)


def test_automatic_threshold_falls_after_user_draws_weak_detections(session, fake_search):
    default = session.service.default_threshold
    boxes = [box for name in ("cone", "crate") for box in BOXES[1][name]]
    fake_search.extra_detections["1.png"] = [make_detection(box, {"ball": 0.7 * default}) for box in boxes]
    add_boxes(session, "ball")
    session.search.update_classes()
    session.search.search_image("1.png")
    add_boxes(session, "ball", 1, boxes + BOXES[1]["ball"])
    assert session.get_state(None)["classes"][0]["automatic_threshold"] == default
    session.apply_edit([SetReviewed(image="1.png")], "Review")
    assert 0.6 * default < session.get_state(None)["classes"][0]["automatic_threshold"] <= 0.7 * default


def test_search_takes_current_image_first_and_skips_reviewed(session, fake_search):
    add_boxes(session, "ball")
    session.apply_edit([SetReviewed(image="0.png")], "Review")
    session.search.set_current_image("2.png")
    session.search.start_threads()
    wait_until(lambda: session.get_state(None)["search"]["searched_count"] == 2)
    assert fake_search.searched_names == ["2.png", "1.png"]


def test_correction_rescores_searched_image_without_backbone(session):
    add_boxes(session, "ball")
    session.search.update_classes()
    before = session.search.search_image("1.png")
    miss_count = session.search.feature_cache.miss_count
    add_boxes(session, "ball", 1, BOXES[1]["cone"], status="rejected")
    session.search.update_classes()
    assert session.search.search_image("1.png").detections != before.detections
    assert miss_count > 0
    assert session.search.feature_cache.miss_count == miss_count


def test_feature_cache_stays_within_bound_and_survives_damage(tmp_path):
    class Backbone(torch.nn.Module):
        def forward(self, images):
            return {"b": images / 3, "a": images}

    def get_features(value, is_background=False):
        with cache.activate(lambda _: None, is_background=is_background):
            return backbone(torch.full((1, 3, 10, 10), float(value)))

    backbone = Backbone()
    cache = FeatureCache(backbone, "digest", tmp_path, max_bytes=3000)  # Two entries.
    for value in range(5):
        expected = get_features(value)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 3000
    paths = set(tmp_path.iterdir())
    get_features(9, is_background=True)
    assert set(tmp_path.iterdir()) == paths
    assert list(get_features(4)) == ["b", "a"]
    assert cache.miss_count == 6
    for path in paths:
        path.write_bytes(path.read_bytes()[:-1])
    assert get_features(4)["b"].equal(expected["b"])


def test_simulated_user_counts_one_action_for_each_correction():
    correct_proposals = runpy.run_path(str(TOOLS / "benchmark_labeling.py"))["correct_proposals"]
    targets = [{"box": [100 * index, 0, 100 * index + 50, 50], "class_name": "cat"} for index in range(5)]
    wrong = [{"class_name": "dog"}, {"box": [300, 0, 315, 50]}, {"box": [400, 100, 450, 150]}]
    proposals = [target | {"image": "a.png"} | change for target, change in zip(targets, [{}, {}, *wrong], strict=True)]
    assert correct_proposals("a.png", proposals, targets)[1] == dict.fromkeys(
        ["relabel", "move", "reject", "draw", "finish"], 1
    )
    assert correct_proposals("a.png", [], targets)[1].total() == 6
