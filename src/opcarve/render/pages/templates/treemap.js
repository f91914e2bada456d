// Treemaps of a build's bytes. They are laid out here because their tiles depend on the width of the screen.
{
  const HEADING = 20;
  const INSET = 3;

  function byteSize(count) {
    const [unit, size] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, size]) => count >= size) ?? ["B", 1];
    return `${(count / size).toFixed(size > 1 ? 1 : 0)} ${unit}`;
  }

  function element(parent, tag, className, text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
  }

  // A name that begins with NUL is a kernel among modules. A module's only child is merged into it.
  function grow(name, entries, depth, grouping) {
    const leaves = entries.map((entry) => entry.leaf);
    const groups = new Map();
    for (const entry of entries.filter(({ path }) => depth < path.length)) {
      if (!groups.has(entry.path[depth])) groups.set(entry.path[depth], []);
      groups.get(entry.path[depth]).push(entry);
    }
    const children = [...groups].map(([key, group]) => grow(key, group, depth + 1, grouping));
    children.sort((a, b) => b.bytes - a.bytes);
    const node = { name: name.replace("\0", ""), isKernel: name[0] === "\0", leaves, children };
    node.bytes = leaves.reduce((sum, leaf) => sum + leaf.bytes, 0);
    node.family = children[0]?.family ?? leaves[0].family;
    if (depth && children.length === 1) {
      if (grouping === "module" && !children[0].isKernel) node.name += `.${children[0].name}`;
      node.children = children[0].children;
    }
    for (const child of node.children) child.parent = node;
    return node;
  }

  // Bruls, Huizing and van Wijk's squarified layout: a strip grows while that makes its tiles more nearly square.
  function squarify(nodes, x, y, width, height) {
    const scale = (width * height) / nodes.reduce((sum, node) => sum + node.bytes, 0);
    const placed = [];
    for (let first = 0; first < nodes.length && Math.min(width, height) >= 1; ) {
      const side = Math.min(width, height);
      let end = first;
      let area = 0;
      for (let best = Infinity; end < nodes.length; end++) {
        const squared = ((area + nodes[end].bytes * scale) / side) ** 2;
        const worst = Math.max((nodes[first].bytes * scale) / squared, squared / (nodes[end].bytes * scale));
        if (worst > best) break;
        best = worst;
        area += nodes[end].bytes * scale;
      }
      const thickness = area / side;
      const upright = width >= height;
      for (let along = 0; first < end; first++) {
        const length = (nodes[first].bytes * scale) / thickness;
        placed.push([nodes[first], ...(upright ? [x, y + along, thickness, length] : [x + along, y, length, thickness])]);
        along += length;
      }
      if (upright) [x, width] = [x + thickness, width - thickness];
      else [y, height] = [y + thickness, height - thickness];
    }
    return placed;
  }

  function treemap(figure) {
    const [tiles, trail, readout] = [".tiles", ".trail", ".readout"].map((each) => figure.querySelector(each));
    const switches = [...figure.querySelectorAll(".switch button")];
    const leaves = JSON.parse(figure.querySelector("script").textContent).map(
      ([byModule, byKernel, module, kernel, family, bytes]) => ({ byModule, byKernel, module, kernel, family, bytes }),
    );
    let root, shown, drawnWidth;

    function describe(node) {
      const listed = (field) => {
        const names = [...new Set(node.leaves.map((leaf) => leaf[field]).filter(Boolean))];
        return names.length > 2 ? `${names.length} ${field}s` : names.join(", ");
      };
      const share = (100 * node.bytes) / root.bytes;
      const parts = [`${byteSize(node.bytes)}, ${share.toFixed(share < 9.5 ? 1 : 0)}%`, listed("module"), listed("kernel")];
      return [node.name, ...parts.filter((part) => part && part !== node.name)].join(" · ");
    }

    function place(parent, area, top) {
      for (const [node, x, y, width, height] of squarify(parent.children, ...area)) {
        if (width < 1 || height < 1) continue;
        const nests = node.children.length > 0 && width > 96 && height > 72;
        const tile = element(tiles, "button", `tile ${nests ? "group" : node.family}`);
        Object.assign(tile.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
        tile.tabIndex = top ? 0 : -1;
        tile.setAttribute("aria-label", describe(node));
        tile.classList.toggle("opens", node.children.length > 0);
        const upright = !nests && width < 8 * node.name.length && height > 1.3 * width;
        const [along, across] = upright ? [height, width] : [width, height];
        tile.classList.toggle("upright", upright);
        if (along > Math.min(52, 12 + 8 * node.name.length) && across > 20) element(tile, "b", "", node.name);
        if (nests || (along > 56 && across > 36)) element(tile, "span", "", byteSize(node.bytes));
        tile.onpointerenter = tile.onfocus = () => (readout.textContent = describe(node));
        tile.onclick = () => node.children.length && zoom(node);
        if (nests) place(node, [x + INSET, y + HEADING, width - 2 * INSET, height - HEADING - INSET], false);
      }
    }

    function draw() {
      drawnWidth = tiles.clientWidth;
      tiles.replaceChildren();
      trail.replaceChildren();
      place(shown, [0, 0, tiles.clientWidth, tiles.clientHeight], true);
      const above = [];
      for (let node = shown.parent; node; node = node.parent) above.unshift(node);
      for (const node of above) element(trail, "button", "", node.name).onclick = () => zoom(node);
      readout.textContent = describe(shown);
    }

    function zoom(node) {
      shown = node;
      draw();
      tiles.firstChild?.focus({ preventScroll: true });
      readout.textContent = describe(shown);
    }

    function groupBy(grouping) {
      for (const each of switches) each.setAttribute("aria-pressed", each.value === grouping);
      const entries = leaves.map((leaf) => ({ leaf, path: grouping === "module" ? leaf.byModule : leaf.byKernel }));
      shown = root = grow(`All ${figure.id}`, entries, 0, grouping);
      draw();
    }

    for (const each of switches) each.onclick = () => groupBy(each.value);
    figure.addEventListener("keydown", (event) => event.key === "Escape" && shown.parent && zoom(shown.parent));
    groupBy(figure.querySelector("[aria-pressed=true]").value);
    new ResizeObserver(() => tiles.clientWidth !== drawnWidth && draw()).observe(tiles);
  }

  document.querySelectorAll(".treemap").forEach(treemap);
}
