// The operator matrix: searching it, moving through it, and opening its cells.
{
  const table = document.getElementById("matrix");
  const search = document.getElementById("search");
  const onlyGaps = document.getElementById("only-gaps");
  const showAll = document.getElementById("show-all");
  const headings = table.tHead.rows[0].cells;
  const rows = [...table.tBodies[0].rows];
  const texts = new Map();
  let opened = null;
  let stop = null;

  const buttonsOf = (row) => [...row.querySelectorAll("button")];
  const shownRows = () => rows.filter((row) => !row.hidden);

  // Tab stops at one button of the table, and the arrows reach the others.
  function stopAt(button) {
    if (stop) stop.tabIndex = -1;
    stop = button;
    if (stop) stop.tabIndex = 0;
  }

  function close() {
    opened?.detail.remove();
    opened?.button.setAttribute("aria-expanded", "false");
    opened = null;
  }

  function open(button) {
    close();
    const cell = button.parentElement;
    const row = cell.parentElement;
    const detail = document.createElement("tr");
    detail.className = "detail";
    const body = detail.insertCell();
    body.colSpan = [...headings].filter((each) => each.offsetWidth).length;
    const title = body.appendChild(document.createElement("h3"));
    title.textContent = row.querySelector("button").textContent;
    if (cell.cellIndex) title.append(` on ${headings[cell.cellIndex].textContent}: ${button.textContent}`);
    const own = cell.querySelector("template")?.content;
    if (own) body.append(own.cloneNode(true));
    if (cell.cellIndex && !own?.querySelector(".source")) body.append(row.querySelector("template").content.cloneNode(true));
    row.after(detail);
    button.setAttribute("aria-expanded", "true");
    opened = { button, detail };
  }

  function textOf(row) {
    if (!texts.has(row)) {
      const inside = [...row.querySelectorAll("template")].flatMap((each) => [...each.content.querySelectorAll("dd")]);
      texts.set(row, [...buttonsOf(row), ...inside].map((each) => each.textContent).join(" ").toLowerCase());
    }
    return texts.get(row);
  }

  // Laying out thousands of rows takes seconds, so those past `most` wait until they are asked for.
  function filter(most = Number(table.dataset.atOnce)) {
    close();
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const candidates = onlyGaps?.checked ? rows.filter((row) => row.hasAttribute("data-gap")) : rows;
    const found = candidates.filter((row) => words.every((word) => textOf(row).includes(word)));
    const shown = new Set(found.slice(0, most));
    for (const row of rows) row.hidden = !shown.has(row);
    const count = found.length.toLocaleString("en");
    const all = `${rows.length.toLocaleString("en")} operator${rows.length === 1 ? "" : "s"}`;
    document.getElementById("found").textContent = found.length === rows.length ? all : `${count} of ${all}`;
    document.getElementById("nothing").hidden = found.length > 0;
    showAll.hidden = found.length === shown.size;
    showAll.textContent = `Show all ${count}`;
    stopAt(found[0]?.querySelector("button"));
  }

  function neighbour(button, key) {
    const row = button.closest("tr");
    const across = buttonsOf(row);
    const column = across.indexOf(button);
    if (key === "ArrowLeft") return across[column - 1];
    if (key === "ArrowRight") return across[column + 1];
    if (key === "Home") return across[0];
    if (key === "End") return across.at(-1);
    if (key !== "ArrowUp" && key !== "ArrowDown") return undefined;
    const shown = shownRows();
    const next = shown[shown.indexOf(row) + (key === "ArrowUp" ? -1 : 1)];
    return next && buttonsOf(next)[column];
  }

  for (const button of table.querySelectorAll("button")) {
    button.tabIndex = -1;
    button.setAttribute("aria-expanded", "false");
  }
  filter();

  search.addEventListener("input", () => filter());
  onlyGaps?.addEventListener("change", () => filter());
  showAll.addEventListener("click", () => {
    const last = shownRows().at(-1);
    filter(Infinity);
    last.querySelector("button").focus();
  });
  search.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowDown") return;
    event.preventDefault();
    stop?.focus();
  });
  table.addEventListener("focusin", (event) => event.target.matches("button") && stopAt(event.target));
  table.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (button) button === opened?.button ? close() : open(button);
  });
  table.addEventListener("keydown", (event) => {
    if (event.key === "Escape") close();
    const next = event.target.matches("button") && !event.altKey && neighbour(event.target, event.key);
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === search || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    search.focus();
    search.select();
  });
}
