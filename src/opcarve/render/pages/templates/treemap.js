// This script draws the treemaps of a build's bytes. It lays them out too, since tiles depend on the screen's width.
{
  const KERNEL_MARK = "\0"; // treemap.py puts it before the name of a kernel that stands among modules.
  const BYTE_UNITS = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]];

  // These lengths are in pixels.
  const GROUP = { heading: 20, inset: 3, minWidth: 96, minHeight: 72 }; // A tile that shows its children inside it.
  const NAME = { letter: 8, padding: 12, enoughLength: 52, minBreadth: 20 };
  const SIZE = { minLength: 56, minBreadth: 36 };
  const UPRIGHT_ASPECT = 1.3;

  const totalBytes = (items) => items.reduce((sum, item) => sum + item.bytes, 0);

  function byteSize(count) {
    for (const [unit, size] of BYTE_UNITS) {
      if (count >= size) return `${(count / size).toFixed(1)} ${unit}`;
    }
    return `${count.toFixed(0)} B`;
  }

  function addElement(parent, tag, className, text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
  }

  // Return the tree of the leaves whose paths agree up to `depth`. An only child is merged into its parent.
  function buildTree(name, leaves, depth, grouping) {
    const groups = new Map();
    for (const leaf of leaves) {
      const key = leaf.paths[grouping][depth];
      if (key === undefined) continue;
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(leaf);
    }
    const children = [...groups].map(([key, group]) => buildTree(key, group, depth + 1, grouping));
    children.sort((a, b) => b.bytes - a.bytes);
    const node = {
      name: name.replace(KERNEL_MARK, ""),
      isKernel: name.startsWith(KERNEL_MARK),
      bytes: totalBytes(leaves),
      family: (children[0] ?? leaves[0]).family,
      leaves,
      children,
    };
    if (depth > 0 && children.length === 1) {
      const [child] = children;
      if (grouping === "module" && !child.isKernel) node.name += `.${child.name}`;
      node.children = child.children;
    }
    for (const child of node.children) child.parent = node;
    return node;
  }

  // Return the next strip along a side. It takes areas from `first` on while that makes its tiles more nearly square.
  function nextStrip(areas, first, side) {
    let end = first;
    let area = 0;
    for (let bestAspect = Infinity; end < areas.length; end++) {
      const thicknessSquared = ((area + areas[end]) / side) ** 2;
      const worstAspect = Math.max(areas[first] / thicknessSquared, thicknessSquared / areas[end]);
      if (worstAspect > bestAspect) break;
      bestAspect = worstAspect;
      area += areas[end];
    }
    return { end, thickness: area / side };
  }

  // Return a box for each node, by the squarified layout of Bruls, Huizing and van Wijk. The largest node comes first.
  function squarify(nodes, { x, y, width, height }) {
    const scale = (width * height) / totalBytes(nodes);
    const areas = nodes.map((node) => node.bytes * scale);
    const boxes = [];
    while (boxes.length < nodes.length && Math.min(width, height) >= 1) {
      const { end, thickness } = nextStrip(areas, boxes.length, Math.min(width, height));
      const isColumn = width >= height;
      let offset = 0;
      for (const area of areas.slice(boxes.length, end)) {
        const length = area / thickness;
        if (isColumn) boxes.push({ x, y: y + offset, width: thickness, height: length });
        else boxes.push({ x: x + offset, y, width: length, height: thickness });
        offset += length;
      }
      if (isColumn) {
        x += thickness;
        width -= thickness;
      } else {
        y += thickness;
        height -= thickness;
      }
    }
    return boxes;
  }

  // Write a node's name and size on its tile as far as they fit, turned upright in a tall and narrow one.
  function labelTile(tile, node, { width, height }, isGroup) {
    const nameLength = NAME.letter * node.name.length;
    const isUpright = !isGroup && width < nameLength && height > UPRIGHT_ASPECT * width;
    const [length, breadth] = isUpright ? [height, width] : [width, height];
    tile.classList.toggle("upright", isUpright);
    if (length > Math.min(NAME.enoughLength, NAME.padding + nameLength) && breadth > NAME.minBreadth) {
      addElement(tile, "b", "", node.name);
    }
    if (isGroup || (length > SIZE.minLength && breadth > SIZE.minBreadth)) {
      addElement(tile, "span", "", byteSize(node.bytes));
    }
  }

  function insideGroup({ x, y, width, height }) {
    const { heading, inset } = GROUP;
    return { x: x + inset, y: y + heading, width: width - 2 * inset, height: height - heading - inset };
  }

  // Name the modules or the kernels under a node, or count them if they are many.
  function owners(node, field) {
    const names = [...new Set(node.leaves.map((leaf) => leaf[field]).filter(Boolean))];
    return names.length > 2 ? `${names.length} ${field}s` : names.join(", ");
  }

  function readLeaf([byModule, byKernel, module, kernel, family, bytes]) {
    return { paths: { module: byModule, kernel: byKernel }, module, kernel, family, bytes };
  }

  function setUpTreemap(figure) {
    const tiles = figure.querySelector(".tiles");
    const trail = figure.querySelector(".trail");
    const readout = figure.querySelector(".readout");
    const switches = figure.querySelectorAll(".switch button");
    const leaves = JSON.parse(figure.querySelector("script").textContent).map(readLeaf);
    let root, shown, drawnWidth;

    function describe(node) {
      const percent = (100 * node.bytes) / root.bytes;
      const size = `${byteSize(node.bytes)}, ${percent.toFixed(percent < 9.5 ? 1 : 0)}%`;
      const details = [size, owners(node, "module"), owners(node, "kernel")];
      return [node.name, ...details.filter((detail) => detail && detail !== node.name)].join(" · ");
    }

    function drawTile(node, box) {
      const hasChildren = node.children.length > 0;
      const isGroup = hasChildren && box.width > GROUP.minWidth && box.height > GROUP.minHeight;
      const tile = addElement(tiles, "button", `tile ${isGroup ? "group" : node.family}`);
      const { x, y, width, height } = box;
      Object.assign(tile.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
      tile.tabIndex = node.parent === shown ? 0 : -1;
      tile.setAttribute("aria-label", describe(node));
      tile.classList.toggle("opens", hasChildren);
      labelTile(tile, node, box, isGroup);
      tile.onpointerenter = tile.onfocus = () => (readout.textContent = describe(node));
      if (hasChildren) tile.onclick = () => zoom(node);
      if (isGroup) drawChildren(node, insideGroup(box));
    }

    function drawChildren(parent, area) {
      for (const [index, box] of squarify(parent.children, area).entries()) {
        if (box.width >= 1 && box.height >= 1) drawTile(parent.children[index], box);
      }
    }

    function drawTrail() {
      const ancestors = [];
      for (let node = shown.parent; node; node = node.parent) ancestors.unshift(node);
      for (const node of ancestors) addElement(trail, "button", "", node.name).onclick = () => zoom(node);
    }

    function draw() {
      drawnWidth = tiles.clientWidth;
      tiles.replaceChildren();
      trail.replaceChildren();
      drawChildren(shown, { x: 0, y: 0, width: tiles.clientWidth, height: tiles.clientHeight });
      drawTrail();
      readout.textContent = describe(shown);
    }

    function zoom(node) {
      shown = node;
      draw();
      tiles.firstChild?.focus({ preventScroll: true });
      readout.textContent = describe(shown); // The focus has just described the first tile instead.
    }

    function groupBy(grouping) {
      for (const button of switches) button.setAttribute("aria-pressed", button.value === grouping);
      shown = root = buildTree(`All ${figure.id}`, leaves, 0, grouping);
      draw();
    }

    for (const button of switches) button.onclick = () => groupBy(button.value);
    figure.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && shown.parent) zoom(shown.parent);
    });
    groupBy(figure.querySelector("[aria-pressed=true]").value);
    new ResizeObserver(() => {
      if (tiles.clientWidth !== drawnWidth) draw();
    }).observe(tiles);
  }

  document.querySelectorAll(".treemap").forEach(setUpTreemap);
}
