// The Konva stage: the image, the heatmap, zooming and panning. Stage coordinates are pixels of the upright image.

import { $, setText } from "./dom.js";
import { state } from "./state.js";

const FIT_MARGIN = 12;
const MAX_SCALE = 64;
const MIN_VISIBLE_PIXELS = 60; // Of the image, however far it is panned.

Konva.dragButtons = [0];
export const stage = new Konva.Stage({ container: "stage", width: 1, height: 1 });
const imageNode = new Konva.Image();
export const heatmapNode = new Konva.Image();
stage.add(new Konva.Layer({ listening: false }).add(imageNode, heatmapNode));
let isFitted = true;

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export function setImage(element) {
  imageNode.setAttrs({ image: element, ...state.imageSize });
  heatmapNode.setAttrs({ image: null, ...state.imageSize });
  fitImage();
}

/** A pointer event's position relative to the stage, in CSS pixels. */
export function getStagePoint({ clientX, clientY }) {
  const { left, top } = stage.container().getBoundingClientRect();
  return { x: clientX - left, y: clientY - top };
}

export const toImagePoint = ({ x, y }) => ({ x: (x - stage.x()) / stage.scaleX(), y: (y - stage.y()) / stage.scaleY() });
export const getStageCenter = () => ({ x: stage.width() / 2, y: stage.height() / 2 });

export function fitImage() {
  if (!state.imageSize) return;
  const [scale, { width, height }] = [computeFitScale(), state.imageSize];
  setTransform(scale, (stage.width() - scale * width) / 2, (stage.height() - scale * height) / 2);
  isFitted = true;
}

/** The image point under the stage point `center` stays under it. */
export function zoomBy(factor, center = getStageCenter()) {
  if (!state.imageSize) return;
  const anchor = toImagePoint(center);
  const scale = clamp(stage.scaleX() * factor, computeFitScale() / 2, Math.max(MAX_SCALE, computeFitScale()));
  setTransform(scale, center.x - anchor.x * scale, center.y - anchor.y * scale);
}

export function panBy(dx, dy) {
  if (!state.imageSize) return;
  const [scale, { width, height }] = [stage.scaleX(), state.imageSize];
  const x = clamp(stage.x() + dx, MIN_VISIBLE_PIXELS - scale * width, stage.width() - MIN_VISIBLE_PIXELS);
  const y = clamp(stage.y() + dy, MIN_VISIBLE_PIXELS - scale * height, stage.height() - MIN_VISIBLE_PIXELS);
  setTransform(scale, x, y);
}

/** Center an image point if it is outside the stage. */
export function revealPoint(point) {
  const { x, y } = stage.getAbsoluteTransform().point(point);
  if (x < 0 || y < 0 || x > stage.width() || y > stage.height()) panBy(stage.width() / 2 - x, stage.height() / 2 - y);
}

function computeFitScale() {
  const { width, height } = state.imageSize;
  return Math.max(Math.min((stage.width() - 2 * FIT_MARGIN) / width, (stage.height() - 2 * FIT_MARGIN) / height), 1e-3);
}

function setTransform(scale, x, y) {
  isFitted = false;
  stage.setAttrs({ scaleX: scale, scaleY: scale, x, y });
  setText($("zoom"), `${Math.round(100 * scale)}%`);
  stage.fire("viewchange");
}

new ResizeObserver(([{ contentRect }]) => {
  stage.size({ width: Math.max(contentRect.width, 1), height: Math.max(contentRect.height, 1) });
  if (isFitted) fitImage();
}).observe($("stage"));

$("stage").addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    // A touchpad's pinch arrives as many small steps with ctrlKey, and a wheel's notch as one large step.
    if (event.ctrlKey || event.metaKey) zoomBy(Math.exp(-clamp(unit * event.deltaY, -25, 25) / 100), getStagePoint(event));
    else if (!isFitted) panBy(-unit * event.deltaX, -unit * event.deltaY);
  },
  { passive: false },
);
