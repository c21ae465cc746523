// Mouse, pen and touch input on the stage. Konva itself drags the selected box's handles.

import { addDraft, placeKeypoint, selectItem } from "./commands.js";
import { $ } from "./dom.js";
import { isOverHandle, makeBox, showGuides } from "./shapes.js";
import { getView, state, updateState } from "./state.js";
import { clamp, getStagePoint, panBy, stage, toImagePoint, zoomBy } from "./viewport.js";

const MIN_DRAG_PIXELS = 4;

const container = $("stage");
const pointers = new Map(); // Stage points, by pointer id.
let gesture = null; // Its `type` is "draw", "pan" or "handle".

const computeDistance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
const computeArea = ({ box: [x0, y0, x1, y1] }) => (x1 - x0) * (y1 - y0);

export const clampToImage = ({ x, y }) => ({ x: clamp(x, 0, state.imageSize.width), y: clamp(y, 0, state.imageSize.height) });

/** Select the smallest box at an image point. Repeated clicks cycle through the larger ones. */
function selectAt({ x, y }) {
  const margin = MIN_DRAG_PIXELS / stage.scaleX();
  const { items, selected } = getView();
  const hits = items
    .filter(({ box: [x0, y0, x1, y1] }) => x >= x0 - margin && x <= x1 + margin && y >= y0 - margin && y <= y1 + margin)
    .toSorted((a, b) => computeArea(a) - computeArea(b));
  selectItem(hits[(hits.indexOf(selected) + 1) % hits.length]);
}

container.addEventListener("contextmenu", (event) => event.preventDefault());

container.addEventListener("pointerdown", (event) => {
  if (!state.imageSize) return;
  const start = getStagePoint(event);
  pointers.set(event.pointerId, start);
  const isPan = pointers.size > 1 || event.button !== 0 || state.isPanToolActive;
  const type = isPan ? "pan" : isOverHandle(start) ? "handle" : "draw";
  gesture = { type, start, corner: clampToImage(toImagePoint(start)), imageName: state.imageName, hasMoved: false };
  if (state.cursor) updateState({ cursor: null });
  showGuides(null);
});

addEventListener("pointermove", (event) => {
  if (!state.imageSize || state.cursor) return;
  const [point, previous] = [getStagePoint(event), pointers.get(event.pointerId)];
  if (previous) {
    pointers.set(event.pointerId, point);
    gesture.hasMoved ||= computeDistance(point, gesture.start) >= MIN_DRAG_PIXELS;
  }
  if (previous && gesture.type === "pan") {
    const other = [...pointers.values()].find((each) => each !== point);
    panBy((point.x - previous.x) / pointers.size, (point.y - previous.y) / pointers.size);
    const center = other && { x: (point.x + other.x) / 2, y: (point.y + other.y) / 2 };
    if (other) zoomBy(computeDistance(point, other) / Math.max(computeDistance(previous, other), 1), center);
  } else if (gesture?.type === "draw" && state.keypointIndex === null) {
    showGuides(clampToImage(toImagePoint(point)), gesture.corner);
  } else {
    const isHovering = !gesture && container.contains(event.target) && !state.isPanToolActive && !isOverHandle(point);
    showGuides(isHovering ? clampToImage(toImagePoint(point)) : null);
  }
});

function finishGesture(event) {
  if (!pointers.delete(event.pointerId) || pointers.size) return;
  const { type, corner, imageName, hasMoved } = gesture;
  gesture = null;
  showGuides(null);
  if (event.type === "pointercancel" || type === "pan" || imageName !== state.imageName || !state.imageSize) return;
  const point = toImagePoint(getStagePoint(event));
  if (state.keypointIndex !== null) placeKeypoint(clampToImage(point), event.shiftKey ? 1 : 2);
  else if (!hasMoved) selectAt(point);
  else if (type === "draw") addDraft(makeBox(corner, clampToImage(point)), event.pointerType === "touch");
}

addEventListener("pointerup", finishGesture);
addEventListener("pointercancel", finishGesture);
