// A minimal virtual DOM. All text reaches the page as text nodes, so no prompt or model output can
// be parsed as markup.

export const getElement = (id) => document.getElementById(id);

// Updates the children of `parent` to match `virtualNodes`. A virtual node is a string, or an array
// of [tag, attributes, ...children]. The pseudo-attribute `widthFraction` sets the CSS width.
// Only what differs is modified, so the browser does not repaint the rest.
export function render(parent, virtualNodes) {
  for (const [index, virtualNode] of virtualNodes.entries()) {
    if (typeof virtualNode === "string") {
      renderTextNode(parent, index, virtualNode);
    } else {
      renderElement(parent, index, virtualNode);
    }
  }
  while (parent.childNodes.length > virtualNodes.length) parent.lastChild.remove();
}

function renderTextNode(parent, index, text) {
  const node = getOrCreateChild(parent, index, "#text", () => new Text());
  if (node.data !== text) node.data = text;
}

function renderElement(parent, index, [tag, { widthFraction, ...attributes }, ...children]) {
  // The attribute names are part of the signature, so a reused element has no stale attribute.
  const signature = tag + Object.keys(attributes);
  const createElement = () => document.createElementNS(parent.namespaceURI, tag);
  const element = getOrCreateChild(parent, index, signature, createElement);
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
  if (widthFraction !== undefined) element.style.width = `${100 * widthFraction}%`;
  render(element, children);
}

// Reuses the child at `index` if it has the same `signature`, and otherwise replaces that child.
function getOrCreateChild(parent, index, signature, createNode) {
  const oldNode = parent.childNodes[index];
  if (oldNode?.signature === signature) return oldNode;
  const newNode = Object.assign(createNode(), { signature });
  if (oldNode) {
    oldNode.replaceWith(newNode);
  } else {
    parent.append(newNode);
  }
  return newNode;
}

export const setText = (id, text) => render(getElement(id), [text]);

export const createBar = (colorClass, widthFraction) => [
  "span",
  { class: colorClass, widthFraction },
];

// Measuring an element forces a layout, so sizes are cached until the window is resized.
const sizeCache = new Map();
addEventListener("resize", () => sizeCache.clear());

// Returns `width`, `height` and the font size `em`, all in CSS pixels.
export function getElementSize(element) {
  if (!sizeCache.has(element)) {
    const { width, height } = element.getBoundingClientRect();
    const em = parseFloat(getComputedStyle(element).fontSize);
    sizeCache.set(element, { width, height, em });
  }
  return sizeCache.get(element);
}
