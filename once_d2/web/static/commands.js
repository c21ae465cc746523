// The user's edits. Each is shown at once, and queued for the server as one undoable step.

import { createId, enqueueRequest, submitEdit } from "./client.js";
import { $, formatCount, showNotice } from "./dom.js";
import { openImage, showNextUnreviewedImage } from "./images.js";
import { getView, isProposal, state, updateState } from "./state.js";
import { clamp, revealPoint } from "./viewport.js";

const MIN_BOX_PIXELS = 2;
const MIN_THRESHOLD = 0.01;

export const focusStage = () => $("stage").focus({ preventScroll: true });
const normalizeName = (name) => name.normalize("NFC").trim();

/** The operation that applies `changes` to an annotation, or that stores a proposal with them. */
export function makeOperation(item, changes) {
  if (isProposal(item)) return { ...item, type: "add_box", status: "drawn", ...changes };
  return { type: "update_box", id: item.id, ...changes };
}

function clipBox(box) {
  const { width, height } = state.imageSize;
  const [x0, y0, x1, y1] = box.map((value, index) => Math.round(100 * clamp(value, 0, index % 2 ? height : width)) / 100);
  return Math.min(x1 - x0, y1 - y0) >= MIN_BOX_PIXELS ? [x0, y0, x1, y1] : null;
}

export function focusClassName() {
  $("class-name").focus({ preventScroll: true });
  $("class-name").select();
}

export function selectItem(item) {
  const activeClassName = item?.class_name ?? state.activeClassName;
  updateState({ selectedId: item?.id ?? null, activeClassName, keypointIndex: null, isEditingKeypointNames: false });
}

export function selectAdjacentItem(step) {
  const { proposals, annotations, selected } = getView();
  const items = [...proposals, ...annotations];
  const item = items.at((selected ? items.indexOf(selected) + step : Math.min(step, 0)) % items.length);
  selectItem(item);
  if (item) revealPoint({ x: (item.box[0] + item.box[2]) / 2, y: (item.box[1] + item.box[3]) / 2 });
}

/** A draft is a stored box without a class. The name field takes the focus, so that typing never runs shortcuts. */
export function addDraft(unclippedBox, isTouch = false) {
  const [id, box] = [createId(), clipBox(unclippedBox)];
  if (!box) return;
  submitEdit("Draw a box", [{ type: "add_box", id, image: state.imageName, box, class_name: null, status: "drawn" }]);
  selectItem({ id });
  if (!isTouch || !getView().activeClass) focusClassName(); // An on-screen keyboard would cover the image.
}

/** The boxes that the name field applies to: the selected one if it has a class, else all drafts. */
export function getLabelTargets() {
  const { drafts, selected } = getView();
  return selected?.class_name ? [selected] : drafts;
}

/** Returns whether `text` is a usable class name. */
export function applyLabel(text) {
  const [name, targets] = [normalizeName(text), getLabelTargets()];
  if (!name) {
    showNotice("Type a class name first.");
    focusClassName();
    return false;
  }
  const changed = targets.filter((item) => item.class_name !== name || isProposal(item) || item.status === "rejected");
  const operations = changed.map((item) => {
    const keepsKeypoints = !isProposal(item) || item.class_name === name;
    return makeOperation(item, { class_name: name, ...(!keepsKeypoints && { keypoints: null }) });
  });
  if (operations.length) submitEdit(`Label ${formatCount(operations.length, "box", "boxes")} as ${name}`, operations);
  if (getView().getClass(name)) updateState({ activeClassName: name });
  focusStage();
  return true;
}

/** Editing a proposal accepts it. Keypoints move with a box whose size is unchanged. */
export function changeBox(item, unclippedBox) {
  const box = clipBox(unclippedBox);
  if (!box) return;
  const [dx, dy, dx1, dy1] = box.map((value, index) => value - item.box[index]);
  const isMove = Math.abs(dx - dx1) + Math.abs(dy - dy1) < 0.1;
  const keypoints = item.keypoints?.map(([x, y, visibility]) => (isMove && visibility ? [x + dx, y + dy, visibility] : [x, y, visibility]));
  const status = item.status === "rejected" ? "rejected" : "drawn";
  submitEdit(isMove ? "Move a box" : "Resize a box", [makeOperation(item, { box, keypoints, status })]);
}

/** Accept or reject `item`. The next proposal is then selected, so that one key repeats the decision. */
export function decideItem(item, status) {
  if (!item?.class_name || item.status === status || (item.status === "drawn" && status === "accepted")) return;
  const index = getView().proposals.indexOf(item);
  submitEdit(`${status === "accepted" ? "Accept" : "Reject"} ${item.class_name}`, [makeOperation(item, { status })]);
  const { proposals } = getView();
  if (index >= 0 && item.id === state.selectedId) selectItem(proposals[index] ?? proposals.at(-1));
}

export function deleteItem(item) {
  if (!item) return;
  if (isProposal(item)) decideItem(item, "rejected");
  else submitEdit("Delete a box", [{ type: "delete_box", id: item.id }]);
}

/** Give every visible proposal `status`, mark the image as reviewed, and open the next one. */
export function finishImage(status) {
  const { image, annotations, drafts, proposals, isReviewed } = getView();
  if (!image || !state.imageSize) return;
  if (drafts.length) {
    showNotice(`Name or delete the ${formatCount(drafts.length, "box", "boxes")} without a class first.`);
    return focusClassName();
  }
  const { has_classes: hasClasses, is_learning: isLearning, is_paused: isPaused } = state.server.search;
  const isAwaitingResult = image.status === "pending" && (hasClasses || isLearning) && !isPaused && !annotations.length;
  if (!isReviewed && isAwaitingResult && status === "accepted") return showNotice("This image has not been searched yet.");
  if (!isReviewed) {
    const operations = proposals.map((item) => makeOperation(item, { status }));
    submitEdit(`Review ${state.imageName}`, [...operations, { type: "set_reviewed", image: state.imageName, is_reviewed: true }]);
  }
  showNextUnreviewedImage();
}

export function reopenImage() {
  if (getView().isReviewed) submitEdit(`Reopen ${state.imageName}`, [{ type: "set_reviewed", image: state.imageName, is_reviewed: false }]);
}

export async function replayEdit(direction) {
  updateState({ keypointIndex: null });
  const response = await enqueueRequest(`edits/${direction}`);
  if (!response) return;
  showNotice(response.description ? `${direction === "undo" ? "Undone" : "Redone"}: ${response.description}` : `Nothing to ${direction}.`);
  if (response.image) openImage(response.image);
}

/** A `value` of null selects the automatic threshold. */
export function setThreshold(className, value) {
  const threshold = value === null ? null : Math.round(1000 * clamp(value, MIN_THRESHOLD, 1)) / 1000;
  state.previewThreshold = null;
  submitEdit(`Set the threshold of ${className}`, [{ type: "update_class", class_name: className, threshold }], null);
}

export function renameClass(oldName, text) {
  const name = normalizeName(text);
  if (!name || name === oldName) return;
  if (getView().getClass(name)) return showNotice(`A class named ${name} exists.`);
  state.activeClassName = name;
  submitEdit(`Rename ${oldName} to ${name}`, [{ type: "update_class", class_name: oldName, new_name: name }], null);
}

export function removeClass(name) {
  submitEdit(`Remove ${name}`, [{ type: "remove_class", class_name: name }], null);
  showNotice(`Removed ${name} and its boxes. Undo restores them.`);
}

/** Show the keypoint names of the selected box's class, for confirmation before the points are placed. */
export function editKeypoints() {
  const item = getView().selected ?? getView().annotations.at(-1);
  if (!item) return showNotice("Draw or select a box first.");
  updateState({ selectedId: item.id });
  if (!applyLabel(item.class_name ?? $("class-name").value)) return;
  const view = getView();
  $("keypoint-names").value = view.getClass(view.selected.class_name).keypoint_names.join(", ");
  updateState({ isEditingKeypointNames: true });
  $("keypoint-names").focus({ preventScroll: true });
}

export function startKeypointPlacement(text) {
  const { selected, getClass } = getView();
  const names = text.split(",").map(normalizeName).filter(Boolean);
  if (!selected) return selectItem(null);
  if (!names.length || new Set(names).size < names.length) return showNotice("Type distinct landmark names, separated by commas.");
  if (text !== getClass(selected.class_name).keypoint_names.join(", ")) {
    submitEdit("Name the landmarks", [{ type: "update_class", class_name: selected.class_name, keypoint_names: names }]);
  }
  updateState({ isEditingKeypointNames: false, keypointIndex: 0 });
  focusStage();
}

export function moveKeypoint(item, index, { x, y }, visibility = item.keypoints[index][2]) {
  const names = getView().getClass(item.class_name).keypoint_names;
  const keypoints = names.map((_, each) => item.keypoints?.[each] ?? [0, 0, 0]).with(index, [x, y, visibility]);
  submitEdit(`Place ${names[index]}`, [makeOperation(item, { keypoints })]);
}

/** `visibility` is 0 for a point that is not labeled, 1 for an occluded one and 2 for a visible one. */
export function placeKeypoint(point, visibility) {
  const [{ selected, getClass }, index] = [getView(), state.keypointIndex];
  const count = getClass(selected?.class_name)?.keypoint_names.length ?? 0;
  if (index === null) return;
  if (index < count) moveKeypoint(selected, index, point, visibility);
  updateState(index + 1 < count ? { keypointIndex: index + 1 } : { keypointIndex: null, cursor: null });
}
