// The page's state, and the view of it that includes the edits that the server has not confirmed yet.

const COLORS = ["#4cc2ff", "#ff8a4c", "#4ade80", "#f472b6", "#facc15", "#a78bfa", "#2dd4bf", "#f87171", "#bef264", "#e5b98c"];
export const DRAFT_COLOR = "#ffffff";

export const state = {
  server: null, // The latest response of /api/state.
  pendingRequests: [], // Edits, undos and redos in order. One has a `revision` once the server has applied it.
  isOffline: false,
  images: [], // From /api/image-states, in display order.
  imageName: null,
  imageSize: null, // Null until the image has loaded.
  imageError: null,
  selectedId: null,
  activeClassName: null,
  previewThreshold: null, // Of the active class, while the slider is dragged.
  keypointIndex: null, // The selected box's keypoint that the next click places.
  isEditingKeypointNames: false,
  cursor: null, // For drawing with the keyboard: x, y and the first `corner`.
  isPanToolActive: false,
  isHeatmapVisible: false,
};

const listeners = [];
let cachedView = null;

export const addStateListener = (listener) => listeners.push(listener);

export function updateState(changes = {}) {
  Object.assign(state, changes);
  cachedView = null;
  for (const listener of listeners) listener();
}

export const isPositive = ({ status }) => status === "drawn" || status === "accepted";
export const isProposal = (item) => !item.status;

/** The `classes`, and the current image's `annotations`, `drafts` and `proposals` that reach their threshold. */
export function getView() {
  if (cachedView) return cachedView;
  const image = state.server?.image?.name === state.imageName ? state.server.image : null;
  const view = structuredClone({
    image,
    classes: state.server?.classes ?? [],
    annotations: image?.annotations ?? [],
    proposals: image?.proposals ?? [],
    isReviewed: image?.is_reviewed ?? false,
  });
  for (const { body } of state.pendingRequests) body?.operations.forEach((each) => applyOperation(view, each));
  view.activeClass = view.classes.find(({ name }) => name === state.activeClassName) ?? view.classes[0];
  for (const each of view.classes) {
    const manualThreshold = (each === view.activeClass && state.previewThreshold) || each.threshold;
    each.isThresholdAutomatic = !manualThreshold;
    each.threshold = manualThreshold ?? each.automatic_threshold ?? state.server.default_threshold;
    each.color = COLORS[each.position % COLORS.length];
  }
  const classesByName = new Map(view.classes.map((each) => [each.name, each]));
  view.getClass = (name) => classesByName.get(name);
  view.annotations = view.annotations.filter(({ status }) => status !== "unaccepted");
  view.proposals = view.proposals.filter((each) => !view.isReviewed && each.score >= view.getClass(each.class_name)?.threshold);
  view.drafts = view.annotations.filter((each) => each.class_name === null);
  view.items = [...view.annotations, ...view.proposals];
  view.selected = view.items.find(({ id }) => id === state.selectedId);
  return (cachedView = view);
}

/** Approximates the server's handling of `operation`. Applying it twice has the same result as applying it once. */
function applyOperation(view, { type, ...fields }) {
  const findClass = (name) => view.classes.find((each) => each.name === name);
  const annotation = view.annotations.find(({ id }) => id === fields.id);
  const isCurrent = fields.image === state.imageName;
  if (fields.class_name && type !== "remove_class" && !fields.new_name && !findClass(fields.class_name)) {
    const position = (view.classes.at(-1)?.position ?? -1) + 1;
    view.classes.push({ name: fields.class_name, position, keypoint_names: [], positive_count: 0, negative_count: 0 });
  }
  if (type === "add_box" && isCurrent && !annotation) {
    view.annotations.push(fields);
    view.proposals = view.proposals.filter(({ id }) => id !== fields.id);
  } else if (type === "update_box" && annotation) {
    Object.assign(annotation, { status: "drawn" }, fields);
  } else if (type === "delete_box") {
    view.annotations = view.annotations.filter((each) => each !== annotation);
  } else if (type === "set_reviewed" && isCurrent) {
    view.isReviewed = fields.is_reviewed;
  } else if (type === "update_class" && findClass(fields.class_name)) {
    const { class_name: oldName, new_name: name = oldName, ...changes } = fields;
    Object.assign(findClass(oldName), changes, { name });
    for (const each of [...view.annotations, ...view.proposals]) if (each.class_name === oldName) each.class_name = name;
  } else if (type === "remove_class") {
    view.classes = view.classes.filter(({ name }) => name !== fields.class_name);
    view.annotations = view.annotations.filter((each) => each.class_name !== fields.class_name);
  }
}
