// The named commands that buttons and keys run, and the keyboard's bindings.

import * as edits from "./commands.js";
import { $, createElement } from "./dom.js";
import { openExport } from "./export.js";
import { openGrid } from "./grid.js";
import { showAdjacentImage } from "./images.js";
import { clampToImage } from "./pointer.js";
import { makeBox, showGuides } from "./shapes.js";
import { addStateListener, getView, state, updateState } from "./state.js";
import { clamp, fitImage, getStageCenter, panBy, revealPoint, stage, toImagePoint, zoomBy } from "./viewport.js";

const ZOOM_STEP = 1.4;
const THRESHOLD_STEP = 0.02;
const CURSOR_STEP = 12; // In CSS pixels, as is PAN_STEP.
const PAN_STEP = 60;
const ARROWS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };

function stepThreshold(step) {
  const { activeClass } = getView();
  if (activeClass) edits.setThreshold(activeClass.name, activeClass.threshold + step);
}

export const commands = {
  finishImage: () => edits.finishImage("accepted"),
  finishWithoutProposals: () => edits.finishImage("rejected"),
  reopenImage: edits.reopenImage,
  showNextImage: () => showAdjacentImage(1),
  showPreviousImage: () => showAdjacentImage(-1),
  selectNextBox: () => edits.selectAdjacentItem(1),
  selectPreviousBox: () => edits.selectAdjacentItem(-1),
  acceptBox: () => edits.decideItem(getView().selected, "accepted"),
  rejectBox: () => edits.decideItem(getView().selected, "rejected"),
  deleteBox: () => edits.deleteItem(getView().selected),
  focusClassName: edits.focusClassName,
  startCursor: () => state.imageSize && updateState({ cursor: clampToImage(toImagePoint(getStageCenter())) }),
  editKeypoints: edits.editKeypoints,
  skipKeypoint: () => edits.placeKeypoint({ x: 0, y: 0 }, 0),
  undo: () => edits.replayEdit("undo"),
  redo: () => edits.replayEdit("redo"),
  lowerThreshold: () => stepThreshold(-THRESHOLD_STEP),
  raiseThreshold: () => stepThreshold(THRESHOLD_STEP),
  toggleAutomaticThreshold() {
    const { activeClass } = getView();
    if (activeClass) edits.setThreshold(activeClass.name, activeClass.isThresholdAutomatic ? activeClass.threshold : null);
  },
  zoomIn: () => zoomBy(ZOOM_STEP),
  zoomOut: () => zoomBy(1 / ZOOM_STEP),
  fitImage,
  togglePanTool: () => updateState({ isPanToolActive: !state.isPanToolActive }),
  toggleHeatmap: () => updateState({ isHeatmapVisible: !state.isHeatmapVisible }),
  openProposalGrid: () => openGrid("proposals"),
  openExampleGrid: () => openGrid("positives"),
  openExport,
  openHelp: () => $("help-dialog").showModal(),
  addImages: () => $("files").click(),
  renameClass() {
    if (!getView().activeClass) return;
    $("new-name").value = getView().activeClass.name;
    $("rename-dialog").showModal();
    $("new-name").select();
  },
  cancel() {
    const isInMode = state.cursor || state.keypointIndex !== null || state.isEditingKeypointNames;
    updateState({ cursor: null, keypointIndex: null, isEditingKeypointNames: false, selectedId: isInMode ? state.selectedId : null });
  },
};

// Each row has a description, and the command of each key. Null marks a key that `handleKey` interprets itself.
const SHORTCUTS = [
  ["Accept all detections, and go to the next image", { D: "finishImage" }],
  ["Reject the remaining detections instead", { "Shift+D": "finishWithoutProposals" }],
  ["Next, previous image; reopen a reviewed one", { N: "showNextImage", P: "showPreviousImage", O: "reopenImage" }],
  ["Select the next, previous box", { J: "selectNextBox", K: "selectPreviousBox" }],
  ["Accept, reject, delete it", { A: "acceptBox", R: "rejectBox", Delete: "deleteBox", Backspace: "deleteBox" }],
  ["Move it (Shift: by 10 pixels), or pan", { Arrows: null }],
  ["Resize it", { "Alt+Arrows": null }],
  ["Type its class; give it the nth class", { C: "focusClassName", "1…9": null }],
  ["Draw with the arrows; mark a corner or a landmark", { B: "startCursor", Space: null }],
  ["Place landmarks; skip one", { L: "editKeypoints", S: "skipKeypoint" }],
  ["Undo, redo (also with Ctrl)", { Z: "undo", Y: "redo", "Shift+Z": "redo" }],
  ["Lower, raise the class's threshold; automatic", { "[": "lowerThreshold", "]": "raiseThreshold", T: "toggleAutomaticThreshold" }],
  ["Zoom in, out, to fit; pan by dragging", { "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", 0: "fitImage", M: "togglePanTool" }],
  ["The class's detections, examples, heatmap, name", { G: "openProposalGrid", E: "openExampleGrid", H: "toggleHeatmap", F2: "renameClass" }],
  ["Add images; export; this list", { U: "addImages", X: "openExport", "?": "openHelp" }],
  ["Leave a field or a mode; deselect", { Escape: "cancel" }],
];
const COMMAND_NAMES = new Map(SHORTCUTS.flatMap(([, keys]) => Object.entries(keys).map(([key, name]) => [key.toLowerCase(), name])));
const UNREPEATED = new Set(["finishImage", "finishWithoutProposals"]); // A held key must not review unseen images.

function handleArrow([dx, dy], { shiftKey, altKey }) {
  const [{ selected }, { cursor, imageSize }] = [getView(), state];
  if (cursor) {
    const step = shiftKey ? 1 : CURSOR_STEP / stage.scaleX();
    updateState({ cursor: { ...cursor, ...clampToImage({ x: cursor.x + dx * step, y: cursor.y + dy * step }) } });
    revealPoint(state.cursor);
  } else if (selected && imageSize) {
    const [[x0, y0, x1, y1], step] = [selected.box, shiftKey ? 10 : 1];
    const x = clamp(dx * step, altKey ? -Infinity : -x0, imageSize.width - x1);
    const y = clamp(dy * step, altKey ? -Infinity : -y0, imageSize.height - y1);
    edits.changeBox(selected, altKey ? [x0, y0, x1 + x, y1 + y] : [x0 + x, y0 + y, x1 + x, y1 + y]);
  } else {
    panBy(-dx * PAN_STEP, -dy * PAN_STEP);
  }
}

function markCursor({ shiftKey }) {
  const { x, y, corner } = state.cursor;
  if (state.keypointIndex !== null) return edits.placeKeypoint({ x, y }, shiftKey ? 1 : 2);
  updateState({ cursor: corner ? null : { x, y, corner: { x, y } } });
  if (corner) edits.addDraft(makeBox(corner, { x, y }));
}

/** Returns the action for a key event, if it has one. */
function findAction(event) {
  const { target, shiftKey } = event;
  const key = event.key.toLowerCase();
  const command = commands[COMMAND_NAMES.get(shiftKey && COMMAND_NAMES.has(`shift+${key}`) ? `shift+${key}` : key)];
  const isTyping = target.matches("select, input:not([type=range], [type=checkbox])");
  if ((event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph")) {
    // The name field has the focus after each new box. It keeps its own undo only while the user has changed its text.
    const isUntouched = target === $("class-name") && target.value === (getView().activeClass?.name ?? "");
    return (key === "z" || key === "y") && (!isTyping || isUntouched) && command;
  }
  if (isTyping) return key === "escape" && (target === $("class-name") ? edits.focusStage : () => (commands.cancel(), edits.focusStage()));
  if (key in ARROWS) return !target.matches("input") && (() => handleArrow(ARROWS[key], event));
  if (key === " ") return state.cursor && (() => markCursor(event));
  if (key === "enter") return !target.matches("button, a") && getView().drafts.length && (() => $("apply-label").click());
  const numberedClass = /^[1-9]$/.test(key) && getView().classes[key - 1];
  if (numberedClass) return () => edits.applyLabel(numberedClass.name);
  return !(event.repeat && UNREPEATED.has(COMMAND_NAMES.get(key))) && command;
}

addEventListener("keydown", function handleKey(event) {
  if (!state.server || !event.key || event.isComposing || event.defaultPrevented || document.querySelector("dialog[open]")) return;
  const action = findAction(event);
  if (!action) return;
  event.preventDefault();
  action();
});

let hadCursor = false;
addStateListener(() => {
  if (state.cursor || hadCursor) showGuides(state.cursor, state.cursor?.corner);
  hadCursor = Boolean(state.cursor);
});

for (const [description, keys] of SHORTCUTS) {
  const labels = Object.keys(keys).map((key) => createElement("kbd", {}, key));
  $("shortcuts").append(createElement("dt", {}, ...labels), createElement("dd", {}, description));
}
