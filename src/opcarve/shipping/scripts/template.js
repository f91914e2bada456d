// A chat template in Hugging Face's JavaScript Jinja, whose `strip`, `trim` and loops are made to act as Python's do.
import { Template } from "@huggingface/jinja";

const STRIP = "python strip"; // No template can spell this name.
const WHITESPACE = /[\p{White_Space}\x1c-\x1f]/u;

function strip(method, text = "", characters = null) {
  if (typeof text !== "string") throw new TypeError(`the chat template strips a ${typeof text}, which is no text`);
  const isStripped = (character) => (characters === null ? WHITESPACE.test(character) : characters.includes(character));
  const all = Array.from(text);
  let [start, end] = [0, all.length];
  while (method !== "rstrip" && start < end && isStripped(all[start])) start++;
  while (method !== "lstrip" && start < end && isStripped(all[end - 1])) end--;
  return all.slice(start, end).join("");
}

/** Return the method, the text and the arguments, if this node of the syntax tree strips a text. */
function strippingIn({ type, callee, args, operand, filter }) {
  const method = callee?.type === "MemberExpression" && !callee.computed && callee.property.value;
  if (type === "CallExpression" && ["strip", "lstrip", "rstrip"].includes(method))
    return [method, callee.object, ...args];
  if (type === "FilterExpression" && (filter.callee ?? filter).value === "trim")
    return ["strip", operand, ...(filter.args ?? [])];
  return null;
}

/** Change a syntax tree in place, so that its loops and its strips act as Python's do. */
function rewrite(node) {
  if (typeof node !== "object" || node === null) return;
  for (const child of node instanceof Map ? node : Object.values(node)) rewrite(child);
  if (node.type === "For") {
    // Python's Jinja takes what is undefined for an empty list.
    const [parent, key] = node.iterable.type === "SelectExpression" ? [node.iterable, "lhs"] : [node, "iterable"];
    const orEmpty = {
      type: "CallExpression",
      callee: { type: "Identifier", value: "default" },
      args: [{ type: "ArrayLiteral", value: [] }],
    };
    parent[key] = { type: "FilterExpression", operand: parent[key], filter: orEmpty };
  }
  const [method, ...args] = strippingIn(node) ?? [];
  if (!method) return;
  const callee = { type: "Identifier", value: STRIP };
  Object.assign(node, { type: "CallExpression", callee, args: [{ type: "StringLiteral", value: method }, ...args] });
}

/** Return a function from a template's variables, and perhaps a stand-in for strftime_now, to its text. */
export function compiledTemplate(source) {
  const template = new Template(source);
  rewrite(template.parsed);
  // The library refuses a variable that has the name of one of its own functions.
  const withClock = new Template(source.replaceAll("strftime_now", "opcarve_clock"));
  rewrite(withClock.parsed);
  return (variables, clock) =>
    (clock ? withClock : template).render({ ...variables, [STRIP]: strip, opcarve_clock: clock });
}
