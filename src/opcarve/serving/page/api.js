// Requests to the server. One description of a request is both sent and written as a curl command, so the two agree.
//
// A request is { route, json }, with `picture` if a file goes into the JSON, or { route, form } for an upload.

export const BASE_URL = new URL("v1", document.baseURI).href;

let apiKey = null;

export function setApiKey(key) {
  apiKey = key;
}

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function fetchChecked(route, options = {}) {
  const headers = new Headers(options.headers);
  // A header is bytes, and the server compares those with the key's UTF-8.
  if (apiKey) headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}`);
  const response = await fetch(BASE_URL + route, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `the server answered with the status ${response.status}`, response.status);
}

export async function listModels() {
  return (await (await fetchChecked("/models")).json()).data;
}

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new ApiError(`${file.name} cannot be read; choose it again`));
    reader.readAsDataURL(file);
  });
}

/** Send a request, and return its response once that has begun. A refusal is thrown, with the server's message. */
export async function send({ route, json, picture, form }, signal) {
  if (form) {
    const body = new FormData();
    for (const [name, value] of Object.entries(form)) if (value !== undefined) body.append(name, value);
    return fetchChecked(route, { method: "POST", body, signal });
  }
  const body = JSON.stringify(picture ? { ...json, input: { image: await readAsDataUrl(picture) } } : json);
  return fetchChecked(route, { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
}

/** Yield the JSON of each event of a stream. An error that the server sends in it is thrown. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: ") || line === "data: [DONE]") continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message);
      yield event;
    }
  }
}

/** Return a text as one word of a POSIX shell. */
function quoted(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

function formOption(name, value) {
  if (typeof value !== "object") return `--form-string ${quoted(`${name}=${value}`)}`;
  // Unless it is in double quotes, curl ends a file's name at a comma or a semicolon.
  return `-F ${quoted(`${name}=@"${value.name.replace(/["\\]/g, "\\$&")}"`)}`;
}

/** Return the shell command that sends a request. It names the key's variable, and never holds the key. */
export function curlCommand({ route, json, picture, form }) {
  const lines = [`curl ${(json ?? form).stream ? "-N " : ""}${quoted(BASE_URL + route)}`];
  if (apiKey) lines.push('-H "Authorization: Bearer $OPCARVE_API_KEY"');
  if (form) {
    for (const [name, value] of Object.entries(form)) if (value !== undefined) lines.push(formOption(name, value));
    return lines.join(" \\\n  ");
  }
  lines.push("-H 'Content-Type: application/json'", picture ? "-d @-" : `-d ${quoted(JSON.stringify(json))}`);
  const command = lines.join(" \\\n  ");
  if (!picture) return command;
  const opening = `${JSON.stringify(json).slice(0, -1)},"input":{"image":"`;
  return `{ printf %s ${quoted(opening)}; base64 < ${quoted(picture.name)}; echo '"}}'; } |\n${command}`;
}
