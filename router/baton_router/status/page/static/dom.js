// Building the page. A string only ever becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

/** `h("td.number", {title}, "12")`. Children that are null, false or empty are left out. */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { style, ...rest } = properties;
  const element = Object.assign(document.createElement(tag), rest);
  element.classList.add(...classes);
  Object.assign(element.style, style); // the page's policy forbids the attribute, but not the object
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

/** Only if it differs: a live region would be read out again, and a selection lost. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Like replaceChildren, but what has not changed stays, with its focus, selection and tooltip. */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old.firstChild && sameTag(old, child)) update(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function sameTag(one, other) {
  const attributes = (element) => JSON.stringify([...element.attributes].map(({ name, value }) => [name, value]));
  return one.nodeName === other.nodeName && attributes(one) === attributes(other);
}

export const percent = (share) => `${(100 * share).toFixed(3)}%`;
