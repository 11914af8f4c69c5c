// Building pages. Text only ever becomes a text node, so nothing that users type can be markup.

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** The names of each element's `on...` properties, so that a patch can bring them up to date. */
const handlers = new WeakMap();

/** The fields that are ahead of the page, having been typed in since it last agreed with them. */
const edited = new WeakSet();
document.addEventListener("input", (event) => edited.add(event.target));

function fill(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (name === "style") {
      for (const [key, setting] of Object.entries(value)) element.style.setProperty(key, setting);
    } else if (name.startsWith("on")) {
      element[name] = value;
      handlers.set(element, [...(handlers.get(element) ?? []), name]);
    } else if (value !== undefined && value !== null && value !== false) {
      element.setAttribute(name, value);
    }
  }
  for (const child of present(children)) element.append(child);
  return element;
}

/** `h("td.number", {title}, "text", child)`. The properties may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  return fill(element, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
}

export function svg(tag, properties, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);
}

/**
 * Make `parent` hold `children`, touching only what differs, so that focus, selection and scroll stay.
 *
 * A node is the same as before if it has the same `data-key`, or else the same place among those
 * of its tag and first class. A handler may end up on the earlier node, so it must find its
 * element through its event.
 */
export function patch(parent, children) {
  const old = new Map(identified([...parent.childNodes]));
  const fresh = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const wanted = identified(fresh).map(([identity, node]) => (old.has(identity) ? update(old.get(identity), node) : node));
  const kept = new Set(wanted);
  for (const node of old.values()) if (!kept.has(node)) node.remove();
  arrange(parent, wanted);
}

function identified(nodes) {
  const seen = new Map();
  return nodes.map((node) => {
    const kind = `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0] ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return [`${seen.get(kind)} ${kind}`, node];
  });
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  const chosen = fresh.value;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name) || (name === "open" && old.matches("details"))) continue;
    // The page's security policy forbids setting a style as an attribute.
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of [...(handlers.get(old) ?? []), ...(handlers.get(fresh) ?? [])]) old[name] = fresh[name];
  if (handlers.has(fresh)) handlers.set(old, handlers.get(fresh));
  patch(old, [...fresh.childNodes]);
  if (old.matches("select, input[value]")) {
    if (old.value === chosen) edited.delete(old);
    else if (!(edited.has(old) && old.matches("input:focus"))) old.value = chosen;
  }
  return old;
}

/** A node that is moved loses its focus and selection, so the others are moved round that one. */
function arrange(parent, wanted) {
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next || (node.parentNode === parent && inUse(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function inUse(node) {
  const selection = getSelection();
  return node.contains(document.activeElement) || (!selection.isCollapsed && node.contains(selection.anchorNode));
}
