// Everything on a page is built here, from text nodes. Nothing that the API sends is ever parsed as markup.

const SVG = new Set(["svg", "path", "g", "text", "rect", "circle"]);
const PROPERTIES = new Set(["value", "checked"]);

export function h(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = SVG.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  node.append(...nodes(children));
  node.handlers = [];
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key === "class") classes.push(value);
    // A handler that returned false would cancel its event, such as a press of Tab.
    else if (key.startsWith("on")) (node.handlers.push(key), (node[key] = (event) => void value?.(event)));
    else if (PROPERTIES.has(key)) node[key] = value ?? "";
    else if (value !== false && value != null) node.setAttribute(key, value === true ? "" : value);
  }
  if (classes.length) node.setAttribute("class", classes.join(" ").trim());
  return node;
}

function nodes(children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  return present.map((child) => (child instanceof Node ? child : new Text(child)));
}

/** Changes only what differs, so that focus, selection and scroll positions outlive a live update. */
export function patch(parent, ...children) {
  const fresh = nodes(children);
  const old = [...parent.childNodes];
  old.slice(fresh.length).forEach((node) => node.remove());
  fresh.forEach((node, index) => (old[index] ? morph(old[index], node) : parent.append(node)));
}

function morph(old, fresh) {
  if (old === fresh) return;
  // A row's key keeps a focused button from coming to stand for another arm.
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) return old.replaceWith(fresh);
  if (old instanceof Text) return void (old.data === fresh.data || (old.data = fresh.data));
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const key of new Set([...old.handlers, ...fresh.handlers])) old[key] = fresh[key];
  old.handlers = fresh.handlers;
  const { value, checked } = fresh;
  patch(old, [...fresh.childNodes]);
  if (old.type === "checkbox") old.checked = checked;
  else if (old.matches("input, select") && old !== document.activeElement) old.value = value;
}
