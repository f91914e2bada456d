// This script searches and filters the operator matrix, moves the focus through it, and opens its cells.
{
  const HEADING_MARGIN = 4;

  const table = document.getElementById("matrix");
  const search = document.getElementById("search");
  const onlyGaps = document.getElementById("only-gaps");
  const gapTarget = document.getElementById("gap-target");
  const chips = [...document.querySelectorAll(".chip")];
  const clear = document.getElementById("clear");
  const showAll = document.getElementById("show-all");
  const headings = table.tHead.rows[0].cells;
  const rows = [...table.tBodies[0].rows];
  const searchTexts = new Map();
  let opened = null;
  let tabStop = null;

  const buttonsOf = (row) => [...row.querySelectorAll("button")];
  const cellsOf = (row) => [...row.querySelectorAll(".cell")];
  const isPressed = (chip) => chip.getAttribute("aria-pressed") === "true";
  const press = (chip, pressed) => chip.setAttribute("aria-pressed", String(pressed));
  const verdictWords = new Set([...document.querySelectorAll("#legend b")].map((label) => label.textContent));
  const shownRows = () => rows.filter((row) => !row.hidden);

  // Tab stops at one button of the table, and the arrows reach the others.
  function setTabStop(button) {
    if (tabStop) tabStop.tabIndex = -1;
    tabStop = button;
    if (tabStop) tabStop.tabIndex = 0;
  }

  function closeDetail() {
    opened?.detail.remove();
    opened?.button.setAttribute("aria-expanded", "false");
    opened = null;
  }

  // Add a row under the button's own, with the findings of its cell. A cell without source lines adds the operator's.
  function openDetail(button) {
    closeDetail();
    const cell = button.parentElement;
    const row = cell.parentElement;
    const detail = document.createElement("tr");
    detail.className = "detail";
    const body = detail.insertCell();
    body.colSpan = [...headings].filter((heading) => heading.offsetWidth).length;
    const title = body.appendChild(document.createElement("h3"));
    title.textContent = row.querySelector("button").textContent;
    const isVerdict = cell.cellIndex > 0;
    if (isVerdict) title.append(` on ${headings[cell.cellIndex].textContent}: ${button.textContent}`);
    const findings = cell.querySelector("template")?.content;
    if (findings) body.append(findings.cloneNode(true));
    if (isVerdict && !findings?.querySelector(".source")) {
      body.append(row.querySelector("template").content.cloneNode(true));
    }
    row.after(detail);
    button.setAttribute("aria-expanded", "true");
    opened = { button, detail };
    detail.scrollIntoView({ block: "nearest" });
    uncover(button);
  }

  // Scroll the button's row out from under the sticky heading, where a browser still counts it as in view.
  function uncover(button) {
    const rowTop = button.closest("tr").getBoundingClientRect().top;
    const covered = headings[0].getBoundingClientRect().bottom + HEADING_MARGIN - rowTop;
    if (covered > 0) window.scrollBy(0, -covered);
  }

  // Return what a search looks through: the row's name and facts as one text, and the words of its verdicts.
  function searchTextOf(row) {
    if (!searchTexts.has(row)) {
      const [name, ...cells] = buttonsOf(row);
      const facts = [...row.querySelectorAll("template")].flatMap(({ content }) => [...content.querySelectorAll("dd")]);
      const lower = (elements) => elements.map((element) => element.textContent).join(" ").toLowerCase();
      const statuses = cells.flatMap((cell) => cell.dataset.status ?? []);
      searchTexts.set(row, { text: lower([name, ...facts]), verdicts: [...lower(cells).split(" "), ...statuses] });
    }
    return searchTexts.get(row);
  }

  // Return the texts to look for, since a user may type an operator as Python spells it: torch.linalg.inv, F.relu,
  // torch.ops.aten.add.Tensor or aten.relu.default.
  function spellings(word) {
    const bare = word.replace(/^torch\.ops\./, "").replace(/\.default$/, "");
    const texts = [word, bare.replace(".", "::")];
    const functionName = bare.replace(/^(torch\.nn\.functional|torch\.tensor|torch|f)\./, "");
    if (functionName !== bare) texts.push(`::${functionName.replaceAll(".", "_")}`);
    return texts;
  }

  // Names and reasons are searched by any part, and a verdict by its start: "supported" is not in "unsupported".
  // A verdict's own word, typed alone, asks for that verdict and not for the reasons that use the word.
  function matches(row, word, isAlone) {
    const { text, verdicts } = searchTextOf(row);
    if (verdicts.some((verdict) => verdict.startsWith(word))) return true;
    return !(isAlone && verdictWords.has(word)) && spellings(word).some((spelling) => text.includes(spelling));
  }

  function hasGap(row) {
    const cells = cellsOf(row);
    const chosen = gapTarget?.value ? [cells[Number(gapTarget.value) - 1]] : cells;
    return chosen.some((cell) => cell.matches(".gap, .unknown"));
  }

  // Return each column that has a pressed filter, with the labels that its cell may have.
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
    chips.forEach((chip, index) => press(chip, Boolean(history.state.pressed?.[index])));
  }

  function changed() {
    filter();
    remember();
  }

  // Laying out thousands of rows takes seconds, so those past `limit` wait until they are asked for.
  function filter(limit = Number(table.dataset.atOnce)) {
    closeDetail();
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const candidates = onlyGaps?.checked ? rows.filter(hasGap) : rows;
    const chosen = chosenLabels();
    const matching = candidates
      .filter((row) => chosen.every(([column, wanted]) => wanted.includes(cellsOf(row)[column].textContent)))
      .filter((row) => words.every((word) => matches(row, word, words.length === 1)));
    clear.hidden = chosen.length === 0;
    const shown = new Set(matching.slice(0, limit));
    for (const row of rows) row.hidden = !shown.has(row);
    const count = matching.length.toLocaleString("en");
    const all = `${rows.length.toLocaleString("en")} operator${rows.length === 1 ? "" : "s"}`;
    document.getElementById("found").textContent = matching.length === rows.length ? all : `${count} of ${all}`;
    document.getElementById("nothing").hidden = matching.length > 0;
    showAll.hidden = matching.length === shown.size;
    showAll.textContent = `Show all ${count}`;
    setTabStop(matching[0]?.querySelector("button"));
  }

  // Return the button to which a key moves the focus, if there is one.
  function neighbour(button, key) {
    const row = button.closest("tr");
    const buttons = buttonsOf(row);
    const column = buttons.indexOf(button);
    if (key === "ArrowLeft") return buttons[column - 1];
    if (key === "ArrowRight") return buttons[column + 1];
    if (key === "Home") return buttons[0];
    if (key === "End") return buttons.at(-1);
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
    tabStop?.focus();
  });
  table.addEventListener("focusin", (event) => {
    if (!event.target.matches("button")) return;
    setTabStop(event.target);
    uncover(event.target);
  });
  table.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (!button) return;
    if (button === opened?.button) closeDetail();
    else openDetail(button);
  });
  table.addEventListener("keydown", (event) => {
    if (event.key === "Escape") closeDetail();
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
