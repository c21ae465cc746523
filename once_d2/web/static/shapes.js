// Drawing the boxes, and the handles that move and resize the selected one and its keypoints.

import { changeBox, moveKeypoint } from "./commands.js";
import { addStateListener, DRAFT_COLOR, getView, isProposal, state } from "./state.js";
import { clamp, stage } from "./viewport.js";

const MAX_CAPTIONS = 40; // With more boxes, captions would hide the image.
const CAPTION_OVERHANG = 8;
const REJECTED_COLOR = "#ff8585";
const IS_TOUCH = matchMedia("(pointer: coarse)").matches;

const boxGroup = new Konva.Group({ listening: false });
const keypointGroup = new Konva.Group();
const selection = new Konva.Rect({ draggable: true, fill: "#ffffff14" });
const transformer = new Konva.Transformer({
  rotateEnabled: false,
  flipEnabled: false,
  keepRatio: false,
  ignoreStroke: true,
  anchorSize: IS_TOUCH ? 14 : 9,
  anchorCornerRadius: 2,
  anchorStroke: "#0e1116",
  borderStroke: "white",
  borderStrokeWidth: 1.5,
});
const guideStyle = { stroke: "white", strokeScaleEnabled: false, listening: false, visible: false };
const rubberBand = new Konva.Rect({ ...guideStyle, strokeWidth: 2, fill: "#ffffff22" });
const crosshair = [0, 1].map(() => new Konva.Line({ ...guideStyle, strokeWidth: 1, opacity: 0.55, dash: [4, 4] }));
stage.add(new Konva.Layer().add(boxGroup, selection, transformer, keypointGroup));
stage.add(new Konva.Layer({ listening: false }).add(rubberBand, ...crosshair));

let editedItem = null; // While a handle is dragged, new search results must not replace the shapes.
let renderedKey = null;

const toRect = ([x0, y0, x1, y1]) => ({ x: x0, y: y0, width: x1 - x0, height: y1 - y0 });
export const makeBox = (a, b) => [Math.min(a.x, b.x), Math.min(a.y, b.y), Math.max(a.x, b.x), Math.max(a.y, b.y)];
export const isOverHandle = (stagePoint) => Boolean(stage.getIntersection(stagePoint));

/** Show the crosshair at the image point `point`, and the box from `corner` to it. Either may be null. */
export function showGuides(point, corner) {
  const { width, height } = state.imageSize ?? {};
  crosshair[0].setAttrs({ visible: Boolean(point), points: point ? [0, point.y, width, point.y] : [] });
  crosshair[1].setAttrs({ visible: Boolean(point), points: point ? [point.x, 0, point.x, height] : [] });
  rubberBand.setAttrs(point && corner ? { visible: true, ...toRect(makeBox(corner, point)) } : { visible: false });
}

function createCaption(text, color, x, y) {
  const scale = 1 / stage.scaleX();
  return new Konva.Label({ x, y, offsetX: 1, offsetY: 18, scaleX: scale, scaleY: scale, listening: false }).add(
    new Konva.Tag({ fill: color, cornerRadius: [3, 3, 0, 0] }),
    new Konva.Text({ text, fontSize: 12, fontFamily: "system-ui, sans-serif", padding: 3, fill: "#0e1116" }),
  );
}

function addBox(item, view) {
  const isSelected = item === view.selected;
  const isRejected = item.status === "rejected";
  const color = isRejected ? REJECTED_COLOR : (view.getClass(item.class_name)?.color ?? DRAFT_COLOR);
  const [x0, y0, x1, y1] = item.box;
  const style = { stroke: color, strokeWidth: 2, strokeScaleEnabled: false, perfectDrawEnabled: false };
  const rect = { ...toRect(item.box), ...style };
  if (isRejected) {
    boxGroup.add(new Konva.Line({ ...style, points: [x0, y0, x1, y1, x1, y0, x0, y1, x0, y0, x1, y0, x1, y1, x0, y1], strokeWidth: 1 }));
  } else {
    boxGroup.add(new Konva.Rect({ ...rect, stroke: "#0007", strokeWidth: 4 }));
    boxGroup.add(new Konva.Rect({ ...rect, ...(isProposal(item) ? { dash: [6, 4] } : { fill: `${color}26` }) }));
  }
  if (isSelected || (!isRejected && view.items.length <= MAX_CAPTIONS)) {
    const name = item.class_name ?? "?";
    const texts = isProposal(item) ? [`${name} ${item.score.toFixed(2)}`, name] : [name];
    const captions = texts.map((text) => createCaption(text, color, x0, y0 - (isSelected ? 5 / stage.scaleX() : 0)));
    // A caption that is wider than its box would cover the neighboring boxes.
    const caption = captions.find((each) => isSelected || each.width() <= (x1 - x0) * stage.scaleX() + CAPTION_OVERHANG);
    if (caption) boxGroup.add(caption);
  }
  item.keypoints?.forEach(([x, y, visibility], index) => {
    if (!visibility) return;
    const [radius, fill] = [(isSelected ? 6 : 4) / stage.scaleX(), visibility === 2 ? color : "#0e1116"];
    const circle = new Konva.Circle({ ...style, x, y, radius, fill, stroke: "white", strokeWidth: 1.5, draggable: isSelected });
    (isSelected ? keypointGroup : boxGroup).add(circle);
    if (!isSelected) return;
    keypointGroup.add(createCaption(view.getClass(item.class_name)?.keypoint_names[index], "white", x + radius, y - radius));
    circle.on("dragstart", () => (editedItem = item));
    circle.on("dragend", () => finishEditing(() => moveKeypoint(item, index, circle.position())));
  });
}

function renderShapes() {
  if (editedItem || Konva.isDragReady()) return;
  const view = getView();
  const items = state.imageSize ? view.items : [];
  const isEditable = Boolean(view.selected && state.imageSize) && state.keypointIndex === null && !state.isPanToolActive;
  const key = JSON.stringify([items, view.classes, state.selectedId, isEditable, stage.scaleX()]);
  if (key === renderedKey) return;
  renderedKey = key;
  boxGroup.destroyChildren();
  keypointGroup.destroyChildren().listening(isEditable);
  for (const item of items) addBox(item, view);
  selection.setAttrs({ visible: isEditable, scaleX: 1, scaleY: 1, ...(isEditable && toRect(view.selected.box)) });
  transformer.nodes(isEditable ? [selection] : []);
  selection.getLayer().draw(); // Hit detection must be current before the next pointer event.
}

function finishEditing(submit) {
  editedItem = renderedKey = null;
  submit();
  renderShapes();
}

selection.on("dragstart transformstart", () => (editedItem = getView().selected));
selection.on("dragmove", () => {
  const { width, height } = state.imageSize;
  selection.position({ x: clamp(selection.x(), 0, width - selection.width()), y: clamp(selection.y(), 0, height - selection.height()) });
});
selection.on("dragend transformend", () => {
  const [item, { x, y }] = [editedItem, selection.position()];
  const corner = { x: x + selection.width() * selection.scaleX(), y: y + selection.height() * selection.scaleY() };
  if (item) finishEditing(() => changeBox(item, makeBox({ x, y }, corner)));
});
selection.on("mouseenter mouseleave", ({ type }) => (stage.content.style.cursor = type === "mouseenter" ? "move" : ""));
addEventListener("pointerup", () => setTimeout(renderShapes)); // After a press on a handle that became no drag.
stage.on("viewchange", renderShapes);
addStateListener(renderShapes);
