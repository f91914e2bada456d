// The operator matrix: searching it, moving through it, and opening its cells.
{
  const table = document.getElementById("matrix");
  const search = document.getElementById("search");
  const onlyGaps = document.getElementById("only-gaps");
  const gapTarget = document.getElementById("gap-target");
  const chips = [...document.querySelectorAll(".chip")];
  const clear = document.getElementById("clear");
  const showAll = document.getElementById("show-all");
  const headings = table.tHead.rows[0].cells;
  const rows = [...table.tBodies[0].rows];
  const texts = new Map();
  let opened = null;
  let stop = null;

  const buttonsOf = (row) => [...row.querySelectorAll("button")];
  const cellsOf = (row) => [...row.querySelectorAll(".cell")];
  const isPressed = (chip) => chip.getAttribute("aria-pressed") === "true";
  const press = (chip, pressed) => chip.setAttribute("aria-pressed", String(pressed));
  const labels = new Set([...document.querySelectorAll("#legend b")].map((label) => label.textContent));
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
    body.colSpan = [...headings].filter((heading) => heading.offsetWidth).length;
    const title = body.appendChild(document.createElement("h3"));
    title.textContent = row.querySelector("button").textContent;
    if (cell.cellIndex) title.append(` on ${headings[cell.cellIndex].textContent}: ${button.textContent}`);
    const own = cell.querySelector("template")?.content;
    if (own) body.append(own.cloneNode(true));
    if (cell.cellIndex && !own?.querySelector(".source")) body.append(row.querySelector("template").content.cloneNode(true));
    row.after(detail);
    button.setAttribute("aria-expanded", "true");
    opened = { button, detail };
    detail.scrollIntoView({ block: "nearest" });
    uncover(button);
  }

  // A browser counts what lies under the sticky heading as in view.
  function uncover(button) {
    const covered = headings[0].getBoundingClientRect().bottom + 4 - button.closest("tr").getBoundingClientRect().top;
    if (covered > 0) window.scrollBy(0, -covered);
  }

  function textOf(row) {
    if (!texts.has(row)) {
      const [name, ...cells] = buttonsOf(row);
      const facts = [...row.querySelectorAll("template")].flatMap(({ content }) => [...content.querySelectorAll("dd")]);
      const lower = (elements) => elements.map((element) => element.textContent).join(" ").toLowerCase();
      const statuses = cells.flatMap((cell) => cell.dataset.status ?? []);
      texts.set(row, { text: lower([name, ...facts]), verdicts: [...lower(cells).split(" "), ...statuses] });
    }
    return texts.get(row);
  }

  // As Python spells an operator: torch.linalg.inv, F.relu, torch.ops.aten.add.Tensor, aten.relu.default.
  function spellings(word) {
    const bare = word.replace(/^torch\.ops\./, "").replace(/\.default$/, "");
    const name = bare.replace(/^(torch\.nn\.functional|torch\.tensor|torch|f)\./, "");
    return [word, bare.replace(".", "::"), ...(name === bare ? [] : [`::${name.replaceAll(".", "_")}`])];
  }

  // Names and reasons are searched by any part, and a verdict by its start: "supported" is not in "unsupported".
  // A verdict's own word, typed alone, asks for that verdict and not for the reasons that use the word.
  function matches(row, word, isAlone) {
    const { text, verdicts } = textOf(row);
    if (verdicts.some((verdict) => verdict.startsWith(word))) return true;
    return !(isAlone && labels.has(word)) && spellings(word).some((spelling) => text.includes(spelling));
  }

  function hasGap(row) {
    const cells = cellsOf(row);
    const chosen = gapTarget?.value ? [cells[Number(gapTarget.value) - 1]] : cells;
    return chosen.some((cell) => cell.matches(".gap, .unknown"));
  }

  // A row must meet every column that has a pressed button, and any one of that column's.
  function chosenLabels() {
    const chosen = new Map();
    for (const { dataset } of chips.filter(isPressed)) {
      chosen.set(dataset.column, [...(chosen.get(dataset.column) ?? []), ...dataset.labels.split(",")]);
    }
    return [...chosen];
  }

  // The search belongs to this entry of the browser's history, so Back and Reload find it again.
  function remember() {
    const pressed = chips.map(isPressed);
    history.replaceState({ search: search.value, onlyGaps: onlyGaps?.checked, target: gapTarget?.value, pressed }, "");
  }

  function restore() {
    if (!history.state) return remember();
    search.value = history.state.search;
    if (onlyGaps) onlyGaps.checked = history.state.onlyGaps;
    if (gapTarget) gapTarget.value = history.state.target;
    chips.forEach((chip, place) => press(chip, Boolean(history.state.pressed?.[place])));
  }

  function changed() {
    filter();
    remember();
  }

  // Laying out thousands of rows takes seconds, so those past `most` wait until they are asked for.
  function filter(most = Number(table.dataset.atOnce)) {
    close();
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const candidates = onlyGaps?.checked ? rows.filter(hasGap) : rows;
    const chosen = chosenLabels();
    const found = candidates
      .filter((row) => chosen.every(([column, wanted]) => wanted.includes(cellsOf(row)[column].textContent)))
      .filter((row) => words.every((word) => matches(row, word, words.length === 1)));
    clear.hidden = chosen.length === 0;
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
  restore();
  filter();

  window.addEventListener("popstate", () => {
    restore();
    filter();
  });
  search.addEventListener("input", changed);
  onlyGaps?.addEventListener("change", changed);
  gapTarget?.addEventListener("change", () => {
    onlyGaps.checked = true;
    changed();
  });
  for (const chip of chips) {
    chip.addEventListener("click", () => {
      press(chip, !isPressed(chip));
      changed();
    });
  }
  clear.addEventListener("click", () => {
    const first = chips.find(isPressed);
    for (const chip of chips) press(chip, false);
    changed();
    first.focus();
  });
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
  table.addEventListener("focusin", (event) => {
    if (!event.target.matches("button")) return;
    stopAt(event.target);
    uncover(event.target);
  });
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
